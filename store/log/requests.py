"""The ledger: a row for each request to a model. Every row is made here, whether or not its reply is stored."""

import hashlib
import re
import time
from collections.abc import Iterable, Sequence
from itertools import compress, filterfalse, product
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple, replace
from sqlalchemy import ClauseElement, ColumnElement, bindparam, delete, select, update

from store.database import schema
from store.database.encoding import MOST_USAGE, Encoded, encode_text
from store.database.engine import Database
from store.database.schema import DeletionRecord, RequestRecord, deletions, requests
from store.database.session import (
    Mode,
    Prepared,
    Session,
    conflicting_insert,
    filled_columns,
    in_conversation,
    on_path,
    prepared,
)
from store.formats.codec import usage_of
from store.formats.streams import INTERRUPTED
from store.log.attempts import (
    Attempt,
    bill_in,
    reply_spans,
)
from store.log.conversations import Head, lock_head
from store.model.message import TOTALS, Message, Usage
from store.model.window import ReplyRecord

NO_CONVERSATION = ""
"""The conversation's id in the row of a request that ended after its owner was erased. No real id is empty."""

_r = requests.c
_KEY = tuple(requests.primary_key.columns.keys())
_LOOKS_LIKE_AN_ID = re.compile(r"[!-~]{1,256}")
_PAGE = 10_000


def of_replies(
    head: Head, messages: list[Encoded], attempts: Sequence[Attempt] | None, window: ReplyRecord | None = None
) -> list[RequestRecord]:
    """The rows for messages that have their places. ``attempts`` made the last replies, and no other is then billed."""
    replies = [messages[span] for span in reply_spans([encoded.message for encoded in messages])]
    records = []
    if attempts is not None:
        for attempt in reversed(attempts):
            records += _of_attempt(head, attempt, replies.pop() if replies else None)
        return records
    for reply in replies:
        last = reply[-1]
        row = RequestRecord(head.id, last.time or head.updated_at, last.record.nonce, owner=head.owner)
        row.position, row.reply_nonce = reply[0].record.position, last.record.nonce
        row.cache_miss = window.cache_miss if window and not records else None
        records += _filled(row, last.message if len(reply) == 1 else bill_in([part.message for part in reply]))
    return records


def _of_attempt(head: Head, attempt: Attempt, stored: list[Encoded] | None = None) -> list[RequestRecord]:
    window = attempt._record
    row = RequestRecord(head.id, attempt._at, attempt._nonce, owner=head.owner)
    row.cache_miss = window.cache_miss if window else None
    if attempt._is_timed:
        row.started_at, row.microseconds = attempt._at, attempt._microseconds
    if attempt._failure:
        row.error_type, row.error_status, row.error_code = astuple(attempt._failure)
    if stored:
        row.position, row.reply_nonce = stored[0].record.position, stored[-1].record.nonce
    asked = Message("assistant", model=attempt._model or (window.settings.model if window else None))
    reply = bill_in([asked, *(encoded.message for encoded in stored or ()), attempt._reply])
    return _with_spares(_filled(row, reply))


def _with_spares(rows: list[RequestRecord]) -> list[RequestRecord]:
    """A request that was seen to be made counts even if its server has given the same answer before.

    Its row is then passed over for its fingerprint, and a copy is taken. Otherwise the copy is passed over for its key.
    """
    if rows[0].started_at is None or rows[0].fingerprint is None:
        return rows
    return [*rows, *(replace(record, fingerprint=None) for record in rows)]


def _filled(row: RequestRecord, reply: Message) -> list[RequestRecord]:
    """``row`` with what its reply reported, and a further row for each model that worked on the side."""
    row.is_interrupted = reply.stop_reason == INTERRUPTED
    if reply.response_id and _LOOKS_LIKE_AN_ID.fullmatch(reply.response_id):
        row.response_id = reply.response_id
    rows = [_with_usage(row, reply.model, reply.usage)]
    for number, (model, counts) in enumerate(reply.other_usage.items() if reply.other_usage else (), 1):
        usage = usage_of(*map(counts.get, Usage.__struct_fields__)) if isinstance(counts, dict) else Usage()
        rows.append(_with_usage(replace(row, item=number), model or reply.model, usage))
    return rows


