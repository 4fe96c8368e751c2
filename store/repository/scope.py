"""One conversation as one caller may use it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import msgspec

from store.database import conversations
from store.database.conversations import Head
from store.database.opening import Database
from store.database.session import Session
from store.errors import Conflict, NotFound, NotOwner
from store.repository import arguments
from store.repository.cache import EndCache
from store.repository.draft_saver import DraftSaver


class Shared:
    """What all handles of one store have in common."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.writing: Callable[[], AbstractContextManager[Session]] = database.writing
        self.committed = database.committed
        self.ends = EndCache()
        self.saver = DraftSaver(database)

    def within(self, session: Session) -> "Shared":
        """A view whose writes join the transaction of ``session``, so that several operations are all or nothing."""
        joined = copy.copy(self)
        joined.writing = lambda: nullcontext(session)
        joined.committed = lambda work: work(session)
        return joined

    def forget(self, id: str) -> None:
        self.ends.forget(id)


class Scope(msgspec.Struct, frozen=True):
    shared: Shared
    id: str
    owner: str | None
    create: bool

    def permit(self, exists: bool, owner: str | None) -> None:
        if not exists and not self.create:
            raise self.not_found()
        if exists and self.owner is not None and owner != self.owner:
            raise NotOwner(f"Conversation {self.id!r} does not belong to {self.owner!r}. Use another id.")

    def permitted(self, head: Head | None) -> Head | None:
        self.permit(head is not None, head.owner if head else None)
        return head

    def not_found(self) -> NotFound:
        return NotFound(f"There is no conversation {self.id!r}. Check the id, or append to it to begin one.")

    def lock(self, session: Session, expect: int | None = None) -> Head | None:
        head = self.permitted(conversations.lock(session, self.id))
        self.hold_to(head, expect)
        return head

    def lock_or_create(self, session: Session) -> Head:
        while True:
            if head := self.lock(session) or conversations.create(session, self.id, self.owner):
                return head

    def touch(self, session: Session, head: Head) -> None:
        """Note a write that leaves the messages as they are, so that the next append can still use the cache."""
        conversations.advance(session, head, touched := head.changed())
        if (end := self.shared.ends.get(self.id)) and end.head == head:
            self.shared.ends.put(msgspec.structs.replace(end, head=touched))

    def hold_to(self, head: Head | None, expect: int | None) -> None:
        version = head.version if head else 0
        if expect is not None and arguments.number(expect, "expect") != version:
            raise Conflict(
                f"Conversation {self.id!r} is at version {version}, not {expect}, so nothing was changed. "
                "Read the new messages, then try again."
            )
