"""From format 1.0 through 2.0 to today's, on a database that the first release wrote."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from sqlalchemy import Engine, create_engine, event, inspect, make_url

from harness.shared import ROOT
from store import EVERYONE, InlineData, Message, Store, Text
from store.cli import main
from store.database.schema import VERSION_TABLE, metadata
from store.database.session import Mode
from store.log.conversion import convert_all
from tests.durability.processes import context
from tests.durability.test_released_formats import restore
from tests.samples import answer, calls, says, user, wav


@pytest.fixture
def old(backend, engine):
    """Fills ``target`` with conversation "c" of owner "ann", its fork "copy", conversation "set" and a search index."""
    restore("1_0_searched", engine)
    if backend == "citus":
        with engine.begin() as connection:
            run = connection.exec_driver_sql
            run("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
            run("SELECT create_distributed_table('store_conversations', 'id', colocate_with => 'none')")
            for table in ("appends", "messages", "summaries", "parts", "tool_calls"):
                key = "'conversation_id', colocate_with => 'store_conversations'"
                run(f"SELECT create_distributed_table('store_{table}', {key})")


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
    with Store(target, migrate=False, owner=EVERYONE) as db:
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
    *steps, converting, indexing = result.stderr.splitlines()
    counts = Counter(step.partition(",")[0] for step in steps)

    assert list(counts) == ["Revision 2.0", "Revision 3.0"]
    assert [step.split(":")[0] for step in steps] == [
        f"{revision}, step {number} of {count}" for revision, count in counts.items() for number in range(1, count + 1)
    ]
    assert "up to date" in converting and "search index" in indexing
    assert_upgraded(target)


def test_a_change_of_tools_that_the_first_release_stored_outlasts_a_cut(old, target):
    change = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    CliRunner().invoke(main, ["--db", target, "db", "upgrade"], catch_exceptions=False)

    with Store(target, owner=EVERYONE) as db:
        window = db.conversation("set").window(200, format="openai-responses")

    assert window.cut > 2 and window.request["input"][0] == change


def test_alembic_upgrades_it(old, target):
    subprocess.run([sys.executable, "-m", "alembic", "-x", f"db={target}", "upgrade", "head"], cwd=ROOT, check=True)

    assert_upgraded(target)


def test_on_a_hosts_connection_the_upgrade_is_part_of_the_hosts_transaction(old, target, engine):
    before = contents(engine)
    with engine.connect() as connection:
        Store(connection, migrate="always")
        connection.rollback()
        assert contents(engine) == before
        Store(connection, migrate="always")
        connection.commit()

    assert_upgraded(target)


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_schema_translate_map_says_which_tables_are_upgraded(old, target):
    url = make_url(target)
    engine = create_engine(url.set(drivername="postgresql+psycopg", query={}))
    Store(
        engine.execution_options(schema_translate_map={None: url.query["options"].partition("=")[2]}), migrate="always"
    ).close()
    assert not metadata.tables.keys() & inspect(engine).get_table_names()
    engine.dispose()

    assert_upgraded(target)


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)
def test_the_hosts_views_and_foreign_keys_outlast_it(old, target, sql):
    sql("CREATE VIEW roles AS SELECT role FROM store_messages")
    sql("CREATE TABLE tickets (chat TEXT REFERENCES store_conversations (id) ON DELETE CASCADE)")
    sql("INSERT INTO tickets VALUES ('c')")
    Store(target, migrate="always").close()

    assert len(sql("SELECT * FROM roles")) == 17
    assert sql("SELECT * FROM tickets") == [("c",)]


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_the_hosts_indexes_and_triggers_outlast_it_unless_their_column_has_gone(old, target, sql, caplog):
    sql("CREATE TABLE audit (entry)")
    sql("CREATE INDEX by_role ON store_messages (role)")
    for name, column in (("audited", "position"), ("outdated", "kind")):
        sql(f"CREATE TRIGGER {name} AFTER INSERT ON store_parts BEGIN INSERT INTO audit VALUES (new.{column}); END")
    with Store(target) as db:
        db.conversation("new").append(user())

    assert sql("SELECT * FROM audit") == [(0,)] and sql("SELECT 1 FROM sqlite_master WHERE name = 'by_role'")
    assert "Your outdated no longer fits store_parts" in caplog.text


def test_it_fills_the_new_columns_and_counts_what_a_fork_copied_once(old, target, sql):
    Store(target, migrate="always").close()
    marks = sql("SELECT history_mark, write_mark FROM store_conversations")

    assert len({mark for pair in marks for mark in pair}) == 6
    assert len(set(sql("SELECT nonce FROM store_messages"))) == 17
    assert sql(
        "SELECT conversation_id, owner, model, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens "
        "FROM store_requests ORDER BY made_at"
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

    Store(target, migrate="always")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_kill_at_any_point_leaves_one_revision_or_the_other(old, target, engine, sql):
    before = contents(engine)
    for statements in itertools.count(0, 5):
        upgrading = context.Process(target=upgrade_until_killed, args=(target, statements), daemon=True)
        upgrading.start()
        upgrading.join()
        assert upgrading.exitcode == -signal.SIGKILL
        if sql(f"SELECT * FROM {VERSION_TABLE}") == [("3.0",)]:
            break
        assert contents(engine) == before

    assert statements > 50
    assert_upgraded(target)


def as_the_first_release_stored_it(db, sql):
    """A recording counted at a flat 2,000 tokens, on the path and on a branch, and a call that was cut off."""
    recording = Message("user", [Text("Listen."), InlineData("audio/wav", wav(seconds=2))])
    chat = db.conversation("c")
    chat.append([user(), says(), recording])
    chat.append([recording, says(), recording, calls("whole"), user()], at=2, keep=True)
    chat.append(replace(calls("cut"), stop_reason="max_tokens"))
    right = chat.entries(), chat.info(), chat.tool_calls(), chat.branches(2)
    more = 2000 - sql("SELECT tokens FROM store_parts WHERE type = 'InlineData'")[0][0]
    [(data,)] = sql("SELECT data FROM store_files")
    sql("UPDATE store_parts SET tokens = 2000, files = NULL, data = :data WHERE type = 'InlineData'", data=data)
    sql("DELETE FROM store_file_holders")
    sql("DELETE FROM store_files")
    sql(f"UPDATE store_messages SET tokens = tokens + {more} WHERE position IN (2, 4)")
    for position in (2, 4):
        sql(f"UPDATE store_messages SET running_tokens = running_tokens + {more} WHERE position >= {position}")
    sql(f"UPDATE store_conversations SET tokens = tokens + {2 * more}")
    sql("UPDATE store_tool_calls SET status = 'pending', marked_status = NULL")
    assert db.check() == [] and chat.info() != right[1] and [call.status for call in right[2]] == ["pending", "void"]
    return right


def assert_converted(db, sql, right):
    chat = db.conversation("c")
    assert (chat.entries(), chat.info(), chat.tool_calls(), chat.branches(2)) == right
    assert db.check() == [] and sql("SELECT count(files), sum(length(data)) FROM store_parts") == [(3, 0)]
    assert sql("SELECT count(facts) FROM store_files") == [(1,)]


def test_files_are_counted_again_and_a_call_that_was_cut_off_is_void(db, engine, sql):
    right = as_the_first_release_stored_it(db, sql)
    with db._database.session(Mode.WRITE) as session:
        convert_all(session)

    assert_converted(db, sql, right)


def test_a_message_that_was_marked_as_ready_with_the_hosts_keys_is_no_longer(db, sql):
    chat, plain = db.conversation("c"), {"role": "user", "content": "Hi"}
    chat.append([plain, {"role": "assistant", "content": "Yes?"}, {**plain, "sent_at": 7}], format="openai-chat")
    [(as_if_plain,)] = sql("SELECT ready_for FROM store_messages WHERE position = 0")
    sql(f"UPDATE store_messages SET ready_for = {as_if_plain}")
    assert db.check() != []
    with db._database.session(Mode.WRITE) as session:
        convert_all(session)

    assert chat.window(None, format="openai-chat").request["messages"][2] == plain and db.check() == []


def test_an_archive_of_such_rows_is_converted_too_and_a_second_import_adds_nothing(db, sql, tmp_path, monkeypatch):
    right = as_the_first_release_stored_it(db, sql)
    with monkeypatch.context() as patch:
        patch.setattr("store.transfer.archive.VERSION", 1)
        db.export(tmp_path / "old.jsonl")
    db.conversation("c").delete()

    assert db.import_file(tmp_path / "old.jsonl").conversations == 1
    assert db.import_file(tmp_path / "old.jsonl").unchanged == 1
    assert_converted(db, sql, right)
    assert [info.id for info in db.conversations()] == ["c"]


def test_the_upgrade_converts_what_the_first_release_stored(old, target, sql):
    [(position,)] = sql("SELECT position FROM store_tool_calls WHERE conversation_id = 'c' AND call_id = 'b'")
    cut_off = """envelope = '{"stop_reason":"max_tokens"}'"""
    sql(f"UPDATE store_messages SET {cut_off} WHERE conversation_id = 'c' AND position = {position}")

    with Store(target, migrate="always", owner=EVERYONE) as db:
        assert db.conversation("c", owner="ann").tool_call("b").status == "void" and db.check() == []
