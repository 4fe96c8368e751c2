"""Branches, ids, pins and marks, and the tables for windows, drafts, state and spend.

A worker of the first release may still be running, and it knows nothing of branches. Whatever it does with messages
names ``removed_at``, ``kind`` or ``exact_body``. Those names go, so it fails before it reads or writes anything wrong.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa
from alembic import op

revision = "2.0"
down_revision = "1.0"

_progress = logging.getLogger("store.upgrade")

_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_MESSAGE_KEY = ["conversation_id", "branch", "position"]
_PART_KEY = [*_MESSAGE_KEY, "part_index"]
_USAGE = ["input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"]
_RANDOM = "48 random bits"


class _Added(NamedTuple):
    """A new column of an old table. One with a ``fill`` is NOT NULL, and the old rows get that SQL constant."""

    name: str
    type: Any
    fill: str | None = None

    def value(self) -> str:
        if self.fill == _RANDOM:
            return f"(random() & {2**48 - 1})" if _on_sqlite() else f"floor(random() * {2**48})::bigint"
        return self.fill or "NULL"


_BRANCH = _Added("branch", sa.Integer, "0")
_ADDED = {
    "store_conversations": [
        _Added("history_mark", sa.BigInteger, _RANDOM),
        _Added("write_mark", sa.BigInteger, _RANDOM),
        _Added("draft_mark", sa.BigInteger),
        _Added("parent_id", _NAME),
        _Added("child_name", _NAME),
        _Added("parent_call", sa.Text),
        _Added("redacted_version", sa.BigInteger),
    ],
    # In this order, PostgreSQL needs the least padding between them.
    "store_messages": [
        _Added("id", _NAME),
        _Added("pinned", sa.Boolean, "false"),
        _BRANCH,
        _Added("ready_from", sa.Integer),
        _Added("nonce", sa.BigInteger, _RANDOM),
        _Added("ready_for", sa.BigInteger),
    ],
    "store_parts": [_BRANCH, _Added("marked_error", sa.Boolean), _Added("file_facts", sa.Text)],
    "store_tool_calls": [_BRANCH, _Added("marked_status", sa.Text)],
    "store_summaries": [_BRANCH],
}
_RENAMED = {"kind": "type", "exact_body": "exact_json"}
_REKEYED = {
    "store_messages": (_MESSAGE_KEY, "store_conversations"),
    "store_parts": (_PART_KEY, "store_messages"),
    "store_tool_calls": (_PART_KEY, "store_parts"),
    "store_summaries": (["conversation_id", "branch", "through"], "store_conversations"),
}
"""The tables that get ``branch`` in their key, each with its new key and its parent. Parents come first."""
_PARENT_KEYS = {
    "store_conversations": ["id"],
    "store_messages": _MESSAGE_KEY,
    "store_parts": _PART_KEY,
    "store_drafts": ["conversation_id"],
}


def _on_sqlite() -> bool:
    return op.get_context().dialect.name == "sqlite"


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _create(name: str, key: list[str], parent: str | None, *columns: sa.Column[Any], rowid: bool = True) -> None:
    targets = [f"{parent}.{column}" for column in _PARENT_KEYS[parent]] if parent else []
    links = [sa.ForeignKeyConstraint(key[: len(targets)], targets, name=f"{name}_fkey")] if parent else []
    op.create_table(name, *columns, sa.PrimaryKeyConstraint(*key, name=f"{name}_pkey"), *links, sqlite_with_rowid=rowid)


def _index(table: str, suffix: str, *columns: Any, where: str | None = None, unique: bool = False) -> None:
    condition = None if where is None else sa.text(where)
    op.create_index(
        f"{table}_{suffix}", table, list(columns), unique=unique, sqlite_where=condition, postgresql_where=condition
    )


def _if_sharded(sql: str) -> None:
    """Run ``sql`` only where Citus has distributed the store's tables."""
    if not _on_sqlite():
        op.execute(
            "DO $$ BEGIN IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN "
            "IF EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'store_conversations'::regclass "
            f"AND partmethod = 'h') THEN {sql}; END IF; END IF; END $$"
        )


