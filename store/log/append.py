"""Appending: what the caller asked for is checked and encoded, and then added in one transaction."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from sqlalchemy import bindparam, select

from store.database.encoding import Encoded, digest, encoded_messages
from store.database.postgresql import lost_a_race
from store.database.schema import appends
from store.database.session import Mode, Prepared, Session, in_conversation
from store.errors import Conflict, DatabaseError, InvalidArgument, InvalidMessage
from store.formats.recognition import likely_format
from store.formats.registry import ReadableName, read, reader
from store.log import records, writer
from store.log.attempts import Attempt, checked_attempts
from store.log.bills import AppendBill
from store.log.branches import ROOT, Parent
from store.log.messages import location_of
from store.log.state import StateChanges, StateValue, put_values, values_of
from store.log.transaction import AppendKey, Scope, Transaction
from store.model import arguments
from store.model.message import Message, given_id
from store.model.parts import ToolOutput
from store.model.results import Appended
from store.model.window import Window

ANY_MESSAGES = ""
"""In place of a key's digest, from which a short secret could be guessed. Every append under that key is a retry."""

_EARLIER = Prepared(
    select(appends.c.digest, appends.c.version, appends.c.position).where(
        in_conversation(appends), appends.c.key == bindparam("key")
    )
)


class Addition(msgspec.Struct, frozen=True, kw_only=True):
    """All that one append was given. It is ready before any lock is taken."""

    messages: list[Encoded]
    expect: int | None = None
    key: AppendKey | None = None
    at: int | None = None
    keep: bool = False
    state: dict[str, list[StateValue]] = {}
    window: Window | None = None
    attempts: list[Attempt] | None = None
    must_follow: bool = False
    """Whether the reply may go only straight after what its window held."""


def append(
    scope: Scope,
    data: Any,
    *,
    format: ReadableName | None,
    expect: int | None,
    key: str | None,
    at: int | None,
    keep: bool,
    state: StateChanges | None,
    window: Window | None,
    requests: Sequence[Attempt] | None = None,
) -> Appended:
    attempts = None if requests is None else checked_attempts(requests)
    with AppendBill(scope, attempts) as bill:
        messages = _read(data, format)
        if window is not None:
            window = records.to_record(window, scope.id)
            messages = records.with_model(messages, window._record)
        bill.note(messages or _bill_alone(data, format), window)
        if window is not None and not any(message.role == "assistant" for message in messages):
            raise InvalidMessage(
                "A window is recorded with the model's reply, and these messages hold none. Leave it out."
            )
        encoded = encoded_messages(scope.id, messages)
        addition = Addition(
            messages=encoded,
            expect=None if expect is None else arguments.number(expect, "expect"),
            key=None if key is None else AppendKey(arguments.name(key, "key"), digest(encoded)),
            at=arguments.count(at, "at"),
            keep=arguments.flag(keep, "keep"),
            state=values_of(state, scope),
            window=window,
            attempts=bill.attempts,
        )
        appended = _commit(scope, addition)
    if not messages or (appended.replayed and attempts):
        bill.enter()
    return appended


def append_reply(scope: Scope, reply: list[Message], window: Window, attempt: Attempt) -> Appended:
    """Unless the reply can go straight after what its window held, this keeps it as a branch and raises `Conflict`."""
    with AppendBill(scope, [attempt]) as bill:
        bill.note(reply, window)
        messages = encoded_messages(scope.id, reply)
        return _commit(scope, Addition(messages=messages, window=window, attempts=[attempt], must_follow=True))


def _bill_alone(data: Any, format: ReadableName | None) -> list[Message]:
    """A response can have a usage and no output, as when reasoning took all of its tokens."""
    codec = reader(format or likely_format(data) or "anda")
    response = codec.as_json(data)
    return [codec.read_bill(response)] if isinstance(response, dict) and codec.is_response(response) else []


def _read(data: Any, format: ReadableName | None) -> list[Message]:
    if format is None:
        data = list(data) if isinstance(data, Iterator) else data
        format = likely_format(data)
    return read(format, data)


def _commit(scope: Scope, addition: Addition) -> Appended:
    # A window of a conversation that has been deleted must not bring it back.
    create = bool(addition.messages or addition.state) and not (addition.window and addition.window._write_mark)

    def under_lock(session: Session) -> tuple[Transaction, Appended | Conflict]:
        # On SQLite, a write has the lock of every conversation from its start.
        with (scope.database.is_sqlite and scope.at_end(session)) or scope.lock(session, create=create) as log:
            return log, _add(log, addition)

    log, outcome = _without_lock(scope, addition) or scope.database.committed(under_lock)
    scope.note_commit(log)
    if isinstance(outcome, Conflict):
        raise outcome
    if scope.turn and any(encoded.message.role == "assistant" for encoded in addition.messages):
        scope.turn = None
    return outcome


