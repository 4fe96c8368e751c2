"""Reaching the same tables as a host's ``AsyncEngine``, whose connections the store cannot borrow.

The store connects by the engine's URL. But ``connect_args``, a creator or a listener can lead the engine elsewhere,
often to one tenant's schema. So both are asked where they are, and the answers are compared.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from sqlalchemy import Connection, Engine

from store.database.tables import VERSION_TABLE
from store.errors import DatabaseError, InvalidArgument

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


def schema_to_follow(theirs: Engine, ours: Engine, mapped: str | None) -> str | None:
    """The schema that our statements must name, if any. Refuses an engine that ours cannot stand in for."""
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
