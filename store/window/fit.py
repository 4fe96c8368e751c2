"""Running the stages in order, to follow the last plan or to find a history that fits, and making its window."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Unpack

import msgspec
from msgspec.structs import replace

from store.errors import BudgetTooSmall
from store.model.message import Message
from store.model.steps import Log, ReadyMessages, Row, Summary
from store.model.text import largest_that_fits
from store.model.validation import checked_messages
from store.model.window import NO_PLAN, Edit, Plan, Quote, ReplyRecord, Window
from store.window.policy import Policy, PolicyOptions, policy_of
from store.window.preamble import Preamble
from store.window.quotes import Quotation, Quoter
from store.window.ready import direct_of, on_the_slow_path
from store.window.repairs import SentStep, repaired, translated
from store.window.request import RequestBuilder
from store.window.shortening import EVERYTHING, OUTPUTS_AND_REPLIES, WHOLE, Shortening
from store.window.steps import ListedLog, is_pinned, summaries
from store.window.tail import (
    Cut,
    SizedStep,
    as_it_is,
    best_first,
    grid_of,
    moved_by_slack,
    newest_steps,
    sized,
)

# Shares of the budget.
_LEAST_FULL = 0.6
"""To keep windows fuller than this, the cut would have to move more often, and each move costs the prompt cache."""
_LONG_STEP, _LEAST_KEPT = 0.25, 0.1
_OVERHEAD = 0.03
"""What a step may cost beyond the cap on its parts."""
FOLLOWED_REACH = 3
"""How many times its room is read for a recorded plan, since the walk's costs are only a guess at the request's."""


class History(msgspec.Struct, frozen=True):
    """One choice of what a window sends."""

    plan: Plan
    request: RequestBuilder
    """It is finished, but not yet written."""
    tokens: int
    gap: range
    """The positions between the summary and the tail."""
    summary: Summary | None
    source: "Histories"
    settled: RequestBuilder
    """The request without its newest step, which is the only one that a longer log can change."""
    newly_settled: list[SentStep]

    def fits(self, room: int | None) -> bool:
        return room is None or self.tokens <= room


class Histories:
    """The histories that the newest steps of a log can make.

    Steps are read back to the plan's cut, if it has one, and no further than ``reach``.
    """

    def __init__(
        self,
        log: Log,
        ready: ReadyMessages,
        policy: Policy,
        plan: Plan,
        *,
        reach: float,
        summary: Summary | None,
        quoter: Quoter | None = None,
        settles: bool = False,
    ) -> None:
        self._settles = settles
        """Whether a run is under way. Otherwise the work for the next window waits until there is one."""
        self._quoter = quoter or Quoter(log, policy)
        self._log, self._policy, self._plan, self._summary = log, policy, plan, summary
        self._summarised, self._direct = summaries(log, summary, policy.rules, plan.cap), direct_of(ready, policy)
        prompt: list[list[Row] | Message] = [*(policy.system_messages or ())]
        sends_stored = policy.system_messages is None or policy.settings.adds_system
        prompt += [[row] for row in log.system if sends_stored or row.position in log.pins]
        self._system = [translated(repaired(step, {}, policy, leads=True), policy) for step in prompt]
        self._fixed = policy.fixed_cost + sum(step.cost for step in self._system)
        self._unsummarised = log.start if (through := self._summarised.through) is None else max(log.start, through + 1)
        oldest = max(self._unsummarised, plan.cut or 0)
        self._tail = newest_steps(log, self._direct, plan, policy, oldest=oldest, room=reach - self._fixed)
        self._preamble = Preamble(log, self._direct, self._summarised, plan, policy)
        self._least_ahead: dict[int, int] = {}
        """For each cut that was tried, what is known of its preamble's cost."""

    def can_be_kept(self, plan: Plan) -> bool:
        """Whether all that ``plan`` sends before its newest step would be the same for a longer log."""
        if plan.cut is None or plan.squeeze is not None or self._summary != self._log.summary:
            return False
        is_newest_capped = plan.first_cap is not None and plan.cut == self._tail.cuts[0].position
        return not (is_newest_capped or self._preamble.is_changeable or any(s.is_changeable for s in self._system))

    @property
    def oldest_cut(self) -> int | None:
        return self._tail.cuts[-1].position if self._tail.cuts else None

    @property
    def _reserve(self) -> int:
        """The room that a cut leaves for quotes, so that the next turn's do not move it."""
        return int(self._policy.bring_back * (self._plan.room or 0))

    def _quoting(self, plan: Plan, room: int) -> Plan:
        """``plan`` with the quotes for the newest turn, if it cuts anything and does not have them yet."""
        if room <= 0 or plan.cut is None or plan.cut <= self._log.start:
            return plan
        turn = self._tail.cuts[0].turn
        if turn is None or turn == plan.quoted_turn:
            return plan
        cut = self._tail.cuts[self._tail.index(plan.cut)]
        return replace(plan, quoted_turn=turn, quotes=self._quotes(turn, cut, room))

    def _quotes(self, turn: int, cut: Cut, room: int) -> tuple[Quote, ...]:
        return self._quoter.chosen(turn, cut.position, room, self._preamble.of(cut))

    def following(self, plan: Plan) -> History | None:
        """The history that ``plan`` gives, or ``None`` if the steps that were read do not begin at its cut."""
        return self._history(self._quoting(plan, self._reserve)) if plan.cut == self.oldest_cut else None

    def as_recorded(self, plan: Plan) -> History:
        """With the quotes that ``plan`` has, and no search for others."""
        return self._history(plan)

    def best(self, *, moves_by_slack: bool = False) -> History:
        """The whole history if it fits, or else the best tail that does, or else the least that must be kept."""
        budget = math.inf if self._plan.room is None else self._plan.room
        for cut, is_uncapped in self._cuts(budget, moves_by_slack):
            plan = Plan(cut.position if cut else None, self._plan.room, is_uncapped)
            if (history := self._history(self._quoting(plan, self._reserve))).tokens <= budget:
                return self._filled(history, moves_by_slack=moves_by_slack)
        for cut in self._tail.cuts[:1] if self._reserve else ():  # Nothing is shortened for the sake of quotes.
            left = int(budget) - self._fixed - self._preamble_cost(cut) - cut.cost
            for room in (min(left, self._reserve), 0):
                if (history := self._history(self._quoting(Plan(cut.position, int(budget)), room))).tokens <= budget:
                    return history
        return self._squeezed(int(budget))

    def _filled(self, history: History, *, moves_by_slack: bool) -> History:
        """Where the cut falls just after a long step and leaves the window too empty, keep that step, shortened."""
        plan, cuts, slack = history.plan, self._tail.cuts, self._policy.settings.slack
        least = min(_LEAST_FULL, 1 - slack - _LEAST_KEPT)
        taken = history.tokens + (0 if plan.quotes else self._reserve)
        if plan.room is None or plan.cut is None or taken >= least * plan.room:
            return history
        index = self._tail.index(plan.cut) + 1
        if index == len(cuts) or cuts[index].cost - cuts[index - 1].cost <= _LONG_STEP * plan.room:
            return history
        if moves_by_slack or not slack:
            cap = (1 - max(slack, _OVERHEAD)) * plan.room - taken
        else:  # No record will hold the cap, so it is one that fits unchanged until the step is no longer needed.
            cap = (1 - least - _OVERHEAD) * plan.room
        plan = Plan(cuts[index].position, plan.room, plan.is_uncapped, first_cap=int(min(cap, plan.cap or 0)))
        fuller = self._history(self._quoting(plan, self._reserve))
        return fuller if history.tokens < fuller.tokens <= (plan.room or 0) else history

    def _cuts(self, budget: float, moves_by_slack: bool) -> Iterator[tuple[Cut | None, bool]]:
        budget -= self._reserve
        cuts, room = self._tail.cuts, budget - self._fixed
        if self._tail.is_all:
            yield from ((cuts[-1] if cuts else None, is_uncapped) for is_uncapped in (True, False))
        ranked = best_first(cuts, room, grid_of(self._plan, self._policy))
        if moves_by_slack and (probe := next(best_first(cuts, room * (1 - self._policy.settings.slack), 0), None)):
            goal, preamble = budget * (1 - self._policy.settings.slack) - self._fixed, self._preamble_cost(probe)
            # The probe's turn may open with a large file, which a cut in a later turn would not have to send.
            preamble = min(preamble, self._preamble_cost(next(moved_by_slack(cuts, room, goal - preamble))))
            ranked = moved_by_slack(cuts, room, goal - preamble)
        yield from ((cut, False) for cut in ranked if self._has_room_ahead(cut, room))

    def _has_room_ahead(self, cut: Cut, room: float) -> bool:
        least = self._preamble.least_cost(cut)
        self._least_ahead[cut.position] = cost = least if least + cut.cost > room else self._preamble_cost(cut)
        return cost + cut.cost <= room

    def _preamble_cost(self, cut: Cut) -> int:
        return sum(step.cost for step in self._preamble.of(cut))

    def _squeezed(self, budget: int) -> History:
        """Shorten the newest step until it fits.

        Before failing, also shrink the summary and the user's earlier words.
        """
        cut = self._tail.cuts[0] if self._tail.cuts else None
        for extras in (1, 0.5, 0.25, 0):

            def squeezed(cap: int, extras: float = extras) -> History:
                return self._history(Plan(cut.position if cut else None, budget, False, cap, extras))

            if (needed := squeezed(0).tokens) <= budget:
                return largest_that_fits(squeezed, lambda history: history.tokens <= budget, budget + 1)
        raise BudgetTooSmall(budget, needed, bool(self._log.pins))

    def _history(self, plan: Plan) -> History:
        return self._folded(plan, self.builder(self._quoter.quotation(plan)), self.steps(plan))

    def _folded(self, plan: Plan, settled: RequestBuilder, steps: list[SizedStep]) -> History:
        """Add ``steps`` to a builder, but the newest to a copy."""
        older, recorded = steps[:-1], self._digests(steps)
        settled.add(older, recorded)
        if self._settles and steps and plan.squeeze is None:
            settled.settle(steps[-1].sent.messages)
        request = settled.copy()
        request.add(steps[-1:], {})
        gap, tokens = range(self._unsummarised, plan.cut or 0), request.finish().tokens()
        return History(plan, request, tokens, gap, self._summary, self, settled, [step.sent for step in older])

    def builder(self, quotation: Quotation | None = None) -> RequestBuilder:
        return RequestBuilder(self._policy, self._system, self._log.system, self._summarised, quotation)

    def steps(self, plan: Plan) -> list[SizedStep]:
        """The preamble and the tail from the plan's cut on, each step shortened as the plan says."""
        policy, log = self._policy, self._log
        cut = None if plan.cut is None else self._tail.cuts[self._tail.index(plan.cut)]
        preamble = self._preamble.of(cut or Cut(log.end, total=0, turn=None, cost=0), plan.extras)
        tail = self._since(cut.position) if cut else []
        if tail and plan.first_cap is not None:
            first, *others = on_the_slow_path(tail[0].whole, policy)
            how = Shortening(plan.first_cap, OUTPUTS_AND_REPLIES, tail[0].how.mask)
            tail[:1] = [sized(first, WHOLE if is_pinned(first.span, log) else how, policy), *map(as_it_is, others)]
        steps = [*map(as_it_is, preamble), *tail]
        if plan.squeeze is not None:
            how = Shortening(plan.squeeze, EVERYTHING)
            slow = (slow_step for step in steps for slow_step in on_the_slow_path(step.whole, policy))
            return [sized(slow_step, WHOLE if is_pinned(slow_step.span, log) else how, policy) for slow_step in slow]
        return self._uncapped(steps) if plan.is_uncapped else steps

    def _uncapped(self, steps: list[SizedStep]) -> list[SizedStep]:
        return [sized(step.whole, Shortening(mask=step.how.mask), self._policy) for step in steps]

    def _digests(self, steps: list[SizedStep]) -> Mapping[int, str]:
        """Only signed thinking needs them."""
        if not self._policy.rules.binds_thinking:
            return {}
        first = next((step.sent.span.start for step in steps if step.sent.may_be_bound), None)
        return {} if first is None else self._log.digests(first)

    def _since(self, start: int) -> list[SizedStep]:
        """The steps from ``start`` on, oldest first. Neighbours on the direct path are one, but for the newest."""
        steps = []
        for slow in reversed(self._tail.slow):
            if slow.whole.span.start >= start:
                steps += [*self._direct_steps(start, slow.whole.span.start), slow]
                start = slow.whole.span.stop
        newest = max(start, self._tail.cuts[0].position)
        return [*steps, *self._direct_steps(start, newest), *self._direct_steps(newest, self._log.end)]

    def _direct_steps(self, start: int, stop: int) -> list[SizedStep]:
        return list(map(as_it_is, self._direct.between(start, stop)))


