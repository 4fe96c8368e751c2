"""From format 1.0 to 2.0, on databases that the real first release wrote and may still be using."""

import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from sqlalchemy import Engine, create_engine, event, inspect, make_url

from harness import first_release
from harness.first_release import FirstReleaseError
from harness.shared import ROOT
from store import Store
from store.cli import main
from store.database.tables import VERSION_TABLE, metadata
from tests.durability.processes import context
from tests.samples import answer, user

FILL = """
db = Store({target!r})
chat = db.conversation("c", owner="ann")
chat.append([Message("user", "Where is my bag? " * 500), Message("assistant", ToolCall("find", {{}}, "a"))], key="k")
chat.append(Message("tool", ToolOutput("find", "In Lisbon.\\0", call_id="a")))
chat.append(Message("assistant", ToolCall("send", {{}}, "b"), model="m", usage=Usage(30, 5, 20, 1)))
chat.summarize("A bag is lost.", through=0)
chat.fork("copy").append(Message("assistant", "Sent.", model="m", usage=Usage(7, 2)))
chat.window(5000)
"""
USES = [
    "chat.append(Message('user', 'Hello'))",
    "chat.append([Message('user', 'Hello')] * 100)",
    "db.conversation('new').append(Message('user', 'Hello'))",
    "chat.messages()",
    "chat.window(5000)",
    "chat.tool_call('a')",
    "db.tool_calls(status='pending')",
    "db.search('lisbon')",
    "chat.recall('m1p0')",
    "chat.summarize('More.', through=1)",
    "chat.update(title='Bag')",
    "chat.fork('again')",
    "chat.pop()",
    "chat.truncate(1)",
    "chat.prune(50)",
    "chat.delete()",
    "db.erase(owner='ann')",
    "import datetime; db.expire(before=datetime.datetime.now(datetime.UTC))",
    "db.check(repair=True)",
]


@pytest.fixture(scope="session")
def first_release_worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first-release")
    first_release.extract(folder)
    with first_release.worker(folder) as run:
        yield run


@pytest.fixture
def unsearched(first_release_worker, backend, target):
    """Runs code in a worker of the first release, which has filled ``target`` and keeps it open as ``db``."""
    first_release_worker(FILL.format(target=target))
    if backend == "citus":
        first_release_worker("db.distribute()")
    yield first_release_worker
    first_release_worker("db.close()")


@pytest.fixture
def old(unsearched):
    """The same, with search enabled."""
    unsearched("db.enable_search()")
    return unsearched


def contents(engine):
    """Every table's indexes and rows, by column."""
    with engine.connect() as connection:
        found = inspect(connection)
        return {
            table: (
                sorted(index["name"] for index in found.get_indexes(table)),
                sorted(map(repr, connection.exec_driver_sql(f"SELECT * FROM {table}").mappings())),
            )
            for table in found.get_table_names()
        }


def assert_upgraded(target):
    with Store(target, migrate=False) as db:
        chat = db.conversation("c", owner="ann")
        assert db.check() == []
        assert [one.status for one in chat.tool_calls()] == ["ok", "pending"]
        assert chat.tool_call("a").output.output == "In Lisbon.\0"
        assert chat.summary().text == "A bag is lost."
        assert [(hit.conversation_id, hit.position) for hit in db.search("lisbon", owner="ann")] == [
            ("copy", 2),
            ("c", 2),
        ]
        chat.append(answer("b", "Delivered.", name="send"))
        assert chat.tool_call("b").status == "ok" and db.search("delivered")
        assert db.erase(owner="ann") == 2 and db.search("lisbon") == []


