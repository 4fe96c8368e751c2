"""Choosing where a window starts."""

import math
from collections.abc import Iterator
from itertools import chain, takewhile

from store.errors import BudgetTooSmall
from store.formats.base import Edit, Piece, opener
from store.model.estimate import text_scale
from store.pruning.frame import Frame
from store.pruning.history import History, Selection
from store.pruning.limits import within_limits
from store.pruning.options import Options
from store.pruning.step import NO_IDS, Step


class Cutter:
    def __init__(self, history: History, options: Options) -> None:
        self._history, self._options = history, options
        self._budget = math.inf if options.budget is None else options.budget
        self._cap = None if options.budget is None else options.budget // 2
        # Running totals are in neutral tokens, and the budget is in the provider's.
        scale = 1 if options.counter else text_scale(options.format.name)
        self._grid = options.slack * (options.budget or 0) / scale
        older = history.backwards()
        newest = next(older, None)
        self._frame = Frame(history, options, newest)
        self._fixed = self._frame.cost + sum(step.form(options).cost for step in self._frame.system)
        self._steps: list[Step] = []
        """Newest first."""
        self._costs: list[int] = []
        """Of the tail that starts at each step, as a cut window would send it."""
        self._masked_to = -1.0
        """Outputs are masked in the steps that end at or before this running total."""
        self._complete = self._walk(chain([newest], older)) if newest else True

    def _walk(self, steps: Iterator[Step]) -> bool:
        """Read steps until the budget is spent. Says whether the history ran out first."""
        options, cap, floor = self._options, self._cap, self._frame.floor
        # Mending the whole request can save a little, so a history that nearly fits is tried whole.
        room = self._budget * 1.03 + 100 - self._fixed
        to_spare = math.inf if options.keep_outputs is None else options.keep_outputs
        cost = 0
        for step in steps:
            if self._steps and step.last <= floor:
                break
            if cost > room and self._steps:
                return False
            cost += step.form(options, cap=cap, mask=step.end <= self._masked_to, changed=True).cost
            self._steps.append(step)
            self._costs.append(cost)
            to_spare -= step.outputs
            if to_spare <= 0 and self._masked_to < 0:
                # Masks move in batches twice as long as the cut's, so that the two often move together.
                batch = 2 * self._grid
                self._masked_to = step.start // batch * batch if batch else step.start
        return True

    def select(self) -> Selection:
        count = len(self._steps)
        if self._complete:
            for cap in (None, self._cap):
                if (whole := self._assemble(count, cap)).tokens <= self._budget:
                    return whole
        for length in self._candidates():
            pinned = sum(step.form(self._options).cost for step in self._frame.pinned(self._steps[length - 1]))
            fits = self._fixed + pinned + self._costs[length - 1] <= self._budget
            if fits and (selection := self._assemble(length, self._cap)).tokens <= self._budget:
                return selection
        return self._squeezed(min(1, count))

    def _candidates(self) -> Iterator[int]:
        """Lengths of the tail, longest first: those on the grid, and if none of them will do, on ever finer ones."""
        steps, room = self._steps, self._budget - self._fixed
        lengths = [length for length in range(len(steps) - 1, 0, -1) if self._costs[length - 1] <= room]
        grid = self._grid
        while lengths and grid >= 1:
            off_grid = []
            for length in lengths:
                if steps[length - 1].start // grid > steps[length].start // grid:
                    yield length
                else:
                    off_grid.append(length)
            lengths, grid = off_grid, grid / 2
        yield from lengths

    def _squeezed(self, length: int) -> Selection:
        """What must be kept, with each part as long as the budget lets it be."""
        best = self._assemble(length, 0, squeeze=True)
        if best.tokens > self._budget:
            raise BudgetTooSmall(self._options.budget or 0, best.tokens)
        low, high = 0, int(self._budget) + 1
        while high - low > max(1, high // 64):
            middle = (low + high) // 2
            if (tried := self._assemble(length, middle, squeeze=True)).tokens <= self._budget:
                best, low = tried, middle
            else:
                high = middle
        return best

    def _assemble(self, length: int, cap: int | None, *, squeeze: bool = False) -> Selection:
        options, frame, stored = self._options, self._frame, self._history.system
        tail = self._steps[:length][::-1]
        pinned = frame.pinned(tail[0]) if tail else []
        pieces: list[Piece] = []
        edits: list[Edit] = []
        for step in frame.system:
            pieces += step.form(options).pieces
            edits += step.form(options).edits
        taken: set[str] = set()
        changed, files = frame.floor >= 0 and frame.compaction is None, 0
        cut, following = (stored[0].first, stored[-1].last + 1) if stored else (0, 0)
        if frame.compaction is not None and frame.compaction > following:
            cut = following = frame.compaction
        for step in chain(pinned, tail):
            if step.first >= 0:
                if step.first != following:
                    cut, changed = step.first, True
                following = step.last + 1
            mask = step.end <= self._masked_to
            form = step.form(options, cap=cap, mask=mask, squeeze=squeeze, changed=changed)
            clashes = NO_IDS
            while form.ids and not (found := form.ids & taken) <= clashes:
                clashes |= found
                form = step.form(options, cap=cap, mask=mask, squeeze=squeeze, changed=changed, taken=clashes)
            taken |= form.ids
            pieces += form.pieces
            edits += form.edits
            changed = changed or form.is_shortened
            files += step.files
        if files:
            pieces = within_limits(pieces, options.format, options.slack, edits)
        if stored or tail or pieces:
            pieces = options.format.finish(pieces, frame.tools, edits) or self._placeholder(edits)
        # The tail too can reach back over the gap that a prune left.
        early = takewhile(lambda step: step.first < cut, tail)
        ahead = [row.position for step in chain(stored, pinned, early) for row in step.rows if 0 <= row.position < cut]
        return Selection(pieces, edits, frame.cost + options.total(pieces), cut, ahead)

    def _placeholder(self, edits: list[Edit]) -> list[Piece]:
        """No provider takes an empty history, which is what a log of empty messages comes to."""
        if self._options.format.takes_everything:
            return []
        edits.append(Edit("opened", None))
        return [opener()]
