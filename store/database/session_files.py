"""The files of the OpenAI Agents SDK's ``SQLiteSession`` and of LangGraph's ``SqliteSaver``, for the importer."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

from store.errors import InvalidArgument

SQLITE_HEADER = b"SQLite format 3\0"


def _opened(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))


def has_checkpoints(path: Path) -> bool:
    """Whether it is a ``SqliteSaver``'s file. A pipe is none, and must not be read from."""
    if path.is_file():
        with suppress(sqlite3.Error), _opened(path) as connection:
            connection.execute("SELECT thread_id, checkpoint_ns, checkpoint FROM checkpoints LIMIT 0")
            return True
    return False


def sessions_in(path: Path) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Each session's id, with the row id and the JSON of its items."""
    try:
        with _opened(path) as connection:
            rows = connection.execute("SELECT session_id, id, message_data FROM agent_messages ORDER BY session_id, id")
            for id, items in groupby(rows, lambda row: row[0]):
                yield str(id), [(number, str(text)) for _, number, text in items]
    except sqlite3.Error as error:
        if has_checkpoints(path):
            remedy = "Import it with the command, or with StoreSaver.import_sqlite"
            raise InvalidArgument(f"it holds LangGraph's checkpoints. {remedy}.") from error
        cause = str(error).partition(" with text ")[0]
        raise InvalidArgument(f"it is a SQLite file, but cannot be read as a SQLiteSession's: {cause}.") from error
