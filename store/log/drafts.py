"""A reply that is still arriving: its rows, the thread that saves them, and folding them into messages.

Its events are stored as they came, a chunk for each save. The conversation's ``draft_id`` says whose draft it is.
"""

import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import ClauseElement, and_, bindparam, delete, select

from store.database import processes
from store.database.encoding import Encoded, encoded_messages, new_mark
from store.database.engine import Database
from store.database.schema import DraftChunkRecord, DraftRecord, columns_of, conversations, draft_chunks, drafts
from store.database.session import Mode, Prepared, Session, conflicting_insert, in_conversation, prepared
from store.errors import DatabaseError, InvalidArgument, InvalidMessage, LimitExceeded, StoreError
from store.formats.registry import reader
from store.log import attempts
from store.log.attempts import Attempt
from store.log.conversations import Head
from store.log.records import decode_record, with_model
from store.model.json import loads
from store.model.message import Envelope, Message
from store.model.validation import checked
from store.model.window import ReplyRecord

SAVE_SECONDS = 0.25

_log = logging.getLogger("store")
_chunk = draft_chunks.c
_NO_FIELDS = Message("assistant")


def remove(session: Session, id: str) -> None:
    for table in (draft_chunks, drafts):
        session.run(delete(table).where(in_conversation(table, id)))


def read_record(session: Session, id: str) -> DraftRecord | None:
    row = session.row(select(*columns_of(DraftRecord, drafts)).where(in_conversation(drafts, id)))
    return DraftRecord(*row) if row else None


class Chunks(NamedTuple):
    write_mark: int | None
    """The conversation's, when the chunks were read; ``None`` if it is gone. A new draft always changes it."""
    bodies: list[str]


_IS_NEW = and_(_chunk.conversation_id == conversations.c.id, _chunk.first_event >= bindparam("start"))
_CHUNKS = Prepared(
    select(conversations.c.write_mark, _chunk.body)
    .select_from(conversations.outerjoin(draft_chunks, _IS_NEW))
    .where(in_conversation(conversations))
    .order_by(_chunk.first_event)
)


def read_chunks(session: Session, id: str, start: int) -> Chunks:
    """Those from event number ``start`` on."""
    rows = session.rows(_CHUNKS, conversation=id, start=start)
    return Chunks(rows[0][0] if rows else None, [body for _, body in rows if body is not None])


_MARKED = select(conversations.c.id).where(
    in_conversation(conversations), conversations.c.draft_id == bindparam("mark")
)
_IS_CURRENT = Prepared(_MARKED)
_HOLD = Prepared(_MARKED.with_for_update(read=True, skip_locked=True))
"""Keeps the draft from being ended during this transaction. It finds nothing if it has been, or another has the lock.

It never waits, so one transaction can hold many drafts with no deadlock, and no conversation delays the others.
"""


@prepared
def _putting_chunk(dialect: str) -> ClauseElement:
    """A chunk can be there already, if the connection broke while its commit was being acknowledged."""
    values: dict[str, Any] = {column.name: bindparam(column.name) for column in _chunk}
    insert, key = conflicting_insert(draft_chunks, dialect).values(values), list(draft_chunks.primary_key)
    return insert.on_conflict_do_update(index_elements=key, set_={"body": insert.excluded.body}).inline()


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
    """Saves all the drafts that one store is writing together, on a thread that runs only while there are any."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.has_thread = not database.shares_connection
        self._live: dict[int, LiveDraft] = {}
        self._is_running = self._is_failing = False
        self._lock = threading.Lock()
        processes.watch(self)

    def watch(self, draft: LiveDraft) -> None:
        with self._lock:
            self._live[draft.mark] = draft
            if self.has_thread and not self._is_running:
                threading.Thread(target=self._keep_saving, name="transcript-store-drafts", daemon=True).start()
                self._is_running = True

    def find(self, mark: int | None) -> LiveDraft | None:
        return None if mark is None else self._live.get(mark)

    def stored_draft(self, session: Session, head: Head) -> "StoredDraft | None":
        """A conversation's draft, with the events that this store has yet to save."""
        return None if head.draft_id is None else StoredDraft(session, head.id, self.find(head.draft_id))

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
        with self._database.session(Mode.WRITE) as session:
            for draft in live:
                id, (first, events) = draft.conversation_id, draft.unsaved()
                if events and session.rows(_HOLD, conversation=id, mark=draft.mark):
                    chunks.append(DraftChunkRecord(id, first, f"[{','.join(events)}]"))
                    counts.append((draft, len(events)))
                elif not session.rows(_IS_CURRENT, conversation=id, mark=draft.mark):
                    self.forget(draft)
            session.each(_putting_chunk(session.dialect.name), map(msgspec.structs.asdict, chunks))
        for draft, count in counts:
            draft.note_saved(count)

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:  # The streams and the thread stay with the parent.
            self._live, self._is_running = {}, False
        self._lock.release()


