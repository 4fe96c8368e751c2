"""A message on its way into a request, and the ways in which it can come to differ from the log."""

from typing import Literal, TypeAlias

import msgspec

from store.model.message import Message
from store.model.pairing import Place
from store.model.parts import Part

EditKind: TypeAlias = Literal[
    "stand-in", "late", "orphan", "id", "moved", "joined", "mended", "dropped", "described", "encoding", "masked",
    "shortened", "unbound", "over-limit", "cache-mark", "opened", "bridged", "earlier-words", "ceiling", "gap",
]  # fmt: skip


class Edit(msgspec.Struct, frozen=True):
    """One way in which a window differs from the log."""

    kind: EditKind
    position: int | None
    """The stored message that it concerns; ``None`` for one that the window added."""
    call_id: str | None = None
    """The id as stored."""


class SentMessage(msgspec.Struct, frozen=True, gc=False):
    """A message as it is sent."""

    position: int | None
    """The stored message that it comes from; ``None`` for one that the window added."""
    message: Message
    answers: dict[int, Place] | None = None
    """Maps the index of each output to the place of its call, if it has one."""
    tokens: int | None = None
    """``message.estimated_tokens()``, for as long as the message is as it was stored."""
    cost: int | None = None
    """Its share of the budget, once that has been counted."""

    def holding(self, content: list[Part]) -> "SentMessage":
        """The same message with other content, which is yet to be counted."""
        return SentMessage(self.position, msgspec.structs.replace(self.message, content=content), self.answers)


OPENING_WORDS = "[The conversation begins here.]"


def opener(edits: list[Edit]) -> SentMessage:
    """A user message to put first, for a provider that refuses to begin with the next message."""
    edits.append(Edit("opened", None))
    return SentMessage(None, Message("user", OPENING_WORDS))