def _drop_old_indexes() -> None:
    """The search index goes too. If there was one, `migrating.transaction` builds it again in this transaction."""
    if _on_sqlite():
        for trigger in ("insert", "delete"):
            op.execute(f"DROP TRIGGER IF EXISTS store_search_{trigger}")
        for table in ("words", "rows"):
            op.execute(f"DROP TABLE IF EXISTS store_search_{table}")
    else:
        op.execute("DROP INDEX IF EXISTS store_search_words")
    for suffix in ("by_id", "by_name", "by_time", "by_owner", "by_status", "pending"):
        op.drop_index(f"store_tool_calls_{suffix}")


# SQLite cannot change a key, so each table is copied into a new one.


def _alter_conversations_on_sqlite() -> None:
    """This table is changed in place, since the host's own tables may refer to it."""
    op.execute("ALTER TABLE store_conversations DROP COLUMN removed_at")
    added = _ADDED["store_conversations"]
    for new in added:
        # SQLite adds a NOT NULL column only with a constant default.
        default = sa.text("0") if new.fill else None
        op.add_column(
            "store_conversations", sa.Column(new.name, new.type, nullable=not new.fill, server_default=default)
        )
    op.execute(f"UPDATE store_conversations SET {', '.join(f'{new.name} = {new.value()}' for new in added)}")


def _copy_on_sqlite(table: str) -> None:
    connection = op.get_bind()
    old = sa.inspect(connection).get_columns(table)
    # With the legacy behaviour, the host's views go on naming the table and do not follow the old copy.
    was_legacy = connection.exec_driver_sql("PRAGMA legacy_alter_table").scalar()
    op.execute("PRAGMA legacy_alter_table = ON")
    try:
        op.rename_table(table, f"{table}_old")
    finally:
        op.execute(f"PRAGMA legacy_alter_table = {was_legacy}")
    columns = {
        new.value() + f" AS {new.name}": sa.Column(new.name, new.type, nullable=not new.fill) for new in _ADDED[table]
    }
    # The long columns stay last, so that SQLite reaches the others without reading past them.
    for one in old:
        columns[one["name"]] = sa.Column(_RENAMED.get(one["name"], one["name"]), one["type"], nullable=one["nullable"])
    _create(table, *_REKEYED[table], *columns.values(), rowid=table != "store_messages")
    names = ", ".join(column.name for column in columns.values())
    op.execute(f"INSERT INTO {table} ({names}) SELECT {', '.join(columns)} FROM {table}_old")


def _drop_old_copies_on_sqlite() -> None:
    for table in reversed(_REKEYED):
        op.drop_table(f"{table}_old")


# PostgreSQL changes each table in place.


def _lock_on_postgresql() -> None:
    # A running worker may lock these in another order. If that ends in a deadlock, let go of them and try again.
    op.execute(
        f"DO $$ BEGIN LOOP BEGIN LOCK TABLE {', '.join(_ADDED)}; EXIT; "
        "EXCEPTION WHEN deadlock_detected THEN NULL; END; END LOOP; END $$"
    )


def _drop_keys_on_postgresql() -> None:
    for table in reversed(_REKEYED):
        op.drop_constraint(f"{table}_fkey", table)
        op.drop_constraint(f"{table}_pkey", table)
    op.drop_column("store_conversations", "removed_at")
    for old, new in _RENAMED.items():
        op.alter_column("store_parts", old, new_column_name=new)


def _alter_on_postgresql(table: str) -> None:
    # A default fills the old rows without leaving dead ones behind. Citus would also refuse random() in an UPDATE.
    for new in _ADDED[table]:
        default = sa.text(new.value()) if new.fill else None
        op.add_column(table, sa.Column(new.name, new.type, nullable=not new.fill, server_default=default))
        if new.fill:
            op.alter_column(table, new.name, server_default=None)
    if table in _REKEYED:
        key, parent = _REKEYED[table]
        op.create_primary_key(f"{table}_pkey", table, key)
        op.create_foreign_key(f"{table}_fkey", table, parent, key[: len(_PARENT_KEYS[parent])], _PARENT_KEYS[parent])