def history_of(
    log: Log,
    ready: ReadyMessages,
    policy: Policy,
    last: ReplyRecord,
    *,
    to_summarise: bool = False,
    has_outgrown: bool = False,
) -> History:
    """Follow the plan of the ``last`` record if its history still fits, and otherwise make a new plan.

    The caller may know already that the log ``has_outgrown`` it.
    """
    room, budget = last.room, policy.settings.budget
    has_plan = last.plan != NO_PLAN
    histories_of = functools.partial(Histories, log, ready, policy, quoter=Quoter(log, policy), settles=has_outgrown)
    if has_plan and last.plan.squeeze is None and not has_outgrown:
        reach = math.inf if room is None else FOLLOWED_REACH * room
        followed = histories_of(last.plan, reach=reach, summary=log.summary).following(last.plan)
        if followed is not None and followed.fits(room):
            return followed
    while True:
        try:
            plan = Plan(room=room and max(0, room))
            return _best(histories_of, plan, log.summary, moves_by_slack=has_plan or to_summarise)
        except BudgetTooSmall as error:
            needed = last.calibration.count(error.needed)
            if room is None or error.needed <= room or (budget is not None and needed > budget):
                raise BudgetTooSmall(budget or 0, needed, bool(log.pins)) from None
            # A ceiling is only a guess at the provider's limit, so the least that can be sent is worth a try.
            room = error.needed


