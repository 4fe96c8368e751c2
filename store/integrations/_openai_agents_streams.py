"""Drafts for the OpenAI Agents SDK, whose hooks never see a stream's events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from store import AsyncConversation, AsyncReply, Window
from store.integrations._openai_agents_items import FORMAT

if TYPE_CHECKING:
    from agents import RunResultStreaming, StreamEvent

_ENDS = ("response.completed", "response.incomplete")


class Drafts:
    """The run goes on while its reader lags, so only the events of the reply that is still arriving make a draft."""

    def __init__(self) -> None:
        self._reply: AsyncReply | None = None
        self._lock = asyncio.Lock()
        self._run: object = None
        self._replies_ended = 0

    async def events(
        self, result: "RunResultStreaming", chat: AsyncConversation, window: Callable[[], Window | None]
    ) -> AsyncIterator["StreamEvent"]:
        replies_read = 0
        stream: Any = result.stream_events()
        try:
            async for event in stream:
                if event.type == "raw_response_event" and event.data.type in _ENDS:
                    replies_read += 1
                elif event.type == "raw_response_event":
                    async with self._lock:
                        if replies_read == (self._replies_ended if self._run is result.context_wrapper else 0):
                            await self._add(event.data, chat, window())
                yield event
        except BaseException:
            result.cancel()  # Closing the stream would wait for the run to end.
            raise
        finally:
            async with self._lock:
                reply, self._reply, self._run = self._reply, None, None
                if reply:  # It broke off, and the runner keeps nothing of it.
                    await reply.__aexit__(GeneratorExit)
            await stream.aclose()

    async def _add(self, event: Any, chat: AsyncConversation, window: Window | None) -> None:
        if event.type == "response.created":  # The runner may be trying again after a failure.
            await self._discard()
        self._reply = self._reply or await chat.replying(FORMAT, window=window).__aenter__()
        await self._reply.add(event)

    async def _discard(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply.discard()
            await reply.__aexit__(None)

    async def end_reply(self, run: object) -> None:
        """The runner has the whole reply, and will save it. Raises `Conflict` if another has interrupted it."""
        async with self._lock:
            self._replies_ended, self._run = self._replies_ended + 1 if run is self._run else 1, run
            await self._discard()
