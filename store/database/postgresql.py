"""PostgreSQL, and sharding it with Citus."""

import select
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import msgspec
from sqlalchemy import URL, BigInteger, Boolean, Engine, Integer, LargeBinary, Table, Text, create_engine, event, exc

from store.database.schema import conversations, metadata
from store.database.session import Dialect, Mode, Session, driver_of, without_nulls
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
            pool_size=POOL_SIZE,
            max_overflow=0,
            pool_use_lifo=True,  # The last connection that was used has its statements prepared.
            pool_reset_on_return=None,
        )
    except ImportError as error:
        raise DatabaseError("PostgreSQL needs psycopg 3. Install transcript-store with its postgres extra.") from error
    event.listen(engine, "connect", _configure)
    event.listen(engine, "checkout", _must_be_connected)
    return engine


def _configure(connection: Any, _: object) -> None:
    # A pooler such as PgBouncer makes up the process id that it reports, and would lose our prepared statements.
    if connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid:
        connection.prepare_threshold = 2


def _must_be_connected(driver: Any, *_: object) -> None:
    """An idle connection has something to read only when the server has gone. Unlike a ping, this costs no trip."""
    if driver.closed:
        raise exc.DisconnectionError
    if hasattr(select, "poll"):
        poll = select.poll()
        poll.register(driver.fileno(), select.POLLIN)
        if poll.poll(0):
            raise exc.DisconnectionError


def _sqlstate(error: BaseException | None) -> str:
    return getattr(getattr(error, "diag", None), "sqlstate", None) or ""


def lost_a_race(error: DatabaseError) -> bool:
    """On a server whose default isolation is stricter, an update of a row that another has changed is an error."""
    return _sqlstate(error.__cause__) == "40001"


class PostgreSQL(Dialect):
    name = "postgresql"
    has_citus: bool | None = None
    drivers = ("psycopg", "psycopg2")

    def in_transaction(self, driver: Any) -> bool:
        return bool(driver.info.transaction_status)

    def commits_each_statement(self, driver: Any) -> bool:
        return bool(driver.autocommit) and not driver.info.transaction_status

    def begin(self, session: Session, mode: Mode, waited: float) -> bool:
        if mode.is_transaction:
            # A writer must see the work of the one that it waited for, whatever the server's default.
            level = "READ COMMITTED" if mode is Mode.WRITE else "REPEATABLE READ"
            driver = driver_of(session.connection)
            driver.cursor().execute(f"{'BEGIN' if driver.autocommit else 'SET TRANSACTION'} ISOLATION LEVEL {level}")
        # This calls the host's listeners, whose first query must come after the level is set.
        if not session.connection.in_transaction():
            session.connection.begin()
        return True

    def may_be_sharded(self, session: Session) -> bool:
        if self.has_citus is None:
            self.has_citus = bool(session.sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'"))
        return self.has_citus

    def qualified(self, name: str) -> str:
        return f"{self.compiler.identifier_preparer.quote_schema(self.schema)}.{name}" if self.schema else name

    def has(self, session: Session, name: str) -> bool:
        return bool(session.sql("SELECT to_regclass(%s) IS NOT NULL", (self.qualified(name),))[0][0])

    @contextmanager
    def changing_schema(self, session: Session) -> Iterator[None]:
        session.sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        # Reading the catalogue also drops what this connection remembered of it from before the wait.
        [(path,)] = session.sql("SELECT current_setting('search_path') FROM pg_class LIMIT 1")
        if self.schema:
            session.sql("SELECT set_config('search_path', quote_ident(%s), true)", (self.schema,))
        yield
        if self.schema:
            session.sql("SELECT set_config('search_path', %s, true)", (path,))

    def insert(self, session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
        # A host's listeners would not hear a COPY.
        if len(records) < _FEWEST_TO_COPY or session.cursor is None:
            super().insert(session, table, records)
            return
        filled, values = without_nulls(records)
        columns = list(compress(table.columns, filled))
        names = ", ".join(f'"{column.name}"' for column in columns)
        with session.cursor.copy(f"COPY {self.qualified(table.name)} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types([_COPIED_AS[type(column.type)] for column in columns])
            for row in zip(*values, strict=True):
                copy.write_row(row)

    def explain(self, error: BaseException) -> str:
        # The lines after the first can quote a row.
        cause = str(error).partition("\n")[0].rstrip(". ")
        state = _sqlstate(error)
        usual = "Run `transcript-store db check`." if state else "Check the URL, and that the server is running."
        return f"{cause}. {_REMEDIES.get(state) or _REMEDIES.get(state[:2], usual)}"


def distribute(session: Session) -> None:
    """Shard the tables by conversation. Those that are already distributed stay as they are."""
    if session.dialect.name != "postgresql" or not session.sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'"):
        raise DatabaseError("Only PostgreSQL with Citus can shard the tables. Run CREATE EXTENSION citus there first.")
    with session.dialect.changing_schema(session):
        # Tables with foreign keys between them can be distributed in one transaction only shard after shard.
        session.sql("SET LOCAL citus.multi_shard_modify_mode = 'sequential'")
        # Citus can keep a value unique only within a shard, so a reply is then known again only in its conversation.
        session.sql("DROP INDEX store_requests_by_fingerprint")
        session.sql(
            "CREATE UNIQUE INDEX store_requests_by_fingerprint ON store_requests (conversation_id, fingerprint) "
            "WHERE fingerprint IS NOT NULL"
        )
        for table in metadata.sorted_tables:
            key = table.primary_key.columns[0].name
            beside = "none" if table is conversations else conversations.name
            session.sql(
                f"SELECT create_distributed_table('{table.name}', '{key}', colocate_with => '{beside}') WHERE NOT "
                f"EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = '{table.name}'::regclass "
                "AND partmethod = 'h')"
            )
