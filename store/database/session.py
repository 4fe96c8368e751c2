"""Core statements, compiled once and run on the driver's own cursor: several times quicker than through an engine."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, ParamSpec, Protocol, cast

import msgspec
from sqlalchemy import (
    BindParameter,
    ClauseElement,
    ColumnElement,
    Dialect,
    Table,
    and_,
    bindparam,
    literal_column,
    true,
)
from sqlalchemy.sql.compiler import SQLCompiler

P = ParamSpec("P")
_Bind = Callable[[dict[str, Any]], Any]


class Backend(Protocol):
    """What a session and its users need of a `dialect.Dialect`."""

    name: ClassVar[str]
    compiler: Dialect
    schema: str | None
    key: tuple[str | None, ...]
    driver_error: type[Exception]

    def has(self, session: "Session", name: str) -> bool: ...
    def changing_schema(self, session: "Session") -> AbstractContextManager[None]: ...
    def insert(self, session: "Session", table: Table, records: Sequence[msgspec.Struct]) -> None: ...


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        self.clause = clause
        self._compiled: dict[object, tuple[str, _Bind]] = {}

    def compiled(self, dialect: Backend) -> tuple[str, _Bind]:
        """The SQL, and a function from named values to what the driver takes."""
        found = self._compiled.get(dialect.key)
        if found is None:
            found = self._compiled[dialect.key] = _compile(self.clause, dialect)
        return found


def _compile(clause: ClauseElement, dialect: Backend) -> tuple[str, _Bind]:
    options: dict[str, Any] = {}
    if dialect.schema is not None:
        options = {"schema_translate_map": {None: dialect.schema}, "render_schema_translate": True}
    compiled = cast(SQLCompiler, clause.compile(dialect=dialect.compiler, **options))
    constants = {name: bind.value for bind, name in compiled.bind_names.items() if not bind.required}
    names = compiled.positiontup
    if names is None:
        return compiled.string, lambda values: constants | values
    return compiled.string, lambda values: [values[name] if name in values else constants[name] for name in names]


def statement(build: Callable[P, ClauseElement]) -> Callable[P, Statement]:
    """Build a statement when it is first needed, and once for each set of arguments."""

    @functools.cache
    def built(*args: P.args, **kwargs: P.kwargs) -> Statement:
        return Statement(build(*args, **kwargs))

    return cast(Callable[P, Statement], built)


def given(name: str) -> BindParameter[Any]:
    """A value that comes with each run."""
    return bindparam(name)


CURRENT_BRANCH: ColumnElement[int] = literal_column("0")
"""It is spelled out in the SQL, since a partial index serves only a query that repeats its condition."""


def current(table: Table) -> ColumnElement[bool]:
    """Leaves out the rows of branches that were set aside."""
    return table.c.branch == CURRENT_BRANCH if "branch" in table.c else true()


def on_any_branch(table: Table) -> ColumnElement[bool]:
    """The rows of the conversation that is given as ``conversation``. Naming it on each table routes to one shard."""
    return table.c["conversation_id" if "conversation_id" in table.c else "id"] == given("conversation")


def own(table: Table) -> ColumnElement[bool]:
    """The rows on the current path of the conversation that is given as ``conversation``."""
    return and_(on_any_branch(table), current(table))


def on_branch(table: Table) -> ColumnElement[bool]:
    """The rows of that conversation on the branch that is given as ``branch``."""
    return and_(on_any_branch(table), table.c.branch == given("branch"))


class Session:
    """One borrowed connection."""

    __slots__ = ("cursor", "dialect")

    def __init__(self, cursor: Any, dialect: Backend) -> None:
        self.cursor, self.dialect = cursor, dialect

    def run(self, statement: Statement, /, **values: Any) -> int:
        """Returns how many rows it changed."""
        sql, bind = statement.compiled(self.dialect)
        self.cursor.execute(sql, bind(values))
        count: int = self.cursor.rowcount
        return count

    def rows(self, statement: Statement, /, **values: Any) -> list[Any]:
        sql, bind = statement.compiled(self.dialect)
        self.cursor.execute(sql, bind(values))
        found: list[Any] = self.cursor.fetchall()
        return found

    def row(self, statement: Statement, /, **values: Any) -> Any:
        found = self.rows(statement, **values)
        return found[0] if found else None

    def each(self, statement: Statement, values: Iterable[dict[str, Any]]) -> None:
        sql, bind = statement.compiled(self.dialect)
        if bound := [bind(one) for one in values]:
            self.cursor.executemany(sql, bound)

    def sql(self, text: str) -> list[Any]:
        """Run fixed SQL that takes no values."""
        self.cursor.execute(text)
        found: list[Any] = self.cursor.fetchall() if self.cursor.description else []
        return found
