"""The rows beside the messages that can hold a conversation's text: reading them all, and writing one anew."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, Table, delete, select, update

from store.database.session import Session, given, on_any_branch, statement
from store.database.tables import appends, messages

Columns = dict[str, Any]

ANY_MESSAGES = ""
"""In place of a key's digest, from which a short secret could be guessed. Every append under that key is a retry."""


class StoredRow(Columns):
    """A row's columns by name, and the table that it is in."""

    def __init__(self, table: Table, values: Sequence[Any]) -> None:
        super().__init__(zip(table.c.keys(), values, strict=True))
        self.table = table


@statement
def _rows(table: Table) -> ClauseElement:
    return select(table).where(on_any_branch(table)).order_by(*table.primary_key)


def rows(session: Session, id: str, table: Table) -> list[StoredRow]:
    """Those of every branch, in the order of their keys."""
    return [StoredRow(table, row) for row in session.rows(_rows(table), conversation=id)]


def _same_key(table: Table) -> list[ColumnElement[bool]]:
    return [column == given(f"old_{column.name}") for column in table.primary_key]


@statement
def _update(table: Table, *names: str) -> ClauseElement:
    return update(table).where(*_same_key(table)).values({name: given(f"new_{name}") for name in names})


@statement
def _delete(table: Table) -> ClauseElement:
    return delete(table).where(*_same_key(table))


def write(session: Session, row: StoredRow, changes: Columns | None) -> None:
    """Change some columns of ``row``, or with ``None`` delete it."""
    values = {f"old_{name}": value for name, value in row.items()}
    values |= {f"new_{name}": value for name, value in (changes or {}).items()}
    session.run(_delete(row.table) if changes is None else _update(row.table, *changes), **values)


@statement
def _versions() -> ClauseElement:
    return select(messages.c.version).where(on_any_branch(messages)).distinct()


def forget_digests(session: Session, id: str, versions: set[int]) -> None:
    """Those of the appends that made these versions, and of those whose messages are gone and cannot be searched."""
    stored = {version for (version,) in session.rows(_versions(), conversation=id)} - versions
    for row in rows(session, id, appends):
        if row["version"] not in stored and row["digest"] != ANY_MESSAGES:
            write(session, row, {"digest": ANY_MESSAGES})
