"""One turn of the loop with a streamed reply, blocking and awaited."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self, TypeAlias

from store.errors import DatabaseError
from store.loop import errands
from store.loop.errands import InStore
from store.loop.send import answered
from store.model.message import Message
from store.model.results import Appended
from store.model.window import Window
from store.repository.event_sources import opened, opened_awaited
from store.repository.following import Follower, News
from store.repository.replying import DraftWriter, Reply
from store.repository.scope import Scope
from store.window.policy import Policy

OnWorker: TypeAlias = Callable[[InStore], Awaitable[Any]]
"""Runs an errand on one of the store's threads. One that writes is finished even if its caller is cancelled."""


def _writer(policy: Policy, window: Window) -> DraftWriter:
    return DraftWriter(window._conversation_id or "", policy.format, window)


def streamed(
    scope: Scope, policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]
) -> Generator[Any, None, None]:
    policy.codec.fold()  # A format that has no streams is refused before any model is paid.
    with ExitStack() as closing:
        opening = functools.partial(opened, call, policy.codec, closing)
        events, window = errands.run(answered(policy, opening, arguments), scope)
        with Reply(_writer(policy, window), scope) as reply:
            for event in events:
                reply.add(event)
                yield event


async def streamed_awaited(
    on_worker: OnWorker, policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    policy.codec.fold()
    async with AsyncExitStack() as closing:
        opening = functools.partial(opened_awaited, call, policy.codec, closing)
        events, window = await errands.run_awaited(answered(policy, opening, arguments), on_worker)
        async with AsyncReply(_writer(policy, window), on_worker) as reply:
            async for event in events:
                await reply.add(event)
                yield event


async def followed_awaited(follower: Follower, on_worker: OnWorker) -> AsyncIterator[News]:
    while True:
        for news in await on_worker(InStore(follower.poll)):
            yield news
        if (seconds := follower.pause()) is None:
            return
        await asyncio.sleep(seconds)


class _Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


_DONE = _Done()


class AsyncReply:
    """`Reply`, for ``async with``. A cancelled task still appends what had come."""

    def __init__(self, writer: DraftWriter, on_worker: OnWorker) -> None:
        self._writer, self._on_worker = writer, on_worker

    async def __aenter__(self) -> Self:
        try:
            await self._on_worker(InStore(self._writer.begin, writes=True))
        except asyncio.CancelledError:
            await self._end(is_leaving=True)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        await self._end(is_leaving=kind is not None)

    async def _end(self, *, is_leaving: bool) -> None:
        try:
            ending = self._on_worker(InStore(functools.partial(self._writer.end, is_leaving=is_leaving), writes=True))
        except DatabaseError:
            # A loop that is left with `break` is cleaned up later, perhaps after the store. Closing that ends drafts.
            if is_leaving:
                return
            raise
        await ending

    def add(self, event: Any) -> Awaitable[None]:
        """`Reply.add`. The event is taken at once, and awaiting the result lets no other task run."""
        self._writer.add(event)
        return self._on_worker(InStore(self._writer.save, writes=True)) if self._writer.is_save_due else _DONE

    def discard(self) -> None:
        """`Reply.discard`."""
        self._writer.is_discarded = True

    def messages(self) -> list[Message]:
        """The reply as far as it has come. Its stop reason is ``interrupted`` unless the stream has finished."""
        return self._writer.messages()

    @property
    def appended(self) -> Appended | None:
        """After the block, where the reply went; ``None`` if this writer appended nothing."""
        return self._writer.appended
