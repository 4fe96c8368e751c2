import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from store import EVERYONE, AsyncStore, Conflict, DatabaseError, InvalidArgument, LimitExceeded, NotFound, NotOwner
from tests.cli.conftest import Command
from tests.samples import says, user


@pytest.fixture(params=["conversation", "owner"])
def state(request, common_db, chat):
    return chat.state if request.param == "conversation" else common_db.state(owner=chat.id)


def test_values_come_back_as_they_were_put(state):
    for value in (None, "", b"", b"\0\xff", "a\0\ud83d", {"n": [10**30, float("inf")]}, False):
        assert state.put("", "k", value)
        assert state.get("", "k", "absent") == value and type(state.get("", "k")) is type(value)
    assert state.get("other", "k", "absent") == "absent"
    assert (state.delete("", "k"), state.delete("", "k"), state.list("")) == (True, False, [])


def test_keys_are_listed_by_code_point_and_a_prefix_is_only_text(state):
    keys = sorted(["", "B", "a", "a%", "a_", "ab", "b", "é", "\ud7ffx", "\ue000", "\U0010ffff", "\U0010ffffz"])
    for key in reversed(keys):
        state.put("n", key, key)
    state.put("m", "a", 0)

    for prefix in ("", "a", "a%", "\ud7ff", "\U0010ffff", "z"):
        assert state.list("n", prefix=prefix) == [(key, key) for key in keys if key.startswith(prefix)]
    assert state.list("n", prefix="a", after="a", limit=2) == [("a%", "a%"), ("a_", "a_")]
    assert state.list("n", after="a", reverse=True) == [("B", "B"), ("", "")]


def test_one_of_many_writers_puts_a_value_that_is_absent(state):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda number: state.put("n", "k", number, if_absent=True), range(6)))

    assert won.count(True) == 1 and state.get("n", "k") == won.index(True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [((1, "k", 0), "namespace"), (("n", "\0", 0), "key"), (("n", "k", object()), "JSON"), (("🧳" * 256,) * 3, "bytes")],
)
def test_bad_input_writes_nothing(chat, given, cause):
    with pytest.raises((InvalidArgument, LimitExceeded), match=cause):
        chat.state.put(*given)
    with pytest.raises((InvalidArgument, LimitExceeded), match=cause):
        chat.append(user(), state={given[0]: {given[1]: given[2]}})
    assert chat.info().created_at is None


def test_an_append_writes_messages_and_state_together_or_neither(chat):
    chat.append([], state={"n": {"first": 0}})
    chat.append(user(), key="k", state={"n": {"k": 1}}, expect=0)
    chat.append(user(), key="k", state={"n": {"k": 2}})
    with pytest.raises(Conflict):
        chat.append(says(), expect=0, state={"n": {"k": 3}})
    with pytest.raises(InvalidArgument, match="dict of dicts"):
        chat.append(says(), state={"k": 4})

    assert (chat.state.list("n"), chat.messages()) == ([("first", 0), ("k", 1)], [user()])


def test_the_version_ignores_state_but_expiry_does_not_and_a_fork_copies_it(db):
    chat = db.conversation("c")
    chat.append(user())
    line = datetime.now(UTC)
    chat.state.put("n", "k", b"1")

    assert db.expire(before=line) == 0
    assert chat.append(says(), expect=1).version == 2
    assert chat.fork("copy", stop=0).state.get("n", "k") == b"1"
    chat.delete()
    assert chat.state.get("n", "k") is None
    with pytest.raises(NotFound):
        db.conversation("c", create=False).state.put("n", "k", 1)


def test_check_finds_damaged_state_and_mends_a_ledger_of_the_wrong_owner(db, sql):
    chat = db.conversation("c", owner="ann")
    chat.append(says(), state={"n": {"k": 1}})
    db.state(owner="ann").put("n", "k", b"1")
    assert db.check() == []
    sql("UPDATE store_state SET body = '{'")
    sql("UPDATE store_owner_state SET data = NULL")
    sql("UPDATE store_requests SET owner = NULL")

    assert len(db.check(repair=True)) == 3
    assert ["state of" in fault for fault in db.check()] == [True, True]
    with pytest.raises(DatabaseError, match="cannot be decoded"):
        chat.state.get("n", "k")


def test_the_command_asks_before_it_erases_an_owner_who_has_only_state(db, target):
    db.state(owner="ann").put("n", "k", 1)

    assert "Nothing was deleted" in Command(target).error("erase", "--owner", "ann", input="n\n")
    assert db.state(owner="ann").get("n", "k") == 1


def test_state_and_children_can_be_awaited(target):
    async def use():
        async with AsyncStore(target, owner=EVERYONE) as db:
            chat = db.conversation("c", owner="ann")
            await (await chat.child("helper")).state.put("n", "k", 1)
            await db.state(owner="ann").put("n", "k", 2)
            [child] = await chat.children()
            return await db.conversation(child.id).state.list("n"), await db.state(owner="ann").get("n", "k")

    assert asyncio.run(use()) == ([("k", 1)], 2)


def test_an_owners_values_are_put_with_an_append_or_not_at_all(db):
    chat, anns = db.conversation("c"), db.state(owner="ann")
    chat.append(user(), state={"plan": {"step": 1}, anns: {"likes": {"seat": "aisle"}}})
    with pytest.raises(Conflict):
        chat.append(says(), expect=0, state={anns: {"likes": {"seat": "window"}}})
    with pytest.raises(InvalidArgument, match="state of an owner"):
        chat.append(says(), state={db.conversation("d").state: {"plan": {"step": 2}}})

    assert (chat.state.list("plan"), anns.list("likes")) == ([("step", 1)], [("seat", "aisle")])
    assert chat.messages() == [user()]


def test_a_child_can_be_found_without_being_made(chat):
    chat.child("a").append(user())

    assert chat.child("a", create=False).messages() == [user()]
    with pytest.raises(NotFound, match="no child"):
        chat.child("b", create=False)
    assert [info.child_name for info in chat.children()] == ["a"]


def test_a_view_puts_no_other_owners_values_with_an_append(db):
    view, bobs = db.for_owner("ann"), db.state(owner="bob")
    chat, values = view.conversation("c"), {"likes": {"seat": "aisle"}}
    chat.append(user(), state={db.state(owner="ann"): values})

    for handle in (chat, chat.fork("copy"), chat.child("helper"), chat.child("helper", create=False)):
        for state in ({bobs: values}, {view.state(): {bobs: values}}):
            with pytest.raises(NotOwner, match="view for 'ann'"):
                handle.append(says(), state=state)
    assert (bobs.namespaces(), view.state().namespaces(), chat.messages()) == ([], ["likes"], [user()])

    db.conversation("c", owner="ann").append(says(), state={bobs: values})
    assert bobs.namespaces() == ["likes"]
