"""Reading one version of a conversation, in as many statements as that takes and with no transaction held."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import TypeVar

from store.database import conversations, reading
from store.database.conversations import Head, Outline
from store.database.dialect import Mode
from store.database.ready import read_ready
from store.database.session import Session
from store.database.statuses import attach_marks
from store.formats.registry import READY_BITS
from store.model.log import ReadyMessages, Row
from store.model.message import MESSAGE_OVERHEAD
from store.model.pairing import Place
from store.model.window import Window
from store.pruning.fitting import make_window
from store.pruning.options import Options
from store.pruning.steps import ListedLog
from store.repository.scope import Scope

T = TypeVar("T")
Sessions = Callable[[], AbstractContextManager[Session]]

_SMALL_PAGE_TOKENS, _LARGEST_PAGE_TOKENS = 500, 2**22
_position = attrgetter("position")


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
    """A conversation as the slow path reads it. ``tokens`` is how much to fetch at first."""

    def __init__(self, sessions: Sessions, outline: Outline, tokens: float) -> None:
        self._sessions, self._head, self._tokens = sessions, outline.head, tokens
        self._page: list[Row] = []
        self._page_covers = range(0)
        self.summary, self.compaction, self.end = outline.summary, outline.compaction, outline.head.next_position
        self.start = self.end if outline.first is None else outline.first
        self.system = self._range(0, self.start) if self.start else []

    def _range(self, start: int, stop: int, tokens: int | None = None) -> list[Row]:
        with self._sessions() as session:
            rows = reading.read_rows(session, self._head, start, stop, tokens)
            attach_marks(session, self._head.id, rows)
            if not rows:
                _confirm(session, self._head)
        return rows

    def _fetch(self, stop: int) -> None:
        """Each page is larger than the last, since masked and shortened steps cost less than their stored tokens."""
        tokens, self._tokens = int(min(self._tokens, _LARGEST_PAGE_TOKENS)), 2 * self._tokens + _SMALL_PAGE_TOKENS
        start = _no_further_than(tokens, self.start, stop)
        self._page = [row for row in self._range(start, stop, tokens) if row.position >= self.start]
        if not self._page:  # The gap that a prune left.
            with self._sessions() as session:
                before = reading.counted_back(session, self._head.id, self.start, start, 1)
                _confirm(session, self._head)
            start = self.start if before is None else before + 1
        self._page_covers = range(self._page[0].position if self._page else start, stop)

    def backwards(self, stop: int) -> Iterator[Row]:
        while stop > self.start:
            if stop - 1 not in self._page_covers:
                self._fetch(stop)
            page, covered = self._page, self._page_covers
            yield from map(page.__getitem__, reversed(range(bisect.bisect_left(page, stop, key=_position))))
            stop = covered.start

    def row(self, position: int) -> Row | None:
        rows = self._page if position in self._page_covers else self._range(position, position + 1)
        at = bisect.bisect_left(rows, position, key=_position)
        return rows[at] if at < len(rows) and rows[at].position == position else None

    def call_name(self, call: Place) -> str:
        with self._sessions() as session:
            part = reading.read_part(session, self._head.id, call)
            _confirm(session, self._head)
        return getattr(part, "name", "")


def outline(scope: Scope, session: Session) -> Outline | None:
    found = conversations.outline(session, scope.id)
    scope.permitted(found.head if found else None)
    return found


def _no_further_than(tokens: int, start: int, stop: int) -> int:
    """A bound for a page of ``tokens``, which keeps a database that plans it badly from reading the whole log."""
    return max(start, stop - 1 - tokens // MESSAGE_OVERHEAD)


def _ready(session: Session, outline: Outline, tokens: float, options: Options) -> ReadyMessages:
    """Masks and a counter have to look at every message, so with those none takes the direct path."""
    bit = READY_BITS.get(options.format.name) if options.format.rules.sends_as_stored else None
    if bit is None or outline.first is None or options.keep_outputs is not None or options.counter is not None:
        return ReadyMessages()
    most = int(min(tokens, _LARGEST_PAGE_TOKENS))
    start = max(outline.first, outline.summary.through if outline.summary else 0)
    start = _no_further_than(most, start, outline.head.next_position)
    return read_ready(session, outline.head, start, most, bit)


def window(scope: Scope, options: Options) -> Window:
    tokens = options.reach / options.format.rules.rates.text

    def read(sessions: Sessions) -> Window:
        with sessions() as session:
            found = outline(scope, session)
            ready = _ready(session, found, tokens, options) if found else ReadyMessages()
        if found is None:
            return make_window(ListedLog([]), ready, options, 0)
        log = StoredLog(sessions, found, _SMALL_PAGE_TOKENS if ready.positions else tokens)
        return make_window(log, ready, options, found.head.version)

    return consistently(scope, read)
