"""Sessions inside the transaction of a host's ``Connection``."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, event, exc

from store.database.dialect import Dialect, Mode, mapped_schema
from store.database.host_cursor import HostCursor
from store.database.session import Session
from store.errors import InvalidArgument


class Hosted:
    """Each session is a savepoint in the host's transaction, so our errors do not end that."""

    def __init__(self, connection: Connection, dialect: Dialect) -> None:
        self._host, self._dialect = connection, dialect
        self._schema = mapped_schema(connection)
        self._errors = (dialect.driver_error, exc.SQLAlchemyError)
        self._lock = threading.RLock()

    @contextmanager
    def session(self, mode: Mode) -> Iterator[Session]:
        host, dialect = self._host, self._dialect
        if mapped_schema(host) != self._schema:
            raise InvalidArgument("The connection's schema_translate_map has changed. Open a new store on it.")
        with self._lock:
            # A read leaves the connection as it found it, so that the host can still call begin().
            began = None if host.in_transaction() else host.begin()
            try:
                cursor = HostCursor(host)
                inside = self._transaction if dialect.commits_each_statement(cursor.connection) else self._savepoint
                with inside(cursor, mode):
                    yield Session(cursor, dialect)
            finally:
                if began is not None and mode is not Mode.WRITE:
                    began.rollback()

    @contextmanager
    def _savepoint(self, cursor: HostCursor, mode: Mode) -> Iterator[None]:
        host_has_begun = self._dialect.in_transaction(cursor.connection)
        self._dialect.join(cursor, mode)
        cursor.execute("SAVEPOINT store")
        try:
            yield
            cursor.execute("RELEASE SAVEPOINT store")
        except BaseException:
            try:
                cursor.execute("ROLLBACK TO SAVEPOINT store")
                cursor.execute("RELEASE SAVEPOINT store")
            except self._errors:
                with suppress(*self._errors):
                    self._dialect.end(cursor.connection, commit=False)
                if host_has_begun:
                    _refuse_until_rollback(self._host)
            raise

    @contextmanager
    def _transaction(self, cursor: HostCursor, mode: Mode) -> Iterator[None]:
        """A host in autocommit mode has no transaction, and a write must still be whole."""
        self._dialect.begin(cursor, mode)
        try:
            yield
            self._dialect.end(cursor.connection, commit=True)
        except BaseException:
            with suppress(*self._errors):
                self._dialect.end(cursor.connection, commit=False)
            raise

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with self._lock:
            yield self._host

    def close(self) -> None:
        """The connection stays the host's."""


def _refuse_until_rollback(host: Connection) -> None:
    """On a full disk, SQLite rolls back the host's whole transaction, and its driver would quietly begin another.

    The host could then commit the second half of its work without the first. Invalidating the connection would also
    prevent that, but would lose the host's temporary tables, or its whole database if that is in memory.
    """
    lost = host.get_transaction()

    def refuse(*_: object) -> None:
        if host.get_transaction() is lost:
            raise exc.PendingRollbackError(
                "An earlier error, such as a full disk, undid this whole transaction. Roll it back, then do it again."
            )

    event.listen(host, "before_cursor_execute", refuse)
    event.listen(host, "commit", refuse)
