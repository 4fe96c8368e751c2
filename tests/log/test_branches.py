"""Keeping a tail as a branch, and going back to it."""

import pytest

from store import Conflict, InvalidArgument, Message, NotFound
from tests.samples import answer, calls, says, task, user


def named(*ids):
    return [Message("user", id, id=id) for id in ids]


def path(chat):
    return "".join(entry.id for entry in chat.entries())


def alternatives(chat, where):
    return "".join(entry.id for entry in chat.branches(where))


@pytest.fixture
def tree(chat):
    """After a come b, f or g. After b come c and d, or else e."""
    chat.append(named(*"abcd"))
    for id, at in (("e", 2), ("f", 1), ("g", 1)):
        chat.append(named(id), at=at, keep=True)
    return chat


def test_alternatives_come_oldest_first_whichever_is_current(tree):
    for id in "fbg":
        tree.switch(id)

        assert alternatives(tree, 1) == alternatives(tree, "f") == "bfg"
        assert [entry.branches for entry in tree.branches(1)] == [3, 3, 3]
        assert tree.entries(start=1, stop=2)[0].branches == 3
    assert [tree.entry(id).branches for id in "abcde"] == [1, 3, 2, 1, 2]
    assert alternatives(tree, "e") == "ce"


def test_a_switch_goes_down_to_where_the_path_was_last_left(tree):
    for id, expected in (("b", "abe"), ("g", "ag"), ("c", "abcd"), ("f", "af"), ("b", "abcd")):
        version = tree.info().version
        tree.switch(id, expect=version)

        assert (path(tree), tree.info().version, tree.info().messages) == (expected, version + 1, len(expected))
    assert [entry.branches for entry in tree.entries()] == [1, 3, 2, 1]


def test_a_switch_that_is_refused_or_needless_changes_nothing(tree):
    before = tree.info()
    for id, options, error in (("x", {}, NotFound), (1, {}, InvalidArgument), ("b", {"expect": 1}, Conflict)):
        with pytest.raises(error):
            tree.switch(id, **options)
    with pytest.raises(Conflict, match="the id 'a'"):
        tree.append(named("a"), at=1, keep=True)
    with pytest.raises(InvalidArgument, match="keep"):
        tree.truncate(0, keep="no")
    tree.switch("a")

    assert (tree.info(), alternatives(tree, 1)) == (before, "bfg")


def test_a_kept_truncation_is_found_at_the_end(tree):
    assert tree.truncate(0, keep=True) == 2
    assert (path(tree), alternatives(tree, 0)) == ("", "a")

    tree.append(named("z"))
    assert tree.entries()[0].branches == 2
    tree.switch("d")
    assert path(tree) == "abcd"


@pytest.mark.parametrize(
    "remove", [lambda chat: chat.pop(), lambda chat: chat.truncate(1), lambda chat: chat.append([], at=1)]
)
def test_removing_a_message_removes_the_branches_below_it(tree, remove):
    tree.switch("e")
    tree.pop()
    remove(tree)

    assert alternatives(tree, 1) == "fg"
    for id in "bcde":
        with pytest.raises(NotFound):
            tree.entry(id)


def test_a_prune_takes_the_branches_of_what_it_deletes_and_leaves_the_others_sound(db):
    chat = db.conversation("c")
    chat.append([user(), says(id="early")])
    chat.append([*task(6)[1:], user(), says(id="late")], at=1, keep=True)
    chat.append(says("In Oslo."), at=14, keep=True)

    assert chat.prune(120)
    with pytest.raises(NotFound):
        chat.entry("early")
    chat.switch("late")
    assert chat.window(None).messages[-1].id == "late"
    assert db.check() == []


def test_calls_summaries_and_search_follow_the_path(db):
    db.enable_search()
    chat = db.conversation("c")
    chat.append([user(), calls("a"), answer("a", "lost", error=True), calls("b", stop_reason="interrupted")])
    chat.summarize("Asked.", through=0)
    chat.summarize("It is lost.", through=2)

    def state():
        return chat.entries(), chat.tool_calls(), chat.summary(), db.search("lost"), chat.window(None).request

    before, last = state(), chat.entry(3).id
    chat.truncate(2, keep=True)
    assert ([one.status for one in db.tool_calls()], chat.summary().text, db.search("lost")) == (
        ["pending"],
        "Asked.",
        [],
    )
    chat.append(answer("a"))
    chat.switch(last)

    assert state() == before
    assert [one.status for one in chat.tool_calls()] == ["error", "void"]
    assert db.check() == []


def test_the_same_id_on_two_branches_names_the_current_one(chat):
    chat.append(Message("user", "First", id="q"))
    chat.append(Message("user", "Second", id="q"), at=0, keep=True)

    assert chat.entry("q").message.text() == "Second"


def test_a_fork_has_no_branches(tree):
    copy = tree.fork(tree.id + " again")

    assert [(entry.id, entry.branches) for entry in copy.entries()] == [("a", 1), ("g", 1)]
    with pytest.raises(NotFound):
        copy.switch("b")


@pytest.mark.parametrize(
    ("damage", "fault", "is_mended"),
    [
        ("UPDATE store_branches SET sibling_number = 7", "differs from their messages", True),
        ("UPDATE store_branches SET first_position = 7", "differs from their messages", True),
        ("UPDATE store_branches SET parent_nonce = 7", "hangs from no message", False),
        ("DELETE FROM store_branches", "hangs from no message", False),
        ("UPDATE store_parts SET body = '{}' WHERE branch = 1", "cannot be decoded", False),
    ],
)
def test_check_knows_branches(db, sql, damage, fault, is_mended):
    chat = db.conversation("c")
    chat.append(named(*"ab"))
    for id in "cd":
        chat.append(named(id), at=1, keep=True)
    sql(damage)

    assert fault in db.check(repair=True)[0]
    assert (db.check() == []) == is_mended
