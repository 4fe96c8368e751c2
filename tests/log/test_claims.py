"""Deciding and claiming a call by hand."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from store import Conflict, InvalidArgument, LimitExceeded, Message, Policy, Store, Text, ToolCall, ToolOutput
from tests.samples import user


def refund(euros=40, id="r"):
    return ToolCall("refund", {"euros": euros}, id)


def paid(text="Paid.", id="r", flag=None):
    return Message("tool", [ToolOutput("refund", text, flag, id)])


@pytest.fixture
def chat(db):
    chat = db.conversation("c")
    chat.append([user(), Message("assistant", [refund(), ToolCall("look", {}, "l")])])
    return chat


def the(chat):
    return chat.tool_call("r")


def told(chat):
    parts = [part for message in chat.window(None).messages for part in message.content]
    return next(part.output for part in parts if isinstance(part, ToolOutput) and part.call_id == "r")


def test_of_many_who_claim_one_may_run(db, chat):
    token = the(chat).token
    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(lambda _: db.conversation("c").claim(token), range(6))) == 1

    assert the(chat).status == "running" and the(chat).started_at > the(chat).called_at
    assert [one.call.name for one in db.tool_calls(status="running")] == ["refund"]
    assert db.check() == []


@pytest.mark.parametrize("status", ["waiting", "void"])
def test_a_call_that_waits_or_is_void_cannot_be_claimed(chat, status):
    chat.mark(the(chat).ref, status)

    assert not chat.claim(the(chat))


@pytest.mark.parametrize("is_claimed", [True, False])
@pytest.mark.parametrize(
    "remove",
    [
        lambda chat: chat.pop(),
        lambda chat: chat.truncate(2, keep=True),
        lambda chat: chat.append(user(), at=2),
        lambda chat: chat.replace(2, user()),
    ],
)
def test_removing_an_output_does_not_let_the_call_run_again(db, chat, remove, is_claimed):
    assert not is_claimed or chat.claim(the(chat))
    chat.append(paid())
    remove(chat)

    assert the(chat).output is None and not chat.claim(the(chat))
    with pytest.raises(Conflict, match="started"):
        chat.decide(the(chat), True)
    assert db.check(repair=True) == [] and not chat.claim(the(chat))


def test_a_claim_goes_to_a_branch_and_back(chat):
    chat.claim(the(chat))
    reply = chat.entry(1).id
    chat.truncate(1, keep=True)
    chat.switch(reply)

    assert the(chat).status == "running" and not chat.claim(the(chat))


def test_a_decision_is_made_once_whatever_a_sibling_does(chat):
    chat.mark(the(chat).ref, "waiting")
    token = the(chat).token
    chat.append(Message("tool", [ToolOutput("look", "Seen.", None, "l")]))
    chat.decide(token, False, by="ann", reason="Too much.")

    decision = the(chat).decision
    assert (the(chat).status, decision.approved, decision.by, decision.reason) == ("void", False, "ann", "Too much.")
    assert told(chat) == "This call was not run. It was declined: Too much."
    for again in (lambda: chat.decide(token, True), lambda: chat.mark(the(chat).ref, "pending")):
        with pytest.raises(Conflict, match="decided"):
            again()


@pytest.mark.parametrize(("status", "approved"), [("pending", True), ("void", False)])
def test_marking_a_waiting_call_decides_it(chat, status, approved):
    chat.mark(the(chat).ref, "waiting")
    chat.mark(the(chat).ref, status)

    assert (the(chat).status, the(chat).decision.approved) == (status, approved)


def test_a_call_that_has_started_can_be_neither_decided_nor_marked(chat):
    chat.claim(the(chat))

    for change in (lambda: chat.decide(the(chat), False), lambda: chat.mark(the(chat).ref, "void")):
        with pytest.raises(Conflict):
            change()
    with pytest.raises(InvalidArgument, match="claim"):
        chat.mark(chat.tool_call("l").ref, "running")


@pytest.mark.parametrize("later", [user("No, cancel that."), Message("assistant", "Never mind.")])
def test_a_call_that_was_overtaken_cannot_be_approved(chat, later):
    chat.mark(the(chat).ref, "waiting")
    chat.append([Message("tool", [ToolOutput("look", "Seen.", None, "l")]), later])

    with pytest.raises(Conflict, match="overtaken"):
        chat.decide(the(chat), True)
    chat.mark(the(chat).ref, "void")
    assert the(chat).status == "void"


@pytest.mark.parametrize("later", [user("No, cancel that."), Message("assistant", "Never mind.")])
@pytest.mark.parametrize("is_approved", [True, False])
def test_a_call_that_was_overtaken_cannot_be_claimed(chat, later, is_approved):
    if is_approved:
        chat.decide(the(chat), True)
    chat.append([Message("tool", [ToolOutput("look", "Seen.", None, "l")]), later])

    assert not chat.claim(the(chat)) and the(chat).started_at is None
    chat.pop()
    assert chat.claim(the(chat))


@pytest.mark.parametrize("euros", [40, 4000])
def test_a_token_does_not_name_the_call_that_took_its_place(chat, euros):
    shown = the(chat)
    chat.append(Message("assistant", [refund(euros)]), at=1, keep=True)

    assert the(chat).ref == shown.ref
    for stale in (lambda: chat.decide(shown.token, True), lambda: chat.claim(shown)):
        with pytest.raises(Conflict, match="replaced"):
            stale()


def test_an_approval_lapses_when_the_arguments_change(chat):
    chat.decide(the(chat), True)
    chat.replace(1, Message("assistant", [Text("Gladly."), refund()]))
    assert the(chat).decision.approved

    chat.replace(1, Message("assistant", [refund(4000)]))
    assert (the(chat).status, the(chat).decision, chat.claim(the(chat))) == ("waiting", None, False)


def test_bad_input_changes_nothing(chat):
    token, other = the(chat).token, chat.fork("other")
    version = chat.info().version

    for forged in ("r", "m1p0", token[:-1], token + "\0", None, 7):
        with pytest.raises(InvalidArgument, match="token"):
            chat.decide(forged, True)
    for foreign in (the(other).token, "m9" + token[2:], "m1p1" + token[4:]):
        with pytest.raises(Conflict):
            chat.claim(foreign)
    with pytest.raises(InvalidArgument, match="True or False"):
        chat.decide(token, "no")
    with pytest.raises(LimitExceeded):
        chat.decide(token, False, reason="x" * 10_001)
    assert chat.info().version == version


def test_a_fork_needs_an_approval_of_its_own(chat):
    chat.decide(the(chat), True, by="ann")
    copy = chat.fork("copy")

    assert (the(copy).status, the(copy).decision, copy.claim(the(copy))) == ("pending", None, False)
    copy.decide(the(copy), True)
    assert copy.claim(the(copy)) and chat.claim(the(chat))


@pytest.mark.parametrize("format", ["archive", "anda"])
def test_a_call_that_was_imported_is_not_claimed(db, chat, tmp_path, format):
    chat.claim(chat.tool_call("l"))
    db.export(tmp_path / "all.jsonl", format=format)

    with Store(":memory:") as other:
        other.import_file(tmp_path / "all.jsonl")
        copy = other.conversation("c")
        assert [copy.claim(one) for one in copy.tool_calls()] == [False, False]
        assert format != "archive" or copy.tool_calls() == chat.tool_calls()
        assert other.check() == [] and other.import_file(tmp_path / "all.jsonl").unchanged == 1


def test_only_its_holder_can_hand_a_claim_back(db, chat):
    chat.decide(the(chat), True)
    chat.claim(the(chat))

    with pytest.raises(Conflict):
        db.conversation("c").release(the(chat))
    chat.release(the(chat))
    assert (the(chat).status, the(chat).decision) == ("waiting", None)
    chat.decide(the(chat), True)
    assert chat.claim(the(chat))


def test_a_redaction_reaches_a_decision(db, chat):
    chat.decide(the(chat), False, by="hunter2", reason="It names hunter2.")
    chat.window(Policy(1000))

    assert chat.redact("hunter2") == 2
    db.export(archive := io.BytesIO())
    assert b"hunter2" not in archive.getvalue() and "hunter2" not in told(chat)


@pytest.mark.parametrize(
    ("output", "flag", "status"),
    [
        ("Error: card declined", None, "error"),
        ("\x1b[31m Error", None, "error"),
        ({"result": "Error: card declined"}, None, "error"),
        ([Text("Traceback (most recent call last):\n  ...")], None, "error"),
        ("Errors: 0", None, "ok"),
        ("Error-free.", None, "ok"),
        ("Traceback printing is off.", None, "ok"),
        ("No Error", None, "ok"),
        ("Error: card declined", False, "ok"),
        ("Paid.", True, "error"),
    ],
)
def test_one_verdict_on_failure(db, chat, output, flag, status):
    chat.append(paid(output, flag=flag))

    assert (the(chat).status, the(chat).output) == (status, paid(output, flag=flag).content[0])
    assert sum(tool.errors for tool in db.tool_stats()) == (status == "error")
    assert db.check() == []


def test_a_replaced_output_is_judged_anew_unless_it_was_marked(db, chat):
    chat.append(paid("Error: card declined"))
    chat.replace(2, paid())
    assert the(chat).status == "ok"

    chat.replace(2, paid("Error 404 is the title of the book."))
    chat.mark(the(chat).ref, "ok")
    chat.redact("book")
    assert (db.check(repair=True), the(chat).status) == ([], "ok")
