"""The conversations of sub-agents."""

import hashlib

from msgspec.structs import replace

from store.database import conversations, families
from store.database.conversations import Head
from store.database.session import Session
from store.errors import Conflict, NotFound
from store.model.results import ConversationInfo
from store.model.steps import parse_ref
from store.repository import arguments
from store.repository.scope import Scope

_READABLE = 100
"""How much of the parent's id, and of the name, a child's id shows."""


def child_id(parent: str, name: str) -> str:
    """The digest keeps it apart from the ids that a host chooses, and from those of other children."""
    digest = hashlib.sha256(f"{parent}\0{name}".encode()).hexdigest()
    return f"{parent[:_READABLE]}/{name[:_READABLE]}~{digest[:16]}"


def child(scope: Scope, name: str, call: str | None) -> Scope:
    name = arguments.name(name, "The child's name")
    # If the handle could create its conversation, it would bring a deleted child back without a parent.
    below = replace(scope, id=child_id(scope.id, name), create=False)
    with scope.shared.writing() as session:
        parent = scope.lock_or_create(session)
        columns = {"parent_id": scope.id, "child_name": name}
        if call is not None:
            columns["parent_call"] = _link_to(session, scope.id, arguments.text(call, "call"))
        head = replace(below, owner=parent.owner, create=True).lock_or_create(session)
        if head.owner != parent.owner:
            raise Conflict(f"The id {below.id!r} is taken by someone's conversation. Give the child another name.")
        found = conversations.info(session, below.id)
        if found and (found.parent is None or found.parent_call != columns.get("parent_call", found.parent_call)):
            conversations.describe(session, head, **columns)
    return below


def _link_to(session: Session, id: str, ref: str) -> str:
    """A ref is used again after its call was removed, so the link also holds the call's time."""
    place = parse_ref(ref)
    if place is None or (time := families.called_at(session, id, place)) is None:
        raise NotFound(f"Conversation {id!r} has no call with this ref. Use the ref of a ToolExchange.")
    return f"{ref.strip()} {time}"


def with_call(session: Session, info: ConversationInfo) -> ConversationInfo:
    """With the stored link as a ref; or with none, if that call is not on the parent's current path."""
    if info.parent is None or info.parent_call is None:
        return info
    ref, _, time = info.parent_call.partition(" ")
    place = parse_ref(ref)
    is_there = place is not None and str(families.called_at(session, info.parent, place)) == time
    return replace(info, parent_call=ref if is_there else None)


def children(scope: Scope) -> list[ConversationInfo]:
    with scope.shared.database.session() as session:
        head = scope.permitted(conversations.head(session, scope.id))
        found = conversations.children(session, scope.id) if head else []
        return [with_call(session, info) for info in found if head and info.owner == head.owner]


def faults(session: Session, head: Head, info: ConversationInfo | None) -> list[str]:
    if info is None or info.parent is None:
        return []
    parent = conversations.head(session, info.parent)
    if parent is not None and parent.owner == head.owner:
        return []
    fault = "is missing" if parent is None else "has another owner"
    return [f"Conversation {head.id!r}: its parent {info.parent!r} {fault}."]
