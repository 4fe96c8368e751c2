"""Appends that wait together for a SQLite file share a commit, and each still stands or falls alone."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import Connection

from store import Conflict, DatabaseError, Store
from tests.samples import user


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def commits(monkeypatch):
    """Functions to call in place of the next commits, each given the real one. All commits are counted in ``made``."""

    class Commits(list):
        made = 0

    def counting(connection):
        if not connection.connection.in_transaction:
            return commit(connection)
        planned.made += 1
        return planned.pop(0)(lambda: commit(connection)) if planned else commit(connection)

    planned, commit = Commits(), Connection.commit
    monkeypatch.setattr(Connection, "commit", counting)
    return planned


@contextmanager
def all_waiting(db, works):
    """Yields the futures of ``works``, once all of them have waited for the lock together."""
    database = db._database
    with ThreadPoolExecutor(len(works)) as threads:
        with database._writers:
            futures = [threads.submit(work) for work in works]
            while len(database._commit_groups._waiting) < len(works):
                assert not any(future.done() for future in futures)
                time.sleep(0.001)
        yield futures


def appends(db, ids, **options):
    return [lambda id=id: db.conversation(id).append(user(id), **options) for id in ids]


def stored(path):
    with closing(sqlite3.connect(path)) as connection:
        return sorted(id for (id,) in connection.execute("SELECT conversation_id FROM store_messages"))


def test_they_share_one_commit_and_none_returns_before_it(path, commits):
    reached, go_on = threading.Event(), threading.Event()
    with Store(path) as db:
        commits.made = 0
        commits.append(lambda end: (reached.set(), go_on.wait(), end()))
        with all_waiting(db, appends(db, "aabcd")) as futures:
            reached.wait()
            early = wait(futures, timeout=0.05).done, stored(path)
            go_on.set()

        assert early == (set(), [])
        assert sorted(future.result().position for future in futures) == [0, 0, 0, 0, 1]
        assert (commits.made, stored(path), db.check()) == (1, list("aabcd"), [])


@pytest.mark.parametrize("place", [0, 2, 4])
def test_one_that_is_refused_takes_no_other_with_it(path, place):
    with Store(path) as db:
        works = appends(db, "abcd")
        works[place:place] = appends(db, "x", expect=7)
        with all_waiting(db, works) as futures:
            pass

        assert isinstance(futures.pop(place).exception(), Conflict)
        assert [future.result().version for future in futures] == [1] * 4
        assert (stored(path), len(db.conversations()), db.check()) == (list("abcd"), 4, [])


def test_after_a_commit_that_fails_each_is_stored_once_or_gets_the_error(path, commits):
    def fail(end):
        raise sqlite3.OperationalError("disk I/O error")

    with Store(path) as db:
        commits += [fail, fail]
        with all_waiting(db, appends(db, "abcd")) as futures:
            pass

        assert sum(isinstance(future.exception(), DatabaseError) for future in futures) == 1
        assert stored(path) == [id for id, future in zip("abcd", futures, strict=True) if not future.exception()]


def test_one_that_gave_up_waiting_is_not_stored_later(path):
    with Store(f"sqlite:///{path}?timeout=0.05") as db, ThreadPoolExecutor(1) as threads:
        late, next_one = appends(db, "ab")
        with db._database._writers, pytest.raises(DatabaseError, match="locked"):
            threads.submit(late).result()
        threads.submit(next_one).result()

    assert stored(path) == ["b"]