def _analyze_on_postgresql() -> None:
    """The planner knows nothing of the new columns yet. Statistics of empty tables would only mislead it."""
    tables = ", ".join([*_ADDED, "store_spend"])
    op.execute(f"DO $$ BEGIN IF EXISTS (SELECT 1 FROM store_conversations) THEN ANALYZE {tables}; END IF; END $$")


# The rest is the same on both.


def _create_indexes() -> None:
    _index("store_conversations", "by_parent", "parent_id", "child_name", where="parent_id IS NOT NULL")
    _index("store_messages", "by_id", "conversation_id", "id", "branch", where="id IS NOT NULL", unique=True)
    _index("store_messages", "turns", "conversation_id", "branch", "turn_position", where="turn_position = position")
    _index("store_messages", "pinned", "conversation_id", "branch", "pinned", "position", where="pinned")
    _index("store_messages", "set_aside", "conversation_id", "position", "nonce", where="branch + 0 <> 0")
    calls, current = partial(_index, "store_tool_calls"), "branch = 0"
    not_ok = f"{current} AND status <> 'ok'"
    calls("by_id", "call_id", "conversation_id", "position", "part_index", where=current)
    calls("by_name", "name", "called_at", where=current)
    calls("by_time", "called_at", where=current)
    calls("by_owner", "owner", "called_at", where=f"{current} AND owner IS NOT NULL")
    calls("by_status", "status", "called_at", where=not_ok)
    calls("by_owner_status", "owner", "status", "called_at", where=f"{not_ok} AND owner IS NOT NULL")
    for name in ("call_id", "name"):
        order = sa.text("reply_position DESC"), "position", "part_index"
        calls(
            f"open_by_{name}", "conversation_id", "branch", name, *order, where=f"{current} AND output_position IS NULL"
        )


def _new_table(
    name: str, key: list[str], *columns: sa.Column[Any], parent: str | None = "store_conversations", rowid: bool = True
) -> None:
    """The first column of ``key`` is made here, and it is the one that Citus distributes by."""
    _create(name, key, parent, _required(key[0], _NAME), *columns, rowid=rowid)
    _if_sharded(f"PERFORM create_distributed_table('{name}', '{key[0]}', colocate_with => 'store_conversations')")


def _create_tables() -> None:
    _new_table(
        "store_branches",
        ["conversation_id", "branch"],
        _required("branch", sa.Integer),
        _required("first_position", sa.Integer),
        _required("parent_position", sa.Integer),
        _required("parent_nonce", sa.BigInteger),
        _required("sibling_number", sa.Integer),
        _required("version", sa.BigInteger),
    )
    _index("store_branches", "by_parent", "conversation_id", "parent_position", "parent_nonce", "sibling_number")
    _new_table(
        "store_windows",
        _MESSAGE_KEY,
        _required("branch", sa.Integer),
        _required("position", sa.Integer),
        _required("body", sa.Text),
        parent="store_messages",
        rowid=False,
    )
    _new_table("store_prompts", ["conversation_id", "digest"], _required("digest", _NAME), _required("body", sa.Text))
    _new_table(
        "store_drafts",
        ["conversation_id"],
        _required("format", sa.Text),
        sa.Column("window_body", sa.Text),
    )
    _new_table(
        "store_draft_chunks",
        ["conversation_id", "first_event"],
        _required("first_event", sa.Integer),
        _required("body", sa.Text),
        parent="store_drafts",
    )
    for name, holder, parent in (
        ("store_state", "conversation_id", "store_conversations"),
        ("store_owner_state", "owner", None),
    ):
        _new_table(
            name,
            [holder, "namespace", "key"],
            _required("namespace", _NAME),
            _required("key", _NAME),
            sa.Column("body", sa.Text),
            sa.Column("data", sa.LargeBinary),
            parent=parent,
        )
    _new_table(
        "store_spend",
        ["conversation_id", "spent_at", "nonce"],
        _required("spent_at", sa.BigInteger),
        _required("nonce", sa.BigInteger),
        sa.Column("owner", _NAME),
        sa.Column("model", sa.Text),
        *(sa.Column(name, sa.BigInteger) for name in _USAGE),
        rowid=False,
    )


