"""Changes to a conversation other than an append: switching, replacing, annotating, forking and the like."""

from typing import Any

from msgspec.structs import replace
from sqlalchemy import bindparam, delete, select, update

from store.database.encoding import encode_text, encoded_messages, new_mark
from store.database.schema import BranchRecord, Travels, conversations, position_in, summaries, travelling
from store.database.session import Session, in_conversation, on_path
from store.errors import Conflict, DatabaseError, InvalidArgument, NotFound
from store.formats.extras import note, noted
from store.log import branches, calls, writer
from store.log.conversations import Head, child_id, link_to_call, read_head, stored_info
from store.log.messages import Location, entry_at, locate, location_of, position_on_path
from store.log.transaction import Change, Scope, Transaction
from store.model import arguments
from store.model.arguments import END
from store.model.json import MAX_PART_BYTES, dumps, is_strict, plain, too_large, utf8_size
from store.model.message import Message
from store.model.owners import EVERYONE
from store.model.parts import SKIPS, Part, ToolCall, ToolOutput
from store.model.steps import parse_ref
from store.model.validation import checked


def _located(log: Transaction, where: int | str) -> Location:
    log.must_exist()
    return locate(log.session, log.id, where)


def switch(log: Transaction, message_id: str) -> None:
    """Make the path through a message current."""
    log.end_draft()
    if not (at := _located(log, message_id)).branch:
        return
    way = _way_to(log, at.branch)
    leaving = branches.position_after(log.session, log.id, way[0].parent_position)
    start = min(way[0].first_position, END if leaving is None else leaving)
    log.set_aside(start)
    for branch, below in zip(way, [*way[1:], None], strict=True):
        _bring_back(log, branch, below)
    log.count_from(start)
    log.session.run(delete(summaries).where(on_path(summaries, log.id), summaries.c.through >= log.head.next_position))
    log.derive(start)  # What comes before the branch may have been replaced or pruned since it was set aside.


def _way_to(log: Transaction, number: int) -> list[BranchRecord]:
    """The branches that lead from the current path down to this one."""
    way = []
    while number:
        branch = branches.record(log.session, log.id, number)
        if branch is None or (parent := location_of(log.session, log.id, branches.parent_of(branch))) is None:
            raise DatabaseError(
                f"A branch of conversation {log.id!r} hangs from nothing. Run `transcript-store db check`."
            )
        way.append(branch)
        number = parent.branch
    return way[::-1]


def _bring_back(log: Transaction, branch: BranchRecord, below: BranchRecord | None) -> None:
    """Move ``branch`` to the current path, as far as the message that ``below`` hangs from. The rest stays aside."""
    session, id, number = log.session, log.id, branch.branch
    rest = branches.position_after(session, id, below.parent_position, branch=number) if below else None
    stop = min(below.first_position, END if rest is None else rest) if below else END
    branches.move(session, id, source=number, target=0, start=branch.first_position, stop=stop)
    branches.unhang(session, branch)
    if below and rest is not None:
        branches.hang(session, id, branches.parent_of(below), rest, branch.version, branch=number)
    else:
        branches.remove(session, id, [number])


def replace_message(log: Transaction, where: int | str, message: Message) -> int:
    """Returns its position."""
    if not isinstance(message, Message):
        raise InvalidArgument(f"replace takes one Message, not a {type(message).__name__}. formats.read() makes those.")
    message = checked(message, 0)
    old = entry_at(log.session, log.head, at := _located(log, where))
    if message.id not in (None, old.id):
        raise InvalidArgument(f"The message has the id {old.id!r}, which cannot change. Leave the new one's out.")
    formers = _same_calls(old.message, message)
    content = [
        part
        if former is None or not (skips := note(old.message.content[former], SKIPS))
        else noted(part, {SKIPS: skips})
        for part, former in zip(message.content, formers, strict=True)
    ]
    new = replace(message, content=content, id=old.message.id, pinned=old.message.pinned or message.pinned)
    log.rewrite([Change(at, old, new, formers)])
    # After a prune, a summary is all that is left of some messages, and could not be made again.
    if new.content != old.message.content and log.head.message_count == log.head.next_position:
        _delete_summaries_of(log, at)
    return at.position


def _delete_summaries_of(log: Transaction, at: Location) -> None:
    """Those that cover a message, on every path that leads through it."""
    session, id = log.session, log.id
    numbers = branches.below(session, id, branches.parents_in(session, id, at.position, END, branch=at.branch))
    covers = branches.on_branch(summaries, id, bindparam("number")), summaries.c.through >= at.position
    session.each(delete(summaries).where(*covers), ({"number": number} for number in (at.branch, *numbers)))


def _same_calls(old: Message, new: Message) -> list[int | None]:
    """A call or an output with the same id is the same one, whatever it now says. So a call that waited still waits."""
    unmatched: dict[object, list[int]] = {}
    for index, part in enumerate(old.content):
        unmatched.setdefault(_identity(part), []).append(index)
    return [indexes.pop(0) if (indexes := unmatched.get(_identity(part))) else None for part in new.content]


