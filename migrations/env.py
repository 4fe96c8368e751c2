"""Runs the migrations, for `Store` on its connection and for the alembic command."""

import os
from typing import Any

from alembic import context

from store.database import remains, search_index
from store.database.engine import Database
from store.database.schema import VERSION_TABLE, metadata
from store.database.session import Mode, Session
from store.database.targets import url_of
from store.database.upgrade import REVISION, keeping_the_hosts_objects, progress, stored_revision
from store.log.conversion import convert_all
from store.log.terms import rebuild_index


def _is_ours(name: str | None, type_: str, parent_names: object) -> bool:
    """Autogenerate must not drop the host's tables, nor the optional search index."""
    return name in metadata.tables if type_ == "table" else "_search_" not in (name or "")


def _migrate(**source: Any) -> None:
    context.configure(
        target_metadata=metadata, version_table=VERSION_TABLE, include_name=_is_ours, render_as_batch=True, **source
    )
    with context.begin_transaction():
        context.run_migrations()


def _migrate_online(session: Session) -> None:
    before = stored_revision(session)
    had_search = search_index.is_begun(session) or session.dialect.has(session, "store_search_words")  # Until 3.0.
    with keeping_the_hosts_objects(session):
        _migrate(connection=session.connection)
    if before not in (None, REVISION) and stored_revision(session) == REVISION:
        progress.info("Bringing the stored messages up to date.")
        convert_all(session)
        remains.note_anyones(session)
        if had_search:
            progress.info("Building the search index again.")
            rebuild_index(session)


def _from_the_command() -> None:
    url = url_of(
        context.get_x_argument(as_dictionary=True).get("db")
        or context.config.get_main_option("sqlalchemy.url")
        or os.environ.get("TRANSCRIPT_STORE_DB", "transcripts.db")
    )
    if context.is_offline_mode():
        _migrate(dialect_name=url.get_backend_name(), literal_binds=True)
        return
    database = Database(url)
    try:
        with database.session(Mode.WRITE) as session, session.dialect.changing_schema(session):
            _migrate_online(session)
    finally:
        database.close()


if "session" in context.config.attributes:
    _migrate_online(context.config.attributes["session"])
else:
    _from_the_command()
