"""Format 3.0. What depends on the content of messages is brought up to date afterwards, by ``store.log.conversion``.

A worker of the second release may still be running. Whatever it does with a conversation names ``draft_mark``. That
name goes, so it fails before it reads or writes anything wrong.
"""

import logging
from collections.abc import Callable

import sqlalchemy as sa
from alembic import op

revision = "3.0"
down_revision = "2.0"

_progress = logging.getLogger("store.upgrade")


def _on_sqlite() -> bool:
    return op.get_context().dialect.name == "sqlite"


def _if_sharded(sql: str) -> None:
    """Run ``sql`` only where Citus has distributed the store's tables."""
    if not _on_sqlite():
        op.execute(
            "DO $$ BEGIN IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN "
            "IF EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'store_conversations'::regclass "
            f"AND partmethod = 'h') THEN {sql}; END IF; END IF; END $$"
        )


def _replace_search_index() -> None:
    """The old index goes. If there was one, the new one is built from ``terms`` once the messages can be read."""
    if _on_sqlite():
        old = ["TRIGGER insert", "TRIGGER delete", "TABLE words", "TABLE rows"]
    else:
        old = ["INDEX words", "INDEX newest"]
    for kind, name in map(str.split, old):
        op.execute(f"DROP {kind} IF EXISTS store_search_{name}")
    op.add_column("store_parts", sa.Column("terms", sa.Text().with_variant(sa.Text(collation="C"), "postgresql")))


def _change_conversations() -> None:
    op.alter_column("store_conversations", "draft_mark", new_column_name="draft_id")
    op.add_column("store_conversations", sa.Column("notes_mark", sa.BigInteger))
    # Any conversation that takes an old one's id later gets a random number.
    op.add_column("store_conversations", sa.Column("incarnation", sa.BigInteger, nullable=False, server_default="0"))
    op.add_column("store_conversations", sa.Column("lineage", sa.BigInteger))
    is_set = sa.text("lineage IS NOT NULL")
    op.create_index(
        "store_conversations_by_lineage",
        "store_conversations",
        ["lineage"],
        sqlite_where=is_set,
        postgresql_where=is_set,
    )


