"""The format's revision, and bringing a database up to it."""

import asyncio
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from sqlalchemy import Column, MetaData, Table, Text, select
from sqlalchemy.util import await_only

from store.database.schema import VERSION_TABLE
from store.database.session import Session
from store.errors import DatabaseError

REVISION = "3.0"

Migrate: TypeAlias = bool | Literal["always"]

progress = logging.getLogger("store.upgrade")
"""Migrations report each step here, at the level INFO."""

_alembic_lock = threading.Lock()  # Alembic's context is global.
_HOSTS_OBJECTS = """
    SELECT name, tbl_name, sql FROM sqlite_master
    WHERE type IN ('index', 'trigger') AND tbl_name GLOB 'store_*' AND name NOT GLOB 'store_*' AND sql IS NOT NULL
"""
_versions = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))


def stored_revision(session: Session) -> str | None:
    revision: str | None = session.value(select(_versions)) if session.dialect.has(session, VERSION_TABLE) else None
    return revision


def _numbers(revision: str) -> list[int]:
    return [int(number) for number in revision.split(".")]


def is_behind(revision: str | None, where: str) -> bool:
    """Whether the schema needs a migration. Raises for one that this release cannot use."""
    if revision is None:
        return True
    if not re.fullmatch(r"[0-9]+\.[0-9]+", revision) or _numbers(revision) > _numbers(REVISION):
        raise DatabaseError(
            f"{where} has schema revision {revision!r}, from a newer release, and this one knows {REVISION}. "
            "Upgrade transcript-store."
        )
    return _numbers(revision) < _numbers(REVISION)


def is_major_step(revision: str | None) -> bool:
    """Whether the release that wrote this format could not go on after the upgrade."""
    return revision is not None and revision.partition(".")[0] != REVISION.partition(".")[0]


def scripts() -> Path:
    """Inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "migrations" if (package / "migrations").is_dir() else package.parent / "migrations"


@contextmanager
def keeping_the_hosts_objects(session: Session) -> Iterator[None]:
    """SQLite changes a table by copying it, which drops the indexes and triggers that the host has put on it."""
    objects = session.sql(_HOSTS_OBJECTS) if session.dialect.name == "sqlite" else []
    yield
    for number, (name, table, definition) in enumerate(objects):
        if session.dialect.has(session, name):
            continue
        session.sql("SAVEPOINT hosts_object")
        try:
            session.sql(definition)
            # A trigger's columns are checked only when a statement that would fire it is compiled.
            every_column = ", ".join(f'"{row[1]}" = NULL' for row in session.sql(f"PRAGMA table_info({table})"))
            for write in (
                f"INSERT INTO {table} DEFAULT VALUES",
                f"UPDATE {table} SET {every_column}",
                f"DELETE FROM {table}",
            ):
                session.sql(f"EXPLAIN {write} -- {number}")  # The driver would reuse what it had compiled.
        except session.dialect.driver_error as error:
            session.sql("ROLLBACK TO SAVEPOINT hosts_object")
            progress.warning("Your %s no longer fits %s (%s), and is gone. It was: %s", name, table, error, definition)
        session.sql("RELEASE SAVEPOINT hosts_object")


def upgrade(session: Session, where: str, *, allowed: bool) -> bool:
    """Migrate if ``allowed``, unless another process did while we waited for the lock. Says whether it is done."""
    with session.dialect.changing_schema(session):
        if not is_behind(stored_revision(session), where):
            return True
        if allowed:
            _migrate(session)
        return allowed


def _migrate(session: Session) -> None:
    from alembic import command  # Slow to import, and seldom needed.
    from alembic.config import Config

    if not session.connection.in_transaction():  # Otherwise Alembic would commit.
        session.connection.begin()
    config = Config(attributes={"session": session})
    config.set_main_option("script_location", str(scripts()).replace("%", "%%"))
    # On an event loop, the lock's holder may be another task of this thread.
    while not _alembic_lock.acquire(blocking=not session.connection.dialect.is_async):
        await_only(asyncio.sleep(0.01))
    try:
        command.upgrade(config, "head")
    finally:
        _alembic_lock.release()