def _mark_lasting() -> None:
    """Such messages outlast a cut, and are found by the index of pins."""
    blocks = ("tool_addition", "tool_removal", "additional_tools", "configuration_update")
    is_change = " OR ".join(f"""p.body LIKE '%"type":"{block}"%'""" for block in blocks)
    op.execute(
        "UPDATE store_messages SET pinned = true WHERE (origin = 'anthropic' AND role = 'system' "
        """AND envelope LIKE '%"output_config"%') OR (conversation_id, branch, position) IN ("""
        "SELECT m.conversation_id, m.branch, m.position FROM store_parts AS p JOIN store_messages AS m "
        "ON (m.conversation_id, m.branch, m.position) = (p.conversation_id, p.branch, p.position) "
        f"WHERE p.type = 'AnyPart' AND ({is_change}) "
        "AND (m.origin = 'openai-responses' OR (m.origin = 'anthropic' AND m.role = 'system')))"
    )


def _fill_spend() -> None:
    if not _on_sqlite():
        # PostgreSQL would keep each new row's check in memory until the statement ends. A key added later does not.
        op.drop_constraint("store_spend_fkey", "store_spend")
    # A message that is older than its conversation was copied by a fork, so it was paid for elsewhere.
    usage = ", ".join(_USAGE)
    op.execute(
        f"INSERT INTO store_spend (conversation_id, spent_at, nonce, owner, model, {usage}) "
        f"SELECT m.conversation_id, m.created_at, m.nonce, c.owner, m.model, {usage} "
        "FROM store_messages AS m JOIN store_conversations AS c ON c.id = m.conversation_id "
        "WHERE m.input_tokens IS NOT NULL AND m.created_at > c.created_at"
    )
    if not _on_sqlite():
        op.create_foreign_key("store_spend_fkey", "store_spend", "store_conversations", ["conversation_id"], ["id"])
    _index("store_spend", "by_time", "spent_at")
    _index("store_spend", "by_owner", "owner", "spent_at", where="owner IS NOT NULL")


def _steps() -> dict[str, Callable[[], None]]:
    if _on_sqlite():
        return {
            "dropping the old indexes": _drop_old_indexes,
            "changing store_conversations": _alter_conversations_on_sqlite,
            **{f"copying {table}": partial(_copy_on_sqlite, table) for table in _REKEYED},
            "dropping the old tables": _drop_old_copies_on_sqlite,
            "building the indexes": _create_indexes,
            "making the new tables": _create_tables,
            "filling store_spend": _fill_spend,
            "marking changes of tools and settings": _mark_lasting,
        }
    return {
        "waiting for other connections": _lock_on_postgresql,
        "dropping the old indexes": _drop_old_indexes,
        "dropping the old keys": _drop_keys_on_postgresql,
        **{f"changing {table}": partial(_alter_on_postgresql, table) for table in _ADDED},
        "building the indexes": _create_indexes,
        "making the new tables": _create_tables,
        "filling store_spend": _fill_spend,
        "marking changes of tools and settings": _mark_lasting,
        "gathering statistics": _analyze_on_postgresql,
    }


def upgrade() -> None:
    # Citus can change tables that have foreign keys between them in one transaction only shard after shard.
    # It must be told so before the first query.
    _if_sharded("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    steps = _steps()
    is_new = op.get_context().as_sql or not op.get_bind().scalar(sa.text("SELECT 1 FROM store_conversations LIMIT 1"))
    for number, (doing, step) in enumerate(steps.items(), 1):
        if not is_new:
            _progress.info("Revision %s, step %d of %d: %s.", revision, number, len(steps), doing)
        step()


def downgrade() -> None:
    raise NotImplementedError("Format 1.0 cannot hold branches, ids or state. Restore a backup to go back to it.")
