"""The direct path: steps that were found ready when they were appended go straight from their rows.

They skip `repaired` and `translated`, and must come out as those would have made them.
"""

from bisect import bisect_left
from itertools import accumulate, repeat

import msgspec

from store.model.message import Message
from store.model.parts import Reasoning, ToolCall, ToolOutput
from store.model.steps import ReadyMessages
from store.model.window import SentMessage
from store.pruning.options import Options
from store.pruning.translate import SentStep, after_change


class Direct(msgspec.Struct, frozen=True):
    """The ready messages as they are sent. The lists are parallel to those of ``ready``."""

    ready: ReadyMessages
    sent: list[SentMessage]
    costs_before: list[int]
    """For each message, the total cost of the messages before it."""
    costs_before_if_cut: list[int]
    """The same in a window that is cut, where reasoning may have to be left out."""

    def between(self, start: int, stop: int) -> list[SentStep]:
        """The whole steps from position ``start`` up to ``stop``, taken as one."""
        sent = self.sent[bisect_left(self.ready.positions, start) : bisect_left(self.ready.positions, stop)]
        return [_as_one(sent)] if sent else []


def direct_of(ready: ReadyMessages, options: Options) -> Direct:
    name, rules = options.format.name, options.format.rules
    messages = ready.messages
    if not rules.takes_everything:  # Relabel another format's outputs as a tool message of this format.
        messages = [
            one
            if one.origin == name or type(one.content[0]) is not ToolOutput
            else Message("tool", one.content, origin=name)
            for one in messages
        ]
    costs = rules.rates.costs_of_text(messages, ready.tokens)
    sent = list(map(SentMessage, ready.positions, messages, repeat(None), ready.tokens, costs))
    costs_before = if_cut = list(accumulate(costs, initial=0))
    if rules.binds_thinking and sent and (whole := _as_one(sent)).may_be_bound:
        kept = {one.position: one.cost or 0 for one in after_change(whole, options).messages}
        if_cut = list(accumulate(map(kept.get, ready.positions, repeat(0)), initial=0))
    return Direct(ready, sent, costs_before, if_cut)


def _as_one(sent: list[SentMessage]) -> SentStep:
    replies = [part for one in sent if one.message.role == "assistant" for part in one.message.content]
    call_ids = [part.call_id for part in replies if type(part) is ToolCall and part.call_id]
    span = range(sent[0].position or 0, (sent[-1].position or 0) + 1)
    return SentStep(span, sent, (), call_ids, sum([one.cost or 0 for one in sent]), Reasoning in map(type, replies))
