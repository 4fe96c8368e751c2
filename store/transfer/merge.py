"""Storing a conversation that was read from a file, with its children, in one transaction."""

from msgspec import UNSET
from msgspec.structs import replace

from store.database import branches, conversations, editing, importing, locating, statuses, tables
from store.database.branches import END, ROOT
from store.database.codec import encode_text
from store.database.conversations import Head
from store.database.ledger import spend_records
from store.database.locating import Location
from store.database.records import encoded
from store.database.session import Session
from store.database.state import Values
from store.errors import Conflict, NotOwner
from store.model.json import MAX_PART_BYTES, dumps, plain, too_large, utf8_size
from store.model.message import given_id
from store.model.results import as_microseconds
from store.model.steps import parse_ref
from store.model.validation import checked
from store.repository import arguments
from store.repository.branching import switch
from store.repository.changing import Change, apply_changes
from store.repository.children import child
from store.repository.grafting import Grafter
from store.repository.removing import cut_off
from store.repository.scope import Scope, Shared
from store.repository.state import changes_of
from store.tokens import text_tokens
from store.transfer.match import Match, matched, with_stored_changes
from store.transfer.transcript import IMPORTED_TOOLS, Tally, Transcript


def store_transcript(
    shared: Shared, transcript: Transcript, id: str, *, parent: str | None, owner: str | None
) -> tuple[str, Tally]:
    """With a ``parent``, ``id`` is the child's name. Returns the id that it is stored under."""
    if owner is None and transcript.owner not in (None, UNSET):
        owner = arguments.name(transcript.owner, "Its owner")
    with shared.writing() as session:
        scope = Scope(shared.within(session), arguments.name(id if parent is None else parent, "Its id"), owner, True)
        if owner is None and transcript.owner is None and (head := scope.lock(session)) and head.owner is not None:
            reason = f"its owner is null, and conversation {scope.id!r} has one."
            raise NotOwner(reason, argument="owner", advice="Give owner=, or another id=.")
        scope = scope if parent is None else _child(session, scope, id, transcript.call_id)
        return scope.id, _store(session, scope, transcript)


def _child(session: Session, parent: Scope, name: str, call_id: str | None) -> Scope:
    scope = child(parent, name, None)
    info = conversations.info(session, scope.id)
    if call_id and info and info.parent_call is None and (link := importing.link_to_call(session, parent.id, call_id)):
        importing.set_columns(session, scope.id, parent_call=link)
    return scope


def _store(session: Session, scope: Scope, transcript: Transcript) -> Tally:
    existed = scope.lock(session) is not None
    head = scope.lock_or_create(session)
    match, tally = matched(session, head, transcript), Tally(passed_over=transcript.passed_over.copy())
    tally.passed_over["messages that differ from the stored ones"] += match.differing
    tally.passed_over["messages that follow pruned ones"] += match.after_pruned
    tally.messages = len(match.new) + len(match.grown)
    if tally.messages:
        if head.draft_mark is not None:
            raise Conflict(f"a reply is being streamed into conversation {head.id!r}. Import it when that has ended.")
        _add_messages(session, scope, head, transcript, match)
    is_changed = _describe(session, scope, transcript, tally) or tally.messages or not existed
    tally.conversations, tally.unchanged = (1, 0) if is_changed else (0, 1)
    scope.shared.forget(scope.id)
    for below in transcript.children:
        tally.add(_store(session, _child(session, scope, below.id, below.call_id), below))
    return tally


