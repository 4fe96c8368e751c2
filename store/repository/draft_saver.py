"""Saving the drafts that this store is writing: all of them together, four times a second, on a thread of its own."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable

from store.database import drafts, forking
from store.database.marks import new_mark
from store.database.opening import Database
from store.database.tables import DraftChunkRecord
from store.errors import StoreError

SAVE_SECONDS = 0.25
_log = logging.getLogger("store")


class LiveDraft:
    """What a writer has been given and has not yet saved. Each event is JSON text."""

    def __init__(self, conversation_id: str) -> None:
        self.conversation_id, self.mark = conversation_id, new_mark()
        self.context = contextvars.copy_context()
        self.is_over = False
        """Whether someone else has ended the draft."""
        self.ending: Callable[[], None] | None = None
        """What the saver's thread is to do in place of a writer that has gone."""
        self._unsaved: list[str] = []
        self._saved_count = 0
        self._lock = threading.Lock()

    def add(self, event: str) -> None:
        self._unsaved.append(event)

    def unsaved(self, start: int = 0) -> tuple[int, list[str]]:
        """The number of the first unsaved event from ``start`` on, and those events."""
        with self._lock:
            start = max(start, self._saved_count)
            return start, self._unsaved[start - self._saved_count :]

    def note_saved(self, count: int) -> None:
        with self._lock:
            del self._unsaved[:count]
            self._saved_count += count


class DraftSaver:
    """Its thread runs only while there are drafts."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.has_thread = not database.shares_connection
        self._live: dict[int, LiveDraft] = {}
        self._is_running = self._is_failing = False
        self._lock = threading.Lock()
        forking.watch(self)

    def watch(self, draft: LiveDraft) -> None:
        with self._lock:
            self._live[draft.mark] = draft
            if self.has_thread and not self._is_running:
                threading.Thread(target=self._keep_saving, name="transcript-store-drafts", daemon=True).start()
                self._is_running = True

    def find(self, mark: int | None) -> LiveDraft | None:
        return None if mark is None else self._live.get(mark)

    def all(self) -> list[LiveDraft]:
        with self._lock:
            return list(self._live.values())

    def forget(self, draft: LiveDraft) -> None:
        draft.is_over = True
        with self._lock:
            self._live.pop(draft.mark, None)

    def _keep_saving(self) -> None:
        began = time.monotonic()
        while True:
            time.sleep(max(0, began + SAVE_SECONDS - time.monotonic()))
            began = time.monotonic()
            with self._lock:
                if not (live := list(self._live.values())):
                    self._is_running = False
                    return
            for draft in live:
                if draft.ending:
                    try:
                        draft.context.copy().run(draft.ending)
                    except Exception:
                        _log.exception("A reply that its reader had left could not be appended.")
            if self._database.is_ours:
                self.save(live)
                continue
            # The listeners on a host's engine may choose a tenant by the caller's context.
            for draft in live:
                draft.context.run(self.save, [draft])

    def save(self, live: list[LiveDraft]) -> None:
        """A failure must not end a paid stream. So it is logged, and the events wait for the next save."""
        try:
            self._write(live)
            self._is_failing = False
        except Exception as error:
            if not self._is_failing and not all(draft.is_over for draft in live):
                _log.warning("A draft could not be saved: %s", error, exc_info=not isinstance(error, StoreError))
            self._is_failing = True

    def _write(self, live: list[LiveDraft]) -> None:
        chunks, counts = [], []
        with self._database.writing() as session:
            for draft in live:
                id, (first, events) = draft.conversation_id, draft.unsaved()
                if events and drafts.hold(session, id, draft.mark):
                    chunks.append(DraftChunkRecord(id, first, f"[{','.join(events)}]"))
                    counts.append((draft, len(events)))
                elif not drafts.is_current(session, id, draft.mark):
                    self.forget(draft)
            drafts.put_chunks(session, chunks)
        for draft, count in counts:
            draft.note_saved(count)

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # The streams and the thread stay with the parent.
            self._live, self._is_running = {}, False
        self._lock.release()
