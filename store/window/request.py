"""The last stage: a fold over steps, which gives the request.

The passes over a request as a whole take it in stretches. A stretch ends where an earlier request could have ended,
just before a reply, and nearly all that follows leaves it as it is. So only the last stretch is ever unfinished.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from store.formats.extras import JOINS_PREVIOUS
from store.formats.registry import count_apart, entries_of, writer
from store.formats.rules import Prefix, PrefixChanged
from store.model.json import copied, dumps
from store.model.message import Message
from store.model.parts import FileData, InlineData, Reasoning, Text, ToolCall, ToolOutput
from store.model.steps import Row
from store.model.window import Carried, Edit, SentMessage, Window, opener
from store.window.passes import Coverage, Digest, FileLimits, alternating, with_valid_thinking, without_prefill
from store.window.policy import Policy
from store.window.quotes import Quotation
from store.window.ready import on_the_slow_path
from store.window.repairs import OpenCalls, SentStep, after_change
from store.window.steps import Summaries
from store.window.tail import SizedStep, as_it_is, sized

_NEVER_DROPPED = frozenset({Text, ToolCall, ToolOutput, FileData, InlineData})
"""No pass leaves out a message that has a part of one of these kinds."""
_CHANGES = ("masked", "shortened", "refused")
"""The edits after which a history is not the one that later thinking was signed over."""


class RequestBuilder(Carried):
    """`add` the steps in order, then `finish` once, and read the result. It reads no log.

    To go on after a request, `settle` it and finish a `copy` in its place. The original then takes more steps, and
    passes over those alone. The exception is a step that changes what was sent before, as an image does that puts an
    older one over the provider's limit. The passes then start again.
    """

    def __init__(
        self,
        policy: Policy,
        system: list[SentStep],
        stored_system: list[Row],
        summarised: Summaries,
        quotation: Quotation | None = None,
    ) -> None:
        self._policy, self._quotation = policy, quotation
        self.spans: list[range] = []
        """The positions of the steps after the system prompt."""
        self.cut, self._next = (stored_system[0].position, stored_system[-1].position + 1) if stored_system else (0, 0)
        if summarised.compaction is not None and summarised.compaction > self._next:
            self.cut = self._next = summarised.compaction
        self._is_changed = summarised.through is not None and summarised.compaction is None
        """Whether the history so far is other than the one that the next step was written after."""
        self._has_prompt, self._has_files = bool(stored_system), False
        self._call_ids: set[str] = set()
        self._open_calls = OpenCalls(policy)
        self._coverage = Coverage(has_compaction=summarised.compaction is not None)
        self._recorded: dict[int, str] = {}
        self._step_edits = [edit for step in system for edit in step.edits]
        self._unmended = [sent.with_bytes() for step in system for sent in step.messages]
        self._mended = _Stretches(policy)

    def add(self, steps: list[SizedStep], recorded: Mapping[int, str]) -> None:
        """``recorded`` has the digest of the request that each reply among ``steps`` answered, where that is known."""
        self._recorded.update(recorded)
        waiting = steps[::-1]
        while waiting:
            step = waiting.pop()
            sent, ids = step.sent, step.sent.call_ids
            if ids and (len(set(ids)) < len(ids) or not self._call_ids.isdisjoint(ids)):
                if sent.source is not None:  # Translate it again, knowing which ids are taken.
                    sent = sized(step.whole, step.how, self._policy, self._call_ids).sent
                elif not self._may_reuse_ids(sent):
                    waiting += map(as_it_is, reversed(on_the_slow_path(sent, self._policy)))
                    continue
            self._add(self._open_calls.resumed(sent, self._call_ids))

    def _may_reuse_ids(self, step: SentStep) -> bool:
        rules = self._policy.rules
        return rules.takes_everything or all(rules.reuses_ids(sent.message) for sent in step.messages)

    def _add(self, step: SentStep) -> None:
        if step.has_files:
            step = replace(step, messages=list(map(SentMessage.with_bytes, step.messages)))
        self._open_calls.add(step.messages)
        self.spans.append(step.span)
        self._call_ids.update(step.call_ids)
        self._coverage.add(step)
        if step.span:
            if step.span.start != self._next:
                self.cut, self._is_changed = step.span.start, True
            self._next = step.span.stop
        if self._is_changed and step.may_be_bound:
            step = after_change(step, self._policy, self._recorded)
            self._coverage.thinned.update(edit.position for edit in step.edits if edit.kind == "unbound")
        if self._quotation and self._quotation.turn in step.span:
            step = self._quotation.leading(step)
        self._unmended += step.messages
        self._has_files = self._has_files or step.has_files
        if step.edits:
            self._step_edits += step.edits
            self._is_changed = self._is_changed or any(edit.kind in _CHANGES for edit in step.edits)

    def settle(self, following: Sequence[SentMessage] = ()) -> None:
        """Mend, write and hash all but the last stretch, so that no copy has to. It may begin with ``following``."""
        reply = takewhile(lambda sent: sent.message.role == "assistant", following)
        self._mend(_last_stretch([*self._unmended, *reply], self._mended.taken))
        self._mended.write(is_hashed=True)

    def finish(self) -> "RequestBuilder":
        """End the request with the steps that it has."""
        if self._unmended or self.spans or self._has_prompt:
            self._mend(len(self._unmended), is_end=True)
        return self

    def _mend(self, stop: int, *, is_end: bool = False) -> None:
        while is_end or self._mended.taken < stop:
            stretch = self._unmended[self._mended.taken : stop]
            try:
                self._mended.add(stretch, self._coverage, self._recorded, has_files=self._has_files)
                return
            except PrefixChanged:
                self._mended = _Stretches(self._policy)

    @property
    def messages(self) -> list[SentMessage]:
        return self._mended.messages

    @property
    def stand_in_tools(self) -> list[Any]:
        return [tool for _, tool in sorted(self._mended.stand_in_tools.items())]

    def edits(self) -> list[Edit]:
        """The passes' edits are sorted, since the order in which they were made depends on where stretches ended."""
        by_passes = sorted(self._mended.edits, key=lambda edit: (edit.position is None, edit.position, edit.kind))
        return self._step_edits + by_passes

    def tokens(self) -> int:
        policy, mended = self._policy, self._mended
        tokens = policy.fixed_cost + mended.tokens - int(mended.uncounted_reasoning * policy.rules.rates.text)
        if mended.stand_in_tools:
            as_json = policy.cost(Message("system", dumps(tools := self.stand_in_tools)))
            return tokens + (as_json if policy.counter else policy.rules.tools_cost(tools, as_json))
        if mended.loaded_tools:
            loaded = [tool for tool in policy.definitions if dumps(tool) in mended.loaded_tools]
            return tokens + policy.cost(Message("system", dumps(loaded)))
        return tokens

    def write(self, *, is_hashed: bool) -> tuple[dict[str, Any], list[Edit], str]:
        """Once it is finished: the request, which is the caller's to change, its edits, and its digest if asked for."""
        policy, mended = self._policy, self._mended
        mended.write(is_hashed=is_hashed)
        digest = mended.digest.value() if is_hashed else ""
        request = policy.codec.write_request(mended.apart, mended.entries)
        if tools := msgspec.json.decode(policy.tools_json) if policy.tools_json else copied(self.stand_in_tools):
            policy.codec.add_tools(request, tools)
        by_turn = bool(policy.bring_back and self.cut)
        marks_removed = policy.rules.mark_for_cache(request, mended.marked, by_turn=by_turn) if policy.cache else 0
        return request, self.edits() + [Edit("cache-mark", None)] * marks_removed, digest


