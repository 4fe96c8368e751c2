"""A conversation's own row, which is also its lock, and the families that children make."""

import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import Update, bindparam, exists, or_, select, update

from store.database.encoding import decode_text, label, new_mark
from store.database.schema import columns_of, conversations, declared, tool_calls
from store.database.session import ONE, ZERO, Prepared, Session, adding, among, in_conversation, with_key
from store.errors import DatabaseError
from store.model.json import loads
from store.model.results import ConversationInfo, as_time
from store.model.steps import Place, make_ref, parse_ref

_c = conversations.c
_READABLE = 100
"""How much of the parent's id, and of the name, a child's id shows."""


class Head(msgspec.Struct, frozen=True, gc=False):
    """The state of a conversation at one moment. One that does not exist has the defaults."""

    id: str
    owner: str | None
    version: int = 0
    message_count: int = 0
    tokens: int = 0
    next_position: int = 0
    created_at: int = 0
    updated_at: int = 0
    history_mark: int = 0
    """While this stays the same, messages have only been added, so what was read stays true."""
    write_mark: int = 0
    """While this stays the same, nothing has been written, but for the events of a draft."""
    draft_id: int | None = None
    redacted_version: int | None = None
    incarnation: int = 0

    def next_time(self) -> int:
        """Now, but later than the last change, whatever the clocks say."""
        return max(time.time_ns() // 1000, self.updated_at + 1)


HEAD = columns_of(Head, conversations)
_READ = Prepared(select(*HEAD).where(in_conversation(conversations)))
_LOCK = Prepared(select(*HEAD).where(in_conversation(conversations)).with_for_update(key_share=True))


def read_head(session: Session, id: str) -> Head | None:
    row = session.row(_READ, conversation=id)
    return Head(*row) if row else None


def lock_head(session: Session, id: str) -> Head | None:
    """In a statement of its own, so that the next one sees the work of the writer that it waited for."""
    row = session.row(_LOCK, conversation=id)
    return Head(*row) if row else None


def create_head(session: Session, id: str, owner: str | None) -> Head | None:
    """An empty conversation, locked; ``None`` if the id is taken."""
    now = time.time_ns() // 1000
    marks = {name: new_mark() for name in ("history_mark", "write_mark", "incarnation")}
    head = Head(id, owner, created_at=now, updated_at=now, **marks)
    row = dict.fromkeys(_c.keys()) | asdict(head)
    return head if session.run(adding(conversations, session.dialect.name), **row) else None


_CHANGING = {name: f"new_{name}" for name in Head.__struct_fields__ if name not in ("id", "owner", "incarnation")}


def advancing() -> Update:
    """Stores a head, unless the row is no longer as it was seen. It takes the `advance_values`."""
    is_unchanged = _c.write_mark == bindparam("seen_mark")
    changes: dict[str, Any] = {column: bindparam(value) for column, value in _CHANGING.items()}
    return update(conversations).where(in_conversation(conversations), is_unchanged).values(changes)


def advance_values(seen: Head, new: Head) -> dict[str, Any]:
    values = {value: getattr(new, column) for column, value in _CHANGING.items()}
    values["conversation"], values["seen_mark"] = seen.id, seen.write_mark
    return values


def as_info(row: Any) -> ConversationInfo:
    try:
        title, metadata = row.title and decode_text(row.title), loads(row.metadata) if row.metadata else None
    except ValueError as error:
        raise DatabaseError(
            f"The title or metadata of conversation {row.id!r} cannot be decoded. Set both again with update()."
        ) from error
    return ConversationInfo(
        id=row.id,
        owner=row.owner,
        title=title,
        metadata=metadata,
        version=row.version,
        messages=row.message_count,
        tokens=row.tokens,
        created_at=as_time(row.created_at),
        updated_at=as_time(row.updated_at),
        parent=row.parent_id,
        child_name=row.child_name,
        parent_call=row.parent_call,
    )


_INFO = select(conversations).where(in_conversation(conversations))


def stored_info(session: Session, id: str) -> ConversationInfo | None:
    """Its ``parent_call`` is the link as it is stored."""
    row = session.row(_INFO, conversation=id)
    return as_info(row) if row else None


def read_info(session: Session, id: str) -> ConversationInfo | None:
    info = stored_info(session, id)
    return info and _with_call(session, info)


_OWNED = [table for table in declared if "owner" in table.c and not table.foreign_keys]
_ANY_OWNED = Prepared(select(or_(*(exists().where(table.c.owner.is_not(None)) for table in _OWNED))))


def has_owned_rows(session: Session) -> bool:
    """Whether anything in the store belongs to an owner."""
    return bool(session.value(_ANY_OWNED))


def ids_after(session: Session, after: str, limit: int) -> list[str]:
    return session.column(select(_c.id).where(_c.id > after).order_by(_c.id).limit(limit))


def ids_of_owner(session: Session, owner: str) -> list[str]:
    """Children too, oldest change first. They come at once, since a change would move one from page to page."""
    return session.column(select(_c.id).where(_c.owner == owner).order_by(_c.updated_at, _c.id))


def child_id(parent: str, name: str) -> str:
    """The digest keeps it apart from the ids that a host chooses, and from those of other children."""
    digest = hashlib.sha256(f"{parent}\0{name}".encode()).hexdigest()
    return f"{parent[:_READABLE]}/{name[:_READABLE]}~{digest[:16]}"


def children_of(session: Session, parent: Head) -> list[ConversationInfo]:
    query = select(conversations).where(_c.parent_id == parent.id).order_by(_c.created_at, _c.child_name)
    return [_with_call(session, as_info(row)) for row in session.rows(query) if row.owner == parent.owner]


def descendants(session: Session, owners: dict[str, str | None]) -> Iterator[tuple[str, str]]:
    """Each id below the conversations in ``owners``, with its parent's. A child has its parent's owner.

    A level is read only when the one above has been taken, and so can be locked first. Citus has no recursive queries.
    """
    owners, level = dict(owners), list(owners)
    while level:
        children = select(_c.id, _c.parent_id, _c.owner).where(among(session, _c.parent_id, level))
        level = []
        for id, parent, owner in session.rows(children.order_by(_c.parent_id, _c.child_name)):
            if id not in owners and owner == owners[parent]:
                owners[id] = owner
                level.append(id)
                yield id, parent


def family_of(session: Session, head: Head, find: Callable[[Session, str], Head | None] = read_head) -> list[Head]:
    """``head`` and all below it. Parents come first, which is also the order in which to lock them."""
    below = (find(session, id) for id, _ in descendants(session, {head.id: head.owner}))
    return [head, *(member for member in below if member and member.owner == head.owner)]


def link_to_call(session: Session, id: str, call: Place) -> str | None:
    """What a child stores of the call that it works for. Refs are used again, so this also has the call's time."""
    called_at = session.value(select(tool_calls.c.called_at).where(with_key(tool_calls, id, ZERO, *call)))
    return None if called_at is None else f"{make_ref(*call)} {called_at}"


def link_to_call_id(session: Session, id: str, call_id: str) -> str | None:
    """The same for the call with this id, on whatever branch it is."""
    c = tool_calls.c
    query = select(c.position, c.part_index, c.called_at).where(in_conversation(tool_calls, id))
    row = session.row(query.where(c.call_id == label(call_id)).order_by(c.branch, c.position.desc()).limit(ONE))
    return None if row is None else f"{make_ref(row.position, row.part_index)} {row.called_at}"


def _with_call(session: Session, info: ConversationInfo) -> ConversationInfo:
    """With the stored link as a ref; or with none, if that call is not on the parent's current path."""
    if info.parent is None or info.parent_call is None:
        return info
    ref = info.parent_call.partition(" ")[0]
    place = parse_ref(ref)
    is_there = place is not None and link_to_call(session, info.parent, place) == info.parent_call
    return replace(info, parent_call=ref if is_there else None)
