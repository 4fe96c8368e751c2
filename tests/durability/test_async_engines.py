"""What leads a host's ``AsyncEngine`` to its tables is followed or refused, and never ignored."""

import asyncio

import aiosqlite
import pytest
from sqlalchemy import event, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from store import AsyncStore, InvalidArgument, Store
from tests.samples import task


def append_through(engine):
    async def main():
        async with AsyncStore(engine) as db:
            await db.enable_search()
            await db.conversation("c").append(task(60))

    asyncio.run(main())


def on_connect(engine, sql):
    @event.listens_for(engine.sync_engine, "connect")
    def run(connection, _):
        connection.cursor().execute(sql)
        connection.commit()

    return engine


@pytest.fixture
def schema(postgres_target):
    return make_url(postgres_target).query["options"].partition("=")[2]


@pytest.fixture
def engine_on(postgres_target):
    """Makes engines whose URL does not name the test's schema."""
    url = make_url(postgres_target).set(query={})
    return lambda driver, **options: create_async_engine(url.set(drivername=f"postgresql+{driver}"), **options)


WAYS_TO_A_SCHEMA = {
    "map": lambda make, schema: make("asyncpg", execution_options={"schema_translate_map": {None: schema}}),
    "map on a copy": lambda make, schema: make("psycopg").execution_options(schema_translate_map={None: schema}),
    "asyncpg": lambda make, schema: make("asyncpg", connect_args={"server_settings": {"search_path": schema}}),
    "psycopg": lambda make, schema: make(
        "psycopg", connect_args={"options": f"-csearch_path=absent,{schema},public"}
    ).execution_options(isolation_level="SERIALIZABLE"),
    "listener": lambda make, schema: on_connect(make("asyncpg"), f"SET search_path = {schema}"),
}


@pytest.mark.parametrize("way", WAYS_TO_A_SCHEMA)
def test_the_engines_schema_is_used(postgres_target, engine_on, schema, way):
    append_through(WAYS_TO_A_SCHEMA[way](engine_on, schema))

    with Store(postgres_target, migrate=False) as db:
        assert db.conversation("c").messages() == task(60) and db.search("my bag")


def test_a_search_path_that_leads_nowhere_is_refused(engine_on):
    with pytest.raises(InvalidArgument, match="search path"):
        append_through(engine_on("asyncpg", connect_args={"server_settings": {"search_path": "absent"}}))


def test_another_database_or_role_than_the_urls_is_refused(engine_on):
    other_database = engine_on("psycopg", connect_args={"dbname": "template1"})
    for engine in (other_database, on_connect(engine_on("asyncpg"), "SET ROLE pg_monitor")):
        with pytest.raises(InvalidArgument, match="another database or role"):
            append_through(engine)


@pytest.mark.parametrize("name", ["begin", "engine_connect"])
def test_a_listener_that_could_choose_a_tenant_each_time_is_refused(engine_on, name):
    engine = engine_on("asyncpg")
    event.listen(engine.sync_engine, name, lambda connection: None)

    with pytest.raises(InvalidArgument, match="listeners"):
        append_through(engine.execution_options(logging_token="copy"))


def test_on_sqlite_the_file_is_used_and_a_map_or_another_file_is_refused(tmp_path):
    url = f"sqlite+aiosqlite:///{tmp_path}/store.db"
    with pytest.raises(InvalidArgument, match="attached"):
        append_through(create_async_engine(url).execution_options(schema_translate_map={None: "tenant"}))
    with pytest.raises(InvalidArgument, match="another database"):
        append_through(create_async_engine(url, async_creator=lambda: aiosqlite.connect(tmp_path / "other.db")))
    append_through(create_async_engine(url))

    with Store(tmp_path / "store.db") as db:
        assert db.conversation("c").messages() == task(60)
