"""A conversation's own row, which is also its lock."""

import time
from typing import Any

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, Update, and_, delete, false, select, tuple_, update

from store.database.codec import decode_text
from store.database.session import Session, given, own, statement
from store.database.tables import conversations, messages, metadata, summaries
from store.errors import DatabaseError
from store.model.log import Summary
from store.model.results import ConversationInfo, as_time
from store.model.values import loads

_c = conversations.c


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
    removed_at: int
    """When a message last went, or else the conversation began. While this stands, what was read stays true."""

    def next_time(self) -> int:
        """Now, but later than the last change, whatever the clocks say."""
        return max(time.time_ns() // 1000, self.updated_at + 1)


_HEAD = [_c[name] for name in Head.__struct_fields__]
_CHANGING = ("version", "message_count", "tokens", "next_position", "updated_at", "removed_at")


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


@statement
def _head_for_window() -> ClauseElement:
    newest = select().where(own(summaries)).order_by(summaries.c.through.desc()).limit(1)
    return select(
        newest.add_columns(summaries.c.text).scalar_subquery(),
        newest.add_columns(summaries.c.through).scalar_subquery(),
        select(messages.c.created_at).where(own(messages), messages.c.position == given("position")).scalar_subquery(),
        *_HEAD,
    ).where(own(conversations))


def head_for_window(session: Session, id: str, position: int) -> tuple[Head | None, Summary | None, int | None]:
    """In one trip: the head, the newest summary, and when the message at ``position`` was written."""
    found = session.row(_head_for_window(), conversation=id, position=position)
    if not found:
        return None, None, None
    return Head(*found[3:]), None if found[0] is None else Summary(decode_text(found[0]), found[1]), found[2]


@statement
def _create(dialect: str) -> ClauseElement:
    if dialect == "sqlite":
        from sqlalchemy.dialects.sqlite import insert
    else:
        from sqlalchemy.dialects.postgresql import insert  # type: ignore[assignment]
    return insert(conversations).values({c.name: given(c.name) for c in _HEAD}).on_conflict_do_nothing().inline()


def create(session: Session, id: str, owner: str | None) -> Head | None:
    """An empty conversation, locked; ``None`` if the id is taken."""
    now = time.time_ns() // 1000
    made = Head(id, owner, 0, 0, 0, 0, now, now, now)
    return made if session.run(_create(session.dialect.name), **msgspec.structs.asdict(made)) else None


def advancing(*conditions: ColumnElement[bool]) -> Update:
    """Changes nothing unless the conversation is still as it was seen."""
    unchanged = and_(_c.version == given("seen_version"), _c.updated_at == given("seen_at"))
    changes = {name: given(f"new_{name}") for name in _CHANGING}
    return update(conversations).where(own(conversations), unchanged, *conditions).values(changes)


def advance_values(seen: Head, new: Head) -> dict[str, Any]:
    return {
        "conversation": seen.id,
        "seen_version": seen.version,
        "seen_at": seen.updated_at,
        "new_version": new.version,
        "new_message_count": new.message_count,
        "new_tokens": new.tokens,
        "new_next_position": new.next_position,
        "new_updated_at": new.updated_at,
        "new_removed_at": new.removed_at,
    }


_advance = statement(advancing)


def advance(session: Session, seen: Head, new: Head) -> None:
    """For a caller who holds the lock."""
    session.run(_advance(), **advance_values(seen, new))


@statement
def _describe(*names: str) -> ClauseElement:
    return update(conversations).where(own(conversations)).values({name: given(name) for name in names})


def describe(session: Session, head: Head, **columns: str | None) -> None:
    """Set the title or the metadata, as their columns hold them."""
    session.run(_describe("updated_at", *columns), conversation=head.id, updated_at=head.next_time(), **columns)


@statement
def _infos(one: bool, owned: bool, paged: bool, limited: bool) -> ClauseElement:
    columns = ("id", "owner", "title", "metadata", "version", "message_count", "tokens", "created_at", "updated_at")
    query = select(*(_c[name] for name in columns))
    if one:
        return query.where(own(conversations))
    if owned:
        query = query.where(_c.owner == given("owner"))
    if paged:
        query = query.where(tuple_(_c.updated_at, _c.id) < tuple_(given("after_time"), given("after_id")))
    query = query.order_by(_c.updated_at.desc(), _c.id.desc())
    return query.limit(given("limit")) if limited else query


def _as_info(row: Any) -> ConversationInfo:
    id, owner, title, notes, version, count, tokens, created_at, updated_at = row
    try:
        title, notes = title and decode_text(title), notes and loads(notes)
    except ValueError as error:
        remedy = "Set both again with update()."
        raise DatabaseError(f"The title or metadata of conversation {id!r} cannot be decoded. {remedy}") from error
    return ConversationInfo(id, owner, title, notes, version, count, tokens, as_time(created_at), as_time(updated_at))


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
def _ids(by: str) -> ClauseElement:
    condition, order = {
        "owner": (_c.owner == given("value"), _c.updated_at),
        "before": (_c.updated_at < given("value"), _c.updated_at),
        "after": (_c.id > given("value"), _c.id),
    }[by]
    return select(_c.id).where(condition).order_by(order).limit(given("limit"))


def ids(session: Session, by: str, value: str | int, limit: int) -> list[str]:
    """Some conversations of an ``owner``, last changed ``before`` a time, or with an id ``after`` another."""
    return [id for (id,) in session.rows(_ids(by), value=value, limit=limit)]


@statement
def _delete(table: str) -> ClauseElement:
    return delete(metadata.tables[table]).where(own(metadata.tables[table]))


def remove(session: Session, id: str) -> None:
    """From each table, since a host's SQLite connection may have foreign keys off."""
    for table in reversed(metadata.sorted_tables):
        session.run(_delete(table.name), conversation=id)