def _last_stretch(sent: list[SentMessage], start: int) -> int:
    """Where the newest reply after ``start`` begins, if no pass can leave out that reply or the input before it."""
    reply, stays = len(sent), False
    for at in reversed(range(start, len(sent))):
        message = sent[at].message
        has_content = not _NEVER_DROPPED.isdisjoint(map(type, message.content))
        if message.role == "assistant":
            reply, stays = at, has_content or (stays and reply == at + 1)
        elif message.role != "system":
            if stays and has_content and message.role in ("user", "tool"):
                return reply
            stays = False
    return start


class _Stretches(Carried):
    """The stretches of a request that have been through the passes, and what the passes remember of them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.taken = 0
        """How many messages the passes have been given."""
        self.messages: list[SentMessage] = []
        self.edits: list[Edit] = []
        self.tokens = 0
        self.uncounted_reasoning = self._reasoning_in_turn = 0
        """The reasoning of earlier turns and of this one, for a provider that counts only this one's."""
        self.stand_in_tools: dict[str, Any] = {}
        """By their JSON."""
        self.loaded_tools: set[str] = set()
        """The JSON of each deferred definition that the messages name."""
        self._prefix, self._limits = Prefix(policy.definitions), FileLimits(policy)
        self._signed = Digest(policy.codec, policy.rules, policy.tools_json)
        """Of the history that the next thinking must have been signed over."""

        # Most builders only tell whether a cut fits, so the messages are written and hashed when that is asked for.
        self.apart: list[Message] = []
        self.entries: list[Any] = []
        self.marked: list[int] = []
        self.digest = Digest(policy.codec, policy.rules, policy.tools_json)
        self._written = 0

    def add(self, sent: list[SentMessage], coverage: Coverage, recorded: Mapping[int, str], *, has_files: bool) -> None:
        policy, rules, is_first = self._policy, self._policy.rules, self._prefix.is_empty
        edits: list[Edit] = []
        self.taken += len(sent)
        if has_files:
            sent = self._limits.applied(sent, recorded, edits)
        else:
            self._limits.pass_over(sent)
        sent = without_prefill(sent, rules, edits)
        before = self._prefix.copy() if recorded else None
        sent = rules.mend_request(sent, self._prefix, edits)
        self._prefix.is_empty = False
        if not rules.takes_everything:
            sent = alternating(sent, coverage, policy, edits, is_first=is_first)
            # No provider takes a request with no history, which is what a log of empty messages comes to.
            if is_first and count_apart((outgoing.message for outgoing in sent), policy.codec) == len(sent):
                sent = [*sent, opener(edits)]
        if before is not None:
            valid = with_valid_thinking(sent, self._signed, recorded, rules, edits)
            sent = sent if valid == sent else rules.mend_request(valid, before, edits)
        elif rules.binds_thinking:
            self._signed.unhashed += [outgoing.message for outgoing in sent]
        sent = [policy.counted(outgoing) if outgoing.cost is None else outgoing for outgoing in sent]
        self._count(sent)
        self.messages += sent
        self.edits += edits

    def _count(self, sent: list[SentMessage]) -> None:
        policy, rules = self._policy, self._policy.rules
        self.tokens += sum([outgoing.cost or 0 for outgoing in sent])
        if policy.definitions:
            self.loaded_tools.update(map(dumps, rules.loaded(policy.definitions, sent)))
        else:
            self.stand_in_tools.update((dumps(tool), tool) for tool in rules.stand_in_tools(sent))
        if policy.counter is None:
            self.tokens += rules.hidden_cost(sent)
            if not rules.counts_earlier_reasoning:
                self._count_reasoning(outgoing.message for outgoing in sent)

    def _count_reasoning(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.role == "assistant":
                for part in message.content:
                    if type(part) is Reasoning:
                        self._reasoning_in_turn += part.estimated_tokens()
            elif self._reasoning_in_turn and message.role == "user" and ToolOutput not in map(type, message.content):
                self.uncounted_reasoning += self._reasoning_in_turn
                self._reasoning_in_turn = 0

    def write(self, *, is_hashed: bool) -> None:
        messages = [outgoing.message for outgoing in self.messages[self._written :]]
        self._written = len(self.messages)
        # A digest is of each message on its own, so it shares the request's entries only after the last join.
        unjoined = _after_the_joins(messages) if is_hashed else 0
        if unjoined:
            self._write(messages[:unjoined])
            self.digest.unhashed += messages[:unjoined]
            self.digest.catch_up()
        apart, entries = self._write(messages[unjoined:])
        if is_hashed and messages:
            self.digest.add_written(apart, entries)

    def _write(self, messages: list[Message]) -> tuple[list[Message], list[Any]]:
        apart, entries = entries_of(messages, self._policy.codec)
        if self._policy.cache:
            self.marked += [len(self.entries) + at for at in self._policy.rules.marked(entries)]
        self.apart += apart
        self.entries += entries
        return apart, entries

    def copy(self) -> Self:
        other = super().copy()
        other.entries = self._policy.codec.copied_entries(self.entries)
        return other


def _after_the_joins(messages: list[Message]) -> int:
    """The first message after all that are joined. It is no system message, which might be taken for the prompt."""
    joined = [at for at, message in enumerate(messages) if message.extra and JOINS_PREVIOUS in message.extra]
    later = range(joined[-1] + 1 if joined else 0, len(messages))
    return next((at for at in later if messages[at].role != "system"), len(messages)) if joined else 0


def with_digest(window: Window) -> Window:
    """``window``, with the digest of its request in its record. One that was made to be sent has it already."""
    if window._record.digest:
        return window
    digest = digest_of_start(window, [sent.message for sent in window._sent])
    return window._with(_record=replace(window._record, digest=digest))


def digest_of_start(window: Window, messages: list[Message]) -> str:
    """The digest that a request would have if it ended with these first ``messages`` of ``window``."""
    format = writer(window.format)
    digest = Digest(format.codec, format.rules, window._tools_json)
    digest.unhashed += messages
    return digest.value()
