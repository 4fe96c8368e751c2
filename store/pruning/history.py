"""A log seen as steps, with what an earlier window of the same conversation has already worked out."""

from collections.abc import Callable, Iterator

import msgspec

from store.formats.base import Edit, Piece
from store.model.log import Log, Row
from store.model.steps import steps_backwards
from store.pruning.options import Options
from store.pruning.step import Step


class Selection(msgspec.Struct):
    pieces: list[Piece]
    edits: list[Edit]
    tokens: int
    cut: int
    ahead: list[int]
    """The positions that are kept although they lie before the cut."""


class Memo(msgspec.Struct, frozen=True):
    """What one window leaves for the next. It holds for one format, and only until a message is removed."""

    end: int = -1
    steps: list[Step] = []
    """Newest first, with no gap."""
    system: list[Step] = []
    first: Row | None = None
    """The first message after the leading system messages."""
    singles: dict[object, Step | None] = {}
    asked: object = None
    chosen: Selection | None = None
    """The last window, which serves again while ``asked`` and the end of the log are the same."""


class History:
    def __init__(self, log: Log, options: Options, memo: Memo) -> None:
        self.log, self._options, self._memo = log, options, memo
        self._steps: list[Step] = []
        self._singles: dict[object, Step | None] = {}
        self.system, self.first = memo.system, memo.first
        if self.first is None:
            opening = log.opening()
            self.first = opening.pop() if opening and opening[-1].message.role != "system" else None
            self.system = [Step([row], log, options, leading=True) for row in opening]

    def backwards(self) -> Iterator[Step]:
        """The steps after the leading system messages, newest first."""
        for step in self._backwards() if self.first else ():
            self._steps.append(step)
            yield step

    def _backwards(self) -> Iterator[Step]:
        start = self.system[-1].last + 1 if self.system else 0
        known = self._memo.steps
        if self._memo.end != self.log.end:
            # New messages can still join the steps from the latest reply on.
            reply = known[0].rows[-1].reply if known else None
            settled = next((at for at, step in enumerate(known) if reply is None or step.last < reply), len(known))
            known = known[settled:]
            yield from self._read(known[0].last + 1 if known else start, None)
        yield from known
        if known and known[-1].first > start:
            yield from self._read(start, known[-1].first)

    def _read(self, start: int, stop: int | None) -> Iterator[Step]:
        return (Step(rows, self.log, self._options) for rows in steps_backwards(self.log.backwards(start, stop)))

    def single(self, key: object, make: Callable[[], Step | None]) -> Step | None:
        """A step that is sent on its own, ahead of the tail."""
        if key not in self._singles:
            self._singles[key] = self._memo.singles[key] if key in self._memo.singles else make()
        return self._singles[key]

    def row(self, position: int) -> Row | None:
        for step in reversed(self._steps):
            if step.last >= position:
                if step.first <= position:
                    return next((row for row in step.rows if row.position == position), None)
                break
        return self.first if self.first and self.first.position == position else self.log.row(position)

    def memo(self, asked: object, chosen: Selection) -> Memo:
        return Memo(self.log.end, self._steps, self.system, self.first, self._singles, asked, chosen)
