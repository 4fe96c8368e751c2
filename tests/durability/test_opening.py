"""What opening a store and reading it may change, and connections that go bad while idle."""

import os
import sqlite3
import stat
from contextlib import ExitStack, closing, suppress

import pytest
from click.testing import CliRunner
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from harness.servers import Postgres
from store import DatabaseError, Policy, Store
from store.cli import main
from store.database import engine as engine_module
from tests.durability.processes import at_once
from tests.durability.relay import Relay
from tests.durability.test_released_formats import restore
from tests.samples import says, task, user
from tests.streams.drafting import eventually

NAMES = {
    "path": lambda path: path,
    "URI": lambda path: f"sqlite:///file:{path}?uri=true",
    "AsyncEngine": lambda path: create_async_engine(f"sqlite+aiosqlite:///{path}"),
}


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


@pytest.mark.parametrize("name", NAMES)
def test_new_files_are_private_and_an_old_one_keeps_its_mode(tmp_path, name, request):
    usual = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(usual))
    for mode in (0o600, 0o640):
        with Store(NAMES[name](tmp_path / "a.db")) as db:
            db.conversation("c").append(user())
            assert modes(tmp_path) == {"a.db": mode, "a.db-wal": mode, "a.db-shm": mode}
        (tmp_path / "a.db").chmod(0o640)


def test_a_uri_that_forbids_making_the_file_makes_none(tmp_path):
    with pytest.raises(DatabaseError, match="unable to open"):
        Store(f"sqlite:///file:{tmp_path}/a.db?uri=true&mode=rw")

    assert modes(tmp_path) == {}


def fill(db):
    db.conversation("c").append(task(4))
    db.conversation("c").state.put("notes", "desk", 3)


def everything_read(db, file):
    chat = db.conversation("c")
    return [
        chat.messages(),
        chat.window(Policy(400, "anthropic", bring_back=0.2)).request,
        chat.tool_calls(),
        chat.state.get("notes", "desk"),
        chat.recall(query="bag"),
        chat.overview(),
        db.conversations(),
        db.tool_calls(),
        db.search("bag"),
        db.search("where is my bag", order="best"),
        db.stats(),
        db.requests(),
        db.check(),
        db.export(file),
    ]


def test_reading_leaves_a_backup_as_it_was_and_the_first_write_turns_the_wal_on(tmp_path):
    backup = tmp_path / "backup.db"
    with Store(tmp_path / "live.db") as db, closing(sqlite3.connect(tmp_path / "live.db")) as live:
        fill(db)
        expected = everything_read(db, tmp_path / "export")
        live.execute("VACUUM INTO ?", [str(backup)])
    before = backup.read_bytes()
    for command in (["list"], ["show", "c"], ["db", "check"], ["db", "upgrade"]):
        assert CliRunner().invoke(main, ["--db", str(backup), *command]).exit_code == 0

    with Store(backup) as db:
        assert everything_read(db, tmp_path / "export") == expected and backup.read_bytes() == before
        db.conversation("c").append(user())
        assert (tmp_path / "backup.db-wal").exists()


@pytest.mark.parametrize("is_indexed", [False, True])
def test_reads_work_on_a_hot_standby_and_a_write_names_the_primary(own_server, tmp_path, is_indexed):
    with Store(own_server.url) as db:
        fill(db)
        if is_indexed:
            db.enable_search()
        expected = everything_read(db, tmp_path / "export")

    with Postgres(standby_of=own_server) as standby, Store(standby.url) as db:
        assert everything_read(db, tmp_path / "export") == expected and db.search("bag")
        with pytest.raises(DatabaseError, match="connect to the primary"):
            db.conversation("c").append(user())


@pytest.fixture
def old(backend, tmp_path, request):
    """The URL of a database in format 2.0, which no other test is connected to."""
    if backend == "sqlite":
        url = f"sqlite:///{tmp_path}/old.db"
        with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
    else:
        url = request.getfixturevalue("own_server").url.replace("postgresql", "postgresql+psycopg")
    restore("2_0", create_engine(url))
    return url


def revision(connection):
    stored = connection.exec_driver_sql("SELECT version_num FROM store_alembic_version").scalar()
    connection.rollback()
    return stored


@pytest.mark.parametrize("way", ["URL", "engine", "connection"])
def test_a_major_upgrade_waits_until_nothing_else_is_connected(old, way, monkeypatch):
    monkeypatch.setattr(engine_module, "_UPGRADE_PAUSES", (0.1, 0.1, 0))
    theirs, hosts = create_engine(old), create_engine(old)
    with hosts.connect() if way == "connection" else ExitStack() as connection:
        target = {"URL": old, "engine": hosts, "connection": connection}[way]
        with theirs.connect() as old_worker:
            assert revision(old_worker) == "2.0"
            with pytest.raises(DatabaseError, match="db upgrade"):
                Store(target)
            assert revision(old_worker) == "2.0"
            old_worker.invalidate()
        if way == "connection":  # It gets one try, and a server takes a moment to see that a client has gone.
            eventually(lambda: opens(target))
            connection.commit()
        else:
            Store(target).close()

    with theirs.connect() as connection:
        assert revision(connection) == "3.0"
        assert theirs.name != "sqlite" or connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    theirs.dispose()
    hosts.dispose()


def opens(target):
    with suppress(DatabaseError):
        return Store(target)


def test_db_upgrade_goes_ahead_whoever_is_connected(old):
    with create_engine(old).connect() as other:
        assert revision(other) == "2.0"
        assert CliRunner().invoke(main, ["--db", old, "db", "upgrade"]).exit_code == 0
        assert revision(other) == "3.0"
        other.invalidate()


def open_and_append(number, url):
    with Store(url) as db:
        return db.conversation("new").append(user()).position


@pytest.mark.slow
def test_new_workers_that_start_together_upgrade_it_once(old):
    assert sorted(at_once(6, open_and_append, old)) == list(range(6))


FIRST_USES = {
    "statement": lambda db: len(db.conversations()),
    "prepared statement": lambda db: db.conversation("c").info().messages,
    "snapshot": lambda db: len(db.tool_stats()) + 1,
    "append": lambda db: db.conversation("c").append(says()).position,
    "transaction": lambda db: db.conversation("c").append(task(60)).position,
}


@pytest.mark.parametrize("is_the_hosts", [False, True])
@pytest.mark.parametrize("use", FIRST_USES)
def test_a_call_survives_idle_connections_that_were_dropped(postgres_target, use, is_the_hosts):
    with Relay(postgres_target) as relay:
        hosts = create_engine(relay.url.set(drivername="postgresql+psycopg"))
        with Store(hosts if is_the_hosts else relay.url) as db:
            db.conversation("c").append(user())
            with db._database.session(), db._database.session(), db._database.session():
                pass
            relay.forget_connections()

            assert FIRST_USES[use](db) == 1 and db.check() == []
        hosts.dispose()


def test_a_write_whose_answer_was_lost_is_not_repeated(postgres_target):
    with Relay(make_url(postgres_target).update_query_dict({"sslmode": "disable"})) as relay, Store(relay.url) as db:
        chat = db.conversation("c")
        chat.append(user())
        relay.drops_after = b"zanzibar"
        with pytest.raises(DatabaseError):
            chat.append(says("zanzibar"))

        assert chat.messages() == [user(), says("zanzibar")]
