"""Sharding by conversation, on Citus."""

from store.database.session import Session
from store.database.tables import conversations, metadata
from store.errors import DatabaseError


def distribute(session: Session) -> None:
    """Tables that are already distributed stay as they are."""
    if session.dialect.name != "postgresql" or not session.sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
        raise DatabaseError("Only PostgreSQL with Citus can shard the tables. Run CREATE EXTENSION citus there first.")
    with session.dialect.changing_schema(session):
        # Tables with foreign keys between them can be distributed in one transaction only shard after shard.
        session.sql("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
        for table in metadata.sorted_tables:
            key = table.primary_key.columns[0].name
            beside = "none" if table is conversations else conversations.name
            session.sql(
                f"SELECT create_distributed_table('{table.name}', '{key}', colocate_with => '{beside}') WHERE NOT "
                f"EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = '{table.name}'::regclass "
                "AND partmethod = 'h')"
            )
