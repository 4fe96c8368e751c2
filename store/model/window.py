"""What a caller gets for a budget."""

import functools
from dataclasses import dataclass, field
from typing import Any

from store.model.message import Message
from store.model.sent import Edit, SentMessage
from store.model.values import copied


@dataclass(frozen=True)
class Window:
    """History that fits a budget. All of it is the caller's to change."""

    request: dict[str, Any] = field(repr=False)
    """The history keys of a request, ready for ``**``."""
    tokens: int
    cut: int
    """The position where the unbroken tail starts; 0 when nothing is left out."""
    edits: list[Edit]
    version: int
    """The version of the conversation that was read: pass it to ``append(expect=...)``."""
    _sent: list[SentMessage] = field(repr=False, compare=False)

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
        """For each of ``messages``, its share of ``tokens``."""
        return [one.cost or 0 for one in self._sent]
