"""The format's revision, and bringing a database up to it."""

import logging
import re
import threading
from pathlib import Path

from sqlalchemy import Column, MetaData, Table, Text, select

from store.database.schema import VERSION_TABLE
from store.database.session import Session
from store.errors import DatabaseError

REVISION = "3.0"

progress = logging.getLogger("store.upgrade")
"""Migrations report each step here, at the level INFO."""

_alembic_lock = threading.Lock()  # Alembic's context is global.


_versions = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))


def stored_revision(session: Session) -> str | None:
    revision: str | None = session.value(select(_versions)) if session.dialect.has(session, VERSION_TABLE) else None
    return revision


def _numbers(revision: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"([0-9]+)\.([0-9]+)", revision)
    return (int(match[1]), int(match[2])) if match else None


def is_behind(revision: str | None, where: str) -> bool:
    """Whether the schema needs a migration. Raises for one that this release cannot use."""
    if revision is None:
        return True
    stored, ours = _numbers(revision), _numbers(REVISION)
    if stored is None or ours is None or stored > ours:
        raise DatabaseError(
            f"{where} has schema revision {revision!r}, from a newer release, and this one knows {REVISION}. "
            "Upgrade transcript-store."
        )
    return stored < ours


def scripts() -> Path:
    """Inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "migrations" if (package / "migrations").is_dir() else package.parent / "migrations"


def upgrade(session: Session, where: str) -> None:
    """Migrate, unless another process did while we waited for the lock."""
    from alembic import command  # Slow to import, and seldom needed.
    from alembic.config import Config

    config = Config(attributes={"session": session})
    config.set_main_option("script_location", str(scripts()).replace("%", "%%"))
    with session.dialect.changing_schema(session):
        if is_behind(stored_revision(session), where):
            with _alembic_lock:
                command.upgrade(config, "head")
