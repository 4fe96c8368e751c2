"""The passes over a request as a whole: the provider's limits, the alternation of roles, and signed thinking.

Each takes the request one stretch at a time, and remembers what it needs of the earlier ones.
"""

import hashlib
import math
from collections.abc import Container, Mapping
from itertools import accumulate, pairwise, takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from store.formats.codec import Codec
from store.formats.content import is_image
from store.formats.extras import JOINS_PREVIOUS, RESPONSE_ONLY, note
from store.formats.registry import broke_off, count_apart
from store.formats.rules import Limits, PrefixChanged, Rules
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    File,
    InlineData,
    Part,
    Reasoning,
    ToolCall,
    ToolOutput,
    each_part,
    facts_of,
    flattened,
)
from store.model.window import Carried, Edit, SentMessage, digest_of, opener
from store.tokens.media import PDF
from store.window.limits import with_images_within
from store.window.policy import Policy
from store.window.repairs import SentStep, unbound

_encode = msgspec.json.Encoder().encode

# A provider's caps on images and on the size of a request.

_HEADROOM = 2**20  # For the tools, and the rest of the request.


class FileLimits(Carried):
    """Gives up the oldest files. They go in batches, so that the request's start does not change with every new one."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._files: list[File] = []
        self._size = 0
        self._given_up: set[int] = set()
        """Indexes of ``_files``."""
        self._unmeasured: list[SentMessage] = []
        self._was_scaled = False

    def pass_over(self, sent: list[SentMessage]) -> None:
        """Take a stretch of a request that has no files so far. It is measured only if one comes."""
        self._unmeasured += sent

    def applied(self, sent: list[SentMessage], recorded: Container[int | None], edits: list[Edit]) -> list[SentMessage]:
        rules = self._policy.rules
        if rules.limits is None:
            return sent
        self._measure(self._unmeasured)
        self._unmeasured, earlier_files, was_changed = [], len(self._files), bool(self._given_up) or self._was_scaled
        as_given, sent = sent, self._scaled_if_many(sent, rules.limits, edits)
        self._measure(sent)
        unwanted = _over_limits(self._files, self._size, rules.limits, self._policy.settings.slack)
        if {number for number in unwanted if number < earlier_files} != self._given_up:
            raise PrefixChanged
        self._given_up = unwanted
        if not unwanted and not self._was_scaled:
            return sent
        numbers = iter(range(earlier_files, len(self._files)))

        def kept(part: Part) -> Part:
            return rules.file_given_up(part) if isinstance(part, File) and next(numbers) in unwanted else part

        result, after_change = [], 0 if was_changed else len(sent)
        for at, outgoing in enumerate(sent):
            if (content := each_part(kept, outgoing.message.content)) is not outgoing.message.content:
                edits.append(Edit("over-limit", outgoing.position))
                outgoing = outgoing.holding(content)
            after_change = after_change if outgoing is as_given[at] else min(after_change, at + 1)
            result.append(outgoing)
        return result[:after_change] + unbound(result[after_change:], rules, edits, recorded)

    def _scaled_if_many(self, sent: list[SentMessage], limits: Limits, edits: list[Edit]) -> list[SentMessage]:
        parts = (part for outgoing in sent for part in flattened(outgoing.message.content))
        images = sum(map(is_image, [*self._files, *(part for part in parts if isinstance(part, File))]))
        if limits.images_if_large is None or images <= limits.images_if_large[0]:
            return sent
        limit = self._policy.rules.image_limit._replace(side=limits.images_if_large[1])
        if not self._was_scaled and any(_longest_side(file) > limit.side for file in self._files):
            raise PrefixChanged
        result = list(sent)
        for at, outgoing in enumerate(sent):
            if (message := with_images_within(limit, outgoing.message)) is not outgoing.message:
                result[at], self._was_scaled = outgoing.holding(message.content), True
                edits.append(Edit("scaled", outgoing.position))
        return result

    def _measure(self, sent: list[SentMessage]) -> None:
        self._files += [
            part for outgoing in sent for part in flattened(outgoing.message.content) if isinstance(part, File)
        ]
        self._size += sum(len(_encode(self._policy.codec.write_message(outgoing.message))) for outgoing in sent)


def _over_limits(files: list[File], size: int, limits: Limits, slack: float) -> set[int]:
    room = limits.request_bytes - min(_HEADROOM, limits.request_bytes // 16)
    sent = {number: file for number, file in enumerate(files) if not note(file, RESPONSE_ONLY)}
    sizes = {number: len(file.data) * 4 // 3 for number, file in sent.items() if isinstance(file, InlineData)}
    unwanted = {number for number, size_of_one in sizes.items() if size_of_one > room}
    images = [number for number, file in sent.items() if is_image(file) and number not in unwanted]
    most = limits.images
    if len(images) > most:
        unwanted.update(images[: min(len(images) - 1, _in_batches(len(images) - most, slack * most))])
    pdfs = [number for number in sizes if sent[number].mime_type == PDF and number not in unwanted]
    unwanted |= _oldest_over(limits.pdf_pages, {number: facts_of(sent[number]).pages or 0 for number in pdfs})
    unwanted |= _oldest_over(
        limits.pdf_bytes, {number: sizes[number] * 3 // 4 for number in pdfs if number not in unwanted}
    )
    excess = size - sum(sizes.get(number, 0) for number in unwanted) - room
    left = [number for number in sizes if number not in unwanted]
    freed = 0
    for number in left:
        if freed >= (excess if number == left[-1] else _in_batches(excess, slack * room)):
            break
        unwanted.add(number)
        freed += sizes[number]
    return unwanted


def _oldest_over(most: int | None, amounts: dict[int, int]) -> set[int]:
    """The files that are over ``most`` alone, and the oldest of the others until their total is within it."""
    if most is None:
        return set()
    newest_first = [number for number in reversed(amounts) if amounts[number] <= most]
    totals = accumulate(map(amounts.__getitem__, newest_first))
    return amounts.keys() - {number for number, total in zip(newest_first, totals, strict=True) if total <= most}


def _in_batches(excess: int, batch: float) -> int:
    size = max(1, int(batch))
    return math.ceil(excess / size) * size


def _longest_side(file: File) -> int:
    return max(facts_of(file).size or (0,))


# Keeping the user and the assistant in turn wherever a window has added or left out a message.
#
# Many chat templates refuse two user messages in a row. Mistral's do not count calls and outputs, so they also refuse
# a user message after an output, and a call after an answer. Where the log itself is like that, it is left so.

ASSISTANT_BRIDGE = "[No reply is shown here.]"
USER_BRIDGE = "[Some messages are left out here.]"
GO_ON = "[Your reply stopped here. Go on.]"
_OUT_OF_TURN = {("user", "user"), ("tool", "user"), ("assistant", "assistant")}
_PAUSES = ("pause_turn", "compaction")
_THINNING = ("dropped", "unbound", "mended")


class Coverage(Carried):
    """What a request's steps have kept of the log, by position. It tells whether two neighbours were so in the log."""

    def __init__(self, *, has_compaction: bool) -> None:
        self.has_compaction = has_compaction
        self.covered: set[int] = set()
        self.thinned: set[int | None] = set()
        self.quoted: set[int | None] = set()
        self.unended: set[int] = set()
        """The ends of the steps whose text was joined to their earlier calls, so that they now end with outputs."""
        self.first_in_a_turn: float = math.inf
        """From here on, every message follows one of the user's in the log."""

    def add(self, step: SentStep) -> None:
        if step.messages:
            self.covered.update(step.span)
        if step.turn is not None and step.span.start < self.first_in_a_turn:
            self.first_in_a_turn = step.span.start
        for edit in step.edits:
            if edit.kind in _THINNING:
                self.thinned.add(edit.position)
            elif edit.kind in ("late", "orphan"):
                self.quoted.add(edit.position)
            elif edit.kind == "joined":
                self.unended.add(step.span.stop)

    def lost_a_step(self, skipped: range) -> bool:
        """A reply that lost only some of its messages does not count."""
        return not all(map(self.covered.__contains__, skipped))

    def lost_its_question(self, sent: SentMessage) -> bool:
        """Whether ``sent``, which begins the history, is a reply whose question is left out and not compacted."""
        is_reply = _speaks(sent.message, "assistant") and not self.has_compaction
        return is_reply and sent.position is not None and sent.position >= self.first_in_a_turn