def _without_lock(scope: Scope, addition: Addition) -> tuple[Transaction, Appended | Conflict] | None:
    """On PostgreSQL, an append that is one statement needs two trips to the server, where a lock makes it five.

    The statement writes only if the conversation is as it was read. ``None`` means that nothing was written.
    """
    database, window = scope.database, addition.window
    if database.is_sqlite or not database.is_ours or not addition.messages or not writer.is_small(addition.messages):
        return None
    if addition.at is not None or addition.state or (window and window._prompts):
        return None
    if any(attempt._may_have_row for attempt in addition.attempts or ()):
        return None
    try:
        with database.session(Mode.LONE_WRITE) as session, suppress(Conflict):
            log = scope.at_end(session)
            if log and log.head.draft_id is None and (window is None or window._write_mark == log.head.write_mark):
                return log, _add(log, addition)
    except DatabaseError as error:
        if not lost_a_race(error):
            raise
    return None


def _add(log: Transaction, addition: Addition) -> Appended | Conflict:
    """A `Conflict` that is returned is raised after the commit, since the reply was kept."""
    messages, at, window = addition.messages, addition.at, addition.window
    if addition.key and (replayed := _replayed(log, addition.key)):
        return replayed
    log.must_be_at(addition.expect)
    if window is not None:
        if not log.exists:
            raise records.deleted_since(log.id)
        if addition.must_follow and not records.is_newest(window, log.session, log.head):
            return _keep_late_reply(log, addition, window)
        _check_window(log, window, at)
    end = log.head.next_position
    if at is not None and at > end:
        raise InvalidArgument(f"Conversation {log.id!r} ends before position {at}. Give at={end} or less.")
    put_values(log, addition.state)
    removes = at is not None and at < end
    if not (messages or removes):
        return Appended(log.head.version, end)
    if removes or not all(map(_has_only_outputs, messages)):
        # The reply to a window answers what the draft did, so it takes the draft's place.
        log.end_draft(as_branch=addition.must_follow)
    if at is not None and at < log.head.next_position:
        (log.set_aside if addition.keep else log.delete_from)(at)
    return log.add(messages, key=addition.key, record=window._record if window else None, attempts=addition.attempts)


def _replayed(log: Transaction, key: AppendKey) -> Appended | None:
    if (earlier := log.session.row(_EARLIER, conversation=log.id, key=key.key)) is None:
        return None
    stored_digest, version, position = earlier
    if stored_digest not in (key.digest, ANY_MESSAGES):
        raise Conflict(
            f"The key {key.key!r} was used in conversation {log.id!r} for other messages, so nothing was appended. "
            "Give each append a key of its own."
        )
    return Appended(version, position, replayed=True)


def _check_window(log: Transaction, window: Window, at: int | None) -> None:
    """The history that the reply answered must still be there. Its prompts are stored with it."""
    if at is not None and at < window._record.end:
        raise InvalidArgument(f"The window holds messages that at={at} would remove. Truncate, then make the window.")
    if not records.is_stored(window, log.session, log.head):
        raise _changed_since(log.id)
    records.add_prompts(log.session, log.id, window._prompts)


def _changed_since(id: str) -> Conflict:
    return Conflict(
        f"Conversation {id!r} has changed since the window was made, so the reply was not appended. "
        "Read the new messages, then send again."
    )


def _keep_late_reply(log: Transaction, addition: Addition, window: Window) -> Conflict:
    """It becomes a branch after the message that it answered. If that is gone, it is not stored."""
    reply = addition.messages
    if window._incarnation not in (None, log.head.incarnation):  # The id has been used again.
        return _changed_since(log.id)
    start = window._record.end
    parent = ROOT if window._last_nonce is None else Parent(start - 1, window._last_nonce)
    is_gone = parent.position != start - 1 or location_of(log.session, log.id, parent) is None
    if is_gone or records.is_redacted(window, log.head):
        return _changed_since(log.id)
    records.add_prompts(log.session, log.id, window._prompts)
    log.add_aside(reply, log.new_branch(parent), record=window._record, attempts=addition.attempts)
    return Conflict(
        f"Conversation {log.id!r} has changed since the window was made, so the reply was kept as a branch. Read the "
        f"new messages and send again, or switch to {given_id(start, reply[0].record.nonce)!r}."
    )


def _has_only_outputs(encoded: Encoded) -> bool:
    """A tool that was started earlier may finish while a reply is being streamed, and must not end it."""
    return bool(encoded.parts) and all(type(part) is ToolOutput for part in encoded.message.content)
