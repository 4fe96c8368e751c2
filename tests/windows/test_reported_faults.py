"""The cases in ../shared/cases.jsonl, each modelled on a fault that users of other stores reported."""

import base64
import json

import pytest

from harness.shared import lines
from harness.vocabulary import o200k
from store import BudgetTooSmall, ToolCall, ToolOutput, fit, formats
from tests.formats.walking import signatures_in, strings_in
from tests.rules import violations


@pytest.fixture
def case(chat, request):
    """The case that the test is named after, stored in ``chat`` one message at a time."""
    name = request.node.originalname.removeprefix("test_").replace("_", "-")
    [case] = [case for case in lines("cases.jsonl") if case["id"] == name]
    for message in formats.read(case["format"], case["request"]):
        chat.append(message)
    assert formats.write(case["format"], chat.messages()) == case["request"]
    return case


def windows(chat, case, budget=None):
    for format in case["window_for"]:
        window = chat.window(budget, format=format)
        assert violations(format, window.request) == []
        yield format, window


def sent(kind, format, window):
    read = formats.read(format, window.request)
    return [part for message in read for part in message.content if isinstance(part, kind)]


def test_every_case_has_a_test():
    assert {"test_" + case["id"].replace("-", "_") for case in lines("cases.jsonl")} <= globals().keys()


def test_reasoning_stays_with_its_call(chat, case):
    step, seen = case["request"]["input"][1:5], []
    for budget in range(15, 120):
        [(_, window)] = windows(chat, case, budget)
        seen.append([item for item in window.request["input"] if item.get("role") != "user"])

    assert (seen[0], seen[-1]) == ([], step) and all(items in ([], step) for items in seen)


def test_one_of_two_answered(chat, case):
    assert chat.tool_call("b").status == "pending"
    for format, window in windows(chat, case):
        done, unknown = (json.dumps(output.output) for output in sent(ToolOutput, format, window))

        assert "done" in done and "outcome is unknown" in unknown
        assert [edit.kind for edit in window.edits if edit.call_id == "b"] == ["stand-in"]


def test_server_tool_cut_off(chat, case):
    [(_, window)] = windows(chat, case)
    assert "srvtoolu_1" not in json.dumps(window.request) and [edit.kind for edit in window.edits] == ["dropped"]

    chat.pop()
    [(_, window)] = windows(chat, case)
    assert window.request["messages"] == case["request"]["messages"][:2]


def test_arguments_cut_off(chat, case):
    for format, window in windows(chat, case):
        [call] = sent(ToolCall, format, window)

        assert list(call.args.values()) == ['{"path": "a.t'] and window.edits


def test_no_ids_at_all(chat, case):
    pairs = [(one.call.args["city"], one.output.output["sky"]) for one in chat.tool_calls()]
    assert pairs == [("Oslo", "snow"), ("Lima", "sun")]
    for format, window in windows(chat, case):
        ids, outputs = [call.call_id for call in sent(ToolCall, format, window)], sent(ToolOutput, format, window)

        assert ids == [output.call_id for output in outputs] and "snow" in str(outputs[0].output)
        assert ids == [None, None] if format == "gemini" else len(set(ids) - {None}) == 2
        assert fit(chat.messages(), None, format=format).request == window.request


def test_long_ids_with_one_prefix(chat, case):
    [(format, window)] = windows(chat, case)
    ids = [call.call_id for call in sent(ToolCall, format, window)]

    assert {output.call_id: output.output for output in sent(ToolOutput, format, window)} == {ids[0]: "A", ids[1]: "B"}
    assert max(map(len, ids)) <= 40
    assert [chat.tool_call(item["call_id"]).output.output for item in case["request"]["input"][1:3]] == ["A", "B"]


def test_unsigned_call_for_gemini(chat, case):
    [(_, window)] = windows(chat, case)

    assert list(map(base64.b64decode, signatures_in(window.request))) == [b"skip_thought_signature_validator"]
    assert "Check first." not in json.dumps(window.request)


def test_signature_under_pressure(chat, case):
    [(_, window)] = windows(chat, case, 1000)

    assert window.request["messages"][1] == case["request"]["messages"][1]
    assert window.tokens <= 1000 and [edit.kind for edit in window.edits] == ["shortened"]
    with pytest.raises(BudgetTooSmall):
        chat.window(100, format="anthropic")


def test_half_an_emoji(chat, case):
    for _, window in windows(chat, case):
        assert "cut here \ufffd".encode() in json.dumps(window.request, ensure_ascii=False).encode()


def test_approved_two_days_later(chat, case):
    assert chat.tool_call("c1").status == "ok"
    for format, window in windows(chat, case):
        *earlier, last = window.request["messages"]

        assert earlier == fit(chat.messages()[:-1], None, format=format).request["messages"]
        assert last["role"] == "user" and "refund" in last["content"] and "approved" in last["content"]


def test_five_cache_marks(chat, case):
    [(_, window)] = windows(chat, case)

    assert ["cache_control" in json.dumps(message) for message in window.request["messages"]] == [False] + [True] * 4


def test_chinese_budget(chat, case):
    [(_, window)] = windows(chat, case, 300)
    texts = [text for message in window.request["messages"] for text in strings_in(message["content"])]

    assert 200 < sum(len(o200k().encode(text)) + 4 for text in texts) <= 345
