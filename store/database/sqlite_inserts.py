"""Inserting rows on SQLite, where most of the time goes on binding values and on starting each statement."""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import Any

import msgspec
from sqlalchemy import Table

from store.database.dialect import inserting, without_nulls
from store.database.session import Session

_ROWS_AT_ONCE = 50
_LONGEST_AT_ONCE = 2**16
"""SQLite copies the values of a statement, so longer ones go a row at a time."""


def insert(session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
    """Columns that are NULL throughout are left out, since the driver takes long to bind a ``None``."""
    if len(records) == 1:
        row = msgspec.structs.astuple(records[0])
        wanted = tuple([value is not None for value in row])
        session.cursor.execute(inserting(table, wanted).compiled(session.dialect)[0], tuple(compress(row, wanted)))
    elif records:
        wanted, columns = without_nulls(records)
        grouped = len(records) - len(records) % _ROWS_AT_ONCE
        if grouped and records[0] != records[1] and all(map(_is_short, columns)):
            _insert_in_groups(
                session, table, compress(table.columns.keys(), wanted), [one[:grouped] for one in columns]
            )
            columns = [one[grouped:] for one in columns]
        session.cursor.executemany(inserting(table, wanted).compiled(session.dialect)[0], zip(*columns, strict=True))


def _is_short(column: tuple[Any, ...]) -> bool:
    holds_text = isinstance(next(filter(None, column), None), (str, bytes))
    return not holds_text or max(map(len, filter(None, column))) <= _LONGEST_AT_ONCE


def _insert_in_groups(session: Session, table: Table, names: Iterable[str], columns: list[tuple[Any, ...]]) -> None:
    """A value that all rows share is bound once for each group. Not all may be shared."""
    shared, varying = {}, {}
    for name, column in zip(names, columns, strict=True):
        if column[0] == column[-1] and column.count(column[0]) == len(column):
            shared[name] = column[0]
        else:
            varying[name] = column
    values, step = list(chain.from_iterable(zip(*varying.values(), strict=True))), _ROWS_AT_ONCE * len(varying)
    groups = ([*shared.values(), *values[at : at + step]] for at in range(0, len(values), step))
    session.cursor.executemany(_group_insert(table.name, tuple(shared), tuple(varying)), groups)


@functools.lru_cache
def _group_insert(table: str, shared: tuple[str, ...], varying: tuple[str, ...]) -> str:
    names = ", ".join(f'"{name}"' for name in shared + varying)
    rows = ", ".join([f"({', '.join('?' * len(varying))})"] * _ROWS_AT_ONCE)
    return f"INSERT INTO {table} ({names}) SELECT {'?, ' * len(shared)}* FROM (VALUES {rows})"
