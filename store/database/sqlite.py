"""SQLite: its connections, its one write lock, and quick ways to insert and to commit."""

import functools
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, compress
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import msgspec
from sqlalchemy import URL, Engine, QueuePool, StaticPool, Table, create_engine, event

from store.database.schema import VERSION_TABLE
from store.database.session import Dialect, Mode, Session, driver_of, filled_columns, inserting, without_nulls

T = TypeVar("T")

BUSY_SECONDS = 30
_ONE_TRY_MS = 100
_IDLE_CONNECTIONS = 16
_ROWS_AT_ONCE = 50
_LONGEST_AT_ONCE = 2**16
"""SQLite copies the values of a statement, so longer ones go a row at a time."""
_REMEDIES = {
    "SQLITE_FULL": "Free some disk space, and try again.",
    "SQLITE_IOERR": "The disk may be full or failing: check it, and try again.",
    "SQLITE_READONLY": "The file or its directory is read-only: give this user write access to both.",
    "SQLITE_CANTOPEN": "Check that the directory exists, and that this user may write to it.",
    "SQLITE_NOTADB": "Check the path: this is some other kind of file.",
    "SQLITE_CORRUPT": "Restore the file from a backup.",
    "SQLITE_BUSY": "Another connection is in the middle of a write. End your transaction, if any, and try again.",
}
_creating = threading.Lock()
"""Closing a file drops the process's locks on it, so no other thread may connect until the new file is closed."""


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
    # The last connection that was used has the warmest cache.
    pool = {"poolclass": QueuePool, "pool_size": _IDLE_CONNECTIONS, "max_overflow": -1, "pool_use_lifo": True}
    engine = create_engine(
        url.set(drivername="sqlite"),
        connect_args={**arguments, "timeout": busy_seconds(url)},
        pool_reset_on_return=None,
        **({"poolclass": StaticPool} if is_in_memory(url) else pool),
    )
    if not is_in_memory(url):
        event.listen(engine, "do_connect", _create_privately)
    event.listen(engine, "connect", _configure)
    return engine


def _create_privately(_: object, __: object, arguments: list[str], options: dict[str, Any]) -> None:
    """SQLite would let everyone read a new file. It gives the WAL and its index the mode that the file has."""
    path = arguments[0]
    if options.get("uri") and path.startswith("file:"):
        uri = urlsplit(path)
        if (query := parse_qs(uri.query)).get("mode", ["rwc"]) != ["rwc"] or query.get("vfs") == ["memdb"]:
            return
        path = unquote(uri.path)
    with _creating, suppress(OSError):  # It exists, or SQLite will say what is wrong.
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA secure_delete = ON")


def code_of(error: BaseException) -> str:
    cause = getattr(error, "orig", error)  # SQLAlchemy wraps the error of a host's listener.
    return "_".join(getattr(cause, "sqlite_errorname", "").split("_")[:2])


@contextmanager
def waiting_at_most(driver: sqlite3.Connection, milliseconds: int, usual: int | None = None) -> Iterator[int]:
    """Lower the busy timeout for a while. Gives the ``usual`` one, which is read if the caller does not know it."""
    if usual is None:
        [(usual,)] = driver.execute("PRAGMA busy_timeout")
    driver.execute(f"PRAGMA busy_timeout = {min(usual, milliseconds)}")
    try:
        yield usual
    finally:
        driver.execute(f"PRAGMA busy_timeout = {usual}")


