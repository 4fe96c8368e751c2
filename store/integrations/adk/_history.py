"""Reading a session's events. A rewind sets rows aside as a branch, while ADK expects them to stay in the list."""

from collections.abc import AsyncIterator
from contextlib import suppress

from msgspec.structs import replace

from store import AsyncConversation, Message, NotFound
from store.integrations.adk._events import EVENT, is_event

_SET_ASIDE = "adk_set_aside"


async def newest_first(chat: AsyncConversation, page: int | None = None) -> AsyncIterator[Message]:
    """The messages of all events, rewound ones too. With no ``page``, the path is read at once."""
    stop = None
    while entries := await chat.entries(stop=stop, last=page):
        waiting: list[Message | str] = [entry.message for entry in entries if is_event(entry.message)]
        while waiting:
            if isinstance(message := waiting.pop(), str):
                with suppress(NotFound):  # The host has removed that branch.
                    waiting.append((await chat.entry(message)).message)
            elif is_event(message):
                yield message
                waiting += (message.metadata or {}).get(_SET_ASIDE, ())
        if page is None or len(entries) < page:
            return
        stop, page = entries[0].position, 2 * page


async def newest(chat: AsyncConversation) -> Message | None:
    async for message in newest_first(chat, 1):
        return message
    return None


def time_of(message: Message) -> float:
    return float((message.metadata or {})[EVENT]["timestamp"])


async def as_a_branch(chat: AsyncConversation, rewind: Message, invocation: str) -> tuple[int | None, Message]:
    """Where a rewind goes, and its message with the ids of the events that it sets aside.

    The position is ``None`` if the invocation does not begin on the current path, as when it is rewound already.
    """
    first = None
    async for message in newest_first(chat):
        first = message.id if (message.metadata or {})[EVENT].get("invocationId") == invocation else first
    path = [entry for entry in await chat.entries() if is_event(entry.message)]
    if first not in (ids := [entry.id for entry in path]):
        return None, rewind
    at = ids.index(first)
    return path[at].position, replace(rewind, metadata={**(rewind.metadata or {}), _SET_ASIDE: ids[at:]})
