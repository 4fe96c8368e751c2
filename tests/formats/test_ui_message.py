"""The AI SDK's UIMessage list. The shapes are those that ``validateUIMessages`` of ai 6.0 takes."""

import json

import pytest
from hypothesis import given

from store import (
    Citation,
    Conflict,
    Data,
    FileData,
    InlineData,
    InvalidMessage,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    fit,
    formats,
)
from tests.logs import logs
from tests.rules import violations

UI = "ui-message"
STEP = {"type": "step-start"}
PROVIDERS = ["openai-chat", "openai-responses", "anthropic", "gemini", "gemini-interactions"]


def tool(id, state, **keys):
    return {"type": "tool-find", "toolCallId": id, "state": state, "input": {"tag": id}, **keys}


def text(words, **keys):
    return {"type": "text", "text": words, **keys}


TOOL_PARTS = [
    tool("a", "output-available", output={"city": "Lisbon"}, callProviderMetadata={"google": {"n": 1}}),
    tool("b", "output-error", errorText="No such tag."),
    tool("c", "output-denied", approval={"id": "p1", "approved": False, "reason": "Too dear."}),
    tool("d", "output-available", output="Sent.", approval={"id": "p2", "approved": True}),
    tool("e", "output-available", output="Half way.", preliminary=True),
    tool("f", "input-available", title="Find a bag"),
    tool("g", "approval-requested", approval={"id": "p3"}),
    tool("h", "approval-responded", approval={"id": "p4", "approved": True}),
    tool("i", "output-available", output=None, type="dynamic-tool", toolName="mcp"),
    {"type": "tool-find", "toolCallId": "j", "state": "output-error", "rawInput": "{tag", "errorText": "Bad JSON."},
    tool("k", "input-streaming"),
    tool("l", "output-available", output=[], providerExecuted=True),
]
PAGE = [
    {"id": "s", "role": "system", "parts": [text("You trace luggage.")]},
    {
        "id": "u1",
        "role": "user",
        "metadata": {"sentAt": 7},
        "parts": [
            text("Where is my bag?"),
            {"type": "file", "mediaType": "text/plain", "filename": "tag.txt", "url": "data:text/plain;base64,QTE="},
            {"type": "file", "mediaType": "image/png", "url": "https://example.com/bag"},
        ],
    },
    {
        "id": "a1",
        "role": "assistant",
        "parts": [
            STEP,
            {"type": "reasoning", "text": "Look.", "state": "done", "providerMetadata": {"a": {"signature": "c2ln"}}},
            *TOOL_PARTS,
            STEP,
            text("In Lisbon.", state="done"),
            {"type": "source-url", "sourceId": "1", "url": "https://example.com/lis"},
            {"type": "source-document", "sourceId": "2", "mediaType": "application/pdf", "title": "Rules"},
            {"type": "data-map", "id": "map", "data": {"city": "Lisbon"}},
            STEP,
        ],
    },
    {"id": "", "role": "assistant", "metadata": "any value", "parts": [text("No step began.")]},
    {"role": "assistant", "parts": [], "createdAt": "2025-01-01"},
]
KEYS_BY_STATE = {
    "input-available": set(),
    "approval-requested": {"approval"},
    "output-available": {"output"},
    "output-error": {"errorText"},
}


def written(messages):
    return formats.write(UI, messages)["messages"]


def tool_parts(page):
    return [part for message in page for part in message["parts"] if "toolCallId" in part]


def assert_a_page_takes(page):
    ids = [message["id"] for message in page] + [part["toolCallId"] for part in tool_parts(page)]

    assert all(isinstance(id, str) and id for id in ids) and len(set(ids)) == len(ids)
    for message in page:
        assert message["role"] in ("system", "user", "assistant") and message["parts"]
        assert message["role"] == "assistant" or not tool_parts([message])
    for part in tool_parts(page):
        assert part.keys() - {"type", "toolCallId", "state", "input", "preliminary"} == KEYS_BY_STATE[part["state"]]


def test_a_page_comes_back_equal_from_the_database(chat):
    chat.append({"id": "chat", "messages": PAGE, "trigger": "submit-message"}, format=UI)

    assert written(chat.messages()) == PAGE
    assert chat.entry("u1").message.metadata == {"sentAt": 7}
    with pytest.raises(Conflict, match="u1"):
        chat.append(PAGE[1], format=UI)


def test_parts_are_read_as_what_they_are():
    messages = formats.read(UI, PAGE[1:3])

    assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant", "assistant"]
    assert [type(part) for part in messages[0].content] == [Text, InlineData, FileData]
    assert [type(part) for part in messages[3].content] == [Text, Citation, Citation, Data]
    assert messages[1].thoughts() == "Look."


