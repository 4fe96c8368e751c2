"""PostgreSQL."""

import select
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import msgspec
from sqlalchemy import (
    URL,
    BigInteger,
    Boolean,
    Engine,
    Integer,
    LargeBinary,
    NullPool,
    Table,
    Text,
    create_engine,
    event,
)

from store.database.dialect import Dialect, Mode, without_nulls
from store.database.session import Session
from store.errors import DatabaseError

POOL_SIZE = 16
_SCHEMA_LOCK = int.from_bytes(b"tr-store")
_FEWEST_TO_COPY = 8
_COPIED_AS: dict[type, str] = {Integer: "int4", BigInteger: "int8", Boolean: "bool", Text: "text", LargeBinary: "bytea"}
_ASYNCPG_ONLY = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")
_REMEDIES = {
    "53100": "Free some disk space on the server, and try again.",
    "25006": "The server or the transaction is read-only: connect to the primary.",
    "42501": "Grant this user access to the store's tables.",
    "3F000": "Create the schema that the search path names.",
    "25P02": "Roll your transaction back first.",
    "22P05": "Keep the store in a database whose encoding is UTF8.",
    "40": "Nothing was written: try again.",
    "57": "Try again when the server is ready.",
}


def make_engine(url: URL) -> Engine:
    query = {key: value for key, value in url.query.items() if key not in _ASYNCPG_ONLY}
    if ssl := query.pop("ssl", None):
        query["sslmode"] = {"true": "require", "false": "disable"}.get(str(ssl).lower(), ssl)
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **query}),
            connect_args={"client_encoding": "utf8", "autocommit": True, "prepare_threshold": None},
            use_native_hstore=False,
            poolclass=NullPool,
            pool_reset_on_return=None,
        )
    except ImportError as error:
        raise DatabaseError("PostgreSQL needs psycopg 3. Install transcript-store with its postgres extra.") from error
    event.listen(engine, "connect", _configure)
    return engine


def _configure(connection: Any, _: object) -> None:
    # A pooler such as PgBouncer makes up the process id that it reports, and would lose our prepared statements.
    if connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid:
        connection.prepare_threshold = 2


def most_writers(pool_size: int) -> int:
    """Writers hold a connection while they wait for a lock, so a quarter of the pool is kept from them."""
    return max(1, pool_size * 3 // 4)


def sqlstate(error: BaseException) -> str:
    return getattr(getattr(error, "diag", None), "sqlstate", None) or ""


class PostgreSQL(Dialect):
    name = "postgresql"
    drivers = ("psycopg", "psycopg2")

    def is_connected(self, connection: Any) -> bool:
        # An idle connection has something to read only when the server has gone. Unlike a ping, this costs no trip.
        if connection.closed or not hasattr(select, "poll"):
            return not connection.closed
        poll = select.poll()
        poll.register(connection.fileno(), select.POLLIN)
        return not poll.poll(0)

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.info.transaction_status)

    def commits_each_statement(self, connection: Any) -> bool:
        return bool(connection.autocommit) and not connection.info.transaction_status

    def begin(self, cursor: Any, mode: Mode) -> None:
        if mode.is_transaction:
            # A writer must see the work of the one that it waited for, whatever the server's default.
            level = "READ COMMITTED" if mode is Mode.WRITE else "REPEATABLE READ"
            cursor.execute(f"{'BEGIN' if cursor.connection.autocommit else 'SET TRANSACTION'} ISOLATION LEVEL {level}")

    def qualified(self, name: str) -> str:
        return f"{self.compiler.identifier_preparer.quote_schema(self.schema)}.{name}" if self.schema else name

    def has(self, session: Session, name: str) -> bool:
        session.cursor.execute("SELECT to_regclass(%s) IS NOT NULL", [self.qualified(name)])
        return bool(session.cursor.fetchall()[0][0])

    @contextmanager
    def changing_schema(self, session: Session) -> Iterator[None]:
        session.sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        # Reading the catalogue also drops what this connection remembered of it from before the wait.
        [(path,)] = session.sql("SELECT current_setting('search_path') FROM pg_class LIMIT 1")
        if self.schema:
            session.cursor.execute("SELECT set_config('search_path', quote_ident(%s), true)", [self.schema])
        yield
        if self.schema:
            session.cursor.execute("SELECT set_config('search_path', %s, true)", [path])

    def insert(self, session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
        # A host's cursor has no COPY, which its listeners would not hear.
        if len(records) < _FEWEST_TO_COPY or not hasattr(session.cursor, "copy"):
            super().insert(session, table, records)
            return
        wanted, values = without_nulls(records)
        columns = list(compress(table.columns, wanted))
        names = ", ".join(f'"{column.name}"' for column in columns)
        with session.cursor.copy(f"COPY {self.qualified(table.name)} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types([_COPIED_AS[type(column.type)] for column in columns])
            for row in zip(*values, strict=True):
                copy.write_row(row)

    def explain(self, error: BaseException) -> str:
        # The lines after the first can quote a row.
        cause = str(error).partition("\n")[0].rstrip(". ")
        state = sqlstate(error)
        usual = "Run `transcript-store db check`." if state else "Check the URL, and that the server is running."
        return f"{cause}. {_REMEDIES.get(state) or _REMEDIES.get(state[:2], usual)}"
