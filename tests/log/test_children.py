from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from store import Conflict, NotFound, NotOwner
from tests.cli.conftest import Command
from tests.samples import calls, says, user


def test_a_child_has_its_parents_owner_and_is_listed_only_under_it(db):
    db.conversation("c", owner="ann").append(user())
    chat = db.conversation("c")
    chat.child("b").append(user())
    chat.child("a")

    assert chat.child("b").messages() == [user()]
    assert [(one.child_name, one.parent, one.owner) for one in chat.children()] == [
        ("b", "c", "ann"),
        ("a", "c", "ann"),
    ]
    assert [(one.id, one.parent, one.version) for one in db.conversations()] == [("c", None, 1)]
    assert chat.fork("copy").children() == [] and chat.child("b").fork("free").info().parent is None


def test_ids_stay_short_and_apart(chat):
    long = "x" * 255
    deep = chat.child(long).child(long).child(long)
    ids = {deep.child(long + "a").id, deep.child(long + "b").id, chat.child("a/b").id, chat.child("a").child("b").id}

    assert len(ids) == 4 and max(map(len, ids)) <= 256


def test_the_link_never_names_a_call_that_took_the_place_of_its_own(chat):
    chat.append([user(), calls("a")])
    with pytest.raises(NotFound, match="ref"):
        chat.child("helper", call="m0p0")
    assert chat.children() == []
    chat.child("helper", call="m1p0")
    assert chat.child("helper").info().parent_call == "m1p0"

    chat.append(calls("b"), at=1)
    assert chat.children()[0].parent_call is None
    assert chat.child("helper", call="m1p0").info().parent_call == "m1p0"


def test_a_conversation_of_someone_else_never_becomes_a_child(db):
    for id, owner, error in (("c", {"owner": "ann"}, NotOwner), ("d", {}, Conflict)):
        chat = db.conversation(id, **owner)
        (child := chat.child("helper")).delete()
        db.conversation(child.id, owner="bob").append(user())

        with pytest.raises(error):
            chat.child("helper")
        assert chat.children() == []


def test_deleting_takes_all_below_and_no_handle_brings_one_back(db, sql):
    chat = db.conversation("c")
    grandchild = chat.child("a").child("b")
    grandchild.append(says())
    chat.delete()

    with pytest.raises(NotFound):
        grandchild.append(says())
    assert sql("SELECT id FROM store_conversations") == []


def test_a_delete_that_races_new_children_leaves_no_orphan(db):
    chat = db.conversation("c")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: chat.child(str(number)) if number % 3 else chat.delete(), range(30)))

    assert db.check() == []


def test_expire_judges_a_family_by_its_newest_change(db, target, sql, monkeypatch):
    monkeypatch.setattr("store.log.retention._FAMILIES_AT_ONCE", 1)
    busy = db.conversation("busy").child("a").child("b")
    db.conversation("idle").child("a")
    (parent := db.conversation("parent")).child("old")
    line = datetime.now(UTC)
    busy.append(user())
    parent.append(user())

    assert db.expire(before=line) == 1
    assert len(sql("SELECT id FROM store_conversations")) == 5


def test_check_finds_an_orphan_and_erase_takes_it(db, sql):
    db.conversation("c", owner="ann").child("a").append(says())
    sql("DELETE FROM store_conversations WHERE id = 'c'")

    assert ["its parent 'c' is missing" in fault for fault in db.check()] == [True]
    db.erase(owner="ann")
    assert sql("SELECT id FROM store_conversations") == []


def test_the_command_shows_exports_and_counts_children(db, target):
    cli, chat = Command(target), db.conversation("c", owner="ann")
    chat.append([user(), calls("a")])
    (child := chat.child("helper", call="m1p0")).append(user())

    for command in (["list"], ["show", "c"], ["calls", "a"], ["export", "--owner", "ann"]):
        assert child.id in cli(*command)
    assert cli.json("list")[0]["children"][0]["parent_call"] == "m1p0"
    assert "3 messages, with those of 1 child conversation" in cli("erase", "--owner", "ann", "--yes")


def test_a_family_ends_where_a_damaged_link_leads_to_another_owner(db, sql):
    db.conversation("anns", owner="ann").append(user())
    db.conversation("bobs", owner="bob").append(user())
    sql("UPDATE store_conversations SET parent_id = 'anns', child_name = 'stray' WHERE id = 'bobs'")

    assert db.conversation("anns").children(deep=True) == []
    db.erase(owner="ann")
    assert db.conversation("bobs").messages() == [user()]
