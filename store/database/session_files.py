"""The files of the OpenAI Agents SDK's ``SQLiteSession``, for the importer."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

from store.errors import InvalidArgument

SQLITE_HEADER = b"SQLite format 3\0"


def sessions_in(path: Path) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Each session's id, with the row id and the JSON of its items."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            rows = connection.execute("SELECT session_id, id, message_data FROM agent_messages ORDER BY session_id, id")
            for id, items in groupby(rows, lambda row: row[0]):
                yield str(id), [(number, str(text)) for _, number, text in items]
    except sqlite3.Error as error:
        cause = str(error).partition(" with text ")[0]
        raise InvalidArgument(f"it is a SQLite file, but cannot be read as a SQLiteSession's: {cause}.") from error
