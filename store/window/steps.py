"""The first stage: the rows that must go together, and what stands for the oldest messages."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from store.formats.extras import RETAINS, is_compaction, note
from store.formats.registry import outlasts_a_cut, writable
from store.formats.rules import Links, Rules
from store.formats.translation import compaction_as_text, summary_message
from store.model.message import Message
from store.model.parts import AnyPart, Text, ToolOutput
from store.model.passages import LARGEST_PART, MOST_MESSAGES, SPEAKERS, Source, oldest_searched
from store.model.steps import Log, Place, Placer, Row, Summary, UserText, in_time, steps_backwards

FARTHEST_LINK = 1_000
"""In messages. Without a bound, one link to a missing part would make every window read the whole log."""


def links_in(message: Message) -> list[Links]:
    """The links of a message's parts. They depend only on its origin, so a log has the same steps in every format."""
    origin = writable.get(message.origin or "")
    parts = [part for part in message.content if part.extra is not None or type(part) is AnyPart]
    return list(map(origin.rules.links, parts)) if origin else []


def linked_steps(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """As `steps_backwards`, but a step reaches back to whatever its parts need."""
    steps, looked_at = steps_backwards(rows), deque[list[Row]]()

    def older() -> list[Row] | None:
        return looked_at.popleft() if looked_at else next(steps, None)

    while step := older():
        group, needed = [step], _needed(step, set())
        while needed and _may_reach_past(group) and (before := older()):
            group.append(before)
            # Stop at the step that has the last needed part, and ignore what that step needs in turn. Otherwise a run
            # of programs would become one huge step.
            if needed - {links.name for row in before for links in links_in(row.message)}:
                needed = _needed(before, needed)
            else:
                needed = set()
        if needed:  # The link is broken, and the format's rules will mend the request.
            looked_at.extendleft(reversed(group[1:]))
            group = [step]
        yield [row for linked in reversed(group) for row in linked]


def _needed(step: list[Row], by_later_steps: set[str]) -> set[str]:
    needed = set(by_later_steps)
    for row in reversed(step):
        for links in reversed(links_in(row.message)):
            needed.discard(links.name or "")
            needed.update(links.needs)
    return needed


def _may_reach_past(group: list[list[Row]]) -> bool:
    first = group[-1][0]
    return first.compaction != first.position and group[0][-1].position - first.position < FARTHEST_LINK


class ListedLog:
    """A `Log` of messages that are in no database."""

    def __init__(self, messages: list[Message]) -> None:
        placer = Placer()
        self._rows = [
            placer.place(at, message, message.estimated_tokens(), is_compaction) for at, message in enumerate(messages)
        ]
        self.summary: Summary | None = None
        self.compaction = self._rows[-1].compaction if messages else None
        self.system = list(takewhile(lambda row: row.message.role == "system", self._rows))
        self.start, self.end = len(self.system), len(messages)
        self.pins: Sequence[int] = [at for at, message in enumerate(messages) if outlasts_a_cut(message)]

    def backwards(self, stop: int) -> Iterator[Row]:
        return map(self._rows.__getitem__, reversed(range(self.start, stop)))

    def rows(self, start: int, stop: int) -> list[Row]:
        return self._rows[start:stop]

    def user_texts(self, stop: int, count: int, largest: int) -> list[UserText]:
        turns = [row for row in self._rows[:stop] if row.turn == row.position]
        said = []
        for row in turns[:1] + turns[1:][-count:]:
            texts = [(part.text, part.estimated_tokens()) for part in row.message.content if type(part) is Text]
            if texts := [(text, tokens) for text, tokens in texts if tokens <= largest or row is turns[0]]:
                tokens = sum(tokens + 1 for _, tokens in texts) - 1
                said.append(UserText(row.position, "\n\n".join(text for text, _ in texts), tokens))
        return said

    def said(self, stop: int, only: Collection[int] | None = None) -> list[Source]:
        texts = [
            (row, index, part, tokens)
            for row in self._rows[max(0, stop - MOST_MESSAGES) : stop]
            for index, part in enumerate(row.message.content)
            if type(part) is Text and (tokens := part.estimated_tokens()) <= LARGEST_PART
        ]
        start = oldest_searched((row.position, tokens) for row, _, _, tokens in reversed(texts))
        return [
            Source(0, "", row.position, index, message.role, part.text, "Text", message.name, message.timestamp)
            for row, index, part, _ in texts
            if row.position >= start and (message := row.message).role in SPEAKERS
            if only is None or row.position in only
        ]

    def digests(self, start: int) -> Mapping[int, str]:
        return {}

    def call_name(self, call: Place) -> str:
        return getattr(self._rows[call[0]].message.content[call[1]], "name", "")


class Summaries(msgspec.Struct, frozen=True):
    """What stands for the oldest messages: the host's summary, or a provider's own compaction."""

    ahead: list[tuple[int, list[Row] | Message]]
    """What to send for them, stored or added, each with the position where it stands in the log's order."""
    through: int | None = None
    """The last position that is summarised, and so need not be in the tail."""
    compaction: int | None = None
    """Where the provider's own compaction, or what it retained, begins, if the window starts from one."""

    def needs_opener(self, turn: int) -> bool:
        """Whether the user message at ``turn`` must be added, as no compaction replaces it or has retained it."""
        is_sent = any(at == turn and not isinstance(content, Message) for at, content in self.ahead)
        return not is_sent and (self.compaction is None or turn > self.compaction)


def summaries(log: Log, summary: Summary | None, rules: Rules, cap: int | None) -> Summaries:
    """Use the newest compaction or ``summary``, whichever is later. ``cap`` is `Plan.cap`."""
    compacted = log.compaction if log.start < log.end else None
    row = None if compacted is None or (summary and summary.through >= compacted) else _row(log, compacted)
    retained: list[tuple[int, list[Row] | Message]] = []
    if row is not None:
        alone = replace(row.message, content=[part for part in row.message.content if is_compaction(part)])
        row = replace(row, message=alone, tokens=alone.estimated_tokens(), answers=None)
        start, retained = _retained(log, row, cap)
        if alone.origin == rules.name and "seals" not in rules.refused_at(row.position):
            return Summaries([*retained, (row.position, [row])], start - 1 if start else None, start)
    ahead: list[tuple[int, list[Row] | Message]] = [(summary.through, summary_message(summary.text))] if summary else []
    # A prune makes its window in such a format, and must spare the compaction.
    if row is not None and rules.takes_everything:
        ahead += [*retained, (row.position, [row])]
    elif row is not None and not summary and (retold := _retold(log, row)):
        ahead.append((row.position, retold))
    return Summaries(ahead, summary.through if summary else None)


def _retained(log: Log, compaction: Row, cap: int | None) -> tuple[int, list[tuple[int, list[Row] | Message]]]:
    """Where the messages that a compaction kept begin, and the newest of their steps that fit in ``cap``.

    Those steps outlast a cut with the compaction. Older ones are cut like any other.
    """
    count = note(compaction.message.content[0], RETAINS)
    if type(count) is not int:
        return compaction.position, []
    start, room = max(log.start, compaction.position - count), math.inf if cap is None else cap
    kept: list[tuple[int, list[Row] | Message]] = []
    for step in linked_steps(takewhile(lambda row: row.position >= start, log.backwards(compaction.position))):
        if (room := room - sum(row.tokens for row in step)) < 0:
            break
        kept.append((step[0].position, step))
    return start, kept[::-1]


def _row(log: Log, position: int) -> Row | None:
    return next(iter(log.rows(position, position + 1)), None)


def step_holding(position: int, log: Log) -> list[Row]:
    """The step that holds ``position``. The log is read up to the next reply, since the step may reach that far."""
    reach = 2
    while True:
        rows = log.rows(position, position + reach)
        reply = rows[0].reply
        if reply is None or position + reach >= log.end or rows[-1].reply != reply:
            break
        reach *= 4
    rows = (log.rows(reply, position) if reply is not None and reply < position else []) + rows
    step = next(step for step in steps_backwards(reversed(rows)) if step[0].position <= position)
    if not any(links.name or links.needs for row in step for links in links_in(row.message)):
        return step
    linked = linked_steps(log.backwards(min(log.end, position + FARTHEST_LINK)))
    return next(step for step in linked if step[0].position <= position)


def is_pinned(span: range, log: Log) -> bool:
    return bisect_left(log.pins, span.start) < bisect_left(log.pins, span.stop)


def _retold(log: Log, compaction: Row) -> Message | None:
    """Another provider's compaction as text, where the log lacks the messages that it stands for."""
    if (first := _row(log, log.start)) and (text := compaction_as_text(first.message)):
        return text
    return (
        None if compaction.position and _row(log, compaction.position - 1) else compaction_as_text(compaction.message)
    )


def names_of_late_outputs(step: list[Row], log: Log) -> dict[Place, str]:
    """A late output is quoted under its tool's name, which some formats give only with the call."""
    replies = {row.position for row in step if row.message.role == "assistant"}
    return {
        call: log.call_name(call)
        for row in step
        for index, call in (row.answers or {}).items()
        if not (in_time(row, call) and call[0] in replies)
        and isinstance(output := row.message.content[index], ToolOutput)
        and not output.name
    }
