"""Making a window from a log and what its records tell, or from messages that are in no database."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from store.errors import BudgetTooSmall
from store.formats.converting import request_of
from store.formats.registry import FormatName
from store.model.message import Message
from store.model.steps import Log, ReadyMessages
from store.model.validation import checked_messages
from store.model.window import Calibration, Edit, Origin, Plan, ReplyRecord, Window
from store.pruning.options import Counter, Options, Pending, Resolve, System
from store.pruning.pipeline import Histories
from store.pruning.policy import Policy, options_for
from store.pruning.request import History
from store.pruning.steps import ListedLog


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
