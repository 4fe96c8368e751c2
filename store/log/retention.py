"""Taking messages and conversations away for good."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress

from sqlalchemy import ColumnElement, bindparam, delete, select, tuple_

from store.database import remains
from store.database.engine import Database
from store.database.schema import CONVERSATION_TABLES, conversations, owner_state
from store.database.session import Mode, Session, in_conversation
from store.errors import DatabaseError, ErasureWarning, InvalidArgument
from store.log import files, requests
from store.log.conversations import Head, family_of, lock_head
from store.log.drafts import StoredDraft
from store.log.messages import counted_back, read_messages
from store.log.transaction import Scope, Transaction
from store.model.message import Message

_log = logging.getLogger("store")
_FAMILIES_AT_ONCE = 100

_c = conversations.c


def pop(log: Transaction) -> Message | None:
    log.end_draft()
    if (position := counted_back(log.session, log.id, 0, log.head.next_position, 1)) is None:
        return None
    [message] = read_messages(log.session, log.head, position, position + 1)
    log.delete_from(position)
    return message


def prune(log: Transaction, spared: list[int], cut: int) -> int:
    """Delete the messages before ``cut``, but for those at the ``spared`` positions. Returns how many."""
    gaps = zip([0, *(position + 1 for position in spared)], [*spared, cut], strict=True)
    if count := sum(log.delete_between(start, stop) for start, stop in gaps if start < stop):
        log.derive(0)  # An output that came late may have lost its call.
    return count


def delete_family(scope: Scope, expect: int | None) -> None:
    with ExitStack() as on_failure:
        with scope.transaction(expect=expect) as log:
            if family := family_of(log.session, log.head, lock_head) if log.exists else []:
                _remove(log.session, family)
            if family and not scope.database.is_hosted:  # A host may still roll this back.
                scope.deleted.add(log.head.incarnation)
                on_failure.callback(scope.deleted.discard, log.head.incarnation)
        on_failure.pop_all()
    scope.incarnation = None
    if family:
        count = sum(head.message_count for head in family)
        _log.info("Deleted conversation %r, with %d children and %d message(s).", scope.id, len(family) - 1, count)
        remains.empty_wal(scope.database)


def _remove(session: Session, heads: list[Head]) -> None:
    """From each table, since a host's SQLite connection may have foreign keys off."""
    for head in (head for head in heads if head.draft_id is not None):
        with suppress(InvalidArgument, DatabaseError):  # Its writer may have died, and would then never bill it.
            for attempt in StoredDraft(session, head.id).attempts():
                requests.enter(session, head, attempt)
    requests.outlast(session, heads)
    ids = [head.id for head in reversed(heads)]
    session.outdated += ids
    for owner in {head.owner for head in heads}:
        remains.note(session, owner)
    with remains.zeroing(session):
        files.release(session, files.held_by(session, ids))
        for table in reversed(CONVERSATION_TABLES):
            session.each(delete(table).where(in_conversation(table, bindparam("going"))), ({"going": id} for id in ids))


def _remove_all(
    database: Database, wanted: ColumnElement[bool], is_due: Callable[[list[Head]], bool], *, at_once: int
) -> int:
    """Whole families, a few at once, so that no writer waits long. Returns how many families."""
    count, after, key = 0, (-1, ""), (_c.updated_at, _c.id)
    while True:
        with database.session(Mode.WRITE) as session:
            oldest = session.rows(select(*key).where(wanted, tuple_(*key) > after).order_by(*key).limit(at_once))
            if not oldest:
                return count
            # Two who lock in one order cannot deadlock.
            heads = [lock_head(session, id) for id in sorted(id for _, id in oldest)]
            due = list(filter(is_due, (family_of(session, head, lock_head) for head in heads if head)))
            _remove(session, [head for family in due for head in family])
        count, after = count + len(due), tuple(oldest[-1])


def expire(database: Database, before: int, *, owner: str | None) -> int:
    def is_due(family: list[Head]) -> bool:
        return owner in (None, family[0].owner) and all(head.updated_at < before for head in family)

    is_old = (_c.updated_at < before) & _c.parent_id.is_(None)
    which = is_old if owner is None else is_old & (_c.owner == owner)
    if count := _remove_all(database, which, is_due, at_once=_FAMILIES_AT_ONCE):
        _log.info("Expired %d conversation(s) of %s.", count, "all owners" if owner is None else repr(owner))
        remains.empty_wal(database)
    return count


def erase(database: Database, owner: str) -> int:
    def is_due(family: list[Head]) -> bool:
        return family[0].owner == owner

    count = _remove_all(database, (_c.owner == owner) & _c.parent_id.is_(None), is_due, at_once=_FAMILIES_AT_ONCE)
    # These are children whose parent was deleted behind the store's back. They go one at a time, since the order of
    # their ids could put one before its own parent.
    count += _remove_all(database, (_c.owner == owner) & _c.parent_id.is_not(None), is_due, at_once=1)
    with database.session(Mode.WRITE) as session:
        others = session.run(delete(owner_state).where(owner_state.c.owner == owner)) + requests.erase(session, owner)
        orphans = files.owned_by(session, owner)  # Unless a new conversation has them.
        files.release(session, orphans)
        if others or orphans:
            remains.note(session, owner)
    _log.info("Erased owner %r, with %d conversation(s).", owner, count)
    scrub(database, owner, "The conversations are deleted", "erase this owner again")
    return count


def scrub(database: Database, owner: str | None, done: str, remedy: str) -> None:
    """On SQLite, rewrite the file without the bytes of what was deleted, or warn that they are still there."""
    if not remains.clear(database, owner):
        obstacle = "the host's transaction" if database.is_hosted else "a reader on another connection"
        warnings.warn(
            f"{done}, but {obstacle} kept the old bytes from being removed from {database.name}. "
            f"When that has ended, {remedy} on a store with connections of its own.",
            ErasureWarning,
            stacklevel=4,
        )
