"""What a window reads beside the rows of its messages: the outline, pins, the user's words, and the direct path."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    LargeBinary,
    Subquery,
    Table,
    Text,
    and_,
    bindparam,
    cast,
    func,
    literal_column,
    null,
    or_,
    select,
    text,
    true,
    union_all,
)

from store.database.encoding import DECODING_ERRORS, decode_message, decode_simple_part, decode_text
from store.database.schema import Record, conversations, messages, parts, summaries, windows
from store.database.session import ONE, ZERO, Prepared, Session, in_conversation, on_path, prepared
from store.log.conversations import HEAD, Head
from store.log.messages import PART_COLUMNS, is_intact, page_start, stored_part
from store.model.arguments import END
from store.model.message import Message
from store.model.parts import Part, describe
from store.model.steps import ReadyMessages, Summary, UserText

_m, _p = messages.c, parts.c
_IS_PINNED = text("pinned AND pinned = true")
"""The first half repeats the index's condition, and the second matches its column. SQLite needs both to choose it."""


class Outline(msgspec.Struct, frozen=True, gc=False):
    """What a window needs to know before it reads any message."""

    head: Head
    summary: Summary | None
    first: int | None
    """The position of the first message that is not a system message."""
    compaction: int | None
    last_nonce: int | None
    last_pin: int | None
    record: str | None
    """The newest record of a window."""
    notes_mark: int | None
    asked_nonce: int | None
    """That of the message at the position that was asked for."""

    @property
    def settled(self) -> tuple[Any, ...]:
        """While this stays the same, and so does some message, a window reads the same of all that comes before it."""
        return self.head.history_mark, self.notes_mark, self.summary, self.first, self.compaction, self.last_pin


def _outline() -> Prepared:
    summary = select().where(on_path(summaries)).order_by(summaries.c.through.desc())
    of_path = select().where(on_path(messages))
    lookups = [
        summary.add_columns(summaries.c.text),
        summary.add_columns(summaries.c.through),
        of_path.add_columns(_m.position).where(_m.role != literal_column("'system'")).order_by(_m.position),
        of_path.add_columns(_m.compaction_position).order_by(_m.position.desc()),
        of_path.add_columns(_m.nonce).where(_m.position == conversations.c.next_position - ONE),
        of_path.add_columns(_m.nonce).where(_m.position == bindparam("asked")),
        of_path.add_columns(_m.position).where(_IS_PINNED).order_by(_m.position.desc()),
        select(windows.c.body).where(on_path(windows)).order_by(windows.c.position.desc()),
    ]
    columns = (lookup.limit(ONE).scalar_subquery() for lookup in lookups)
    return Prepared(select(*columns, conversations.c.notes_mark, *HEAD).where(in_conversation(conversations)))


_OUTLINE = _outline()


def read_outline(session: Session, id: str, asked: int = -1) -> Outline | None:
    if (row := session.row(_OUTLINE, conversation=id, asked=asked)) is None:
        return None
    summary, through, first, compaction, nonce, asked_nonce, pin, record, notes_mark, *head = row
    return Outline(
        head=Head(*head),
        summary=None if summary is None else Summary(decode_text(summary), through),
        first=first,
        compaction=compaction,
        last_nonce=nonce,
        last_pin=pin,
        record=record,
        notes_mark=notes_mark,
        asked_nonce=asked_nonce,
    )


def summary_through(session: Session, id: str, through: int) -> Summary | None:
    stored = session.value(select(summaries.c.text).where(on_path(summaries, id), summaries.c.through == through))
    return None if stored is None else Summary(decode_text(stored), through)


_PINS = Prepared(select(_m.position).where(on_path(messages), _IS_PINNED).order_by(_m.position))


def pins(session: Session, id: str) -> list[int]:
    return session.column(_PINS, conversation=id)


@prepared
def _user_texts(dialect: str) -> ClauseElement:
    turn = _m.turn_position
    turns = select(turn.label("position")).where(on_path(messages), turn == _m.position, turn < bindparam("stop"))
    first = turns.add_columns(ONE.label("is_first")).order_by(turn).limit(ONE).subquery()
    newest = turns.add_columns(ZERO.label("is_first")).order_by(turn.desc()).limit(bindparam("count")).subquery()
    said = union_all(select(first), select(newest)).subquery()
    # Only the first message is ever shortened, so no other that is too large is fetched.
    is_small = or_(_p.tokens <= bindparam("largest"), said.c.is_first == ONE)
    is_wanted = and_(on_path(parts), _p.position == said.c.position, is_small, _p.type == literal_column("'Text'"))
    texts = select(_p.position, _p.part_index, _p.tokens, *_p[PART_COLUMNS])
    if dialect == "postgresql":  # The offset keeps the planner from reading all of the conversation's parts.
        lateral = texts.where(is_wanted).offset(ZERO).lateral()
        return select(lateral).select_from(said.join(lateral, true())).where(is_intact())
    return texts.select_from(said.outerjoin(parts, is_wanted)).where(is_intact())


