"""Reading the messages that a window can send as they are stored, with as little work for each as can be.

The database hands over each column as one JSON array, which is much quicker than a Python tuple for each row.
"""

from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    LargeBinary,
    Select,
    Table,
    Text,
    cast,
    func,
    literal_column,
    null,
    select,
    union_all,
)

from store.database.codec import DECODING_ERRORS
from store.database.conversations import Head
from store.database.declaring import Record
from store.database.envelopes import decode_message
from store.database.reading import is_intact, page_start
from store.database.session import Session, given, own, statement
from store.database.tables import messages, parts
from store.model.log import ReadyMessages
from store.model.message import Message
from store.model.parts import Part


class _MessageColumns(Record, array_like=True):
    position: list[int]
    role: list[str]
    origin: list[str | None]
    envelope: list[str | None]
    tokens: list[int]
    running_tokens: list[int]
    turn_position: list[int | None]
    ready_from: list[int | None]


class _PartColumns(Record, array_like=True):
    position: list[int]
    part_index: list[int]
    body: list[Part]


_decode_messages = msgspec.json.Decoder(_MessageColumns).decode
_decode_parts = msgspec.json.Decoder(_PartColumns).decode


def _array(column: ColumnElement[Any], dialect: str) -> ColumnElement[Any]:
    """A column's values as JSON, in bytes. A ``body`` is JSON already, so those are only joined by commas."""
    if dialect == "sqlite":
        return cast(func.group_concat(column) if column.name == "body" else func.json_group_array(column), LargeBinary)
    text = (
        func.string_agg(column, literal_column("','")) if column.name == "body" else cast(func.json_agg(column), Text)
    )
    return func.convert_to(text, literal_column("'UTF8'"))


@statement
def _ready(dialect: str) -> ClauseElement:
    """One row for the messages, and one for the parts, which is padded with nulls. A join would cost twice as much."""
    page = select(page_start().label("start")).cte("page")

    def arrays(table: Table, record: type[Record], is_wanted: ColumnElement[bool]) -> Select[Any]:
        in_page = table.c.position >= select(page.c.start).scalar_subquery(), table.c.position < given("stop")
        columns = [_array(table.c[name], dialect) for name in record.__struct_fields__]
        padding = [null().label(f"none_{at}") for at in range(len(columns), len(_MessageColumns.__struct_fields__))]
        return select(*columns, *padding).where(
            own(table), *in_page, table.c.tokens <= given("tokens"), is_wanted, is_intact()
        )

    is_ready = messages.c.ready_for.bitwise_and(given("bit")) != literal_column("0")
    return union_all(arrays(messages, _MessageColumns, is_ready), arrays(parts, _PartColumns, parts.c.data.is_(None)))


def read_ready(session: Session, head: Head, start: int, tokens: int, bit: int) -> ReadyMessages:
    """Of the last ``tokens`` from ``start`` on, the messages that are ready for the format of ``bit``."""
    values = {"start": start, "stop": head.next_position, "tokens": tokens, "bit": bit}
    rows = session.rows(_ready(session.dialect.name), conversation=head.id, history_mark=head.history_mark, **values)
    # Only the parts' row ends in the padding's nulls.
    of_messages, of_parts = sorted(rows, key=lambda row: row[-1] is None)
    if of_messages[-1] in (None, b"[]"):
        return ReadyMessages()
    try:
        found = _decode_messages(b"[%b]" % b",".join(of_messages))
        return _messages(found, _decode_parts(b"[%b,%b,[%b]]" % tuple(filter(None, of_parts))))
    except DECODING_ERRORS:  # The slow path will meet the damaged row, and name it.
        return ReadyMessages()


def _messages(found: _MessageColumns, held: _PartColumns) -> ReadyMessages:
    if found.position != sorted(found.position):  # SQL promises no order inside an aggregate.
        rows = sorted(zip(*msgspec.structs.astuple(found), strict=True), key=itemgetter(0))
        found = _MessageColumns(*map(list, zip(*rows, strict=True)))
    if found.position == held.position and len(held.body) == len(held.position):
        contents = [[part] for part in held.body]
    else:
        placed = sorted(zip(held.position, held.part_index, held.body, strict=True), key=itemgetter(0, 1))
        by_position = {position: [part for _, _, part in some] for position, some in groupby(placed, itemgetter(0))}
        contents = [by_position[position] for position in found.position]
    decoded = [
        Message(role, content, origin=origin) if envelope is None else decode_message(role, origin, envelope, content)
        for role, origin, envelope, content in zip(found.role, found.origin, found.envelope, contents, strict=True)
    ]
    return ReadyMessages(
        found.position, decoded, found.tokens, found.running_tokens, found.turn_position, found.ready_from
    )
