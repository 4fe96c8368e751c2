"""An open database, and the one way to borrow a connection to it."""

import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Protocol, TypeVar

from sqlalchemy import Connection, Engine, QueuePool, SingletonThreadPool, StaticPool, event, exc

from store.database import processes, sqlite, upgrade
from store.database.cache import Cache
from store.database.session import Mode, Session, driver_of
from store.database.targets import (
    Target,
    describe,
    dialect_of,
    make_engine,
    mapped_schema,
    schema_to_follow,
    sync_engine_of,
    url_of,
)
from store.errors import DatabaseError, InvalidArgument, SchemaMissing

T = TypeVar("T")

_POOL_SECONDS = 30
_UPGRADE_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 0)


class _Queue(Protocol):
    def acquire(self, *, timeout: float) -> bool: ...

    def release(self) -> None: ...


class Database:
    """The store's own engine, or a host's engine or connection."""

    def __init__(self, target: Target) -> None:
        self.is_ours = not isinstance(target, (Engine, Connection))
        self._host = target if isinstance(target, Connection) else None
        source = target if isinstance(target, (Engine, Connection)) else make_engine(url_of(target))
        self._engine, self.dialect = source.engine, dialect_of(source)
        self.name = describe(self._engine.url)
        self.is_sqlite = self.dialect.name == "sqlite"
        self._in_memory = self.is_sqlite and sqlite.is_in_memory(self._engine.url)
        self._errors = self.dialect.driver_error, exc.SQLAlchemyError
        self._is_closed = False
        self._spares: list[Connection] = []
        """The last connection to a SQLite file stays out of the pool, which saves a twentieth of a step."""
        self._uncommitted_migration: upgrade.Migrate = False
        self.cache = Cache()
        self._created: set[int] | None = None
        self.rolled_back: set[int] = set()
        """The conversations that were made in a transaction which the host then rolled back. Nobody deleted those."""
        self._make_queues()
        processes.watch(self)
        self._async_engine = sync_engine_of(target)

    def open(self, *, migrate: upgrade.Migrate) -> None:
        """Make sure that the tables are there, in this release's format."""
        try:
            if self._async_engine:
                self._follow(self._async_engine)
            if self._bring_up_to_date(migrate) and self.is_hosted:
                self._uncommitted_migration = migrate
        except BaseException:
            self.close()
            raise

    @property
    def is_hosted(self) -> bool:
        """Whether our work is part of the host's transaction."""
        return self._host is not None

    @property
    def shares_connection(self) -> bool:
        """Whether the host may be in the middle of work on the very connection that we would get."""
        has_one_connection = isinstance(self._engine.pool, (StaticPool, SingletonThreadPool))
        return self.is_hosted or (has_one_connection and not self.is_ours)

    def _follow(self, theirs: Engine) -> None:
        """Use the tables that the host's ``AsyncEngine`` would."""
        try:
            schema = schema_to_follow(theirs, self._engine)
        except self._errors as error:
            raise self._explained(error) from error
        if schema is not None:
            self._engine.update_execution_options(schema_translate_map={None: schema})
            self.dialect = dialect_of(self._engine)

    def _bring_up_to_date(self, migrate: upgrade.Migrate) -> bool:
        """Says whether it migrated."""
        if not migrate and self.is_ours and self.is_sqlite and sqlite.missing_file(self._engine.url):
            raise SchemaMissing(
                f"There is no database at {self.name}. Check the path, or make one with `transcript-store db upgrade`."
            )
        with self._session(Mode.STATEMENT) as session:
            revision = upgrade.stored_revision(session)
            is_behind = upgrade.is_behind(revision, self.name)
            if is_behind and not migrate:
                remedy = "Run `transcript-store db upgrade`, or open it with migrate=True."
                if revision is None:
                    raise SchemaMissing(f"{self.name} has none of the store's tables. {remedy}")
                raise DatabaseError(f"{self.name} has schema revision {revision}, not {upgrade.REVISION}. {remedy}")
        if is_behind:
            self._upgrade(only_if_alone=migrate != "always" and upgrade.is_major_step(revision))
        return is_behind

    def _upgrade(self, *, only_if_alone: bool) -> None:
        """New workers that start together see each other, so each lets go of the database and tries again."""
        for pause in _UPGRADE_PAUSES:
            allowed = not only_if_alone or self._is_alone()
            if not allowed and self.is_hosted:
                break
            with self._session(Mode.WRITE) as session:  # This waits for one who is upgrading.
                if upgrade.upgrade(session, self.name, allowed=allowed):
                    return
            self._dispose()
            time.sleep(random.SystemRandom().uniform(0, pause))  # Workers may share a seed.
        raise DatabaseError(
            f"{self.name} has an older format than {upgrade.REVISION}, and other connections may be using it, so it "
            "was left as it is. Stop the workers of the old release, and run `transcript-store db upgrade`."
        )

    def _is_alone(self) -> bool:
        try:
            with self._gate, nullcontext(self._host) if self._host else self._connect() as connection:
                driver = driver_of(connection)
                had_begun = self.dialect.in_transaction(driver)
                is_alone = self.dialect.is_alone(driver)
                if not had_begun:
                    self.dialect.end(driver, commit=False)
                return is_alone
        except self._errors as error:
            raise self._explained(error) from error

    def _make_queues(self) -> None:
        """Who waits for whom before a connection is taken."""
        pool = self._engine.pool
        self._gate = processes.Gate()
        self._readers: _Queue | None = None
        self._writers: _Queue | None = None
        self._patience = sqlite.busy_seconds(self._engine.url) if self.is_sqlite else _POOL_SECONDS
        if self.is_sqlite or self.is_hosted:
            # A queue is fairer and quicker than SQLite's own way to wait, which is to sleep and try again.
            self._writers = lock = threading.RLock()
            self._commit_groups = sqlite.CommitGroups(lock, self._patience)
            if self._in_memory or self.is_hosted:  # All threads share one connection.
                self._readers = lock
        elif isinstance(pool, QueuePool) and pool.size():
            # Writers hold a connection while they wait for a lock, so a quarter of the pool is kept from them.
            self._writers = threading.Semaphore(max(1, pool.size() - max(1, pool.size() // 4)))
            self._patience = pool.timeout()

    def session(self, mode: Mode = Mode.STATEMENT) -> AbstractContextManager[Session]:
        """Borrow a connection. What the block wrote is kept unless it raises, and the driver's errors become ours."""
        if self._is_closed:
            raise DatabaseError(f"The store at {self.name} is closed. Open a new one.")
        if self._uncommitted_migration:  # The host may have rolled our tables back.
            self._bring_up_to_date(self._uncommitted_migration)
        return self._session(mode)

    def note_created(self, incarnation: int) -> None:
        if self._host is None:
            return
        if self._created is None:
            self._created = created = set[int]()
            undone = self.rolled_back
            event.listen(self._host, "commit", lambda _: created.clear())
            for name in ("rollback", "rollback_savepoint"):
                event.listen(self._host, name, lambda *_: undone.update(created))
        self._created.add(incarnation)

    def committed(self, work: Callable[[Session], T]) -> T:
        """Do ``work`` in a write. On a SQLite file of our own, those who wait together share one commit."""
        if self.is_ours and self.is_sqlite:
            try:
                return self._commit_groups.run(work, lambda: self.session(Mode.WRITE))
            except self._errors as error:
                raise self._explained(error) from error
        with self.session(Mode.WRITE) as session:
            return work(session)

    @contextmanager
    def _session(self, mode: Mode) -> Iterator[Session]:
        queue = self._writers if mode.writes else self._readers
        try:
            if queue is not None and not queue.acquire(timeout=self._patience):
                raise sqlite.locked() if self.is_sqlite else exc.TimeoutError()
            try:
                yield from self._own_transaction(mode) if self._host is None else self._hosted(self._host, mode)
            finally:
                if queue is not None:
                    queue.release()
        except self._errors as error:
            raise self._explained(error) from error

    def _own_transaction(self, mode: Mode) -> Iterator[Session]:
        started = time.monotonic()
        while True:
            # Between two tries for the lock, a writer holds no connection and is outside the gate.
            with self._gate:
                connection = self._connect()
                try:
                    if (yield from self._tried(connection, mode, time.monotonic() - started)):
                        return
                finally:
                    self._give_back(connection)

    def _tried(self, connection: Connection, mode: Mode, waited: float) -> Generator[Session, None, bool]:
        """False if the lock was taken."""
        session = Session(connection, self.dialect, is_ours=self.is_ours)
        if not self.is_sqlite:
            session.reconnect = partial(self._reconnect, session)
        if self.is_ours and not mode.is_transaction:  # There is nothing to begin, and no listener to tell.
            yield session
            return True
        try:
            if not session.first(begin := partial(self.dialect.begin, session, mode, waited)):
                return False
            if not (self.is_sqlite or mode.is_transaction):  # That may not have reached the server.
                session.reconnect = partial(self._reconnect, session, then=begin)
            yield session
            session.finish()
            connection.commit()
            self.dialect.end(driver_of(connection), commit=True)  # In autocommit mode, that did nothing.
            return True
        finally:
            self._clean(connection)
            if session.outdated:
                self.cache.forget(session.outdated)

    def _reconnect(self, session: Session, then: Callable[[], bool] = lambda: True) -> bool:
        connection = session.connection
        if not connection.invalidated:
            if not driver_of(connection).closed:
                return False
            # The pool's other connections were idle too. SQLAlchemy does the same when it sees the error itself.
            self._engine.pool._invalidate(connection.connection, _checkin=False)
            connection.invalidate()
        connection.rollback()
        if self.is_ours:
            session.cursor = connection.connection.cursor()
        return then()

    def _connect(self) -> Connection:
        processes.close_inherited()
        try:
            return self._spares.pop()
        except IndexError:
            return self._engine.connect()

    def _give_back(self, connection: Connection) -> None:
        is_wanted = self.is_ours and self.is_sqlite and not (self._spares or self._in_memory or self._is_closed)
        if is_wanted and not (connection.invalidated or connection.in_transaction()):
            self._spares.append(connection)
        else:
            connection.close()

    def _dispose(self, *, close: bool = True) -> None:
        with suppress(IndexError):
            while True:
                self._spares.pop().close()
        self._engine.dispose(close=close)

    def _clean(self, connection: Connection) -> None:
        """Undo what was not committed. A connection that cannot be cleaned does not go back to the pool."""
        try:
            connection.rollback()
            if not connection.invalidated:
                self.dialect.end(driver_of(connection), commit=False)
        except BaseException as error:
            connection.invalidate()
            if not isinstance(error, self._errors):  # The error that called for the rollback says more than these.
                raise
        if self._is_closed and self.is_ours:  # This writer was still waiting for the lock when the store closed.
            connection.invalidate()

    def _hosted(self, host: Connection, mode: Mode) -> Iterator[Session]:
        if mapped_schema(host) != self.dialect.schema:
            raise InvalidArgument("The connection's schema_translate_map has changed. Open a new store on it.")
        # A read leaves the connection as it found it, so that the host can still call begin().
        began = None if host.in_transaction() else host.begin()
        session = Session(host, self.dialect, is_ours=False)
        try:
            has_no_transaction = self.dialect.commits_each_statement(driver_of(host))
            yield from self._whole_write(session, mode) if has_no_transaction else self._savepoint(session, mode)
        finally:
            self.cache.forget(session.outdated)
            if began is not None and not mode.writes:
                began.rollback()

    def _savepoint(self, session: Session, mode: Mode) -> Iterator[Session]:
        """Inside the host's transaction, which our errors must not end."""
        driver = driver_of(session.connection)
        host_has_begun = self.dialect.in_transaction(driver)
        self.dialect.join(session, mode)
        session.sql("SAVEPOINT store")
        try:
            yield session
            session.finish()
            session.sql("RELEASE SAVEPOINT store")
        except BaseException:
            try:
                session.sql("ROLLBACK TO SAVEPOINT store")
                session.sql("RELEASE SAVEPOINT store")
            except self._errors:
                with suppress(*self._errors):
                    self.dialect.end(driver, commit=False)
                if host_has_begun:
                    _refuse_until_rollback(session.connection)
            raise

    def _whole_write(self, session: Session, mode: Mode) -> Iterator[Session]:
        """A host in autocommit mode has no transaction, and a write must still be all or nothing."""
        driver, started = driver_of(session.connection), time.monotonic()
        try:
            while not self.dialect.begin(session, mode, time.monotonic() - started):
                pass
            yield session
            session.finish()
            self.dialect.end(driver, commit=True)
        finally:
            with suppress(*self._errors):
                self.dialect.end(driver, commit=False)

    def _explained(self, error: BaseException) -> DatabaseError:
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        if isinstance(cause, exc.TimeoutError):
            explained = "every connection in the pool is busy. Give the store an Engine with a larger pool."
        elif isinstance(cause, exc.PendingRollbackError):
            explained = "an earlier error ended the transaction that the store was given. Roll it back first."
        elif isinstance(cause, exc.SQLAlchemyError):
            explained = f"{cause.args[0].rstrip('.')}. Check the connection that the store was given."
        else:
            explained = self.dialect.explain(cause)
        return DatabaseError(f"Database {self.name}: {explained}")

    def close(self) -> None:
        """A host's engine or connection stays open."""
        self._is_closed = True
        self.cache.clear()
        if self.is_ours:
            self._gate.shut()
            self._dispose()
            self._gate.open()

    def before_fork(self) -> None:
        # A child inherits SQLite's record of its file locks, but not the locks. So none of ours may be held.
        if self.is_sqlite:
            self._gate.shut()
            if self.is_ours and not self._in_memory:  # Even an idle connection holds one.
                self._dispose()

    def after_fork(self, *, in_child: bool) -> None:
        """The parent's connections stay as they are, and the child gets a new pool."""
        if not in_child:
            self._gate.open()
            return
        self.cache = Cache()  # Another of the parent's threads may have held its lock.
        self._make_queues()
        if not (self._in_memory or self.is_hosted):
            processes.keep_inherited(pool := self._engine.pool)
            self._dispose(close=False)
            # Only a QueuePool closes just its idle connections. Closing a busy one would undo the parent's writes.
            if self.is_sqlite and isinstance(pool, QueuePool):
                processes.close_before_connecting(pool.dispose)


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
