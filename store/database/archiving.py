"""A conversation's rows as an archive holds them, and back.

An archived row has only the columns that are not null, and lacks those that say whose it is. They are filled in when it
is restored, so a row cannot name another conversation or owner than its section does.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
from sqlalchemy import BigInteger, Boolean, ClauseElement, Integer, Table, select

from store.database import scanning, tables
from store.database.codec import DECODING_ERRORS, decode_part, decode_text
from store.database.declaring import Record
from store.database.envelopes import decode_message
from store.database.marks import new_mark
from store.database.session import Session, given, on_any_branch, statement
from store.database.tables import ConversationRecord, MessageRecord, PartRecord
from store.errors import InvalidArgument
from store.model.json import loads
from store.model.results import as_time

Columns = dict[str, Any]
ArchivedRow = tuple[str, Columns]

_OF_A_CONVERSATION: dict[Table, type[Record]] = {
    tables.messages: MessageRecord,
    tables.parts: PartRecord,
    tables.tool_calls: tables.CallRecord,
    tables.windows: tables.WindowRecord,
    tables.summaries: tables.SummaryRecord,
    tables.appends: tables.AppendRecord,
    tables.branches: tables.BranchRecord,
    tables.prompts: tables.PromptRecord,
    tables.state: tables.ConversationStateRecord,
    tables.spend: tables.SpendRecord,
}
"""Each comes after those that it hangs from. A draft is left out, since its writer does not move with it."""
_RECORDS: dict[Table, type[Record]] = {
    **_OF_A_CONVERSATION,
    tables.conversations: ConversationRecord,
    tables.owner_state: tables.OwnerStateRecord,
}
_NAMES = {table: table.name.removeprefix("store_") for table in _RECORDS}
_BY_NAME = {_NAMES[table]: table for table in _OF_A_CONVERSATION}
_WHOSE = ("conversation_id", "owner")
_MARKS = ("history_mark", "write_mark", "draft_mark")
"""They tell caches and writers whether this database has changed, and mean nothing in another."""
_FLAGS = {table: {column.name for column in table.c if isinstance(column.type, Boolean)} for table in _RECORDS}
_NULLS = {
    table: {name: None for name in kind.__struct_fields__ if table.c[name].nullable} for table, kind in _RECORDS.items()
}
_BOUNDS = {
    table: [
        (c.name, 2**63 if isinstance(c.type, BigInteger) else 2**31) for c in table.c if isinstance(c.type, Integer)
    ]
    for table in _RECORDS
}


def _archived(table: Table, row: Columns, left_out: tuple[str, ...]) -> Columns:
    flags = _FLAGS[table]  # SQLite gives them as integers.
    return {
        name: bool(value) if name in flags else value
        for name, value in row.items()
        if value is not None and name not in left_out
    }


@statement
def _conversation() -> ClauseElement:
    return select(tables.conversations).where(on_any_branch(tables.conversations))


def conversation(session: Session, id: str) -> Columns | None:
    found = session.row(_conversation(), conversation=id)
    return None if found is None else about(ConversationRecord(*found))


def about(record: ConversationRecord) -> Columns:
    return _archived(tables.conversations, msgspec.structs.asdict(record), _MARKS)


def rows_of_conversation(session: Session, id: str) -> Iterator[ArchivedRow]:
    for table in _OF_A_CONVERSATION:
        yield from ((_NAMES[table], _archived(table, row, _WHOSE)) for row in scanning.rows(session, table, id))


def rows_of_owner(session: Session, owner: str) -> Iterator[ArchivedRow]:
    table = tables.owner_state
    return ((_NAMES[table], _archived(table, row, _WHOSE)) for row in scanning.rows(session, table, owner))


def conversation_record(columns: Columns) -> ConversationRecord:
    kept = {name: value for name, value in columns.items() if name not in _MARKS}
    marks = {"history_mark": new_mark(), "write_mark": new_mark()}
    record: ConversationRecord = _record(tables.conversations, kept | marks)
    return record


def owners_value(name: str, columns: Columns) -> tables.OwnerStateRecord:
    if name != _NAMES[tables.owner_state]:
        raise _unknown(f"table {name[:60]!r}")
    record: tables.OwnerStateRecord = _record(tables.owner_state, columns | {"owner": ""})
    return record


@statement
def _owners_value() -> ClauseElement:
    c = tables.owner_state.c
    return select(c.body, c.data).where(*(column == given(column.name) for column in tables.owner_state.primary_key))


def has_owners_value(session: Session, owner: str, value: tables.OwnerStateRecord) -> bool:
    found = session.row(_owners_value(), owner=owner, namespace=value.namespace, key=value.key)
    return found is not None and tuple(found) == (value.body, value.data)


def restore(session: Session, of: ConversationRecord, rows: Iterator[ArchivedRow]) -> int:
    """Insert a conversation that is not there yet. Returns how many messages it has, on all its branches."""
    messages = 0
    session.dialect.insert(session, tables.conversations, [of])
    for table, records in groupby(_records(of, rows), lambda found: found[0]):
        batch, size = [], 0
        for _, record in records:
            batch.append(record)
            messages += table is tables.messages
            size += 200 + sum(len(one) for one in msgspec.structs.astuple(record) if isinstance(one, (str, bytes)))
            if size > scanning.PAGE_BYTES:
                session.dialect.insert(session, table, batch)
                batch, size = [], 0
        session.dialect.insert(session, table, batch)
    return messages


def is_stored(session: Session, of: ConversationRecord, rows: Iterator[ArchivedRow]) -> bool:
    """Whether the database has this conversation exactly."""
    stored = rows_of_conversation(session, of.id)
    read = ((_NAMES[t], _archived(t, msgspec.structs.asdict(record), _WHOSE)) for t, record in _records(of, rows))
    same = conversation(session, of.id) == about(of) and all(row == next(stored, None) for row in read)
    return same and next(stored, None) is None


def _records(of: ConversationRecord, rows: Iterator[ArchivedRow]) -> Iterator[tuple[Table, Record]]:
    for name, columns in rows:
        if (table := _BY_NAME.get(name)) is None:
            raise _unknown(f"table {name[:60]!r}")
        whose = {"conversation_id": of.id, "owner": of.owner} if "owner" in table.c else {"conversation_id": of.id}
        yield table, _record(table, columns | whose)


def _record(table: Table, columns: Columns) -> Any:
    """A column that was added since the archive was written gets its default."""
    kind = _RECORDS[table]
    if unknown := columns.keys() - kind.__struct_fields__:
        raise _unknown(f"column {min(unknown)[:60]!r}")
    try:
        record = msgspec.convert(_NULLS[table] | columns, kind)
        _must_be_readable(table, record)
    except (*DECODING_ERRORS, OverflowError):
        raise InvalidArgument(f"one of its rows of {table.name} is not valid. Export it again.") from None
    return record


def _must_be_readable(table: Table, record: Any) -> None:
    """A row that no read could decode would also break the lists and searches that come upon it."""
    for name, bound in _BOUNDS[table]:
        if (value := getattr(record, name)) is not None:
            if not -bound <= value < bound:
                raise OverflowError
            if name.endswith("_at"):
                as_time(value)
    if type(record) is PartRecord:
        decode_part(record.body, record.exact_json, record.data)
    elif type(record) is MessageRecord:
        decode_message(record.role, record.origin, record.envelope, [])
    elif type(record) is ConversationRecord:
        decode_text(record.title or "")
        if not isinstance(loads(record.metadata or "{}"), dict):
            raise TypeError


def _unknown(what: str) -> InvalidArgument:
    return InvalidArgument(f"it has a {what}, which a newer release must have written. Upgrade transcript-store.")
