"""Reading one version of a conversation, in as many statements as that takes and with no transaction held."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from store.database import conversations, reading
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.session import Session
from store.model.log import Row, Summary
from store.pruning.options import Options
from store.pruning.window import NO_MEMO, Window, make_window
from store.repository.scope import Scope, Seen

T = TypeVar("T")
Sessions = Callable[[], AbstractContextManager[Session]]

_LARGEST_PAGE = 4096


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


def _confirm(session: Session, head: Head) -> None:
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
                _confirm(session, head)
            return found

    return consistently(scope, read)


class StoredLog:
    """``recent`` are the newest rows where they are at hand, and ``tokens`` about how much will be read."""

    def __init__(
        self, sessions: Sessions, head: Head, summary: Summary | None, recent: list[Row], tokens: int | None
    ) -> None:
        self._sessions, self._head, self._recent = sessions, head, recent
        self.version, self.end, self.summary = head.version, head.next_position, summary
        average = max(1, head.tokens // max(1, head.message_count))
        self._first_page = _LARGEST_PAGE if tokens is None else min(_LARGEST_PAGE, tokens * 9 // 8 // average + 8)

    def _range(self, start: int, stop: int) -> list[Row]:
        with self._sessions() as session:
            rows = reading.read_rows(session, self._head, start, stop)
            if not rows:
                _confirm(session, self._head)
        return rows

    def opening(self) -> list[Row]:
        if not self._head.message_count:
            return []
        with self._sessions() as session:
            first = reading.first_after_system(session, self._head.id)
        return self._range(0, self.end if first is None else min(self.end, first + 1))

    def backwards(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        # Only a walk from the newest message is the whole window's. Any other makes up a little.
        page, stop = (self._first_page, self.end) if stop is None else (16, stop)
        if self._recent:
            yield from (row for row in reversed(self._recent) if start <= row.position < stop)
            stop = min(stop, self._recent[0].position)
        later_page = max(16, page // 4)
        while start < stop:
            low = max(start, stop - page)
            rows = self._range(low, stop)
            yield from reversed(rows)
            stop, page, later_page = low, later_page, min(_LARGEST_PAGE, 2 * later_page)
            if start < stop and (not rows or rows[0].position > low):  # The gap that a prune left.
                with self._sessions() as session:
                    before = reading.counted_back(session, self._head.id, start, stop, 1)
                    _confirm(session, self._head)
                stop = start if before is None else before + 1

    def row(self, position: int) -> Row | None:
        return next(iter(self._range(position, position + 1)), None)


def window(scope: Scope, options: Options) -> Window:
    shared, format = scope.shared, options.format.name

    def read(sessions: Sessions) -> Window:
        seen, tip = shared.seen.get(scope.id), shared.tips.get(scope.id)
        with sessions() as session:
            head, summary, nonce, last_nonce = conversations.head_for_window(
                session, scope.id, seen.last_position if seen else 0
            )
        head = scope.permitted(head) or Head(scope.id, None, 0, 0, 0, 0, 0, 0, 0, 0)
        # A rollback or a failover can take messages back without any removal, which is what the nonce shows.
        holds = seen is not None and seen.history_mark == head.history_mark and seen.last_nonce == nonce
        memos = seen.memos if seen and holds else {}
        log = StoredLog(sessions, head, summary, tip.recent if tip and tip.head == head else [], options.budget)
        known = memos[format][0] if options.repeatable and format in memos else NO_MEMO
        made, memo = make_window(log, options, known)
        if options.repeatable and memo.steps and memo is not known:
            singles = [step for step in memo.singles.values() if step]
            size = sum([step.size for step in (*memo.steps, *memo.system, *singles)])
            memos = {**memos, format: (memo, size + (memo.first.size if memo.first else 0))}
            seen = Seen(head.history_mark, head.next_position - 1, last_nonce, memos)
            shared.seen.put(scope.id, seen, sum(size for _, size in memos.values()))
        return made

    return consistently(scope, read)
