"""The tables that hold a conversation, for the operations that must reach all of them."""

from collections.abc import Iterator

from sqlalchemy import MetaData, Table

from store.database import tables
from store.database.session import Session

_NOT_FORKED = {table.name for table in (tables.appends, tables.branches, tables.drafts, tables.spend)}


def _lineage(table: Table) -> Iterator[str]:
    """The names of ``table`` and of all that it hangs from."""
    yield table.name
    for key in table.foreign_key_constraints:
        if key.referred_table is not table:
            yield from _lineage(key.referred_table)


class Layout:
    """In each list, a table comes after those that it hangs from."""

    def __init__(self, metadata: MetaData) -> None:
        self.conversations = metadata.tables[tables.conversations.name]
        self.tables = [table for table in metadata.sorted_tables if self.conversations.name in _lineage(table)]
        self.of_messages = [table for table in self.tables if tables.messages.name in _lineage(table)]
        self.forked = [
            table
            for table in self.tables
            if table is not self.conversations and _NOT_FORKED.isdisjoint(_lineage(table))
        ]


_DECLARED = Layout(tables.metadata)


def layout(session: Session) -> Layout:
    return _DECLARED
