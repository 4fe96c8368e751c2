"""Sessions on an engine that the store made. Nobody listens to it, so they run on the driver's own connections."""

from typing import Any

from sqlalchemy import Engine

from store.database import forking, sqlite
from store.database.dialect import Dialect, Mode
from store.database.lending import Lender
from store.database.postgresql import POOL_SIZE
from store.database.session import Session


class OwnEngine(Lender):
    """Keeps idle connections in a list, since taking one from SQLAlchemy's pool costs as much as a small query."""

    def __init__(self, engine: Engine, dialect: Dialect) -> None:
        self._idle: list[Any] = []
        self._most_idle = POOL_SIZE
        super().__init__(engine, dialect, POOL_SIZE)
        self._patience_ms = int(1000 * self.patience)

    def borrow(self) -> Any:
        while True:
            try:
                connection = self._idle.pop()  # The last one used has the warmest cache.
            except IndexError:
                return self._connect()
            if self.dialect.is_connected(connection):
                return connection
            connection.close()

    def _connect(self) -> Any:
        forking.close_inherited()
        pooled = self.engine.raw_connection()
        connection = pooled.dbapi_connection
        if self.in_memory:  # The engine keeps its one connection, which is the database.
            pooled.close()
        else:
            pooled.detach()
        if self.is_sqlite:
            sqlite.set_timeout(connection, sqlite.one_try(self._patience_ms))
        return connection

    def _cursor(self, connection: Any) -> Any:
        if not self.is_sqlite:
            return connection.cursor()
        cursor = connection.cursor(sqlite.PatientCursor)
        cursor.patience = self._patience_ms
        return cursor

    def begin(self, borrowed: Any, mode: Mode, waited: float) -> Session | None:
        cursor, dialect = self._cursor(borrowed), self.dialect
        if not (self.is_sqlite and mode.writes):
            dialect.begin(cursor, mode)
        elif not sqlite.lock_briefly(lambda: dialect.begin(borrowed.cursor(), mode), waited, self._patience_ms):
            return None
        return Session(cursor, dialect)

    def give_back(self, borrowed: Any, *, commit: bool) -> None:
        try:
            if commit and self.is_sqlite and borrowed.in_transaction:
                self._cursor(borrowed).execute("COMMIT")  # Where there is no WAL, it has to wait for readers.
            else:
                self.dialect.end(borrowed, commit=commit)
        except BaseException as error:
            if commit:
                self.give_back(borrowed, commit=False)
                raise
            borrowed.close()
            # The error that called for the rollback says more than the driver's.
            if not isinstance(error, self.dialect.driver_error):
                raise
        else:
            if self.in_memory or len(self._idle) < self._most_idle:
                self._idle.append(borrowed)
            else:
                borrowed.close()

    def _close_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def close(self) -> None:
        self._most_idle = 0  # A writer that still waits for the lock closes its connection when it is done.
        self.gate.shut()
        self._close_idle()
        self.engine.dispose()
        self.gate.open()

    def before_fork(self) -> None:
        super().before_fork()
        # Even an idle SQLite connection holds a lock, which keeps other processes from deleting the WAL.
        if self.is_sqlite and not self.in_memory:
            self._close_idle()

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child and not self.in_memory:
            forking.keep_inherited(self._idle)
            self._idle = []
            self.engine.dispose(close=False)
