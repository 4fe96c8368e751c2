"""Writing a streamed reply: a draft while it arrives, and one append when it ends."""

import functools
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import msgspec

from store.database import conversations, drafts, windows
from store.database.records import encoded
from store.errors import Conflict, InvalidArgument, InvalidMessage, LimitExceeded, NotFound, NotOwner
from store.formats.registry import FormatName, reader
from store.model.json import MAX_DEPTH, MAX_PART_BYTES, dumps, plain, too_large, utf8_size
from store.model.message import Message
from store.model.results import Appended
from store.model.validation import checked
from store.model.window import Window
from store.repository.appending import append_reply
from store.repository.batches import store_at_the_end
from store.repository.draft_saver import SAVE_SECONDS, LiveDraft
from store.repository.drafts import remove_and_bill
from store.repository.interrupting import interrupt, with_draft_set_aside
from store.repository.recording import existing, is_newest, to_record, with_model
from store.repository.scope import Scope

_encode = msgspec.json.Encoder().encode


class DraftWriter:
    """What `Reply` and its awaited twin do. Only `begin`, `save` and `end` use the database."""

    def __init__(self, id: str, format: FormatName, window: Window | None) -> None:
        self._codec = reader(format)
        self._fold = self._codec.fold()
        self._window = None if window is None else to_record(window, id)
        self._live = LiveDraft(id)
        self._room = MAX_PART_BYTES
        self._is_open = self._has_ended = self._is_late = self._was_told = False
        self._next_save: float | None = None
        # After a cancel, `end` can start on one thread while `begin` has yet to finish on another.
        self._lock = threading.Lock()
        self.is_discarded = False
        self.appended: Appended | None = None

    def begin(self, scope: Scope) -> None:
        with self._lock:
            if self._is_open or self._has_ended:
                raise InvalidArgument("A reply is written once. Call replying() again for the next.")
            self._is_late = not self._began_draft(scope)
            if not self._is_late:
                scope.shared.saver.watch(self._live)
                self._next_save = None if scope.shared.saver.has_thread else time.monotonic() + SAVE_SECONDS
            self._is_open = True

    def _began_draft(self, scope: Scope) -> bool:
        """False if the conversation has moved on since the window was made. The reply will then become a branch."""
        window = self._window
        with scope.shared.writing() as session:
            if window and window._write_mark:
                head = existing(scope, scope.lock(session))
            else:
                head = scope.lock_or_create(session)
            if window and not is_newest(window, session, head):
                return False
            if window:
                windows.add_prompts(session, head.id, window._prompts)
            body = _encode(window._record).decode() if window else None
            drafts.begin(session, with_draft_set_aside(scope, session, head), self._live.mark, self._codec.name, body)
        return True

    def add(self, given: Any) -> None:
        if not self._is_open:
            raise InvalidArgument("Events can be added only inside the `with` block of replying().")
        if self._live.is_over:
            self._was_told = True
            raise self._ended_by_another()
        if (event := self._codec.event_of(given)) is None:
            return
        event, text = _as_stored(event)
        if (size := utf8_size(text)) > self._room:
            # Most of an event is wrapping, so the reply itself is measured before anything is refused.
            self._room = MAX_PART_BYTES - plain(self._fold.messages(), "The reply")[1]
            if size > self._room:
                raise too_large("The reply")
        self._fold.add(event)
        self._room -= size
        self._live.add(text)

    @property
    def is_save_due(self) -> bool:
        """Only on a host's connection, where the saver's thread may not go."""
        return self._next_save is not None and time.monotonic() >= self._next_save

    def save(self, scope: Scope) -> None:
        self._next_save = time.monotonic() + SAVE_SECONDS
        scope.shared.saver.save([self._live])

    def messages(self) -> list[Message]:
        return with_model(self._fold.messages(), self._window._record if self._window else None)

    def end(self, scope: Scope, *, is_leaving: bool) -> None:
        """``is_leaving`` says that an exception is on its way out, which news of a change must not replace."""
        with self._lock:
            was_open, self._is_open, self._has_ended = self._is_open, False, True
            if not was_open:
                return
            try:
                with carrying(messages := [] if self.is_discarded else self.messages()):
                    self._store(scope, messages)
            except (Conflict, NotFound, NotOwner):
                if not (is_leaving or self._was_told):
                    raise
            except (InvalidMessage, LimitExceeded):
                interrupt(scope, self._live.mark)  # That keeps the parts which can be stored.
                raise
            finally:
                scope.shared.saver.forget(self._live)

    def abandon(self, scope: Scope) -> None:
        """`end`, for the garbage collector. That can run inside any lock or transaction, so this takes none."""
        self._live.ending = functools.partial(self.end, scope, is_leaving=True)

    def _store(self, scope: Scope, messages: list[Message]) -> None:
        if self._is_late and self._window:
            self.appended = append_reply(scope, messages, self._window) if messages else None
            return
        if self._live.is_over:
            raise self._ended_by_another()
        given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(messages)]
        with scope.shared.writing() as session:
            # The draft's mark shows whose it is, so a deletion is the same news through any kind of handle.
            if (head := conversations.lock(session, scope.id)) is None or head.draft_mark != self._live.mark:
                raise self._ended_by_another()
            record = self._window._record if self._window else None
            if not (given or self.is_discarded):  # Whoever discards a reply will store it, with its usage.
                remove_and_bill(session, head, self._fold, record)
                return
            head = drafts.remove(session, head)
            if not given:
                return
            end = store_at_the_end(session, head, head, given, None, record)
        scope.shared.ends.put(end)
        self.appended = Appended(end.head.version, head.next_position)

    def _ended_by_another(self) -> Conflict:
        return Conflict(
            f"The reply in conversation {self._live.conversation_id!r} was interrupted, or the conversation has "
            "changed under it. Close the stream, and read the new messages."
        )


