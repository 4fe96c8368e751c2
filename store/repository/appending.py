"""Appending: on the strength of what the last append left, and failing that under the conversation's lock."""

from typing import Any

from msgspec.structs import replace

from store.database import appending, calls, reading
from store.database.appending import Batch
from store.database.codec import label
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.marks import new_mark
from store.database.records import Encoded, call_records, digest, encoded
from store.database.session import Session
from store.database.tables import AppendRecord
from store.errors import Conflict, InvalidArgument
from store.formats.registry import read
from store.model.checking import checked
from store.model.log import ROW_BYTES, Placer, Row
from store.model.pairing import OpenCall
from store.model.parts import ToolOutput
from store.model.results import Appended
from store.repository import arguments
from store.repository.removing import cut_off
from store.repository.scope import Scope, Tip

_MOST_PENDING_KEPT = 64
_MOST_RECENT_ROWS = 16


def append(scope: Scope, data: Any, format: str, expect: int | None, key: str | None, at: int | None) -> Appended:
    if expect is not None:
        arguments.number(expect, "expect")
    given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(read(format, data))]
    keyed = None if key is None else (arguments.name(key, "key"), digest(given))
    at = arguments.count(at, "at")
    tips = scope.shared.tips
    tip = tips.get(scope.id)
    if tip is not None and given and at is None and _may_build_on(tip, scope, expect):
        batch, tip = _planned(tip.head, tip, tip.pending or [], given, keyed)
        if not _written_unless_changed(scope, batch):
            tip = None
    else:
        tip = None
    if tip is None:
        with scope.shared.writing() as session:
            outcome = _under_lock(scope, session, given, expect, keyed, at)
        if isinstance(outcome, Appended):
            return outcome
        tip = outcome
    tips.put(scope.id, tip, sum(row.size for row in tip.recent))
    return Appended(tip.head.version, tip.head.next_position - len(given))


def _may_build_on(tip: Tip, scope: Scope, expect: int | None) -> bool:
    return tip.pending is not None and scope.owner in (None, tip.head.owner) and expect in (None, tip.head.version)


def _written_unless_changed(scope: Scope, batch: Batch) -> bool:
    database = scope.shared.database
    if database.is_ours and database.dialect.name == "postgresql" and appending.is_small(batch):
        with database.session(Mode.LONE_WRITE) as session:
            return appending.write_alone(session, batch)
    with database.session(Mode.WRITE) as session:
        return appending.write(session, batch)


def _under_lock(
    scope: Scope,
    session: Session,
    given: list[Encoded],
    expect: int | None,
    keyed: tuple[str, str] | None,
    at: int | None,
) -> Tip | Appended:
    """The new tip; or the result, where nothing was written."""
    head = scope.lock_or_create(session) if given else scope.lock(session)
    if head and keyed and (earlier := appending.earlier_append(session, scope.id, keyed[0])):
        if earlier.digest != keyed[1]:
            raise Conflict(
                f"The key {keyed[0]!r} was used in conversation {scope.id!r} for other messages, so nothing was "
                "appended. Give each append a key of its own."
            )
        return Appended(earlier.version, earlier.position, True)
    scope.hold_to(head, expect)
    end = head.next_position if head else 0
    if at is not None and at > end:
        raise InvalidArgument(f"Conversation {scope.id!r} ends before position {at}. Give at={end} or less.")
    removes = at is not None and at < end
    if head is None or not (given or removes):
        return Appended(head.version if head else 0, end)
    base = cut_off(session, head, at) if at is not None and removes else head
    batch, tip = _planned(head, *_tip(session, base, given), given, keyed)
    if not appending.write(session, batch):
        raise Conflict(f"Conversation {scope.id!r} was changed by a writer that ignored its lock. Try again.")
    return tip


def _tip(session: Session, head: Head, given: list[Encoded]) -> tuple[Tip, list[OpenCall]]:
    """The tip, and the open calls that ``given`` might answer."""
    if not head.message_count:
        return Tip(head, None, [], []), []
    last = reading.last_row(session, head.id)
    outputs = [part for one in given for part in one.message.content if type(part) is ToolOutput]
    # Reading all open calls takes one statement, which is the cheaper way unless they far outnumber the outputs.
    most = _MOST_PENDING_KEPT + 2 * len(outputs)
    pending = calls.open_calls(session, head.id, most + 1)
    if len(pending) <= most:
        return Tip(head, last, pending, []), pending
    return Tip(head, last, None, []), calls.answerable_by(session, head.id, outputs)


def _planned(
    seen: Head, tip: Tip, answerable: list[OpenCall], given: list[Encoded], keyed: tuple[str, str] | None
) -> tuple[Batch, Tip]:
    """``seen`` is the head as stored, and the head of ``tip`` what is left of that once ``at`` has had its effect."""
    base, now, version = tip.head, seen.next_time(), seen.version + 1
    placer = Placer(tip.last, answerable, label)
    rows = [_placed(placer, position, one, version, now) for position, one in enumerate(given, base.next_position)]
    new_calls, answers = call_records(base.id, base.owner, rows)
    head = replace(
        base,
        version=version,
        message_count=base.message_count + len(rows),
        tokens=base.tokens + sum(row.tokens for row in rows),
        next_position=base.next_position + len(rows),
        updated_at=now,
        write_mark=new_mark(),
    )
    batch = Batch(
        seen,
        head,
        [one.record for one in given],
        [part for one in given for part in one.parts],
        new_calls,
        answers,
        [
            AppendRecord(
                conversation_id=base.id, key=keyed[0], digest=keyed[1], version=version, position=base.next_position
            )
        ]
        if keyed
        else [],
        sum(one.size for one in given),
    )
    pending = tip.pending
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
    return batch, Tip(head, rows[-1] if rows else tip.last, pending, (tip.recent + rows)[-_MOST_RECENT_ROWS:])


def _placed(placer: Placer, position: int, one: Encoded, version: int, now: int) -> Row:
    """Also fills in the place of the records."""
    record = one.record
    row = placer.place(position, one.message, record.tokens)
    row.strict, row.version, row.created_at, row.size = one.strict, version, now, one.size + ROW_BYTES
    record.position, record.version, record.created_at, record.running_tokens = position, version, now, row.total
    record.turn_position, record.reply_position, record.compaction_position = row.turn, row.reply, row.compaction
    answers = row.answers or {}
    for part in one.parts:
        part.position = position
        part.call_position, part.call_index = answers.get(part.part_index, (None, None))
    return row
