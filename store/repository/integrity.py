"""Checking what is derived against the parts that it was derived from."""

from msgspec.structs import replace

from store.database import conversations, derived, ledger, reading, state
from store.database.appending import answer_call
from store.database.calls import open_calls
from store.database.codec import encode_part, label
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.records import call_records
from store.database.session import Session
from store.database.statuses import marked_errors
from store.database.tables import CallRecord
from store.errors import DatabaseError
from store.model.json import is_strict
from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.steps import Place, Placer, Row
from store.repository import children
from store.repository.arguments import LAST_POSITION
from store.repository.branch_integrity import branch_faults
from store.repository.drafts import draft_faults
from store.repository.scope import Shared
from store.window.ready import placed

_PAGE = 500


class Inspection:
    """One conversation as it is stored, beside what its parts say it should be."""

    def __init__(self, session: Session, head: Head) -> None:
        self._session, self._head = session, head
        stored = reading.read_rows(session, head, 0, LAST_POSITION)
        rows = _placed_again(head.id, stored, derived.part_totals(session, head.id, 0), Placer(spelled=label))
        self.outdated = [(old, new) for old, new in zip(stored, rows, strict=True) if old != new]
        # A message that is not marked as ready, as after an upgrade, only takes the slow path. That is no fault.
        self._misplaced = [
            old
            for old, new in self.outdated
            if old != replace(new, ready_for=old.ready_for, ready_from=old.ready_from) or not _claims_no_more(old, new)
        ]
        self._stored_calls = derived.call_index(session, head.id, 0)
        failed = marked_errors(session, head.id, 0)
        self._calls = _with_marks(call_records(head.id, head.owner, rows)[0], self._stored_calls, failed)
        end = max(head.next_position, rows[-1].position + 1 if rows else 0)
        self._right = replace(head, message_count=len(rows), tokens=sum(row.tokens for row in rows), next_position=end)

    def faults(self) -> list[str]:
        head, right, found = self._head, self._right, []
        if head != right:
            found.append(
                f"it counts {head.message_count} messages and {head.tokens} tokens before position "
                f"{head.next_position}, and has {right.message_count} and {right.tokens} before {right.next_position}"
            )
        if self._misplaced:
            found.append(
                f"the tokens, running total or pairing of {len(self._misplaced)} message(s) differ from what the "
                f"parts give, first at position {self._misplaced[0].position}"
            )
        if self._calls != self._stored_calls:
            found.append("its call index differs from its parts")
        return [f"Conversation {head.id!r}: {fault}." for fault in found]

    def rebuild(self) -> None:
        session, head = self._session, self._head
        derived.replace_places(session, head.id, self.outdated)
        derived.mend_call_index(session, head.id, self._stored_calls, self._calls)
        # As after a removal, whatever a store remembers of the conversation no longer holds.
        conversations.advance(session, head, self._right.rewritten())


def place_again(session: Session, head: Head, start: int) -> None:
    """Work out anew what is derived for the messages from ``start`` on, as if they were appended now.

    The earlier calls that they answered must have been reopened.
    """
    id = head.id
    earlier = [call for call in open_calls(session, id, LAST_POSITION) if call.position < start]
    placer = Placer(reading.last_row(session, id, start), earlier, label)
    stored = reading.read_rows(session, head, start, LAST_POSITION)
    rows = _placed_again(id, stored, derived.part_totals(session, id, start), placer)
    derived.replace_places(session, id, [(old, new) for old, new in zip(stored, rows, strict=True) if old != new])
    (calls, answers), stored_calls = call_records(id, head.owner, rows), derived.call_index(session, id, start)
    failed = marked_errors(session, id, start)
    derived.mend_call_index(session, id, stored_calls, _with_marks(calls, stored_calls, failed))
    times = {row.position: row.created_at for row in rows}
    for answer in answers:
        if (answer.output_position, answer.output_index) in failed:
            answer.status = "error"
        answer_call(session, id, answer, times[answer.output_position])


def _with_marks(calls: list[CallRecord], stored: list[CallRecord], failed: set[Place]) -> list[CallRecord]:
    """A call keeps the mark that it was stored with, which is its status until an output comes.

    ``failed`` are the outputs that the host marked as errors.
    """
    marks = {(call.position, call.part_index): call.marked_status for call in stored}
    for call in calls:
        call.marked_status = marks.get((call.position, call.part_index), call.marked_status)
        if call.output_position is None:
            call.status = call.marked_status or "pending"
        elif (call.output_position, call.output_index) in failed:
            call.status = "error"
    return calls


def _is_simple(message: Message) -> bool:
    return is_strict(message) and all(encode_part(part)[2] is None for part in message.content)


def _claims_no_more(stored: Row, right: Row) -> bool:
    if not stored.ready_for:
        return True
    return not stored.ready_for & ~(right.ready_for or 0) and stored.ready_from == right.ready_from


def _placed_again(id: str, stored: list[Row], totals: dict[int, tuple[int, bool]], placer: Placer) -> list[Row]:
    rows, expected = [], placer.last.position + 1 if placer.last else 0
    for old in stored:
        tokens, whole = totals.get(old.position, (0, True))
        if not whole:
            raise DatabaseError(
                f"Message {old.position} in conversation {id!r} lacks a part. Restore it from a backup."
            )
        row = placed(placer, old.position, old.message, MESSAGE_OVERHEAD + tokens, _is_simple(old.message))
        if old.position != expected:  # Pruned messages still count in the running total.
            row.total = max(row.total, old.total)
        row.version, row.created_at = old.version, old.created_at
        rows.append(row)
        expected = old.position + 1
    return rows


def check(shared: Shared, repair: bool) -> list[str]:
    with shared.database.session() as session:
        faults = derived.faults_of_the_whole(session)
        for owner in state.owners(session):
            faults += _state_faults(state.Values(session, owner, of_owner=True))
    after = ""
    while True:
        with shared.database.session() as session:
            ids = conversations.ids(session, after, _PAGE)
        if not ids:
            return faults
        for id in ids:
            faults += _check_one(shared, id, repair)
        after = ids[-1]


def _check_one(shared: Shared, id: str, repair: bool) -> list[str]:
    with shared.writing() if repair else shared.database.session(Mode.SNAPSHOT) as session:
        head = (conversations.lock if repair else conversations.head)(session, id)
        if head is None:
            return []
        of_draft = draft_faults(session, head, repair)
        if of_draft and repair:
            head = conversations.head(session, id) or head
        try:
            info = conversations.info(session, id)
            inspection = Inspection(session, head)
            of_branches = branch_faults(session, head, repair)
        except DatabaseError as error:
            return [str(error)]
        faults = inspection.faults()
        if repair and (faults or inspection.outdated):
            inspection.rebuild()
        if count := ledger.misattributed(session, id, head.owner):
            faults.append(f"Conversation {id!r}: {count} row(s) of its ledger name another owner.")
            if repair:
                ledger.attribute(session, id, head.owner)
        faults += of_draft + of_branches
        return faults + children.faults(session, head, info) + _state_faults(state.Values(session, id))


def _state_faults(values: state.Values) -> list[str]:
    try:
        values.check()
    except DatabaseError as error:
        return [str(error)]
    return []
