"""What is kept of a window, so that the next one of its conversation costs only what is new."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from store.model.parts import InlineData, Reasoning, Text, ToolCall, ToolOutput, flattened, output_parts
from store.model.steps import Log, ReadyMessages
from store.model.window import NO_PLAN, Plan, Quote, ReplyRecord
from store.window.fit import FOLLOWED_REACH, Histories, History
from store.window.policy import Policy
from store.window.ready import NO_DIRECT, direct_of
from store.window.repairs import SentStep
from store.window.steps import ListedLog
from store.window.tail import Cut, Tail, continued, newest_steps, whole_step

_MOST_CHANGEABLE = 8
"""Each is read again by a statement of its own, so with more of them a cold window is quicker."""
_BYTES_A_MESSAGE, _BYTES_A_CUT, _BYTES_A_QUOTE = 1_500, 200, 2_000
_CONTENT = {Text: "text", Reasoning: "text", ToolCall: "args", ToolOutput: "output"}
_NO_LOG = ListedLog([])
_pack = msgspec.msgpack.Encoder().encode


class _OtherPlan(Exception):
    """The choice of a plan has come to something that was not kept."""


class KeptWindow(Histories):
    """The histories of a log that has only grown since the last window, of which it can make just one.

    The plan is chosen as for any window, from the costs that were kept and those of the new steps. If it is the same
    plan, the kept builder takes the new steps. All steps but the newest are settled, since that one can still grow.
    """

    def __init__(self, history: History) -> None:
        cold = history.source
        self._policy, self._fixed, self._summary = cold._policy, cold._fixed, cold._summary
        self._unsummarised, self._least_ahead = cold._unsummarised, cold._least_ahead
        self._settles = True
        self._kept_plan, self._builder = history.plan, history.settled
        self._changeable: list[SentStep] = []
        """The settled steps that can come out otherwise from the same rows."""
        self._bytes = _weight(cold._system) + 4 * len(self._policy.tools_json or "")
        self._bytes += _BYTES_A_QUOTE * len(history.plan.quotes)
        self._settle(history)

    def _settle(self, history: History) -> None:
        tail = history.source._tail
        self.start, self.end = tail.cuts[0].position, history.source._log.end
        """The positions of the step that is not settled."""
        changeable = [
            step.whole for step in tail.slow if step.whole.is_changeable and step.whole.span.start < self.start
        ]
        self._changeable += changeable
        self._bytes += _weight([*changeable, *history.newly_settled])
        self._tail = Tail(tail.cuts, [], tail.is_all, tail.oldest, tail.masked_to)
        self._log, self._direct = _NO_LOG, NO_DIRECT

    @property
    def size(self) -> int:
        """About how many bytes of memory it takes, once it has written its request."""
        return self._bytes + _BYTES_A_CUT * len(self._tail.cuts)

    def is_for(self, policy: Policy) -> bool:
        return policy is self._policy or policy.key == self._policy.key

    def extended(self, log: Log, ready: ReadyMessages, last: ReplyRecord, *, to_summarise: bool) -> History | None:
        """The first history that `history_of` tries, or ``None``. ``ready`` need go back no further than `start`."""
        policy, room, has_plan = self._policy, last.room, last.plan != NO_PLAN
        self._plan = plan = last.plan if has_plan else Plan(room=room and max(0, room))
        if (plan != self._kept_plan) if has_plan else (plan.room != self._kept_plan.room):
            return None
        if any(whole_step(log.rows(step.span.start, step.span.stop), log, policy) != step for step in self._changeable):
            return None
        reach = (math.inf if room is None else FOLLOWED_REACH * room) if has_plan else plan.reach
        self._log, self._direct = log, direct_of(ready, policy)
        newer = newest_steps(log, self._direct, plan, policy, oldest=self.start, room=reach - self._fixed)
        oldest = max(self._unsummarised, plan.cut or 0)
        if (tail := continued(newer, self._tail, plan, policy, oldest=oldest, room=reach - self._fixed)) is None:
            return None
        self._tail, self._is_extended = tail, False
        with suppress(_OtherPlan):
            return self.following(plan) if has_plan else self.best(moves_by_slack=to_summarise)
        return None

    def _history(self, plan: Plan) -> History:
        if plan != self._kept_plan or self._is_extended:
            raise _OtherPlan
        self._is_extended = True
        steps = self._since(self.start)
        return self._folded(plan, self._builder, self._uncapped(steps) if plan.is_uncapped else steps)

    def _quotes(self, turn: int, cut: Cut, room: int) -> tuple[Quote, ...]:
        if (turn, cut.position) != (self._kept_plan.quoted_turn, self._kept_plan.cut):
            raise _OtherPlan
        return self._kept_plan.quotes

    def _has_room_ahead(self, cut: Cut, room: float) -> bool:
        # Only the kept cut's cost is sure to be exact. If another seems to fit, its plan is refused anyway.
        return self._least_ahead.get(cut.position, 0) + cut.cost <= room

    def _preamble_cost(self, cut: Cut) -> int:
        raise _OtherPlan


def kept_of(history: History) -> KeptWindow | None:
    """What to keep of ``history``; ``None`` if the next window could not be made from it."""
    source, plan = history.source, history.plan
    if isinstance(kept := source, KeptWindow):
        kept._settle(history)
    elif source.can_be_kept(plan):
        kept = KeptWindow(history)
    else:
        return None
    # A file that was not read would keep the whole log alive.
    is_simple = len(kept._changeable) <= _MOST_CHANGEABLE and not any(step.has_files for step in kept._changeable)
    return kept if is_simple else None


def _weight(steps: Sequence[SentStep]) -> int:
    """The memory that steps take, as parts and again as the request's entries. To ask Python would take too long."""
    messages = [sent.message for step in steps if not step.has_files for sent in step.messages]
    parts, files = [part for message in messages for part in message.content], 0
    packed: list[object] = [messages]
    for step in [step for step in steps if step.has_files]:
        for part in flattened([part for sent in step.messages for part in sent.message.content]):
            if type(part) is InlineData:
                files += len(part.data)
            elif type(part) is not ToolOutput or not output_parts(part):
                parts.append(part)
                packed.append(part)
    # Python takes far more for nested values than their text, and four bytes for each letter of a text with an emoji.
    contents = [getattr(part, _CONTENT.get(type(part), ""), part) for part in parts]
    dense = [content for content in contents if type(content) is not str or not content.isascii()]
    count = sum([len(step.messages) for step in steps])
    return 3 * files + 2 * _packed_size(packed) + 16 * _packed_size(dense) + _BYTES_A_MESSAGE * count


def _packed_size(values: list[Any]) -> int:
    try:
        return len(_pack(values))
    except OverflowError:  # MessagePack is the quicker, but has no room for a huge integer.
        return len(msgspec.json.encode(values))