@contextmanager
def carrying(response: Any) -> Iterator[None]:
    """An error in the block gets ``response``, so that what was paid for is not lost with it."""
    try:
        yield
    except Exception as error:
        error.response = response  # type: ignore[attr-defined]
        raise


def _as_stored(event: Any) -> tuple[Any, str]:
    """An event and its JSON. One that is out of the ordinary is checked as any value in a part would be."""
    try:
        text = _encode(event).decode()
        if len(text) < 2 * MAX_DEPTH or text.count("[") + text.count("{") < MAX_DEPTH:
            return event, text
    except (TypeError, ValueError, RecursionError):
        pass
    event = plain(event, "The event")[0]
    return event, dumps(event)


class Reply:
    """A reply that is being streamed, from `Conversation.replying`. Leaving its ``with`` block appends it."""

    def __init__(self, writer: DraftWriter, scope: Scope) -> None:
        self._writer, self._scope = writer, scope

    def __enter__(self) -> Self:
        self._writer.begin(self._scope)
        # The collector calls this before it closes a generator that was left inside the block.
        self._when_collected = weakref.finalize(self, self._writer.abandon, self._scope)
        self._when_collected.atexit = False
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if self._when_collected.detach():
            self._writer.end(self._scope, is_leaving=kind is not None)

    def add(self, event: Any) -> None:
        """Take one event, as JSON or as the SDK's object. Raises `Conflict` once another has ended the draft."""
        self._writer.add(event)
        if self._writer.is_save_due:
            self._writer.save(self._scope)

    def discard(self) -> None:
        """Have the block end with nothing appended, as when a framework goes on to store the whole reply itself."""
        self._writer.is_discarded = True

    def messages(self) -> list[Message]:
        """The reply as far as it has come. Its stop reason is ``interrupted`` unless the stream has finished."""
        return self._writer.messages()

    @property
    def appended(self) -> Appended | None:
        """After the block, where the reply went; ``None`` if this writer appended nothing."""
        return self._writer.appended