def _best(
    histories_of: Callable[..., Histories], plan: Plan, stored: Summary | None, *, moves_by_slack: bool
) -> History:
    """Where nothing fits beside the summary, give that up, so that summarising never makes a window fail."""
    errors = []
    for summary in (stored, None) if stored else (None,):
        try:
            return histories_of(plan, reach=plan.reach, summary=summary).best(moves_by_slack=moves_by_slack)
        except BudgetTooSmall as error:
            errors.append(error)
    raise min(errors, key=lambda error: error.needed)


def window_of(
    history: History, log: Log, policy: Policy, last: ReplyRecord, *, version: int = 0, is_hashed: bool = False
) -> Window:
    request, edits, digest = history.request.write(is_hashed=is_hashed)
    edits += [Edit("ceiling", None)] if last.ceiling is not None else []
    edits += [Edit("gap", history.gap.start)] if history.gap and policy.settings.summarizes else []
    record = ReplyRecord(
        policy.settings,
        history.plan,
        end=log.end,
        tokens=last.calibration.count(history.tokens),
        estimate=history.tokens,
        calibration=last.calibration,
        ceiling=last.ceiling,
        summary=history.summary.through if history.summary else None,
        digest=digest,
        answered_by=last.answered_by,
        is_ceiling_estimated=last.is_ceiling_estimated,
        ask=tuple(sorted(policy.ask)),
    )
    return Window(
        request,
        record.tokens,
        history.request.cut,
        edits,
        version,
        _sent=history.request.messages,
        _gap=range(max(history.gap.start, log.summary.through + 1 if log.summary else 0), history.gap.stop),
        _record=record,
        _tools_json=policy.tools_json,
    )


def fit(messages: Iterable[Message], budget: int | Policy | None, **options: Unpack[PolicyOptions]) -> Window:
    """The window that a conversation of ``messages`` would give, unless it was pruned, summarised or has records."""
    policy = policy_of(budget, options)
    log, last = ListedLog(checked_messages(messages)), ReplyRecord(policy.settings)
    return window_of(history_of(log, ReadyMessages(), policy, last), log, policy, last)
