"""Appending: on the strength of what the last append left, and failing that under the conversation's lock."""

import warnings
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from store.database import appending, calls, reading
from store.database.appending import Batch
from store.database.codec import label
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.ledger import spend_records
from store.database.marks import new_mark
from store.database.records import Encoded, call_records, digest, encoded
from store.database.redacting import ANY_MESSAGES
from store.database.session import Session
from store.database.tables import AppendRecord
from store.errors import Conflict, InvalidArgument
from store.files.recognising import likely_format
from store.formats.converting import read
from store.formats.registry import READY_BITS, ReadableName
from store.model.checking import checked
from store.model.log import Placer, Row
from store.model.message import Message
from store.model.pairing import OpenCall
from store.model.parts import ToolOutput
from store.model.results import Appended
from store.model.window import Window
from store.repository import arguments, state
from store.repository.cache import ConversationEnd
from store.repository.late_replies import keep_late_reply
from store.repository.locating import refuse_taken_ids, taken_id
from store.repository.placing import placed
from store.repository.recording import Recording, recording_of
from store.repository.removing import cut_off
from store.repository.scope import Scope
from store.repository.state import StateChanges

_MOST_PENDING_KEPT = 64


def append(
    scope: Scope,
    data: Any,
    format: ReadableName | None,
    expect: int | None,
    key: str | None,
    at: int | None,
    keep: bool,
    values: StateChanges | None = None,
    window: Window | None = None,
) -> Appended:
    messages = _read(data, format)
    recording = None if window is None else recording_of(window, messages, scope.id)
    return _append(scope, messages, expect, key, at, keep, values, recording)


def append_reply(scope: Scope, reply: list[Message], window: Window) -> None:
    """Unless the reply can go straight after what ``window`` held, this keeps it as a branch and raises `Conflict`."""
    recording = replace(recording_of(window, reply, scope.id), must_follow=True)
    try:
        _append(scope, reply, None, None, None, False, None, recording)
    except Conflict as error:
        raise (keep_late_reply(scope, reply, recording) or error) from None


def _append(
    scope: Scope,
    messages: list[Message],
    expect: int | None,
    key: str | None,
    at: int | None,
    keep: bool,
    values: StateChanges | None,
    recording: Recording | None,
) -> Appended:
    if expect is not None:
        arguments.number(expect, "expect")
    given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(messages)]
    keyed = None if key is None else (arguments.name(key, "key"), digest(given))
    at = arguments.count(at, "at")
    changes = state.changes_of(values)
    end = _from_the_cached_end(scope, given, expect, keyed, recording) if given and at is None and not changes else None
    if end is None:
        with scope.shared.writing() as session:
            outcome = _under_lock(scope, session, given, expect, keyed, at, keep, recording)
            if changes and not (isinstance(outcome, Appended) and outcome.replayed):
                state.write(scope, session, changes, alone=isinstance(outcome, Appended))
        if isinstance(outcome, Appended):
            return outcome
        end = outcome
    scope.shared.ends.put(end)
    return Appended(end.head.version, end.head.next_position - len(given))


def _read(data: Any, format: ReadableName | None) -> list[Message]:
    if format is None:
        data = list(data) if isinstance(data, Iterator) else data
        if likely := likely_format(data):
            remedy = f"Pass format={likely!r}, or its tool calls will not be found."
            warnings.warn(f"No format is named, and this looks like {likely}. {remedy}", stacklevel=4)
    return read("anda" if format is None else format, data)


def _from_the_cached_end(
    scope: Scope, given: list[Encoded], expect: int | None, keyed: tuple[str, str] | None, recording: Recording | None
) -> ConversationEnd | None:
    """The new end; or ``None`` if nothing was written, since the cached one is missing or out of date."""
    end = scope.shared.ends.get(scope.id)
    if end is None or end.open_calls is None:
        return None
    if scope.owner not in (None, end.head.owner) or expect not in (None, end.head.version):
        return None
    if recording and (recording.prompts or recording.origin.write_mark != end.head.write_mark):
        return None
    if any(one.record.id for one in given):
        # The write happens only if nothing has changed, so what is read here still holds then.
        with scope.shared.database.session() as session:
            if taken_id(session, scope.id, given):
                return None
    batch, end = _planned(end.head, end, end.open_calls, given, keyed)
    batch.windows = recording.records(batch.new, len(given)) if recording else ()
    return end if _written_unless_changed(scope, batch) else None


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
    keep: bool,
    recording: Recording | None,
) -> ConversationEnd | Appended:
    """The new end; or the result, where nothing was written."""
    head = (
        scope.lock_or_create(session)
        if given and not (recording and recording.origin.write_mark)
        else scope.lock(session)
    )
    if head and keyed and (earlier := appending.earlier_append(session, scope.id, keyed[0])):
        if earlier.digest not in (keyed[1], ANY_MESSAGES):
            raise Conflict(
                f"The key {keyed[0]!r} was used in conversation {scope.id!r} for other messages, so nothing was "
                "appended. Give each append a key of its own."
            )
        return Appended(earlier.version, earlier.position, True)
    scope.hold_to(head, expect)
    if recording:
        recording.prepare(scope, session, head, at)
    stop = head.next_position if head else 0
    if at is not None and at > stop:
        raise InvalidArgument(f"Conversation {scope.id!r} ends before position {at}. Give at={stop} or less.")
    removes = at is not None and at < stop
    if head is None or not (given or removes):
        return Appended(head.version if head else 0, stop)
    base = cut_off(session, head, at, keep) if at is not None and removes else head
    refuse_taken_ids(session, scope.id, given)
    batch, end = _planned(head, *_stored_end(session, base, given), given, keyed)
    batch.windows = recording.records(batch.new, len(given)) if recording else ()
    if not appending.write(session, batch):
        raise Conflict(f"Conversation {scope.id!r} was changed by a writer that ignored its lock. Try again.")
    return end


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


def _planned(
    seen: Head, end: ConversationEnd, answerable: list[OpenCall], given: list[Encoded], keyed: tuple[str, str] | None
) -> tuple[Batch, ConversationEnd]:
    """``seen`` is the head as stored. That of ``end`` differs from it where ``at`` has removed messages."""
    base, now, version = end.head, seen.next_time(), seen.version + 1
    placer = Placer(end.last, answerable, label)
    rows = [
        _placed(placer, position, one, version, now, end.open_calls is not None)
        for position, one in enumerate(given, base.next_position)
    ]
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
        spend_records(given, base.owner, now),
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
    answers = row.answers or {}
    for part in one.parts:
        part.position = position
        part.call_position, part.call_index = answers.get(part.part_index, (None, None))
    return row
