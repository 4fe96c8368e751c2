import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from store import Conflict, DatabaseError, Store
from tests.durability.processes import at_once
from tests.samples import answer, calls, prose, says, user

pytestmark = pytest.mark.slow


def open_and_append(number, target):
    with Store(target) as db:
        return db.conversation("c").append(user(str(number))).position


def test_sixteen_processes_open_a_new_database_at_once(target):
    assert sorted(at_once(16, open_and_append, target)) == list(range(16))


def test_sixteen_threads_open_a_new_database_at_once(target):
    with ThreadPoolExecutor(16) as threads:
        assert sorted(threads.map(open_and_append, range(16), [target] * 16)) == list(range(16))


def append_steps(number, target):
    with Store(target) as db:
        chat = db.conversation("c")
        for step in range(25):
            chat.append([user(name := f"{number}-{step}"), calls(name)])
            chat.append(answer(name, name))


def test_eight_writers_lose_nothing_and_never_interleave(db, target):
    at_once(8, append_steps, target)
    chat = db.conversation("c")
    messages, exchanges = chat.messages(), chat.tool_calls()

    assert (len(messages), len(exchanges), chat.info().version) == (600, 200, 400)
    assert all(messages[one.position - 1].text() == one.call.call_id == one.output.output for one in exchanges)
    assert db.check() == []


def append_at_each_version(number, target):
    won = []
    with Store(target) as db:
        for version in range(40):
            with suppress(Conflict):
                won.append(db.conversation("c").append(user(str(number)), expect=version).version)
    return won


def test_of_those_with_the_same_expect_one_wins(db, target):
    won = at_once(4, append_at_each_version, target)
    winners = sorted((version, str(number)) for number, versions in enumerate(won) for version in versions)

    assert winners == [(entry.version, entry.message.text()) for entry in db.conversation("c").entries()]
    assert len(winners) == 40


def append_with_keys(_, target):
    with Store(target) as db:
        return [db.conversation("c").append(user(str(key)), key=str(key)) for key in range(30)]


def test_a_retried_key_writes_once(db, target):
    for results in zip(*at_once(4, append_with_keys, target), strict=True):
        assert sorted(result.replayed for result in results) == [False, True, True, True]
        assert len({(result.version, result.position) for result in results}) == 1
    assert db.conversation("c").info().messages == 30


def pop_all(_, target):
    with Store(target) as db:
        return [int(message.text()) for message in iter(db.conversation("c").pop, None)]


def test_concurrent_pops_each_get_a_different_message(db, target):
    db.conversation("c").append([user(str(number)) for number in range(120)])

    assert sorted(number for some in at_once(4, pop_all, target) for number in some) == list(range(120))


def _generation(number):
    # The first messages are the largest, so that a window takes several pages.
    return [user(f"#{number} {prose(2000)}")] * 10 + [says(f"#{number} ")] * 150 + [user(f"#{number} ")]


def rewrite_or_read(number, target):
    seen = set()
    with Store(target) as db:
        chat = db.conversation("c")
        if number == 0:
            for generation in range(1, 40):
                chat.prune(300) if generation % 3 == 0 else chat.truncate(100)
                chat.append(_generation(generation), at=0)
            chat.update(title="done")
        while chat.info().title is None:
            window = chat.window(3000, counter=(lambda message: 5) if number == 1 else None)
            seen.add((window.version, frozenset(re.findall(r"#(\d+)", str(window.messages)))))
    return seen


def test_a_window_read_during_removals_is_of_one_version(db, target):
    db.conversation("c").append(_generation(0))
    seen = set().union(*at_once(3, rewrite_or_read, target))

    assert len(seen) > 3
    assert all(generations == {str((version - 1) // 2)} for version, generations in seen)


def fork_and_append(_, target):
    with Store(target) as db:
        chat, stop = db.conversation("c"), threading.Event()
        chat.append(user("before"))
        busy = threading.Thread(target=lambda: [chat.window(100) for _ in iter(stop.is_set, True)])
        busy.start()
        children = []
        for _ in range(3):
            if (child := os.fork()) == 0:
                try:
                    for _ in range(20):
                        chat.append(user("child"))
                    db.close()
                finally:
                    os._exit(0)
            children.append(child)
        for _ in range(20):
            chat.append(user("parent"))
        stop.set()
        busy.join()
        for child in children:
            os.waitpid(child, 0)
        chat.append(user("after"))


def test_a_store_made_before_a_fork_works_on_both_sides(db, target):
    at_once(1, fork_and_append, target)
    texts = [message.text() for message in db.conversation("c").messages()]

    assert (texts.count("child"), texts.count("parent"), texts[-1]) == (60, 20, "after")
    assert db.check() == []


@pytest.mark.parametrize("in_memory", [False, True])
def test_threads_share_one_store(db, in_memory):
    chat = (Store(":memory:") if in_memory else db).conversation("c")

    def step(number):
        chat.append([calls(str(number)), answer(str(number), number)])
        return chat.window(500).tokens

    with ThreadPoolExecutor(24) as threads:
        assert max(threads.map(step, range(96))) <= 500
    assert sorted(one.output.output for one in chat.tool_calls()) == list(range(96))


def test_a_writer_queued_behind_one_of_our_own_gives_up_at_the_timeout(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db?timeout=0.05") as db, ThreadPoolExecutor(1) as thread:
        with db.conversation("other")._scope.transaction():
            error = thread.submit(db.conversation("c").append, user()).exception(timeout=20)

        assert isinstance(error, DatabaseError) and "locked" in str(error)
