"""Running the stages in order, to follow an earlier plan or to find a history that fits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from store.errors import BudgetTooSmall
from store.formats.registry import FormatName, request_of
from store.model.message import Message
from store.model.steps import Log, ReadyMessages, Row
from store.model.text import largest_that_fits
from store.model.validation import checked_messages
from store.model.window import Calibration, Edit, Origin, Plan, ReplyRecord, Window
from store.window.policy import Counter, Options, Pending, Policy, Resolve, System, options_for
from store.window.preamble import Ahead
from store.window.ready import direct_of
from store.window.repairs import SentStep, repaired, resumed, translated
from store.window.request import History, joined
from store.window.shortening import EVERYTHING, Shortening
from store.window.steps import ListedLog, linked_steps, summaries
from store.window.tail import Cut, SizedStep, best_first, moved_by_slack, newest_steps, sized, whole_step

_WHOLE = Shortening()


class Histories:
    """The histories that the newest steps of a log can make. Steps are read back to ``oldest``, or up to ``reach``."""

    def __init__(
        self, log: Log, ready: ReadyMessages, options: Options, reach: float, oldest: int | None = None
    ) -> None:
        self._log, self._options = log, options
        self._summarised, self._direct = summaries(log, options.format.rules, options.cap), direct_of(ready, options)
        prompt: list[list[Row] | Message] = [*(options.system or ())]
        prompt += [[row] for row in log.system if options.system is None or row.position in log.pins]
        self._system = [translated(repaired(one, {}, options, leads=True), options) for one in prompt]
        self._fixed = options.fixed_cost + sum(step.cost for step in self._system)
        self._unsummarised = log.start if (through := self._summarised.through) is None else max(log.start, through + 1)
        self._tail = newest_steps(log, self._direct, max(self._unsummarised, oldest or 0), reach - self._fixed, options)
        self._ahead = Ahead(log, self._direct, self._summarised, options)

    @property
    def oldest_cut(self) -> int | None:
        return self._tail.cuts[-1].position if self._tail.cuts else None

    def following(self, plan: Plan) -> History | None:
        """The history that ``plan`` gives, or ``None`` if the steps that were read do not begin at its cut."""
        return self._history(next(reversed(self._tail.cuts), None), plan) if plan.cut == self.oldest_cut else None

    def best(self, *, moves_by_slack: bool = False) -> History:
        """The whole history if it fits, or else the best tail that does, or else the least that must be kept."""
        budget = math.inf if self._options.room is None else self._options.room
        for cut, is_uncapped in self._cuts(budget, moves_by_slack):
            history = self._history(cut, Plan(cut.position if cut else None, self._options.room, is_uncapped))
            if history.tokens <= budget:
                return history
        return self._squeezed(int(budget))

    def _cuts(self, budget: float, moves_by_slack: bool) -> Iterator[tuple[Cut | None, bool]]:
        cuts, room = self._tail.cuts, budget - self._fixed
        if self._tail.is_all:
            yield from ((cuts[-1] if cuts else None, is_uncapped) for is_uncapped in (True, False))
        ranked = best_first(cuts, room, self._options.grid)
        if moves_by_slack and (probe := next(best_first(cuts, room * (1 - self._options.slack), 0), None)):
            goal, ahead = budget * (1 - self._options.slack) - self._fixed, self._cost_ahead(probe)
            # The probe's turn may open with a large file, which a cut in a later turn would not have to send.
            ahead = min(ahead, self._cost_ahead(next(moved_by_slack(cuts, room, goal - ahead))))
            ranked = moved_by_slack(cuts, room, goal - ahead)
        yield from ((cut, False) for cut in ranked if self._cost_ahead(cut) + cut.cost <= room)

    def _cost_ahead(self, cut: Cut) -> int:
        return sum(step.cost for step in self._ahead.of(cut))

    def _squeezed(self, budget: int) -> History:
        """Shorten the newest step until it fits.

        Before failing, also shrink the summary and the user's earlier words.
        """
        cut = self._tail.cuts[0] if self._tail.cuts else None
        for extras in (1, 0.5, 0.25, 0) if self._options.is_policy else (1,):

            def squeezed(cap: int, extras: float = extras) -> History:
                return self._history(cut, Plan(cut.position if cut else None, budget, False, cap, extras))

            if (needed := squeezed(0).tokens) <= budget:
                return largest_that_fits(squeezed, lambda history: history.tokens <= budget, budget + 1)
        raise BudgetTooSmall(budget, needed, bool(self._log.pins))

    def _history(self, cut: Cut | None, plan: Plan) -> History:
        options, pins = self._options, self._log.pins
        ahead = self._ahead.of(cut or Cut(self._log.end, 0, None, 0), plan.extras)
        steps = [SizedStep(step, _WHOLE, step) for step in ahead] + (self._since(cut) if cut else [])
        if plan.squeeze is not None:
            how = Shortening(plan.squeeze, EVERYTHING)
            slow = (one for step in steps for one in self._on_the_slow_path(step.whole))
            steps = [sized(one, _WHOLE if any(pin in one.span for pin in pins) else how, options) for one in slow]
        elif plan.is_uncapped:
            steps = [sized(step.whole, Shortening(mask=step.how.mask), options) for step in steps]
        gap = range(self._unsummarised, cut.position if cut else 0)
        return joined(self._log, self._system, self._with_unique_ids(steps), self._summarised, options, plan, gap)

    def _since(self, cut: Cut) -> list[SizedStep]:
        """The steps from ``cut`` on, oldest first. Those that are not in the tail's slow steps take the direct path."""
        steps, start = [], cut.position
        for slow in reversed(self._tail.slow):
            if slow.whole.span.start >= start:
                steps += [*self._direct_steps(start, slow.whole.span.start), slow]
                start = slow.whole.span.stop
        return steps + self._direct_steps(start, self._log.end)

    def _direct_steps(self, start: int, stop: int) -> list[SizedStep]:
        return [SizedStep(one, _WHOLE, one) for one in self._direct.between(start, stop)]

    def _on_the_slow_path(self, step: SentStep) -> list[SentStep]:
        """Direct steps have to take the slow path after all if they must be shortened, or be given other ids."""
        if step.source is not None or not step.span:
            return [step]
        rows = takewhile(lambda row: row.position in step.span, self._log.backwards(step.span.stop))
        return [whole_step(one, self._log, self._options) for one in linked_steps(rows)][::-1]

    def _with_unique_ids(self, steps: list[SizedStep]) -> list[SentStep]:
        """A step that repeats a call id of an earlier one is translated again, knowing which ids are taken."""
        taken: set[str] = set()
        sent: list[SentStep] = []
        rules, waiting = self._options.format.rules, steps[::-1]
        while waiting:
            step = waiting.pop()
            one, ids = step.sent, step.sent.call_ids
            if len(set(ids)) < len(ids) or not taken.isdisjoint(ids):
                if one.source is not None:
                    one = sized(step.whole, step.how, self._options, taken).sent
                elif not all(rules.takes_everything or rules.reuses_ids(each.message) for each in one.messages):
                    waiting += [SizedStep(slow, _WHOLE, slow) for slow in self._on_the_slow_path(one)][::-1]
                    continue
            taken.update(one.call_ids)
            sent.append(one)
        return resumed(sent, self._options)


