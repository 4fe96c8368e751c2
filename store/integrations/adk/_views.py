"""Windows of a history that is one agent's view of a session, and so is in no conversation.

For a summary or a recall the view is put in a store in memory, so that both work just as they do on stored rows.
"""

import asyncio
import hashlib
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from store import AsyncConversation, AsyncStore, Message, Policy, Window, fit, formats

_SUMMARIES = "adk-summaries"


class Views:
    def __init__(self) -> None:
        self._memory = AsyncStore(":memory:")

    async def close(self) -> None:
        """An app's plugins are closed with each of its runners, and may serve another."""
        closing, self._memory = self._memory, AsyncStore(":memory:")
        await closing.close()

    @asynccontextmanager
    async def opened(self, view: list[Message]) -> AsyncIterator[AsyncConversation]:
        chat = self._memory.conversation(uuid.uuid4().hex)
        try:
            await chat.append(view)
            yield chat
        finally:
            await chat.delete()

    async def window(self, view: list[Message], policy: Policy, home: AsyncConversation | None, whose: str) -> Window:
        """The summary is kept in the state of ``home``, and holds for as long as the view begins as it did."""
        if policy.summarizer is None or home is None:
            return await asyncio.to_thread(fit, view, policy)
        kept = await home.state.get(_SUMMARIES, whose)
        async with self.opened(view) as chat:
            if kept and kept["digest"] == _digest(view[: kept["through"] + 1]):
                await chat.summarize(kept["text"], through=kept["through"])
            before = await chat.summary()
            window = await chat.prepare(policy)
            if (summary := await chat.summary()) and summary != before:
                kept = {
                    "text": summary.text,
                    "through": summary.through,
                    "digest": _digest(view[: summary.through + 1]),
                }
                await home.state.put(_SUMMARIES, whose, kept)
        return window


def _digest(messages: list[Message]) -> str:
    return hashlib.sha256(msgspec.json.encode(formats.write("gemini", messages), order="sorted")).hexdigest()
