"""Walking back from the newest message until the budget is spent, and ranking the places to cut."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from itertools import pairwise

import msgspec

from store.model.message import Message
from store.model.steps import Log, Row
from store.model.window import Plan
from store.window.policy import Policy
from store.window.ready import Direct
from store.window.repairs import SentStep, after_change, repaired, translated
from store.window.shortening import OUTPUTS, OUTPUTS_AND_REPLIES, WHOLE, Shortening, shortened
from store.window.steps import is_pinned, linked_steps, names_of_late_outputs


class Cut(msgspec.Struct, frozen=True, gc=False):
    """A place where the tail could begin."""

    position: int
    total: int
    """The log's running total of tokens before it."""
    turn: int | None
    """The position of the user message that opened its turn."""
    cost: int
    """The cost of the tail that begins here."""
    outputs: int = 0
    """How many its step has. They are counted only where outputs are masked."""


def grid_of(plan: Plan, policy: Policy) -> float:
    """How far the cut moves at a time, in the tokens of the log's running total."""
    return policy.settings.slack * (plan.room or 0) / (1 if policy.counter else policy.rules.rates.text)


def best_first(cuts: list[Cut], room: float, grid: float) -> Iterator[Cut]:
    """Those of ``cuts``, given newest first, that fit in ``room`` and leave something out.

    A tail should begin where the running total crosses a multiple of ``grid``, since such a place stays the same as
    the log grows, and so does the prompt cache. If none of those will do, the grid is halved.
    """
    untried = [(cut, older) for older, cut in pairwise(reversed(cuts)) if cut.cost <= room]
    while untried and grid >= 1:
        yield from (cut for cut, older in untried if cut.total // grid > older.total // grid)
        untried, grid = [(cut, older) for cut, older in untried if cut.total // grid == older.total // grid], grid / 2
    yield from (cut for cut, _ in untried)


def moved_by_slack(cuts: list[Cut], room: float, goal: float) -> Iterator[Cut]:
    """The shortest tail that costs at least ``goal``, and then shorter ones.

    This needs no grid, because the reply's record will keep the cut in place.
    """
    fitting = [cut for cut in cuts[:-1] if cut.cost <= room]
    return reversed(fitting[: sum(cut.cost < goal for cut in fitting) + 1])


def masked_through(total: int, grid: float) -> float:
    """The running total up to which outputs are masked, if those from ``total`` on must be spared.

    Masks move in batches twice as long as the cut's, so that the two often move together.
    """
    return total // (2 * grid) * (2 * grid) if grid else total


class SizedStep(msgspec.Struct, frozen=True, gc=False):
    whole: SentStep
    how: Shortening
    sent: SentStep
    """``whole``, shortened as ``how`` says."""


def as_it_is(step: SentStep) -> SizedStep:
    return SizedStep(step, WHOLE, step)


class Tail(msgspec.Struct, frozen=True):
    """The newest steps. Both lists are newest first."""

    cuts: list[Cut]
    """One for each step."""
    slow: list[SizedStep]
    """The steps that did not take the direct path."""
    is_all: bool
    """Whether the history ran out before the budget did."""
    oldest: int
    """The position before which the history was taken to run out."""
    masked_to: float
    """The running total up to which outputs are masked."""

    def index(self, position: int) -> int:
        """Which of the cuts is at ``position``."""
        return bisect_left(self.cuts, -position, key=lambda cut: -cut.position)


def newest_steps(log: Log, direct: Direct, plan: Plan, policy: Policy, *, oldest: int, room: float) -> Tail:
    cuts: list[Cut] = []
    slow: list[SizedStep] = []
    stop, cost, masked_to = log.end, 0, None
    to_spare = math.inf if policy.settings.keep_outputs is None else policy.settings.keep_outputs
    # The newest step is sent even if a summary stands for it.
    while stop > (oldest if cuts else log.start):
        if cuts and cost > room:
            return Tail(cuts, slow, False, oldest, masked_to or 0)
        if direct_cuts := _direct_cuts(direct, range(oldest, stop), cost, room, plan):
            cuts += direct_cuts
        elif (rows := next(linked_steps(log.backwards(stop)), None)) and (not cuts or _goes_on(rows, stop, oldest)):
            # Keep the newest reply whole if possible. Shorten older replies, so that one cannot fill the window.
            kinds = OUTPUTS_AND_REPLIES if cuts else OUTPUTS
            how = Shortening(plan.cap, kinds, mask=masked_to is not None and rows[-1].total <= masked_to)
            how = WHOLE if is_pinned(range(rows[0].position, rows[-1].position + 1), log) else how
            slow.append(step := sized(whole_step(rows, log, policy), how, policy))
            cost += after_change(step.sent, policy).cost
            cuts.append(Cut(rows[0].position, rows[0].total - rows[0].tokens, rows[0].turn, cost, step.whole.outputs))
            to_spare -= step.whole.outputs
            if to_spare <= 0 and masked_to is None:
                masked_to = masked_through(cuts[-1].total, grid_of(plan, policy))
        else:
            break
        stop, cost = cuts[-1].position, cuts[-1].cost
    return Tail(cuts, slow, True, oldest, masked_to or 0)


def continued(newer: Tail, older: Tail, plan: Plan, policy: Policy, *, oldest: int, room: float) -> Tail | None:
    """What `newest_steps` would give, from the walk of a shorter log and a walk back to that one's newest step.

    Only the steps of ``newer`` are in it. It is ``None`` if older steps would have to be read or sized again.
    """
    joint, cuts = older.cuts[0], list(newer.cuts)
    if not cuts or cuts[-1].position != joint.position or joint.position < oldest:
        return None
    added = cuts[-1].cost - joint.cost
    is_all = older.is_all and older.oldest <= oldest
    for cut in older.cuts[1:]:
        if cuts[-1].position <= oldest or cuts[-1].cost > room:
            break
        cuts.append(Cut(cut.position, cut.total, cut.turn, cut.cost + added, cut.outputs))
    if cuts[-1].position <= oldest or cuts[-1].cost > room:
        is_all = cuts[-1].position <= oldest
    elif not is_all:
        return None
    masked_to: float = 0
    if (to_spare := policy.settings.keep_outputs) is not None:
        last_spared = next((cut for cut in cuts if (to_spare := to_spare - cut.outputs) <= 0), None)
        masked_to = masked_through(last_spared.total, grid_of(plan, policy)) if last_spared else 0
    return Tail(cuts, newer.slow, is_all, oldest, masked_to) if masked_to == older.masked_to else None


def _goes_on(step: list[Row], stop: int, oldest: int) -> bool:
    """Whether the tail may extend back to ``step``.

    The tail stops at the gap that a prune left. What the prune spared is sent as pins or earlier words.
    """
    return step[-1].position >= oldest and step[-1].position + 1 >= stop


def _direct_cuts(direct: Direct, span: range, cost: int, room: float, plan: Plan) -> list[Cut]:
    """The cuts back from the end of ``span``, for as long as the steps are ready and need no shortening."""
    oldest, stop = span.start, span.stop
    ready, before, if_cut = direct.ready, direct.costs_before, direct.costs_before_if_cut
    positions, cap, cuts = ready.positions, math.inf if plan.cap is None else plan.cap, []
    end, starts, totals, tokens = bisect_left(positions, stop), ready.step_starts, ready.totals, ready.tokens
    while end and positions[end - 1] == stop - 1 >= oldest and (start := starts[end - 1]) is not None:
        at = end - (stop - start)
        if at < 0 or positions[at] != start or before[end] - before[at] > cap:
            break
        cost += if_cut[end] - if_cut[at]
        cuts.append(Cut(start, totals[at] - tokens[at], ready.turns[at], cost))
        if cost > room:
            break
        end, stop = at, start
    return cuts


def whole_step(step: list[Row] | Message, log: Log, policy: Policy) -> SentStep:
    names = {} if isinstance(step, Message) else names_of_late_outputs(step, log)
    return translated(repaired(step, names, policy), policy)


def sized(whole: SentStep, how: Shortening, policy: Policy, taken: AbstractSet[str] = frozenset()) -> SizedStep:
    """``taken`` are the call ids of earlier steps."""
    stays_whole = not how.mask and (how.cap is None or whole.cost <= how.cap)
    if whole.source is None or (stays_whole and not taken):
        return SizedStep(whole, how, whole)
    step = whole.source if stays_whole else shortened(whole.source, how, policy)
    return SizedStep(whole, how, translated(step, policy, taken))
