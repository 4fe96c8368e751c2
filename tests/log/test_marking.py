import pytest

from store import Conflict, InvalidArgument, NotFound
from store.window.repairs import NOT_RUN, UNKNOWN_OUTCOME, WAITING
from tests.cli.conftest import Command
from tests.rules import violations
from tests.samples import answer, calls, says, task, user


def statuses(chat):
    return [one.status for one in chat.tool_calls()]


@pytest.fixture
def marked(db):
    """Its last four calls are waiting, void, failed by a mark, and pending."""
    chat = db.conversation("c", owner="ann")
    chat.append([*task(6), user(), calls("w", "v", "e", "p"), answer("e")])
    for id, status in (("w", "waiting"), ("v", "void"), ("e", "error")):
        chat.mark(chat.tool_call(id).ref, status)
    return chat


def test_calls_are_found_and_counted_by_their_marks(db, marked):
    for id, status in (("w", "waiting"), ("v", "void"), ("e", "error"), ("p", "pending")):
        found = *marked.tool_calls(status=status), *db.tool_calls(status=status, owner="ann")

        assert [one.call.call_id for one in found] == [id, id]
    [tool] = db.tool_stats()
    assert (tool.errors, tool.pending, tool.waiting, tool.void, tool.failure_rate) == (1, 1, 1, 1, 1 / 7)
    assert marked.info().version == 4


def test_a_window_says_why_each_call_has_no_output(marked):
    def outputs(**options):
        parts = [part for message in marked.window(2000, **options).messages[-4:] for part in message.content]
        return {part.call_id: part.output for part in parts}

    assert outputs() == {"w": WAITING, "v": NOT_RUN, "e": "found", "p": UNKNOWN_OUTCOME}
    assert outputs(pending=lambda call: "Soon.") == {"w": "Soon.", "v": NOT_RUN, "e": "found", "p": "Soon."}
    marked.append([says(), user(), answer("w")])
    for format in ("anthropic", "gemini", "openai-chat", "openai-responses"):
        request = marked.window(2000, format=format).request

        assert WAITING in repr(request) and not violations(format, request)


def test_marks_survive_a_repair_a_prune_and_a_fork(db, marked, sql):
    expected = ["waiting", "void", "error", "pending"]
    assert db.check() == []
    sql("UPDATE store_tool_calls SET status = 'ok'")

    assert db.check(repair=True) and statuses(marked)[-4:] == expected
    assert marked.prune(250) and statuses(marked)[-4:] == expected
    assert statuses(marked.fork("copy"))[-4:] == expected
    assert statuses(marked.fork("earlier", stop=15))[-4:] == ["waiting", "void", "pending", "pending"]
    assert db.check() == []


@pytest.mark.parametrize("before", ["waiting", "void", "pending"])
def test_removing_an_output_takes_its_mark_and_gives_the_call_its_own_again(db, before):
    chat = db.conversation("c")
    chat.append([user(), calls("a")])
    chat.mark("m1p0", before)
    chat.append(answer("a"))
    assert statuses(chat) == ["ok"]
    chat.mark("m1p0", "error")

    chat.pop()
    assert (statuses(chat), db.check()) == ([before], [])
    chat.append(answer("a"))
    assert (statuses(chat), db.check()) == (["ok"], [])


def test_an_outputs_mark_travels_with_its_branch(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a"), answer("a")])
    chat.mark("m1p0", "error")
    first = chat.entry(2).id
    chat.append(answer("a"), at=2, keep=True)
    assert statuses(chat) == ["ok"]

    chat.switch(first)
    assert (statuses(chat), db.check()) == (["error"], [])


def test_a_call_that_was_void_from_the_start_can_be_made_pending(db):
    chat = db.conversation("c")
    chat.append([user(), calls("a", stop_reason="max_tokens")])
    chat.mark("m1p0", "pending")

    assert (db.check(repair=True), statuses(chat)) == ([], ["pending"])
    assert chat.window(500).messages[-1].content[0].output == UNKNOWN_OUTCOME


def test_a_mark_that_does_not_fit_changes_nothing(chat):
    with pytest.raises(NotFound):
        chat.mark("m1p0", "void")
    chat.append([user(), calls("a", "b", "c"), answer("b", error=True), answer("c", error=False)])
    for ref, status, error, cause in [
        ("m1p0", "ok", InvalidArgument, "no output"),
        ("m1p1", "waiting", InvalidArgument, "has an output"),
        ("m1p1", "ok", InvalidArgument, "is_error=True"),
        ("m1p2", "error", InvalidArgument, "is_error=False"),
        ("m1p0", "approved", InvalidArgument, "one of"),
        (1, "void", InvalidArgument, "ref"),
        ("m0p0", "void", NotFound, "ref"),
        ("a", "void", NotFound, "ref"),
    ]:
        with pytest.raises(error, match=cause):
            chat.mark(ref, status)
    with pytest.raises(Conflict):
        chat.mark("m1p0", "void", expect=0)

    assert (statuses(chat), chat.info().version) == (["pending", "error", "ok"], 1)


def test_the_command_shows_marks(marked, target):
    cli = Command(target)

    assert [line.split()[1] for line in cli("show", "c").splitlines() if "status:" in line] == statuses(marked)[-4:]
    assert "waiting" in cli("calls", "--status", "waiting")
    assert "It waits for approval" in cli("export", "c", "--format", "html")
