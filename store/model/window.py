"""What a caller gets for a budget."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from store.model.message import Message
from store.model.record import ReplyRecord
from store.model.sent import Edit, SentMessage
from store.model.values import copied


class Origin(msgspec.Struct, frozen=True):
    """What a window was made from, beyond what its record says."""

    conversation_id: str | None = None
    write_mark: int | None = None
    last_nonce: int | None = None
    """Identifies the newest message, so that an append can check that a reply follows the history that it answered."""
    stored_prompts: frozenset[str] = frozenset()
    answered_by: str | None = None
    created_at: int | None = None
    """Distinguishes the conversation from a later one with the same id."""
    system: list[Message] | None = None
    tools: str | None = None
    pins: Sequence[int] = ()
    gap: range = range(0)
    """The positions between the summary and the tail."""


@dataclass(frozen=True)
class Window:
    """History that fits a budget. The caller may change any of it, since it shares nothing with the store."""

    request: dict[str, Any] = field(repr=False)
    """The history keys of a request, ready for ``**``."""
    tokens: int
    cut: int
    """The position where the unbroken tail starts; 0 when nothing is left out."""
    edits: list[Edit]
    version: int
    """The version of the conversation that was read: pass it to ``append(expect=...)``."""
    _sent: list[SentMessage] = field(repr=False, compare=False)
    _record: ReplyRecord = field(repr=False, compare=False)
    _origin: Origin = field(repr=False, compare=False)
    exact: bool = True
    """From `Conversation.seen`: whether this is the very request that was sent."""

    @functools.cached_property
    def messages(self) -> list[Message]:
        """What ``request`` was written from."""
        return [copied(one.message) for one in self._sent]

    @property
    def positions(self) -> list[int | None]:
        """For each of ``messages``, the stored message that it comes from; ``None`` for one that the window added."""
        return [one.position for one in self._sent]

    @property
    def costs(self) -> list[int]:
        """For each of ``messages``, its share of ``tokens``, before any correction by reported usage."""
        return [one.cost or 0 for one in self._sent]
