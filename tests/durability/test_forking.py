"""Forking a process that has a SQLite store open."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import create_engine, event

from store import DatabaseError, Store
from store.database import sqlite
from tests.durability.processes import at_once
from tests.samples import says, user

pytestmark = pytest.mark.slow


def fork(work=lambda: None):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def succeeded(child):
    return os.waitpid(child, 0)[1] == 0


def opened(path, kind, timeout=60):
    url = f"sqlite:///{path}?timeout={timeout}"
    if kind == "own":
        return Store(url)
    engine = create_engine(url)
    if kind != "host's":
        event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(kind))
    return Store(engine)


KINDS = ["own", "host's", "BEGIN", "BEGIN IMMEDIATE"]


def fork_beside_a_waiting_writer(_, path, kind):
    Store(path).close()
    db, trying, begin = opened(path, kind, timeout=20), threading.Event(), sqlite.SQLite.begin
    sqlite.SQLite.begin = lambda *given: trying.set() or begin(*given)
    with closing(sqlite3.connect(path, isolation_level=None)) as other, ThreadPoolExecutor(1) as thread:
        other.execute("BEGIN IMMEDIATE")
        writer = thread.submit(db.conversation("c").append, user())
        trying.wait()
        assert succeeded(fork())
        assert not writer.done()  # A fork that waited would have outlasted the writer's patience.
        other.rollback()
        return writer.result().version


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_does_not_wait_for_a_writer_that_waits_for_the_lock(tmp_path, kind):
    assert at_once(1, fork_beside_a_waiting_writer, tmp_path / "store.db", kind) == [1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_waiting_writer_still_gives_up_at_the_timeout(tmp_path, kind):
    db = opened(tmp_path / "store.db", kind, timeout=0.25)
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseError, match="locked"):
            db.conversation("c").append(user())

    with db._shared.database.session() as session:
        assert session.sql("PRAGMA busy_timeout") == [(250,)]


def test_a_reader_and_a_commit_wait_for_longer_than_one_try(tmp_path):
    chat = opened(tmp_path / "store.db", "own").conversation("c")
    chat.append(user())
    with chat._scope.shared.database.session() as session:
        session.sql("PRAGMA journal_mode = DELETE")  # As on a file system that cannot have a WAL.
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None, check_same_thread=False)) as other:
        for begin, use in (("BEGIN EXCLUSIVE", chat.messages), ("BEGIN", lambda: chat.append(says()))):
            other.execute(begin)
            other.execute("SELECT * FROM store_messages").fetchall()
            (ending := threading.Timer(0.4, other.rollback)).start()
            use()
            ending.join()

    assert chat.messages() == [user(), says()]


def keep_a_temporary_table(_, path):
    engine = create_engine(f"sqlite:///{path}")
    with Store(engine) as db:
        with engine.begin() as connection:
            connection.exec_driver_sql("CREATE TEMP TABLE basket AS SELECT 'apple'")
        assert succeeded(fork(lambda: db.conversation("c").append(user())))
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT * FROM basket").scalar(), db.conversation("c").messages()


def test_the_hosts_connections_stay_open_in_the_parent(tmp_path):
    assert at_once(1, keep_a_temporary_table, tmp_path / "store.db") == [("apple", [user()])]


def close_while_the_child_writes(_, path, kind):
    Store(path).close()
    engine = create_engine(f"sqlite:///{path}")
    hosted = Store(engine)
    db = Store(path) if kind == "own" else hosted
    db.conversation("c").append(user())
    to_parent, to_child = os.pipe(), os.pipe()

    def write():
        db.conversation("c").append(says("before"))
        os.write(to_parent[1], b".")
        os.read(to_child[0], 1)
        db.conversation("c").append(says("after"))

    child = fork(write)
    os.close(to_parent[1])
    os.read(to_parent[0], 1)
    db.close()
    engine.dispose()  # If the child held no lock, this would delete the WAL.
    os.write(to_child[1], b".")
    assert succeeded(child)
    with Store(path) as db:
        return db.conversation("c").messages()


@pytest.mark.parametrize("kind", ["own", "host's"])
def test_what_a_child_writes_is_kept_after_the_parent_has_closed(tmp_path, kind):
    [messages] = at_once(1, close_while_the_child_writes, tmp_path / "store.db", kind)

    assert messages == [user(), says("before"), says("after")]
