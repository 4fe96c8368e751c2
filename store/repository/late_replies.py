"""Keeping a reply that came too late for the current path, as a branch after the message that it answered."""

from store.database import appending, branches, windows
from store.database.appending import Batch
from store.database.branches import ROOT, Parent
from store.database.conversations import Head
from store.database.ledger import spend_records
from store.database.records import Encoded, encoded
from store.database.session import Session
from store.database.tables import WindowRecord
from store.errors import Conflict
from store.model.checking import checked
from store.model.ids import given_id
from store.model.message import Message
from store.repository.branching import branch_of
from store.repository.recording import Recording
from store.repository.scope import Scope


def keep_late_reply(scope: Scope, reply: list[Message], recording: Recording) -> Conflict | None:
    """The error that says where the reply is; or ``None`` if what it answered is gone, so that nothing was stored."""
    given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(reply)]
    start, nonce = recording.end, recording.origin.last_nonce
    with scope.shared.writing() as session:
        head = scope.lock(session)
        parent = ROOT if nonce is None else Parent(start - 1, nonce)
        if head is None or parent.position != start - 1 or branch_of(session, scope.id, parent) is None:
            return None
        windows.add_prompts(session, scope.id, recording.prompts)
        store_as_branch(session, head, parent, given, [WindowRecord(scope.id, start + recording.index, recording.body)])
    scope.shared.forget(scope.id)
    return Conflict(
        f"Conversation {scope.id!r} has changed since the window was made, so the reply was kept as a branch. Read the "
        f"new messages and send again, or switch to {given_id(start, given[0].record.nonce)!r}."
    )


def store_as_branch(
    session: Session, head: Head, parent: Parent, given: list[Encoded], records: list[WindowRecord]
) -> None:
    """The caller holds the lock. The current path and the version stay as they are, and the ledger counts the replies.

    Calls are not indexed and totals are not filled in, since `switch` works those out.
    """
    after, start = head.changed(), parent.position + 1
    branch = branches.hang(session, head.id, parent, start, head.version)
    for position, one in enumerate(given, start):
        one.record.branch, one.record.position = branch, position
        one.record.version, one.record.created_at = head.version, after.updated_at
        for part in one.parts:
            part.branch, part.position = branch, position
    for record in records:
        record.branch = branch
    batch = Batch(
        seen=head,
        new=after,
        messages=[one.record for one in given],
        parts=[part for one in given for part in one.parts],
        calls=[],
        answers=[],
        keyed=[],
        size=sum(one.size for one in given),
        spent=spend_records(given, head.owner, after.updated_at),
        windows=records,
    )
    if not appending.write(session, batch):
        raise Conflict(f"Conversation {head.id!r} was changed by a writer that ignored its lock. Try again.")