def _switch_to_wal(driver: sqlite3.Connection) -> None:
    """The switch ignores the busy timeout, so it is tried again."""
    [(patience,)] = driver.execute("PRAGMA busy_timeout")
    deadline = time.monotonic() + patience / 1000
    while True:
        try:
            [_] = driver.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if code_of(error) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class SQLite(Dialect):
    name = "sqlite"
    drivers = ("pysqlite",)
    async_drivers = ("aiosqlite",)
    _has_written = False
    _own_patience: int | None = None

    def in_transaction(self, driver: Any) -> bool:
        return bool(driver.in_transaction)

    def commits_each_statement(self, driver: Any) -> bool:
        autocommit = driver.isolation_level is None or getattr(driver, "autocommit", None) is True
        return autocommit and not driver.in_transaction

    def begin(self, session: Session, mode: Mode, waited: float) -> bool:
        """A writer waits for the lock in short tries, so that a fork of the process need not wait with it."""
        if not mode.writes:
            self._begin(session, mode)
            return True
        if session.cursor is not None and not self._has_written:  # No sooner, so that a reader changes no byte.
            _switch_to_wal(driver_of(session.connection))
            self._has_written = True
        with waiting_at_most(driver_of(session.connection), _ONE_TRY_MS, self._own_patience) as patience:
            self._own_patience = None if session.cursor is None else patience  # A host may change its own.
            try:
                self._begin(session, mode)
            except Exception as error:
                if code_of(error) != "SQLITE_BUSY" or 1000 * waited + _ONE_TRY_MS >= patience:
                    raise
                return False
        return True

    def _begin(self, session: Session, mode: Mode) -> None:
        # Many hosts have a listener that says BEGIN, as SQLAlchemy's manual advises, so that goes first.
        if session.cursor is None and not session.connection.in_transaction():
            session.connection.begin()
        driver = driver_of(session.connection)
        if mode.writes:
            self.join(session, mode)
        elif not mode.is_transaction:
            self.end(driver, commit=True)  # VACUUM cannot run inside a transaction.
        elif not driver.in_transaction:
            driver.execute("BEGIN")

    def join(self, session: Session, mode: Mode) -> None:
        """A write that follows a read cannot wait for the lock, so a writer takes that first."""
        if not mode.writes:
            return
        driver = driver_of(session.connection)
        if not driver.in_transaction:  # The driver would begin only at the first write.
            driver.execute("BEGIN IMMEDIATE")
            return
        try:
            driver.execute(f"DELETE FROM {VERSION_TABLE} WHERE 0")
        except sqlite3.OperationalError as error:
            if code_of(error) != "SQLITE_ERROR":  # The first migration has no table yet.
                raise

    def is_alone(self, driver: Any) -> bool:
        """Leaving WAL mode takes the exclusive lock, which even an idle connection prevents. No other mode can tell."""
        if list(driver.execute("PRAGMA journal_mode")) != [("wal",)]:
            return True
        try:
            [_] = driver.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            if code_of(error) == "SQLITE_BUSY" or driver.in_transaction:
                return False
            raise
        _switch_to_wal(driver)
        return True

    def has(self, session: Session, name: str) -> bool:
        return bool(session.sql("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def insert(self, session: Session, table: Table, records: Sequence[msgspec.Struct]) -> None:
        """Columns that are NULL throughout are left out, since the driver takes long to bind a ``None``."""
        if len(records) == 1:
            filled, row = filled_columns(records), msgspec.structs.astuple(records[0])
            session.sql(inserting(table, filled).compiled(self)[0], tuple(compress(row, filled)))
            return
        filled, columns = without_nulls(records)
        grouped = len(records) - len(records) % _ROWS_AT_ONCE
        if grouped and records[0] != records[1] and all(map(_is_short, columns)):
            names = compress(table.columns.keys(), filled)
            _insert_in_groups(session, table, names, [column[:grouped] for column in columns])
            columns = [column[grouped:] for column in columns]
        session.many(inserting(table, filled).compiled(self)[0], zip(*columns, strict=True))

    def explain(self, error: BaseException) -> str:
        # The driver quotes text that it cannot decode.
        cause = str(error).partition(" with text ")[0].rstrip(".")
        return f"{cause}. {_REMEDIES.get(code_of(error), 'Run `transcript-store db check`.')}"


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
    groups = ((*shared.values(), *values[at : at + step]) for at in range(0, len(values), step))
    session.many(_group_insert(table.name, tuple(shared), tuple(varying)), groups)


@functools.lru_cache
def _group_insert(table: str, shared: tuple[str, ...], varying: tuple[str, ...]) -> str:
    names = ", ".join(f'"{name}"' for name in shared + varying)
    rows = ", ".join([f"({', '.join('?' * len(varying))})"] * _ROWS_AT_ONCE)
    return f"INSERT INTO {table} ({names}) SELECT {'?, ' * len(shared)}* FROM (VALUES {rows})"


class _Job(Generic[T]):
    __slots__ = ("is_committed", "result", "work")
    result: T

    def __init__(self, work: Callable[[Session], T]) -> None:
        self.work, self.is_committed = work, False


class CommitGroups:
    """Lets the writers that wait for the file share one transaction, and so one sync of the disk.

    Whoever gets the write lock also does the work of those who wait for it. Nobody returns before the commit.

    If any work in a group raises, the group is rolled back, and each writer does its own work again alone. So the
    work must be safe to repeat, and an error reaches only the writer that caused it.
    """

    def __init__(self, lock: "threading.RLock", patience: float) -> None:
        self._lock, self._patience = lock, patience
        self._waiting: deque[_Job[Any]] = deque()

    def run(self, work: Callable[[Session], T], begin: Callable[[], AbstractContextManager[Session]]) -> T:
        job = _Job(work)
        try:
            self._waiting.append(job)
            while not job.is_committed:
                if self._lock.acquire(timeout=self._patience):
                    try:
                        if not job.is_committed:
                            self._lead(job, begin)
                    finally:
                        self._lock.release()
                elif self._withdraw(job):  # Otherwise another writer is doing the work, and it may yet be stored.
                    raise locked()
        except BaseException:
            self._withdraw(job)
            raise
        return job.result

    def _withdraw(self, job: _Job[Any]) -> bool:
        """Says whether the job was still waiting."""
        try:
            self._waiting.remove(job)
        except ValueError:
            return False
        return True

    def _lead(self, own: _Job[Any], begin: Callable[[], AbstractContextManager[Session]]) -> None:
        # A job that is no longer waiting was in a group that failed. The main thread does no work for others, since a
        # signal could interrupt it just after the commit, and they would then store their messages twice.
        may_share, group = self._withdraw(own) and threading.current_thread() is not threading.main_thread(), [own]
        try:
            with begin() as session:
                own.result = own.work(session)
                with suppress(IndexError):
                    for _ in range(len(self._waiting) if may_share else 0):
                        group.append(self._waiting.popleft())
                for job in group[1:]:
                    job.result = job.work(session)
        except Exception:
            if len(group) == 1:
                raise
        else:
            for job in group:
                job.is_committed = True
