"""A conversation's own row, which is also its lock."""

import time
from typing import Any

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, Update, false, literal_column, select, text, tuple_, update

from store.database.codec import decode_text
from store.database.declaring import Record, columns_of
from store.database.dialect import conflicting_insert
from store.database.marks import new_mark
from store.database.session import Session, given, own, statement
from store.database.tables import conversations, messages, summaries, windows
from store.errors import DatabaseError
from store.model.json import loads
from store.model.results import ConversationInfo, as_time
from store.model.steps import Summary

_c = conversations.c
IS_PINNED = text("pinned AND pinned = true")
"""The first half repeats the index's condition, and the second matches its column. SQLite needs both to choose it."""


class Head(msgspec.Struct, frozen=True, gc=False):
    """The state of a conversation at one moment."""

    id: str
    owner: str | None
    version: int
    message_count: int
    tokens: int
    next_position: int
    created_at: int
    updated_at: int
    history_mark: int
    """While this stays the same, messages have only been added, so what was read stays true."""
    write_mark: int
    """While this stays the same, nothing has been written, but for the events of a draft."""
    draft_mark: int | None = None

    def next_time(self) -> int:
        """Now, but later than the last change, whatever the clocks say."""
        return max(time.time_ns() // 1000, self.updated_at + 1)

    def changed(self, **fields: int | None) -> "Head":
        """The head after a write that sets ``fields``, and leaves the stored messages as they are."""
        return msgspec.structs.replace(self, updated_at=self.next_time(), write_mark=new_mark(), **fields)

    def rewritten(self, **fields: int) -> "Head":
        """The head after a write that removes or alters stored messages."""
        return self.changed(history_mark=new_mark(), **fields)


_HEAD = columns_of(Head, conversations)
_FIXED = ("id", "owner", "created_at")
_CHANGING = {name: f"new_{name}" for name in Head.__struct_fields__ if name not in _FIXED}


@statement
def _head(lock: bool) -> ClauseElement:
    query = select(*_HEAD).where(own(conversations))
    return query.with_for_update(key_share=True) if lock else query


def head(session: Session, id: str) -> Head | None:
    found = session.row(_head(False), conversation=id)
    return Head(*found) if found else None


@statement
def _write_nothing() -> ClauseElement:
    return update(conversations).values(version=0).where(false())


def take_write_lock(session: Session) -> None:
    """In a host's SQLite transaction: a write that comes after a read cannot wait for the lock, and this one can."""
    session.run(_write_nothing())


def lock(session: Session, id: str) -> Head | None:
    """In a statement of its own, so that the next one sees the work of the writer that it waited for."""
    found = session.row(_head(True), conversation=id)
    return Head(*found) if found else None


class Outline(msgspec.Struct, frozen=True, gc=False):
    """What a window needs to know before it reads any message."""

    head: Head
    summary: Summary | None
    first: int | None
    """The position of the first message that is not a system message."""
    compaction: int | None
    last_nonce: int | None
    has_pins: bool
    record: str | None
    """The newest record of a window."""


@statement
def _outline() -> ClauseElement:
    one, m = literal_column("1", _c.next_position.type), messages.c
    newest = select().where(own(summaries)).order_by(summaries.c.through.desc()).limit(one)
    spoken = select(m.position).where(own(messages), m.role != literal_column("'system'")).order_by(m.position)
    last = select().where(own(messages)).order_by(m.position.desc()).limit(one)
    found = [newest.add_columns(summaries.c.text), newest.add_columns(summaries.c.through), spoken.limit(one)]
    pin = select(m.position).where(own(messages), IS_PINNED).order_by(m.position).limit(one)
    nonce = select(m.nonce).where(own(messages), m.position == _c.next_position - one)
    record = select(windows.c.body).where(own(windows)).order_by(windows.c.position.desc()).limit(one)
    found += [last.add_columns(m.compaction_position), nonce, pin, record]
    return select(*(query.scalar_subquery() for query in found), *_HEAD).where(own(conversations))


def outline(session: Session, id: str) -> Outline | None:
    if (found := session.row(_outline(), conversation=id)) is None:
        return None
    summary, through, first, compaction, nonce, pin, record, *fields = found
    return Outline(
        Head(*fields),
        None if summary is None else Summary(decode_text(summary), through),
        first,
        compaction,
        nonce,
        pin is not None,
        record,
    )


@statement
def _create(dialect: str) -> ClauseElement:
    values = {c.name: given(c.name) for c in _HEAD}
    return conflicting_insert(conversations, dialect).values(values).on_conflict_do_nothing().inline()


def create(session: Session, id: str, owner: str | None) -> Head | None:
    """An empty conversation, locked; ``None`` if the id is taken."""
    now = time.time_ns() // 1000
    made = Head(
        id=id,
        owner=owner,
        version=0,
        message_count=0,
        tokens=0,
        next_position=0,
        created_at=now,
        updated_at=now,
        history_mark=new_mark(),
        write_mark=new_mark(),
    )
    return made if session.run(_create(session.dialect.name), **msgspec.structs.asdict(made)) else None


def advancing(*conditions: ColumnElement[bool]) -> Update:
    """Changes nothing unless the conversation is still as it was seen."""
    unchanged = _c.write_mark == given("seen_mark")
    changes = {name: given(value) for name, value in _CHANGING.items()}
    return update(conversations).where(own(conversations), unchanged, *conditions).values(changes)


def advance_values(seen: Head, new: Head) -> dict[str, Any]:
    values = {value: getattr(new, name) for name, value in _CHANGING.items()}
    values["conversation"], values["seen_mark"] = seen.id, seen.write_mark
    return values


_advance = statement(advancing)


def advance(session: Session, seen: Head, new: Head) -> None:
    """For a caller who holds the lock."""
    session.run(_advance(), **advance_values(seen, new))


@statement
def _describe(*names: str) -> ClauseElement:
    return update(conversations).where(own(conversations)).values({name: given(name) for name in names})


def describe(session: Session, head: Head, **columns: str | None) -> None:
    """Set the title, the metadata or the parent, as their columns hold them."""
    values = {"updated_at": head.next_time(), "write_mark": new_mark(), **columns}
    session.run(_describe(*values), conversation=head.id, **values)


@statement
def _redacted() -> ClauseElement:
    return select(_c.redacted_version).where(own(conversations))


def redacted_version(session: Session, id: str) -> int:
    return session.row(_redacted(), conversation=id)[0] or 0


def note_redaction(session: Session, id: str, version: int) -> None:
    session.run(_describe("redacted_version"), conversation=id, redacted_version=version)


class _Info(Record):
    id: str
    owner: str | None
    title: str | None
    metadata: str | None
    version: int
    message_count: int
    tokens: int
    created_at: int
    updated_at: int
    parent_id: str | None
    child_name: str | None
    parent_call: str | None


@statement
def _infos(one: bool, owned: bool, paged: bool, limited: bool) -> ClauseElement:
    query = select(*columns_of(_Info, conversations))
    if one:
        return query.where(own(conversations))
    query = query.where(_c.parent_id.is_(None))
    if owned:
        query = query.where(_c.owner == given("owner"))
    if paged:
        query = query.where(tuple_(_c.updated_at, _c.id) < tuple_(given("after_time"), given("after_id")))
    query = query.order_by(_c.updated_at.desc(), _c.id.desc())
    return query.limit(given("limit")) if limited else query


def _as_info(row: Any) -> ConversationInfo:
    found = _Info(*row)
    try:
        title, notes = found.title and decode_text(found.title), loads(found.metadata) if found.metadata else None
    except ValueError as error:
        raise DatabaseError(
            f"The title or metadata of conversation {found.id!r} cannot be decoded. Set both again with update()."
        ) from error
    times = as_time(found.created_at), as_time(found.updated_at)
    family = found.parent_id, found.child_name, found.parent_call
    return ConversationInfo(
        found.id, found.owner, title, notes, found.version, found.message_count, found.tokens, *times, *family
    )


def info(session: Session, id: str) -> ConversationInfo | None:
    found = session.row(_infos(True, False, False, False), conversation=id)
    return _as_info(found) if found else None


def infos(
    session: Session, owner: str | None, after: tuple[int, str] | None, limit: int | None
) -> list[ConversationInfo]:
    query = _infos(False, owner is not None, after is not None, limit is not None)
    after_time, after_id = after or (0, "")
    return list(map(_as_info, session.rows(query, owner=owner, after_time=after_time, after_id=after_id, limit=limit)))


@statement
def _children() -> ClauseElement:
    query = select(*columns_of(_Info, conversations)).where(_c.parent_id == given("parent"))
    return query.order_by(_c.created_at, _c.child_name)


def children(session: Session, id: str) -> list[ConversationInfo]:
    return list(map(_as_info, session.rows(_children(), parent=id)))


@statement
def _ids() -> ClauseElement:
    return select(_c.id).where(_c.id > given("after")).order_by(_c.id).limit(given("limit"))


def ids(session: Session, after: str, limit: int) -> list[str]:
    return [id for (id,) in session.rows(_ids(), after=after, limit=limit)]
