"""Bedrock's Converse API, as boto3 takes and gives it."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.shared import APIS, lines
from store import (
    AnyPart,
    BudgetTooSmall,
    Citation,
    FileData,
    InlineData,
    InvalidMessage,
    Message,
    Policy,
    Text,
    ToolCall,
    Usage,
    fit,
    formats,
    recall_tool,
)
from store.formats.recognition import recognised
from store.model.parts import flattened
from tests import made_up, samples
from tests.boto import botocore_errors, decoded
from tests.formats.walking import objects_in
from tests.logs import logs
from tests.made_up import bedrock
from tests.made_up.bedrock import CITED, call, document, request, response, result, says, text, thought, user
from tests.made_up.files import encoded
from tests.rules import violations
from tests.windows.naming import window_for

CLAUDE, NOVA, LLAMA = "us.anthropic.claude-opus-5-5", "us.amazon.nova-pro-v1:0", "us.meta.llama4-scout-v1:0"


def assert_accepted(request, model=None, id=None):
    named = {"model": model} if model else {}
    assert (violations("bedrock", request | named), botocore_errors(request)) == ([], ""), id


def whole(format, case):
    return [one for body in (case["request"], case["response"]) if body for one in formats.read(format, body)]


def sent(messages, model=None):
    request = window_for(messages, "bedrock", model).request
    assert_accepted(request, model)
    return request["messages"]


def kinds(messages):
    return [[next(iter(block)) for block in message["content"]] for message in messages]


def test_every_request_comes_back_equal_and_a_sound_one_is_sent_as_stored(new_chat, traffic):
    cases = traffic.cases("bedrock")
    assert cases
    for case in cases:
        chat, expected = new_chat(), decoded(case["request"])
        chat.append(expected, format="bedrock")
        window = chat.window(None, format="bedrock")

        assert formats.write("bedrock", chat.messages()) == expected, case["id"]
        assert_accepted(window.request, id=case["id"])
        if not violations("bedrock", expected):
            history = {key: value for key, value in window.request.items() if key != "toolConfig"}
            assert (history, window.edits) == (expected, []), case["id"]
            named = window_for(chat.messages(), "bedrock", case.get("model")).request
            assert {key: named[key] for key in named.keys() - {"toolConfig"}} == expected, case["id"]


def test_base64_from_the_wire_reads_as_the_same_messages():
    for case in made_up.cases("bedrock"):
        assert whole("bedrock", json.loads(json.dumps(case, default=encoded))) == whole("bedrock", case), case["id"]


def test_only_what_has_no_typed_part_is_opaque(traffic):
    messages = [one for case in traffic.cases("bedrock") for one in whole("bedrock", case)]
    opaque = [part.value for one in messages for part in flattened(one.content) if isinstance(part, AnyPart)]
    hosted = [block for block in opaque if "type" in block.get("toolUse", block.get("toolResult", {}))]
    others = [
        block
        for block in opaque
        if block not in hosted and "content" not in block.get("document", {}).get("source", {})
    ]

    assert hosted and {kind for block in others for kind in block} <= {"searchResult", "guardContent"}


def test_a_reply_is_read_with_its_usage_and_sources():
    [reply] = formats.read("bedrock", response(thought(), CITED, call(type="tool_use"), stop="tool_use"))

    assert (reply.usage, reply.stop_reason) == (Usage(1200, 9, 1100, 70), "tool_use")
    assert reply.blocks() == [
        Text("It is closed on Sundays."),
        Citation("document-0", "Notice", "", "Closed on Sundays."),
    ]
    assert reply.thoughts() and reply.tool_calls() == [ToolCall("tides", {"port": "Hull"}, "tooluse_a")]


@pytest.mark.parametrize("source", [*APIS, "bedrock"])
def test_every_history_crosses_to_bedrock(traffic, source):
    cases = traffic.cases(source)
    assert cases
    for number, case in enumerate(cases):
        messages, model = whole(source, case), (None, CLAUDE, NOVA, LLAMA)[number % 4]
        for name in {None, model}:
            made = window_for(messages, "bedrock", name, tools=[recall_tool("bedrock")]).request
            roles = [message["role"] for message in made["messages"]]

            assert_accepted(made, name, case["id"])
            assert all(one != other for one, other in pairwise(roles)), case["id"]


@pytest.mark.slow
def test_every_compatible_servers_history_crosses_to_bedrock():
    for case in lines("corpus/compatible.jsonl"):
        assert_accepted(fit(whole("openai-chat", case), None, format="bedrock").request, NOVA, case["id"])


@pytest.mark.parametrize("target", APIS)
def test_every_history_crosses_from_bedrock_with_its_text_and_calls(traffic, target):
    cases = traffic.cases("bedrock")
    assert cases
    for case in cases:
        stored = whole("bedrock", case)
        request = fit(stored, None, format=target).request
        crossed = formats.read(target, request)
        said = "\n".join(one.text() or "" for one in crossed)

        assert violations(target, request) == [], case["id"]
        assert all(part.text.strip() in said for one in stored for part in one.content if type(part) is Text)
        assert [c.args for one in crossed for c in one.tool_calls()] == [
            c.args for one in stored for c in one.tool_calls()
        ]
        assert "cachePoint" not in json.dumps(request)


@given(logs(), st.none() | st.integers(0, 3000), st.sampled_from([None, CLAUDE, NOVA, LLAMA]), st.booleans())
def test_any_log_fits_and_is_accepted(messages, budget, model, as_its_own):
    if as_its_own:
        messages = formats.read("bedrock", formats.write("bedrock", messages))
    try:
        window = window_for(messages, "bedrock", model, budget)
    except BudgetTooSmall as error:
        window = window_for(messages, "bedrock", model, budget := error.needed)

    assert budget is None or window.tokens <= budget
    assert_accepted(window.request, model)


@given(st.sampled_from(range(len(made_up.cases("bedrock")))), st.data())
def test_a_request_with_any_field_damaged_is_kept_whole_or_refused_clearly(number, data):
    damaged = made_up.cases("bedrock")[number]["request"]
    holders = [one for one in objects_in(damaged) if one]
    holder = holders[data.draw(st.integers(0, len(holders) - 1))]
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.sampled_from([None, 7, [], {}, [{}], {"a": 1}]))
    try:
        messages = formats.read("bedrock", damaged)
    except InvalidMessage:
        return

    assert formats.write("bedrock", messages)["messages"] == damaged["messages"]
    for target in formats.FORMATS:
        assert fit(messages, Policy(None, target)).request


def test_documents_get_names_that_a_later_one_does_not_change():
    log = [
        Message("user", [samples.pdf()]),
        samples.says(),
        *formats.read("bedrock", user(text(), document("Document"))),
    ]
    first, _, second = sent(log)

    assert [first["content"][0]["document"]["name"], second["content"][1]["document"]["name"]] == [
        "Document",
        "Document (2)",
    ]
    assert sent(log[:1]) == [first]


@pytest.mark.parametrize(("model", "expected"), [(None, "text"), (CLAUDE, "text"), (NOVA, "video")])
@pytest.mark.parametrize("file", [InlineData("video/mp4", b"\0" * 9), FileData("s3://locks/a.mp4", "video/mp4")])
def test_only_nova_gets_another_formats_video(file, model, expected):
    assert kinds(sent([Message("user", [file])], model)) == [[expected]]


def test_reasoning_goes_only_to_a_model_that_takes_it():
    log = formats.read(
        "bedrock", request(user(), says(thought(), text()), user(), says(thought(False), text()), user())
    )

    def thinking(model):
        return ["reasoningContent" in blocks for blocks in kinds(sent(log, model)[1::2])]

    assert [thinking(model) for model in (None, CLAUDE, "us.deepseek.r1-v1:0")] == [
        [True, True],
        [True, False],
        [False, True],
    ]


@pytest.mark.parametrize(
    ("model", "kept"), [(CLAUDE, False), (None, False), ("anthropic.claude-sonnet-4-5-v1:0", True)]
)
def test_thinking_that_is_bound_to_its_history_is_left_out_after_a_cut(model, kept):
    steps = [[says(thought(), call(f"c{n}")), user(result(f"c{n}", text(samples.prose(90))))] for n in range(20)]
    window = window_for(formats.read("bedrock", sum(steps, [user()])), "bedrock", model, 1200)

    assert window.cut and ("reasoningContent" in str(window.request)) == kept


def test_what_a_family_refuses_beside_a_result_is_kept_apart():
    log = [samples.user(), samples.calls("a"), samples.answer("a", [samples.png()]), samples.user()]

    assert kinds(sent(log, CLAUDE)[2:]) == [["toolResult", "text"]]
    assert kinds(sent(log, LLAMA)[2:]) == [["toolResult"], ["text"], ["text", "image", "text"]]


def test_a_model_that_takes_no_status_is_told_of_an_error_in_words():
    log = [samples.user(), samples.calls("a"), samples.answer("a", "no tide", error=True)]

    assert sent(log, NOVA)[-1] == user(result("a", text("no tide"), status="error"))
    assert sent(log, "us.writer.palmyra-x5-v1:0")[-1] == user(result("a", text("Error: no tide")))


def test_the_importer_recognises_requests_messages_and_responses():
    for case in made_up.cases("bedrock"):
        for data in filter(None, [case["request"], case["request"]["messages"], case["response"]]):
            assert recognised(data) == "bedrock", case["id"]


def test_a_frameworks_keys_are_kept_but_not_sent():
    stored = formats.read("bedrock", bedrock.CASES["broken"]["a-frameworks-keys"][0])

    assert stored[0].extra == {"tracking_id": "t1"} and sent(stored) == [user()]


@pytest.mark.parametrize("format", ["anthropic", "bedrock"])
def test_white_space_before_a_last_citation_is_trimmed(format):
    cited = {
        "anthropic": lambda words: {"type": "text", "text": words, "citations": [{"type": "char_location"}]},
        "bedrock": lambda words: {"citationsContent": {"content": [text(words)], "citations": [{"title": "Log"}]}},
    }[format]
    reply = formats.read(format, {"role": "assistant", "content": [cited("The lock is open. ")]})

    window = fit([samples.user(), *reply], None, format=format)

    assert window.request["messages"][-1]["content"] == [cited("The lock is open.")]
    assert [(edit.kind, edit.position) for edit in window.edits] == [("mended", 1)]
