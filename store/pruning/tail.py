"""Walking back from the newest message until the budget is spent, with each step repaired, shortened and counted."""

import math
from bisect import bisect_left
from collections.abc import Set as AbstractSet

import msgspec

from store.model.message import Message
from store.model.steps import Log, Row
from store.pruning.cut import Cut, masked_through
from store.pruning.direct import Direct
from store.pruning.linking import linked_steps
from store.pruning.options import Options
from store.pruning.repair import repaired
from store.pruning.shorten import OUTPUTS, OUTPUTS_AND_REPLIES, Shortening, shortened
from store.pruning.steps import names_of_late_outputs
from store.pruning.translate import SentStep, after_change, translated


class SizedStep(msgspec.Struct, frozen=True, gc=False):
    whole: SentStep
    how: Shortening
    sent: SentStep
    """``whole``, shortened as ``how`` says."""


class Tail(msgspec.Struct, frozen=True):
    """The newest steps. Both lists are newest first."""

    cuts: list[Cut]
    """One for each step."""
    slow: list[SizedStep]
    """The steps that did not take the direct path."""
    is_all: bool
    """Whether the history ran out before the budget did."""


def newest_steps(log: Log, direct: Direct, oldest: int, room: float, options: Options) -> Tail:
    cuts: list[Cut] = []
    slow: list[SizedStep] = []
    stop, cost, masked_to = log.end, 0, None
    to_spare = math.inf if options.settings.keep_outputs is None else options.settings.keep_outputs
    # The newest step is sent even if a summary stands for it.
    while stop > (oldest if cuts else log.start):
        if cuts and cost > room:
            return Tail(cuts, slow, False)
        if found := _direct_cuts(direct, stop, oldest, cost, room, options):
            cuts += found
        elif (rows := next(linked_steps(log.backwards(stop)), None)) and (
            not cuts or _goes_on(rows, stop, oldest, options)
        ):
            # Keep the newest reply whole if possible. Shorten older replies, so that one cannot fill the window.
            kinds = OUTPUTS_AND_REPLIES if cuts else OUTPUTS
            how = Shortening(options.cap, kinds, mask=masked_to is not None and rows[-1].total <= masked_to)
            how = Shortening() if any(rows[0].position <= pin <= rows[-1].position for pin in log.pins) else how
            slow.append(step := sized(whole_step(rows, log, options), how, options))
            cost += after_change(step.sent, options).cost
            cuts.append(Cut(rows[0].position, rows[0].total - rows[0].tokens, rows[0].turn, cost))
            to_spare -= step.whole.outputs
            if to_spare <= 0 and masked_to is None:
                masked_to = masked_through(cuts[-1].total, options.grid)
        else:
            break
        stop, cost = cuts[-1].position, cuts[-1].cost
    return Tail(cuts, slow, True)


def _goes_on(step: list[Row], stop: int, oldest: int, options: Options) -> bool:
    """Whether the tail may extend back to ``step``.

    Under a policy, the tail stops at the gap that a prune left. What the prune spared is sent as pins or earlier words.
    """
    return step[-1].position >= oldest and not (options.is_policy and step[-1].position + 1 < stop)


def _direct_cuts(direct: Direct, stop: int, oldest: int, cost: int, room: float, options: Options) -> list[Cut]:
    """The cuts before ``stop``, for as long as the steps are ready and need no shortening."""
    ready, before, if_cut = direct.ready, direct.costs_before, direct.costs_before_if_cut
    positions, cap, cuts = ready.positions, math.inf if options.cap is None else options.cap, []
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


def whole_step(step: list[Row] | Message, log: Log, options: Options) -> SentStep:
    names = {} if isinstance(step, Message) else names_of_late_outputs(step, log)
    return translated(repaired(step, names, options), options)


def sized(whole: SentStep, how: Shortening, options: Options, taken: AbstractSet[str] = frozenset()) -> SizedStep:
    """``taken`` are the call ids of earlier steps."""
    stays_whole = not how.mask and (how.cap is None or whole.cost <= how.cap)
    if whole.source is None or (stays_whole and not taken):
        return SizedStep(whole, how, whole)
    step = whole.source if stays_whole else shortened(whole.source, how, options)
    return SizedStep(whole, how, translated(step, options, taken))
