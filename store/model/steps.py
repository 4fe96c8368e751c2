"""A message's place in its conversation: its turn, its step, and the call that each output answers.

All of it is worked out once, on append, so that a window need not look back.
"""

import heapq
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from store.model.message import Message
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, is_interim, skips_of
from store.model.passages import Source

Place: TypeAlias = tuple[int, int]
"""Where a part is stored: its message's position, and its index."""

_REF = re.compile(r"m([0-9]{1,9})p([0-9]{1,9})")


def make_ref(position: int, index: int) -> str:
    """The short name of a part in its conversation."""
    return f"m{position}p{index}"


def parse_ref(ref: object) -> Place | None:
    found = _REF.fullmatch(ref.strip()) if isinstance(ref, str) else None
    return (int(found[1]), int(found[2])) if found else None


class OpenCall(msgspec.Struct, frozen=True):
    """A call that has no output yet. Ids and names are only compared, so any one-to-one spelling will do."""

    position: int
    index: int
    reply: int
    """The same for all calls of one reply, and higher for a later reply."""
    call_id: str | None
    name: str

    @property
    def place(self) -> Place:
        return self.position, self.index


_ByReply: TypeAlias = dict[int, dict[OpenCall, None]]
"""For each reply, its calls. Both are in order."""


class Pairing:
    """The open calls of a conversation, taken oldest first."""

    def __init__(self, pending: Iterable[OpenCall] = ()) -> None:
        self._open: _ByReply = {}
        # Most outputs answer the next open call, so this index is built only when an output does not.
        self._index: dict[tuple[str, str], _ByReply] | None = None
        for call in pending:
            self.open(call)

    def open(self, call: OpenCall) -> None:
        for replies in self._holding(call):
            replies.setdefault(call.reply, {})[call] = None

    def answer(self, call_id: str | None, name: str, closes: bool = True, skips: int = 0) -> OpenCall | None:
        """Find an output's call: the first of the `matches` that it does not skip. ``None`` if there is none."""
        call = _first(self._open)
        if skips or (call is not None and (call.call_id != call_id if call_id else call.name != name)):
            call = next(islice(self.matches(call_id, name), skips, None), None)
        if call is not None and closes:
            for replies in self._holding(call):
                del replies[call.reply][call]
                if not replies[call.reply]:
                    del replies[call.reply]
        return call

    def open_calls(self) -> list[OpenCall]:
        return [call for calls in self._open.values() for call in calls]

    def first_of(self, reply: int, count: int) -> list[OpenCall]:
        """The first ``count`` open calls of a reply."""
        return list(islice(self._open[reply], count)) if reply in self._open else []

    def _holding(self, call: OpenCall) -> list[_ByReply]:
        if self._index is None:
            return [self._open]
        by_id = ("id", call.call_id) if call.call_id else ("name without id", call.name)
        return [self._open, self._index.setdefault(("name", call.name), {}), self._index.setdefault(by_id, {})]

    def matches(self, call_id: str | None, name: str) -> Iterator[OpenCall]:
        """The calls that an output could answer: the latest reply's first, and in a reply those with its id first."""
        if self._index is None:
            self._index = {}
            for call in self.open_calls():
                self.open(call)
        keys = [("id", call_id), ("name without id", name)] if call_id else [("name", name)]
        lists = [(call for calls in reversed(self._index.get(key, {}).values()) for call in calls) for key in keys]
        return heapq.merge(*lists, key=lambda call: -call.reply)


def _first(replies: _ByReply | None) -> OpenCall | None:
    """The first call of the latest reply."""
    return next(iter(replies[next(reversed(replies))])) if replies else None


class Summary(msgspec.Struct, frozen=True):
    """The host's text for the messages up to and including position ``through``."""

    text: str
    through: int


class Mark(NamedTuple):
    """What is known of a call while it has no output."""

    status: str
    is_declined: bool = False
    reason: str | None = None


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
    marks: dict[int, Mark] | None = None
    """By the index of each marked call. Only a window reads these."""


