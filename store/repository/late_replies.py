"""Keeping a reply that came too late for the current path, as a branch after the message that it answered."""

from store.database import ledger, windows
from store.database.branches import ROOT, Parent
from store.database.records import encoded
from store.errors import Conflict
from store.model.message import Message, given_id
from store.model.validation import checked
from store.model.window import Window
from store.repository.batches import store_as_branch
from store.repository.branching import branch_of
from store.repository.recording import is_redacted
from store.repository.scope import Scope


def keep_late_reply(scope: Scope, reply: list[Message], window: Window) -> Conflict | None:
    """The error that says where the reply is; or ``None`` if what it answered is gone, so that it was only billed."""
    given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(reply)]
    start, nonce = window._record.end, window._last_nonce
    with scope.shared.writing() as session:
        head = scope.lock(session)
        parent = ROOT if nonce is None else Parent(start - 1, nonce)
        if head is None or window._created_at not in (None, head.created_at):
            return None
        is_gone = parent.position != start - 1 or branch_of(session, scope.id, parent) is None
        if is_gone or is_redacted(window, session, head):
            ledger.add(session, ledger.spend_records(given, head.owner, head.next_time()))
            return None
        windows.add_prompts(session, head.id, window._prompts)
        store_as_branch(session, head, parent, given, window._record)
    scope.shared.forget(scope.id)
    return Conflict(
        f"Conversation {scope.id!r} has changed since the window was made, so the reply was kept as a branch. Read the "
        f"new messages and send again, or switch to {given_id(start, given[0].record.nonce)!r}."
    )
