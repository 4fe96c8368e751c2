"""A call in a reply that broke off must not be run."""

import json

import pytest

from store import AnyPart, Message, ToolCall, formats
from tests.rules import violations
from tests.samples import answer, calls, user


def statuses(chat):
    return [one.status for one in chat.tool_calls()]


@pytest.mark.parametrize("reason", ["refusal", "max_tokens", "length", "SAFETY", "content_filter", "interrupted"])
def test_the_calls_of_a_reply_that_broke_off_are_void(db, reason):
    chat = db.conversation("c")
    chat.append([user(), calls("a", stop_reason="tool_use"), calls("b"), calls("c", stop_reason=reason)])

    assert statuses(chat) == ["pending", "void", "void"]
    assert [one.call.call_id for one in db.tool_calls(status="void")] == ["c", "b"]
    assert db.check() == []


def test_a_window_says_that_a_void_call_was_not_run(chat):
    chat.append([user(), calls("a", stop_reason="length")])

    assert chat.window(None, format="openai-chat").request["messages"][-1]["content"] == "Error: This call was not run."


def test_an_output_answers_a_void_call_which_is_void_again_without_it(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a", stop_reason="length")])
    chat.append(answer("a"))
    assert statuses(chat) == ["ok"]

    chat.pop()

    assert (statuses(chat), db.check()) == (["void"], [])


@pytest.mark.parametrize("format", ["anthropic", "openai-chat", "openai-responses", "gemini"])
@pytest.mark.parametrize("answered", [False, True])
def test_a_call_before_a_fallback_is_sent_to_no_provider(chat, format, answered):
    hop = AnyPart({"type": "fallback", "from": {"model": "one"}, "to": {"model": "two"}})
    parts = [ToolCall("pay", {"sum": "withdrawn"}, "a"), hop, ToolCall("find", {}, "b")]
    chat.append([user(), Message("assistant", parts, origin="anthropic")])
    assert statuses(chat) == ["void", "pending"]
    chat.append([answer("a", name="pay")] * answered + [answer("b")])

    request = chat.window(None, format=format).request

    assert "withdrawn" not in json.dumps(request)
    assert violations(format, request) == []
    assert len(formats.read(format, request)) >= 3


def test_a_call_that_says_it_is_incomplete_is_void(chat):
    call = {"type": "function_call", "call_id": "a", "name": "pay", "arguments": '{"sum": 1', "status": "incomplete"}
    chat.append(call, format="openai-responses")

    assert statuses(chat) == ["void"]
