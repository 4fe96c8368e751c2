"""A borrowed connection, the statements that run on it, and what SQLite and PostgreSQL each do in their own way."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, cast

import msgspec
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ClauseElement,
    ColumnElement,
    Connection,
    Engine,
    Executable,
    FromClause,
    Integer,
    Table,
    Text,
    and_,
    any_,
    bindparam,
    exc,
    func,
    insert,
    literal,
    literal_column,
    select,
    true,
)
from sqlalchemy.sql.compiler import SQLCompiler

if TYPE_CHECKING:
    from sqlalchemy.dialects.sqlite import Insert

P = ParamSpec("P")
T = TypeVar("T")
_Bind = Callable[[dict[str, Any]], Any]
_OPTIONS = {"stream_results": False, "preserve_rowcount": True}


class Mode(enum.Enum):
    """What a session is for."""

    STATEMENT = enum.auto()
    """Each statement stands alone."""
    SNAPSHOT = enum.auto()
    WRITE = enum.auto()
    LONE_WRITE = enum.auto()
    """Each statement stands alone, and one of them writes. The first is safe to repeat. It queues as writers do."""

    def __init__(self, _: int) -> None:
        self.writes = self.name.endswith("WRITE")
        self.is_transaction = self.name in ("SNAPSHOT", "WRITE")


class Prepared:
    """A statement that is compiled once. It is for what an agent does at every step, which it makes a third quicker."""

    def __init__(self, statement: ClauseElement) -> None:
        self._statement = statement
        self._compiled: dict[object, tuple[str, _Bind]] = {}

    def compiled(self, dialect: "Dialect") -> tuple[str, _Bind]:
        """The SQL, and a function from named values to what the driver takes."""
        compiled = self._compiled.get(dialect.key)
        if compiled is None:
            compiled = self._compiled[dialect.key] = self._compile(dialect)
        return compiled

    def _compile(self, dialect: "Dialect") -> tuple[str, _Bind]:
        options: dict[str, Any] = {}
        if dialect.schema is not None:
            options = {"schema_translate_map": {None: dialect.schema}, "render_schema_translate": True}
        compiled = cast(SQLCompiler, self._statement.compile(dialect=dialect.compiler, **options))
        constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
        if (names := compiled.positiontup) is None:
            return compiled.string, lambda values: constants | values
        return compiled.string, lambda values: tuple(
            map((constants | values if constants else values).__getitem__, names)
        )


def prepared(build: Callable[P, ClauseElement]) -> Callable[P, Prepared]:
    """For a statement that has several shapes. Each is built when it is first needed."""

    @functools.cache
    def built(*args: P.args, **kwargs: P.kwargs) -> Prepared:
        return Prepared(build(*args, **kwargs))

    return cast(Callable[P, Prepared], built)


class Session:
    """One borrowed connection. It raises the driver's own errors, since SQLAlchemy's quote the rows' content."""

    __slots__ = ("before_commit", "connection", "cursor", "dialect", "outdated", "reconnect")

    def __init__(self, connection: Connection, dialect: "Dialect", *, is_ours: bool) -> None:
        self.connection, self.dialect = connection, dialect
        self.cursor: Any = connection.connection.cursor() if is_ours else None
        """The driver's. A host's connection has none, since its listeners must hear every statement."""
        self.outdated: list[str] = []
        """The conversations that lost or changed messages. When the write has ended, the cache forgets them."""
        self.before_commit: Callable[[], None] | None = None
        """The last step of a write, which takes its locks after all others."""

        self.reconnect: Callable[[], bool] | None = None
        """Until the first statement: replaces the connection if it was dropped, and says whether it did."""

    def first(self, step: Callable[[], T]) -> T:
        """Only using a connection shows that it was dropped while idle, so the first use gets a second try."""
        reconnect, self.reconnect = self.reconnect, None
        try:
            return step()
        except Exception:
            if reconnect is None or not reconnect():
                raise
        return step()

    def finish(self) -> None:
        if self.before_commit is not None:
            self.before_commit()

    def run(self, statement: Executable | Prepared, /, **values: Any) -> int:
        """Returns how many rows it changed."""
        count: int = self._result(statement, values).rowcount
        return count

    def rows(self, statement: Executable | Prepared, /, **values: Any) -> list[Any]:
        rows: list[Any] = self._result(statement, values).fetchall()
        return rows

    def row(self, statement: Executable | Prepared, /, **values: Any) -> Any:
        rows = self._result(statement, values).fetchall()
        return rows[0] if rows else None

    def value(self, statement: Executable | Prepared, /, **values: Any) -> Any:
        """The first column of the first row; ``None`` if there is no row."""
        rows = self._result(statement, values).fetchall()
        return rows[0][0] if rows else None

    def column(self, statement: Executable | Prepared, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **values)]

    def each(self, statement: Executable | Prepared, values: Iterable[dict[str, Any]]) -> None:
        """Run a statement once for each set of values."""
        if isinstance(statement, Prepared):
            sql, bind = statement.compiled(self.dialect)
            self.many(sql, map(bind, values))
        elif listed := list(values):
            _unwrapped(self.connection.execute, statement, listed)

    def insert(self, table: Table, records: Sequence[msgspec.Struct]) -> None:
        if records:
            self.dialect.insert(self, table, records)

    def sql(self, text: str, values: tuple[Any, ...] | None = None) -> list[Any]:
        """Run SQL as the driver takes it, and return its rows if it has any."""
        result = self._execute(text, values)
        has_rows = result.returns_rows if self.cursor is None else result.description
        return list(result.fetchall()) if has_rows else []

    def many(self, text: str, values: Iterable[Any]) -> None:
        """`sql`, once for each set of values."""
        if listed := list(values):
            if self.cursor is None:
                self._execute(text, listed)
            else:
                self.cursor.executemany(text, listed)

    def _result(self, statement: Executable | Prepared, values: dict[str, Any]) -> Any:
        if isinstance(statement, Prepared):
            sql, bind = statement.compiled(self.dialect)
            return self._execute(sql, bind(values))
        if self.reconnect:
            return self.first(lambda: self._result(statement, values))
        return _unwrapped(self.connection.execute, statement, values)

    def _execute(self, sql: str, values: Any) -> Any:
        if self.reconnect:
            return self.first(lambda: self._execute(sql, values))
        if self.cursor is not None:
            return self.cursor.execute(sql) if values is None else self.cursor.execute(sql, values)
        # Without no_parameters, psycopg would take a % in fixed SQL for a placeholder.
        return _unwrapped(self.connection.exec_driver_sql, sql, values, no_parameters=values is None)


