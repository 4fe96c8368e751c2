"""PostgreSQL, and sharding it with Citus."""

import re
import select
import ssl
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
    Table,
    Text,
    create_engine,
    event,
    exc,
    text,
)

from store.database.schema import conversations, metadata
from store.database.session import Dialect, Mode, Prepared, Session, driver_of, without_nulls
from store.errors import DatabaseError, InvalidArgument

POOL_SIZE = 16
_SCHEMA_LOCK = int.from_bytes(b"tr-store")
_FEWEST_TO_COPY = 8
_COPIED_AS: dict[type, str] = {Integer: "int4", BigInteger: "int8", Boolean: "bool", Text: "text", LargeBinary: "bytea"}
_ASYNCPG_ONLY = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")
# Without these, a connection whose packets are dropped would hold a call up for a quarter of an hour.
_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "60", "keepalives_interval": "10", "tcp_user_timeout": "60000"}
_HAS = Prepared(text("SELECT to_regclass(CAST(:name AS text)) IS NOT NULL"))
_SET_PATH = Prepared(text("SELECT set_config('search_path', :path, true)"))
# Another role's backend_type is hidden. Autovacuum has no role.
_OTHERS = """
    SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
    AND usesysid IS NOT NULL AND coalesce(backend_type, 'client backend') = 'client backend'
"""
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
    if mode := query.pop("ssl", None):
        query["sslmode"] = {"true": "require", "false": "disable"}.get(str(mode).lower(), mode)
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **query}),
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


def libpq_parameters(arguments: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """What asyncpg or psycopg is given to connect, as our own connections take it."""
    from psycopg import conninfo, pq

    options = {name: value for name, value in options.items() if value is not None}
    tls = options.get("ssl")
    if isinstance(tls, ssl.SSLContext) or callable(options.get("password")):
        raise InvalidArgument(
            "The store cannot copy the SSLContext or the password function of an AsyncEngine. "
            "Give it one of the engine's connections, or a URL with sslmode and sslrootcert."
        )
    if tls is True:
        options |= {"sslmode": "verify-full", "sslrootcert": ssl.get_default_verify_paths().cafile or "system"}
    elif tls is not None:
        options["sslmode"] = getattr(tls, "name", tls or "disable").replace("_", "-")
    if options.get("direct_tls"):
        options["sslnegotiation"] = "direct"
    if "database" in options:
        options["dbname"] = options["database"]
    settings = dict(options.get("server_settings", {}))
    if "application_name" in settings:  # A pooler takes this one, but not among the options.
        options["application_name"] = settings.pop("application_name")
    if settings:
        options["options"] = " ".join(re.sub(r"[\s\\]", r"\\\g<0>", f"-c{name}={settings[name]}") for name in settings)
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()} - {"client_encoding"}
    whole = options.get("dsn") or options.get("conninfo") or "".join(arguments)
    return {
        name: ",".join(map(str, value)) if isinstance(value, (list, tuple)) else value
        for name, value in (conninfo.conninfo_to_dict(whole) | options).items()
        if name in known
    }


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
    return getattr(getattr(error, "diag", error), "sqlstate", None) or ""


def lost_a_race(error: DatabaseError) -> bool:
    """On a server whose default isolation is stricter, an update of a row that another has changed is an error."""
    return _sqlstate(error.__cause__) == "40001"


class PostgreSQL(Dialect):
    name = "postgresql"
    has_citus: bool | None = None
    drivers = ("psycopg", "psycopg2")
    async_drivers = ("asyncpg", "psycopg")

    def in_transaction(self, driver: Any) -> bool:
        return bool(driver.is_in_transaction() if self.compiler.driver == "asyncpg" else driver.info.transaction_status)

    def commits_each_statement(self, driver: Any) -> bool:
        return bool(driver.autocommit) and not self.in_transaction(driver)

    def begin(self, session: Session, mode: Mode, waited: float) -> bool:
        if mode.is_transaction:
            # A writer must see the work of the one that it waited for, whatever the server's default.
            level = "READ COMMITTED" if mode is Mode.WRITE else "REPEATABLE READ"
            driver = driver_of(session.connection)
            driver.cursor().execute(f"{'BEGIN' if driver.autocommit else 'SET TRANSACTION'} ISOLATION LEVEL {level}")
        # This calls the host's listeners, whose first query must come after the level is set.
        if session.cursor is None and not session.connection.in_transaction():
            session.connection.begin()
        return True

    def may_be_sharded(self, session: Session) -> bool:
        if self.has_citus is None:
            self.has_citus = bool(session.sql("SELECT 1 FROM pg_extension WHERE extname = 'citus'"))
        return self.has_citus

    def qualified(self, name: str) -> str:
        return f"{self.compiler.identifier_preparer.quote_schema(self.schema)}.{name}" if self.schema else name

    def is_alone(self, driver: Any) -> bool:
        cursor = driver.cursor()
        cursor.execute(_OTHERS)
        return not cursor.fetchall()

    def has(self, session: Session, name: str) -> bool:
        return bool(session.value(_HAS, name=self.qualified(name)))

    @contextmanager
    def changing_schema(self, session: Session) -> Iterator[None]:
        session.sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        # Reading the catalogue also drops what this connection remembered of it from before the wait.
        [(path,)] = session.sql("SELECT current_setting('search_path') FROM pg_class LIMIT 1")
        if self.schema:
            session.run(_SET_PATH, path=self.compiler.identifier_preparer.quote_schema(self.schema))
        yield
        if self.schema:
            session.run(_SET_PATH, path=path)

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
