"""Comparing a file's tree of messages with the stored one, to find what the file adds."""

import functools
import hashlib
from collections import defaultdict
from itertools import chain
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from store.database import schema
from store.database.session import Session
from store.errors import Conflict
from store.log import branches, rows
from store.log.branches import ROOT, Parent
from store.log.conversations import Head
from store.log.messages import entries_on
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import Part, Reasoning, Text, ToolOutput
from store.model.results import Entry
from store.transfer.transcript import Node, Transcript

_PAGE = 64
_PRUNED = -1
"""The nonce that stands for a message that a prune has removed."""
_LATE_FIELDS = ("model", "usage", "stop_reason")
"""A log can give these some lines after the reply itself."""


class StoredAt(msgspec.Struct, frozen=True, gc=False):
    """Where a stored message is."""

    branch: int
    position: int
    nonce: int
    created_at: int = 0

    @property
    def as_parent(self) -> Parent:
        return Parent(self.position, self.nonce)


class Match(msgspec.Struct):
    """How a file's messages compare with the stored ones. Each is named by the index of its node."""

    stored: dict[int, StoredAt] = {}
    """The messages that are stored already."""
    grown: dict[int, Entry] = {}
    """Those of them that the file has more of, as they are stored."""
    new: list[int] = []
    differing: int = 0
    """How many were replaced or redacted in the store, or changed in the file. The stored ones stay."""
    after_pruned: int = 0
    """How many new messages follow one that was pruned, and so have no place."""
    taken: set[Parent] = set()
    """The position and nonce of every stored message. No new one may have the same."""


def nonce_of(node: Node) -> int | None:
    """A record with an id and a time of its own gets a nonce from them, by which a later import knows it."""
    if node.key is None or node.time is None:
        return None
    return int.from_bytes(hashlib.sha256(dumps([node.key, node.time]).encode()).digest()[:6])


