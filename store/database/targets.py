"""What a caller names as the database, as an engine and its dialect."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import URL, Connection, Engine, make_url
from sqlalchemy.exc import ArgumentError

from store.database import postgresql, sqlite
from store.database.schema import VERSION_TABLE
from store.database.session import Dialect
from store.errors import DatabaseError, InvalidArgument

Target: TypeAlias = str | os.PathLike[str] | URL | Engine | Connection


_SCHEME = re.compile(r"[A-Za-z][\w+]+://")


_CONNECTION_STRING = re.compile(r"://|(^|[\s;])(host|dbname|password) ?=", re.IGNORECASE)


_DIALECTS: dict[str, type[Dialect]] = {"sqlite": sqlite.SQLite, "postgresql": postgresql.PostgreSQL}


def url_of(target: Any) -> URL:
    if inner := sync_engine_of(target):
        target = inner.url
    if isinstance(target, str) and _SCHEME.match(target):
        try:
            target = make_url(target)
        except (ArgumentError, ValueError):
            # The cause would quote the password.
            raise InvalidArgument(
                "The database URL is not valid. Write postgresql://user:password@host/name."
            ) from None
        if "@" in (target.host or ""):
            raise InvalidArgument("The database URL has an @ in its password. Write that as %40.")
    if isinstance(target, URL):
        return target.set(drivername="postgresql") if target.get_backend_name() == "postgres" else target
    if not isinstance(target, (str, os.PathLike)) or not (path := os.fspath(target)):
        what = "empty text" if target == "" else f"a value of type {type(target).__name__}"
        raise InvalidArgument(f"A store takes a path, a URL, or SQLAlchemy's Engine or Connection, not {what}.")
    if _CONNECTION_STRING.search(path):  # It may hold a password, so it is not quoted.
        raise InvalidArgument(
            "The database is named by neither a path nor a bare URL. Write postgresql://user:password@host/name."
        )
    # Absolute, so that a later connection opens the same file from another working directory.
    return URL.create("sqlite", database=path if path == ":memory:" else os.path.abspath(os.path.expanduser(path)))


def make_engine(url: URL) -> Engine:
    """Whatever driver the URL names, we use our own."""
    backend = _checked(url.get_backend_name())
    try:
        return sqlite.make_engine(url) if backend == "sqlite" else postgresql.make_engine(url)
    except (ArgumentError, ValueError):
        remedy = "Check its options; a SQLite one is sqlite:///path."
        raise InvalidArgument(f"The URL of {describe(url)} is not valid. {remedy}") from None


def dialect_of(source: Engine | Connection) -> Dialect:
    engine = source.engine
    kind = _DIALECTS[_checked(engine.dialect.name)]
    if engine.dialect.driver not in kind.drivers or engine.dialect.is_async:
        raise InvalidArgument(
            f"The store cannot share an async or {engine.dialect.driver} connection. "
            f"Give it the URL, or an engine on {' or '.join(kind.drivers)}."
        )
    return kind(engine, mapped_schema(source))


def mapped_schema(source: Engine | Connection) -> str | None:
    """Where the host's ``schema_translate_map`` puts our tables."""
    schema: str | None = (source.get_execution_options().get("schema_translate_map") or {}).get(None)
    if schema is not None and source.dialect.name == "sqlite":
        raise InvalidArgument("On SQLite the store cannot live in an attached database. Give it that file's path.")
    return schema


def _checked(backend: str) -> str:
    if backend not in _DIALECTS:
        raise InvalidArgument(f"The store runs on SQLite and PostgreSQL, not on {backend}.")
    return backend


def describe(url: URL) -> str:
    """The database's name for an error message. A password can be in the query too, so that is left out."""
    if url.get_backend_name() == "sqlite" and not url.host:
        return url.database or ":memory:"
    return URL.create(url.get_backend_name(), url.username, None, url.host, url.port, url.database).render_as_string()


_REMEDY = "Give the store a URL that says all of it, or a synchronous Engine."


_WHERE = {
    "sqlite": "SELECT 'main', file FROM pragma_database_list WHERE name = 'main'",
    "postgresql": f"""
        SELECT coalesce(
            (SELECT nspname FROM pg_namespace AS n JOIN pg_class AS c ON n.oid = c.relnamespace
             WHERE c.oid = to_regclass('{VERSION_TABLE}')),
            current_schema()
        ), current_database(), current_user, extract(epoch FROM pg_postmaster_start_time())::text
    """,
}


class _Place(NamedTuple):
    schema: str | None
    """Where a connection finds the store's tables, or would make them."""
    database: tuple[str, ...]
    """Tells one file, or one server, database and role, from another."""


def sync_engine_of(target: object) -> Engine | None:
    """The engine inside an ``AsyncEngine``. That class is not imported here, since it needs greenlet."""
    return None if hasattr(target, "sync_connection") else getattr(target, "sync_engine", None)


def schema_to_follow(theirs: Engine, ours: Engine) -> str | None:
    """The schema that our statements must name, if any. Refuses an ``AsyncEngine`` that ours cannot stand in for.

    Ours connects by its URL. But ``connect_args``, a creator or a listener can lead it elsewhere, often to one tenant's
    schema. So both are asked where they are, and the answers are compared.
    """
    mapped = mapped_schema(theirs)
    if theirs.dialect.name == "postgresql" and _prepares_each_transaction(theirs):
        raise InvalidArgument(
            f"The store cannot run the begin or engine_connect listeners of an AsyncEngine. {_REMEDY}"
        )
    # The caller's thread may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        wanted = thread.submit(lambda: asyncio.run(_place_of_async(theirs))).result()
    with ours.connect() as connection:
        reached = _place(connection)
    if wanted.database != reached.database:
        raise InvalidArgument(f"The AsyncEngine has another database or role than its URL names. {_REMEDY}")
    if mapped is not None or wanted.schema == reached.schema:
        return mapped
    if wanted.schema is None:
        raise InvalidArgument("No schema on the AsyncEngine's search path exists. Create it first.")
    return wanted.schema


def _prepares_each_transaction(engine: Engine) -> bool:
    """Such a listener can choose another tenant each time, so one answer would not hold."""
    listeners = [*engine.dispatch.begin, *engine.dispatch.engine_connect]
    return any(not getattr(listener, "__module__", "").startswith("sqlalchemy.") for listener in listeners)


def _place(connection: Connection) -> _Place:
    schema, *database = connection.exec_driver_sql(_WHERE[connection.dialect.name]).one()
    return _Place(schema, tuple(database))


async def _place_of_async(engine: Engine) -> _Place:
    from sqlalchemy.ext.asyncio import AsyncEngine

    # A connection belongs to the loop that made it, so this one comes from a copy of the host's pool.
    copy = AsyncEngine(Engine(engine.pool.recreate(), engine.dialect, engine.url))
    try:
        async with copy.connect() as connection:
            return await connection.run_sync(_place)
    except Exception as error:  # Async drivers raise errors of many kinds when they connect.
        raise DatabaseError(
            f"The AsyncEngine could not connect ({type(error).__name__}). Check it, or give the store a URL."
        ) from error
    finally:
        await copy.dispose()
