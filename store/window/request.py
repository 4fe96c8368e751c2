"""The last stage: joining steps into the history of one request, and mending that as a whole."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from itertools import pairwise, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from store.formats.extras import JOINS_PREVIOUS, is_compaction
from store.formats.registry import Format, count_apart, writer
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import AnyPart, Reasoning, ToolCall, ToolOutput
from store.model.steps import Log, Summary
from store.model.window import Edit, Plan, SentMessage, Window, digest_of, opener
from store.window.policy import Policy
from store.window.repairs import SentStep, after_change
from store.window.shortening import within_limits
from store.window.steps import Summaries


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
    summary: Summary | None = None


def joined(
    log: Log,
    system: list[SentStep],
    steps: list[SentStep],
    summarised: Summaries,
    policy: Policy,
    plan: Plan,
    gap: range,
) -> History:
    stored, format = log.system, Format(policy.format, policy.codec, policy.rules)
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
            step = after_change(step, policy, recorded)
        sent += step.messages
        has_files = has_files or step.has_files
        if step.edits:
            edits += step.edits
            changed = changed or any(edit.kind in ("masked", "shortened") for edit in step.edits)
    if has_files:
        sent = within_limits(sent, format, policy.settings.slack, edits, recorded)
    if stored or steps or sent:
        sent = format.rules.mend_request(sent, policy.definitions, edits)
        sent = alternating(sent, steps, log, format, edits)
        # No provider takes a request with no history, which is what a log of empty messages comes to.
        if not format.rules.takes_everything and count_apart((one.message for one in sent), format.codec) == len(sent):
            sent = [*sent, opener(edits)]
    if recorded and (valid := with_valid_thinking(sent, recorded, policy.tools_json, format, edits)) != sent:
        sent = format.rules.mend_request(valid, policy.definitions, edits)
    sent = [policy.counted(one) if one.cost is None else one for one in sent]
    tokens = policy.fixed_cost + sum([one.cost or 0 for one in sent])
    stand_ins = format.rules.stand_in_tools(sent) if not policy.definitions else []
    if loaded := stand_ins or format.rules.loaded(policy.definitions, sent):
        as_json = policy.cost(Message("system", dumps(loaded)))
        tokens += format.rules.tools_cost(stand_ins, as_json) if stand_ins and policy.counter is None else as_json
    if policy.counter is None:
        tokens += format.rules.billed_differently(sent)
    return History(steps, sent, edits, tokens, cut, plan, gap, stand_ins)


ASSISTANT_BRIDGE = "[No reply is shown here.]"
USER_BRIDGE = "[Some messages are left out here.]"
_OUT_OF_TURN = {("user", "user"), ("tool", "user"), ("assistant", "assistant")}


def alternating(
    sent: list[SentMessage], steps: list[SentStep], log: Log, format: Format, edits: list[Edit]
) -> list[SentMessage]:
    """``sent`` is the whole request, and ``steps`` are what it was made from after the system prompt."""
    if format.rules.takes_everything:
        return sent
    prompt = [one.message for one in takewhile(lambda one: one.message.role == "system", sent)]
    changes = {at: [_joining(sent[at], edits)] for at in _prompt_to_join(prompt, format)}
    first = len(prompt)
    if first < len(sent) and _lost_its_question(sent, first, log):
        changes[first] = [opener(edits), sent[first]]
    roles = [one.message.role for one in sent]
    if not changes and _OUT_OF_TURN.isdisjoint(pairwise(roles)):
        return sent
    seams = _Seams(sent, steps, edits, everywhere=format.rules.must_alternate)
    for at in [at for at, pair in enumerate(pairwise(roles), 1) if pair in _OUT_OF_TURN]:
        before, one = sent[at - 1].message, sent[at]
        if roles[at] == "assistant":
            if _is_finished(before) and seams.lost_a_step_before(at):
                changes[at] = [_bridge("user", USER_BRIDGE, edits), one]
        elif _speaks(one.message, "user") and seams.changed_before(at):
            can_join = _speaks(before, "user") and len({before.name, one.message.name} - {None}) < 2
            changes[at] = [_joining(one, edits)] if can_join else [_bridge("assistant", ASSISTANT_BRIDGE, edits), one]
    return [new for at, one in enumerate(sent) for new in changes.get(at, (one,))] if changes else sent


class _Seams:
    """Tells whether two neighbours in the request were not neighbours in the log."""

    def __init__(self, sent: list[SentMessage], steps: list[SentStep], edits: list[Edit], everywhere: bool) -> None:
        self._sent, self._everywhere = sent, everywhere
        self._covered = {position for step in steps if step.messages for position in step.span}
        self._quoted = {edit.position for edit in edits if edit.kind in ("late", "orphan")}
        # Where a reply's text was joined to its earlier calls, the step now ends with outputs and not with that text.
        self._unended = {step.span.stop for step in steps if any(edit.kind == "joined" for edit in step.edits)}
        self._thinned = {edit.position for edit in edits if edit.kind in ("dropped", "unbound", "mended")}

    def lost_a_step_before(self, at: int) -> bool:
        """Whether a whole step is missing before ``at``. A reply that lost only some of its messages does not count."""
        return not all(map(self._covered.__contains__, self._between(at)))

    def changed_before(self, at: int) -> bool:
        before, one = self._sent[at - 1 : at + 1]
        spoken = [each.position for each in (before, one) if _speaks(each.message, "user")]
        if self._everywhere or None in spoken or not self._quoted.isdisjoint(spoken) or one.position in self._unended:
            return True
        return self.lost_a_step_before(at) or not self._thinned.isdisjoint(self._between(at))

    def _between(self, at: int) -> range:
        """The positions that the request skips between the stored message before ``at`` and the one at ``at``."""
        earlier = (self._sent[index].position for index in reversed(range(at)))
        last = next((position for position in earlier if position is not None), -1)
        return range(last + 1, self._sent[at].position or 0)


def _lost_its_question(sent: list[SentMessage], first: int, log: Log) -> bool:
    """Whether the window begins with a reply whose question was left out, and has no compaction to replace it."""
    position = sent[first].position
    if position is None or not _speaks(sent[first].message, "assistant"):
        return False
    has_compaction = any(is_compaction(part) for one in sent for part in one.message.content)
    return not has_compaction and any(row.turn is not None for row in log.rows(position, position + 1))


def _prompt_to_join(prompt: list[Message], format: Format) -> range:
    """Which system messages to join to the first. Another format's become one, since many templates take only one."""
    has_crossed = any(message.origin not in (None, format.name) for message in prompt)
    return range(1, len(prompt) if has_crossed and not format.codec.stands_apart(prompt) else 0)


