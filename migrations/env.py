"""Runs the migrations, for `Store` on its connection and for the alembic command."""

import os
from typing import Any

from alembic import context

from store.database import migrating
from store.database.tables import VERSION_TABLE, metadata
from store.database.targets import dialect_of, make_engine, url_of


def _is_ours(name: str | None, type_: str, parent_names: object) -> bool:
    """Autogenerate must not drop the host's tables, nor the optional search index."""
    return name in metadata.tables if type_ == "table" else "_search_" not in (name or "")


def _migrate(**source: Any) -> None:
    context.configure(
        target_metadata=metadata, version_table=VERSION_TABLE, include_name=_is_ours, render_as_batch=True, **source
    )
    with context.begin_transaction():
        context.run_migrations()


def _from_the_command() -> None:
    url = url_of(
        context.get_x_argument(as_dictionary=True).get("db")
        or context.config.get_main_option("sqlalchemy.url")
        or os.environ.get("TRANSCRIPT_STORE_DB", "transcripts.db")
    )
    if context.is_offline_mode():
        _migrate(dialect_name=url.get_backend_name(), literal_binds=True)
        return
    engine = make_engine(url)
    dialect = dialect_of(engine)
    try:
        with engine.begin() as connection, migrating.transaction(connection, dialect):
            _migrate(connection=connection)
    finally:
        engine.dispose()


if "connection" in context.config.attributes:
    _migrate(connection=context.config.attributes["connection"])
else:
    _from_the_command()
