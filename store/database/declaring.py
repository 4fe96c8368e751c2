"""Making a table from the record that declares it, and selecting the columns that a record names."""

from collections.abc import Sequence
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    ForeignKeyConstraint,
    FromClause,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    text,
)

Big = Annotated[int, BigInteger()]
Name = Annotated[str, Text().with_variant(Text(collation="C"), "postgresql")]
"""Text that compares byte by byte, whatever the database's locale."""

_TYPES: dict[type, Any] = {int: Integer(), str: Text(), bytes: LargeBinary(), bool: Boolean()}

metadata = MetaData(naming_convention={"pk": "%(table_name)s_pkey", "fk": "%(table_name)s_fkey"})


class Record(msgspec.Struct, gc=False):
    """A row of a table or of a query. Each field is the column of that name."""


def _column(name: str, hint: Any) -> Column[Any]:
    nullable = type(None) in get_args(hint)
    held = get_args(hint)[0] if nullable else hint
    return Column(name, get_args(held)[1] if get_origin(held) is Annotated else _TYPES[held], nullable=nullable)


def table(
    name: str,
    record: type[Record],
    *indexes: Index,
    key: Sequence[str],
    parent: Table | None = None,
    rowid: bool = True,
) -> Table:
    """A table with a column for each field of ``record``. Its ``key`` begins with the key of its ``parent``."""
    hints = get_type_hints(record, include_extras=True)
    columns = [_column(field, hints[field]) for field in record.__struct_fields__]
    links = [] if parent is None else [ForeignKeyConstraint(key[: len(parent.primary_key)], list(parent.primary_key))]
    return Table(name, metadata, *columns, PrimaryKeyConstraint(*key), *links, *indexes, sqlite_with_rowid=rowid)


def partial(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    """An index of the rows that meet ``where``. It serves only a query that repeats that condition."""
    return Index(name, *columns, unique=unique, sqlite_where=text(where), postgresql_where=text(where))


def columns_of(record: type[msgspec.Struct], source: FromClause, **others: Any) -> list[ColumnElement[Any]]:
    """What to select so that ``record(*row)`` reads a row. Fields that ``others`` lacks come from ``source``."""
    return [others[name].label(name) if name in others else source.c[name] for name in record.__struct_fields__]
