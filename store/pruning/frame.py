"""What a window holds besides its tail: the system prompt, the tools, a summary, and the turn's opening message."""

import functools
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidArgument
from store.formats.crossing import compaction_as_text, summary_message
from store.formats.registry import as_messages
from store.model.checking import checked
from store.model.estimate import request_tokens
from store.model.log import Row, is_compaction
from store.model.message import Message
from store.model.values import loads
from store.pruning.history import History
from store.pruning.options import Options
from store.pruning.repair import with_content
from store.pruning.step import Step


class Frame:
    def __init__(self, history: History, options: Options, newest: Step | None) -> None:
        self._history, self._options = history, options
        self.system = history.system if options.system is None else self._given_system()
        self.tools: list[Any] = loads(options.tools) if options.tools else []
        self.cost = 0 if options.counter else request_tokens(options.format.name)
        """Of the request itself and its tools."""
        if options.tools:
            self.cost += options.cost(Message("system", options.tools), _neutral(options.tools))
        self.floor = -1
        """The last position that a summary or a compaction stands for."""
        self.compaction: int | None = None
        """Where the provider's own compaction is, if the window starts from one."""
        self._standing: list[tuple[int, Step, bool]] = []
        """Position, step, and whether it is sent even if that position is in the tail."""
        self._find_summary(newest.rows[-1].compaction if newest else None)

    def _given_system(self) -> list[Step]:
        system, log, options = self._options.system, self._history.log, self._options
        if isinstance(system, str):
            message = options.format.system_message(system)
            step = system and self._history.single(
                ("system", system), lambda: Step.added(message, log, options, leading=True)
            )
            return [step] if step else []
        messages = [checked(message, number) for number, message in enumerate(as_messages(system or ()))]
        if any(message.role != "system" for message in messages):
            raise InvalidArgument("system must be text, or messages whose role is system.")
        return [Step.added(message, log, options, leading=True) for message in messages]

    def _find_summary(self, compacted: int | None) -> None:
        history, options, summary = self._history, self._options, self._history.log.summary
        step = None
        if compacted is not None and not (summary and summary.through >= compacted):
            step = history.single(("compaction", compacted), lambda: self._compaction_alone(history.row(compacted)))
        if step and step.rows[0].message.origin == options.format.name:
            self.floor, self.compaction = step.first - 1, step.first
            self._standing.append((step.first, step, False))
            return
        if summary:
            told = history.single(summary, lambda: Step.added(summary_message(summary.text), history.log, options))
            self.floor = summary.through
            self._standing += [(summary.through, told, True)] if told else []
        if step and options.format.takes_everything:  # So a prune spares it too.
            self._standing.append((step.first, step, False))
        elif step and not summary and (told := history.single(("told", step.first), lambda: self._retold(step))):
            self._standing.append((step.first, told, True))

    def _retold(self, compaction: Step) -> Step | None:
        """Another provider's compaction as text, where the log lacks the messages that it stands for."""
        history = self._history
        row = history.first
        if row is None or not (text := compaction_as_text(row.message)):
            is_pruned = history.row(compaction.first - 1) is None
            text = compaction_as_text(compaction.rows[0].message) if is_pruned else None
        return Step.added(text, history.log, self._options) if text else None

    def _compaction_alone(self, row: Row | None) -> Step | None:
        if row is None:
            return None
        alone = with_content(row, [part for part in row.message.content if is_compaction(part)])
        return Step([replace(alone, answers=None)], self._history.log, self._options)

    def pinned(self, start: Step) -> list[Step]:
        """What goes between the system prompt and a tail that begins with ``start``."""
        pins = [(at, step) for at, step, always in self._standing if always or at < start.first]
        turn = start.rows[0].turn
        if turn is not None and turn < start.first and (self.compaction is None or turn > self.compaction):
            opener = self._history.single(turn, lambda: self._opener(turn))
            if opener and all(step.first != turn for _, step in pins):
                pins.insert(sum(at < turn for at, _ in pins), (turn, opener))
        return [step for _, step in pins]

    def _opener(self, position: int) -> Step | None:
        row = self._history.row(position)
        return Step([row], self._history.log, self._options) if row else None


@functools.lru_cache(32)
def _neutral(text: str) -> int:
    return Message("system", text).estimated_tokens()
