"""Comparing a file's tree of messages with the stored one, to find what the file adds."""

import functools
import hashlib
from collections import defaultdict
from itertools import chain

import msgspec
from msgspec.structs import replace

from store.database import branches, scanning, tables
from store.database.branches import ROOT, Parent
from store.database.conversations import Head
from store.database.entries import entries_on
from store.database.session import Session
from store.errors import Conflict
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


class Stored(msgspec.Struct, frozen=True, gc=False):
    """Where a message is."""

    branch: int
    position: int
    nonce: int
    created_at: int = 0

    @property
    def as_parent(self) -> Parent:
        return Parent(self.position, self.nonce)


class Match(msgspec.Struct):
    stored: dict[int, Stored] = {}
    """By the index of its node, each message that is stored already."""
    grown: dict[int, Entry] = {}
    """Those of them that the file has more of, as they are stored."""
    new: list[int] = []
    differing: int = 0
    """How many were replaced or redacted in the store, or changed in the file. The stored ones stay."""
    cut_off: int = 0
    """How many new messages follow one that was pruned, and so have no place."""
    taken: set[Parent] = set()


def nonce_of(node: Node) -> int | None:
    """A record with an id and a time of its own gets a nonce from them, by which a later import knows it."""
    if node.key is None or node.time is None:
        return None
    return int.from_bytes(hashlib.sha256(dumps([node.key, node.time]).encode()).digest()[:6])


def matched(session: Session, head: Head, transcript: Transcript) -> Match:
    """Raises `Conflict` if they part ways: where the file has a new message, the store has an unknown one."""
    nodes, path, match = transcript.nodes, transcript.path(), Match()
    following = _tree(session, head) if head.version else {}
    match.taken = {one.as_parent for some in following.values() for one in some}

    @functools.lru_cache(4)
    def page(branch: int, number: int) -> dict[int, Entry]:
        return {one.position: one for one in entries_on(session, head, branch, number * _PAGE, (number + 1) * _PAGE)}

    def entry(at: Stored) -> Entry:
        return page(at.branch, at.position // _PAGE)[at.position]

    if head.message_count == len(nodes) < head.next_position:  # An export lacks the gaps that a prune left.
        kept = sorted((one for some in following.values() for one in some if _is_current(one)), key=_position)
        if all(_same(entry(one).message.content, node.message.content) for one, node in zip(kept, nodes, strict=True)):
            return match
    on_the_path, new = set(path), set()
    first_new: list[Parent] = []
    for index, node in enumerate(nodes):
        if node.parent in new:
            new.add(index)
            continue
        if node.parent is not None and node.parent not in match.stored:
            match.cut_off += 1
            continue
        parent = ROOT if node.parent is None else match.stored[node.parent].as_parent
        candidates, nonce = following.get(parent, []), nonce_of(node)
        found = next((one for one in candidates if one.nonce == nonce), None)
        real = (one for one in candidates if one.nonce != _PRUNED)
        found = found or _likest([(one, entry(one).message) for one in real], node.message)
        gaps = [one for one in candidates if one.nonce == _PRUNED]
        if found := found or (gaps[0] if gaps and index in on_the_path else None):
            candidates.remove(found)
            match.stored[index] = found
            if found.nonce != _PRUNED:
                _compare(match, index, entry(found), node.message)
        elif parent.nonce == _PRUNED or _gap_at(parent.position + 1) in match.taken:
            match.cut_off += 1
        else:
            new.add(index)
            first_new.append(parent)
    for parent in first_new:
        if following.get(parent):
            raise Conflict(
                f"conversation {head.id!r} exists, and has another message at position {parent.position + 1}. "
                "Import this one under another --id."
            )
    match.new = sorted(new)
    return match


def _gap_at(position: int) -> Parent:
    return Parent(position, _PRUNED)


def _position(one: Stored) -> int:
    return one.position


def _is_current(one: Stored) -> bool:
    return not one.branch and one.nonce != _PRUNED


def _tree(session: Session, head: Head) -> dict[Parent, list[Stored]]:
    """For each message, those that follow it. Pruned messages have stand-ins, so that the others keep their depth."""
    following: dict[Parent, list[Stored]] = defaultdict(list)
    last = {0: ROOT} | {one.branch: branches.parent_of(one) for one in branches.records(session, head.id)}

    def reach(branch: int, position: int) -> None:
        for gap in range(last[branch].position + 1, position):
            if not any(one.nonce == _PRUNED for one in following[last[branch]]):
                following[last[branch]].append(Stored(branch, gap, _PRUNED))
            last[branch] = _gap_at(gap)

    for row in scanning.rows(session, tables.messages, head.id):
        one = Stored(row["branch"], row["position"], row["nonce"], row["created_at"])
        if one.branch in last:
            reach(one.branch, one.position)
            following[last[one.branch]].append(one)
            last[one.branch] = one.as_parent
    reach(0, head.next_position)
    return following


def _likest(candidates: list[tuple[Stored, Message]], new: Message) -> Stored | None:
    """Alternatives can say the same, as when a prompt is sent again. The older is then taken first, as in the file."""
    alike = sorted((pair for pair in candidates if pair[1].role == new.role), key=lambda pair: pair[0].created_at)
    ranked = chain(
        (one for one, old in alike if old == new),
        (one for one, old in alike if _same(old.content, new.content)),
        (one for one, old in alike if _grows(old, new) or _grows(new, old)),
    )
    return next(ranked, None)


def _compare(match: Match, index: int, stored: Entry, new: Message) -> None:
    old = stored.message
    if _same(old.content, new.content):
        late = [(getattr(old, name), getattr(new, name)) for name in _LATE_FIELDS]
        has_grown = any(was is None and now is not None for was, now in late) or _spent(new) > _spent(old)
    elif not (has_grown := _grows(old, new, within_a_part=True)) and not _grows(new, old, within_a_part=True):
        match.differing += 1
    if has_grown:
        match.grown[index] = stored


def _spent(message: Message) -> int:
    return message.usage.output_tokens if message.usage else 0


def _grows(old: Message, new: Message, *, within_a_part: bool = False) -> bool:
    """A log that is still being written can end in half a reply, or in some of the outputs for one."""
    is_outputs = bool(old.content) and all(type(part) is ToolOutput for part in old.content)
    if old.role != new.role or not (old.role == "assistant" or is_outputs):
        return False
    begins = new.content[: len(old.content)]
    if within_a_part and begins and not old.stop_reason and _continues(old.content[-1], begins[-1]):
        begins[-1] = old.content[-1]
    return _same(old.content, begins)


def _continues(old: Part, new: Part) -> bool:
    return isinstance(old, (Text, Reasoning)) and type(new) is type(old) and new.text.startswith(old.text)


def _same(one: list[Part], other: list[Part]) -> bool:
    # NaN does not equal itself.
    return one == other or (len(one) == len(other) and len({dumps(msgspec.to_builtins(x)) for x in (one, other)}) == 1)


def with_hosts_changes(new: Message, stored: Message) -> Message:
    """A message that has grown keeps its id, its pin and its rating."""
    metadata = {**(new.metadata or {}), **(stored.metadata or {})} or None
    return replace(new, id=stored.id, pinned=stored.pinned or new.pinned, metadata=metadata)