def _speaks(message: Message, role: str) -> bool:
    """Whether ``message`` is something that ``role`` said, as opposed to tool outputs or a provider's own items."""
    kinds = set(map(type, message.content))
    return message.role == role and ToolOutput not in kinds and kinds != {AnyPart}


def _is_finished(reply: Message) -> bool:
    """Providers refuse a user message straight after reasoning, or after a call that has no output yet."""
    return not reply.content or type(reply.content[-1]) not in (Reasoning, ToolCall, AnyPart)


def _joining(one: SentMessage, edits: list[Edit]) -> SentMessage:
    """Mark ``one`` to be joined when the request is written. Until then it keeps its own position and cost."""
    edits.append(Edit("joined", one.position))
    return replace(one, message=replace(one.message, extra={**(one.message.extra or {}), JOINS_PREVIOUS: True}))


def _bridge(role: str, words: str, edits: list[Edit]) -> SentMessage:
    edits.append(Edit("bridged", None))
    return SentMessage(None, Message(role, words))


_encode = msgspec.json.Encoder().encode


class _RunningDigest:
    """The digest of a request as far as it has been written. Like the providers, it ignores cache marks."""

    def __init__(self, apart: list[Message], tools: str | None, format: Format) -> None:
        self._format, self._hashed = format, hashlib.sha256()
        self._hashed.update(
            _encode(format.rules.unmarked(format.codec.write_request(apart, []))) + (tools or "").encode()
        )

    def add(self, message: Message) -> None:
        for entry in self._format.codec.write_message(message):
            self._hashed.update(_encode(self._format.rules.unmarked(entry)))

    def __str__(self) -> str:
        return digest_of(self._hashed)


def request_digest(messages: list[Message], tools: str | None, format: Format) -> str:
    apart = count_apart(messages, format.codec)
    digest = _RunningDigest(messages[:apart], tools, format)
    for message in messages[apart:]:
        digest.add(message)
    return str(digest)


def with_digest(window: Window) -> Window:
    """``window``, with the digest of its request in its record."""
    record = window._record
    digest = request_digest([sent.message for sent in window._sent], window._tools_json, writer(record.settings.format))
    return dataclasses.replace(window, _record=replace(record, digest=digest))


def with_valid_thinking(
    sent: list[SentMessage], recorded: Mapping[int, str], tools: str | None, format: Format, edits: list[Edit]
) -> list[SentMessage]:
    """Leave out thinking whose history has changed. ``recorded`` maps a reply's position to its request's digest."""
    messages: Iterable[Message] = (one.message for one in sent)
    apart, rules = count_apart(messages, format.codec), format.rules
    digest, kept = _RunningDigest([one.message for one in sent[:apart]], tools, format), sent[:apart]
    for one in sent[apart:]:
        message = one.message
        signed_over = None if one.position is None or message.origin != format.name else recorded.get(one.position)
        if signed_over is not None and signed_over != str(digest):
            content = [
                part for part in message.content if type(part) is not Reasoning or not rules.is_bound(part, message)
            ]
            if len(content) < len(message.content):
                edits.append(Edit("unbound", one.position))
                one = one.holding(content)
        if one.message.content or not message.content:
            digest.add(one.message)
            kept.append(one)
    return kept