def _unwrapped(execute: Callable[..., Any], statement: Any, values: Any, **options: bool) -> Any:
    try:
        return execute(statement, values, execution_options={**_OPTIONS, **options})
    except exc.StatementError as error:
        if error.orig is None:
            raise
        raise error.orig from None


class Dialect:
    """What differs between SQLite and PostgreSQL. A ``driver`` is the driver's own connection."""

    name: ClassVar[str]
    drivers: ClassVar[tuple[str, ...]]
    async_drivers: ClassVar[tuple[str, ...]]

    def __init__(self, engine: Engine, schema: str | None) -> None:
        self.compiler = engine.dialect
        self.schema = schema
        """The schema of our tables, where the search path does not lead to them."""
        self.key = self.name, engine.dialect.driver, engine.dialect.paramstyle, schema
        self.driver_error: type[Exception] = engine.dialect.loaded_dbapi.Error
        self.keeps_terms, self.parts_until_look = False, 0
        """Whether this database was seen to have a search index, and when a writer looks for one again."""
        self.has_search_index = False

    def in_transaction(self, driver: Any) -> bool:
        raise NotImplementedError

    def commits_each_statement(self, driver: Any) -> bool:
        """Whether the driver has no transaction, and would begin none."""
        raise NotImplementedError

    def begin(self, session: Session, mode: Mode, waited: float) -> bool:
        """Begin what ``mode`` needs. False if the lock is taken, and ``waited`` seconds are too few to give up."""
        raise NotImplementedError

    def join(self, session: Session, mode: Mode) -> None:
        """Get the host's transaction ready for a savepoint."""

    def end(self, driver: Any, *, commit: bool) -> None:
        """End the driver's transaction, if it has one."""
        if not self.in_transaction(driver):
            return
        # In autocommit mode, some drivers' own methods do nothing.
        if getattr(driver, "autocommit", None) is True:
            driver.cursor().execute("COMMIT" if commit else "ROLLBACK")
        elif commit:
            driver.commit()
        else:
            driver.rollback()

    def may_be_sharded(self, session: Session) -> bool:
        return False

    def is_alone(self, driver: Any) -> bool:
        """Whether nothing else is connected to the database."""
        raise NotImplementedError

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


class _AwaitedDriver:
    """SQLAlchemy's blocking adapter for an async connection, with what that lacks of a blocking driver's."""

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter if hasattr(self._adapter, name) else self._adapter.driver_connection, name)

    def execute(self, sql: str) -> list[Any]:
        cursor = self._adapter.cursor()
        cursor.execute(sql)
        return list(cursor.fetchall())


