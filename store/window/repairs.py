"""Making a step whole: every call gets an output, and every output that has no place becomes quoted text."""

import re
from collections.abc import Collection, Container, Sequence
from collections.abc import Set as AbstractSet

import msgspec
from msgspec.structs import replace

from store.errors import InvalidArgument
from store.formats.registry import void_calls, withdrawn
from store.formats.rules import Rules
from store.formats.translation import Slot, arrange, begins_reply
from store.model.json import as_text, copied, is_strict, strict
from store.model.message import Message
from store.model.parts import (
    Citation,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    each_part,
    flattened,
    output_parts,
    with_bytes,
)
from store.model.steps import Mark, Place, Row, in_time
from store.model.validation import checked
from store.model.window import Carried, Edit, SentMessage
from store.window.limits import acceptable
from store.window.policy import Policy, Resolve

UNKNOWN_OUTCOME = (
    "No result was recorded for this call, so its outcome is unknown. It may have taken effect: check before a retry."
)
NOT_RUN = "This call was not run."
WAITING = "This call is waiting for approval, and has not been run yet."


class RepairedStep(msgspec.Struct, frozen=True, gc=False):
    span: range
    messages: list[SentMessage]
    edits: list[Edit]
    strays: set[Slot]
    """The outputs that came late or have no call, and the parts that were withdrawn. The outputs are quoted last, so
    that they can be shortened as outputs."""
    leads: bool
    """Whether it is part of the system prompt."""
    turn: int | None
    """The position of the user message that opened its turn."""
    changeable: set[int | None] = msgspec.field(default_factory=set)
    """The positions of the messages that depend on more than their rows: on a call's status, or on ``resolve``."""


def repaired(step: list[Row] | Message, names: dict[Place, str], policy: Policy, leads: bool = False) -> RepairedStep:
    """``step`` is stored rows, or a message that the window adds.

    ``names`` has the tool's name for each late output.
    """
    rows = [] if isinstance(step, Message) else step
    stored = [SentMessage(row.position, row.message, row.answers, row.tokens) for row in rows]
    span, turn = (range(rows[0].position, rows[-1].position + 1), rows[0].turn) if rows else (range(0), None)
    done = RepairedStep(span, messages=[], edits=[], strays=set(), leads=leads, turn=turn)
    on_time = {call for row in rows for call in (row.answers or {}).values() if in_time(row, call)}
    known_strict = {row.position for row in rows if row.ready_for}
    marks = dict.fromkeys(void_calls(rows), Mark("void"))
    marks |= {(row.position, index): mark for row in rows for index, mark in (row.marks or {}).items()}
    waiting: dict[Place, ToolCall] = {}
    for outgoing in [SentMessage(None, step)] if isinstance(step, Message) else stored:
        if done.messages and begins_reply(done.messages[-1].message, outgoing.message):
            _stand_in_for(waiting, marks, done, policy)
        if policy.resolve and any(type(part) is Resource for part in flattened(outgoing.message.content)):
            outgoing = _resolved(outgoing, policy.resolve)
            done.changeable.add(outgoing.position)
        if outgoing.position not in known_strict and not is_strict(outgoing.message):
            outgoing = SentMessage(outgoing.position, strict(outgoing.message), outgoing.answers)
            done.edits.append(Edit("encoding", outgoing.position))
        outgoing = acceptable(outgoing, policy.rules, done.edits)
        changes: dict[int, Part] = {}
        taken_back = withdrawn(outgoing.message)
        for index, part in enumerate(outgoing.message.content):
            if index in taken_back:
                done.strays.add((outgoing.position, index))
                done.edits.append(Edit("dropped", outgoing.position, getattr(part, "call_id", None)))
            elif type(part) is ToolCall:
                if outgoing.message.role == "assistant" and outgoing.position is not None:
                    waiting[outgoing.position, index] = part
                else:
                    changes[index] = Text(describe(part))
                    done.edits.append(Edit("described", outgoing.position, part.call_id))
            elif type(part) is ToolOutput:
                call = outgoing.answers.get(index) if outgoing.answers else None
                if call is None or call not in on_time or waiting.pop(call, None) is None:
                    done.strays.add((outgoing.position, index))
                    done.edits.append(Edit("late" if call else "orphan", outgoing.position, part.call_id))
                    if call is not None and call in names:
                        changes[index] = replace(part, name=strict(names[call]))
        if changes:
            outgoing = outgoing.holding(
                [changes.get(index, part) for index, part in enumerate(outgoing.message.content)]
            )
        done.messages.append(outgoing)
    _stand_in_for(waiting, marks, done, policy)
    return done


