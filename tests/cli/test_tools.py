"""What the command shows of a call's decision, claim and time."""

import re

import pytest

from store import Message, ToolCall, ToolOutput
from tests.samples import user


@pytest.fixture
def paid(db):
    """The call that ran. Beside it, one runs and one was declined."""
    chat = db.conversation("c")
    chat.append([user(), Message("assistant", [ToolCall("refund", {}, id) for id in ("paid", "runs", "refused")])])
    chat.decide(chat.tool_call("paid"), True, by="ann")
    chat.decide(chat.tool_call("refused"), False, by="bob", reason="Too\x1b[2J [red]much.")
    assert chat.claim(chat.tool_call("paid")) and chat.claim(chat.tool_call("runs"))
    chat.append(Message("tool", [ToolOutput("refund", "Paid.", None, "paid")]))
    return chat.tool_call("paid")


def test_calls_shows_the_decision_and_the_time_since_the_claim(cli, paid, sql):
    sql("UPDATE store_tool_calls SET called_at = called_at - 60000000, started_at = answered_at - 1500000")
    [as_json] = cli.json("calls", "paid")

    assert re.search(r"paid .* ok .* approved .* 1\.50 s", cli("calls")) and "1.50 s" in cli("stats")
    assert (as_json["seconds"], as_json["decision"]["by"]) == (1.5, "ann")
    assert as_json["decision"]["at"] == paid.decision.at.isoformat()
    assert all("approved by ann" in text and "took 1.50 s" in text for text in (cli("calls", "paid"), cli("show", "c")))


def test_a_call_that_runs_and_one_that_was_declined_are_shown_as_such(cli, paid):
    shown = cli("show", "c")

    assert "runs" in cli("calls", "--status", "running") and "1 running, 1 void" in cli("stats")
    assert re.search(r"status: running\s+started at", shown) and re.search(r"declined by bob .*\[red\]much", shown)
    assert "\x1b" not in shown


def test_calls_are_found_by_position(db, paid):
    chat = db.conversation("c")

    assert [len(chat.tool_calls(**span)) for span in ({"stop": 1}, {"start": 1, "stop": 2}, {"start": 2})] == [0, 3, 0]
