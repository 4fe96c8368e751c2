"""Running the stages in order, until a history fits."""

import functools
import math
from itertools import takewhile

from store.errors import BudgetTooSmall
from store.model.excerpts import largest_that_fits
from store.model.log import Log, ReadyMessages, Row
from store.model.message import Message
from store.model.steps import steps_backwards
from store.pruning.cut import Cut, best_first
from store.pruning.direct import Direct, direct_of
from store.pruning.options import Options
from store.pruning.repair import repaired
from store.pruning.request import History, joined
from store.pruning.resuming import resumed
from store.pruning.shorten import EVERYTHING, Shortening
from store.pruning.steps import summaries
from store.pruning.tail import SizedStep, Tail, newest_steps, sized, whole_step
from store.pruning.translate import SentStep, translated

_WHOLE = Shortening()


def history_of(log: Log, ready: ReadyMessages, options: Options) -> History:
    """The whole history if it fits, or else the longest tail that does, or else the least that must be kept."""
    budget = math.inf if options.budget is None else options.budget
    summarised, direct = summaries(log, options.format.rules, options.cap), direct_of(ready, options)
    prompt: list[list[Row] | Message] = [[row] for row in log.system] if options.system is None else [*options.system]
    system = [translated(repaired(one, {}, options, leads=True), options) for one in prompt]
    fixed = options.fixed_cost + sum(step.cost for step in system)
    tail = newest_steps(log, direct, summarised.through, options.reach - fixed, options)
    standing = [(position, whole_step(content, log, options)) for position, content in summarised.ahead]

    @functools.cache  # Many of the possible cuts fall in one turn.
    def opener(turn: int) -> list[SentStep]:
        return direct.between(turn, turn + 1) or ([whole_step([row], log, options)] if (row := log.row(turn)) else [])

    def ahead_of(cut: Cut) -> list[SizedStep]:
        """What goes between the system prompt and a tail that begins at ``cut``."""
        ahead = [(at, step) for at, step in standing if not step.span or at < cut.position]
        if (turn := cut.turn) is not None and summarised.needs_opener(turn) and turn < cut.position:
            place = sum(at < turn for at, _ in ahead)
            ahead[place:place] = [(turn, step) for step in opener(turn)]
        return [sized(step, _WHOLE, options) for _, step in ahead]

    def attempt(steps: list[SizedStep]) -> History:
        return joined(log.system, system, _with_unique_ids(steps, log, options), summarised, options)

    if tail.is_all:
        steps = ahead_of(tail.cuts[-1]) + _since(tail.cuts[-1], tail, direct, log) if tail.cuts else []
        uncapped = [sized(step.whole, Shortening(mask=step.how.mask), options) for step in steps]
        for tried in (uncapped, steps):
            if (history := attempt(tried)).tokens <= budget:
                return history
    for cut in best_first(tail.cuts, budget - fixed, options.grid):
        ahead = ahead_of(cut)
        fits = fixed + sum(step.sent.cost for step in ahead) + cut.cost <= budget
        if fits and (history := attempt(ahead + _since(cut, tail, direct, log))).tokens <= budget:
            return history
    least = [step.whole for cut in tail.cuts[:1] for step in ahead_of(cut) + _since(cut, tail, direct, log)]
    least = [slow for step in least for slow in _on_the_slow_path(step, log, options)]

    def squeezed(cap: int) -> History:
        return attempt([sized(step, Shortening(cap, EVERYTHING), options) for step in least])

    if (needed := squeezed(0).tokens) > budget:
        raise BudgetTooSmall(int(budget), needed)
    return largest_that_fits(squeezed, lambda history: history.tokens <= budget, int(budget) + 1)


def _since(cut: Cut, tail: Tail, direct: Direct, log: Log) -> list[SizedStep]:
    """The steps from ``cut`` on, oldest first. Whatever lies between the slow ones is direct."""
    steps, start = [], cut.position
    for slow in reversed(tail.slow):
        if slow.whole.span.start >= start:
            steps += [*(SizedStep(one, _WHOLE, one) for one in direct.between(start, slow.whole.span.start)), slow]
            start = slow.whole.span.stop
    return steps + [SizedStep(one, _WHOLE, one) for one in direct.between(start, log.end)]


def _on_the_slow_path(step: SentStep, log: Log, options: Options) -> list[SentStep]:
    """Direct steps have to take the slow path after all if they must be shortened, or be given other ids."""
    if step.source is not None:
        return [step]
    rows = takewhile(lambda row: row.position in step.span, log.backwards(step.span.stop))
    return [whole_step(one, log, options) for one in steps_backwards(rows)][::-1]


def _with_unique_ids(steps: list[SizedStep], log: Log, options: Options) -> list[SentStep]:
    """A step that repeats a call id of an earlier one is translated again, knowing which ids are taken."""
    taken: set[str] = set()
    sent: list[SentStep] = []
    rules, waiting = options.format.rules, steps[::-1]
    while waiting:
        step = waiting.pop()
        one, ids = step.sent, step.sent.call_ids
        if len(set(ids)) < len(ids) or not taken.isdisjoint(ids):
            if one.source is not None:
                one = sized(step.whole, step.how, options, taken).sent
            elif not all(rules.takes_everything or rules.reuses_ids(each.message) for each in one.messages):
                waiting += [SizedStep(slow, _WHOLE, slow) for slow in _on_the_slow_path(one, log, options)][::-1]
                continue
        taken.update(one.call_ids)
        sent.append(one)
    return resumed(sent, options)