def _stand_in_for(waiting: dict[Place, ToolCall], marks: dict[Place, Mark], done: RepairedStep, policy: Policy) -> None:
    """Add a stand-in output for each call in ``waiting``, unless the provider lets that call stay open."""
    rules = policy.rules
    own_positions = (
        {outgoing.position for outgoing in done.messages if outgoing.message.origin == rules.name} if waiting else ()
    )
    for place, call in waiting.items():
        done.changeable.add(place[0])
        mark = marks.get(place, Mark("pending"))
        if mark.status == "void" or place[0] not in own_positions or not rules.stays_open(call):
            output = _stand_in(call, mark, policy)
            done.messages.append(SentMessage(None, Message("tool", [output]), {0: place}))
            done.edits.append(Edit("stand-in", place[0], call.call_id))
    waiting.clear()


def _resolved(outgoing: SentMessage, resolve: Resolve) -> SentMessage:
    def read(part: Part) -> Part:
        resolved = resolve(copied(part)) if type(part) is Resource else None
        if isinstance(resolved, (ToolCall, ToolOutput)):
            raise InvalidArgument("resolve must return text or a file, not a tool's call or output.")
        return with_bytes(part) if resolved is None else Text(resolved) if isinstance(resolved, str) else resolved

    message = replace(outgoing.message, content=each_part(read, outgoing.message.content))
    return SentMessage(outgoing.position, checked(message, outgoing.position or 0), outgoing.answers)


def _stand_in(call: ToolCall, mark: Mark, policy: Policy) -> ToolOutput:
    if mark.status == "void":
        why = f" It was declined: {strict(mark.reason)}" if mark.reason else " It was declined." * mark.is_declined
        return ToolOutput(call.name, NOT_RUN + why, True, call.call_id)
    text = policy.pending(copied(call)) if policy.pending else None
    if text is None and mark.status == "waiting":
        return ToolOutput(call.name, WAITING, None, call.call_id)
    if text is None:
        return ToolOutput(call.name, UNKNOWN_OUTCOME, True, call.call_id)
    if not isinstance(text, str):
        raise InvalidArgument("pending must return text for the model, or None for the usual error.")
    return ToolOutput(call.name, strict(text), None, call.call_id)


def with_strays_quoted(messages: list[SentMessage], strays: set[Slot]) -> list[SentMessage]:
    """Turn stray outputs into quoted text, and keep every part's index.

    A stray inside an assistant message stays there, and its quote is added after the step.
    """
    result: list[SentMessage] = []
    after: list[SentMessage] = []
    for outgoing in messages:
        content = list(outgoing.message.content)
        stray_parts = [(at, part) for at, part in enumerate(content) if (outgoing.position, at) in strays]
        quotes = {at: _quoted(part) for at, part in stray_parts if isinstance(part, ToolOutput)}
        if quotes and outgoing.message.role == "assistant":
            after.append(
                SentMessage(outgoing.position, Message("user", [part for quote in quotes.values() for part in quote]))
            )
        elif quotes:
            for at, (text, *files) in quotes.items():
                content[at] = text
                content += files
            role = "system" if outgoing.message.role == "system" else "user"
            outgoing = SentMessage(
                outgoing.position, replace(outgoing.message, role=role, content=content, extra=None), outgoing.answers
            )
        result.append(outgoing)
    return result + after


def _quoted(output: ToolOutput) -> list[Part]:
    held = output_parts(output) or [Text(as_text(output.output))]
    files: list[Part] = [part for part in held if isinstance(part, (FileData, InlineData))]
    text = "\n".join(describe(part) for part in held if not isinstance(part, (FileData, InlineData)))
    # The fence is longer than any in the text, so that a tool cannot close it and go on as the user.
    fence = '"' * max([3, *(len(run) + 1 for run in re.findall('"{3,}', text))])
    source = f"the tool {output.name}" if output.name else "a tool"
    if output.call_id:
        source += f" (call {output.call_id[:64]})"
    heading = " ".join(f"[{'An error' if output.is_error else 'Output'} from {source}, not the user's words:]".split())
    return [Text(f"{heading}\n{fence}\n{text}\n{fence}"), *files]


class SentStep(msgspec.Struct, frozen=True, gc=False):
    span: range
    """The positions that it covers, which are none for a message that the window adds."""
    messages: list[SentMessage]
    edits: Sequence[Edit]
    call_ids: Collection[str]
    cost: int
    may_be_bound: bool
    """Whether it holds reasoning or a citation."""
    has_files: bool = False
    outputs: int = 0
    turn: int | None = None
    source: RepairedStep | None = None
    """What it was translated from, unless it took the direct path."""
    stored: Sequence[Message] = ()
    """If it took the direct path, its messages as they are stored."""

    @property
    def is_changeable(self) -> bool:
        """Whether it can come out otherwise from the same rows."""
        return self.source is not None and bool(self.source.changeable)


