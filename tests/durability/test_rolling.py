"""This release on the schema of a made-up later minor revision, which it has never heard of."""

import warnings
from datetime import UTC, datetime, timedelta

import pytest

from store import DatabaseError, ErasureWarning, Store
from tests.samples import says, task

NEW_TABLES = ("store_ratings", "store_part_labels", "store_tags", "store_call_costs")
MESSAGE, PART = "conversation_id, branch, position", "conversation_id, branch, position, part_index"


def migrate_to_2_1(sql, backend):
    name = "TEXT" if backend == "sqlite" else 'TEXT COLLATE "C"'
    for table, key, parent in (
        ("store_ratings", MESSAGE, f"store_messages ({MESSAGE})"),
        ("store_part_labels", PART, f"store_parts ({PART})"),
        ("store_call_costs", PART, f"store_tool_calls ({PART})"),
        ("store_tags", "conversation_id", "store_conversations (id)"),
    ):
        columns = ", ".join(f"{one} {name if one == 'conversation_id' else 'INTEGER'}" for one in key.split(", "))
        sql(
            f"CREATE TABLE {table} ({columns}, note TEXT, PRIMARY KEY ({key}), FOREIGN KEY ({key}) REFERENCES {parent})"
        )
        if backend == "citus":
            sql(f"SELECT create_distributed_table('{table}', 'conversation_id', colocate_with => 'store_messages')")
        source = key if table != "store_tags" else "id"
        sql(f"INSERT INTO {table} SELECT {source}, 'new' FROM {parent.split()[0]}")
    for table in ("conversations", "messages", "parts", "tool_calls", "summaries"):
        sql(f"ALTER TABLE store_{table} ADD COLUMN added TEXT")
        sql(f"UPDATE store_{table} SET added = 'new'")
    sql("UPDATE store_alembic_version SET version_num = '2.1'")


@pytest.fixture(params=["opened before", "opened after", "on a host's engine"])
def older(request, db, backend, target, engine, sql):
    """A store of this release. A host's SQLite engine has foreign keys off."""
    for id, owner in (("c", "ann"), ("other", "bob"), ("warm", "ann")):
        db.conversation(id, owner=owner).append([*task(4), says()])
        db.conversation(id).summarize("So far.", through=0)
    db.conversation("warm").fork("warmer").pop()
    for id in ("warm", "warmer"):
        db.conversation(id).delete()
    migrate_to_2_1(sql, backend)
    if request.param == "opened before":
        yield db
    else:
        with Store(target if request.param == "opened after" else engine) as opened:
            yield opened
    assert db.check() == []
    assert sql("SELECT count(*) FROM store_ratings WHERE conversation_id = 'other'") == [(10,)]


def positions(sql, table, id="c"):
    return [at for (at,) in sql(f"SELECT position FROM {table} WHERE conversation_id = '{id}' ORDER BY position")]


def test_removing_messages_removes_the_new_rows_that_hang_from_them(older, sql):
    chat = older.conversation("c")
    for remove in (chat.pop, lambda: chat.truncate(8), lambda: chat.append([], at=7), lambda: chat.prune(90)):
        before = positions(sql, "store_messages")
        remove()
        left = positions(sql, "store_messages")

        assert 0 < len(left) < len(before)
        assert positions(sql, "store_ratings") == positions(sql, "store_part_labels") == left
        assert positions(sql, "store_call_costs") == positions(sql, "store_tool_calls")
    assert sql("SELECT DISTINCT added FROM store_tool_calls") == [("new",)]
    assert len(sql("SELECT * FROM store_tags")) == 2


def test_the_new_columns_and_rows_travel_with_a_branch(older, sql):
    def everything():
        tables = (*NEW_TABLES, "store_messages", "store_parts", "store_tool_calls", "store_summaries")
        return [sorted(sql(f"SELECT * FROM {table}"), key=repr) for table in tables]

    chat, before = older.conversation("c"), everything()
    last = chat.entry(9).id
    chat.truncate(0, keep=True)
    for table in ("store_ratings", "store_part_labels", "store_call_costs"):
        assert sql(f"SELECT DISTINCT branch FROM {table} WHERE conversation_id = 'c'") == [(1,)]
    chat.switch(last)
    assert everything() == before

    chat.truncate(5, keep=True)
    chat.pop()
    assert positions(sql, "store_ratings") == [0, 1, 2, 3]


def test_a_fork_carries_the_new_columns_and_rows(older, sql):
    copy = older.conversation("c").fork("copy", stop=4)

    assert positions(sql, "store_ratings", "copy") == positions(sql, "store_part_labels", "copy") == [0, 1, 2, 3]
    assert positions(sql, "store_call_costs", "copy") == [1, 3]
    assert sql("SELECT note FROM store_tags WHERE conversation_id = 'copy'") == [("new",)]
    assert sql("SELECT added FROM store_conversations WHERE id = 'copy'") == [("new",)]
    for table in ("messages", "parts", "tool_calls", "summaries"):
        assert sql(f"SELECT DISTINCT added FROM store_{table} WHERE conversation_id = 'copy'") == [("new",)]
    assert copy.append(task(40)).position == 4


@pytest.mark.parametrize("removal", ["delete", "expire", "erase"])
def test_removing_a_conversation_removes_its_new_rows(older, sql, removal):
    sql("UPDATE store_conversations SET updated_at = 1 WHERE id = 'c'")
    with warnings.catch_warnings(action="error", category=ErasureWarning):
        {
            "delete": older.conversation("c").delete,
            "expire": lambda: older.expire(before=datetime.now(UTC) - timedelta(days=1)),
            "erase": lambda: older.erase(owner="ann"),
        }[removal]()

    for table in (*NEW_TABLES, "store_messages"):
        assert sql(f"SELECT DISTINCT conversation_id FROM {table}") == [("other",)]


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_hosts_connection_with_foreign_keys_off_leaves_no_new_row_behind(db, backend, engine, sql):
    db.conversation("c").append(task(2))
    with engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA foreign_keys").scalar() == 0
        chat = Store(connection).conversation("c")
        migrate_to_2_1(sql, backend)
        chat.fork("copy").pop()
        chat.delete()
        connection.commit()

    assert sql("PRAGMA foreign_key_check") == []
    assert sql("SELECT conversation_id, count(*) FROM store_ratings GROUP BY 1") == [("copy", 4)]


def test_a_running_store_removes_nothing_from_a_later_major_revision(db, sql):
    db.conversation("c").append(task(1))
    sql("UPDATE store_alembic_version SET version_num = '3.0'")

    with pytest.raises(DatabaseError, match="Upgrade transcript-store"):
        db.conversation("c").delete()
    assert db.conversation("c").messages() == task(1)
