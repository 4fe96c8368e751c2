"""A conversation's rows as plain columns: reading them a few megabytes at a time, and as an archive holds them.

An archived row has only the columns that are not null, and lacks those that say whose it is. They are filled in when it
is restored, so a row cannot name another conversation or owner than its section does.
"""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Executable,
    Integer,
    LargeBinary,
    Table,
    Text,
    bindparam,
    func,
    null,
    select,
    tuple_,
)

from store.database import schema
from store.database.encoding import DECODING_ERRORS, decode_message, decode_part, decode_text, new_mark
from store.database.schema import (
    CallRecord,
    ConversationRecord,
    MessageRecord,
    PartRecord,
    Record,
    RequestRecord,
    Travels,
    declared,
    messages,
    parts,
    tool_calls,
    travelling,
)
from store.database.session import ZERO, Session, in_conversation
from store.errors import InvalidArgument
from store.log import files
from store.log.calls import as_copied, read_decision
from store.log.files import refs_in
from store.log.messages import in_range
from store.model.json import loads
from store.model.parts import InlineData
from store.model.results import as_time

Columns = dict[str, Any]
ArchivedRow = tuple[str, Columns]

PAGE_BYTES = 2**21
_PAGE_ROWS = 1000
_r = schema.requests.c


def _size(table: Table) -> ColumnElement[Any]:
    long_columns = (column for column in table.c if isinstance(column.type, (Text, LargeBinary)))
    return sum((func.coalesce(func.length(column), ZERO) for column in long_columns), ZERO)


def _fitting(sizes: list[int]) -> int:
    """How many of the rows make a page."""
    return max(1, bisect_right(list(accumulate(sizes)), PAGE_BYTES))


@functools.cache
def _pages(table: Table, *, is_first: bool) -> tuple[Executable, Executable]:
    """The sizes of a page of a holder's rows, and the rows, in the order of their key."""
    holder, *key = table.primary_key
    query = select().where(holder == bindparam("holder")).order_by(holder, *key).limit(bindparam("limit"))
    if not is_first:
        query = query.where(tuple_(*key) > tuple_(*(bindparam(f"after_{column.name}") for column in key)))
    return query.add_columns(_size(table)), query.add_columns(*table.c)


def scan(session: Session, table: Table, holder: str) -> Iterator[Columns]:
    """The rows whose key begins with ``holder``, in the key's order. One row can be large, so sizes are read first."""
    names, after = declared[table].record.__struct_fields__, Columns()
    while True:
        of_sizes, of_rows = _pages(table, is_first=not after)
        sizes = session.column(of_sizes, holder=holder, limit=_PAGE_ROWS, **after)
        count = _fitting(sizes)
        rows = session.rows(of_rows, holder=holder, limit=count, **after) if sizes else []
        yield from (dict(zip(names, row, strict=True)) for row in rows)
        if not rows or count == len(sizes) < _PAGE_ROWS:
            return
        after = {f"after_{name}": value for name, value in zip(names, rows[-1], strict=True)}


_SIZES = [
    select(table.c.position, _size(table), table.c.get("files", null()))
    .where(in_range(table))
    .order_by(table.c.position)
    .limit(_PAGE_ROWS)
    for table in (messages, parts)
]


def _size_with_files(size: int, column: str | None) -> int:
    with suppress(ValueError):  # Reading the page will report it.
        size += sum(ref.length for ref in refs_in(column))
    return size


def page_end(session: Session, id: str, start: int, stop: int) -> int:
    """Where a page of the current path ends that begins at ``start``."""
    for of_sizes in _SIZES:
        rows = session.rows(of_sizes, conversation=id, start=start, stop=stop)
        count = _fitting([_size_with_files(size, column) if column else size for _, size, column in rows])
        if count < len(rows) or count == _PAGE_ROWS:
            stop = rows[count - 1].position + 1
    return stop


