"""The same store, awaited. Each call runs whole, on a worker thread as a rule, so no cancel leaves half a write."""

import asyncio
import contextvars
import copy
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, cast

from msgspec import UNSET, UnsetType

from store.api.conversation import Conversation
from store.api.store import Store
from store.database.postgresql import POOL_SIZE
from store.database.targets import Target, is_async_connection
from store.database.upgrade import Migrate
from store.errors import DatabaseError, InvalidArgument
from store.formats.registry import FormatName
from store.log.attempts import Attempt
from store.log.state import State
from store.log.transaction import Shared
from store.loop import errands, reply, send, summaries
from store.loop.arguments import checked_call
from store.loop.changed import prepared
from store.loop.errands import AwaitedJobs, for_a_future
from store.loop.follow import Follower
from store.loop.reply import AsyncReply, DraftWriter
from store.loop.tools import ToolRun
from store.model import arguments
from store.model.message import Message
from store.model.owners import Access, Owner
from store.model.results import Appended, Draft, Entry, Next, Reset
from store.model.steps import Summary
from store.model.window import Window
from store.window.policy import Policy

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

P = ParamSpec("P")
T = TypeVar("T")


class _Workers:
    """The threads that run a store's calls. Writers can wait long for a lock, so they have threads of their own."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._readers = ThreadPoolExecutor(POOL_SIZE, "transcript-store-read")
        self._writers = ThreadPoolExecutor(POOL_SIZE, "transcript-store-write")
        # Calls that come one after another all go to one thread. A pool would pass them round, which is a tenth slower.
        self._alone = ThreadPoolExecutor(1, "transcript-store")
        self._under_way: set[Future[Any]] = set()
        self._pid = os.getpid()

    def run(self, work: Callable[[], T], *, writes: bool) -> Awaitable[T]:
        """After a cancel, work that has not begun is dropped, and work that has is finished."""
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._start()
        threads = self._alone if not self._under_way else self._writers if writes else self._readers
        job = threads.submit(contextvars.copy_context().run, for_a_future, work)
        self._under_way.add(job)
        job.add_done_callback(self._under_way.discard)
        return asyncio.wrap_future(job)

    async def close(self, store: Callable[[], None] | None) -> None:
        """Wait for all the work that was handed over. With a ``store`` to close, the threads end too."""
        await asyncio.to_thread(self._finish, for_good=store is not None)
        if store:
            await asyncio.to_thread(store)

    def _finish(self, *, for_good: bool) -> None:
        if self._pid == os.getpid():
            wait(self._under_way.copy())
            if for_good:
                for threads in (self._alone, self._readers, self._writers):
                    threads.shutdown()


_connection_locks: "weakref.WeakKeyDictionary[AsyncConnection, asyncio.Lock]" = weakref.WeakKeyDictionary()


class _Turns:
    """Runs a store's calls on the host's ``AsyncConnection``, one at a time."""

    def __init__(self, connection: "AsyncConnection") -> None:
        self._connection, self._lock = connection, _connection_locks.setdefault(connection, asyncio.Lock())

    def run(self, work: Callable[[], T], *, writes: bool) -> Awaitable[T]:
        async def in_turn() -> T:
            async with self._lock:
                return await self._connection.run_sync(lambda _: for_a_future(work))

        return _outlasting(asyncio.ensure_future(in_turn()))

    async def close(self, store: Callable[[], None] | None) -> None:
        await self.run(store or (lambda: None), writes=True)


async def _outlasting(task: asyncio.Future[T]) -> T:
    """A cancel waits for the task, which would otherwise use the connection while the host rolls back."""
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])


_lent_workers: weakref.WeakKeyDictionary[Shared, _Workers] = weakref.WeakKeyDictionary()
"""The threads that all `AsyncStore`s over one plain store and its views share. They end when it is collected."""


_tool_runs: set[asyncio.Future[Next]] = set()
"""An event loop holds its tasks only weakly, and these go on after a cancel."""


def _awaited(
    method: Callable[Concatenate[Any, P], T], *, writes: bool
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._run(lambda inner: method(inner, *args, **kwargs), writes=writes)
        return result

    return call


class AsyncStore:
    """`Store`, with every method awaited but those that give a handle. The database is opened at first use.

    ``target`` can also be a `Store` of yours, which then stays open when this one is closed. On your
    ``AsyncConnection`` the store works inside your transaction, and never commits it.
    """

    def __init__(
        self, target: "Target | AsyncEngine | AsyncConnection | Store", *, migrate: Migrate = True, owner: Owner = UNSET
    ) -> None:
        self._is_lent = isinstance(target, Store)
        self._access = Access((target._access if isinstance(target, Store) else Access()).reach(owner))
        self._is_hosted = is_async_connection(target)
        inner = cast("AsyncConnection", target).sync_connection if self._is_hosted else target
        if self._is_hosted and inner is None:
            raise InvalidArgument("The AsyncConnection is not open yet. Await it, or use it in `async with`.")
        self._open: Callable[[], Store] = lambda: Store(cast(Target, inner), migrate=migrate, owner=owner)
        self._store: Store | None = None
        self._workers = _Turns(cast("AsyncConnection", target)) if self._is_hosted else _Workers()
        if isinstance(target, Store):
            self._store = target if target._access == self._access else target._view(self._access)
            self._workers = _lent_workers.setdefault(target._shared, cast(_Workers, self._workers))
        self._whole: AsyncStore | None = None
        """The store that this is a view of."""
        self._closed = False
        self._opening: dict[int, threading.Lock] = {}

    def for_owner(self, owner: str) -> "AsyncStore":
        """A cheap view of this store that has ``owner`` filled in, and refuses any other. Closing it does nothing."""
        view, access = copy.copy(self), Access(self._access.named(owner))
        view._whole, view._access, view._store, view._opening = self._whole or self, access, None, {}
        view._open = lambda: self._opened()._view(access)
        return view

    def blocking(self) -> Store:
        """The `Store` under this one, for code that cannot await. It opens the database if that is still to do."""
        self._must_be_open()
        if self._is_hosted:
            raise InvalidArgument(
                "A store on an AsyncConnection can only be awaited. Use `await db.run(...)`, or pass the AsyncEngine."
            )
        return self._opened()

    async def run(self, work: Callable[[Store], T], *, writes: bool = True) -> T:
        """Call ``work`` with that `Store` on a worker thread. Once it has begun, a cancel does not stop it."""
        return await self._run(work, writes=writes)

    def _opened(self) -> Store:
        if self._store is None:
            # A lock for each process, since a fork can copy one that is held.
            with self._opening.setdefault(os.getpid(), threading.Lock()):
                self._store = self._store or self._open()
        return self._store

    def _must_be_open(self) -> None:
        if (self._whole or self)._closed:
            raise DatabaseError("The store is closed. Open a new one.")

    def _run(self, work: Callable[[Store], T], *, writes: bool = False) -> Awaitable[T]:
        self._must_be_open()
        return self._workers.run(lambda: work(self._opened()), writes=writes)

    async def __aenter__(self) -> Self:
        await self._run(lambda store: None)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for the calls that are under way, cancelled ones too, and close the store's own connections."""
        if self._whole is not None:
            return
        self._closed = True
        await self._workers.close(None if self._is_lent else self._close_store)

    def _close_store(self) -> None:
        if self._store:
            self._store.close()

    def conversation(
        self, id: str, *, owner: Owner = UNSET, create: bool = True, guarded: bool = False
    ) -> "AsyncConversation":
        """A handle; nothing is read yet."""
        self._access.reach(owner)
        id = arguments.name(id, "The conversation id")
        return AsyncConversation(
            self, id, lambda store: store.conversation(id, owner=owner, create=create, guarded=guarded)
        )

    def state(self, *, owner: str | UnsetType = UNSET) -> "AsyncState":
        """A handle on an owner's values, which outlive conversations."""
        owner = self._access.named(owner)
        return AsyncState(self, lambda store: store.state(owner=owner))

    conversations = _awaited(Store.conversations, writes=False)
    tool_calls = _awaited(Store.tool_calls, writes=False)
    requests = _awaited(Store.requests, writes=False)
    usage = _awaited(Store.usage, writes=False)
    tool_stats = _awaited(Store.tool_stats, writes=False)
    stats = _awaited(Store.stats, writes=False)
    recall = _awaited(Store.recall, writes=False)
    enable_search = _awaited(Store.enable_search, writes=True)
    search = _awaited(Store.search, writes=False)
    import_file = _awaited(Store.import_file, writes=True)
    export = _awaited(Store.export, writes=False)
    preview_export = _awaited(Store.preview_export, writes=False)
    erase = _awaited(Store.erase, writes=True)
    redact = _awaited(Store.redact, writes=True)
    expire = _awaited(Store.expire, writes=True)
    check = _awaited(Store.check, writes=True)
    distribute = _awaited(Store.distribute, writes=True)