class StoredDraft:
    """A conversation's draft, as far as it has been read."""

    def __init__(self, session: Session, id: str, live: LiveDraft | None = None) -> None:
        """With the ``live`` draft of this store's own writer, it also has the events that are not saved yet."""
        self._id = id
        if (stored := read_record(session, id)) is None:
            raise self._damaged()
        try:
            self._fold = reader(stored.format).fold()
        except InvalidArgument:
            raise InvalidArgument(
                f"Conversation {id!r} has a draft in the format {stored.format!r}. Register that format first."
            ) from None
        self.record: ReplyRecord | None = decode_record(stored.window_body, id) if stored.window_body else None
        self.event_count = 0
        self._nonce, self._started_at = stored.request_nonce or new_mark(), stored.started_at or time.time_ns() // 1000
        # The saver can move events from memory to the database meanwhile, so those in memory are taken first.
        first, unsaved = live.unsaved() if live else (0, [])
        self.add_chunks(read_chunks(session, id, 0).bodies)
        if first <= self.event_count:
            self._add(map(loads, unsaved[self.event_count - first :]))

    def add_chunks(self, bodies: list[str]) -> None:
        try:
            for body in bodies:
                self._add(loads(body))
        except (ValueError, TypeError) as error:
            raise self._damaged() from error

    def _add(self, events: Iterable[Any]) -> None:
        for event in events:
            self._fold.add(event)
            self.event_count += 1

    def _damaged(self) -> DatabaseError:
        return DatabaseError(
            f"The draft of conversation {self._id!r} is damaged. `transcript-store db check --repair` discards it."
        )

    def messages(self, stop_reason: str | None = None) -> list[Message]:
        """Even after its end mark, a draft has no stop reason of its own. Only its writer can call it finished."""
        messages = self._fold.messages()
        return [*messages[:-1], *(replace(last, stop_reason=stop_reason) for last in messages[-1:])]

    def interrupted(self) -> list[Encoded]:
        """What has come, as a reply to store."""
        try:
            messages = with_model(self.messages("interrupted"), self.record)
        except InvalidMessage:  # Events that make no message must not keep the conversation from going on.
            return []
        return encoded_messages(self._id, map(_storable, messages))

    def attempts(self) -> list[Attempt]:
        """Its request, as far as the events tell. There is none if nothing shows that one was made."""
        if self.record is None and not self.event_count:
            return []
        attempt = attempts.resumed(self._nonce, self._started_at, self.record)
        return [attempts.note_stream(attempt, self._fold)]


def _storable(message: Message) -> Message:
    """What is over a limit is left out. Otherwise the draft could never end, and nothing could be appended."""
    kept = Message(message.role, [part for part in message.content if _is_storable(Message(message.role, [part]))])
    fields = {name: getattr(message, name) for name in Envelope.__struct_fields__}
    return replace(
        kept, **{name: value for name, value in fields.items() if _is_storable(replace(_NO_FIELDS, **{name: value}))}
    )


def _is_storable(message: Message) -> bool:
    try:
        checked(message, 0)
    except (InvalidMessage, LimitExceeded):
        return False
    return True
