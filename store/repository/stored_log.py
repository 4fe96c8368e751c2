"""A stored conversation, as the stages of a window read it."""

import bisect
from collections.abc import Iterator, Sequence
from operator import attrgetter

from store.database import reading, windows
from store.database.conversations import Outline
from store.database.statuses import attach_marks
from store.model.message import MESSAGE_OVERHEAD
from store.model.steps import Place, Row, UserText
from store.repository.arguments import LAST_POSITION
from store.repository.reading import Sessions, confirm

SMALL_PAGE_TOKENS, LARGEST_PAGE_TOKENS = 500, 2**22
_position = attrgetter("position")


def no_further_than(tokens: int, start: int, stop: int) -> int:
    """A bound for a page of ``tokens``, which keeps a database that plans it badly from reading the whole log."""
    return max(start, stop - 1 - tokens // MESSAGE_OVERHEAD)


class StoredLog:
    """``tokens`` is how much of the log's end to fetch at first."""

    def __init__(self, sessions: Sessions, outline: Outline, tokens: float) -> None:
        self._sessions, self._head, self._tokens = sessions, outline.head, tokens
        self._has_records = outline.record is not None
        self._page: list[Row] = []
        self._page_covers = range(0)
        self.summary, self.compaction, self.end = outline.summary, outline.compaction, outline.head.next_position
        self.start = self.end if outline.first is None else min(outline.first, self.end)
        self.system = self._range(0, self.start) if self.start else []
        self.pins: Sequence[int] = ()
        if outline.has_pins:
            with sessions() as session:
                self.pins = [position for position in windows.pins(session, self._head.id) if position < self.end]
                confirm(session, self._head)

    def _range(self, start: int, stop: int, tokens: int | None = None) -> list[Row]:
        with self._sessions() as session:
            rows = reading.read_rows(session, self._head, start, stop, tokens)
            attach_marks(session, self._head.id, rows)
            if not rows:
                confirm(session, self._head)
        return rows

    def _fetch(self, stop: int) -> None:
        """Each page is larger than the last, since masked and shortened steps cost less than their stored tokens."""
        tokens, self._tokens = int(min(self._tokens, LARGEST_PAGE_TOKENS)), 2 * self._tokens + SMALL_PAGE_TOKENS
        start = no_further_than(tokens, self.start, stop)
        self._page = [row for row in self._range(start, stop, tokens) if row.position >= self.start]
        if not self._page:  # The gap that a prune left.
            with self._sessions() as session:
                before = reading.counted_back(session, self._head.id, self.start, start, 1)
                confirm(session, self._head)
            start = self.start if before is None else before + 1
        self._page_covers = range(self._page[0].position if self._page else start, stop)

    def backwards(self, stop: int) -> Iterator[Row]:
        while stop > self.start:
            if stop - 1 not in self._page_covers:
                self._fetch(stop)
            page, covered = self._page, self._page_covers
            yield from map(page.__getitem__, reversed(range(bisect.bisect_left(page, stop, key=_position))))
            stop = covered.start

    def rows(self, start: int, stop: int) -> list[Row]:
        stop, page = min(stop, self.end), self._page
        if start not in self._page_covers or stop - 1 not in self._page_covers:
            return self._range(start, stop)
        return page[bisect.bisect_left(page, start, key=_position) : bisect.bisect_left(page, stop, key=_position)]

    def call_name(self, call: Place) -> str:
        with self._sessions() as session:
            part = reading.read_part(session, self._head.id, call)
            confirm(session, self._head)
        return getattr(part, "name", "")

    def user_texts(self, stop: int, count: int, largest: int) -> list[UserText]:
        with self._sessions() as session:
            said = windows.user_texts(session, self._head, stop, count, largest)
            if not said:
                confirm(session, self._head)
        return said

    def digests(self, start: int) -> dict[int, str]:
        if not self._has_records:
            return {}
        with self._sessions() as session:
            found = windows.records(session, self._head.id, start, self.end, LAST_POSITION)
            confirm(session, self._head)
        return {at + offset: record.digest for at, record in found for offset in range(record.messages)}