class AsyncState:
    """`State`, awaited."""

    def __init__(self, store: AsyncStore, handle: Callable[[Store], State]) -> None:
        self._store, self._handle = store, handle

    def _run(self, work: Callable[[State], T], *, writes: bool = False) -> Awaitable[T]:
        return self._store._run(lambda store: work(self._handle(store)), writes=writes)

    get = _awaited(State.get, writes=False)
    put = _awaited(State.put, writes=True)
    list = _awaited(State.list, writes=False)
    namespaces = _awaited(State.namespaces, writes=False)
    delete = _awaited(State.delete, writes=True)


class AsyncConversation:
    """`Conversation`, awaited. The functions given to `window` run on the worker thread."""

    def __init__(self, store: AsyncStore, id: str, handle: Callable[[Store], Conversation]) -> None:
        self._store, self._id, self._make = store, id, handle
        self._made: dict[str, Conversation] = {}

    def _handle(self, store: Store) -> Conversation:
        """Always the same one, since a handle remembers which conversation it has used."""
        return self._made.get(self._id) or self._made.setdefault(self._id, self._make(store))

    @property
    def id(self) -> str:
        return self._id

    @property
    def state(self) -> AsyncState:
        """Values that are kept beside the messages. The version ignores them."""
        return AsyncState(self._store, lambda store: self._handle(store).state)

    def __repr__(self) -> str:
        return f"AsyncConversation({self.id!r})"

    def _run(self, work: Callable[[Conversation], T], *, writes: bool = False) -> Awaitable[T]:
        return self._store._run(lambda store: work(self._handle(store)), writes=writes)

    def blocking(self) -> Conversation:
        """The `Conversation` under this one, for code that cannot await."""
        return self._handle(self._store.blocking())

    async def run(self, work: Callable[[Conversation], T], *, writes: bool = True) -> T:
        """`AsyncStore.run`, with that `Conversation`."""
        return await self._run(work, writes=writes)

    async def fork(self, new_id: str, *, stop: int | None = None, expect: int | None = None) -> "AsyncConversation":
        """Copy the messages before position ``stop`` into a new conversation of the same owner."""
        copy = await self._run(lambda chat: chat.fork(new_id, stop=stop, expect=expect), writes=True)
        return AsyncConversation(self._store, copy.id, lambda store: copy)

    async def child(self, name: str, *, call: str | None = None, create: bool = True) -> "AsyncConversation":
        """The conversation of a sub-agent, made if need be. ``call`` is the ref of the call that it works for."""
        below = await self._run(lambda chat: chat.child(name, call=call, create=create), writes=create)
        return AsyncConversation(self._store, below.id, lambda store: below)

    async def send(self, policy: Policy, call: Callable[..., Awaitable[T] | T], /, **arguments: Any) -> T:
        """`Conversation.send`, with an async client or a blocking one. The latter runs off the event loop."""
        response: T = await errands.run_awaited(send.sent(policy, call, arguments), self._in_store)
        return response

    def stream(self, policy: Policy, call: Callable[..., Any], /, **arguments: Any) -> AsyncGenerator[Any, None]:
        """`Conversation.stream`, for ``async for``. A blocking client's stream is read on a thread of its own."""
        policy, arguments = checked_call(policy, call, arguments, is_stream=True)
        return reply.streamed_awaited(self._in_store, policy, call, arguments)

    def replying(
        self, format: FormatName, *, window: Window | None = None, request: Attempt | None = None
    ) -> AsyncReply:
        """`Conversation.replying`, for ``async with``."""
        return AsyncReply(DraftWriter(self.id, format, window, request), self._in_store)

    @property
    def last_streamed(self) -> Appended | None:
        """`Conversation.last_streamed`."""
        return chat.last_streamed if (chat := self._made.get(self._id)) else None

    def renewing(self) -> AbstractContextManager[None]:
        """`Conversation.renewing`, for a plain ``with``."""
        return nullcontext() if self._store._is_hosted else self.blocking().renewing()

    def follow(self, start: int = 0, *, timeout: float | None = None) -> AsyncIterator[Entry | Draft | Reset]:
        """`Conversation.follow`, for ``async for``."""
        return reply.followed_awaited(Follower(start, timeout), self._in_store)

    async def prepare(self, policy: Policy, *, changed: Iterable[Message] | None = None) -> Window:
        """`Conversation.prepare`, with an async summarizer or a blocking one."""
        return await errands.run_awaited(prepared(policy, changed), self._in_store)

    async def compact(self, policy: Policy) -> Summary | None:
        """`Conversation.compact`, with an async summarizer or a blocking one."""
        return await errands.run_awaited(summaries.compacted(policy), self._in_store)

    async def run_tools(
        self, policy: Policy, *, functions: Mapping[str, Callable[..., Any]] | None = None, lost_after: float = 30
    ) -> Next:
        """`Conversation.run_tools`. A cancel stops the async functions. The others end, and are still stored."""
        run = ToolRun(policy, functions, lost_after, AwaitedJobs())
        task = asyncio.ensure_future(errands.run_awaited(run.errands(), self._in_store))
        _tool_runs.add(task)
        task.add_done_callback(_tool_runs.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError as cancel:
            run.stop(cancel)
            if self._store._is_hosted:
                with suppress(Exception):  # The cancel is what the caller must see.
                    await _outlasting(task)
            raise

    def _in_store(self, errand: errands.InStore) -> Awaitable[Any]:
        done = self._run(lambda chat: errand.work(chat._scope), writes=errand.writes)
        # What was paid for is stored, even after a cancel. On a host's connection, all work is.
        return asyncio.shield(done) if errand.writes and not self._store._is_hosted else done

    recall_tool = staticmethod(Conversation.recall_tool)
    append = _awaited(Conversation.append, writes=True)
    messages = _awaited(Conversation.messages, writes=False)
    entries = _awaited(Conversation.entries, writes=False)
    entry = _awaited(Conversation.entry, writes=False)
    branches = _awaited(Conversation.branches, writes=False)
    switch = _awaited(Conversation.switch, writes=True)
    annotate = _awaited(Conversation.annotate, writes=True)
    replace = _awaited(Conversation.replace, writes=True)
    redact = _awaited(Conversation.redact, writes=True)
    preview_redact = _awaited(Conversation.preview_redact, writes=False)
    tool_call = _awaited(Conversation.tool_call, writes=False)
    tool_calls = _awaited(Conversation.tool_calls, writes=False)
    window = _awaited(Conversation.window, writes=False)
    mark = _awaited(Conversation.mark, writes=True)
    claim = _awaited(Conversation.claim, writes=True)
    release = _awaited(Conversation.release, writes=True)
    decide = _awaited(Conversation.decide, writes=True)
    seen = _awaited(Conversation.seen, writes=False)
    draft = _awaited(Conversation.draft, writes=False)
    interrupt = _awaited(Conversation.interrupt, writes=True)
    pin = _awaited(Conversation.pin, writes=True)
    unpin = _awaited(Conversation.unpin, writes=True)
    recall = _awaited(Conversation.recall, writes=False)
    answer_recall = _awaited(Conversation.answer_recall, writes=False)
    summarize = _awaited(Conversation.summarize, writes=True)
    summary = _awaited(Conversation.summary, writes=False)
    prune = _awaited(Conversation.prune, writes=True)
    truncate = _awaited(Conversation.truncate, writes=True)
    pop = _awaited(Conversation.pop, writes=True)
    delete = _awaited(Conversation.delete, writes=True)
    children = _awaited(Conversation.children, writes=False)
    bill = _awaited(Conversation.bill, writes=True)
    spend = _awaited(Conversation.spend, writes=True)
    info = _awaited(Conversation.info, writes=False)
    overview = _awaited(Conversation.overview, writes=False)
    update = _awaited(Conversation.update, writes=True)
