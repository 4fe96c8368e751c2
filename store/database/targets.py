"""What a caller names as the database, as an engine and its dialect."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import URL, Connection, Engine, event, make_url
from sqlalchemy.exc import ArgumentError, MissingGreenlet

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
    if is_async_connection(target):
        raise InvalidArgument("An AsyncConnection must be awaited, so give it to an AsyncStore.")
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
    drivers = kind.async_drivers if engine.dialect.is_async and source is not engine else kind.drivers
    if engine.dialect.driver not in drivers or (engine.dialect.is_async and source is engine):
        raise InvalidArgument(
            f"The store cannot share this {'async ' * engine.dialect.is_async}{engine.dialect.driver} engine. "
            f"Give it the URL, or an engine on {' or '.join(drivers)}."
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


_REMEDY = "Give the store one of its connections, a URL that says all of it, or a synchronous Engine."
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


def is_async_connection(target: object) -> bool:
    return hasattr(target, "sync_connection")


def sync_engine_of(target: object) -> Engine | None:
    """The engine inside an ``AsyncEngine``. That class is not imported here, since it needs greenlet."""
    return None if is_async_connection(target) else getattr(target, "sync_engine", None)


def schema_to_follow(theirs: Engine, ours: Engine) -> str | None:
    """The schema that our statements must name, if any. Refuses an ``AsyncEngine`` that ours cannot stand in for.

    Ours connects with the same parameters. But a listener can lead theirs elsewhere, often to one tenant's schema.
    So both are asked where they are, and the answers are compared.
    """
    mapped = mapped_schema(theirs)
    if theirs.dialect.name == "postgresql" and _prepares_each_transaction(theirs):
        raise InvalidArgument(
            f"The store cannot run the begin or engine_connect listeners of an AsyncEngine. {_REMEDY}"
        )
    if theirs.dialect.name == "sqlite":
        ours.connect().close()  # If the file is new, ours makes it private.
        wanted = _place_of(theirs)
    else:
        wanted = _mirror(theirs, ours)
    with ours.connect() as connection:
        reached = _place(connection)
    if wanted.database != reached.database:
        raise InvalidArgument(f"The AsyncEngine has another database or role than its URL names. {_REMEDY}")
    if mapped is not None:
        return mapped
    if wanted.schema is None:
        raise InvalidArgument("No schema on the AsyncEngine's search path exists. Create it first.")
    return None if wanted.schema == reached.schema else wanted.schema


def _mirror(theirs: Engine, ours: Engine) -> _Place:
    """Give our connections what theirs are given, TLS above all, before the first is made. Says where theirs lead."""
    heard: list[tuple[list[Any], dict[str, Any]]] = []
    # Another store may be listening at this moment too.
    listeners = [
        each for each in list(theirs.dialect.dispatch.do_connect) if getattr(each, "__module__", "") != __name__
    ]
    refusal = f"The store cannot copy an AsyncEngine that connects by a function of its own. {_REMEDY}"

    def hear(_: object, __: object, arguments: list[Any], options: dict[str, Any]) -> None:
        heard.append((list(arguments), dict(options)))

    def copy(_: object, record: object, __: object, our_options: dict[str, Any]) -> None:
        arguments, options = list(heard[0][0]), dict(heard[0][1])
        try:  # The listeners run each time, since one may fetch a password that expires.
            if any(listener(theirs.dialect, record, arguments, options) for listener in listeners):
                raise InvalidArgument(refusal)
        except MissingGreenlet:
            raise InvalidArgument(refusal) from None
        our_options.update(postgresql.libpq_parameters(arguments, options))

    event.listen(theirs, "do_connect", hear, insert=True)
    try:
        place = _place_of(theirs)
    finally:
        event.remove(theirs, "do_connect", hear)
    if not heard:
        raise InvalidArgument(refusal)
    event.listen(ours, "do_connect", copy)
    return place


def _prepares_each_transaction(engine: Engine) -> bool:
    """Such a listener can choose another tenant each time, so one answer would not hold."""
    listeners = [*engine.dispatch.begin, *engine.dispatch.engine_connect]
    return any(not getattr(listener, "__module__", "").startswith("sqlalchemy.") for listener in listeners)


def _place(connection: Connection) -> _Place:
    schema, *database = connection.exec_driver_sql(_WHERE[connection.dialect.name]).one()
    return _Place(schema, tuple(database))


def _place_of(engine: Engine) -> _Place:
    with ThreadPoolExecutor(1) as thread:  # The caller's thread may be running an event loop already.
        return thread.submit(lambda: asyncio.run(_place_of_async(engine))).result()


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
