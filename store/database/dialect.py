"""What differs between SQLite and PostgreSQL. Each has a module of its own."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
from sqlalchemy import ClauseElement, Connection, Engine, FromClause, Table, and_, insert, literal_column, select, true

from store.database.session import Session, given, statement
from store.errors import InvalidArgument

if TYPE_CHECKING:
    from sqlalchemy.dialects.sqlite import Insert


class Mode(enum.Enum):
    STATEMENT = enum.auto()
    """Each statement stands alone."""
    SNAPSHOT = enum.auto()
    WRITE = enum.auto()
    LONE_WRITE = enum.auto()
    """One statement that writes, and is its own transaction. It queues as other writers do."""

    def __init__(self, _: int) -> None:
        self.writes = self.name.endswith("WRITE")
        self.is_transaction = self.name in ("SNAPSHOT", "WRITE")


@statement
def inserting(table: Table, wanted: tuple[bool, ...] | None = None) -> ClauseElement:
    """``wanted`` says for each column whether it is given."""
    columns = table.columns if wanted is None else compress(table.columns, wanted)
    return insert(table).values({column.name: given(column.name) for column in columns}).inline()


def without_nulls(records: Sequence[msgspec.Struct]) -> tuple[tuple[bool, ...], list[tuple[Any, ...]]]:
    """For each column, whether any record has a value for it; and the values of those columns."""
    columns = list(zip(*map(msgspec.structs.astuple, records), strict=True))
    wanted = tuple([column[0] is not None or column.count(None) < len(column) for column in columns])
    return wanted, list(compress(columns, wanted))


def conflicting_insert(table: Table, dialect: str) -> "Insert":
    """An insert that can say what happens when its key is taken. Both databases spell that alike."""
    if dialect == "sqlite":
        from sqlalchemy.dialects.sqlite import insert
    else:
        from sqlalchemy.dialects.postgresql import insert  # type: ignore[assignment]
    return insert(table)


def looking_up(left: FromClause, table: Table, dialect: str, *key: Any) -> tuple[FromClause, FromClause]:
    """``left`` with the row of ``table`` that has ``key``, if any; and ``table`` as it stands in that join."""
    right: FromClause = table.alias()
    found = and_(*(right.c[column.name] == value for column, value in zip(table.primary_key, key, strict=True)))
    if dialect == "sqlite":
        return left.outerjoin(right, found), right
    # Left to itself, PostgreSQL would read a conversation that it takes for a short one anew for each row.
    right = select(right).where(found).limit(literal_column("1")).lateral()
    return left.outerjoin(right, true()), right


def mapped_schema(source: Engine | Connection) -> str | None:
    """Where the host's ``schema_translate_map`` puts our tables."""
    schema: str | None = (source.get_execution_options().get("schema_translate_map") or {}).get(None)
    if schema is not None and source.dialect.name == "sqlite":
        raise InvalidArgument("On SQLite the store cannot live in an attached database. Give it that file's path.")
    return schema


class Dialect:
    name: ClassVar[str]
    drivers: ClassVar[tuple[str, ...]]

    def __init__(self, engine: Engine, schema: str | None) -> None:
        self.compiler = engine.dialect
        self.schema = schema
        """The schema of our tables, where the search path does not lead to them."""
        self.key: tuple[str | None, ...] = self.name, engine.dialect.driver, engine.dialect.paramstyle, schema
        self.driver_error: type[Exception] = engine.dialect.loaded_dbapi.Error

    def is_connected(self, connection: Any) -> bool:
        """Whether an idle connection can still be used."""
        return True

    def in_transaction(self, connection: Any) -> bool:
        raise NotImplementedError

    def commits_each_statement(self, connection: Any) -> bool:
        """Whether the driver has no transaction, and would begin none."""
        raise NotImplementedError

    def begin(self, cursor: Any, mode: Mode) -> None:
        """Begin a transaction of our own, if ``mode`` needs one."""
        raise NotImplementedError

    def join(self, cursor: Any, mode: Mode) -> None:
        """Make sure that the host's transaction has begun, so that a savepoint can go inside it."""

    def end(self, connection: Any, *, commit: bool) -> None:
        """End the driver's transaction, if it has one."""
        if not self.in_transaction(connection):
            return
        # In autocommit mode, some drivers' own methods do nothing.
        if getattr(connection, "autocommit", None) is True:
            connection.cursor().execute("COMMIT" if commit else "ROLLBACK")
        elif commit:
            connection.commit()
        else:
            connection.rollback()

    def has(self, session: Session, name: str) -> bool:
        """Whether a table or an index of ours exists."""
        raise NotImplementedError

    @contextmanager
    def changing_schema(self, session: Session) -> Iterator[None]:
        """Within a write: keep out others who change the schema, and let plain table names be ours."""
        yield

    def insert(self, session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
        session.each(inserting(table), map(msgspec.structs.asdict, records))

    def explain(self, error: BaseException) -> str:
        """The cause of a driver's error, and what to do. It never holds a row's values."""
        raise NotImplementedError
