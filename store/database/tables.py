"""The schema. The conversation id leads every key, which is what lets Citus shard it. Times are Unix microseconds."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    text,
)

VERSION_TABLE = "store_alembic_version"
SEARCH_PREFIX = "store_search_"

# Ids compare byte by byte, whatever the database's locale.
_Name = Text().with_variant(Text(collation="C"), "postgresql")

metadata = MetaData(naming_convention={"pk": "%(table_name)s_pkey", "fk": "%(table_name)s_fkey"})


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _partial(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def _belongs_to(parent: Table, *columns: str) -> ForeignKeyConstraint:
    return ForeignKeyConstraint(columns, list(parent.primary_key))


conversations = Table(
    "store_conversations",
    metadata,
    _required("id", _Name),
    Column("owner", _Name),
    Column("title", Text),
    Column("metadata", Text),
    _required("version", BigInteger),
    _required("message_count", Integer),
    _required("tokens", BigInteger),
    _required("next_position", Integer),
    _required("created_at", BigInteger),
    _required("updated_at", BigInteger),
    _required("removed_at", BigInteger),
    PrimaryKeyConstraint("id"),
    Index("store_conversations_by_time", "updated_at", "id"),
    _partial("store_conversations_by_owner", "owner", "updated_at", "id", where="owner IS NOT NULL"),
)

messages = Table(
    "store_messages",
    metadata,
    _required("conversation_id", _Name),
    _required("position", Integer),
    _required("tokens", Integer),
    _required("version", BigInteger),
    _required("created_at", BigInteger),
    _required("running_tokens", BigInteger),
    Column("turn_position", Integer),
    Column("reply_position", Integer),
    Column("compaction_position", Integer),
    _required("role", Text),
    Column("origin", Text),
    Column("envelope", Text),
    Column("model", Text),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cache_read_tokens", BigInteger),
    Column("cache_write_tokens", BigInteger),
    PrimaryKeyConstraint("conversation_id", "position"),
    _belongs_to(conversations, "conversation_id"),
    sqlite_with_rowid=False,
)

parts = Table(
    "store_parts",
    metadata,
    _required("conversation_id", _Name),
    _required("position", Integer),
    _required("part_index", Integer),
    _required("tokens", Integer),
    Column("call_position", Integer),
    Column("call_index", Integer),
    _required("kind", Text),
    _required("body", Text),
    Column("exact_body", Text),
    Column("data", LargeBinary),
    PrimaryKeyConstraint("conversation_id", "position", "part_index"),
    _belongs_to(messages, "conversation_id", "position"),
)

tool_calls = Table(
    "store_tool_calls",
    metadata,
    _required("conversation_id", _Name),
    _required("position", Integer),
    _required("part_index", Integer),
    _required("reply_position", Integer),
    _required("called_at", BigInteger),
    Column("answered_at", BigInteger),
    Column("output_position", Integer),
    Column("output_index", Integer),
    Column("call_id", _Name),
    _required("name", _Name),
    _required("status", Text),
    Column("owner", _Name),
    PrimaryKeyConstraint("conversation_id", "position", "part_index"),
    _belongs_to(parts, "conversation_id", "position", "part_index"),
    Index("store_tool_calls_by_id", "call_id", "conversation_id", "position", "part_index"),
    Index("store_tool_calls_by_name", "name", "called_at"),
    Index("store_tool_calls_by_time", "called_at"),
    _partial("store_tool_calls_by_owner", "owner", "called_at", where="owner IS NOT NULL"),
    _partial("store_tool_calls_by_status", "status", "called_at", where="status <> 'ok'"),
    _partial(
        "store_tool_calls_pending", "conversation_id", "status", "position", "part_index", where="status = 'pending'"
    ),
)

summaries = Table(
    "store_summaries",
    metadata,
    _required("conversation_id", _Name),
    _required("through", Integer),
    _required("tokens", Integer),
    _required("text", Text),
    PrimaryKeyConstraint("conversation_id", "through"),
    _belongs_to(conversations, "conversation_id"),
)

appends = Table(
    "store_appends",
    metadata,
    _required("conversation_id", _Name),
    _required("key", _Name),
    _required("digest", Text),
    _required("version", BigInteger),
    _required("position", Integer),
    PrimaryKeyConstraint("conversation_id", "key"),
    _belongs_to(conversations, "conversation_id"),
)


def include_name(name: str | None, type_: str, parent_names: object = None) -> bool:
    """Pass this to ``context.configure(include_name=...)``, and your Alembic autogenerate leaves our tables alone."""
    ours = name in metadata.tables or name == VERSION_TABLE or (name or "").startswith(SEARCH_PREFIX)
    return not (type_ == "table" and ours)