def _identity(part: Part) -> object:
    return (type(part), part.call_id or part.name) if isinstance(part, (ToolCall, ToolOutput)) else None


def _set_fields(log: Transaction, at: Location, message: Message) -> None:
    [new] = encoded_messages(log.id, [message], first=at.position)
    writer.rewrite_fields(log.session, log.id, at, new)
    if not at.branch and at.position + 1 < log.head.next_position:  # A kept window reads the last message anew anyway.
        log.describe(notes_mark=new_mark())


def annotate(log: Transaction, where: int | str, metadata: dict[str, Any]) -> None:
    notes, at = _metadata(metadata), _located(log, where)
    if not notes:
        return
    message = entry_at(log.session, log.head, at).message
    _set_fields(log, at, replace(message, metadata={**(message.metadata or {}), **notes}))
    log.overwrote()
    if not at.branch and not is_strict(notes):  # Only strict JSON can be sent as it is stored.
        calls.reopen(log.session, log.id, at.position)
        log.derive(at.position)


def _metadata(value: Any) -> dict[str, Any]:
    if not isinstance(form := plain(value, "metadata")[0], dict):
        raise InvalidArgument(f"metadata must be a dict, not a value of type {type(value).__name__}.")
    return form


def set_pinned(log: Transaction, where: int | str, *, pinned: bool) -> None:
    log.must_exist()
    at = Location(0, position_on_path(log.session, log.id, where))
    _set_fields(log, at, replace(entry_at(log.session, log.head, at).message, pinned=pinned))
    log.raise_version()


def title_column(title: Any) -> str | None:
    if title is not None and utf8_size(arguments.text(title, "title")) > MAX_PART_BYTES:
        raise too_large("title")
    return None if title is None else encode_text(arguments.text(title, "title"))


def metadata_column(metadata: Any) -> str | None:
    return None if metadata is None else dumps(_metadata(metadata))


def fork(source: Transaction, scope: Scope, id: str, stop: int | None) -> Scope:
    """Copy the current path before ``stop`` into a new conversation, with all that travels with forks."""
    session, copy = source.session, Scope(scope.shared, id, scope.owner)
    source.must_exist()
    if (empty := copy.create_head(session, source.head.owner)) is None:
        copy.head(session)
        raise Conflict(f"There is already a conversation {copy.id!r}, so nothing was forked. Use a new id.")
    stop = source.head.next_position if stop is None else min(stop, source.head.next_position)
    for table in travelling(Travels.FORKS):
        is_copied = on_path(table, source.id)
        if table in branches.TRAVELLING:
            is_copied &= position_in(table) < stop
        branches.copy_rows(session, table, is_copied, conversation_id=copy.id, version=1)
    calls.reopen(session, copy.id, stop, source=source.id)
    calls.lose_copies(session, copy.id)
    # These are read and then written, since Citus refuses an update that reads from another shard.
    is_the_source = in_conversation(conversations, source.id)
    title, metadata, lineage = session.row(
        select(*conversations.c["title", "metadata", "lineage"]).where(is_the_source)
    )
    if lineage is None:
        session.run(update(conversations).where(is_the_source).values(lineage=(lineage := new_mark())))
    with Transaction(session, empty, copy.saver) as log:
        log.describe(title=title, metadata=metadata, lineage=lineage)
        log.count_from(0)
        log.touch(next_position=stop)
    return scope.beside(empty, create=scope.create)


def existing_child(scope: Scope, name: str, session: Session, parent: Head) -> Scope:
    head = read_head(session, child_id(parent.id, arguments.name(name, "The child's name")))
    if head is None or head.owner != parent.owner:
        raise NotFound(f"Conversation {parent.id!r} has no child of this name. See children().")
    return scope.beside(head, create=False)


def child(parent: Transaction, scope: Scope, name: str, *, call: str | None = None) -> Scope:
    """Make the conversation of a sub-agent, if need be. ``scope`` is the parent's."""
    name = arguments.name(name, "The child's name")
    columns = {"parent_id": parent.id, "child_name": name}
    if call is not None:
        place = parse_ref(arguments.text(call, "call"))
        if place is None or (link := link_to_call(parent.session, parent.id, place)) is None:
            raise calls.no_such_call(parent.id)
        columns["parent_call"] = link
    id = child_id(parent.id, name)
    with Scope(scope.shared, id, parent.head.owner or EVERYONE).lock(parent.session, create=True) as log:
        if log.head.owner != parent.head.owner:
            raise Conflict(f"The id {id!r} is taken by someone's conversation. Give the child another name.")
        info = stored_info(log.session, id)
        if info and (info.parent is None or info.parent_call != columns.get("parent_call", info.parent_call)):
            log.describe(**columns)
    # If the handle could create its conversation, it would bring a deleted child back without a parent.
    return scope.beside(log.head, create=False)