def driver_of(connection: Connection) -> Any:
    driver = connection.connection.dbapi_connection
    return _AwaitedDriver(driver) if connection.dialect.is_async else driver


@prepared
def inserting(table: Table, filled: tuple[bool, ...] | None = None) -> ClauseElement:
    """``filled`` says for each column whether it gets a value."""
    columns = table.columns if filled is None else compress(table.columns, filled)
    return insert(table).values({column.name: bindparam(column.name) for column in columns}).inline()


def filled_columns(records: Sequence[msgspec.Struct]) -> tuple[bool, ...]:
    """For each column, whether any record has a value for it."""
    if len(records) == 1:
        return tuple([value is not None for value in msgspec.structs.astuple(records[0])])
    return without_nulls(records)[0]


def without_nulls(records: Sequence[msgspec.Struct]) -> tuple[tuple[bool, ...], list[tuple[Any, ...]]]:
    """The `filled_columns`, and the values of those."""
    columns = list(zip(*map(msgspec.structs.astuple, records), strict=True))
    filled = tuple([column[0] is not None or column.count(None) < len(column) for column in columns])
    return filled, list(compress(columns, filled))


def conflicting_insert(table: Table, dialect: str) -> "Insert":
    """An insert that can say what happens when its key is taken. Both databases spell that alike."""
    if dialect == "sqlite":
        from sqlalchemy.dialects.sqlite import insert
    else:
        from sqlalchemy.dialects.postgresql import insert  # type: ignore[assignment]
    return insert(table)


@prepared
def adding(table: Table, dialect: str, *, replaces: bool = False) -> ClauseElement:
    """Inserts a whole row. If its key is taken, the stored row stays, unless this ``replaces`` it."""
    values: dict[str, Any] = {column.name: bindparam(column.name) for column in table.c}
    statement = conflicting_insert(table, dialect).values(values).inline()
    if not replaces:
        return statement.on_conflict_do_nothing()
    changes = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)


def constant(number: int) -> ColumnElement[int]:
    """A number that is spelled out in the SQL, so that the planner can count on it."""
    return literal_column(str(number), Integer)


ZERO, ONE = constant(0), constant(1)
CONVERSATION: ColumnElement[str] = bindparam("conversation")
"""In a prepared statement, the id that comes with each run."""


def is_current(table: Table) -> ColumnElement[bool]:
    """Leaves out the rows of branches that were set aside. It repeats the condition of the partial indexes."""
    return table.c.branch == ZERO if "branch" in table.c else true()


def in_conversation(table: Table, id: str | ColumnElement[str] = CONVERSATION) -> ColumnElement[bool]:
    """A conversation's rows, on every branch. Naming it for each table of a query routes Citus to one shard."""
    return table.primary_key.columns[0] == id


def on_path(table: Table, id: str | ColumnElement[str] = CONVERSATION) -> ColumnElement[bool]:
    """The rows of a conversation's current path."""
    return and_(in_conversation(table, id), is_current(table))


def with_key(table: Table, *key: Any) -> ColumnElement[bool]:
    """The rows whose primary key begins with these values."""
    return and_(*(table.primary_key.columns[at] == value for at, value in enumerate(key)))


def among(session: Session, column: ColumnElement[Any], values: Iterable[str | int]) -> ColumnElement[bool]:
    """The values go as one, since there can be more than a statement has room for."""
    if session.dialect.name == "sqlite":
        return column.in_(select(func.json_each(msgspec.json.encode(list(values)).decode()).table_valued("value")))
    return column == any_(literal(list(values), ARRAY(BigInteger if isinstance(column.type, Integer) else Text)))


def has_text(column: ColumnElement[Any], text: str | ColumnElement[str], dialect: str) -> ColumnElement[bool]:
    """Unlike ``LIKE``, it heeds case on both databases, and no character of ``text`` is a wildcard."""
    return (func.instr if dialect == "sqlite" else func.strpos)(column, text) > ZERO


def looking_up(left: FromClause, table: Table, dialect: str, *key: Any) -> tuple[FromClause, FromClause]:
    """``left`` with the row of ``table`` that has ``key``, if any; and ``table`` as it stands in that join."""
    right: FromClause = table.alias()
    has_key = and_(*(right.c[column.name] == value for column, value in zip(table.primary_key, key, strict=True)))
    if dialect == "sqlite":
        return left.outerjoin(right, has_key), right
    # Left to itself, PostgreSQL would read a conversation that it takes for a short one anew for each row.
    right = select(right).where(has_key).limit(ONE).lateral()
    return left.outerjoin(right, true()), right
