"""The rows of a reply that is still arriving. Its events are stored as they came, a chunk for each save."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import ClauseElement, Table, and_, delete, select

from store.database import conversations as heads
from store.database.conversations import Head
from store.database.declaring import columns_of
from store.database.dialect import conflicting_insert
from store.database.session import Session, given, own, statement
from store.database.tables import DraftChunkRecord, DraftRecord, conversations, draft_chunks, drafts

_chunk = draft_chunks.c


def begin(session: Session, head: Head, mark: int, format: str, window_body: str | None) -> None:
    """The caller holds the lock, and there is no draft."""
    session.dialect.insert(session, drafts, [DraftRecord(head.id, format, window_body)])
    heads.advance(session, head, head.changed(draft_mark=mark))


@statement
def _delete(table: Table) -> ClauseElement:
    return delete(table).where(own(table))


def remove(session: Session, head: Head) -> Head:
    """The caller holds the lock. Returns the head as it is now stored."""
    for table in (draft_chunks, drafts):
        session.run(_delete(table), conversation=head.id)
    heads.advance(session, head, after := head.changed(draft_mark=None))
    return after


@statement
def _record() -> ClauseElement:
    return select(*columns_of(DraftRecord, drafts)).where(own(drafts))


def record(session: Session, id: str) -> DraftRecord | None:
    found = session.row(_record(), conversation=id)
    return DraftRecord(*found) if found else None


class Chunks(NamedTuple):
    write_mark: int | None
    """The conversation's, when the chunks were read; ``None`` if it is gone. A new draft always changes it."""
    bodies: list[str]


@statement
def _chunks() -> ClauseElement:
    wanted = and_(_chunk.conversation_id == conversations.c.id, _chunk.first_event >= given("start"))
    joined = conversations.outerjoin(draft_chunks, wanted)
    query = select(conversations.c.write_mark, _chunk.body).select_from(joined)
    return query.where(own(conversations)).order_by(_chunk.first_event)


def chunks(session: Session, id: str, start: int) -> Chunks:
    """Those from event number ``start`` on."""
    rows = session.rows(_chunks(), conversation=id, start=start)
    return Chunks(rows[0][0] if rows else None, [body for _, body in rows if body is not None])


@statement
def _marked(hold: bool) -> ClauseElement:
    query = select(conversations.c.draft_mark).where(own(conversations), conversations.c.draft_mark == given("mark"))
    return query.with_for_update(read=True, skip_locked=True) if hold else query


def is_current(session: Session, id: str, mark: int) -> bool:
    return session.row(_marked(False), conversation=id, mark=mark) is not None


def hold(session: Session, id: str, mark: int) -> bool:
    """Keep the draft from being ended during this transaction. False if it has been, or another has the lock.

    It never waits, so one transaction can hold many drafts with no deadlock, and no conversation delays the others.
    """
    return session.row(_marked(True), conversation=id, mark=mark) is not None


@statement
def _put(dialect: str) -> ClauseElement:
    insert = conflicting_insert(draft_chunks, dialect).values({one.name: given(one.name) for one in _chunk})
    key = list(draft_chunks.primary_key)
    return insert.on_conflict_do_update(index_elements=key, set_={"body": insert.excluded.body}).inline()


def put_chunks(session: Session, records: Sequence[DraftChunkRecord]) -> None:
    """A chunk can be there already, if the connection broke while its commit was being acknowledged."""
    session.each(_put(session.dialect.name), map(msgspec.structs.asdict, records))
