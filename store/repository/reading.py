"""Reading one version of a conversation, in as many statements as that takes and with no transaction held."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from store.database import conversations, reading
from store.database.conversations import Head, Outline
from store.database.dialect import Mode
from store.database.session import Session
from store.repository.scope import Scope

T = TypeVar("T")
Sessions = Callable[[], AbstractContextManager[Session]]


class _Removed(Exception):
    """A message was removed since the head was read."""


def consistently(scope: Scope, read: Callable[[Sessions], T]) -> T:
    """If a removal gets in the way, read again in one snapshot, so that no stream of removals can starve a reader."""
    database = scope.shared.database
    try:
        return read(database.session)
    except _Removed:
        pass
    while True:
        try:
            with database.session(Mode.SNAPSHOT) as session:
                return read(within(session))
        except _Removed:  # A host's transaction need not be a snapshot.
            continue


def within(session: Session) -> Sessions:
    return lambda: nullcontext(session)


def confirm(session: Session, head: Head) -> None:
    now = conversations.head(session, head.id)
    if now is None or now.history_mark != head.history_mark:
        raise _Removed


def in_range(
    scope: Scope, fetch: Callable[[Session, Head, int, int], list[T]], start: int, stop: int | None, last: int | None
) -> list[T]:
    def read(sessions: Sessions) -> list[T]:
        with sessions() as session:
            head = scope.permitted(conversations.head(session, scope.id))
            if head is None or last == 0:
                return []
            first: int | None = start
            end = head.next_position if stop is None else min(stop, head.next_position)
            if last is not None and head.message_count == head.next_position:
                first = max(start, end - last)
            elif last is not None:
                first = reading.counted_back(session, head.id, start, end, last)
            found = [] if first is None else fetch(session, head, first, end)
            if not found:
                confirm(session, head)
            return found

    return consistently(scope, read)


def outline(scope: Scope, session: Session) -> Outline | None:
    found = conversations.outline(session, scope.id)
    scope.permitted(found.head if found else None)
    return found