def test_db_upgrade_shows_each_step(old, target):
    result = CliRunner().invoke(main, ["--db", target, "db", "upgrade"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    *steps, last = result.stderr.splitlines()

    assert [step.split(":")[0] for step in steps] == [
        f"Revision 2.0, step {number} of {len(steps)}" for number in range(1, len(steps) + 1)
    ]
    assert steps and "search index" in last
    assert_upgraded(target)


def test_a_change_of_tools_that_the_first_release_stored_outlasts_a_cut(old, target):
    change = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    items = [{"role": "user", "content": "Hi"}, change, *[{"role": "user", "content": "Where is my bag?"}] * 50]
    old(f"db.conversation('set').append({items!r}, format='openai-responses')")
    CliRunner().invoke(main, ["--db", target, "db", "upgrade"], catch_exceptions=False)

    with Store(target) as db:
        window = db.conversation("set").window(200, format="openai-responses")

    assert window.cut > 2 and window.request["input"][0] == change


def test_alembic_upgrades_it(old, target):
    subprocess.run([sys.executable, "-m", "alembic", "-x", f"db={target}", "upgrade", "head"], cwd=ROOT, check=True)

    assert_upgraded(target)


def test_on_a_hosts_connection_the_upgrade_is_part_of_the_hosts_transaction(old, target, engine):
    before = contents(engine)
    with engine.connect() as connection:
        Store(connection)
        connection.rollback()
        assert contents(engine) == before
        Store(connection)
        connection.commit()

    assert_upgraded(target)


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_schema_translate_map_says_which_tables_are_upgraded(old, target):
    url = make_url(target)
    engine = create_engine(url.set(drivername="postgresql+psycopg", query={}))
    Store(engine.execution_options(schema_translate_map={None: url.query["options"].partition("=")[2]})).close()
    assert not metadata.tables.keys() & inspect(engine).get_table_names()
    engine.dispose()

    assert_upgraded(target)


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)
def test_the_hosts_views_and_foreign_keys_outlast_it(old, target, sql):
    sql("CREATE VIEW roles AS SELECT role FROM store_messages")
    sql("CREATE TABLE tickets (chat TEXT REFERENCES store_conversations (id) ON DELETE CASCADE)")
    sql("INSERT INTO tickets VALUES ('c')")
    Store(target).close()

    assert len(sql("SELECT * FROM roles")) == 9
    assert sql("SELECT * FROM tickets") == [("c",)]


def test_it_fills_the_new_columns_and_counts_what_a_fork_copied_once(old, target, sql):
    Store(target).close()
    marks = sql("SELECT history_mark, write_mark FROM store_conversations")

    assert len({mark for pair in marks for mark in pair}) == 4
    assert len(set(sql("SELECT nonce FROM store_messages"))) == 9
    assert sql(
        "SELECT conversation_id, owner, model, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens "
        "FROM store_spend ORDER BY spent_at"
    ) == [("c", "ann", "m", 30, 5, 20, 1), ("copy", "ann", "m", 7, 2, 0, 0)]


def upgrade_until_killed(target, statements):
    counted = itertools.count()

    @event.listens_for(Engine, "after_cursor_execute")
    def count(connection, cursor, *_):
        number = next(counted)
        if number == 0 and connection.dialect.name == "sqlite":
            cursor.connection.execute("PRAGMA cache_size = 1")  # So that half-made changes reach the disk.
        if number == statements:
            os.kill(os.getpid(), signal.SIGKILL)

    Store(target)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_one_revision_or_the_other(old, target, engine, sql):
    before = contents(engine)
    for statements in itertools.count(0, 5):
        upgrading = context.Process(target=upgrade_until_killed, args=(target, statements), daemon=True)
        upgrading.start()
        upgrading.join()
        assert upgrading.exitcode == -signal.SIGKILL
        if sql(f"SELECT * FROM {VERSION_TABLE}") == [("2.0",)]:
            break
        assert contents(engine) == before
        assert old("result = db.check(), len(db.search('lisbon'))") == [[], 2]

    assert statements > 50
    assert_upgraded(target)


def test_the_first_release_refuses_the_new_format_by_name(old, target):
    Store(target).close()

    with pytest.raises(FirstReleaseError, match=r"DatabaseError: .*revision '2\.0'.*Upgrade transcript-store"):
        old(f"Store({target!r})")


def test_a_worker_that_is_still_running_fails_and_changes_nothing(old, target, engine):
    for _ in range(4):  # PostgreSQL then has these prepared.
        old("chat.append(Message('user', 'Hello')); chat.window(5000); chat.tool_call('a'); db.search('lisbon')")
    Store(target).close()
    before = contents(engine)

    for use in USES:
        with pytest.raises(FirstReleaseError, match=r"DatabaseError: .*column"):
            old(use)
    assert contents(engine) == before


def test_a_worker_that_is_still_running_cannot_build_its_own_search_index(unsearched, target):
    with Store(target) as db:
        with pytest.raises(FirstReleaseError, match="column"):
            unsearched("db.enable_search()")
        db.enable_search()

    assert_upgraded(target)


def test_appends_that_race_with_the_upgrade_are_whole_or_refused(old, target):
    appending = """
result = 0
try:
    while result < 500:
        db.conversation("busy").append([Message("user", "Where is my bag?")] * (100 if result % 2 else 2))
        db.conversation("busy").messages(last=1)
        result += 1
        __import__("time").sleep(0.02)
except DatabaseError:
    pass
"""
    with ThreadPoolExecutor(1) as thread:
        acknowledged = thread.submit(old, appending)
        with Store(target) as db:
            chat = db.conversation("busy")
            # The read after the last append may have been what failed.
            assert chat.info().version - acknowledged.result() in (0, 1)
            assert chat.messages() == [user()] * sum(100 if n % 2 else 2 for n in range(chat.info().version))
            assert db.check() == []
