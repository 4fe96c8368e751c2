import asyncio
import contextvars
import inspect
import threading

import pytest

from store import AsyncConversation, AsyncStore, Conversation, DatabaseError, NotOwner, Store
from store.database.postgresql import POOL_SIZE
from tests.samples import says, task, user

NOT_AWAITED = {"conversation", "for_owner", "state", "recall_tool", "stream", "replying", "renewing", "follow"}


@pytest.mark.parametrize(("plain", "awaited"), [(Store, AsyncStore), (Conversation, AsyncConversation)])
def test_every_method_has_its_awaited_twin(plain, awaited):
    public = [(name, method) for name, method in inspect.getmembers(plain, inspect.isfunction) if name[0] != "_"]

    assert public
    for name, method in public:
        twin = getattr(awaited, name)

        assert list(inspect.signature(twin).parameters) == list(inspect.signature(method).parameters)
        assert inspect.iscoroutinefunction(twin) == (name not in NOT_AWAITED)


def test_it_does_what_the_plain_store_does(target):
    async def main():
        async with AsyncStore(target) as db:
            chat = db.conversation("c", owner="u")
            await asyncio.gather(*(chat.append(task(1, prefix=f"t{n}-")) for n in range(30)))
            copy = await chat.fork("copy", stop=3)

            assert (await chat.tool_call("t7-0")).status == "ok"
            assert (await chat.window(300)).tokens <= 300
            assert len(await copy.messages()) == 3
            assert [info.id for info in await db.conversations(owner="u")] == ["copy", "c"]
            with pytest.raises(NotOwner):
                await db.conversation("c", owner="other").messages()
        with pytest.raises(DatabaseError, match="closed"):
            await chat.info()

    asyncio.run(main())


def test_the_loop_runs_while_an_append_waits_and_a_cancelled_one_is_whole(db, target, engine):
    db.conversation("c").append(user())

    async def main():
        async with AsyncStore(target) as awaited:
            with engine.connect() as holder:
                Store(holder).conversation("c").append(says())
                waiting = asyncio.create_task(awaited.conversation("c").append(task(50)))
                await asyncio.sleep(0.2)  # It ends only if the loop is free.
                assert not waiting.done()
                waiting.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await waiting
                holder.commit()

    asyncio.run(main())

    assert db.conversation("c").messages() == [user(), says(), *task(50)]


def test_nothing_is_read_or_counted_on_the_loops_thread(target):
    threads = set()

    async def main():
        async with AsyncStore(target) as db:
            await db.conversation("c").append(user())
            await db.conversation("c").window(9, counter=lambda message: threads.add(threading.current_thread()) or 1)

    asyncio.run(main())

    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize("spelling", [0, 1])
def test_urls_work_as_async_users_have_them(db, target, spelling):
    is_sqlite = "://" not in target
    schemes = ["sqlite+aiosqlite", "sqlite"] if is_sqlite else ["postgresql+asyncpg", "postgres"]
    url = f"{schemes[spelling]}://{'/' + target if is_sqlite else target.partition('://')[2]}"

    async def main():
        async with AsyncStore(url) as awaited:
            await awaited.conversation("c").append(user())

    asyncio.run(main())

    assert db.conversation("c").messages() == [user()]


@pytest.mark.parametrize("kind", ["own", "a host's engine", "as integrations wrap a plain store"])
def test_reads_and_the_hosts_threads_go_on_while_writers_wait_for_a_lock(db, target, engine, kind):
    async def main():
        awaited = AsyncStore(db) if "plain" in kind else AsyncStore(target if kind == "own" else engine)
        chat = awaited.conversation("c")
        await chat.append(user())
        with engine.connect() as holder:
            Store(holder).conversation("c").update(title="Locked")
            writers = [asyncio.create_task(chat.append(says())) for _ in range(3 * POOL_SIZE)]
            # The writers take their threads and connections meanwhile.
            for _ in range(40):
                assert await chat.messages() == [user()]
                await asyncio.to_thread(int)
            assert not any(writer.done() for writer in writers)
        await asyncio.gather(*writers)
        await awaited.close()

    asyncio.run(asyncio.wait_for(main(), 25))


def test_a_callback_sees_the_callers_context_and_its_errors_come_back():
    request = contextvars.ContextVar("request")

    async def main():
        async with AsyncStore(":memory:") as db:
            chat = db.conversation("c")
            await chat.append(user())
            request.set(1000)
            assert (await chat.window(None, counter=lambda message: request.get())).tokens >= 1000
            with pytest.raises(RuntimeError, match="StopIteration"):
                await chat.window(9, counter=lambda message: next(iter([])))

    asyncio.run(main())
