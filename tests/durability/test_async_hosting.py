"""Working inside the transaction of a host's ``AsyncConnection``."""

import asyncio
import warnings
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import NullPool, event, inspect, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from harness.scripted_streams import events
from store import (
    EVERYONE,
    AsyncStore,
    Conflict,
    DatabaseError,
    ErasureWarning,
    InvalidArgument,
    Message,
    Policy,
    Store,
    ToolCall,
)
from tests.durability.test_released_formats import restore
from tests.samples import every_kind_of_part, says, task, user

pytestmark = pytest.mark.parametrize(
    ("backend", "driver"),
    [("sqlite", "aiosqlite"), ("postgresql", "asyncpg"), ("postgresql", "psycopg")],
    indirect=["backend"],
)


@pytest.fixture
def hosted(target, driver):
    """Gives a connection of the host's, and a store on it."""

    @asynccontextmanager
    async def opened(migrate=True, **options):
        url = f"sqlite+aiosqlite:///{target}"
        if driver != "aiosqlite":
            url = make_url(target).set(drivername=f"postgresql+{driver}", query={})
            schema = make_url(target).query["options"].partition("=")[2]
            options["execution_options"] = {"schema_translate_map": {None: schema}}
        engine = create_async_engine(url, poolclass=NullPool, **options)
        async with engine.connect() as connection, AsyncStore(connection, migrate=migrate, owner=EVERYONE) as store:
            yield connection, store

    return opened


def test_the_hosts_row_and_ours_are_kept_or_undone_together(db, hosted):
    async def main():
        async with hosted() as (connection, store):
            await connection.execute(text("CREATE TEMPORARY TABLE orders (id INTEGER)"))
            await connection.commit()
            chat = store.conversation("c")
            for number, end in enumerate([connection.rollback, connection.commit, connection.rollback]):
                await connection.execute(text(f"INSERT INTO orders VALUES ({number})"))
                await chat.append(every_kind_of_part())
                with pytest.raises(Conflict):
                    await chat.append(user(), expect=99)
                await chat.fork(f"copy {number}")
                assert (await chat.window(None)).messages and db.conversation(f"copy {number}").messages() == []
                await end()
            assert await chat.messages() == every_kind_of_part() and not connection.in_transaction()
            assert (await connection.execute(text("SELECT id FROM orders"))).all() == [(1,)]

    asyncio.run(main())
    assert {info.id for info in db.conversations()} == {"c", "copy 1"} and db.check() == []


def test_a_whole_agent_runs_in_the_transaction(db, hosted):
    async def find(bag: int) -> str:
        """Find a bag."""
        return f"Bag {bag} is in Lisbon."

    async def model(**request):
        for event_ in events("anthropic", ["In ", "Lisbon."]):
            yield event_

    async def main():
        async with hosted() as (connection, store), connection.begin():
            chat, policy = store.for_owner("ann").conversation("c"), Policy(4000, "anthropic", tools=[find])
            await chat.append([user(), Message("assistant", [ToolCall("find", {"bag": n}, f"c{n}") for n in (1, 2)])])
            assert await chat.run_tools(policy) == "ready"
            assert [event_ async for event_ in chat.stream(policy, model)]
            await store.enable_search()
            assert len(await store.search("lisbon")) == 3 and db.conversations() == []
            await chat.redact("Bag 2")

    with warnings.catch_warnings(action="ignore", category=ErasureWarning):
        asyncio.run(main())
    assert [call.status for call in db.tool_calls()] == ["ok", "ok"] and db.check() == []
    assert db.conversation("c").messages()[-1].text() == "In Lisbon." and "Bag 2" not in repr(db.tool_calls())


@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}])
def test_tasks_take_turns_and_a_failed_write_leaves_nothing(db, hosted, sql, options):
    sql("DROP TABLE store_appends")

    async def main():
        async with hosted(**options) as (connection, store):
            chats = [each.conversation("c") for each in (store, AsyncStore(connection))]
            await asyncio.gather(*(chat.append(says()) for chat in chats * 4))
            with pytest.raises(DatabaseError, match="store_appends"):
                await chats[0].append(says(), key="k")
            await connection.commit()

    asyncio.run(main())
    assert [info.messages for info in db.conversations()] == [8]


def test_a_cancel_returns_only_once_the_store_has_left_the_connection(db, hosted):
    async def main():
        async with hosted() as (connection, store):
            appending = asyncio.ensure_future(store.conversation("c").append(task(4)))
            event.listen(connection.sync_connection, "before_cursor_execute", lambda *_: appending.cancel() and None)
            with pytest.raises(asyncio.CancelledError):
                await appending
            await connection.rollback()
            assert await store.conversations() == []
            await connection.commit()

    asyncio.run(main())
    assert db.conversations() == [] and db.check() == []


def test_new_tables_and_an_upgrade_are_part_of_the_transaction(hosted, engine, target):
    async def open_and(end):
        async with hosted(migrate="always") as (connection, _):
            await getattr(connection, end)()

    asyncio.run(open_and("rollback"))
    assert inspect(engine).get_table_names() == []
    restore("1_0_searched", engine)
    asyncio.run(open_and("commit"))

    with Store(target, migrate=False, owner=EVERYONE) as db:
        assert db.search("lisbon") and db.check() == []


def test_what_cannot_await_is_told_so(db, hosted):
    async def main():
        async with hosted() as (connection, store):
            for blocked in (
                store.blocking,
                store.for_owner("ann").conversation("c").blocking,
                lambda: Store(connection),
            ):
                with pytest.raises(InvalidArgument, match="awaited"):
                    blocked()
            with pytest.raises(InvalidArgument, match="not open"):
                AsyncStore(connection.engine.connect())
            assert await store.run(lambda plain: plain.conversations()) == []

    asyncio.run(main())
