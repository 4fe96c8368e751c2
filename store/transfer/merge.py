"""Storing a conversation that was read from a file: its tree is compared with the stored one, and the rest is added."""

import functools
import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from operator import attrgetter

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from store.database import schema
from store.database.encoding import Encoded, encoded_messages, label
from store.database.session import Mode, Session
from store.errors import Conflict, NotOwner
from store.log import branches, calls, edits, requests, rows
from store.log.branches import ROOT, Parent
from store.log.conversations import Head, link_to_call_id, stored_info
from store.log.messages import Location, entries_on, location_of
from store.log.rows import PAGE_BYTES
from store.log.state import Values, state_value
from store.log.transaction import Change, Scope, Shared, Transaction
from store.model import arguments
from store.model.arguments import END
from store.model.json import dumps, plain
from store.model.message import Message, given_id
from store.model.owners import EVERYONE
from store.model.parts import Part, Reasoning, Text, ToolOutput
from store.model.results import Entry, Status, as_microseconds
from store.model.steps import Place, Placer, parse_ref
from store.transfer.transcript import IMPORTED_TOOLS, Imported, Node, Transcript

_PAGE = 64
_LAST_TIME = as_microseconds(datetime(9999, 1, 1, tzinfo=UTC))
_PRUNED = -1
"""The nonce that stands for a message that a prune has removed."""
_AFTER_PRUNED = "messages that follow pruned ones"
_LATE_FIELDS = ("model", "usage", "stop_reason")
"""A log can give these some lines after the reply itself."""


def store_transcript(
    shared: Shared, transcript: Transcript, id: str, *, parent: str | None, owner: str | None
) -> tuple[str, Imported]:
    """With a ``parent``, ``id`` is the child's name. Returns the id that it is stored under."""
    if owner is None and transcript.owner not in (None, UNSET):
        owner = arguments.name(transcript.owner, "Its owner")
    scope = Scope(shared, arguments.name(id if parent is None else parent, "Its id"), owner or EVERYONE)
    with shared.database.session(Mode.WRITE) as session, scope.lock(session, create=True) as log:
        if owner is None and transcript.owner is None and log.head.owner is not None:
            reason = f"its owner is null, and conversation {scope.id!r} has one."
            raise NotOwner(reason, argument="owner", advice="Give owner=, or another id=.")
        if parent is None:
            added, children = _store(log, transcript), _children(log, scope, transcript.children)
        else:
            added, children = Imported(), _children(log, scope, [replace(transcript, id=id)])
            scope = children[0][0]
        for child_scope, child in children:
            with child_scope.lock(session) as child_log:
                if child.call_id:
                    _link(child_log, child.call_id)
                added += _store(child_log, child)
                children += _children(child_log, child_scope, child.children)
    return scope.id, added


def _children(parent: Transaction, scope: Scope, transcripts: list[Transcript]) -> list[tuple[Scope, Transcript]]:
    """Make the children's conversations, for the caller to fill."""
    return [(edits.child(parent, scope, child.id), child) for child in transcripts]


def _link(child: Transaction, call_id: str) -> None:
    """Say which of its parent's calls a child works for, unless that is stored already."""
    info = stored_info(child.session, child.id)
    link = info and info.parent and not info.parent_call and link_to_call_id(child.session, info.parent, call_id)
    if link:
        child.describe(parent_call=link)


def _store(log: Transaction, transcript: Transcript) -> Imported:
    match = _matched(log.session, log.head, transcript)
    if count := len(match.new) + len(match.grown):
        if log.head.draft_id is not None:
            raise Conflict(f"a reply is being streamed into conversation {log.id!r}. Import it when that has ended.")
        _Graft(log, transcript, match).write()
    is_changed = _describe(log, transcript, match) or count or log.is_new
    added = Imported(conversations=1, messages=count) if is_changed else Imported(unchanged=1)
    return replace(added, passed_over=transcript.passed_over + match.passed_over)


# Comparing the file's tree with the stored one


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
    passed_over: Counter[str] = msgspec.field(default_factory=Counter)
    """What the store has otherwise, and keeps; and new messages that follow a pruned one, and so have no place."""
    taken: set[Parent] = set()
    """The position and nonce of every stored message. No new one may have the same."""


