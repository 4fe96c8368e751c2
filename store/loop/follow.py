"""Following a conversation as it is written, by asking the database what is new."""

import hashlib
import math
import time
from collections.abc import Iterator
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

from store.database.encoding import digest, encoded
from store.database.session import Session
from store.errors import InvalidArgument
from store.log import branches, drafts
from store.log.conversations import Head
from store.log.drafts import StoredDraft
from store.log.messages import Rewritten, read_entries
from store.log.transaction import Scope
from store.model import arguments
from store.model.message import Message
from store.model.results import Draft, Entry, Reset

News: TypeAlias = Entry | Draft | Reset
_POLL_SECONDS = 0.2
_PAGE = 200


class Follower:
    """Remembers what it has given out. It holds nothing of the database between two calls of `poll`."""

    def __init__(self, start: int, timeout: float | None) -> None:
        if timeout is not None and (type(timeout) not in (int, float) or not timeout >= 0):
            raise InvalidArgument(f"timeout must be a number of seconds that is not negative, not {timeout!r}.")
        self._start = self._next = min(arguments.number(start, "start"), arguments.END)
        self._timeout = math.inf if timeout is None else timeout
        self._deadline: float | None = None
        self._head: Head | None = None
        self._fingerprints: list[tuple[int, bytes]] = []
        """The position and the fingerprint of each entry."""
        self._earlier_ids: dict[int, str] = {}
        """By position, those of the last entries before the start, which the caller has from elsewhere."""
        self._draft: StoredDraft | None = None
        self._shown: list[Message] = []
        self._is_behind = self._is_gone = self._was_quiet = False

    def pause(self) -> float | None:
        """The seconds to wait before the next poll; ``None`` if there is to be none."""
        if self._is_gone:
            return None
        now = time.monotonic()
        if self._deadline is None or not self._was_quiet:
            self._deadline = now + self._timeout
        elif now >= self._deadline:
            return None
        return 0 if self._is_behind else min(_POLL_SECONDS, self._deadline - now)

    def poll(self, scope: Scope) -> list[News]:
        news = self._news_of_the_draft(scope)
        if news is None:
            # The owner is checked after the deletion is, since anyone may take the id again.
            news = Scope(scope.shared, scope.id).read(lambda *state: self._news(scope, *state))
        self._was_quiet = not news
        return news

    def _news_of_the_draft(self, scope: Scope) -> list[News] | None:
        """In one statement; ``None`` if more than the draft has changed."""
        if self._head is None or self._is_behind:
            return None
        with scope.database.session() as session:
            chunks = drafts.read_chunks(session, scope.id, self._draft.event_count if self._draft else 0)
        if chunks.write_mark != self._head.write_mark:
            return None
        if not (self._draft and chunks.bodies):
            return []
        self._draft.add_chunks(chunks.bodies)
        return self._new_state(self._head)

    def _new_state(self, head: Head) -> list[News]:
        messages = self._draft.messages() if self._draft else []
        if not messages or messages == self._shown or head.next_position < self._start:
            return []
        self._shown = messages
        return [Draft(head.next_position, messages)]

    def _news(self, scope: Scope, session: Session, head: Head | None) -> list[News]:
        before = self._head
        if before and (head is None or head.incarnation != before.incarnation):
            self._is_gone = True
            return []
        if (head := scope.permitted(head)) is None:
            return []
        was_rewritten = before is not None and head.history_mark != before.history_mark
        start, kept, resumed = self._start, len(self._fingerprints), self._next
        if was_rewritten:
            start = self._start_after_rewrite(session, head)
            kept = self._count_unchanged(session, head) if start == self._start else 0
            resumed = self._fingerprints[kept - 1][0] + 1 if kept else start
        earlier_ids = _ids_before(session, head, start) if before is None or was_rewritten else self._earlier_ids
        entries = next(_pages(session, head, resumed), [])
        is_behind = bool(entries) and entries[-1].position + 1 < head.next_position
        draft = None if is_behind or head.draft_id is None else StoredDraft(session, head.id)

        # The reads above are tried again if a rewrite gets in their way, so nothing is remembered until here.
        lost_draft = before and self._shown and not entries and head.draft_id != before.draft_id
        news: list[News] = (
            [Reset(resumed)] if start < self._start or kept < len(self._fingerprints) or lost_draft else []
        )
        self._fingerprints[kept:] = map(_fingerprint, entries)
        self._start, self._next = start, entries[-1].position + 1 if entries else resumed
        self._head, self._earlier_ids, self._draft, self._is_behind = head, earlier_ids, draft, is_behind
        self._shown = [] if news or entries else self._shown
        return [*news, *entries, *self._new_state(head)]

    def _start_after_rewrite(self, session: Session, head: Head) -> int:
        """It moves back if the conversation has taken another way before it, as when an answer is regenerated."""
        if not (known := self._earlier_ids):
            return self._start
        now = _ids_before(session, head, max(known) + 1)
        changed = (position for position, id in now.items() if position >= min(known) and known.get(position) != id)
        turn = min(changed, default=head.next_position)
        if turn > max(known):
            return self._start
        return turn if turn > min(known) else 0  # Nothing tells how much further back the two ways parted.

    def _count_unchanged(self, session: Session, head: Head) -> int:
        stored = map(_fingerprint, chain.from_iterable(_pages(session, head, self._start)))
        return next(
            (count for count, shown in enumerate(self._fingerprints) if shown != next(stored, None)),
            len(self._fingerprints),
        )


def _pages(session: Session, head: Head, start: int) -> Iterator[list[Entry]]:
    """A prune leaves gaps, so each page begins at a message that is there."""
    while start < head.next_position and (first := branches.position_after(session, head.id, start - 1)) is not None:
        start = min(first + _PAGE, head.next_position)
        if not (page := read_entries(session, head, first, start)):
            raise Rewritten
        yield page


def _ids_before(session: Session, head: Head, stop: int) -> dict[int, str]:
    stop = min(stop, head.next_position)
    return {entry.position: entry.id for entry in read_entries(session, head, max(0, stop - _PAGE), stop)}


def _fingerprint(entry: Entry) -> tuple[int, bytes]:
    """A pin or a rating does not make it another message."""
    said = digest([encoded("", replace(entry.message, pinned=False, metadata=None))])
    return entry.position, hashlib.blake2b(f"{entry.id} {said}".encode(), digest_size=8).digest()


def followed(follower: Follower, scope: Scope) -> Iterator[News]:
    while True:
        yield from follower.poll(scope)
        if (seconds := follower.pause()) is None:
            return
        time.sleep(seconds)