_OF_A_CONVERSATION = travelling(Travels.ARCHIVES)
_RECORDS = {table: its.record for table, its in declared.items() if Travels.ARCHIVES in its.travels}
_NAMES = {table: table.name.removeprefix("store_") for table in _RECORDS}
_BY_NAME = {_NAMES[table]: table for table in _OF_A_CONVERSATION}
_WHOSE = ("conversation_id", "owner")
_LOCAL = (*_WHOSE, "terms")
"""The terms belong to the search index of one database."""
_MARKS = ("history_mark", "write_mark", "notes_mark", "draft_id", "incarnation")
"""They tell caches and writers whether this database has changed, and mean nothing in another."""
_NULLS = {
    table: {name: None for name in kind.__struct_fields__ if table.c[name].nullable} for table, kind in _RECORDS.items()
}
_BOUNDS = {
    table: [
        (c.name, 2**63 if isinstance(c.type, BigInteger) else 2**31) for c in table.c if isinstance(c.type, Integer)
    ]
    for table in _RECORDS
}


def _archived(row: Columns, left_out: tuple[str, ...]) -> Columns:
    return {name: value for name, value in row.items() if value is not None and name not in left_out}


def conversation(session: Session, id: str) -> Columns | None:
    row = session.row(select(schema.conversations).where(in_conversation(schema.conversations, id)))
    return None if row is None else about(ConversationRecord(*row))


def about(record: ConversationRecord) -> Columns:
    return _archived(msgspec.structs.asdict(record), _MARKS)


def rows_of_conversation(session: Session, id: str) -> Iterator[ArchivedRow]:
    for table in _OF_A_CONVERSATION:
        for row in scan(session, table, id):
            copy = msgspec.structs.asdict(as_copied(CallRecord(**row))) if table is tool_calls else row
            yield _NAMES[table], _archived(copy, _LOCAL)


def rows_of_owner(session: Session, owner: str) -> Iterator[ArchivedRow]:
    table = schema.owner_state
    return ((_NAMES[table], _archived(row, _WHOSE)) for row in scan(session, table, owner))


def rows_of_files(session: Session, digests: Iterable[str]) -> Iterator[ArchivedRow]:
    for digest in digests:
        yield _NAMES[schema.files], _archived(msgspec.structs.asdict(files.read_record(session, digest)), _WHOSE)


def file_record(name: str, columns: Columns) -> schema.FileRecord:
    if name != _NAMES[schema.files]:
        raise _unknown(f"table {name[:60]!r}")
    record: schema.FileRecord = _record(schema.files, columns)
    return record


def conversation_record(columns: Columns) -> ConversationRecord:
    kept = {name: value for name, value in columns.items() if name not in _MARKS}
    marks = {"history_mark": new_mark(), "write_mark": new_mark(), "incarnation": new_mark()}
    record: ConversationRecord = _record(schema.conversations, kept | marks)
    return record


def owners_value(name: str, columns: Columns) -> schema.OwnerStateRecord:
    if name != _NAMES[schema.owner_state]:
        raise _unknown(f"table {name[:60]!r}")
    record: schema.OwnerStateRecord = _record(schema.owner_state, columns | {"owner": ""})
    return record


def restore(session: Session, chat: ConversationRecord, rows: Iterator[ArchivedRow]) -> int:
    """Insert a conversation that is not there yet. Returns how many messages it has, on all its branches."""
    count = 0
    session.insert(schema.conversations, [chat])
    for table, records in groupby(_records(chat, rows), itemgetter(0)):
        batch, size = [], 0
        for _, record in records:
            batch.append(record)
            count += table is schema.messages
            size += 200 + sum(
                len(value) for value in msgspec.structs.astuple(record) if isinstance(value, (str, bytes))
            )
            if size > PAGE_BYTES:
                session.insert(table, batch)
                batch, size = [], 0
        session.insert(table, batch)
    files.update_holders(session, chat.id)
    return count


def is_stored(session: Session, chat: ConversationRecord, rows: Iterator[ArchivedRow]) -> bool:
    """Whether the database has this conversation exactly."""
    stored = rows_of_conversation(session, chat.id)
    read = ((_NAMES[t], _archived(msgspec.structs.asdict(record), _LOCAL)) for t, record in _records(chat, rows))
    same = conversation(session, chat.id) == about(chat) and all(row == next(stored, None) for row in read)
    return same and next(stored, None) is None


def requests_of(session: Session, id: str) -> Iterator[ArchivedRow]:
    """A conversation's rows of the ledger. They are not compared, since they are not part of it."""
    own = (row for row in scan(session, schema.requests, id) if not row["is_orphan"])
    return ((_NAMES[schema.requests], _archived(row, _WHOSE)) for row in own)


