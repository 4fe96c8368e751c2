"""Appending: after the end as it was last seen, and failing that under the conversation's lock."""

import warnings
from collections.abc import Iterator
from typing import Any

from store.database import appending
from store.database.appending import Batch
from store.database.dialect import Mode
from store.database.opening import Database
from store.database.records import Encoded, digest, encoded
from store.database.redacting import ANY_MESSAGES
from store.database.session import Session
from store.errors import Conflict, InvalidArgument, InvalidMessage
from store.formats.recognition import likely_format
from store.formats.registry import ReadableName, read
from store.model.message import Message
from store.model.parts import ToolOutput
from store.model.results import Appended
from store.model.validation import checked
from store.model.window import Window
from store.repository import arguments, state
from store.repository.batches import current_end, planned, store_at_the_end
from store.repository.cache import ConversationEnd
from store.repository.interrupting import with_draft_appended, with_draft_set_aside
from store.repository.late_replies import keep_late_reply
from store.repository.locating import refuse_taken_ids, taken_id
from store.repository.recording import existing, prepare_reply, to_record, with_model
from store.repository.removing import cut_off
from store.repository.scope import Scope
from store.repository.state import StateChanges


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
    window = None if window is None else to_record(window, scope.id)
    if window and not any(message.role == "assistant" for message in messages):
        raise InvalidMessage("A window is recorded with the model's reply, and these messages hold none. Leave it out.")
    messages = with_model(messages, window._record) if window else messages
    return _append(scope, messages, expect, key, at, keep, values, window)


def append_reply(scope: Scope, reply: list[Message], window: Window) -> Appended:
    """Unless the reply can go straight after what its window held, this keeps it as a branch and raises `Conflict`."""
    try:
        return _append(scope, reply, None, None, None, False, None, window, must_follow=True)
    except Conflict as error:
        raise (keep_late_reply(scope, reply, window) or error) from None


def _append(
    scope: Scope,
    messages: list[Message],
    expect: int | None,
    key: str | None,
    at: int | None,
    keep: bool,
    values: StateChanges | None,
    window: Window | None,
    must_follow: bool = False,
) -> Appended:
    if expect is not None:
        arguments.number(expect, "expect")
    given = [encoded(scope.id, checked(message, number)) for number, message in enumerate(messages)]
    keyed = None if key is None else (arguments.name(key, "key"), digest(given))
    at = arguments.count(at, "at")
    changes = state.changes_of(values)
    end = None
    if given and at is None and not changes:
        end = _after(scope.shared.ends.get(scope.id), scope, given, expect, keyed, window)
        if end is None and _writes_in_one_trip(scope.shared.database):
            # Reading the end and writing after it are two trips to the server, where taking the lock makes six.
            with scope.shared.database.session() as session:
                stored = current_end(session, scope.id)
            end = _after(stored, scope, given, expect, keyed, window)
    if end is None:

        def write(session: Session) -> ConversationEnd | Appended:
            outcome = _under_lock(scope, session, given, expect, keyed, at, keep, window, must_follow)
            if changes and not (isinstance(outcome, Appended) and outcome.replayed):
                state.write(scope, session, changes, alone=isinstance(outcome, Appended))
            return outcome

        if isinstance(outcome := scope.shared.committed(write), Appended):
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


def _after(
    end: ConversationEnd | None,
    scope: Scope,
    given: list[Encoded],
    expect: int | None,
    keyed: tuple[str, str] | None,
    window: Window | None,
) -> ConversationEnd | None:
    """The new end; or ``None`` if nothing was written, since ``end`` is missing or out of date."""
    if end is None or end.open_calls is None or end.head.draft_mark is not None:
        return None
    if scope.owner not in (None, end.head.owner) or expect not in (None, end.head.version):
        return None
    if window and (window._prompts or window._write_mark != end.head.write_mark):
        return None
    if any(one.record.id for one in given):
        # The write happens only if nothing has changed, so what is read here still holds then.
        with scope.shared.database.session() as session:
            if taken_id(session, scope.id, given):
                return None
    batch, end = planned(end.head, end, end.open_calls, given, keyed, window._record if window else None)
    return end if _written_unless_changed(scope, batch) else None


def _writes_in_one_trip(database: Database) -> bool:
    return database.is_ours and database.dialect.name == "postgresql"


def _written_unless_changed(scope: Scope, batch: Batch) -> bool:
    database = scope.shared.database
    if _writes_in_one_trip(database) and appending.is_small(batch):
        with database.session(Mode.LONE_WRITE) as session:
            return appending.write_alone(session, batch)
    return scope.shared.committed(lambda session: appending.write(session, batch))


def _under_lock(
    scope: Scope,
    session: Session,
    given: list[Encoded],
    expect: int | None,
    keyed: tuple[str, str] | None,
    at: int | None,
    keep: bool,
    window: Window | None,
    must_follow: bool,
) -> ConversationEnd | Appended:
    """The new end; or the result, where nothing was written."""
    head = scope.lock_or_create(session) if given and not (window and window._write_mark) else scope.lock(session)
    if head and keyed and (earlier := appending.earlier_append(session, scope.id, keyed[0])):
        if earlier.digest not in (keyed[1], ANY_MESSAGES):
            raise Conflict(
                f"The key {keyed[0]!r} was used in conversation {scope.id!r} for other messages, so nothing was "
                "appended. Give each append a key of its own."
            )
        return Appended(earlier.version, earlier.position, True)
    scope.hold_to(head, expect)
    if window:
        prepare_reply(window, session, existing(scope, head), at=at, must_follow=must_follow)
    stop = head.next_position if head else 0
    if at is not None and at > stop:
        raise InvalidArgument(f"Conversation {scope.id!r} ends before position {at}. Give at={stop} or less.")
    removes = at is not None and at < stop
    if head is None or not (given or removes):
        return Appended(head.version if head else 0, stop)
    if head.draft_mark is not None and (removes or not all(map(_has_outputs_alone, given))):
        # The reply to a window answers what the draft did, so it takes the draft's place.
        ending = with_draft_set_aside if must_follow else with_draft_appended
        head = ending(scope, session, head)
    base = cut_off(session, head, at, keep) if at is not None and at < head.next_position else head
    refuse_taken_ids(session, scope.id, given)
    return store_at_the_end(session, head, base, given, keyed, window._record if window else None)


def _has_outputs_alone(one: Encoded) -> bool:
    """A tool that was started earlier may finish while a reply is being streamed, and must not end it."""
    return bool(one.parts) and all(type(part) is ToolOutput for part in one.message.content)
