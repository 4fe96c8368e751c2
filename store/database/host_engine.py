"""Sessions on a host's ``Engine``. They go through SQLAlchemy, so that the host's listeners hear them."""

from contextlib import suppress

from sqlalchemy import Connection, Engine, QueuePool, exc

from store.database import forking, sqlite
from store.database.dialect import Dialect, Mode
from store.database.host_cursor import HostCursor
from store.database.lending import Lender
from store.database.session import Session
from store.database.tables import VERSION_TABLE


def _capacity(engine: Engine) -> int | None:
    """How many connections the engine's pool can hold; ``None`` if it has no limit."""
    pool = engine.pool
    overflow = getattr(pool, "_max_overflow", 0)  # SQLAlchemy has no public name for it.
    return pool.size() + overflow if isinstance(pool, QueuePool) and pool.size() and overflow >= 0 else None


class HostEngine(Lender):
    def __init__(self, engine: Engine, dialect: Dialect) -> None:
        super().__init__(engine, dialect, _capacity(engine))
        if not self.is_sqlite and isinstance(engine.pool, QueuePool):
            self.patience = engine.pool.timeout()

    def borrow(self) -> Connection:
        forking.close_inherited()
        return self.engine.connect()

    def begin(self, borrowed: Connection, mode: Mode, waited: float) -> Session | None:
        cursor = HostCursor(borrowed)
        if not self.is_sqlite:
            # The isolation level must be set before a listener's first query.
            self.dialect.begin(cursor.connection.cursor(), mode)
            _begin_aloud(borrowed)
        elif not mode.writes:
            self._begin_on_sqlite(borrowed, mode)
        else:
            [(patience,)] = cursor.connection.execute("PRAGMA busy_timeout")
            with sqlite.timeout_changed(cursor.connection, patience, sqlite.one_try(patience)):
                if not sqlite.lock_briefly(lambda: self._begin_on_sqlite(borrowed, mode), waited, patience):
                    return None
        return Session(cursor, self.dialect)

    def _begin_on_sqlite(self, host: Connection, mode: Mode) -> None:
        """Many hosts have a listener that says BEGIN, as SQLAlchemy's manual advises, so that goes first."""
        _begin_aloud(host)
        cursor = host.connection.cursor()
        connection = host.connection.dbapi_connection
        if not self.dialect.in_transaction(connection):
            self.dialect.begin(cursor, mode)
        elif mode.writes:
            cursor.execute(f"DELETE FROM {VERSION_TABLE} WHERE 0")  # This takes the write lock and changes nothing.
        elif mode is Mode.STATEMENT:
            self.dialect.end(connection, commit=True)  # VACUUM cannot run inside a transaction.

    def give_back(self, borrowed: Connection, *, commit: bool) -> None:
        with borrowed:
            if not commit:
                self._roll_back(borrowed)
                return
            try:
                borrowed.commit()
                # In autocommit mode, the driver may have ignored that.
                self.dialect.end(borrowed.connection.dbapi_connection, commit=True)
            except BaseException:
                self._roll_back(borrowed)
                raise

    def _roll_back(self, host: Connection) -> None:
        try:
            host.rollback()
            if not host.invalidated:
                self.dialect.end(host.connection.dbapi_connection, commit=False)
        except (self.dialect.driver_error, exc.SQLAlchemyError):
            with suppress(exc.SQLAlchemyError):
                host.invalidate()

    def after_fork(self, *, in_child: bool) -> None:
        """The parent's connections stay as they are, and the child gets a new pool."""
        super().after_fork(in_child=in_child)
        if in_child and not self.in_memory:
            pool = self.engine.pool
            forking.keep_inherited(pool)
            self.engine.dispose(close=False)
            # Only a QueuePool closes just its idle connections. Closing a busy one would undo the parent's writes.
            if self.is_sqlite and isinstance(pool, QueuePool):
                forking.close_before_connecting(pool.dispose)


def _begin_aloud(host: Connection) -> None:
    """Begin SQLAlchemy's transaction, which calls the host's listeners, unless one of them has done so."""
    if not host.in_transaction():
        host.begin()
