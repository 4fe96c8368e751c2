"""Changing stored messages: a note in their metadata, or all of one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from store.database import conversations, editing, rewriting
from store.database.conversations import Head
from store.database.entries import entry_at
from store.database.locating import Location
from store.database.records import encoded
from store.database.session import Session
from store.errors import InvalidArgument
from store.model.json import is_strict, plain
from store.model.message import Message
from store.model.parts import Part, ToolCall, ToolOutput
from store.model.results import Entry
from store.model.validation import checked
from store.repository.integrity import place_again
from store.repository.locating import locate
from store.repository.scope import Scope


class Change(NamedTuple):
    at: Location
    old: Entry
    new: Message
    former_indexes: Sequence[int | None]
    """For each new part, the index of the old part that it continues."""


def apply_changes(session: Session, head: Head, changes: Sequence[Change]) -> None:
    """Write the changes, raise the version, and pair the current path again from the first of them."""
    start = min((change.at.position for change in changes if not change.at.branch), default=None)
    if start is not None:
        editing.reopen_calls(session, head, start, head.id)
    tokens = head.tokens
    for change in changes:
        new = encoded(head.id, checked(change.new, change.at.position))
        rewriting.rewrite(session, head.id, change.at, new, change.former_indexes)
        tokens += 0 if change.at.branch else new.record.tokens - change.old.tokens
    after = head.rewritten(version=head.version + 1, tokens=tokens)
    conversations.advance(session, head, after)
    if start is not None:
        place_again(session, after, start)


def replace_message(scope: Scope, where: int | str, message: Message, expect: int | None) -> None:
    if not isinstance(message, Message):
        raise InvalidArgument(f"replace takes one Message, not a {type(message).__name__}. formats.read() makes those.")
    message = checked(message, 0)
    with scope.shared.writing() as session:
        head, at = locate(scope, session, scope.lock(session, expect), where)
        old = entry_at(session, head, at)
        if message.id not in (None, old.id):
            raise InvalidArgument(f"The message has the id {old.id!r}, which cannot change. Leave the new one's out.")
        new = replace(message, id=old.message.id, pinned=old.message.pinned or message.pinned)
        apply_changes(session, head, [Change(at, old, new, _same_calls(old.message, new))])
    scope.shared.forget(scope.id)


def _same_calls(old: Message, new: Message) -> list[int | None]:
    """A call or an output with the same id is the same one, whatever it now says. So a call that waited still waits."""
    unmatched: dict[object, list[int]] = {}
    for index, part in enumerate(old.content):
        unmatched.setdefault(_identity(part), []).append(index)
    return [indexes.pop(0) if (indexes := unmatched.get(_identity(part))) else None for part in new.content]


def _identity(part: Part) -> object:
    return (type(part), part.call_id or part.name) if isinstance(part, (ToolCall, ToolOutput)) else None


def annotate(scope: Scope, where: int | str, metadata: dict[str, Any]) -> None:
    notes = plain(metadata, "metadata")[0]
    if not isinstance(notes, dict):
        raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
    with scope.shared.writing() as session:
        head, at = locate(scope, session, scope.lock(session), where)
        if not notes:
            return
        merged = plain({**(entry_at(session, head, at).message.metadata or {}), **notes}, "metadata")[0]
        rewriting.set_metadata(session, scope.id, at, merged)
        after = head.changed()
        conversations.advance(session, head, after)
        if not at.branch and not is_strict(notes):  # Only strict JSON can be sent as it is stored.
            editing.reopen_calls(session, after, at.position, scope.id)
            place_again(session, after, at.position)
    scope.shared.forget(scope.id)
