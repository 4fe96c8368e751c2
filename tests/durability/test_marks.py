"""What tells one conversation, version or message from another is random, so no clock or seed can confuse them."""

import random
import time

import pytest

from store import EVERYONE, NotOwner, Store
from tests.samples import says, task, user


@pytest.fixture(autouse=True)
def standing_clock(monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: 1_700_000_000 * 10**9)


def begin(db, owner):
    random.seed(1)
    chat = db.conversation("c", owner=owner)
    chat.append(user(f"I am {owner}."))
    return chat


def test_a_store_does_not_take_a_new_conversation_for_the_last_one_with_its_id(db, target):
    anns = begin(db, "ann")
    anns.window(100)
    with Store(target, owner=EVERYONE) as other:
        other.conversation("c").delete()
        begin(other, "bob")

    with pytest.raises(NotOwner):
        anns.append(says())
    assert db.conversation("c", owner="bob").window(100).messages == [user("I am bob.")]


def test_a_store_does_not_take_a_new_message_for_one_that_was_rolled_back(db, engine):
    chat = begin(db, "ann")
    with engine.connect() as connection:
        hosted = Store(connection, owner=EVERYONE).conversation("c")
        hosted.append(says("Undone."))
        hosted.window(100)
        connection.rollback()
        chat.append(says("Kept, and a good deal longer than the other."))

        assert hosted.window(100).messages == chat.messages()
        hosted.append(user())
        connection.commit()
    assert db.check() == []


def test_each_message_has_a_nonce_of_its_own_which_a_fork_copies(db, sql):
    db.conversation("c").append(task(20))
    db.conversation("c").fork("d")
    nonces = "SELECT nonce FROM store_messages WHERE conversation_id = '{}' ORDER BY position"

    assert sql(nonces.format("c")) == sql(nonces.format("d"))
    assert len(set(sql(nonces.format("c")))) == 41
