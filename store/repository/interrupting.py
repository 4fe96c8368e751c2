"""Ending a draft that its writer has not finished. What had come is kept, as an interrupted reply."""

from contextlib import suppress

from msgspec.structs import replace

from store.database import branches, drafts
from store.database.conversations import Head
from store.database.records import Encoded, encoded
from store.database.session import Session
from store.errors import InvalidMessage, LimitExceeded, StoreError
from store.model.message import Envelope, Message
from store.model.validation import checked
from store.model.window import ReplyRecord
from store.repository.batches import store_as_branch, store_at_the_end
from store.repository.drafts import StoredDraft
from store.repository.recording import with_model
from store.repository.scope import Scope, Shared

_BARE = Message("assistant")


def interrupt(scope: Scope, mark: int | None = None) -> bool:
    """With a ``mark``, only that draft is ended. Returns whether there was one."""
    with scope.shared.writing() as session:
        head = scope.lock(session)
        if head is None or head.draft_mark is None or mark not in (None, head.draft_mark):
            return False
        with_draft_appended(scope, session, head)
    if live := scope.shared.saver.find(head.draft_mark):
        scope.shared.saver.forget(live)
    return True


def interrupt_own(shared: Shared) -> None:
    """Before a store is closed. If this fails, the draft stays as after a crash, and the next append ends it."""
    for live in shared.saver.all():
        with suppress(StoreError):
            live.context.copy().run(interrupt, Scope(shared, live.conversation_id, None, True), live.mark)
        shared.saver.forget(live)


def lock_and_interrupt(scope: Scope, session: Session, expect: int | None) -> Head | None:
    """`Scope.lock`, for a change to the end of the conversation. No draft may outlive the message that it answers."""
    head = scope.lock(session, expect)
    return head and with_draft_appended(scope, session, head)


def with_draft_appended(scope: Scope, session: Session, head: Head) -> Head:
    """The caller holds the lock. Returns the head as it is now stored."""
    if head.draft_mark is None:
        return head
    head, given, record = _taken(scope, session, head)
    return store_at_the_end(session, head, head, given, None, record).head if given else head


def with_draft_set_aside(scope: Scope, session: Session, head: Head) -> Head:
    """The same, for when another reply takes the draft's place: the draft becomes a branch."""
    if head.draft_mark is None:
        return head
    head, given, record = _taken(scope, session, head)
    parent = branches.message_before(session, head.id, 0, branches.END)
    return store_as_branch(session, head, parent, given, record) if given else head


def _taken(scope: Scope, session: Session, head: Head) -> tuple[Head, list[Encoded], ReplyRecord | None]:
    draft = StoredDraft(session, head.id, scope.shared.saver.find(head.draft_mark))
    try:
        messages = with_model(draft.messages("interrupted"), draft.record)
    except InvalidMessage:  # Events that make no message must not keep the conversation from going on.
        messages = []
    given = [encoded(head.id, checked(_storable(message), number)) for number, message in enumerate(messages)]
    return drafts.remove(session, head) if given else draft.remove_and_bill(session, head), given, draft.record


def _storable(message: Message) -> Message:
    """What is over a limit is left out. Otherwise the draft could never end, and nothing could be appended."""
    kept = Message(message.role, [part for part in message.content if _is_storable(Message(message.role, [part]))])
    fields = {name: getattr(message, name) for name in Envelope.__struct_fields__}
    return replace(kept, **{name: one for name, one in fields.items() if _is_storable(replace(_BARE, **{name: one}))})


def _is_storable(message: Message) -> bool:
    try:
        checked(message, 0)
    except (InvalidMessage, LimitExceeded):
        return False
    return True
