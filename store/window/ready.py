"""The direct path, on which a step that needs no repair goes from its rows straight into the request.

On append, `placed` notes for which formats a message's step can be sent as it is stored. A set of formats is an
integer, with one of the `READY_BITS` for each. A window then takes those steps from `Direct`. They skip `repaired` and
`translated`, and must come out as those would have made them.
"""

import operator
import re
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, repeat

import msgspec

from store.formats.extras import is_compaction
from store.formats.registry import READY_BITS, writable
from store.formats.rules import Rules, surplus_tokens
from store.formats.translation import adapted_message, adapted_parts
from store.model.message import Message
from store.model.parts import Part, Reasoning, Text, ToolCall, ToolOutput, is_interim
from store.model.steps import OpenCall, Placer, ReadyMessages, Row, steps_backwards
from store.model.window import SentMessage
from store.window.limits import with_strings_within
from store.window.policy import Policy
from store.window.repairs import SentStep, after_change, repaired, translated
from store.window.steps import links_in

_LONGEST_WORD = min(min(writable[name].rules.longest_id, writable[name].rules.longest_name) for name in READY_BITS)
_is_plain_word = re.compile(rf"[A-Za-z0-9_-]{{1,{_LONGEST_WORD}}}").fullmatch
_BARE_CALL, _BARE_OUTPUT = ToolCall("tool", {}), ToolOutput("tool", "")
_SPACED = {"$style": "spaced"}
"""The note on many calls from OpenAI's APIs. It changes only how their own format spells the arguments."""


def _formats_where(holds: Callable[[Rules], bool]) -> int:
    return sum(bit for name, bit in READY_BITS.items() if holds(writable[name].rules))


_ALL = _formats_where(lambda rules: True)
_TAKE_EVERYTHING = _formats_where(lambda rules: rules.takes_everything)
_SPLIT_REPLIES = _formats_where(lambda rules: not rules.joins_replies)
_JOIN_OUTPUTS = _formats_where(lambda rules: rules.joins_outputs or rules.takes_everything)
_SPLIT_OUTPUTS = _formats_where(lambda rules: not rules.joins_outputs or rules.takes_everything)
_CAP_STRINGS = {
    limits: _formats_where(lambda rules, limits=limits: rules.limits == limits)  # type: ignore[misc]
    for name in READY_BITS
    if (limits := writable[name].rules.limits) and limits.text
}
_TAKE_PLAIN: dict[type, int] = {
    kind: _formats_where(lambda rules, kind=kind: kind in rules.takes_plain)  # type: ignore[misc]
    for kind in (Text, ToolCall, ToolOutput)
}


def placed(placer: Placer, position: int, message: Message, tokens: int, may_be_ready: bool) -> Row:
    """A message may be ready if it is strict JSON with no files, and the placer knows all the open calls."""
    last, is_reply = placer.last, message.role == "assistant"
    due = [] if is_reply else placer.first_open_calls(len(message.content) + 1)
    row = placer.place(position, message, tokens, is_compaction)
    if not (may_be_ready and message.content):
        return row
    start = position if row.reply is None else row.reply
    if is_reply:
        formats = _taking_this_reply(row, last)
        is_complete = not placer.first_open_calls(1)
    elif last and _answers_next_calls(row, last, due, placer.spelled):
        formats = (last.ready_for or 0) & _taking_these_outputs(message, last.message, len(due))
        is_complete = not placer.first_open_calls(1)
    elif message.role == "user" and set(map(type, message.content)) == {Text}:
        formats, start, is_complete = _ALL, position, True
    else:
        return row
    if formats and not _depends_on_others(message) and (ready_for := formats & taking_it_unchanged(message)):
        row.ready_for, row.ready_from = ready_for, start if is_complete else None
    return row


def _depends_on_others(message: Message) -> bool:
    """Whether a part needs one in another step, or leaves its call open for one."""
    for part in message.content:
        if part.extra is not None and part.extra != _SPACED:
            return any(map(is_interim, message.content)) or any(links.needs for links in links_in(message))
    return False


def _taking_this_reply(row: Row, last: Row | None) -> int:
    """The formats that take the step in the shape that it has with this message of the assistant's."""
    ids = set()
    for part in row.message.content:
        if type(part) is ToolCall:
            if part.call_id and part.call_id in ids:
                return 0
            ids.add(part.call_id)
        elif type(part) is not Text and type(part) is not Reasoning:
            return 0
    if row.reply is None or row.reply == row.position:
        return _ALL
    return (last.ready_for or 0) & _SPLIT_REPLIES if last and last.position == row.position - 1 else 0


def _answers_next_calls(row: Row, last: Row, due: list[OpenCall], spelled: Callable[[str], str]) -> bool:
    """Outputs must directly follow the reply or its other outputs, and answer its calls in order, under their ids."""
    message, answers = row.message, row.answers
    if not answers or message.role not in ("user", "tool") or len(due) < len(message.content):
        return False
    for index, part in enumerate(message.content):
        call = due[index]
        if type(part) is not ToolOutput or answers.get(index) != (call.position, call.index):
            return False
        if (part.call_id and spelled(part.call_id)) != call.call_id:
            return False
    return last.ready_from is None and last.position == row.position - 1


