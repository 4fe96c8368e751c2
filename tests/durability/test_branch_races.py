"""Switches and redactions that race, or are killed, leave one whole state or the other."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from store import Conflict, Store
from store.database.schema import metadata
from store.database.session import Session
from tests.durability.processes import context
from tests.samples import answer, calls, says, user

pytestmark = pytest.mark.slow


def tail(name):
    return [answer("a", f"{name} secret"), calls(name), answer(name), says(f"{name} secret", id=name)]


@pytest.fixture
def chat(db):
    db.enable_search()
    chat = db.conversation("c")
    chat.append([user("A secret."), calls("a")])
    for name in ("left", "right"):
        chat.append(tail(name), at=2, keep=True, key=name)
        chat.summarize(f"{name} secret", through=3)
    chat.update(title="secret")
    chat.child("helper").append(user("secret"))
    return chat


CHANGES = {"switch": lambda chat: chat.switch("left"), "redact": lambda chat: chat.redact("secret")}


def die_at_a_write(target, change, number):
    """``kill -9`` just after the change's write of this number."""
    chat, writes, run = Store(target).conversation("c"), itertools.count(), Session.run

    def run_or_die(*arguments, **values):
        count = run(*arguments, **values)
        if next(writes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    Session.run = run_or_die
    CHANGES[change](chat)


@pytest.mark.parametrize("change", CHANGES)
def test_a_killed_change_leaves_every_table_as_it_was(db, target, chat, sql, change):
    def everything():
        return [sorted(sql(f"SELECT * FROM {name}"), key=repr) for name in metadata.tables], db.search("secret")

    before = everything()
    for number in itertools.count(0, 6):
        process = context.Process(target=die_at_a_write, args=(target, change, number), daemon=True)
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL and everything() == before

    assert number >= 18 and everything() != before and db.check() == []


def test_readers_see_one_whole_path_while_others_switch_and_redact(db, target, chat):
    def switch(name):
        with Store(target) as own:
            for _ in range(12):
                own.conversation("c").switch(name)

    def redact():
        with Store(target) as own:
            for number in range(6):
                own.conversation("c").redact(f"v{number}!" if number else "secret", replacement=f"v{number + 1}!")

    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(switch, "left"), threads.submit(switch, "right"), threads.submit(redact)]
        is_last = False
        while not is_last:
            is_last = all(writer.done() for writer in writers)
            entries, sent = chat.entries(), chat.window(None).messages
            name, word = entries[-1].message.text().split()

            assert [entry.message for entry in entries[2:4]] == [answer("a", f"{name} {word}"), calls(name)]
            assert (entries[0].message.text(), entries[2].branches) == (f"A {word}.", 2)
            assert any(sent[-1].text() in (message.text() or "") for message in sent[:-1])  # That is its summary.
        assert [writer.result() for writer in writers] == [None] * 3

    assert (word, chat.info().title, db.check()) == ("v6!", "v6!", [])


def test_of_two_switches_with_the_same_expect_one_wins(db, chat):
    def switch(name, version):
        with suppress(Conflict):
            chat.switch(name, expect=version)
            return name

    names = {"left", "right", "third"}
    chat.append(tail("third"), at=2, keep=True)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(8):
            others, version = names - {chat.entry(5).id}, chat.info().version
            winners = list(filter(None, threads.map(switch, others, [version] * 2)))

            assert winners == [chat.entry(5).id]
    assert db.check() == []