def _with_usage(row: RequestRecord, model: str | None, usage: Usage | None) -> RequestRecord:
    row.model = model and encode_text(model)
    if usage is not None:
        for name, count in asdict(usage).items():
            setattr(row, name, min(count, MOST_USAGE) if count or name in TOTALS else None)
    row.fingerprint = fingerprint_of(row)
    return row


def fingerprint_of(row: RequestRecord) -> int | None:
    """What a reply is known by when it comes again. The id alone will not do, since some servers reuse theirs."""
    if row.response_id is None:
        return None
    counts = row.input_tokens, row.output_tokens, row.cache_read_tokens, row.cache_write_tokens
    known_by = msgspec.json.encode([row.owner, row.response_id, row.model, row.item, *counts])
    return int.from_bytes(hashlib.blake2b(known_by, digest_size=8).digest(), signed=True)


def note_removed_request(session: Session, records: Sequence[RequestRecord], window: ReplyRecord | None) -> None:
    """A window knows only the replies that are still stored. If the last request's input is gone, that was an edit."""
    if not (window and (window.follows_rewrite or window.cache_miss == "first")):
        return
    id, nonce = records[0].conversation_id, records[0].nonce
    is_answered = in_conversation(requests, id), ~_r.is_orphan, _r.position > 0, _r.nonce != nonce
    if last := session.row(select(_r.position, _r.made_at).where(*is_answered).order_by(_r.made_at.desc()).limit(1)):
        m = schema.messages.c
        is_there = on_path(schema.messages, id), m.position == last.position - 1, m.created_at <= last.made_at
        if not session.rows(select(m.position).where(*is_there)):
            for record in records:
                record.cache_miss = "edit" if record.nonce == nonce else record.cache_miss


# Writing them


@prepared
def _inserting(dialect: str, filled: tuple[bool, ...]) -> ClauseElement:
    """Most columns are null in most rows, and naming them would slow each step."""
    values: dict[str, Any] = {name: bindparam(name) for name in compress(_r.keys(), filled)}
    return conflicting_insert(requests, dialect).values(values).on_conflict_do_nothing().inline()


def insert(session: Session, records: Sequence[Any]) -> None:
    """A row whose key or fingerprint is in the ledger already is passed over."""
    if records:
        session.each(_inserting(session.dialect.name, filled_columns(records)), map(asdict, records))


_IS_ITS_ROW = in_conversation(requests), _r.made_at == bindparam("made_at"), _r.nonce == bindparam("nonce")
_READ, _DELETE = Prepared(select(requests).where(*_IS_ITS_ROW)), Prepared(delete(requests).where(*_IS_ITS_ROW))


def take_over(session: Session, attempts: Iterable[Attempt], records: list[RequestRecord]) -> None:
    """Before `insert`, and under the lock: delete the rows that the attempts have, and keep what only those knew."""
    for attempt in attempts:
        its_own = [record for record in records if record.nonce == attempt._nonce] if attempt._may_have_row else []
        if not its_own:
            continue
        key = {"conversation": its_own[0].conversation_id, "made_at": attempt._at, "nonce": attempt._nonce}
        for earlier in (RequestRecord(*row) for row in session.rows(_READ, **key)):
            session.run(_DELETE, **key)
            if not (newer := [record for record in its_own if record.item == earlier.item]):
                records.append(earlier)
            for record, (name, value) in product(newer, asdict(earlier).items()):
                if getattr(record, name) is None and (name != "fingerprint" or record.response_id is None):
                    setattr(record, name, value)


def enter(session: Session, head: Head, attempt: Attempt, *, is_orphan: bool = False) -> None:
    """Enter a request on its own. The caller holds the lock on the conversation, or on the note of its deletion."""
    records = [replace(record, is_orphan=is_orphan) for record in _of_attempt(head, attempt)]
    take_over(session, [attempt], records)
    insert(session, records)
    attempt._may_have_row = True


