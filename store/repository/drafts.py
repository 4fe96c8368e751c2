"""Reading a draft: folding its stored events into messages."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from store.database import drafts, ledger, windows
from store.database.conversations import Head
from store.database.records import encoded
from store.database.session import Session
from store.errors import DatabaseError, InvalidArgument, InvalidMessage, LimitExceeded
from store.formats.registry import reader
from store.formats.streams import Fold
from store.model.json import loads
from store.model.message import Message
from store.model.validation import checked
from store.model.window import ReplyRecord
from store.repository.draft_saver import LiveDraft
from store.repository.locating import in_one_state
from store.repository.recording import with_model
from store.repository.scope import Scope


class StoredDraft:
    """A conversation's draft, as far as it has been read."""

    def __init__(self, session: Session, id: str, live: LiveDraft | None = None) -> None:
        """With the ``live`` draft of this store's own writer, it also has the events that are not saved yet."""
        self._id = id
        if (found := drafts.record(session, id)) is None:
            raise self._damaged()
        try:
            self._fold = reader(found.format).fold()
        except InvalidArgument:
            raise InvalidArgument(
                f"Conversation {id!r} has a draft in the format {found.format!r}. Register that format first."
            ) from None
        self.record: ReplyRecord | None = windows.decode_record(found.window_body, id) if found.window_body else None
        self.event_count = 0
        # The saver can move events from memory to the database meanwhile, so those in memory are taken first.
        first, unsaved = live.unsaved() if live else (0, [])
        self.add_chunks(drafts.chunks(session, id, 0).bodies)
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

    def remove_and_bill(self, session: Session, head: Head) -> Head:
        return remove_and_bill(session, head, self._fold, self.record)


def remove_and_bill(session: Session, head: Head, fold: Fold, record: ReplyRecord | None) -> Head:
    """End a draft with no message. The ledger still gets the usage that it reported. Returns the new head."""
    head = drafts.remove(session, head)
    with suppress(InvalidMessage, LimitExceeded):
        bill = [encoded(head.id, checked(one, 0)) for one in with_model(fold.bill(), record)]
        ledger.add(session, ledger.spend_records(bill, head.owner, head.updated_at))
    return head


def draft(scope: Scope) -> list[Message]:
    def read(session: Session, head: Head | None) -> list[Message]:
        if head is None or head.draft_mark is None:
            return []
        return StoredDraft(session, head.id, scope.shared.saver.find(head.draft_mark)).messages()

    return in_one_state(scope, read)


def draft_faults(session: Session, head: Head, repair: bool) -> list[str]:
    """``repair`` discards a damaged draft, which would refuse every append."""
    try:
        if head.draft_mark is not None:
            StoredDraft(session, head.id)
        elif drafts.record(session, head.id):
            raise DatabaseError(f"Conversation {head.id!r}: it has the rows of a draft that has ended.")
    except InvalidArgument:  # Its format is registered in the host's processes alone.
        return []
    except DatabaseError as error:
        if repair:
            drafts.remove(session, head)
        return [str(error)]
    return []