def _taking_these_outputs(message: Message, before: Message, calls_due: int) -> int:
    """Some formats want all the outputs for a reply in one message, and others want each in its own."""
    follows_reply = before.role == "assistant"
    formats = _TAKE_EVERYTHING
    if follows_reply and len(message.content) == calls_due:
        formats |= _JOIN_OUTPUTS
    if len(message.content) == 1:
        formats |= _SPLIT_OUTPUTS
    if message.origin != before.origin:  # The slow path treats a step of mixed origins as a whole.
        for origin in (message.origin,) if follows_reply else (message.origin, before.origin):
            formats &= ~READY_BITS.get(origin or "", 0)
    return formats


def taking_it_unchanged(message: Message) -> int:
    """The formats that would send this message as it is stored."""
    own_format = READY_BITS.get(message.origin or "", 0)
    formats = _ALL if message.extra is None and message.name is None else 0
    for part in message.content:
        if part.extra is not None:
            formats &= own_format if part.extra == _SPACED else 0
        formats &= _TAKE_PLAIN[type(part)] if formats and _is_plain(part) else 0
    if own_format and not own_format & formats and _needs_no_mending(message, writable[message.origin or ""].rules):
        formats |= own_format
    for limits, capped in _CAP_STRINGS.items():
        if formats & capped and with_strings_within(limits, message) is not message:
            formats &= ~capped
    return formats | _TAKE_EVERYTHING


def _is_plain(part: Part) -> bool:
    """Whether a part's fields have nothing that a provider might refuse."""
    if type(part) is ToolCall:
        return bool(type(part.args) is dict and _is_plain_word(part.name) and _is_plain_word(part.call_id or ""))
    if type(part) is ToolOutput:
        return not part.is_error or part.output != ""
    return type(part) is Text and bool(part.text) and not part.text.isspace()


def _needs_no_mending(message: Message, rules: Rules) -> bool:
    """Asks the rules of the message's own format what the slow path would ask them."""
    for part in message.content:
        if type(part) is ToolCall:
            has_legal_id = rules.takes_id(part.call_id) if part.call_id else not rules.needs_ids
            if not has_legal_id or rules.mend_output(part, _BARE_OUTPUT) is not _BARE_OUTPUT:
                return False
        elif type(part) is ToolOutput:
            lacks_name = rules.needs_output_names and not part.name.strip()
            if lacks_name or rules.mend_output(_BARE_CALL, part) is not part:
                return False
    unchanged = all(map(operator.is_, adapted_parts(message, rules, repair=True), message.content))
    unchanged = unchanged and not surplus_tokens(message, rules)
    return unchanged and adapted_message(message, message.content, rules, repair=True, leading=False) is message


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
        first, last = bisect_left(self.ready.positions, start), bisect_left(self.ready.positions, stop)
        return [_as_one(self.sent, self.ready, slice(first, last))] if first < last else []


NO_DIRECT = Direct(ReadyMessages(), [], [0], [0])


def ready_among(rows: list[Row], bit: int) -> ReadyMessages:
    """The rows that are ready for the format of ``bit``."""
    columns = (
        (row.position, row.message, row.tokens, row.total, row.turn, row.ready_from)
        for row in rows
        if (row.ready_for or 0) & bit
    )
    return ReadyMessages(*zip(*columns, strict=True))


def direct_of(ready: ReadyMessages, policy: Policy) -> Direct:
    name, rules = policy.format, policy.rules
    messages = ready.messages
    if not rules.takes_everything:  # Relabel another format's outputs as a tool message of this format.
        messages = [
            message
            if message.origin == name or type(message.content[0]) is not ToolOutput
            else Message("tool", message.content, origin=name)
            for message in messages
        ]
    costs = rules.rates.costs_of_text(messages, ready.tokens)
    sent = list(map(SentMessage, ready.positions, messages, repeat(None), ready.tokens, costs))
    costs_before = if_cut = list(accumulate(costs, initial=0))
    if rules.binds_thinking and sent and (whole := _as_one(sent, ready, slice(0, len(sent)))).may_be_bound:
        kept = {outgoing.position: outgoing.cost or 0 for outgoing in after_change(whole, policy).messages}
        if_cut = list(accumulate(map(kept.get, ready.positions, repeat(0)), initial=0))
    return Direct(ready, sent, costs_before, if_cut)


def _as_one(all_sent: list[SentMessage], ready: ReadyMessages, indexes: slice) -> SentStep:
    sent = all_sent[indexes]
    replies = [part for outgoing in sent if outgoing.message.role == "assistant" for part in outgoing.message.content]
    return SentStep(
        range(sent[0].position or 0, (sent[-1].position or 0) + 1),
        sent,
        edits=(),
        call_ids=[part.call_id for part in replies if type(part) is ToolCall and part.call_id],
        cost=sum([outgoing.cost or 0 for outgoing in sent]),
        may_be_bound=Reasoning in map(type, replies),
        turn=ready.turns[indexes.start],
        stored=ready.messages[indexes],
    )


def on_the_slow_path(step: SentStep, policy: Policy) -> list[SentStep]:
    """Direct steps have to take the slow path after all if they must be shortened, or be given other ids."""
    if not step.stored:
        return [step]
    placer = Placer(Row(step.span.start - 1, Message("user"), tokens=0, total=0, turn=step.turn))
    rows = [
        placer.place(position, message, sent.tokens or 0, is_compaction)
        for position, message, sent in zip(step.span, step.stored, step.messages, strict=True)
    ]
    return [translated(repaired(step_rows, {}, policy), policy) for step_rows in steps_backwards(reversed(rows))][::-1]