def alternating(
    sent: list[SentMessage], coverage: Coverage, policy: Policy, edits: list[Edit], *, is_first: bool
) -> list[SentMessage]:
    """``edits`` has those that earlier passes made in this stretch."""
    changes = _opening_changes(sent, coverage, policy, edits) if is_first else {}
    out_of_turn = [
        at
        for at, (before, after) in enumerate(pairwise([outgoing.message for outgoing in sent]), 1)
        if (before.role, after.role) in _OUT_OF_TURN and (after.role != "assistant" or _is_finished(before))
    ]
    if not (changes or out_of_turn):
        return sent
    thinned = {edit.position for edit in edits if edit.kind in _THINNING}

    def was_changed(before: SentMessage, outgoing: SentMessage, skipped: range) -> bool:
        spoken = [each.position for each in (before, outgoing) if _speaks(each.message, "user")]
        if None in spoken or not coverage.quoted.isdisjoint(spoken) or outgoing.position in coverage.unended:
            return True
        return coverage.lost_a_step(skipped) or not (
            thinned.isdisjoint(skipped) and coverage.thinned.isdisjoint(skipped)
        )

    for at in out_of_turn:
        before, outgoing, skipped = sent[at - 1].message, sent[at], _skipped_before(at, sent)
        if outgoing.message.role == "assistant":
            if coverage.lost_a_step(skipped):
                changes[at] = [_bridge("user", USER_BRIDGE, edits), outgoing]
        elif _speaks(outgoing.message, "user") and (
            policy.rules.must_alternate or was_changed(sent[at - 1], outgoing, skipped)
        ):
            can_join = _speaks(before, "user") and len({before.name, outgoing.message.name} - {None}) < 2
            changes[at] = (
                [_joining(outgoing, edits)] if can_join else [_bridge("assistant", ASSISTANT_BRIDGE, edits), outgoing]
            )
    return [new for at, outgoing in enumerate(sent) for new in changes.get(at, (outgoing,))] if changes else sent


