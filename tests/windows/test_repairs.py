"""What a window does about each history that its provider would refuse."""

import json

import pytest

from harness.shared import APIS
from store import BudgetTooSmall, Message, ToolCall, fit, formats
from tests import made_up
from tests.rules import violations

BROKEN = {case["id"]: (provider, case) for provider in APIS for case in made_up.cases(provider, ["broken"])}
EDITS = {
    "openai-chat-half-answered": {("stand-in", 1)},
    "openai-chat-answered-late": {("stand-in", 1), ("late", 4)},
    "openai-chat-no-call": {("orphan", 1), ("joined", 2)},
    "openai-chat-long-id-and-odd-name": {("id", 1), ("mended", 1)},
    "openai-responses-an-id-that-comes-back": {("id", 3)},
    "openai-responses-cut-off-after-reasoning": {("dropped", 1), ("joined", 2)},
    "openai-responses-unanswered": {("stand-in", 2)},
    "anthropic-an-id-that-comes-back": {("id", 3)},
    "anthropic-text-before-the-result": {("id", 1), ("moved", 2)},
    "anthropic-blank-text": {("dropped", 1), ("mended", 3)},
    "anthropic-search-cut-off": {("dropped", 1)},
    "gemini-unsigned": {("mended", 1)},
    "gemini-half-answered": {("stand-in", 1)},
    "gemini-an-id-twice-in-split-turns": {("id", 2), ("joined", 2), ("mended", 2)},
    "gemini-a-call-first": {("opened", None)},
    "gemini-interactions-unsigned": {("dropped", 1), ("mended", 2)},
    "gemini-interactions-half-answered": {("stand-in", 3)},
    "gemini-interactions-a-call-first": {("opened", None)},
    "gemini-interactions-search-cut-off": {("dropped", 2)},
    "gemini-interactions-system-before-a-reply": {("mended", 1)},
    "gemini-interactions-tools-change-before-a-reply": {("bridged", None)},
}


@pytest.mark.parametrize("id", BROKEN)
def test_a_repair_is_accepted_and_explained_and_leaves_the_log_alone(chat, id):
    provider, case = BROKEN[id]
    for message in formats.read(provider, case["request"]):
        chat.append(message)
    window = chat.window(None, format=provider)

    assert violations(provider, window.request) == []
    assert {(edit.kind, edit.position) for edit in window.edits} == EDITS[id]
    assert formats.write(provider, chat.messages()) == case["request"]


@pytest.mark.parametrize("format", APIS)
def test_only_the_call_that_has_no_output_gets_a_stand_in(format):
    provider, case = BROKEN["openai-chat-half-answered"]
    sent = json.dumps(fit(formats.read(provider, case["request"]), None, format=format).request)

    assert (sent.count("Departures at 18:30"), sent.count("outcome is unknown")) == (1, 1)


def test_a_stand_in_is_never_shortened():
    log = [Message("user", "Pay."), Message("assistant", [ToolCall("pay", {"note": "word " * 400}, "c1")])]
    with pytest.raises(BudgetTooSmall) as refused:
        fit(log, 0, format="anthropic")
    least, whole = (fit(log, budget, format="anthropic") for budget in (refused.value.needed, None))

    assert least.tokens < whole.tokens and least.messages[-1] == whole.messages[-1]
