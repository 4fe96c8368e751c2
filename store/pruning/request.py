"""The last stage: joining steps into the history of one request, and mending that as a whole."""

from typing import Any

import msgspec

from store.formats.converting import count_apart
from store.model.json import dumps
from store.model.message import Message
from store.model.steps import Log
from store.model.window import Edit, Plan, SentMessage, opener
from store.pruning.alternation import alternating
from store.pruning.binding import with_valid_thinking
from store.pruning.limits import within_limits
from store.pruning.options import Options
from store.pruning.steps import Summaries
from store.pruning.translate import SentStep, after_change


class History(msgspec.Struct, frozen=True):
    """All that a window sends, but for the tools."""

    steps: list[SentStep]
    messages: list[SentMessage]
    edits: list[Edit]
    tokens: int
    cut: int
    plan: Plan
    gap: range
    """The positions between the summary and the tail."""
    stand_in_tools: list[Any]


def joined(
    log: Log,
    system: list[SentStep],
    steps: list[SentStep],
    summarised: Summaries,
    options: Options,
    plan: Plan,
    gap: range,
) -> History:
    stored, format = log.system, options.format
    bound = [step.span.start for step in steps if step.may_be_bound and format.rules.binds_thinking]
    recorded = log.digests(bound[0]) if bound else {}
    sent = [one for step in system for one in step.messages]
    edits = [edit for step in system for edit in step.edits]
    cut, following = (stored[0].position, stored[-1].position + 1) if stored else (0, 0)
    if summarised.compaction is not None and summarised.compaction > following:
        cut = following = summarised.compaction
    changed, has_files = summarised.through is not None and summarised.compaction is None, False
    for step in steps:
        if step.span:
            if step.span.start != following:
                cut, changed = step.span.start, True
            following = step.span.stop
        if changed:
            step = after_change(step, options, recorded)
        sent += step.messages
        has_files = has_files or step.has_files
        if step.edits:
            edits += step.edits
            changed = changed or any(edit.kind in ("masked", "shortened") for edit in step.edits)
    if has_files:
        sent = within_limits(sent, format, options.slack, edits, recorded)
    if stored or steps or sent:
        sent = format.rules.mend_request(sent, options.tools, edits)
        sent = alternating(sent, steps, log, format, edits)
        # No provider takes a request with no history, which is what a log of empty messages comes to.
        if not format.rules.takes_everything and count_apart((one.message for one in sent), format.codec) == len(sent):
            sent = [*sent, opener(edits)]
    if recorded and (valid := with_valid_thinking(sent, recorded, options.tools_json, format, edits)) != sent:
        sent = format.rules.mend_request(valid, options.tools, edits)
    sent = [options.counted(one) if one.cost is None else one for one in sent]
    tokens = options.fixed_cost + sum([one.cost or 0 for one in sent])
    stand_ins = format.rules.stand_in_tools(sent) if options.is_policy and not options.tools else []
    if loaded := stand_ins or format.rules.loaded(options.tools, sent):
        as_json = options.cost(Message("system", dumps(loaded)))
        tokens += format.rules.tools_cost(stand_ins, as_json) if stand_ins and options.counter is None else as_json
    if options.is_policy and options.counter is None:
        tokens += format.rules.billed_differently(sent)
    return History(steps, sent, edits, tokens, cut, plan, gap, stand_ins)
