import pytest

from store import formats
from tests.transfer.samples import NOON, SAMPLES, at, statuses, told

MESSAGES = SAMPLES["openai-chat"]["messages"]


def with_outputs(*texts):
    calls = [{"id": id, "type": "function", "function": {"name": "find", "arguments": "{}"}} for id in "ab"]
    outputs = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip("ba", texts, strict=True)]
    return [MESSAGES[0], {"role": "assistant", "tool_calls": calls}, *outputs]


@pytest.mark.parametrize("text", ["Error: no bag", "Traceback (most recent call last):"])
def test_an_output_that_begins_so_fails_its_own_call_and_stays_as_it_was(files, text):
    messages = with_outputs(text, "No Error here")

    with files.imported(messages) as chat:
        assert statuses(chat) == {"m1p0": "ok", "m1p1": "error"}
        assert formats.write("openai-chat", chat.messages()) == {"messages": messages}


def test_a_given_pattern_takes_the_place_of_the_usual_one(files):
    messages = with_outputs("Error: none", "It was DENIED")

    assert files.statuses(messages, errors="DENIED") == {"m1p0": "error", "m1p1": "ok"}


@pytest.mark.parametrize("format", ["anthropic", "gemini", "openai-responses"])
def test_an_output_with_no_flag_is_judged_alike_in_every_format(files, format):
    request = formats.write(format, formats.read("openai-chat", with_outputs("Error: no bag", "Oslo")))

    assert list(files.statuses(request).values()) == ["ok", "error"]
    assert list(files.statuses(request, errors="^Error").values()) == ["ok", "error"]
    assert list(files.statuses(request, errors="Oslo").values()) == ["error", "ok"]


@pytest.mark.parametrize("errors", [None, "bag"])
def test_a_flag_decides_whatever_the_text_says(files, errors):
    request = formats.write("anthropic", formats.read("openai-chat", with_outputs("Error: no bag", "Oslo")))
    for block in request["messages"][-1]["content"]:
        block["is_error"] = block["tool_use_id"] == "a"

    assert files.statuses(request, errors=errors) == {"m1p0": "error", "m1p1": "ok"}


def test_a_run_keeps_its_tools_times_and_other_keys(files):
    messages = [MESSAGES[0], MESSAGES[1] | {"timestamp": NOON / 1000 + 5}, *MESSAGES[2:]]
    run = {"id": "r", "messages": messages, "tools": [{"name": "find"}], "reward": 0.0, "created_at": at(0)}

    found, _ = files.all([run | {"metadata": {"desk": 3}}, run | {"id": "other"}])

    assert (found.id, found.tools) == ("r", [{"name": "find"}])
    assert found.metadata == {"reward": 0.0, "created_at": at(0), "desk": 3}
    assert [node.time - NOON for node in found.nodes] == [0, 5000, 5000, 5000]


def test_a_logged_exchange_keeps_its_requests_tools_and_its_responses_time(files):
    response = {"created": NOON // 1000, "choices": [{"message": MESSAGES[3], "finish_reason": "stop"}]}

    found = files.one({"request": {"model": "m", "messages": MESSAGES[:3], "tools": [{}]}, "response": response})

    assert (found.metadata, found.tools, found.nodes[-1].time) == ({"model": "m"}, [{}], NOON)


def test_keys_that_only_another_format_reads_are_metadata(files):
    others = {
        "input": "Väskan?",
        "instructions": "Be brief.",
        "time": 12.5,
        "conversations": [{"from": "a", "value": ""}],
    }

    found = files.one({"messages": MESSAGES, **others})

    assert (found.kind, found.metadata, found.nodes[0].time) == ("openai-chat", others, None)


def test_a_benchmarks_name_for_its_messages_is_known(files):
    found = files.one({"task_id": 4, "reward": 1, "traj": MESSAGES})

    assert (told(found)[-1], found.metadata) == ("In Oslo.", {"task_id": 4, "reward": 1})


def test_the_ai_sdks_model_messages_are_not_taken_for_openais(files):
    call = {"type": "tool-call", "toolCallId": "a", "toolName": "find", "input": {}}

    assert "ModelMessages" in files.refusal([MESSAGES[0], {"role": "assistant", "content": [call]}]).reason


def test_a_line_that_is_no_message_is_named(files):
    assert files.refusal([*MESSAGES[:2], {"role": "user", "content": 7}]).where.endswith("run.jsonl:3")


@pytest.mark.parametrize(
    "data",
    [
        [{"role": "admin", "name": "Ann"}],
        [{"role": "user", "text": "Hi"}],
        [MESSAGES[0], {"role": "assistant", "content": [{"type": "toolCall", "name": "find"}]}],
        [MESSAGES[0], {"role": "assistant", "content": "", "tool_calls": '[{"id": "a"}]'}],
        [{"instruction": "Add.", "input": "1 1", "output": "2"}] * 2,
    ],
)
def test_what_only_looks_like_messages_is_refused_once(files, data):
    assert files.refusal(data, "run.json").reason


ASKED = {"role": "user", "content": "Where is my bag?"}


@pytest.mark.parametrize(
    ("data", "leftover"),
    [
        ({"messages": [ASKED], "history": [{"role": "assistant", "content": "In Oslo."}]}, "under 'history'"),
        ([ASKED | {"replies": [{"role": "assistant", "content": "In Oslo."}]}], "under 'replies'"),
        ([ASKED, {"role": "assistant", "text": "In Oslo."}], "a message's 'text'"),
        ([ASKED, {"role": "bot", "content": "In Oslo."}], "the role 'bot'"),
        ([ASKED, {"role": "Assistant", "content": "In Oslo."}], "the role 'Assistant'"),
        ([ASKED, {"role": "toolResult", "content": "Oslo"}], "the role 'toolResult'"),
        ([ASKED, {"role": "assistant", "content": [{"type": "answer", "text": "In Oslo."}]}], "of type 'answer'"),
    ],
)
def test_a_history_that_would_be_read_in_part_needs_its_format_named(files, data, leftover):
    assert leftover in files.refusal(data, "run.json").reason
    assert files.all(data, "run.json", format="openai-chat")[0].messages()[0].text() == "Where is my bag?"


def test_a_copy_of_a_message_and_a_count_of_calls_are_not_left_over(files):
    assert len(files.one({"messages": [ASKED | {"tool_uses": 2}], "prompt": [ASKED]}).nodes) == 1


def test_results_in_another_spelling_are_refused(files):
    assert "toolResults" in files.refusal([ASKED | {"toolResults": [{"output": "Oslo"}]}], "run.json").reason


def test_an_empty_reply_is_no_mark_of_a_format(files):
    chat = [{"role": "user", "parts": [{"type": "text", "text": "Hi"}]}, {"role": "assistant", "parts": []}]

    assert files.one(chat, "chat.json").kind == "ui-message"
