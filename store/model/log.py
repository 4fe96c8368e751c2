"""A message's place in its conversation: what is worked out once, on append, so that a window need not look back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import msgspec

from store.model.message import Message
from store.model.pairing import OpenCall, Pairing
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, any_type

ROW_BYTES = 200
"""What a row counts towards `Row.size` besides its envelope and its parts."""


class Summary(msgspec.Struct, frozen=True):
    """The host's text for the messages up to and including position ``through``."""

    text: str
    through: int


class Row(msgspec.Struct, gc=False):
    """A message with its place."""

    position: int
    message: Message
    tokens: int
    """``message.estimated_tokens()`` when it was appended."""
    total: int
    """The tokens of all messages up to and including this one, pruned ones too."""
    turn: int | None
    """The position of the user message that opened the turn."""
    reply: int | None
    """Where the latest reply starts to hold together: at its first message with reasoning or a call."""
    compaction: int | None
    """The position of the latest message that holds a provider's own summary."""
    answers: dict[int, tuple[int, int]] | None = None
    """For the index of each output that has a call: that call's position and index."""
    strict: bool = True
    """False if the message may hold something that strict JSON cannot."""
    version: int = 0
    created_at: int = 0
    size: int = 0
    """About how many bytes it takes as stored."""


class Log(Protocol):
    """One version of a conversation, as a window reads it."""

    @property
    def version(self) -> int: ...

    @property
    def end(self) -> int:
        """The position of the next message."""

    @property
    def summary(self) -> Summary | None: ...

    def opening(self) -> list[Row]:
        """The leading system messages, and the first message after them."""

    def backwards(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        """The rows from ``start`` up to ``stop``, newest first, fetched only as far as they are taken."""

    def row(self, position: int) -> Row | None: ...


def is_compaction(part: Part) -> bool:
    """Whether ``part`` is a provider's summary of all that came before it. One with no content is a failed one."""
    return (
        isinstance(part, AnyPart)
        and any_type(part) == "compaction"
        and bool(part.value.get("content") or part.value.get("encrypted_content"))
    )


def reply_of(row: Row) -> int:
    """The `OpenCall.reply` of the calls in ``row``. A call that is not the assistant's is a reply of its own."""
    return row.reply if row.reply is not None and row.message.role == "assistant" else row.position


class Placer:
    """Gives rows to messages that follow ``last``. Of that row's message, only the role and stop reason are read.

    ``spelled`` gives an id or a name as the ``pending`` calls have it.
    """

    def __init__(
        self, last: Row | None = None, pending: Iterable[OpenCall] = (), spelled: Callable[[str], str] = str
    ) -> None:
        self._spelled = spelled
        self._last = last or Row(-1, Message("system"), 0, 0, None, None, None)
        self._pairing = Pairing(pending)

    def place(self, position: int, message: Message, tokens: int) -> Row:
        last = self._last
        row = Row(position, message, tokens, last.total + tokens, last.turn, last.reply, last.compaction)
        speaking = message.role == "assistant"
        if speaking and (last.message.role != "assistant" or last.message.stop_reason is not None):
            row.reply = None
        opens_turn = message.role == "user"
        for index, part in enumerate(message.content):
            if isinstance(part, (ToolCall, Reasoning)):
                if speaking and row.reply is None:
                    row.reply = position
                if isinstance(part, ToolCall):
                    self._pairing.open(OpenCall(position, index, reply_of(row), *self._identity(part)))
            elif isinstance(part, ToolOutput):
                opens_turn = False
                if (call := self._pairing.answer(*self._identity(part))) is not None:
                    row.answers = row.answers or {}
                    row.answers[index] = call.position, call.index
            elif isinstance(part, AnyPart) and is_compaction(part):
                row.compaction = position
        if opens_turn:
            row.turn = position
        self._last = row
        return row

    def _identity(self, part: ToolCall | ToolOutput) -> tuple[str | None, str]:
        return self._spelled(part.call_id) if part.call_id else None, self._spelled(part.name)


def placed(messages: Iterable[Message]) -> list[Row]:
    """The rows that ``messages`` would have as a conversation of their own."""
    placer = Placer()
    return [placer.place(position, message, message.estimated_tokens()) for position, message in enumerate(messages)]
