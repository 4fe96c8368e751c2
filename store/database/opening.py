"""An open database: its sessions, its schema, and its errors as ours."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import TracebackType
from typing import Generic, TypeVar

from sqlalchemy import Connection, Engine, SingletonThreadPool, StaticPool, exc

from store.database import conversations, migrating, sqlite
from store.database.async_engines import schema_to_follow, sync_engine_of
from store.database.dialect import Mode, mapped_schema
from store.database.host_engine import HostEngine
from store.database.lending import Lender
from store.database.own_engine import OwnEngine
from store.database.session import Session
from store.database.sources import Hosted
from store.database.targets import Target, describe, dialect_of, make_engine, url_of
from store.errors import DatabaseError, SchemaMissing

T = TypeVar("T")


class Database:
    def __init__(self, target: Target, *, migrate: bool) -> None:
        self.is_ours = not isinstance(target, (Engine, Connection))
        self.is_hosted = isinstance(target, Connection)
        """Whether our work is part of the host's transaction."""
        source = target if isinstance(target, (Engine, Connection)) else make_engine(url_of(target))
        pool = source.engine.pool
        self.shares_connection = self.is_hosted or (
            not self.is_ours and isinstance(pool, (StaticPool, SingletonThreadPool))
        )
        """Whether the host may be in the middle of work on the very connection that we would get."""
        self.dialect = dialect_of(source)
        self.name = describe(source.engine.url)
        if not migrate and self.is_ours and self.dialect.name == "sqlite" and sqlite.missing_file(source.engine.url):
            raise SchemaMissing(
                f"There is no database at {self.name}. Check the path, or make one with `transcript-store db upgrade`."
            )
        if theirs := sync_engine_of(target):
            self._follow(theirs, source.engine)
        self._source: Hosted | Lender
        if isinstance(source, Connection):
            self._source = Hosted(source, self.dialect)
        else:
            self._source = (OwnEngine if self.is_ours else HostEngine)(source, self.dialect)
        self._closed = self._schema_uncommitted = False
        try:
            with self._translated():
                self._schema_uncommitted = self._prepare(migrate) and self.is_hosted
        except BaseException:
            self.close()
            raise

    def _follow(self, theirs: Engine, ours: Engine) -> None:
        """Use the tables that the host's ``AsyncEngine`` would."""
        try:
            with self._translated():
                self.dialect = type(self.dialect)(ours, schema_to_follow(theirs, ours, mapped_schema(theirs)))
        finally:
            ours.dispose()

    def _prepare(self, migrate: bool) -> bool:
        """Says whether it migrated."""
        with self._source.session(Mode.STATEMENT) as session:
            revision = migrating.stored_revision(session)
            behind = migrating.is_behind(revision, self.name)
            if behind and not migrate:
                remedy = "Run `transcript-store db upgrade`, or open it with migrate=True."
                if revision is None:
                    raise SchemaMissing(f"{self.name} has none of the store's tables. {remedy}")
                raise DatabaseError(f"{self.name} has schema revision {revision}, not {migrating.REVISION}. {remedy}")
            if self.is_ours and self.dialect.name == "sqlite":
                sqlite.switch_to_wal(session)
        if behind:
            with self._source.connection() as connection:
                migrating.upgrade(connection, self.dialect, self.name)
        return behind

    def session(self, mode: Mode = Mode.STATEMENT) -> AbstractContextManager[Session]:
        if self._closed:
            raise DatabaseError(f"The store at {self.name} is closed. Open a new one.")
        if self._schema_uncommitted:  # The host may have rolled our tables back.
            with self._translated():
                self._prepare(True)
        return _Translated(self._source.session(mode), self)

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A transaction that reads before it writes."""
        with self.session(Mode.WRITE) as session:
            if not self.is_ours and session.dialect.name == "sqlite":
                conversations.take_write_lock(session)
            yield session

    def committed(self, work: Callable[[Session], T]) -> T:
        """Do ``work`` in such a transaction. On a SQLite file of our own it may be shared, as `CommitGroups` tells."""
        if isinstance(self._source, OwnEngine) and self._source.is_sqlite:
            with self._translated():
                return self._source.commit_groups.run(work, lambda: self.session(Mode.WRITE))
        with self.writing() as session:
            return work(session)

    def _translated(self) -> AbstractContextManager[None]:
        return _Translated(nullcontext(), self)

    def raise_as_ours(self, error: BaseException) -> None:
        """Raises a `DatabaseError` for an error of the driver or of SQLAlchemy, and does nothing for any other."""
        if not isinstance(error, (self.dialect.driver_error, exc.SQLAlchemyError)):
            return
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        if isinstance(cause, exc.TimeoutError):
            explained = "every connection in the pool is busy. Give the store an Engine with a larger pool."
        elif isinstance(cause, exc.PendingRollbackError):
            explained = "an earlier error ended the transaction that the store was given. Roll it back first."
        elif isinstance(cause, exc.SQLAlchemyError):
            explained = f"{cause.args[0].rstrip('.')}. Check the connection that the store was given."
        else:
            explained = self.dialect.explain(cause)
        raise DatabaseError(f"Database {self.name}: {explained}") from error

    def close(self) -> None:
        self._closed = True
        self._source.close()


class _Translated(Generic[T]):
    """A context manager whose database errors come out as ours, whether from entering it, its block or leaving it."""

    __slots__ = ("_database", "_inner")

    def __init__(self, inner: AbstractContextManager[T], database: Database) -> None:
        self._inner, self._database = inner, database

    def __enter__(self) -> T:
        try:
            return self._inner.__enter__()
        except Exception as error:
            self._database.raise_as_ours(error)
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            self._inner.__exit__(kind, error, traceback)
        except Exception as later:
            self._database.raise_as_ours(later)
            raise
        if error is not None:
            self._database.raise_as_ours(error)
