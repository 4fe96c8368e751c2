"""The bytes that a SQLite file still holds of what was removed from it: noting whose they are, and clearing them.

Zeroing deleted rows is not enough, since a page that was split can keep an old copy. Only rewriting the file is, and
that takes long, so it is done only for an owner who has had something removed since the last time.
"""

import secrets
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import delete, select

from store.database import search_index, sqlite
from store.database.engine import Database
from store.database.schema import remains
from store.database.session import Mode, Session, adding, driver_of
from store.errors import DatabaseError

_ANYONES = "*"
_READER_PATIENCE_MS = 2_000
_ROWID_KEEPER = "store_rowid_keeper_"
_WITHOUT_KEYS = """
    SELECT name FROM sqlite_master AS t WHERE type = 'table' AND rootpage AND substr(name, 1, 7) <> 'sqlite_'
    AND NOT EXISTS (SELECT 1 FROM pragma_index_list(t.name))
    AND NOT EXISTS (SELECT 1 FROM pragma_table_info(t.name) WHERE pk)
"""


def _group_of(owner: str | None) -> str:
    """Many owners share each group, so that it identifies nobody."""
    return f"{zlib.crc32((owner or '').encode()) % 4096:03x}"


def note(session: Session, owner: str | None) -> None:
    """In a write that removes or overwrites something of this owner's."""
    if session.dialect.name == "sqlite":
        session.run(adding(remains, "sqlite"), owners=_group_of(owner))


def note_anyones(session: Session, mark: str = _ANYONES) -> None:
    """After an upgrade, since nothing tells what an earlier release has removed."""
    if session.dialect.name == "sqlite":
        session.run(adding(remains, "sqlite"), owners=mark)


@contextmanager
def zeroing(session: Session) -> Iterator[None]:
    """The store's own connections always zero what they delete. A host's does so only in this block."""
    if session.dialect.name != "sqlite" or session.cursor is not None:
        yield
        return
    [(usual,)] = session.sql("PRAGMA secure_delete")
    session.sql("PRAGMA secure_delete = ON")
    try:
        yield
        session.finish()
    finally:
        driver_of(session.connection).execute(f"PRAGMA secure_delete = {('OFF', 'ON', 'FAST')[usual]}")


def empty_wal(database: Database) -> None:
    """If that can be done without waiting."""
    if database.is_sqlite and not database.is_hosted:
        with suppress(DatabaseError), database.session() as session:
            _emptied_wal(session, 0)


def _emptied_wal(session: Session, patience_ms: int) -> bool:
    with sqlite.waiting_at_most(driver_of(session.connection), patience_ms):
        return not session.sql("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]


def clear(database: Database, owner: str | None) -> bool:
    """Leave no byte of what was removed of an owner's. False if another connection prevented that."""
    if not database.is_sqlite:
        return True
    under_way = _ANYONES + secrets.token_hex(8)
    with database.session(Mode.WRITE) as session:
        groups = session.column(select(remains.c.owners))
        if not any(group == _group_of(owner) or group.startswith(_ANYONES) for group in groups):
            return True
        if not all(group.startswith(_ANYONES) for group in groups):
            search_index.forget_removed(session)
        # One note stands for all until the file is rewritten, so neither a crash nor a removal meanwhile is forgotten.
        session.run(delete(remains))
        note_anyones(session, under_way)
    with database.session() as session:
        if not _rewrote(session):
            return False
    with database.session(Mode.WRITE) as session:
        session.run(delete(remains).where(remains.c.owners == under_way))
    empty_wal(database)
    return True


def _rewrote(session: Session) -> bool:
    if driver_of(session.connection).in_transaction:
        return False
    try:
        with _keeping_rowids(session):
            session.sql("VACUUM")
        return _emptied_wal(session, _READER_PATIENCE_MS)
    except sqlite3.OperationalError as error:
        if sqlite.code_of(error) == "SQLITE_BUSY":
            return False
        raise


@contextmanager
def _keeping_rowids(session: Session) -> Iterator[None]:
    """VACUUM renumbers the rows of a table that has no key and no index. So each gets an empty index for a while."""
    quoted, keepers = session.dialect.compiler.identifier_preparer.quote_identifier, []
    try:
        for (table,) in session.sql(_WITHOUT_KEYS):
            keepers.append(quoted(f"{_ROWID_KEEPER}{secrets.token_hex(4)}"))
            session.sql(f"CREATE INDEX {keepers[-1]} ON {quoted(table)} ((0)) WHERE 0")
        yield
    finally:
        for name in keepers:
            session.sql(f"DROP INDEX IF EXISTS {name}")
