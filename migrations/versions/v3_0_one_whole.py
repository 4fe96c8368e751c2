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


_STEPS: dict[str, Callable[[], None]] = {
    "replacing the search index": _replace_search_index,
    "changing store_conversations": _change_conversations,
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