def user_texts(session: Session, head: Head, stop: int, count: int, largest: int) -> list[UserText]:
    """The text of the first user message, and of the last ``count`` before ``stop``, in order."""
    values = {"stop": stop, "count": count, "largest": min(largest, END), "history_mark": head.history_mark}
    rows = session.rows(_user_texts(session.dialect.name), conversation=head.id, **values)
    by_place = {row[:2]: row for row in rows if row[0] is not None}
    said: dict[int, UserText] = {}
    for place in sorted(by_place):
        position, _, tokens, body, exact_json, data, files = by_place[place]
        words = describe(stored_part(session, head.id, place, body, exact_json, data, files))
        if before := said.get(position):
            words, tokens = f"{before.text}\n\n{words}", before.tokens + 1 + tokens
        said[position] = UserText(position, words, tokens)
    return list(said.values())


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


@prepared
def _ready(dialect: str) -> ClauseElement:
    """The parts, and one more row that has all the messages in its last column. A join would cost twice as much.

    Each column comes as one JSON array, which is much quicker than a Python tuple for each row. Only the parts on
    PostgreSQL come as rows, since the client can then take in the first while the server reads the rest.
    """
    start = select(select(page_start().label("start")).where(is_intact()).cte("page")).scalar_subquery()
    first = select(_m.turn_position).where(on_path(messages), _m.position >= start).order_by(_m.position).limit(ONE)
    turn = first.subquery().c.turn_position
    opener = select(select(turn).where(turn < start).cte("opener")).scalar_subquery()

    def in_page(table: Table, is_wanted: ColumnElement[bool], names: Sequence[str]) -> Subquery:
        at, wanted = table.c.position, select(*table.c[*names]).where(on_path(table), is_wanted)
        wanted = wanted.where(table.c.tokens <= bindparam("tokens"))
        page = wanted.where(at >= start, at < bindparam("stop"))
        # A window also sends the message that opened its first turn. Reading that here saves a trip to the server.
        return (page if dialect == "sqlite" else union_all(wanted.where(at == opener), page)).subquery()

    is_ready = _m.ready_for.bitwise_and(bindparam("bit")) != ZERO
    of_parts: list[ColumnElement[Any]] = [*in_page(parts, _p.data.is_(None), _PartColumns.__struct_fields__).c]
    of_messages = in_page(messages, is_ready, _MessageColumns.__struct_fields__).c
    if dialect == "sqlite":
        *numbers, body = of_parts
        bodies = cast(func.group_concat(body, literal_column("char(10)")), LargeBinary)
        of_parts = [*map(func.json_group_array, numbers), bodies]
        arrays = func.json_array(*map(func.json_group_array, of_messages))
    else:
        arrays = func.json_build_array(*map(func.json_agg, of_messages))
    last_row = null().label("position"), null().label("part_index"), cast(arrays, Text)
    return union_all(select(*of_parts), select(*last_row))


def read_ready(session: Session, head: Head, start: int, tokens: int, bit: int) -> ReadyMessages:
    """Of the last ``tokens`` from ``start`` on, the messages that are ready for the format of ``bit``."""
    values = {"start": start, "stop": head.next_position, "tokens": tokens, "bit": bit}
    rows = session.rows(_ready(session.dialect.name), conversation=head.id, history_mark=head.history_mark, **values)
    [of_messages] = [arrays for position, _, arrays in rows if position is None]
    try:
        columns, of_parts = _decode_messages(of_messages), [row for row in rows if row[0] is not None]
        return _messages(columns, _parts(of_parts, session.dialect.name)) if columns.position else ReadyMessages()
    except DECODING_ERRORS:  # If a row is damaged, the slow path will meet it, and name it.
        return ReadyMessages()


def _parts(rows: list[Any], dialect: str) -> _PartColumns:
    if dialect == "sqlite":
        [(positions, indexes, bodies)] = rows
        return _PartColumns(_decode_numbers(positions), _decode_numbers(indexes), _decode_bodies(bodies))
    positions, indexes, bodies = zip(*rows, strict=True)
    return _PartColumns(list(positions), list(indexes), list(map(decode_simple_part, bodies)))


def _messages(columns: _MessageColumns, of_parts: _PartColumns) -> ReadyMessages:
    if columns.position != sorted(columns.position):  # SQL promises no order inside an aggregate.
        rows = sorted(zip(*msgspec.structs.astuple(columns), strict=True), key=itemgetter(0))
        columns = _MessageColumns(*map(list, zip(*rows, strict=True)))
    if columns.position == of_parts.position and len(of_parts.body) == len(of_parts.position):
        contents = [[part] for part in of_parts.body]
    else:
        placed = sorted(zip(of_parts.position, of_parts.part_index, of_parts.body, strict=True), key=itemgetter(0, 1))
        by_position = {position: [part for _, _, part in some] for position, some in groupby(placed, itemgetter(0))}
        contents = [by_position[position] for position in columns.position]
    decoded = [
        Message(role, content, origin=origin) if envelope is None else decode_message(role, origin, envelope, content)
        for role, origin, envelope, content in zip(
            columns.role, columns.origin, columns.envelope, contents, strict=True
        )
    ]
    return ReadyMessages(
        columns.position, decoded, columns.tokens, columns.running_tokens, columns.turn_position, columns.ready_from
    )
