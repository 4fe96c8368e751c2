"""Giving encoded messages their places, at the end of the current path or on a new branch, and writing them."""

from operator import attrgetter

from msgspec.structs import replace

from store.database import appending, branches, calls, reading
from store.database.appending import Batch
from store.database.branches import Parent
from store.database.codec import label
from store.database.conversations import Head
from store.database.ends import read_end
from store.database.ledger import spend_records
from store.database.marks import new_mark
from store.database.records import Encoded, call_records
from store.database.session import Session
from store.database.tables import AppendRecord
from store.errors import Conflict
from store.formats.registry import READY_BITS
from store.model.message import Message
from store.model.parts import ToolOutput
from store.model.steps import OpenCall, Placer, Row
from store.model.window import ReplyRecord
from store.repository.cache import ConversationEnd
from store.repository.recording import window_records
from store.window.ready import placed

_MOST_PENDING_KEPT = 64
_nonce = attrgetter("nonce")


def current_end(session: Session, id: str) -> ConversationEnd | None:
    """For an append that takes no lock. ``None`` if the conversation needs the longer way."""
    found = read_end(session, id, _MOST_PENDING_KEPT)
    return found and ConversationEnd(*found)


def store_at_the_end(
    session: Session,
    seen: Head,
    base: Head,
    given: list[Encoded],
    keyed: tuple[str, str] | None,
    record: ReplyRecord | None,
) -> ConversationEnd:
    """The caller holds the lock. ``seen`` is the head as stored, and ``base`` the head after any removal."""
    batch, end = planned(seen, *_stored_end(session, base, given), given, keyed, record)
    _write(session, batch)
    return end


def store_as_branch(
    session: Session, head: Head, parent: Parent, given: list[Encoded], record: ReplyRecord | None
) -> Head:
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
        windows=window_records(record, given),
    )
    _write(session, batch)
    return after


def _write(session: Session, batch: Batch) -> None:
    if not appending.write(session, batch):
        raise Conflict(f"Conversation {batch.seen.id!r} was changed by a writer that ignored its lock. Try again.")


def _stored_end(session: Session, head: Head, given: list[Encoded]) -> tuple[ConversationEnd, list[OpenCall]]:
    """The end, and the open calls that ``given`` might answer."""
    if not head.message_count:
        return ConversationEnd(head, None, []), []
    last = reading.last_row(session, head.id, head.next_position)
    outputs = [part for one in given for part in one.message.content if type(part) is ToolOutput]
    # Reading all open calls takes one statement, which is the cheaper way unless they far outnumber the outputs.
    most = _MOST_PENDING_KEPT + 2 * len(outputs)
    pending = calls.open_calls(session, head.id, most + 1)
    if len(pending) <= most:
        return ConversationEnd(head, last, pending), pending
    return ConversationEnd(head, last, None), calls.answerable_by(session, head.id, outputs)


def planned(
    seen: Head,
    end: ConversationEnd,
    answerable: list[OpenCall],
    given: list[Encoded],
    keyed: tuple[str, str] | None,
    record: ReplyRecord | None,
) -> tuple[Batch, ConversationEnd]:
    """``seen`` is the head as stored. That of ``end`` differs from it where ``at`` has removed messages."""
    base, now, version = end.head, seen.next_time(), seen.version + 1
    placer = Placer(end.last, answerable, label)
    rows, message_records, part_records = [], [], []
    tokens, size = base.tokens, 0
    for position, one in enumerate(given, base.next_position):
        rows.append(_placed(placer, position, one, version, now, end.open_calls is not None))
        message_records.append(one.record)
        part_records += one.parts
        tokens, size = tokens + one.record.tokens, size + one.size
    new_calls, answers = call_records(base.id, base.owner, rows)
    head = replace(
        base,
        version=version,
        message_count=base.message_count + len(rows),
        tokens=tokens,
        next_position=base.next_position + len(rows),
        updated_at=now,
        write_mark=new_mark(),
    )
    batch = Batch(
        seen,
        head,
        message_records,
        part_records,
        new_calls,
        answers,
        [
            AppendRecord(
                conversation_id=base.id, key=keyed[0], digest=keyed[1], version=version, position=base.next_position
            )
        ]
        if keyed
        else [],
        size,
        sorted(spend_records(given, base.owner, now), key=_nonce),  # In the order of its key, an index packs tighter.
        window_records(record, given),
    )
    pending = end.open_calls
    if pending is not None and (answers or new_calls):
        answered = {(answer.position, answer.part_index) for answer in answers}
        pending = [call for call in pending if (call.position, call.index) not in answered]
        pending += [
            OpenCall(call.position, call.part_index, call.reply_position, call.call_id, call.name)
            for call in new_calls
            if call.output_position is None
        ]
    if pending is not None and len(pending) > _MOST_PENDING_KEPT:
        pending = None
    return batch, ConversationEnd(head, _without_content(rows[-1]) if rows else None, pending if rows else None)


def _without_content(row: Row) -> Row:
    """Only what placing the next message asks of it, so that the cache holds no text of a caller's."""
    message = row.message
    role = "assistant" if message.role == "assistant" else "user"
    origin = message.origin if message.origin in READY_BITS else None
    # Of a stop reason, all that matters is whether there is one.
    return replace(row, message=Message(role, stop_reason=message.stop_reason and "", origin=origin), answers=None)


def _placed(placer: Placer, position: int, one: Encoded, version: int, now: int, knows_open_calls: bool) -> Row:
    """Also fills in the place of the records."""
    record = one.record
    row = placed(placer, position, one.message, record.tokens, one.is_simple and knows_open_calls)
    row.version, row.created_at = version, now
    record.ready_for, record.ready_from = row.ready_for, row.ready_from
    record.position, record.version, record.created_at, record.running_tokens = position, version, now, row.total
    record.turn_position, record.reply_position, record.compaction_position = row.turn, row.reply, row.compaction
    for part in one.parts:
        part.position = position
        place = row.answers.get(part.part_index) if row.answers else None
        part.call_position, part.call_index = place or (None, None)
    return row
