import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import BudgetTooSmall, Conflict, InvalidArgument, NotFound, Summary
from tests.logs import logs, pairs_by_the_book
from tests.samples import answer, calls, prose, says, system, task, user


def positions(chat, **bounds):
    return [entry.position for entry in chat.entries(**bounds)]


def test_pop_takes_the_newest_and_reopens_its_call(chat):
    chat.append([user(), calls("a"), answer("a")])

    assert chat.pop() == answer("a")
    assert chat.tool_call("a").status == "pending"
    assert [chat.pop(), chat.pop(), chat.pop()] == [calls("a"), user(), None]
    assert (chat.info().messages, chat.info().tokens, chat.info().version) == (0, 0, 4)


def test_truncate_frees_the_positions_that_it_removes(chat):
    chat.append(task(3))

    assert chat.truncate(2) == 5
    assert chat.truncate(9) == 0
    assert chat.append(answer("c0")).position == 2
    assert [found.status for found in chat.tool_calls()] == ["ok"]


def test_prune_deletes_what_the_window_leaves_out_and_keeps_positions(chat):
    chat.append([system(), *task(30)])
    window = chat.window(500, slack=0)

    removed = chat.prune(500)

    assert positions(chat) == window.positions == [0, 1, *range(window.cut, 62)]
    assert removed == window.cut - 2 > 0
    assert chat.window(500, slack=0).request == window.request
    assert chat.tool_call("c0") is None
    assert chat.append(says()).position == 62


def test_a_second_prune_spares_what_the_window_shows_from_before_the_gap(chat):
    chat.append([system(), *task(30)])
    chat.prune(500)
    before, version = positions(chat), chat.info().version

    assert chat.prune(500) == chat.prune(100_000) == 0
    assert (positions(chat), chat.info().version) == (before, version)


def test_last_counts_messages_across_a_gap(chat):
    chat.append([system(), *task(30)])
    chat.prune(500)
    kept = positions(chat)

    assert positions(chat, last=len(kept) - 1) == kept[1:]
    assert positions(chat, stop=kept[2], last=1) == [1]


def test_prune_keeps_an_output_whole_that_the_window_shortens(chat):
    chat.append([*task(3), calls("big"), answer("big", prose(5000))])

    chat.prune(300)

    assert chat.tool_call("big").output.output == prose(5000)


def test_a_late_output_is_an_orphan_once_its_call_is_pruned(db):
    chat = db.conversation("a")
    chat.append([user(), calls("late"), *task(30), answer("late", "approved")])

    chat.prune(400)

    assert [edit.kind for edit in chat.window(None, format="openai-chat").edits] == ["orphan", "bridged"]
    assert db.check() == []


@given(logs(), logs(), st.integers(50, 1500))
def test_pairing_stays_right_after_a_prune(new_chat, before, after, budget):
    chat = new_chat()
    chat.append(before)
    try:
        chat.prune(budget)
    except BudgetTooSmall:
        assert chat.messages() != [] and len(chat.messages()) == len(before)
    chat.append(after)

    at = {position: number for number, position in enumerate(positions(chat))}
    found = [(at[one.position], at.get(one.output_position)) for one in chat.tool_calls()]
    assert found == pairs_by_the_book(chat.messages())


def test_a_fork_is_a_conversation_of_its_own(db):
    chat = db.conversation("a", owner="ann")
    chat.append(task(2))
    chat.update(title="Bag", metadata={"n": 1})

    fork = db.conversation("a").fork("b", stop=4)
    assert fork.tool_call("c1").status == "pending"
    fork.append(answer("c1", "other"))
    chat.delete()

    info = fork.info()
    assert (info.id, info.owner, info.title, info.metadata, info.messages) == ("b", "ann", "Bag", {"n": 1}, 5)
    assert fork.messages() == [*task(2)[:4], answer("c1", "other")]
    assert db.check() == []


def test_a_fork_needs_a_source_and_a_free_id(db):
    db.conversation("a").append(user())

    with pytest.raises(Conflict, match="already"):
        db.conversation("a").fork("a")
    with pytest.raises(NotFound):
        db.conversation("missing").fork("b")


def test_a_deleted_conversation_begins_again_from_nothing(chat):
    chat.append(task(2), key="k")
    chat.window(1000)

    chat.delete()

    assert (chat.info().version, chat.messages(), chat.tool_calls()) == (0, [], [])
    assert not chat.append(user("New"), key="k", expect=0).replayed
    assert chat.window(1000).messages == [user("New")]


@pytest.mark.parametrize("title", ["Bag", "", '"quoted"', "nul \0 half \ud83d"])
def test_update_changes_only_what_it_is_given(chat, title):
    chat.append(user())
    chat.update(title=title, metadata={"z": 1, "a": "\0"})
    assert (chat.info().title, list(chat.info().metadata.items())) == (title, [("z", 1), ("a", "\0")])

    chat.update(metadata=None)

    assert (chat.info().title, chat.info().metadata, chat.info().version) == (title, None, 1)


def test_conversations_are_listed_last_changed_first_and_in_pages(db):
    for id in ["a", "B", "c", "A", "a"]:
        db.conversation(id).append(user())
    first = db.conversations(limit=3)

    assert [info.id for info in first] == ["a", "A", "c"]
    assert [info.id for info in db.conversations(after=first[-1])] == ["B"]


def test_the_newest_summary_stands_until_a_truncate_reaches_into_it(chat):
    chat.append(task(5))
    chat.summarize("early", through=2)
    chat.summarize("late \0", through=6)
    assert chat.summary() == Summary("late \0", 6)
    assert chat.fork(chat.id + "-fork", stop=6).summary() == Summary("early", 2)

    chat.truncate(7)
    assert chat.summary().through == 6
    chat.pop()
    assert chat.summary() == Summary("early", 2)
    chat.summarize("redone", through=0)
    assert chat.summary() == Summary("redone", 0)


def test_a_summary_needs_text_and_a_message_to_stand_for(chat):
    chat.append(user())

    with pytest.raises(InvalidArgument, match="no message at position 1"):
        chat.summarize("text", through=1)
    with pytest.raises(InvalidArgument, match="empty"):
        chat.summarize(" ", through=0)
