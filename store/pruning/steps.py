"""The first stage, and the only one that reads the log: what a window may be made of."""

from collections.abc import Iterator
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from store.formats.crossing import compaction_as_text, summary_message
from store.formats.extras import is_compaction
from store.formats.rules import Rules
from store.model.log import Log, Placer, Row, Summary
from store.model.message import Message
from store.model.pairing import Place
from store.model.parts import ToolOutput
from store.model.steps import in_time


class ListedLog:
    """A `Log` of messages that are in no database."""

    def __init__(self, messages: list[Message]) -> None:
        placer = Placer()
        self._rows = [placer.place(at, one, one.estimated_tokens(), is_compaction) for at, one in enumerate(messages)]
        self.summary: Summary | None = None
        self.compaction = self._rows[-1].compaction if messages else None
        self.system = list(takewhile(lambda row: row.message.role == "system", self._rows))
        self.start, self.end = len(self.system), len(messages)

    def backwards(self, stop: int) -> Iterator[Row]:
        return map(self._rows.__getitem__, reversed(range(self.start, stop)))

    def row(self, position: int) -> Row | None:
        return self._rows[position]

    def call_name(self, call: Place) -> str:
        return getattr(self._rows[call[0]].message.content[call[1]], "name", "")


class Summaries(msgspec.Struct, frozen=True):
    """What stands for the oldest messages: the host's summary, or a provider's own compaction."""

    ahead: list[tuple[int, list[Row] | Message]]
    """What to send for them, stored or added, each with the position where it stands in the log's order."""
    through: int | None = None
    """The last position that needs no place in the tail."""
    compaction: int | None = None
    """Where the provider's own compaction is, if the window starts from one."""

    def needs_opener(self, turn: int) -> bool:
        """Whether the user message at ``turn`` is neither replaced by a compaction nor sent as one."""
        is_sent = any(at == turn and not isinstance(content, Message) for at, content in self.ahead)
        return not is_sent and (self.compaction is None or turn > self.compaction)


def summaries(log: Log, rules: Rules) -> Summaries:
    """Of the newest compaction and the newest summary, the later one counts."""
    summary, compacted = log.summary, log.compaction if log.start < log.end else None
    row = None if compacted is None or (summary and summary.through >= compacted) else log.row(compacted)
    if row is not None:
        alone = replace(row.message, content=[part for part in row.message.content if is_compaction(part)])
        row = replace(row, message=alone, tokens=alone.estimated_tokens(), answers=None)
        if alone.origin == rules.name:
            return Summaries([(row.position, [row])], row.position - 1 if row.position else None, row.position)
    ahead: list[tuple[int, list[Row] | Message]] = [(summary.through, summary_message(summary.text))] if summary else []
    if row is not None and rules.takes_everything:  # A prune cuts in such a format, and must spare the compaction.
        ahead.append((row.position, [row]))
    elif row is not None and not summary and (retold := _retold(log, row)):
        ahead.append((row.position, retold))
    return Summaries(ahead, summary.through if summary else None)


def _retold(log: Log, compaction: Row) -> Message | None:
    """Another provider's compaction as text, where the log lacks the messages that it stands for."""
    if (first := log.row(log.start)) and (text := compaction_as_text(first.message)):
        return text
    return None if compaction.position and log.row(compaction.position - 1) else compaction_as_text(compaction.message)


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
