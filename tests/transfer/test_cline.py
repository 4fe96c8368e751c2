import pytest

from store import InlineData, ToolCall, Usage
from tests.transfer.samples import outputs, text, told, tool_result, tool_use

CONTEXT = "<environment_details>\nNo open tabs.\n</environment_details>"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def says(role, *blocks, **keys):
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks], **keys}


def task(files, *messages):
    opening = says("user", "<task>\nFind my bag.\n</task>", CONTEXT)
    return files.one([opening, *messages], "tasks/1767/api_conversation_history.json")


def test_a_call_in_xml_is_read_and_its_result_follows_its_heading(files):
    reply = "Noted.\n<write_to_file><path>a.xml</path><content>\n<content>1</content>\n</content></write_to_file>"

    found = task(
        files, says("assistant", reply), says("user", "[write_to_file for 'a.xml'] Result:", "Saved.", CONTEXT)
    )

    call = ToolCall("write_to_file", {"path": "a.xml", "content": "<content>1</content>"})
    assert (found.id, found.messages()[1].content[1:], found.count_calls()) == ("1767", [call], (1, 0))
    assert (found.messages()[1].text(), told(found)[2]) == ("Noted.", f"Saved. + {CONTEXT}")


@pytest.mark.parametrize("reply", ["Use <b>bold</b>.", "<read_file>\n<path>a.t"])
def test_other_tags_and_a_call_that_broke_off_stay_text(files, reply):
    assert task(files, says("assistant", reply)).messages()[1].content[0].text == reply


def test_results_in_text_answer_the_calls_of_their_tools_in_order(files):
    calls = tool_use("a", "read_file"), tool_use("b", "use_subagents"), tool_use("c", "read_file")
    failure = "The tool execution failed with the following error:\n<error>\nNo c\n</error>"
    results = "[subagents] Result:\nB", "[read_file for 'a]\n'] Result:\nA", f"[read_file for 'c'] Result:\n{failure}"

    found = task(files, says("assistant", *calls), says("user", "Feedback first.", *results))

    answers = [(one.call_id, one.output, one.is_error) for one in outputs(found)]
    assert answers == [("b", "B", None), ("a", "A", None), ("c", failure, True)]
    assert found.messages()[2].text() == "Feedback first."


def test_a_screenshot_belongs_to_the_result_before_it(files):
    found = task(
        files,
        says("assistant", "<browser_action>\n<action>launch</action>\n</browser_action>"),
        says("user", "[browser_action for 'launch'] Result:", "Opened.", IMAGE, CONTEXT),
    )

    assert [type(part).__name__ for part in outputs(found)[0].output] == ["Text", "InlineData"]


@pytest.mark.parametrize(("prompt", "sent"), [(900, 900), (3, 803)], ids=["with the cache", "without it"])
def test_a_tasks_usage_counts_the_cache_once(files, prompt, sent):
    metrics = {"tokens": {"prompt": prompt, "completion": 40, "cached": 800}, "cost": 0.5}

    reply = task(files, says("assistant", "Done.", modelInfo={"modelId": "m"}, metrics=metrics)).messages()[1]

    assert (reply.model, reply.usage, reply.metadata) == ("m", Usage(sent, 40, 800), {"cost": 0.5})


def test_a_session_of_the_sdk_is_read_with_its_prompt_files_and_parent(files):
    messages = [
        says("user", {"type": "file", "path": "a.txt", "content": "Tag"}),
        says("assistant", tool_use("a"), modelInfo={"id": "m"}, metrics={"inputTokens": 9, "cacheWriteTokens": 4}),
        says("user", tool_result("a", [{"query": "bag", "error": "None", "success": False}])),
    ]
    session = {
        "version": 1,
        "agent": "subagent",
        "sessionId": "s1__x",
        "system_prompt": "Be brief.",
        "messages": messages,
    }

    found = files.one(session, "x.messages.json")

    system, user, reply, _ = found.messages()
    assert (found.id, found.parent, system.text(), outputs(found)[0].is_error) == ("s1__x", "s1", "Be brief.", True)
    assert (user.content, reply.model, reply.usage) == ([InlineData("text/plain", b"Tag")], "m", Usage(9, 0, 0, 4))
    assert "only 1 is read" in files.refusal(session | {"version": 2}).reason


def test_the_files_beside_a_history_are_no_conversations(files):
    screen = [{"ts": 1, "type": "say", "say": "text", "text": "Find my bag."}]
    compacted = {"version": 1, "source_message_count": 9, "messages": [says("user", "So far")]}

    for refusal in (files.refusal(screen, "ui_messages.json"), files.refusal(compacted)):
        assert refusal.is_foreign and "Cline" in refusal.reason
