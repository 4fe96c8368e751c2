"""Where a session's connection comes from, and whose transaction it runs in."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from sqlalchemy import Connection, Engine

from store.database import forking
from store.database.dialect import Dialect, Mode
from store.database.session import Session
from store.database.sqlite import busy_seconds, is_in_memory, locked

_UNLOCKED = nullcontext()
_inherited: list[object] = []
"""A parent's pools. Collecting them in the child would close connections that the parent still uses."""


class _Turn:
    """Our threads queue here to write, which is fairer and quicker than SQLite's sleeping and trying again."""

    def __init__(self, seconds: float) -> None:
        self._lock, self._seconds = threading.RLock(), seconds

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=self._seconds):
            raise locked()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


class Pooled:
    """An engine, ours or the host's. Each session is a transaction of our own."""

    def __init__(self, engine: Engine, dialect: Dialect, *, owned: bool) -> None:
        self._engine, self._dialect, self._owned = engine, dialect, owned
        self._is_sqlite = dialect.name == "sqlite"
        self._in_memory = self._is_sqlite and is_in_memory(engine.url)
        self._make_locks()
        forking.watch(self)

    def _make_locks(self) -> None:
        self._gate = forking.Gate()
        url = self._engine.url
        self._writing: AbstractContextManager[Any] = _Turn(busy_seconds(url)) if self._is_sqlite else _UNLOCKED
        self._reading = self._writing if self._in_memory else _UNLOCKED

    @contextmanager
    def session(self, mode: Mode) -> Iterator[Session]:
        gate, dialect = self._gate, self._dialect
        gate.enter()
        try:
            with self._writing if mode is Mode.WRITE else self._reading:
                pooled = self._engine.raw_connection()
                connection = pooled.dbapi_connection
                try:
                    if mode is not Mode.STATEMENT:
                        dialect.begin(connection, mode)
                    yield Session(dialect.cursor(connection), dialect)
                    if mode is not Mode.STATEMENT:
                        dialect.end(connection, commit=True)
                except BaseException:
                    try:
                        if not dialect.commits_each_statement(connection):
                            dialect.end(connection, commit=False)
                    except dialect.driver_error:
                        pooled.invalidate()
                    raise
                finally:
                    pooled.close()
        finally:
            gate.leave()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """For Alembic, which needs SQLAlchemy's own."""
        with self._writing, self._engine.begin() as connection:
            yield connection

    def close(self) -> None:
        if self._owned:
            self._gate.shut()
            self._engine.dispose()
            self._gate.open()

    def before_fork(self) -> None:
        # SQLite's record of its file locks is inherited, and the locks are not. A child that believed it held them
        # would write to a WAL that the parent had deleted. So no connection stays open across the fork.
        if self._is_sqlite:
            self._gate.shut()
            if not self._in_memory:
                self._engine.dispose()

    def after_fork(self, *, in_child: bool) -> None:
        if not in_child:
            self._gate.open()
            return
        self._make_locks()
        if not self._in_memory:
            _inherited.append(self._engine.pool)
            self._engine.dispose(close=False)


class Hosted:
    """The host's connection. Each session is a savepoint in the host's transaction, so our errors do not end that."""

    def __init__(self, connection: Connection, dialect: Dialect) -> None:
        self._connection, self._dialect = connection, dialect
        self._lock = threading.RLock()

    @contextmanager
    def session(self, mode: Mode) -> Iterator[Session]:
        host, dialect = self._connection, self._dialect
        with self._lock:
            # A read leaves the connection as it found it, so that the host can still call begin().
            began = None if host.in_transaction() else host.begin()
            try:
                connection = host.connection.dbapi_connection
                session = Session(dialect.cursor(connection), dialect)
                inside = self._transaction if dialect.commits_each_statement(connection) else self._savepoint
                with inside(session, connection, mode):
                    yield session
            finally:
                if began is not None and mode is not Mode.WRITE:
                    began.rollback()

    @contextmanager
    def _savepoint(self, session: Session, connection: Any, mode: Mode) -> Iterator[None]:
        self._dialect.join(connection, mode)
        session.sql("SAVEPOINT store")
        try:
            yield
        except BaseException:
            with suppress(self._dialect.driver_error):
                session.sql("ROLLBACK TO SAVEPOINT store")
                session.sql("RELEASE SAVEPOINT store")
            raise
        session.sql("RELEASE SAVEPOINT store")

    @contextmanager
    def _transaction(self, session: Session, connection: Any, mode: Mode) -> Iterator[None]:
        """A host in autocommit mode has no transaction, and a write must still be whole."""
        if mode is Mode.STATEMENT:
            yield
            return
        self._dialect.begin(connection, mode)
        try:
            yield
            self._dialect.end(connection, commit=True)
        except BaseException:
            with suppress(self._dialect.driver_error):
                self._dialect.end(connection, commit=False)
            raise

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with self._lock:
            yield self._connection

    def close(self) -> None:
        """The connection stays the host's."""