def test_each_state_gives_its_call_a_status(chat):
    chat.append(PAGE, format=UI)
    found = {one.call.call_id: (one.status, one.output and one.output.output) for one in chat.tool_calls()}

    assert found == {
        "a": ("ok", {"city": "Lisbon"}),
        "b": ("error", "No such tag."),
        "c": ("error", "Too dear."),
        "d": ("ok", "Sent."),
        **dict.fromkeys("efgh", ("pending", None)),
        "i": ("ok", None),
        "j": ("error", "Bad JSON."),
    }


@pytest.mark.parametrize(
    ("approval", "failed", "expected"),
    [
        ({"id": "p", "approved": True}, None, {"state": "output-available", "output": "x", "approval": ...}),
        ({"id": "p", "approved": True}, True, {"state": "output-error", "errorText": "x", "approval": ...}),
        ({"id": "p", "approved": False}, True, {"state": "output-denied", "approval": ...}),
        ({"id": "p"}, None, {"state": "output-available", "output": "x"}),
    ],
)
def test_an_output_that_the_host_appends_moves_the_state_on(approval, failed, expected):
    asked = tool("a", "approval-responded" if "approved" in approval else "approval-requested", approval=approval)
    messages = formats.read(UI, {"id": "a1", "role": "assistant", "parts": [STEP, asked]})
    messages += [Message("tool", [ToolOutput("find", "x", failed, "a")]), Message("assistant", "Done.")]
    expected = {key: approval if value is ... else value for key, value in expected.items()}

    assert written(messages) == [
        {"id": "a1", "role": "assistant", "parts": [STEP, tool("a", **expected), STEP, text("Done.")]}
    ]


def test_a_turn_from_a_provider_is_one_message_with_its_steps():
    calls = [{"type": "tool_use", "id": id, "name": "find", "input": {"tag": id}} for id in "abc"]
    thought = {"type": "thinking", "thinking": "Look.", "signature": "c2ln"}
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "No such tag.", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Lisbon"}]},
    ]
    history = [
        {"role": "user", "content": "Where is my bag?"},
        {"role": "assistant", "content": [thought, *calls]},
        {"role": "user", "content": results},
        {"role": "assistant", "content": "In Lisbon."},
    ]
    asked, answered = written(formats.read("anthropic", history))

    assert asked["parts"] == [text("Where is my bag?")]
    assert answered["parts"] == [
        STEP,
        {"type": "reasoning", "text": "Look."},
        tool("a", "output-available", output="Lisbon"),
        tool("b", "output-error", errorText="No such tag."),
        tool("c", "input-available"),
        STEP,
        text("In Lisbon."),
    ]


def test_a_reply_of_several_messages_is_one_step_and_a_late_output_finds_its_call():
    log = [
        Message("assistant", [Reasoning("Look.")]),
        Message("assistant", [ToolCall("find", {"tag": "a"}, "a")], stop_reason="completed"),
        Message("user", "Well?"),
        Message("tool", [ToolOutput("find", "Lisbon", None, "a")]),
    ]

    assert [message["parts"] for message in written(log)] == [
        [STEP, {"type": "reasoning", "text": "Look."}, tool("a", "output-available", output="Lisbon")],
        [text("Well?")],
    ]


def test_ids_are_the_hosts_or_else_stay_the_same_as_the_conversation_grows():
    log = [Message("user", "Yes.", id="mine"), *[Message("assistant", "Sure?"), Message("user", "Yes.")] * 3]
    ids = [message["id"] for message in written(log)]

    assert ids[0] == "mine" and len(set(ids)) == 7
    assert [message["id"] for message in written(log[:4])] == ids[:4]


@given(logs())
def test_any_log_gives_a_page(messages):
    assert_a_page_takes(written(messages))
    assert written(formats.read(UI, written(messages))) == written(messages)


@given(logs())
def test_a_window_answers_every_call(messages):
    page = fit(messages, None, format=UI).request["messages"]

    assert_a_page_takes(page)
    assert json.dumps(page, allow_nan=False)
    assert all(part["state"].startswith("output-") for part in tool_parts(page))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_providers_traffic_gives_a_page_with_all_its_calls(traffic, provider):
    for case in traffic.cases(provider):
        messages = formats.read(provider, case["request"])
        page = written(messages)

        assert_a_page_takes(page)
        assert len(tool_parts(page)) >= sum(len(one.tool_calls()) for one in messages if one.role == "assistant")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_page_goes_to_any_provider(provider):
    request = fit(formats.read(UI, PAGE), None, format=provider).request

    assert violations(provider, request) == []
    assert "Too dear." in json.dumps(request) and "c2ln" not in json.dumps(request)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": "Hello"}, "list of parts"),
        ({"role": "user", "parts": [{"text": "Gemini's"}]}, "each with a type"),
        ({"role": "tool", "parts": []}, "its role is 'tool'"),
        ({"role": "assistant", "parts": [{"type": "tool-invocation", "toolInvocation": {}}]}, "AI SDK 4"),
    ],
)
def test_what_is_no_ui_message_is_refused(message, cause):
    with pytest.raises(InvalidMessage, match=cause):
        formats.read(UI, [message])