def owners_of_orphans(session: Session, owner: str | None) -> list[str | None]:
    """Those who have requests whose conversation is gone; with an ``owner``, at most that one."""
    query = select(_r.owner).distinct().where(_r.is_orphan)
    return sorted(session.column(query if owner is None else query.where(_r.owner == owner)), key=str)


def orphans_of(session: Session, owner: str | None) -> Iterator[ArchivedRow]:
    key = _r.made_at, _r.conversation_id, _r.nonce, _r.item
    query = page = select(schema.requests).where(_r.is_orphan, _r.owner == owner).order_by(*key).limit(_PAGE_ROWS)
    while rows := session.rows(page):
        yield from ((_NAMES[schema.requests], _archived(row._asdict(), ("owner",))) for row in rows)
        last = tuple(getattr(rows[-1], column.name) for column in key)
        page = query.where(_r.made_at >= last[0], tuple_(*key) > last)


def without_requests(rows: Iterator[ArchivedRow], taken: list[Columns]) -> Iterator[ArchivedRow]:
    """The rows of the ledger go to ``taken``. Format 2.0 called it ``spend``, and keyed it by the reply."""
    replies: dict[str, Columns] = {}
    for name, columns in rows:
        if name == _NAMES[schema.requests]:
            taken.append(columns)
        elif name == "spend":
            nonce = columns.get("nonce")
            known = {"made_at": columns.pop("spent_at", None), "reply_nonce": nonce, **replies.get(str(nonce), {})}
            taken.append(columns | known)
        else:
            if name == _NAMES[messages] and columns.get("role") == "assistant":
                replies[str(columns.get("nonce"))] = {
                    "position": columns.get("reply_position", columns.get("position")),
                    "is_interrupted": '"stop_reason":"interrupted"' in str(columns.get("envelope")),
                }
            yield name, columns


def request_record(columns: Columns, **whose: Any) -> RequestRecord:
    record: RequestRecord = _record(schema.requests, columns | whose)
    return record


def orphan_record(name: str, columns: Columns, owner: str | None) -> RequestRecord:
    if name != _NAMES[schema.requests]:
        raise _unknown(f"table {name[:60]!r}")
    return request_record(columns, owner=owner if columns.get("conversation_id") else None, is_orphan=True)


def _records(chat: ConversationRecord, rows: Iterator[ArchivedRow]) -> Iterator[tuple[Table, Record]]:
    for name, columns in rows:
        if (table := _BY_NAME.get(name)) is None:
            raise _unknown(f"table {name[:60]!r}")
        whose = (
            {"conversation_id": chat.id, "owner": chat.owner} if "owner" in table.c else {"conversation_id": chat.id}
        )
        record = _record(table, columns | whose | ({"terms": None} if table is parts else {}))
        yield table, as_copied(record) if table is tool_calls else record


def _record(table: Table, columns: Columns) -> Any:
    """A column that was added since the archive was written gets its default."""
    kind = _RECORDS[table]
    if unknown := columns.keys() - kind.__struct_fields__:
        raise _unknown(f"column {min(unknown)[:60]!r}")
    try:
        record = msgspec.convert(_NULLS[table] | columns, kind)
        _must_be_readable(table, record)
    except (*DECODING_ERRORS, OverflowError, KeyError):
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
        refs = refs_in(record.files)

        def fill(empty: InlineData) -> InlineData:
            refs.pop()  # It raises if the part has more files than it names.
            return empty

        decode_part(record.body, record.exact_json, record.data, None if record.files is None else fill)
    elif type(record) is CallRecord:
        read_decision(record.decision)
    elif type(record) is MessageRecord:
        decode_message(record.role, record.origin, record.envelope, [])
    elif type(record) is RequestRecord:
        decode_text(record.model or "")
    elif type(record) is ConversationRecord:
        decode_text(record.title or "")
        if not isinstance(loads(record.metadata or "{}"), dict):
            raise TypeError


def _unknown(what: str) -> InvalidArgument:
    return InvalidArgument(f"it has a {what}, which a newer release must have written. Upgrade transcript-store.")
