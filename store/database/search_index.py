"""The search index, which the database keeps up from the column ``terms`` of the parts.

That column holds a short hash of each term, so no index ever spells a word. It is null for a part that is not indexed
yet, and a search reads all of those. So nothing depends on a writer's knowing that there is an index.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Column, MetaData, Table

from store.database.session import Session, driver_of

_BY_TIME = "store_search_newest"
_BY_TERM = "store_search_terms"
_UNINDEXED = "store_search_unindexed"
_INDEXES = {
    _BY_TIME: "store_messages (created_at, position) WHERE branch = 0",
    _BY_TERM: "store_parts USING gin (string_to_array(terms, ' ')) WHERE branch = 0",
    _UNINDEXED: "store_parts (conversation_id, position) WHERE branch = 0 AND terms IS NULL",
}
_BUILD_LOCK = int.from_bytes(b"srch")

postings = Table(_BY_TERM, MetaData(), *map(Column, ("term", "created_at", "position", "holders")))
"""On SQLite, how many parts hold a term, for each time and position. A fork has both in common with its source."""


def _postings_of(part: str, tables: str = "") -> str:
    return f"""
        SELECT term.value, message.created_at, message.position
        FROM {tables} store_messages AS message, json_each('["' || replace({part}.terms, ' ', '","') || '"]') AS term
        WHERE {part}.branch = 0 AND {part}.terms <> '' AND message.branch = 0
            AND message.conversation_id = {part}.conversation_id AND message.position = {part}.position"""


def _adding(postings: str) -> str:
    return f"""INSERT INTO {_BY_TERM} (term, created_at, position) {postings}
        ON CONFLICT (term, created_at, position) DO UPDATE SET holders = holders + 1"""


_IS_OLD = f"(term, created_at, position) IN ({_postings_of('old')})"
_ADD = _adding(_postings_of("new"))
_REMOVE = f"""DELETE FROM {_BY_TERM} WHERE holders = 1 AND {_IS_OLD};
    UPDATE {_BY_TERM} SET holders = holders - 1 WHERE {_IS_OLD}"""
# Unlike FTS5, a plain table is in the order of the hits, and keeps nothing of a deleted row.
_ON_SQLITE = [
    f"""CREATE TABLE {_BY_TERM} (
        term TEXT, created_at INTEGER, position INTEGER, holders INTEGER DEFAULT 1,
        PRIMARY KEY (term, created_at, position)
    ) WITHOUT ROWID""",
    _adding(_postings_of("part", "store_parts AS part CROSS JOIN") + " ORDER BY 1, 2, 3"),
    f"CREATE TRIGGER store_search_insert AFTER INSERT ON store_parts BEGIN {_ADD}; END",
    f"CREATE TRIGGER store_search_fill AFTER UPDATE OF terms ON store_parts WHEN old.terms IS NULL BEGIN {_ADD}; END",
    f"CREATE TRIGGER store_search_delete AFTER DELETE ON store_parts BEGIN {_REMOVE}; END",
]


def is_begun(session: Session) -> bool:
    """Whether writers are to store terms."""
    return session.dialect.has(session, _BY_TIME)


def is_built(session: Session) -> bool:
    """A yes is remembered, but not on a host's connection, which may yet roll the index back."""
    dialect = session.dialect
    is_there = dialect.has_search_index or dialect.has(session, _UNINDEXED)
    dialect.has_search_index = is_there and session.cursor is not None
    return is_there


def begin(session: Session, *, concurrently: bool) -> None:
    """What must be there before the terms are stored. Unless it goes ``concurrently``, the session is a write."""
    _create(session, _BY_TIME, concurrently=concurrently)
    if session.dialect.name == "sqlite" and not session.dialect.has(session, _BY_TERM):
        for sql in _ON_SQLITE:
            session.sql(sql)


def finish(session: Session, *, concurrently: bool) -> None:
    """What is quicker to build once they are."""
    if session.dialect.name == "postgresql":
        _create(session, _BY_TERM, concurrently=concurrently)
    _create(session, _UNINDEXED, concurrently=concurrently)


def _create(session: Session, name: str, *, concurrently: bool) -> None:
    if concurrently:
        _create_concurrently(session, name)
        return
    with session.dialect.changing_schema(session):
        if not session.dialect.has(session, name):
            if session.dialect.name == "postgresql":  # Every writer begins with this table, so none can deadlock.
                session.sql("LOCK TABLE store_conversations IN EXCLUSIVE MODE")
            session.sql(f"CREATE INDEX {name} ON {_INDEXES[name]}")


def _create_concurrently(session: Session, name: str) -> None:
    [(schema, number)] = session.sql(
        "SELECT relnamespace::regnamespace::text, oid::int4 FROM pg_class "
        "WHERE oid = to_regclass(concat(quote_ident(%s) || '.', 'store_parts'))",
        (session.dialect.schema,),
    )
    with _outside_a_transaction(session) as cursor:

        def ask(sql: str, *values: Any) -> bool:
            cursor.execute(sql, values)
            return any(answer for (answer,) in cursor.fetchall())

        def is_valid() -> bool:
            return ask("SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass(%s)", f"{schema}.{name}")

        while not is_valid():
            # A statement that waited for the lock would hold a snapshot, which the lock's holder waits for in turn.
            if not ask("SELECT pg_try_advisory_lock(%s, %s)", _BUILD_LOCK, number):
                time.sleep(0.1)
                continue
            try:
                if not is_valid():
                    cursor.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {schema}.{name}")  # Left by a build that died.
                    cursor.execute(f"CREATE INDEX CONCURRENTLY {name} ON {schema}.{_INDEXES[name]}")
                    cursor.execute(f"ANALYZE {schema}.{_INDEXES[name].split()[0]}")
            finally:
                ask("SELECT pg_advisory_unlock(%s, %s)", _BUILD_LOCK, number)


@contextmanager
def _outside_a_transaction(session: Session) -> Iterator[Any]:
    """The driver's cursor. On a host's engine, even a lone statement has begun a transaction."""
    driver = driver_of(session.connection)
    session.dialect.end(driver, commit=True)
    usual, driver.autocommit = driver.autocommit, True
    try:
        yield driver.cursor()
    finally:
        if not driver.closed:
            driver.autocommit = usual