def without_prefill(sent: list[SentMessage], rules: Rules, edits: list[Edit]) -> list[SentMessage]:
    """For a model that cannot go on with a reply, the user asks it to. That stays in every later request."""
    was_refused = "prefill" in rules.refused_at(None)
    if rules.takes_prefill and not was_refused:
        return sent
    result: list[SentMessage] = []  # Newest first.
    following = None
    for outgoing in reversed(sent):
        message = outgoing.message
        if message.role == "assistant" and following in (None, "assistant"):
            has_ended = following is None or message.stop_reason is not None
            is_meant_to_go_on = note(message, "prefix") or note(message, "partial") or message.stop_reason in _PAUSES
            if not is_meant_to_go_on and (broke_off(message.stop_reason) or (was_refused and has_ended)):
                result.append(_bridge("user", GO_ON, edits))
        following = following if message.role == "system" else message.role
        result.append(outgoing)
    return result[::-1]


def _opening_changes(
    sent: list[SentMessage], coverage: Coverage, policy: Policy, edits: list[Edit]
) -> dict[int, list[SentMessage]]:
    """By index, what to send in place of the first messages.

    Another format's system messages become one, since many templates take only one.
    """
    prompt = [outgoing.message for outgoing in takewhile(lambda outgoing: outgoing.message.role == "system", sent)]
    has_crossed = any(message.origin not in (None, policy.format) for message in prompt)
    to_join = range(1, len(prompt) if has_crossed and not policy.codec.stands_apart(prompt) else 0)
    changes = {at: [_joining(sent[at], edits)] for at in to_join}
    if (first := len(prompt)) < len(sent) and coverage.lost_its_question(sent[first]):
        changes[first] = [opener(edits), sent[first]]
    return changes


