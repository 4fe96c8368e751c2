"""The same store, awaited. Each call runs whole on a worker thread, so a cancelled write is never half done."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from msgspec import UNSET, UnsetType

from store.database.postgresql import POOL_SIZE
from store.database.targets import Target
from store.errors import DatabaseError
from store.repository import arguments
from store.repository.conversation import Conversation
from store.repository.store import Store

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self._run(lambda inner: method(inner, *args, **kwargs))
        return result

    return call


class AsyncStore:
    """`Store`, with every method awaited but `conversation`. The database is opened at first use."""

    def __init__(self, target: "Target | AsyncEngine", *, migrate: bool = True) -> None:
        self._open = functools.partial(Store, target, migrate=migrate)  # type: ignore[arg-type]
        self._store: Store | None = None
        self._closed = False
        self._start()

    @classmethod
    def _around(cls, store: Store) -> "AsyncStore":
        """For the integrations, which take a store of either kind. The loop's own threads do the work."""
        around = cls("")
        around._store, around._workers = store, None
        return around

    def _start(self) -> None:
        # Our own threads, so that writers who wait for a lock hold up nothing of the host's.
        self._workers: ThreadPoolExecutor | None = ThreadPoolExecutor(POOL_SIZE, "transcript-store")
        self._opening = threading.Lock()
        self._pid = os.getpid()

    def _opened(self) -> Store:
        with self._opening:
            self._store = self._store or self._open()
            return self._store

    async def _run(self, work: Callable[[Store], T]) -> T:
        if self._closed:
            raise DatabaseError("The store is closed. Open a new one.")
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._start()
        run = contextvars.copy_context().run
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._workers, lambda: run(work, self._store or self._opened()))

    async def __aenter__(self) -> Self:
        await self._run(lambda store: None)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Wait for the calls that are under way, cancelled ones too, and close the store's own connections."""
        self._closed = True
        if self._workers and self._pid == os.getpid():
            await asyncio.to_thread(self._workers.shutdown)
        if self._store:
            await asyncio.to_thread(self._store.close)

    def conversation(self, id: str, *, owner: str | UnsetType = UNSET, create: bool = True) -> "AsyncConversation":
        """A handle; nothing is read yet."""
        arguments.owner_of(owner)
        id = arguments.name(id, "The conversation id")
        return AsyncConversation(self, id, lambda store: store.conversation(id, owner=owner, create=create))

    conversations = _awaited(Store.conversations)
    tool_calls = _awaited(Store.tool_calls)
    enable_search = _awaited(Store.enable_search)
    search = _awaited(Store.search)
    erase = _awaited(Store.erase)
    expire = _awaited(Store.expire)
    check = _awaited(Store.check)
    distribute = _awaited(Store.distribute)


class AsyncConversation:
    """`Conversation`, awaited. The functions given to `window` run on the worker thread."""

    def __init__(self, store: AsyncStore, id: str, handle: Callable[[Store], Conversation]) -> None:
        self._store, self._id, self._handle = store, id, handle

    @property
    def id(self) -> str:
        return self._id

    def __repr__(self) -> str:
        return f"AsyncConversation({self.id!r})"

    def _run(self, work: Callable[[Conversation], T]) -> Coroutine[Any, Any, T]:
        return self._store._run(lambda store: work(self._handle(store)))

    def _blocking(self) -> Conversation:
        """For a framework's hooks that are not awaited."""
        return self._handle(self._store._opened())

    async def fork(self, new_id: str, *, stop: int | None = None, expect: int | None = None) -> "AsyncConversation":
        """Copy the messages before position ``stop`` into a new conversation of the same owner."""
        copy = await self._run(lambda chat: chat.fork(new_id, stop=stop, expect=expect))
        return AsyncConversation(self._store, copy.id, lambda store: copy)

    recall_tool = staticmethod(Conversation.recall_tool)
    append = _awaited(Conversation.append)
    messages = _awaited(Conversation.messages)
    entries = _awaited(Conversation.entries)
    tool_call = _awaited(Conversation.tool_call)
    tool_calls = _awaited(Conversation.tool_calls)
    window = _awaited(Conversation.window)
    recall = _awaited(Conversation.recall)
    summarize = _awaited(Conversation.summarize)
    summary = _awaited(Conversation.summary)
    prune = _awaited(Conversation.prune)
    truncate = _awaited(Conversation.truncate)
    pop = _awaited(Conversation.pop)
    delete = _awaited(Conversation.delete)
    info = _awaited(Conversation.info)
    update = _awaited(Conversation.update)
