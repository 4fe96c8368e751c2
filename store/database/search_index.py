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
_NUMBERED = "store_search_parts"
_INDEXES = {
    _BY_TIME: "store_messages (created_at, conversation_id, position) WHERE branch = 0",
    _BY_TERM: "store_parts USING gin (string_to_array(terms, ' ')) WHERE branch = 0",
    _UNINDEXED: "store_parts (conversation_id, position) WHERE branch = 0 AND terms IS NULL",
}
_BUILD_LOCK = int.from_bytes(b"srch")

by_term = Table(_BY_TERM, MetaData(), Column("rowid"), Column(_BY_TERM, key="query"))
"""On SQLite, the FTS5 table. It knows a part by its number, and gives its matches in the order of those."""
numbered = Table(_NUMBERED, MetaData(), *map(Column, ("number", "created_at", "conversation_id", "position")))
"""The parts' numbers. None is below the `least_number` of its time, which tells a search where it can stop."""

_SPAN_BITS, _NUMBER_BITS = 12, 17


def least_number(time: str) -> str:
    """As SQL. Every four milliseconds have a range of numbers, so a fork or an import falls in where it belongs."""
    return f"(({time}) >> {_SPAN_BITS} << {_NUMBER_BITS})"


def _is(part: str) -> str:
    return f"conversation_id = {part}.conversation_id AND position = {part}.position AND {part}.branch = 0"


# A part gets the next number in its range. If that is full, null makes SQLite take the next above all others.
_START, _STOP = least_number("message.created_at"), least_number(f"message.created_at + {2**_SPAN_BITS}")
_NEXT = f"SELECT coalesce(max(number) + 1, {_START}) FROM {_NUMBERED} WHERE number >= {_START} AND number < {_STOP}"
_ADD = f"""
    INSERT INTO {_NUMBERED} SELECT nullif(({_NEXT}), {_STOP}), created_at, conversation_id, position, new.part_index
    FROM store_messages AS message WHERE branch = 0 AND {_is("new")} AND new.terms <> '';
    INSERT INTO {_BY_TERM} (rowid, terms)
    SELECT number, new.terms FROM {_NUMBERED} WHERE {_is("new")} AND part_index = new.part_index;"""
_REMOVE = f"""
    INSERT INTO {_BY_TERM} ({_BY_TERM}, rowid, terms)
    SELECT 'delete', number, old.terms FROM {_NUMBERED} WHERE {_is("old")} AND part_index = old.part_index;
    DELETE FROM {_NUMBERED} WHERE {_is("old")} AND part_index = old.part_index;"""
_ON_SQLITE = [
    f"""CREATE TABLE {_NUMBERED} (
        number INTEGER PRIMARY KEY, created_at INTEGER, conversation_id TEXT, position INTEGER, part_index INTEGER,
        UNIQUE (conversation_id, position, part_index)
    )""",
    f"CREATE VIRTUAL TABLE {_BY_TERM} USING fts5(terms, content = '', detail = none, tokenize = ascii)",
    # To read backwards, FTS5 decodes a whole page. Small ones make a search for a common word three times as quick.
    f"INSERT INTO {_BY_TERM} ({_BY_TERM}, rank) VALUES ('pgsz', 500)",
    f"CREATE TRIGGER store_search_insert AFTER INSERT ON store_parts BEGIN {_ADD} END",
    f"CREATE TRIGGER store_search_update AFTER UPDATE OF terms ON store_parts BEGIN {_REMOVE} {_ADD} END",
    f"CREATE TRIGGER store_search_delete AFTER DELETE ON store_parts BEGIN {_REMOVE} END",
    "UPDATE store_parts SET terms = terms WHERE terms <> ''",
]


def is_begun(session: Session) -> bool:
    """Whether writers are to store terms."""
    return session.dialect.has(session, _NUMBERED if session.dialect.name == "sqlite" else _BY_TIME)


def is_built(session: Session) -> bool:
    """A yes is remembered, but not on a host's connection, which may yet roll the index back."""
    dialect = session.dialect
    is_there = dialect.has_search_index or dialect.has(session, _UNINDEXED)
    dialect.has_search_index = is_there and session.cursor is not None
    return is_there


def begin(session: Session, *, concurrently: bool) -> None:
    """What must be there before the terms are stored. Unless it goes ``concurrently``, the session is a write."""
    if session.dialect.name == "postgresql":
        _create(session, _BY_TIME, concurrently=concurrently)
    elif not is_begun(session):
        for sql in _ON_SQLITE:
            session.sql(sql)


def finish(session: Session, *, concurrently: bool) -> None:
    """What is quicker to build once they are."""
    if session.dialect.name == "postgresql":
        _create(session, _BY_TERM, concurrently=concurrently)
    elif not session.dialect.has(session, _UNINDEXED):
        _command(session, "optimize")
    _create(session, _UNINDEXED, concurrently=concurrently)


def forget_removed(session: Session) -> None:
    """In a write on SQLite. FTS5 only marks a removed part's terms, and even merging it whole can keep those marks."""
    if is_begun(session):
        _command(session, "delete-all")
        session.sql(
            f"""INSERT INTO {_BY_TERM} (rowid, terms) SELECT number, terms
            FROM {_NUMBERED} CROSS JOIN store_parts USING (conversation_id, position, part_index)
            WHERE branch = 0 ORDER BY number"""
        )
        _command(session, "optimize")


def _command(session: Session, name: str) -> None:
    session.sql(f"INSERT INTO {_BY_TERM} ({_BY_TERM}) VALUES ('{name}')")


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