class ReadyMessages(msgspec.Struct, frozen=True):
    """The newest messages that are ready for one format, in parallel lists. A `Row` for each would cost too much."""

    positions: Sequence[int] = ()
    messages: Sequence[Message] = ()
    tokens: Sequence[int] = ()
    totals: Sequence[int] = ()
    turns: Sequence[int | None] = ()
    step_starts: Sequence[int | None] = ()


class UserText(msgspec.Struct, frozen=True, order=True, gc=False):
    """The text of a user message that opened a turn."""

    position: int
    text: str
    tokens: int


class Log(Protocol):
    """One version of a conversation."""

    summary: Summary | None
    compaction: int | None
    """The position of the newest message that holds a provider's own summary."""
    start: int
    """The position of the first message after the leading system messages."""
    end: int

    @property
    def system(self) -> list[Row]:
        """The leading system messages."""

    @property
    def pins(self) -> Sequence[int]:
        """The positions of the messages that outlast a cut, in order: those that are pinned, and lasting changes."""

    def backwards(self, stop: int) -> Iterator[Row]:
        """The messages from `start` up to ``stop``, newest first. They are fetched only as far as they are taken."""

    def rows(self, start: int, stop: int) -> list[Row]: ...

    def user_texts(self, stop: int, count: int, largest: int) -> list[UserText]:
        """The first user text, and the last ``count`` before ``stop`` without their parts over ``largest`` tokens."""

    def said(self, stop: int, only: Collection[int] | None = None) -> list[Source]:
        """The user's and the assistant's texts before ``stop``: the newest, or ``only`` those at some positions."""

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
                if call := self._pairing.answer(*self._identity(part), not is_interim(part), skips_of(part)):
                    row.answers = row.answers or {}
                    row.answers[index] = call.position, call.index
            elif type(part) is AnyPart and is_compaction(part):
                row.compaction = position
        if opens_turn:
            row.turn = position
        self.last = row
        return row

    def copy(self) -> "Placer":
        """One that goes on from the same message, for another branch."""
        return Placer(self.last, self._pairing.open_calls(), self.spelled)

    def first_open_calls(self, count: int) -> list[OpenCall]:
        """The first ``count`` open calls of the latest reply."""
        return [] if self.last is None or self.last.reply is None else self._pairing.first_of(self.last.reply, count)

    def skips_to(self, call: Place, output: ToolOutput) -> int | None:
        """How many matches ``output`` must skip to answer ``call``; ``None`` if that is not among them."""
        matches = self._pairing.matches(*self._identity(output))
        return next((skips for skips, match in enumerate(matches) if match.place == call), None)

    def _identity(self, part: ToolCall | ToolOutput) -> tuple[str | None, str]:
        return self.spelled(part.call_id) if part.call_id else None, self.spelled(part.name)


def in_time(row: Row, call: Place) -> bool:
    """Whether an output in ``row`` came before the next reply after ``call``."""
    return row.reply is not None and call[0] >= row.reply


def steps_backwards(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Group rows, given newest first, into steps, newest first. The rows of a step are in order."""
    step: list[Row] = []
    start, answered = 0, math.inf
    for row in rows:
        position, reply = row.position, row.reply
        if step and position < start:  # The message that the step began with was pruned.
            yield step[::-1]
            step = []
        if not step:
            start, answered = position, math.inf
        # The rest of a reply, and an output that came in time, must be sent with the reply's beginning.
        if reply is not None and reply < start:
            answers = row.answers
            if row.message.role == "assistant" or (answers and max(answers.values())[0] >= reply):
                start = reply
        if row.answers:
            answered = min([answered, *(call[0] for call in row.answers.values() if in_time(row, call))])
        # A compaction also replaces the earlier messages of its own reply.
        if row.compaction == position and answered >= position:
            start = position
        step.append(row)
        if position == start:
            yield step[::-1]
            step = []
    if step:
        yield step[::-1]
