"""The schema's revision, and bringing it up to date.

A revision is ``major.minor``. A migration that only adds things raises the minor number, and older releases go on
working. Any other raises the major one, and they refuse.
"""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import ClauseElement, Column, Connection, MetaData, Table, Text, select

from store.database import search_index
from store.database.dialect import Dialect, Mode
from store.database.session import Session, statement
from store.database.sources import Hosted
from store.database.tables import VERSION_TABLE
from store.errors import DatabaseError

REVISION = "2.0"

progress = logging.getLogger("store.upgrade")
"""Migrations report each step here, at the level INFO."""

_alembic_lock = threading.Lock()  # Alembic's context is global.


@statement
def _revision() -> ClauseElement:
    return select(Table(VERSION_TABLE, MetaData(), Column("version_num", Text)))


def stored_revision(session: Session) -> str | None:
    found = session.row(_revision()) if session.dialect.has(session, VERSION_TABLE) else None
    return found[0] if found else None


def _numbers(revision: str) -> tuple[int, int] | None:
    found = re.fullmatch(r"([0-9]+)\.([0-9]+)", revision)
    return (int(found[1]), int(found[2])) if found else None


def is_behind(revision: str | None, where: str) -> bool:
    """Whether the schema needs a migration. Raises for one that this release cannot use."""
    if revision is None:
        return True
    stored, ours = _numbers(revision), _numbers(REVISION)
    if stored is None or ours is None or stored[0] > ours[0]:
        raise DatabaseError(
            f"{where} has schema revision {revision!r}, from a newer release, and this one knows {REVISION}. "
            "Upgrade transcript-store."
        )
    return stored < ours


def is_ahead(session: Session) -> bool:
    """Whether a newer release has added to the schema. Raises if it has made the schema one that we cannot use."""
    [revision] = session.row(_revision())
    return revision != REVISION and not is_behind(revision, "The database")


def scripts() -> Path:
    """Inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "migrations" if (package / "migrations").is_dir() else package.parent / "migrations"


@contextmanager
def transaction(connection: Connection, dialect: Dialect) -> Iterator[Session]:
    """The one transaction that migrations run in. If one of them drops the search index, it is built again."""
    with Hosted(connection, dialect).session(Mode.WRITE) as session, dialect.changing_schema(session):
        had_search = search_index.is_enabled(session)
        yield session
        if had_search and not search_index.is_enabled(session):
            progress.info("Building the search index again.")
            search_index.enable(session)


def upgrade(connection: Connection, dialect: Dialect, where: str) -> None:
    """Migrate in one transaction, unless another process did while we waited for the lock."""
    from alembic import command  # Slow to import, and seldom needed.
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts()).replace("%", "%%"))
    with transaction(connection, dialect) as session:
        if is_behind(stored_revision(session), where):
            with _alembic_lock:
                command.upgrade(config, "head")
