"""Reading the messages that a window can send as they are stored, with as little work for each as can be.

The database hands over each column as one JSON array, which is much quicker than a Python tuple for each row. Only
the parts on PostgreSQL come as rows, since the client can then take in the first while the server reads the rest.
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

from store.database.codec import DECODING_ERRORS, decode_simple_part
from store.database.conversations import Head
from store.database.declaring import Record
from store.database.envelopes import decode_message
from store.database.reading import is_intact, page_start
from store.database.session import Session, given, own, statement
from store.database.tables import messages, parts
from store.model.message import Message
from store.model.parts import Part
from store.model.steps import ReadyMessages


class _MessageColumns(Record, array_like=True):
    position: list[int]
    role: list[str]
    origin: list[str | None]
    envelope: list[str | None]
    tokens: list[int]
    running_tokens: list[int]
    turn_position: list[int | None]
    ready_from: list[int | None]


class _PartColumns(Record):
    position: list[int]
    part_index: list[int]
    body: list[Part]


_decode_messages = msgspec.json.Decoder(_MessageColumns).decode
_decode_numbers = msgspec.json.Decoder(list[int]).decode
_decode_bodies = msgspec.json.Decoder(Part).decode_lines


@statement
def _ready(dialect: str) -> ClauseElement:
    """The parts, and one more row that has all the messages in its last column. A join would cost twice as much."""
    page = select(page_start().label("start")).cte("page")

    def in_page(table: Table, is_wanted: ColumnElement[bool], *columns: ColumnElement[Any]) -> Select[Any]:
        span = table.c.position >= select(page.c.start).scalar_subquery(), table.c.position < given("stop")
        return select(*columns).where(own(table), *span, table.c.tokens <= given("tokens"), is_wanted, is_intact())

    of_parts: list[ColumnElement[Any]] = [parts.c[name] for name in _PartColumns.__struct_fields__]
    of_messages = [messages.c[name] for name in _MessageColumns.__struct_fields__]
    if dialect == "sqlite":
        *numbers, body = of_parts
        bodies = cast(func.group_concat(body, literal_column("char(10)")), LargeBinary)
        of_parts = [*map(func.json_group_array, numbers), bodies]
        arrays = func.json_array(*map(func.json_group_array, of_messages))
    else:
        arrays = func.json_build_array(*map(func.json_agg, of_messages))
    is_ready = messages.c.ready_for.bitwise_and(given("bit")) != literal_column("0")
    return union_all(
        in_page(parts, parts.c.data.is_(None), *of_parts),
        in_page(messages, is_ready, null().label("position"), null().label("part_index"), cast(arrays, Text)),
    )


def read_ready(session: Session, head: Head, start: int, tokens: int, bit: int) -> ReadyMessages:
    """Of the last ``tokens`` from ``start`` on, the messages that are ready for the format of ``bit``."""
    values = {"start": start, "stop": head.next_position, "tokens": tokens, "bit": bit}
    rows = session.rows(_ready(session.dialect.name), conversation=head.id, history_mark=head.history_mark, **values)
    [of_messages] = [arrays for position, _, arrays in rows if position is None]
    try:
        found, of_parts = _decode_messages(of_messages), [row for row in rows if row[0] is not None]
        return _messages(found, _parts(of_parts, session.dialect.name)) if found.position else ReadyMessages()
    except DECODING_ERRORS:  # If a row is damaged, the slow path will meet it, and name it.
        return ReadyMessages()


def _parts(rows: list[Any], dialect: str) -> _PartColumns:
    if dialect == "sqlite":
        [(positions, indexes, bodies)] = rows
        return _PartColumns(_decode_numbers(positions), _decode_numbers(indexes), _decode_bodies(bodies))
    positions, indexes, bodies = zip(*rows, strict=True)
    return _PartColumns(list(positions), list(indexes), list(map(decode_simple_part, bodies)))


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