def _nonce_of(node: Node) -> int | None:
    """A record with an id and a time of its own gets a nonce from them, by which a later import knows it."""
    if node.key is None or node.time is None:
        return None
    return int.from_bytes(hashlib.sha256(dumps([node.key, node.time]).encode()).digest()[:6])


def _matched(session: Session, head: Head, transcript: Transcript) -> Match:
    """Raises `Conflict` if the file and the store each have a message at some place that the other lacks."""
    nodes, match = transcript.nodes, Match()
    following = _tree(session, head) if head.version else {}
    match.taken = {stored.as_parent for stored in chain(*following.values())}

    @functools.lru_cache(4)
    def page(branch: int, number: int) -> dict[int, Entry]:
        entries = entries_on(session, head, number * _PAGE, (number + 1) * _PAGE, branch=branch)
        return {entry.position: entry for entry in entries}

    def entry(stored: StoredAt) -> Entry:
        return page(stored.branch, stored.position // _PAGE)[stored.position]

    if head.message_count == len(nodes) < head.next_position:  # An export lacks the gaps that a prune left.
        kept = (stored for stored in chain(*following.values()) if not stored.branch and stored.nonce != _PRUNED)
        pairs = zip(sorted(kept, key=attrgetter("position")), nodes, strict=True)
        if all(_same(entry(stored).message.content, node.message.content) for stored, node in pairs):
            return match
    on_the_path, new = set(transcript.path()), set()
    parents_of_new: list[Parent] = []
    for index, node in enumerate(nodes):
        if node.parent in new:
            new.add(index)
            continue
        if node.parent is not None and node.parent not in match.stored:
            match.passed_over[_AFTER_PRUNED] += 1
            continue
        parent = ROOT if node.parent is None else match.stored[node.parent].as_parent
        candidates, nonce = following.get(parent, []), _nonce_of(node)
        counterpart = next((stored for stored in candidates if stored.nonce == nonce), None)
        unpruned = (stored for stored in candidates if stored.nonce != _PRUNED)
        counterpart = counterpart or _closest([(stored, entry(stored).message) for stored in unpruned], node.message)
        gaps = [stored for stored in candidates if stored.nonce == _PRUNED]
        if counterpart := counterpart or (gaps[0] if gaps and index in on_the_path else None):
            candidates.remove(counterpart)
            match.stored[index] = counterpart
            if counterpart.nonce != _PRUNED:
                _compare(match, index, entry(counterpart), node.message)
        elif parent.nonce == _PRUNED or Parent(parent.position + 1, _PRUNED) in match.taken:
            match.passed_over[_AFTER_PRUNED] += 1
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


def _tree(session: Session, head: Head) -> dict[Parent, list[StoredAt]]:
    """For each message, those that follow it. Pruned messages have stand-ins, so that the others keep their depth."""
    following: dict[Parent, list[StoredAt]] = defaultdict(list)
    last = {0: ROOT} | {record.branch: branches.parent_of(record) for record in branches.records(session, head.id)}

    def fill_gaps(branch: int, position: int) -> None:
        for gap in range(last[branch].position + 1, position):
            if not any(stored.nonce == _PRUNED for stored in following[last[branch]]):
                following[last[branch]].append(StoredAt(branch, gap, _PRUNED))
            last[branch] = Parent(gap, _PRUNED)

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
        match.passed_over["messages that differ from the stored ones"] += 1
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


def _with_stored_changes(new: Message, stored: Message) -> Message:
    """A message that has grown keeps its id, its pin and its rating."""
    metadata = {**(new.metadata or {}), **(stored.metadata or {})} or None
    return replace(new, id=stored.id, pinned=stored.pinned or new.pinned, metadata=metadata)


# Writing what is new


class _Graft:
    """The messages that a file adds to a conversation, on any branch and under the file's own times."""

    def __init__(self, log: Transaction, transcript: Transcript, match: Match) -> None:
        self._log, self._transcript, self._match = log, transcript, match
        self._nodes, self._times = transcript.nodes, _times_of(transcript)
        self._is_first = not log.head.version

    def write(self) -> None:
        log, match, new = self._log, self._match, set(self._match.new)
        times = [self._times[at] for at in (*match.new, *match.grown)]
        log.date(max(times) if self._is_first else max(*times, log.head.updated_at + 1))
        log.raise_version(created_at=min(times) if self._is_first else log.head.created_at)
        self._complete()
        path = self._transcript.path()
        new_on_path = [at for at in path if at in new]
        tip = branches.message_before(log.session, log.id, END)
        is_tip_matched = any(stored.as_parent == tip for stored in match.stored.values())
        # The file's current path becomes the store's, unless the stored one has gone on and the file's has not.
        if new_on_path or (new and is_tip_matched and all(at in match.stored for at in path)):
            last = [match.stored[at] for at in path if at not in new][-1:]
            self._end_with(last[0].as_parent if last else ROOT)
        marks = self._marks(new_on_path)
        for batch, _ in self._batches(new_on_path, Location(0, log.head.next_position)):
            log.add(batch, marks=marks)
        self._add_branches(_runs(self._transcript, [at for at in match.new if at not in match.stored]))
        if (summary := self._transcript.summary) and self._is_first and summary.through < log.head.next_position:
            log.add_summary(summary)

    def _complete(self) -> None:
        """Rewrite the messages that were stored while their log was still being written."""
        log, match, changes = self._log, self._match, []
        for at, old in match.grown.items():
            stored, new = match.stored[at], _with_stored_changes(self._nodes[at].message, old.message)
            kept = [index if index < len(old.message.content) else None for index in range(len(new.content))]
            changes.append(Change(Location(stored.branch, stored.position), old, new, kept))
            if new.usage:
                [reply] = encoded_messages(log.id, [new], first=stored.position)
                reply.record.nonce, reply.time = stored.nonce, stored.created_at
                reply.record.position = stored.position
                requests.strike(log.session, log.id, made_at=stored.created_at, nonce=stored.nonce)
                requests.insert(log.session, requests.of_replies(log.head, [reply], None))
        if changes:
            log.rewrite(changes)
        for place, status in self._marks([at for at in match.grown if not match.stored[at].branch]).items():
            if status in ("ok", "error"):
                calls.set_mark(log.session, log.id, place, status)

    def _end_with(self, last: Parent) -> None:
        """Make the current path end with this message. What followed it is kept as a branch."""
        log = self._log
        if (at := location_of(log.session, log.id, last)) and at.branch:
            edits.switch(log, given_id(*last))
        if last.position + 1 < log.head.next_position:
            log.set_aside(last.position + 1)

    def _add_branches(self, runs: list[list[int]]) -> None:
        if not runs:
            return
        ids = [node.message.id for node in self._nodes if node.message.id]
        for run in runs if len(set(ids)) < len(ids) else ():
            uses = Counter(self._nodes[at].message.id for at in self._transcript.path(run[-1]))
            if repeated := next((id for id, count in uses.items() if id and count > 1), None):
                raise Conflict(f"two messages on one of its branches have the id {repeated!r}.")
        parents = {self._nodes[run[0]].parent for run in runs}
        placers: dict[int | None, Placer] = {None: Placer(spelled=label)}
        placers |= {at: placer.copy() for at, _, placer in self._transcript.placed(label) if at in parents}
        for run in runs:
            self._add_aside(run, placers[self._nodes[run[0]].parent].copy())

    def _add_aside(self, run: list[int], placer: Placer) -> None:
        """A run that is not on the current path continues its parent's branch if that ends there, or begins one."""
        log, above = self._log, self._nodes[run[0]].parent
        parent = ROOT if above is None else self._match.stored[above].as_parent
        at = location_of(log.session, log.id, parent)
        if at and at.branch and branches.position_after(log.session, log.id, at.position, branch=at.branch) is None:
            start = Location(at.branch, parent.position + 1)
        else:
            start = log.new_branch(parent)
        marks = self._marks(run)
        for batch, location in self._batches(run, start):
            log.add_aside(batch, location, marks=marks, placer=placer)

    def _marks(self, run: list[int]) -> dict[Place, Status]:
        statuses = ((parse_ref(ref), status) for at in run for ref, status in self._nodes[at].statuses.items())
        return {place: status for place, status in statuses if place}

    def _batches(self, run: list[int], start: Location) -> Iterator[tuple[list[Encoded], Location]]:
        """``run`` are nodes, each the parent of the next. Each batch comes with where it goes.

        The ledger and the statuses of calls are worked out from whole replies, so no batch ends inside one.
        """
        batch: list[Encoded] = []
        size, first = 0, start.position
        for position, at in enumerate(run, first):
            if size > PAGE_BYTES and self._nodes[at].message.role != "assistant":
                yield batch, Location(start.branch, first)
                batch, size, first = [], 0, position
            batch.append(self._encoded(at, Location(start.branch, position)))
            size += 500 + batch[-1].size
        if batch:
            self._strike_unfinished(run[0])
            yield batch, Location(start.branch, first)

    def _encoded(self, at: int, location: Location) -> Encoded:
        [encoded] = encoded_messages(self._log.id, [self._nodes[at].message], first=location.position)
        nonce = _nonce_of(self._nodes[at])
        if nonce is not None and Parent(location.position, nonce) not in self._match.taken:
            encoded.record.nonce = nonce
        encoded.time = self._times[at]
        self._match.stored[at] = StoredAt(location.branch, location.position, encoded.record.nonce, encoded.time)
        return encoded

    def _strike_unfinished(self, first: int) -> None:
        """A reply that the last import found unfinished was entered as a request. It is now entered at its end."""
        if (above := self._nodes[first].parent) is not None and self._nodes[first].message.role == "assistant":
            message, stored = self._nodes[above].message, self._match.stored[above]
            if message.role == "assistant" and message.usage is None and message.stop_reason is None:
                requests.strike(self._log.session, self._log.id, made_at=stored.created_at, nonce=stored.nonce)


def _times_of(transcript: Transcript) -> list[int]:
    """In microseconds. A message with no time has that of the one before, or the file's first, or else the present."""
    stated = [node.time and 1000 * node.time for node in transcript.nodes]
    known = [at if at and 0 < at < _LAST_TIME else None for at in stated]
    first = next(filter(None, known), time.time_ns() // 1000)
    times: list[int] = []
    newest_after: dict[int | None, int] = {}
    for node, its_own in zip(transcript.nodes, known, strict=True):
        at = its_own or (first if node.parent is None else times[node.parent])
        # Alternatives are listed by their times, so they must not have the same one.
        if node.parent in newest_after and (its_own is None or its_own // 1000 == newest_after[node.parent] // 1000):
            at = max(at, newest_after[node.parent] + 1)
        newest_after[node.parent] = at
        times.append(at)
    return times


def _runs(transcript: Transcript, new: list[int]) -> list[list[int]]:
    """The nodes as chains, each after the one that it hangs from. A chain goes on with the newest alternative."""
    newest = {transcript.nodes[at].parent: at for at in new}
    runs: list[list[int]] = []
    ending_with: dict[int | None, list[int]] = {}
    for at in new:
        parent = transcript.nodes[at].parent
        if newest[parent] != at or (run := ending_with.pop(parent, None)) is None:
            runs.append(run := [])
        run.append(at)
        ending_with[at] = run
    return runs


def _describe(log: Transaction, transcript: Transcript, match: Match) -> bool:
    """Add the title, metadata and tools that are not stored yet, and say whether there were any."""
    info, columns = stored_info(log.session, log.id), {}
    title, stored = (info.title, info.metadata or {}) if info else (None, {})
    metadata = plain(transcript.metadata, "Its metadata")[0]
    if transcript.title is not None and title is None:
        columns["title"] = edits.title_column(transcript.title)
    if metadata.keys() - stored.keys():
        columns["metadata"] = edits.metadata_column(stored | metadata | stored)
    differing = [key for key in metadata.keys() & stored.keys() if dumps(metadata[key]) != dumps(stored[key])]
    differing += ["title"] if None not in (title, transcript.title) and title != transcript.title else []
    match.passed_over["titles and values of metadata that differ from the stored ones"] += len(differing)
    if columns:
        log.describe(**columns)
    if not transcript.tools:
        return bool(columns)
    # A log that has grown can have more tools.
    tools = state_value(*IMPORTED_TOOLS, transcript.tools)
    if has_new_tools := Values(log.session, log.id).put(tools, if_absent=not (match.new or match.grown)):
        log.touch()
    return bool(columns) or has_new_tools