def _make_ledger() -> None:
    """The rows of ``store_spend`` move to a table that hangs from no conversation."""
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    totals = ["input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"]
    details = ["cache_write_1h", "input_audio", "input_image", "input_video", "cache_audio_read", "cache_image_read"]
    details += ["output_audio", "output_image", "output_video"]
    op.add_column("store_drafts", sa.Column("request_nonce", sa.BigInteger))
    op.add_column("store_drafts", sa.Column("started_at", sa.BigInteger))
    op.create_table(
        "store_deletions",
        sa.Column("conversation_id", name, nullable=False),
        sa.Column("incarnation", sa.BigInteger, nullable=False),
        sa.Column("owner", name, nullable=False),
        sa.Column("deleted_at", sa.BigInteger, nullable=False),
        sa.PrimaryKeyConstraint("conversation_id", "incarnation", name="store_deletions_pkey"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "store_requests",
        sa.Column("conversation_id", name, nullable=False),
        sa.Column("made_at", sa.BigInteger, nullable=False),
        sa.Column("nonce", sa.BigInteger, nullable=False),
        sa.Column("item", sa.Integer, nullable=False),
        sa.Column("owner", name),
        sa.Column("is_orphan", sa.Boolean, nullable=False),
        sa.Column("model", sa.Text),
        sa.Column("response_id", sa.Text),
        sa.Column("fingerprint", sa.BigInteger),
        sa.Column("position", sa.Integer),
        *(sa.Column(column, sa.BigInteger) for column in ("reply_nonce", "started_at", "microseconds")),
        sa.Column("is_interrupted", sa.Boolean, nullable=False),
        sa.Column("error_type", sa.Text),
        sa.Column("error_status", sa.Integer),
        sa.Column("error_code", sa.Text),
        sa.Column("cache_miss", sa.Text),
        *(sa.Column(column, sa.BigInteger) for column in (*totals, *(f"{kind}_tokens" for kind in details))),
        sa.Column("web_searches", sa.BigInteger),
        sa.PrimaryKeyConstraint("conversation_id", "made_at", "nonce", "item", name="store_requests_pkey"),
        sqlite_with_rowid=False,
    )
    for table in ("store_deletions", "store_requests"):
        _if_sharded(
            f"PERFORM create_distributed_table('{table}', 'conversation_id', colocate_with => 'store_conversations')"
        )
    op.execute(
        "INSERT INTO store_requests (conversation_id, made_at, nonce, item, owner, is_orphan, model, position, "
        f"reply_nonce, is_interrupted, {', '.join(totals)}) "
        "SELECT s.conversation_id, s.spent_at, s.nonce, 0, s.owner, false, s.model, m.position, s.nonce, "
        f"coalesce(m.interrupted, 0) = 1, {', '.join(totals)} FROM store_spend AS s LEFT JOIN ("
        "SELECT conversation_id, nonce, min(coalesce(reply_position, position)) AS position, "
        """max(CASE WHEN envelope LIKE '%"stop_reason"_"interrupted"%' THEN 1 ELSE 0 END) AS interrupted """
        "FROM store_messages WHERE role = 'assistant' GROUP BY conversation_id, nonce"
        ") AS m ON m.conversation_id = s.conversation_id AND m.nonce = s.nonce"
    )
    op.drop_table("store_spend")
    op.create_index("store_deletions_by_owner", "store_deletions", ["owner"])
    op.create_index("store_requests_by_time", "store_requests", ["made_at"])
    for index, columns, filled in (
        ("by_owner", ["owner", "made_at"], "owner"),
        ("failed", ["made_at"], "error_type"),
    ):
        where = sa.text(f"{filled} IS NOT NULL")
        op.create_index(
            f"store_requests_{index}", "store_requests", columns, sqlite_where=where, postgresql_where=where
        )
    # Citus can keep a value unique only within a shard.
    unique = "CREATE UNIQUE INDEX store_requests_by_fingerprint ON store_requests ({}) WHERE fingerprint IS NOT NULL"
    _if_sharded(unique.format("conversation_id, fingerprint"))
    everywhere = unique.format("fingerprint")
    is_missing = "to_regclass('store_requests_by_fingerprint') IS NULL"
    op.execute(everywhere if _on_sqlite() else f"DO $$ BEGIN IF {is_missing} THEN {everywhere}; END IF; END $$")


def _add_files() -> None:
    """The bytes are moved afterwards, from the parts whose ``files`` is NULL."""
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "store_files",
        sa.Column("digest", name, nullable=False),
        sa.Column("owner", name),
        sa.Column("facts", sa.Text),
        sa.Column("data", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="store_files_pkey"),
    )
    _if_sharded("PERFORM create_distributed_table('store_files', 'digest', colocate_with => 'store_conversations')")
    op.create_table(
        "store_file_holders",
        sa.Column("conversation_id", name, nullable=False),
        sa.Column("digest", name, nullable=False),
        sa.PrimaryKeyConstraint("conversation_id", "digest", name="store_file_holders_pkey"),
        sa.ForeignKeyConstraint(["conversation_id"], ["store_conversations.id"], name="store_file_holders_fkey"),
        sqlite_with_rowid=False,
    )
    _if_sharded(
        "PERFORM create_distributed_table('store_file_holders', 'conversation_id', "
        "colocate_with => 'store_conversations')"
    )
    op.create_index("store_file_holders_by_digest", "store_file_holders", ["digest"])
    # To drop a column, SQLite would write every part again.
    op.alter_column("store_parts", "file_facts", new_column_name="files")
    op.execute("UPDATE store_parts SET files = NULL WHERE files IS NOT NULL")
    op.add_column("store_state", sa.Column("files", sa.Text))
    for index, table, column, filled in (
        ("store_files_by_owner", "store_files", "owner", "owner"),
        ("store_parts_with_files", "store_parts", "conversation_id", "files"),
        ("store_state_with_files", "store_state", "conversation_id", "files"),
    ):
        where = sa.text(f"{filled} IS NOT NULL")
        op.create_index(index, table, [column], sqlite_where=where, postgresql_where=where)


def _add_claims() -> None:
    for name in ("claim", "started_at", "renewed_at"):
        op.add_column("store_tool_calls", sa.Column(name, sa.BigInteger))
    op.add_column("store_tool_calls", sa.Column("decision", sa.Text))
    # Nothing tells whether a call that is pending has run, so it counts as lost.
    op.execute("UPDATE store_tool_calls SET claim = 0 WHERE status = 'pending'")


def _add_remains() -> None:
    op.create_table(
        "store_remains",
        sa.Column("owners", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.PrimaryKeyConstraint("owners", name="store_remains_pkey"),
        sqlite_with_rowid=False,
    )
    _if_sharded("PERFORM create_distributed_table('store_remains', 'owners', colocate_with => 'store_conversations')")


_STEPS: dict[str, Callable[[], None]] = {
    "replacing the search index": _replace_search_index,
    "changing store_conversations": _change_conversations,
    "moving the ledger to store_requests": _make_ledger,
    "adding the table of files": _add_files,
    "adding claims to store_tool_calls": _add_claims,
    "adding store_remains": _add_remains,
}


def upgrade() -> None:
    # Citus can change tables that have foreign keys between them in one transaction only shard after shard.
    _if_sharded("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
    is_new = op.get_context().as_sql or not op.get_bind().scalar(sa.text("SELECT 1 FROM store_conversations LIMIT 1"))
    for number, (doing, step) in enumerate(_STEPS.items(), 1):
        if not is_new:
            _progress.info("Revision %s, step %d of %d: %s.", revision, number, len(_STEPS), doing)
        step()


def downgrade() -> None:
    raise NotImplementedError("Format 2.0 cannot hold all that 3.0 does. Restore a backup to go back to it.")