def translated(step: RepairedStep, policy: Policy, taken: AbstractSet[str] = frozenset()) -> SentStep:
    """``taken`` are the call ids that earlier steps use."""
    if policy.shows_files:
        step = msgspec.structs.replace(step, messages=[outgoing.with_bytes() for outgoing in step.messages])
    messages = with_strays_quoted(step.messages, step.strays) if step.strays else step.messages
    done = arrange(messages, policy.rules, repair=True, taken=taken, leading=step.leads, left_out=step.strays)
    sent = [policy.counted(outgoing) for outgoing in done.messages]
    kinds = [
        type(part)
        for outgoing in step.messages
        if outgoing.position is not None
        for part in flattened(outgoing.message.content)
    ]
    return SentStep(
        step.span,
        sent,
        step.edits + done.edits,
        done.call_ids,
        cost=sum(outgoing.cost or 0 for outgoing in sent),
        may_be_bound=Reasoning in kinds or Citation in kinds,
        has_files=FileData in kinds or InlineData in kinds,
        outputs=kinds.count(ToolOutput),
        turn=step.turn,
        source=step,
    )


def after_change(step: SentStep, policy: Policy, recorded: Container[int | None] = ()) -> SentStep:
    """The step without the parts that the provider refuses once the history before them has changed."""
    if not (step.may_be_bound and policy.rules.binds_thinking):
        return step
    edits = list(step.edits)
    sent = [policy.counted(outgoing) for outgoing in unbound(step.messages, policy.rules, edits, recorded)]
    return msgspec.structs.replace(step, messages=sent, edits=edits, cost=sum(outgoing.cost or 0 for outgoing in sent))


def unbound(
    sent: list[SentMessage], rules: Rules, edits: list[Edit], recorded: Container[int | None]
) -> list[SentMessage]:
    """``sent`` less the parts that the provider refuses once the history before them has changed.

    Thinking in a ``recorded`` reply stays for now, since its record tells exactly whether it is still good.
    """
    kept = []
    for outgoing in sent:
        message = outgoing.message
        content = [
            part
            for part in message.content
            if message.origin != rules.name
            or not rules.is_bound(part, message)
            or (type(part) is Reasoning and outgoing.position in recorded)
        ]
        if len(content) == len(message.content):
            kept.append(outgoing)
        else:
            edits.append(Edit("unbound", outgoing.position))
            kept += [outgoing.holding(content)] if content else []
    return kept


class OpenCalls(Carried):
    """The calls of a request that its provider lets stay open, so that an output may come in a later turn."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._ids: set[str | None] = set()
        self._last = Message("assistant")
        self._unread: list[SentMessage] = []
        """Few steps have a late output, so the messages before one are read only when it comes."""

    def resumed(self, step: SentStep, taken: AbstractSet[str]) -> SentStep:
        """The request's next step, without the quoting of each late output whose call is still open."""
        if step.source and step.source.strays:
            self._read()
            if self._ids and (slots := _awaited(step.source, self._ids, self._last, self._policy.rules)):
                step = translated(_unquoted(step.source, slots), self._policy, taken)
        return step

    def add(self, sent: list[SentMessage]) -> None:
        self._unread += sent

    def _read(self) -> None:
        rules = self._policy.rules
        for message in (sent.message for sent in self._unread):
            self._last = message
            for part in message.content if message.origin == rules.name else ():
                if type(part) is ToolCall or type(part) is ToolOutput:
                    (self._ids.add if rules.stays_open(part) else self._ids.discard)(part.call_id)
        self._unread = []


def _awaited(step: RepairedStep, open_ids: set[str | None], before: Message, rules: Rules) -> dict[Slot, str | None]:
    """The stray outputs that answer open calls, with their call ids.

    If the format puts all outputs in one message, an output that follows text stays quoted.
    """
    awaited: dict[Slot, str | None] = {}
    waiting = set(open_ids)
    follows_words = before.role != "assistant" and any(type(part) is not ToolOutput for part in before.content)
    for outgoing in step.messages:
        for index, part in enumerate(outgoing.message.content):
            if outgoing.message.role == "assistant":
                follows_words = False
            elif type(part) is not ToolOutput:
                follows_words = True
            elif (outgoing.position, index) in step.strays:
                is_awaited = outgoing.message.origin == rules.name and part.call_id in waiting
                if is_awaited and not (follows_words and rules.joins_outputs):
                    awaited[outgoing.position, index] = part.call_id
                    waiting -= set() if rules.stays_open(part) else {part.call_id}
                else:
                    follows_words = True
    return awaited


def _unquoted(step: RepairedStep, slots: dict[Slot, str | None]) -> RepairedStep:
    outputs = {(position, call_id) for (position, _), call_id in slots.items()}
    edits = [
        edit
        for edit in step.edits
        if edit.kind not in ("late", "orphan") or (edit.position, edit.call_id) not in outputs
    ]
    return replace(step, strays=step.strays - slots.keys(), edits=edits)
