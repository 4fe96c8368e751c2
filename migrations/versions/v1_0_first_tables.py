"""The first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1.0"
down_revision = None

_NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_MESSAGE_KEY = ["conversation_id", "position"]
_PART_KEY = [*_MESSAGE_KEY, "part_index"]


def _required(name: str, kind: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _child(name: str, key: list[str], parent: str, link: list[str], *columns: sa.Column[Any], **options: Any) -> None:
    targets = [f"{parent}.{'id' if parent == 'store_conversations' else column}" for column in link]
    op.create_table(
        name,
        _required("conversation_id", _NAME),
        *columns,
        sa.PrimaryKeyConstraint(*key, name=f"{name}_pkey"),
        sa.ForeignKeyConstraint(link, targets, name=f"{name}_fkey"),
        **options,
    )


def _index(table: str, suffix: str, *columns: str, where: str | None = None) -> None:
    condition = None if where is None else sa.text(where)
    op.create_index(f"{table}_{suffix}", table, list(columns), sqlite_where=condition, postgresql_where=condition)


def upgrade() -> None:
    op.create_table(
        "store_conversations",
        _required("id", _NAME),
        sa.Column("owner", _NAME),
        sa.Column("title", sa.Text),
        sa.Column("metadata", sa.Text),
        _required("version", sa.BigInteger),
        _required("message_count", sa.Integer),
        _required("tokens", sa.BigInteger),
        _required("next_position", sa.Integer),
        _required("created_at", sa.BigInteger),
        _required("updated_at", sa.BigInteger),
        _required("removed_at", sa.BigInteger),
        sa.PrimaryKeyConstraint("id", name="store_conversations_pkey"),
    )
    _index("store_conversations", "by_time", "updated_at", "id")
    _index("store_conversations", "by_owner", "owner", "updated_at", "id", where="owner IS NOT NULL")
    _child(
        "store_messages",
        _MESSAGE_KEY,
        "store_conversations",
        ["conversation_id"],
        _required("position", sa.Integer),
        _required("tokens", sa.Integer),
        _required("version", sa.BigInteger),
        _required("created_at", sa.BigInteger),
        _required("running_tokens", sa.BigInteger),
        sa.Column("turn_position", sa.Integer),
        sa.Column("reply_position", sa.Integer),
        sa.Column("compaction_position", sa.Integer),
        _required("role", sa.Text),
        sa.Column("origin", sa.Text),
        sa.Column("envelope", sa.Text),
        sa.Column("model", sa.Text),
        sa.Column("input_tokens", sa.BigInteger),
        sa.Column("output_tokens", sa.BigInteger),
        sa.Column("cache_read_tokens", sa.BigInteger),
        sa.Column("cache_write_tokens", sa.BigInteger),
        sqlite_with_rowid=False,
    )
    _child(
        "store_parts",
        _PART_KEY,
        "store_messages",
        _MESSAGE_KEY,
        _required("position", sa.Integer),
        _required("part_index", sa.Integer),
        _required("tokens", sa.Integer),
        sa.Column("call_position", sa.Integer),
        sa.Column("call_index", sa.Integer),
        _required("kind", sa.Text),
        _required("body", sa.Text),
        sa.Column("exact_body", sa.Text),
        sa.Column("data", sa.LargeBinary),
    )
    _child(
        "store_tool_calls",
        _PART_KEY,
        "store_parts",
        _PART_KEY,
        _required("position", sa.Integer),
        _required("part_index", sa.Integer),
        _required("reply_position", sa.Integer),
        _required("called_at", sa.BigInteger),
        sa.Column("answered_at", sa.BigInteger),
        sa.Column("output_position", sa.Integer),
        sa.Column("output_index", sa.Integer),
        sa.Column("call_id", _NAME),
        _required("name", _NAME),
        _required("status", sa.Text),
        sa.Column("owner", _NAME),
    )
    _index("store_tool_calls", "by_id", "call_id", *_PART_KEY)
    _index("store_tool_calls", "by_name", "name", "called_at")
    _index("store_tool_calls", "by_time", "called_at")
    _index("store_tool_calls", "by_owner", "owner", "called_at", where="owner IS NOT NULL")
    _index("store_tool_calls", "by_status", "status", "called_at", where="status <> 'ok'")
    _index(
        "store_tool_calls", "pending", "conversation_id", "status", "position", "part_index", where="status = 'pending'"
    )
    _child(
        "store_summaries",
        ["conversation_id", "through"],
        "store_conversations",
        ["conversation_id"],
        _required("through", sa.Integer),
        _required("tokens", sa.Integer),
        _required("text", sa.Text),
    )
    _child(
        "store_appends",
        ["conversation_id", "key"],
        "store_conversations",
        ["conversation_id"],
        _required("key", _NAME),
        _required("digest", sa.Text),
        _required("version", sa.BigInteger),
        _required("position", sa.Integer),
    )


def downgrade() -> None:
    # The search index on SQLite, which would otherwise keep the conversations' text.
    for table in ("store_search_words", "store_search_rows"):
        op.execute(f"DROP TABLE IF EXISTS {table}")
    for table in ("appends", "summaries", "tool_calls", "parts", "messages", "conversations"):
        op.drop_table(f"store_{table}")
