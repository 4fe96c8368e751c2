"""A message's place in its conversation: what is worked out once, on append, so that a window need not look back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from store.model.message import Message
from store.model.pairing import OpenCall, Pairing, Place
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, is_interim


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
    turn: int | None = None
    """The position of the user message that opened the turn."""
    reply: int | None = None
    """The position of the latest reply's first message that has reasoning or a call."""
    compaction: int | None = None
    """The position of the latest message that holds a provider's own summary."""
    ready_for: int | None = None
    """A bit for each format that accepts the step, up to this message, exactly as it is stored."""
    ready_from: int | None = None
    """The position where that step starts. It is set only once all of the step's calls are answered."""
    version: int = 0
    created_at: int = 0
    answers: dict[int, Place] | None = None
    """Maps the index of each output to the place of its call, if it has one."""
    marks: dict[int, str] | None = None
    """Maps the index of each marked call to its status while it has no output. Only a window reads these."""


class ReadyMessages(msgspec.Struct, frozen=True):
    """The newest messages that are ready for one format, in parallel lists. A `Row` for each would cost too much."""

    positions: Sequence[int] = ()
    messages: Sequence[Message] = ()
    tokens: Sequence[int] = ()
    totals: Sequence[int] = ()
    turns: Sequence[int | None] = ()
    step_starts: Sequence[int | None] = ()


class UserText(NamedTuple):
    """The text of a user message that opened a turn."""

    position: int
    text: str
    tokens: int


class Log(Protocol):
    """One version of a conversation."""

    summary: Summary | None
    compaction: int | None
    """The position of the newest message that holds a provider's own summary."""
    system: list[Row]
    """The leading system messages."""
    start: int
    """The position of the first message after those."""
    end: int
    pins: Sequence[int]
    """The positions of the messages that outlast a cut, in order: those that are pinned, and lasting changes."""

    def backwards(self, stop: int) -> Iterator[Row]:
        """The messages from `start` up to ``stop``, newest first. They are fetched only as far as they are taken."""

    def rows(self, start: int, stop: int) -> list[Row]: ...

    def user_texts(self, stop: int, count: int, largest: int) -> list[UserText]:
        """The first user text, and the last ``count`` before ``stop`` without their parts over ``largest`` tokens."""

    def digests(self, start: int) -> Mapping[int, str]:
        """For each reply from ``start`` on that has a record, the digest of the request that it answered."""

    def call_name(self, call: Place) -> str: ...


def reply_of(row: Row) -> int:
    """The `OpenCall.reply` of the calls in ``row``. A call that is not the assistant's is a reply of its own."""
    return row.reply if row.reply is not None and row.message.role == "assistant" else row.position


class Placer:
    """Gives rows to messages that follow ``last``. Of its message, only the role, origin and stop reason count.

    ``spelled`` gives an id or a name as the ``pending`` calls have it.
    """

    def __init__(
        self, last: Row | None = None, pending: Iterable[OpenCall] = (), spelled: Callable[[str], str] = str
    ) -> None:
        self.last, self._pairing, self.spelled = last, Pairing(pending), spelled

    def place(self, position: int, message: Message, tokens: int, is_compaction: Callable[[Part], bool]) -> Row:
        row, speaking = Row(position, message, tokens, tokens), message.role == "assistant"
        if (last := self.last) is not None:
            row.total, row.turn, row.compaction = last.total + tokens, last.turn, last.compaction
            if not speaking or (last.message.role == "assistant" and last.message.stop_reason is None):
                row.reply = last.reply
        opens_turn = message.role == "user"
        for index, part in enumerate(message.content):
            if type(part) is ToolCall or type(part) is Reasoning:
                if speaking and row.reply is None:
                    row.reply = position
                if type(part) is ToolCall:
                    self._pairing.open(OpenCall(position, index, reply_of(row), *self._identity(part)))
            elif type(part) is ToolOutput:
                opens_turn = False
                if (call := self._pairing.answer(*self._identity(part), not is_interim(part))) is not None:
                    row.answers = row.answers or {}
                    row.answers[index] = call.position, call.index
            elif type(part) is AnyPart and is_compaction(part):
                row.compaction = position
        if opens_turn:
            row.turn = position
        self.last = row
        return row

    def first_open_calls(self, count: int) -> list[OpenCall]:
        """The first ``count`` open calls of the latest reply."""
        return [] if self.last is None or self.last.reply is None else self._pairing.first_of(self.last.reply, count)

    def _identity(self, part: ToolCall | ToolOutput) -> tuple[str | None, str]:
        return self.spelled(part.call_id) if part.call_id else None, self.spelled(part.name)
