"""SQLite."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import msgspec
from sqlalchemy import URL, Engine, NullPool, StaticPool, Table, create_engine, event

from store.database import sqlite_inserts
from store.database.dialect import Dialect, Mode
from store.database.session import Session

BUSY_SECONDS = 30
_ONE_TRY_MS = 100
_READER_PATIENCE_MS = 2_000
_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, and try again.",
    "SQLITE_IOERR": "The disk may be full or failing: check it, and try again.",
    "SQLITE_READONLY": "The file or its directory is read-only: give this user write access to both.",
    "SQLITE_CANTOPEN": "Check that the directory exists, and that this user may write to it.",
    "SQLITE_NOTADB": "Check the path: this is some other kind of file.",
    "SQLITE_CORRUPT": "Restore the file from a backup.",
    "SQLITE_BUSY": "Another connection is in the middle of a write. End your transaction, if any, and try again.",
}


def is_in_memory(url: URL) -> bool:
    return (url.database or "") in ("", ":memory:", "file::memory:") or url.query.get("mode") == "memory"


def missing_file(url: URL) -> bool:
    return not is_in_memory(url) and "uri" not in url.query and not Path(url.database or "").exists()


def busy_seconds(url: URL) -> float:
    return float(str(url.query.get("timeout", BUSY_SECONDS)))


def locked() -> sqlite3.OperationalError:
    error = sqlite3.OperationalError("database is locked")
    error.sqlite_errorname = "SQLITE_BUSY"
    return error


def make_engine(url: URL) -> Engine:
    arguments = {"check_same_thread": False, "isolation_level": None, "cached_statements": 256}
    engine = create_engine(
        url.set(drivername="sqlite"),
        connect_args={**arguments, "timeout": busy_seconds(url)},
        pool_reset_on_return=None,
        poolclass=StaticPool if is_in_memory(url) else NullPool,
    )
    event.listen(engine, "connect", _configure)
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")


def _code(error: BaseException) -> str:
    return "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])


def set_timeout(connection: Any, milliseconds: int) -> None:
    connection.execute(f"PRAGMA busy_timeout = {milliseconds}")


def one_try(patience: int) -> int:
    """The busy timeout for `lock_briefly`. Like ``patience``, the whole time allowed, it is in milliseconds."""
    return min(patience, _ONE_TRY_MS)


@contextmanager
def timeout_changed(connection: Any, usual: int, meanwhile: int) -> Iterator[None]:
    set_timeout(connection, meanwhile)
    try:
        yield
    finally:
        set_timeout(connection, usual)


def lock_briefly(take_lock: Callable[[], object], waited: float, patience: int) -> bool:
    """Make `one_try`, and say whether the lock was taken. Once ``waited`` seconds pass ``patience``, this raises."""
    try:
        take_lock()
    except Exception as error:
        # SQLAlchemy wraps the error of a host's listener.
        if _code(getattr(error, "orig", error)) != "SQLITE_BUSY" or 1000 * waited + _ONE_TRY_MS >= patience:
            raise
        return False
    return True


class PatientCursor(sqlite3.Cursor):
    """For a connection whose timeout stays at `one_try`, so that no write has to change it.

    A statement that finds the database busy has done nothing. It is run again, with the rest of ``patience``.
    """

    patience: int

    def execute(self, sql: str, values: Any = (), /) -> Self:
        try:
            return super().execute(sql, values)
        except sqlite3.OperationalError as error:
            if _code(error) != "SQLITE_BUSY":
                raise
        usual = one_try(self.patience)
        with timeout_changed(self.connection, usual, self.patience - usual):
            return super().execute(sql, values)


def switch_to_wal(session: Session) -> None:
    """The switch ignores the busy timeout, so it is tried again. A read-only file is read as it is."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            session.sql("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) == "SQLITE_READONLY":
                return
            if _code(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def scrub(session: Session) -> bool:
    """Rewrite the file without what was deleted, and empty the WAL. False if another connection prevented that."""
    [(patience,)] = session.sql("PRAGMA busy_timeout")
    try:
        session.sql("VACUUM")
        session.sql(f"PRAGMA busy_timeout = {_READER_PATIENCE_MS}")
        return not session.sql("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
    except sqlite3.OperationalError as error:
        if _code(error) == "SQLITE_BUSY" or session.cursor.connection.in_transaction:
            return False
        raise
    finally:
        session.sql(f"PRAGMA busy_timeout = {patience}")


class SQLite(Dialect):
    name = "sqlite"
    drivers = ("pysqlite",)

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.in_transaction)

    def commits_each_statement(self, connection: Any) -> bool:
        autocommit = connection.isolation_level is None or getattr(connection, "autocommit", None) is True
        return autocommit and not connection.in_transaction

    def begin(self, cursor: Any, mode: Mode) -> None:
        if mode.is_transaction and not cursor.connection.in_transaction:
            cursor.execute("BEGIN IMMEDIATE" if mode is Mode.WRITE else "BEGIN")

    def join(self, cursor: Any, mode: Mode) -> None:
        # The driver begins only at the first write, and a bare savepoint would commit when it is released.
        if mode is Mode.WRITE:
            self.begin(cursor, mode)

    def has(self, session: Session, name: str) -> bool:
        return bool(session.cursor.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())

    def insert(self, session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
        sqlite_inserts.insert(session, table, records)

    def explain(self, error: BaseException) -> str:
        # The driver quotes text that it cannot decode.
        cause = str(error).partition(" with text ")[0].rstrip(".")
        return f"{cause}. {_REMEDIES.get(_code(error), 'Run `transcript-store db check`.')}"
