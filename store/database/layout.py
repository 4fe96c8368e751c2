"""The tables that hold a conversation, for the operations that must reach all of them.

A later minor revision may add tables and columns while this release is running. So when the stored revision is newer
than ours, the tables are read from the database's own catalogue.
"""

import functools
from collections.abc import Collection, Mapping

from sqlalchemy import Column, MetaData, Table

from store.database import migrating, tables
from store.database.session import Session

_NOT_FORKED = {table.name for table in (tables.appends, tables.branches, tables.drafts, tables.spend)}
_Pairs = tuple[tuple[str, str], ...]

_SQLITE_TABLES = "own.type = 'table' AND own.name GLOB 'store_*' AND own.sql NOT LIKE 'CREATE VIRTUAL%'"
_SQLITE_COLUMNS = f"""
    SELECT own.name, one.name FROM sqlite_master AS own, pragma_table_info(own.name) AS one
    WHERE {_SQLITE_TABLES} ORDER BY own.name, one.cid
"""
_SQLITE_LINKS = f"""
    SELECT DISTINCT own.name, link."table" FROM sqlite_master AS own, pragma_foreign_key_list(own.name) AS link
    WHERE {_SQLITE_TABLES} ORDER BY 1, 2
"""
_POSTGRESQL_TABLES = """
    own.relkind IN ('r', 'p') AND NOT own.relispartition AND starts_with(own.relname, 'store_')
    AND own.relnamespace = (
        SELECT relnamespace FROM pg_class WHERE oid = to_regclass(concat(quote_ident(%s) || '.', 'store_conversations'))
    )
"""
_POSTGRESQL_COLUMNS = f"""
    SELECT own.relname, attname FROM pg_class AS own JOIN pg_attribute ON attrelid = own.oid
    WHERE {_POSTGRESQL_TABLES} AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY own.relname, attnum
"""
_POSTGRESQL_LINKS = f"""
    SELECT DISTINCT own.relname, parent.relname FROM pg_class AS own
    JOIN pg_constraint ON conrelid = own.oid JOIN pg_class AS parent ON parent.oid = confrelid
    WHERE {_POSTGRESQL_TABLES} AND parent.relnamespace = own.relnamespace ORDER BY 1, 2
"""


class Layout:
    """In each list, a table comes after those that it hangs from."""

    def __init__(self, known: Mapping[str, Table], links: Collection[tuple[str, str]]) -> None:
        """``links`` are the foreign keys, each as the name of a table and that of its parent."""
        lineages = {table: _lineage(name, links) for name, table in known.items()}
        self.conversations = known[tables.conversations.name]
        children = [
            table
            for table in sorted(lineages, key=lambda table: len(lineages[table]))
            if self.conversations.name in lineages[table] and "conversation_id" in table.c
        ]
        self.tables = [self.conversations, *children]
        self.of_messages = [table for table in children if tables.messages.name in lineages[table]]
        self.forked = [table for table in children if _NOT_FORKED.isdisjoint(lineages[table])]


def _lineage(name: str, links: Collection[tuple[str, str]]) -> set[str]:
    """The names of a table and of all that it hangs from."""
    found = {name}
    while parents := {parent for child, parent in links if child in found} - found:
        found |= parents
    return found


_DECLARED = Layout(
    tables.metadata.tables,
    [(name, key.column.table.name) for name, table in tables.metadata.tables.items() for key in table.foreign_keys],
)


def layout(session: Session) -> Layout:
    if not migrating.is_ahead(session):
        return _DECLARED
    if session.dialect.name == "sqlite":
        return _reflected(*(tuple(session.sql(query)) for query in (_SQLITE_COLUMNS, _SQLITE_LINKS)))
    return _reflected(_ask_postgresql(session, _POSTGRESQL_COLUMNS), _ask_postgresql(session, _POSTGRESQL_LINKS))


def _ask_postgresql(session: Session, query: str) -> _Pairs:
    session.cursor.execute(query, [session.dialect.schema])
    return tuple(session.cursor.fetchall())


@functools.cache
def _reflected(columns: _Pairs, links: _Pairs) -> Layout:
    """Cached, because statements are compiled and kept for each `Table`."""
    metadata = MetaData()
    for table, column in columns:
        Table(table, metadata, Column(column), extend_existing=True)
    return Layout(metadata.tables, links)
