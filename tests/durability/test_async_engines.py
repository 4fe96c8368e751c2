"""What leads a host's ``AsyncEngine`` to its tables is followed or refused, and never ignored."""

import asyncio
import ssl

import aiosqlite
import asyncpg
import pytest
from sqlalchemy import event, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from harness.missing import missing
from harness.servers import Postgres, postgres_binaries
from store import AsyncStore, DatabaseError, InvalidArgument, Store
from tests.durability.relay import Relay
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


def test_a_listener_that_changes_the_role_is_refused(engine_on):
    with pytest.raises(InvalidArgument, match="another database or role"):
        append_through(on_connect(engine_on("asyncpg"), "SET ROLE pg_monitor"))


def test_the_engines_settings_hold_on_the_stores_connections(engine_on, schema):
    settings = {"search_path": schema, "app.tenant": "Ann \\ O'Neil", "application_name": "the shop"}
    with (
        Store(engine_on("asyncpg", connect_args={"server_settings": settings})) as db,
        db._database.session() as session,
    ):
        assert {name: session.sql(f"SHOW {name}")[0][0] for name in settings} == settings


@pytest.fixture(scope="module")
def tls_server():
    with Postgres(tls=True, fsync="off") if postgres_binaries() else missing("PostgreSQL's binaries") as server:
        yield server


def by_a_listener(url):
    engine = create_async_engine(url.set(drivername="postgresql+asyncpg"))
    event.listen(engine.sync_engine, "do_connect", lambda dialect, record, _, options: options.update(ssl="require"))
    return engine


def through(driver, **connect_args):
    return lambda url: create_async_engine(url.set(drivername=f"postgresql+{driver}"), connect_args=connect_args)


WAYS_TO_TLS = {
    "asyncpg": through("asyncpg", ssl="require"),
    "psycopg": through("psycopg", sslmode="require"),
    "URL": lambda url: through("asyncpg")(url.set(query={"ssl": "require"})),
    "DSN": lambda url: through("asyncpg", dsn=f"{url}?sslmode=require")(make_url("postgresql://")),
    "listener": by_a_listener,
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_TLS)
def test_an_engine_that_requires_tls_is_never_reached_without_it(tls_server, way):
    with Relay(tls_server.url) as relay:
        with Store(WAYS_TO_TLS[way](relay.url)) as db:
            db.conversation(way).append(task(2))
            relay.offers_tls = False
            relay.forget_connections()
            with pytest.raises(DatabaseError, match="SSL"):
                db.conversation(way).append(task(2))
        with pytest.raises(DatabaseError):
            Store(WAYS_TO_TLS[way](relay.url))

        assert relay.carried and b"user\0store" not in relay.carried  # Not even a greeting went in plain text.


@pytest.mark.slow
def test_an_engine_that_checks_the_certificate_has_the_store_check_it(tls_server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls_server.certificate))
    with Store(through("asyncpg", ssl=True)(make_url(tls_server.url))) as db, db._database.session() as session:
        parameters = session.cursor.connection.info.get_parameters()

    assert (parameters["sslmode"], parameters["sslrootcert"]) == ("verify-full", str(tls_server.certificate))


@pytest.mark.slow
def test_what_cannot_be_copied_is_refused_before_the_store_connects(tls_server):
    context = ssl.create_default_context(cafile=tls_server.certificate)
    with Relay(tls_server.url) as relay:
        connect = lambda: asyncpg.connect(str(relay.url), ssl="require")  # noqa: E731
        listening = by_a_listener(relay.url)
        event.listen(listening.sync_engine, "do_connect", lambda dialect, _, __, options: dialect.connect(**options))
        created = create_async_engine(relay.url.set(drivername="postgresql+asyncpg"), async_creator=connect)
        for engine in (through("asyncpg", ssl=context)(relay.url), created, listening):
            with pytest.raises(InvalidArgument, match="cannot copy"):
                Store(engine)

        assert relay.connections == 3 and b"user\0store" not in relay.carried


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
