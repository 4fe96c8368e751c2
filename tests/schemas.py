"""Schemas that one test after another uses, since emptying the tables is much quicker than making and sharding them."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from harness.servers import own_schema
from store import Store
from store.database.schema import SEARCH_PREFIX, VERSION_TABLE, metadata

_RELATIONS = """
    SELECT relname, oid, relnatts, relhastriggers, reloptions FROM pg_class
    WHERE relnamespace = current_schema()::regnamespace ORDER BY relname
"""


class _Schema(NamedTuple):
    target: str
    connection: object
    structure: list
    removal: ExitStack


def _structure(connection):
    """What a test could change besides the rows. It is ``None`` if the test dropped one of the tables."""
    relations = connection.execute(_RELATIONS).fetchall()
    if not {VERSION_TABLE, *metadata.tables} <= {name for name, *_ in relations}:
        return None
    return [*relations, *connection.execute(f"SELECT version_num FROM {VERSION_TABLE}")]


def _empty(schema):
    """Says whether the schema is now as it was made."""
    run = schema.connection.execute
    for name, *_ in run(_RELATIONS).fetchall():
        if name.startswith(SEARCH_PREFIX):
            run(f"DROP INDEX {name}")
    if _structure(schema.connection) != schema.structure:
        return False
    run(";".join(f"DELETE FROM {table.name}" for table in reversed(metadata.sorted_tables)))
    return True


class Schemas:
    """Those of one server."""

    def __init__(self, url, *, sharded):
        self._url, self._sharded, self._spare = url, sharded, []

    def _make(self):
        import psycopg

        with ExitStack() as removal:
            target = removal.enter_context(own_schema(self._url))
            with Store(target) as db:
                if self._sharded:
                    db.distribute()
            connection = removal.enter_context(psycopg.connect(target, autocommit=True))
            connection.execute("SET lock_timeout = '20s'")
            return _Schema(target, connection, _structure(connection), removal.pop_all())

    @contextmanager
    def lend(self):
        """The URL of a schema that has the store's tables and no rows."""
        schema = self._spare.pop() if self._spare else self._make()
        with ExitStack() as unless_kept:
            unless_kept.callback(schema.removal.close)
            yield schema.target
            if _empty(schema):
                unless_kept.pop_all()
                self._spare.append(schema)

    def close(self):
        while self._spare:
            self._spare.pop().removal.close()
