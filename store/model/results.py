"""What the repository hands back. Times are in UTC."""

from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import msgspec

from store.model.message import Message
from store.model.parts import ToolCall, ToolOutput

Status: TypeAlias = Literal["pending", "ok", "error", "void"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def as_time(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def as_microseconds(time: datetime) -> int:
    """A time without a zone is local, as everywhere in Python."""
    if time.tzinfo is None:  # No zone can be looked up for datetime.min or datetime.max.
        time = time.astimezone() if MINYEAR < time.year < MAXYEAR else time.replace(tzinfo=UTC)
    return (time - _EPOCH) // _MICROSECOND


class Appended(msgspec.Struct, frozen=True):
    """The result of an append."""

    version: int
    position: int
    """Of the first message appended."""
    replayed: bool = False
    """Whether the key had been used, so that nothing was written this time."""


class Entry(msgspec.Struct, frozen=True):
    """A message with its place in the conversation. Entries are compared by their fields down to ``message``."""

    position: int
    version: int
    """The version that wrote it."""
    created_at: datetime
    tokens: int
    message: Message
    id: str = ""
    """The message's own id, or else one that the store gave it."""
    branches: int = 1
    """How many alternatives there are at its position, itself included."""

    def __eq__(self, other: object) -> bool:
        return _compared(self) == _compared(other) if isinstance(other, Entry) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other


_compared = attrgetter("position", "version", "created_at", "tokens", "message")


class ConversationInfo(msgspec.Struct, frozen=True):
    """A conversation without its messages. One that does not exist has version 0 and no times."""

    id: str
    owner: str | None
    title: str | None
    metadata: dict[str, Any] | None
    version: int
    messages: int
    tokens: int
    created_at: datetime | None
    updated_at: datetime | None


class ToolExchange(msgspec.Struct, frozen=True):
    """A call, with its output once that has come."""

    conversation_id: str
    owner: str | None
    ref: str
    """Names this one call in its conversation, which a call id may not."""
    call: ToolCall
    output: ToolOutput | None
    status: Status
    position: int
    output_position: int | None
    called_at: datetime
    answered_at: datetime | None


class SearchHit(msgspec.Struct, frozen=True):
    """A message that holds all the words searched for."""

    conversation_id: str
    position: int
    snippet: str