class Known(msgspec.Struct, frozen=True):
    """What earlier replies have shown."""

    plan: Plan | None = None
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    ceiling: int | None = None

    def room(self, budget: int | None) -> int | None:
        """How many estimated tokens a window may take."""
        limit = budget if self.ceiling is None or (budget is not None and budget < self.ceiling) else self.ceiling
        return None if limit is None else max(-1, self.calibration.room(limit))


def history_of(
    log: Log, ready: ReadyMessages, options: Options, known: Known, *, to_summarise: bool = False
) -> History:
    """Follow the recorded plan if its history still fits, and otherwise make a new plan."""
    room, plan = known.room(options.settings.budget), known.plan
    if plan is not None and plan.squeeze is None:
        # Far more than the room is read, since the costs of the walk are only a guess at what the request will cost.
        reach = math.inf if room is None else 3 * room
        kept = Histories(log, ready, replace(options, room=plan.room), reach, plan.cut).following(plan)
        if kept is not None and (room is None or kept.tokens <= room):
            return kept
    budget = options.settings.budget
    while True:
        options = options if room == options.room else replace(options, room=room and max(0, room))
        try:
            return Histories(log, ready, options, options.reach).best(moves_by_slack=plan is not None or to_summarise)
        except BudgetTooSmall as error:
            needed = known.calibration.count(error.needed)
            if room is None or error.needed <= room or (budget is not None and needed > budget):
                raise BudgetTooSmall(budget or 0, needed, bool(log.pins)) from None
            # A ceiling is only a guess at the provider's limit, so the least that can be sent is worth a try.
            room = error.needed


def window_of(history: History, log: Log, options: Options, known: Known, origin: Origin, version: int) -> Window:
    format, settings, edits = options.format, options.settings, history.edits
    request = request_of([one.message for one in history.messages], format.codec)
    if options.tools_json:
        format.codec.add_tools(request, msgspec.json.decode(options.tools_json))
    elif history.stand_in_tools:
        format.codec.add_tools(request, history.stand_in_tools)
    if settings.cache:
        edits += [Edit("cache-mark", None)] * format.rules.mark_for_cache(request)
    edits += [Edit("ceiling", None)] if known.ceiling is not None else []
    edits += [Edit("gap", history.gap.start)] if history.gap and settings.summarizes else []
    tokens, through = known.calibration.count(history.tokens), log.summary.through if log.summary else None
    record = ReplyRecord(
        settings,
        history.plan,
        log.end,
        tokens,
        history.tokens,
        known.calibration,
        known.ceiling,
        through,
        answered_by=origin.answered_by,
    )
    origin = replace(origin, system=options.system, tools=options.tools_json, pins=log.pins, gap=history.gap)
    return Window(request, tokens, history.cut, edits, version, history.messages, record, origin)


def fit(
    messages: Iterable[Message],
    budget: int | Policy | None,
    *,
    format: FormatName = "anda",
    system: System | None = None,
    tools: Sequence[Any] | None = None,
    slack: float = 0.25,
    keep_outputs: int | None = None,
    counter: Counter | None = None,
    pending: Pending | None = None,
    resolve: Resolve | None = None,
) -> Window:
    """The window that a conversation of ``messages`` would give, unless it was pruned, summarised or has records."""
    callbacks = {"counter": counter, "pending": pending, "resolve": resolve}
    options = options_for(
        budget, format, system=system, tools=tools, slack=slack, keep_outputs=keep_outputs, **callbacks
    )
    log, known = ListedLog(checked_messages(messages)), Known()
    return window_of(history_of(log, ReadyMessages(), options, known), log, options, known, Origin(), 0)