def _add_messages(session: Session, scope: Scope, before: Head, transcript: Transcript, match: Match) -> None:
    """However many branches this writes or switches, the version rises by one."""
    grafter, new = Grafter(session, transcript, match), set(match.new)
    _complete(session, before, transcript, match)
    path = transcript.path()
    new_on_path = [at for at in path if at in new]
    tip = branches.message_before(session, scope.id, 0, END)
    matched_messages = {stored.as_parent for stored in match.stored.values()}
    # The file's current path becomes the store's, unless the stored one has gone on and the file's has not.
    if new_on_path or (new and tip in matched_messages and all(at in match.stored for at in path)):
        last = [match.stored[at] for at in path if at not in new][-1:]
        _end_with(session, scope, last[0].as_parent if last else ROOT)
    seen = scope.lock_or_create(session)
    head = seen.changed(version=before.version + 1)
    if new_on_path:
        head = grafter.at_the_end(head, new_on_path)
    for run in _runs(transcript, [at for at in match.new if at not in match.stored]):
        grafter.aside(head, run)
    if (summary := transcript.summary) and not before.version and summary.through < head.next_position:
        editing.add_summary(session, scope.id, summary, text_tokens(summary.text))
    times = [grafter.times[at] for at in (*match.new, *match.grown)]
    conversations.advance(
        session, seen, replace(head, updated_at=max(*times, before.version and before.updated_at + 1))
    )
    if not before.version:
        importing.set_columns(session, scope.id, created_at=min(times))


def _complete(session: Session, head: Head, transcript: Transcript, match: Match) -> None:
    """Rewrite the messages that were stored while their log was still being written."""
    changes = []
    for at, old in match.grown.items():
        stored, new = match.stored[at], with_stored_changes(transcript.nodes[at].message, old.message)
        kept = [index if index < len(old.message.content) else None for index in range(len(new.content))]
        changes.append(Change(Location(stored.branch, stored.position), old, new, kept))
        if new.usage:
            row = encoded(head.id, checked(new, stored.position))
            row.record.nonce = stored.nonce
            importing.unspend(session, head.id, [(stored.created_at, stored.nonce)])
            session.dialect.insert(session, tables.spend, spend_records([row], head.owner, stored.created_at))
    if changes:
        apply_changes(session, head, changes)
    for at in match.grown:
        for ref, status in transcript.nodes[at].statuses.items():
            if status == "error" and not match.stored[at].branch and (place := parse_ref(ref)):
                statuses.mark(session, head.id, place, status)


def _end_with(session: Session, scope: Scope, last: branches.Parent) -> None:
    """Make the current path end with this message. What followed it is kept as a branch."""
    at = locating.with_nonce(session, scope.id, *last)
    if at and at.branch:
        switch(scope, given_id(*last), None)
    head = scope.lock_or_create(session)
    if last.position + 1 < head.next_position:
        conversations.advance(session, head, cut_off(session, head, last.position + 1, keep=True))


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


def _describe(session: Session, scope: Scope, transcript: Transcript, tally: Tally) -> bool:
    """Add the title, metadata and tools that are not stored yet, and say whether there were any. The times stay."""
    info, columns = conversations.info(session, scope.id), {}
    title, stored = (info.title, info.metadata or {}) if info else (None, {})
    metadata = plain(transcript.metadata, "Its metadata")[0]
    if transcript.title is not None and title is None:
        if utf8_size(transcript.title) > MAX_PART_BYTES:
            raise too_large("Its title")
        columns["title"] = transcript.title and encode_text(transcript.title)
    if metadata.keys() - stored.keys():
        columns["metadata"] = dumps(stored | metadata | stored)
    differing = [key for key in metadata.keys() & stored.keys() if dumps(metadata[key]) != dumps(stored[key])]
    differing += ["title"] if None not in (title, transcript.title) and title != transcript.title else []
    tally.passed_over["titles and values of metadata that differ from the stored ones"] += len(differing)
    has_new_tools = False
    if transcript.tools:
        [change] = changes_of({IMPORTED_TOOLS[0]: {IMPORTED_TOOLS[1]: transcript.tools}})
        # A log that has grown can have more tools.
        has_new_tools = Values(session, scope.id).put(*change, if_absent=not tally.messages)
    if columns or has_new_tools:
        head = scope.lock_or_create(session).changed()
        updated_at = (
            as_microseconds(info.updated_at) if info and info.updated_at and tally.messages else head.updated_at
        )
        importing.set_columns(session, scope.id, **columns, write_mark=head.write_mark, updated_at=updated_at)
    return bool(columns) or has_new_tools