def enter_for(session: Session, made_for: Head, attempt: Attempt) -> None:
    """`enter`, for the conversation as it was when the request was made. It may have been deleted or erased since."""
    head = lock_head(session, id := made_for.id)
    if head is not None and (head.owner, head.incarnation) == (made_for.owner, made_for.incarnation):
        enter(session, head, attempt)
        return
    d = deletions.c
    deleted = select(d.owner).where(in_conversation(deletions, id), d.incarnation == made_for.incarnation)
    was_erased = made_for.owner is not None and made_for.owner != session.value(deleted.with_for_update(read=True))
    enter(session, Head(NO_CONVERSATION, None) if was_erased else Head(id, made_for.owner), attempt, is_orphan=True)


def correct(session: Session, id: str, reply_nonce: int, reply: Message) -> bool:
    """Give the row of a stored reply another model and usage. Returns whether it has one.

    The reply can come again as it was before, so its old fingerprint stays, in a further row that has no usage.
    """
    is_its_row = in_conversation(requests, id), _r.reply_nonce == reply_nonce, ~_r.is_orphan
    rows = [RequestRecord(*row) for row in session.rows(select(requests).where(*is_its_row).order_by(_r.item))]
    if not rows:
        return False
    old = replace(rows[0], **dict.fromkeys(Usage.__struct_fields__))
    new = _with_usage(replace(old), reply.model, reply.usage)
    alias = [replace(old, item=rows[-1].item + 1)] if old.fingerprint is not None else []
    further = [replace(row, model=new.model) if _is_alias(row) else row for row in [*rows[1:], *alias]]
    session.run(delete(requests).where(*is_its_row))
    insert(session, [*_with_spares([new]), *further])
    return True


def _is_alias(row: RequestRecord) -> bool:
    return row.item > 0 and row.input_tokens is None


def restore(session: Session, records: list[RequestRecord]) -> None:
    """Enter an archive's rows, each once. Those that outlasted their conversation go back to it."""
    for record in filterfalse(_is_alias, records):
        record.fingerprint = record.fingerprint and fingerprint_of(record)  # The owner may be another.
    insert(session, records)
    is_its_row: list[ColumnElement[bool]] = [_r[name] == bindparam(f"its_{name}") for name in _KEY]
    is_its_row.append(_r.owner.is_not_distinct_from(bindparam("its_owner")))
    adopted = ({f"its_{name}": getattr(row, name) for name in (*_KEY, "owner")} for row in records if not row.is_orphan)
    session.each(update(requests).where(*is_its_row, _r.is_orphan).values(is_orphan=False), adopted)


def strike(session: Session, id: str, *, made_at: int, nonce: int) -> None:
    """Take out what was entered for an imported message, which has turned out to be only the beginning of a reply."""
    session.run(delete(requests).where(in_conversation(requests, id), _r.made_at == made_at, _r.nonce == nonce))


# Outlasting conversations


def outlast(session: Session, heads: Sequence[Head]) -> None:
    """Keep the rows of conversations that are being deleted, apart from those of any that takes their id later."""
    is_theirs = in_conversation(requests, bindparam("going")), ~_r.is_orphan
    session.each(update(requests).where(*is_theirs).values(is_orphan=True), ({"going": head.id} for head in heads))
    now = time.time_ns() // 1000
    notes = (DeletionRecord(head.id, head.incarnation, head.owner, now) for head in heads if head.owner is not None)
    session.each(conflicting_insert(deletions, session.dialect.name).on_conflict_do_nothing(), map(asdict, notes))


def erase(session: Session, owner: str) -> int:
    """After the owner's conversations. The notes go first, which waits for a request that is being entered."""
    notes = session.run(delete(deletions).where(deletions.c.owner == owner))
    return notes + session.run(delete(requests).where(_r.owner == owner))


def expire(database: Database, before: int, owner: str | None) -> None:
    """Delete the rows from before a time, a page at once, so that no writer waits long."""
    for table, at in ((deletions, deletions.c.deleted_at), (requests, _r.made_at)):
        whose: list[ColumnElement[bool]] = [] if owner is None else [table.c.owner == owner]
        page_end = select(at).where(at < before, *whose).order_by(at).offset(_PAGE).limit(1)
        last = None
        while last != before - 1:
            with database.session(Mode.WRITE) as session:
                last = next(iter(session.column(page_end)), before - 1)
                session.run(delete(table).where(at <= last, *whose))
