"""Migrations, upgrades, and the rules that let Citus shard the tables."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from harness.shared import ROOT
from store import DatabaseError, InlineData, Message, Policy, Store
from store.database import upgrade
from store.database.schema import CONVERSATION_TABLES, VERSION_TABLE, Travels, declared, metadata
from store.log.redaction import SEARCHED_TABLES
from tests.samples import answer, calls, says, user
from tests.streams.drafting import add, opening, save_now


@pytest.mark.new_database
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)  # Sharding changes an index.
def test_the_migrations_build_the_declared_tables(db, engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE, "compare_type": True})

        assert compare_metadata(context, metadata) == []
    assert ScriptDirectory(str(upgrade.scripts())).get_heads() == [upgrade.REVISION]


def test_alembic_upgrades_from_the_checkout(target):
    subprocess.run([sys.executable, "-m", "alembic", "-x", f"db={target}", "upgrade", "head"], cwd=ROOT, check=True)

    with Store(target, migrate=False) as db:
        assert db.conversation("c").append(user()).version == 1


def test_migrate_false_says_what_to_do_and_changes_nothing(target, engine):
    with pytest.raises(DatabaseError, match="db upgrade"):
        Store(target, migrate=False)

    assert inspect(engine).get_table_names() == []


def test_migrate_false_refuses_an_older_schema(db, target, monkeypatch):
    monkeypatch.setattr(upgrade, "REVISION", "9.0")

    with pytest.raises(DatabaseError, match=r"revision \d\.0, not 9\.0.*db upgrade"):
        Store(target, migrate=False)


@pytest.mark.parametrize("revision", ["3.1", "4.0", "3f2a9c"])
def test_any_newer_format_is_refused_by_name(db, target, sql, revision):
    sql(f"UPDATE {VERSION_TABLE} SET version_num = '{revision}'")

    with pytest.raises(DatabaseError, match=f"{revision}.*Upgrade transcript-store"):
        Store(target)


def test_the_conversation_id_leads_every_key_and_there_are_no_triggers(postgres_target):
    import psycopg

    with Store(postgres_target) as db:
        db.enable_search()
    with psycopg.connect(postgres_target) as connection:
        ours = "relnamespace = current_schema()::regnamespace AND relname <> 'store_alembic_version'"
        keys = connection.execute(
            "SELECT relname, attname FROM (SELECT indrelid, indkey[0] FROM pg_index WHERE indisunique UNION ALL "
            "SELECT conrelid, conkey[1] FROM pg_constraint WHERE contype = 'f') AS keys (held_by, first) "
            "JOIN pg_class ON oid = held_by JOIN pg_attribute ON attrelid = held_by AND attnum = first "
            f"WHERE {ours}"
        ).fetchall()
        triggers = f"SELECT tgname FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid WHERE NOT tgisinternal AND {ours}"

        keys.remove(("store_requests", "fingerprint"))  # `distribute` puts the conversation's id before it.
        others = {
            "store_conversations": "id",
            "store_owner_state": "owner",
            "store_files": "digest",
            "store_remains": "owners",
        }
        assert set(keys) == {(name, others.get(name, "conversation_id")) for name in metadata.tables}
        assert connection.execute(triggers).fetchall() == []


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"], indirect=True)
def test_distribute_needs_citus(db):
    with pytest.raises(DatabaseError, match="Citus"):
        db.distribute()


def test_every_table_declares_what_it_holds_and_where_it_goes(db, engine):
    assert {table.name for table in declared} == set(inspect(engine).get_table_names()) - {VERSION_TABLE}
    assert {table for table in CONVERSATION_TABLES if declared[table].holds_text} == SEARCHED_TABLES
    for table, its in declared.items():
        has_position = "branch" in table.c and len(table.primary_key) > 2
        assert (Travels.BRANCHES in its.travels) == has_position, table
        for key in table.foreign_key_constraints:
            # A row cannot go where the row that it hangs from does not. A conversation's own row is on no branch.
            assert its.travels in declared[key.referred_table].travels | Travels.BRANCHES, table


def test_users_text_is_only_in_tables_that_declare_it(db, sql):
    secret = "zanzibarquux"
    chat = db.conversation("c")
    chat.append([Message("user", secret, name=secret), calls(secret, name=secret), answer(secret, secret)], key="k")
    window = chat.window(Policy(900, "anthropic", system=secret, model=secret))
    chat.append(says(secret, model="m"), window=window)
    chat.append(says(secret), at=3, keep=True)
    chat.append(Message("user", [InlineData("text/plain", secret.encode())]))
    chat.update(title=secret)
    chat.summarize(secret, through=1)
    for state in (chat.state, db.state(owner="ann")):
        state.put(secret, secret, secret)
    with chat.replying("anthropic") as reply:
        add(reply, opening(secret))
        save_now(chat)

        holding = {table.name for table in declared if secret in repr(sql(f"SELECT * FROM {table.name}"))}
    assert holding == {table.name for table, its in declared.items() if its.holds_text}