def matched(session: Session, head: Head, transcript: Transcript) -> Match:
    """Raises `Conflict` if the file and the store each have a message at some place that the other lacks."""
    nodes, path, match = transcript.nodes, transcript.path(), Match()
    following = _tree(session, head) if head.version else {}
    match.taken = {stored.as_parent for stored in chain(*following.values())}

    @functools.lru_cache(4)
    def page(branch: int, number: int) -> dict[int, Entry]:
        return {
            entry.position: entry
            for entry in entries_on(session, head, number * _PAGE, (number + 1) * _PAGE, branch=branch)
        }

    def entry(stored: StoredAt) -> Entry:
        return page(stored.branch, stored.position // _PAGE)[stored.position]

    if head.message_count == len(nodes) < head.next_position:  # An export lacks the gaps that a prune left.
        kept = sorted(filter(_is_current, chain(*following.values())), key=attrgetter("position"))
        if all(
            _same(entry(stored).message.content, node.message.content) for stored, node in zip(kept, nodes, strict=True)
        ):
            return match
    on_the_path, new = set(path), set()
    parents_of_new: list[Parent] = []
    for index, node in enumerate(nodes):
        if node.parent in new:
            new.add(index)
            continue
        if node.parent is not None and node.parent not in match.stored:
            match.after_pruned += 1
            continue
        parent = ROOT if node.parent is None else match.stored[node.parent].as_parent
        candidates, nonce = following.get(parent, []), nonce_of(node)
        counterpart = next((stored for stored in candidates if stored.nonce == nonce), None)
        unpruned = (stored for stored in candidates if stored.nonce != _PRUNED)
        counterpart = counterpart or _closest([(stored, entry(stored).message) for stored in unpruned], node.message)
        gaps = [stored for stored in candidates if stored.nonce == _PRUNED]
        if counterpart := counterpart or (gaps[0] if gaps and index in on_the_path else None):
            candidates.remove(counterpart)
            match.stored[index] = counterpart
            if counterpart.nonce != _PRUNED:
                _compare(match, index, entry(counterpart), node.message)
        elif parent.nonce == _PRUNED or _gap_at(parent.position + 1) in match.taken:
            match.after_pruned += 1
        else:
            new.add(index)
            parents_of_new.append(parent)
    for parent in parents_of_new:
        if following.get(parent):
            raise Conflict(
                f"conversation {head.id!r} exists, and has another message at position {parent.position + 1}.",
                argument="id",
                advice="Import this one under another id=.",
            )
    match.new = sorted(new)
    return match


def _gap_at(position: int) -> Parent:
    return Parent(position, _PRUNED)


def _is_current(stored: StoredAt) -> bool:
    return not stored.branch and stored.nonce != _PRUNED


def _tree(session: Session, head: Head) -> dict[Parent, list[StoredAt]]:
    """For each message, those that follow it. Pruned messages have stand-ins, so that the others keep their depth."""
    following: dict[Parent, list[StoredAt]] = defaultdict(list)
    last = {0: ROOT} | {record.branch: branches.parent_of(record) for record in branches.records(session, head.id)}

    def fill_gaps(branch: int, position: int) -> None:
        for gap in range(last[branch].position + 1, position):
            if not any(stored.nonce == _PRUNED for stored in following[last[branch]]):
                following[last[branch]].append(StoredAt(branch, gap, _PRUNED))
            last[branch] = _gap_at(gap)

    for row in rows.scan(session, schema.messages, head.id):
        stored = StoredAt(row["branch"], row["position"], row["nonce"], row["created_at"])
        if stored.branch in last:
            fill_gaps(stored.branch, stored.position)
            following[last[stored.branch]].append(stored)
            last[stored.branch] = stored.as_parent
    fill_gaps(0, head.next_position)
    return following


def _closest(candidates: list[tuple[StoredAt, Message]], new: Message) -> StoredAt | None:
    """The stored alternative that a file's message is: an equal one, else one with its content, else its beginning.

    Alternatives can say the same, as when a prompt is sent again. The older is then taken first, as in the file.
    """
    same_role = sorted((pair for pair in candidates if pair[1].role == new.role), key=lambda pair: pair[0].created_at)
    ranked = chain(
        (stored for stored, old in same_role if old == new),
        (stored for stored, old in same_role if _same(old.content, new.content)),
        (stored for stored, old in same_role if _grows(old, new) or _grows(new, old)),
    )
    return next(ranked, None)


def _compare(match: Match, index: int, stored: Entry, new: Message) -> None:
    old = stored.message
    if _same(old.content, new.content):
        late = [(getattr(old, name), getattr(new, name)) for name in _LATE_FIELDS]
        has_new_field = any(was is None and now is not None for was, now in late)
        has_grown = has_new_field or _output_tokens(new) > _output_tokens(old)
    elif not (has_grown := _grows(old, new, within_a_part=True)) and not _grows(new, old, within_a_part=True):
        match.differing += 1
    if has_grown:
        match.grown[index] = stored


def _output_tokens(message: Message) -> int:
    return message.usage.output_tokens if message.usage else 0


def _grows(old: Message, new: Message, *, within_a_part: bool = False) -> bool:
    """Whether ``new`` completes ``old``. A live log can end in half a reply, or in only some of its outputs."""
    is_outputs = bool(old.content) and all(type(part) is ToolOutput for part in old.content)
    if old.role != new.role or not (old.role == "assistant" or is_outputs):
        return False
    begins = new.content[: len(old.content)]
    if within_a_part and begins and not old.stop_reason and _continues(old.content[-1], begins[-1]):
        begins[-1] = old.content[-1]
    return _same(old.content, begins)


def _continues(old: Part, new: Part) -> bool:
    return isinstance(old, (Text, Reasoning)) and type(new) is type(old) and new.text.startswith(old.text)


def _same(old: list[Part], new: list[Part]) -> bool:
    # NaN does not equal itself, so parts that seem to differ are compared again as JSON.
    return old == new or (len(old) == len(new) and dumps(msgspec.to_builtins(old)) == dumps(msgspec.to_builtins(new)))


def with_stored_changes(new: Message, stored: Message) -> Message:
    """A message that has grown keeps its id, its pin and its rating."""
    metadata = {**(new.metadata or {}), **(stored.metadata or {})} or None
    return replace(new, id=stored.id, pinned=stored.pinned or new.pinned, metadata=metadata)