def _skipped_before(at: int, sent: list[SentMessage]) -> range:
    """The positions that the request skips between the stored message before ``at`` and the one at ``at``."""
    earlier = (sent[index].position for index in reversed(range(at)))
    last = next((position for position in earlier if position is not None), -1)
    return range(last + 1, sent[at].position or 0)


def _speaks(message: Message, role: str) -> bool:
    """Whether ``message`` is something that ``role`` said, as opposed to tool outputs or a provider's own items."""
    kinds = set(map(type, message.content))
    return message.role == role and ToolOutput not in kinds and kinds != {AnyPart}


def _is_finished(reply: Message) -> bool:
    """Providers refuse a user message straight after reasoning, or after a call that has no output yet."""
    return not reply.content or type(reply.content[-1]) not in (Reasoning, ToolCall, AnyPart)


def _joining(outgoing: SentMessage, edits: list[Edit]) -> SentMessage:
    """Mark ``outgoing`` to be joined when the request is written. Until then it keeps its own position and cost."""
    edits.append(Edit("joined", outgoing.position))
    return replace(
        outgoing, message=replace(outgoing.message, extra={**(outgoing.message.extra or {}), JOINS_PREVIOUS: True})
    )


def _bridge(role: str, words: str, edits: list[Edit]) -> SentMessage:
    edits.append(Edit("bridged", None))
    return SentMessage(None, Message(role, words))


# Signed thinking is sent only if the history before it is the one that was signed.


class Digest(Carried):
    """The digest of a request as far as it goes. Like the providers, it ignores cache marks."""

    def __init__(self, codec: Codec, rules: Rules, tools_json: str | None) -> None:
        self._codec, self._rules, self._tools_json = codec, rules, tools_json
        self._hashed: hashlib._Hash | None = None
        self.unhashed: list[Message] = []
        """The request's next messages go here. They are hashed only once the `value` is wanted."""

    def add_written(self, apart: list[Message], entries: list[Any]) -> "hashlib._Hash":
        """Hash the next messages, which the caller has written. Only the first ones can stand ``apart``."""
        unmarked = self._rules.unmarked
        if self._hashed is None:
            prompt = _encode(unmarked(self._codec.write_request(apart, [])))
            self._hashed = hashlib.sha256(prompt + (self._tools_json or "").encode())
        self._hashed.update(b"".join(map(_encode, map(unmarked, entries))))
        return self._hashed

    def value(self) -> str:
        return digest_of(self.catch_up())

    def catch_up(self) -> "hashlib._Hash":
        messages, self.unhashed = self.unhashed, []
        apart = count_apart(messages, self._codec) if self._hashed is None else 0
        entries = [entry for message in messages[apart:] for entry in self._codec.write_message(message)]
        return self.add_written(messages[:apart], entries)


def with_valid_thinking(
    sent: list[SentMessage], digest: Digest, recorded: Mapping[int, str], rules: Rules, edits: list[Edit]
) -> list[SentMessage]:
    """Leave out thinking whose history has changed. ``recorded`` maps a reply's position to its request's digest."""
    kept = []
    for outgoing in sent:
        message = outgoing.message
        if outgoing.position is not None and outgoing.position in recorded and message.origin == rules.name:
            content = [
                part for part in message.content if type(part) is not Reasoning or not rules.is_bound(part, message)
            ]
            if len(content) < len(message.content) and recorded[outgoing.position] != digest.value():
                edits.append(Edit("unbound", outgoing.position))
                outgoing = outgoing.holding(content)
        if outgoing.message.content or not message.content:
            digest.unhashed.append(outgoing.message)
            kept.append(outgoing)
    return kept
