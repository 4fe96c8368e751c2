"""Reading messages, by ranges of the primary key."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any, TypeVar

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Integer,
    Table,
    and_,
    case,
    exists,
    func,
    literal_column,
    select,
)

from store.database.codec import DECODING_ERRORS, decode_part, decode_simple_part
from store.database.conversations import Head
from store.database.declaring import Record, columns_of
from store.database.envelopes import decode_message
from store.database.file_facts import recall_facts
from store.database.session import Session, given, on_branch, own, statement
from store.database.tables import conversations, messages, parts
from store.errors import DatabaseError
from store.model.message import Message
from store.model.parts import Part
from store.model.steps import Place, Row

_m, _p = messages.c, parts.c
_ONLY_IN_PARTS = set(_p.keys()) - set(_m.keys())
_ONE = literal_column("1", Integer)
SPARE_ROWS = 8
_SPARE_ROWS = literal_column(str(SPARE_ROWS), Integer)


class Content(Record):
    """A message joined to one of its parts. A message with no parts has one such row, with no ``body``."""

    position: int
    role: str
    origin: str | None
    envelope: str | None
    body: str | None
    exact_json: str | None
    data: bytes | None


class _Placed(Content):
    tokens: int
    running_tokens: int
    turn_position: int | None
    reply_position: int | None
    compaction_position: int | None
    ready_for: int | None
    ready_from: int | None
    call_position: int | None
    call_index: int | None
    file_facts: str | None
    version: int
    created_at: int


R = TypeVar("R", bound=Content)


def in_range(table: Table) -> ColumnElement[bool]:
    return and_(own(table), table.c.position >= given("start"), table.c.position < given("stop"))


def damaged(conversation: str, position: int, index: int | None = None) -> DatabaseError:
    what = "The envelope" if index is None else f"Part {index}"
    return DatabaseError(
        f"{what} of message {position} in conversation {conversation!r} cannot be decoded. "
        "If a newer release wrote it, upgrade transcript-store; otherwise restore the row from a backup."
    )


def page_start() -> ColumnElement[Any]:
    """Where the last ``tokens`` of the range begin. The running totals tell that without reading any part.

    A few rows more are taken, back to where the turn opened, since a window that is cut there needs them.
    """
    spare = case((_m.turn_position > _m.position - _SPARE_ROWS, _m.turn_position), else_=_m.position - _SPARE_ROWS)
    backwards = select().where(in_range(messages)).order_by(_m.position.desc()).limit(_ONE).correlate(None)
    total = backwards.add_columns(_m.running_tokens).scalar_subquery()
    reached = backwards.add_columns(spare).where(_m.running_tokens <= total - given("tokens"))
    return func.coalesce(reached.scalar_subquery(), given("start"))


def is_intact() -> ColumnElement[bool]:
    """False once the conversation has been rewritten, so that rows of two versions are never mixed."""
    return exists().where(own(conversations), conversations.c.history_mark == given("history_mark"))


@statement
def _range(record: type[Content], dialect: str, paged: bool, set_aside: bool) -> ClauseElement:
    ours = on_branch if set_aside else own

    def wanted(table: Table) -> ColumnElement[bool]:
        start = page_start() if paged else given("start")
        return and_(ours(table), table.c.position >= start, table.c.position < given("stop"))

    outer: FromClause = messages
    inner: FromClause = parts
    conditions = [is_intact()]
    if dialect == "sqlite":
        joined = messages.outerjoin(parts, and_(ours(parts), _p.position == _m.position))
        conditions.append(wanted(messages))
    else:
        # PostgreSQL cannot run a full join as a nested loop, which it would choose, at a quadratic cost, for a long
        # conversation that its statistics take for a short one.
        outer, inner = (select(table).where(wanted(table)).subquery() for table in (messages, parts))
        joined = outer.join(inner, inner.c.position == outer.c.position, full=True)
    columns = columns_of(record, outer, **{name: inner.c[name] for name in _ONLY_IN_PARTS})
    return select(*columns).select_from(joined).where(*conditions).order_by(outer.c.position, inner.c.part_index)


def read_joined(
    session: Session, record: type[R], head: Head, start: int, stop: int, tokens: int | None = None, branch: int = 0
) -> Iterator[tuple[R, Message, int]]:
    """Each row with its message and its part's index. A message has all its parts once the rows have run out."""
    query = _range(record, session.dialect.name, tokens is not None, branch != 0)
    values = {"start": start, "stop": stop, "tokens": tokens, "branch": branch, "history_mark": head.history_mark}
    position = None
    for found in starmap(record, session.rows(query, conversation=head.id, **values)):
        index = None
        try:
            if found.position != position:
                position = found.position
                content: list[Part] = []
                message = decode_message(found.role, found.origin, found.envelope, content)
            index = len(content)
            if (body := found.body) is not None:
                is_simple = found.data is None
                content.append(
                    decode_simple_part(body) if is_simple else decode_part(body, found.exact_json, found.data)
                )
        except DECODING_ERRORS as error:
            raise damaged(head.id, found.position, index) from error
        yield found, message, index


def read_messages(session: Session, head: Head, start: int, stop: int) -> list[Message]:
    return [message for _, message, index in read_joined(session, Content, head, start, stop) if not index]


def read_rows(session: Session, head: Head, start: int, stop: int, tokens: int | None = None) -> list[Row]:
    """With ``tokens``, only as much of the range's end as holds that many."""
    rows: list[Row] = []
    for found, message, index in read_joined(session, _Placed, head, start, stop, tokens):
        if not index:
            row = _row(found, message)
            rows.append(row)
        if found.file_facts is not None:
            recall_facts(message.content[index], found.file_facts)
        if found.call_position is not None and found.call_index is not None:
            row.answers = row.answers or {}
            row.answers[index] = found.call_position, found.call_index
    return rows


def _row(found: _Placed, message: Message) -> Row:
    return Row(
        found.position,
        message,
        found.tokens,
        found.running_tokens,
        found.turn_position,
        found.reply_position,
        found.compaction_position,
        found.ready_for,
        found.ready_from,
        found.version,
        found.created_at,
    )


_NO_PART: dict[str, Any] = {name: None for name in _Placed.__struct_fields__ if name in _ONLY_IN_PARTS}
_BARE = [name for name in _Placed.__struct_fields__ if name not in _NO_PART]


def bare_columns(source: FromClause) -> list[ColumnElement[Any]]:
    """What `bare_row` takes. The position comes first."""
    return [source.c[name] for name in _BARE]


def bare_row(id: str, columns: Sequence[Any]) -> Row:
    """A message without its content, which is all that placing the next one takes."""
    found = _Placed(**dict(zip(_BARE, columns, strict=True)), **_NO_PART)
    try:
        return _row(found, decode_message(found.role, found.origin, found.envelope, []))
    except DECODING_ERRORS as error:
        raise damaged(id, found.position) from error


@statement
def _last() -> ClauseElement:
    before = select(*bare_columns(messages)).where(own(messages), _m.position < given("stop"))
    return before.order_by(_m.position.desc()).limit(_ONE)


def last_row(session: Session, id: str, stop: int) -> Row | None:
    """The `bare_row` of the newest message before ``stop``."""
    columns = session.row(_last(), conversation=id, stop=stop)
    return None if columns is None else bare_row(id, columns)


@statement
def _part() -> ClauseElement:
    at = _p.position == given("position"), _p.part_index == given("part_index")
    return select(_p.body, _p.exact_json, _p.data).where(own(parts), *at)


def read_part(session: Session, id: str, place: Place) -> Part | None:
    found = session.row(_part(), conversation=id, position=place[0], part_index=place[1])
    try:
        return None if found is None else decode_part(*found)
    except DECODING_ERRORS as error:
        raise damaged(id, *place) from error


@statement
def _reached_by() -> ClauseElement:
    onwards = select().where(in_range(messages)).order_by(_m.position).limit(_ONE).correlate(None)
    total = onwards.add_columns(_m.running_tokens).scalar_subquery()
    return onwards.add_columns(_m.position).where(_m.running_tokens > total + given("tokens"))


def reached_by(session: Session, id: str, start: int, stop: int, tokens: int) -> int:
    """Where the part of a range ends that holds its first message and over ``tokens`` more."""
    found = session.row(_reached_by(), conversation=id, start=start, stop=stop, tokens=tokens)
    return found[0] + 1 if found else stop


@statement
def _counted_back() -> ClauseElement:
    newest = select(_m.position).where(in_range(messages)).order_by(_m.position.desc()).limit(given("count")).subquery()
    return select(func.min(newest.c.position))


def counted_back(session: Session, id: str, start: int, stop: int, count: int) -> int | None:
    """Where the last ``count`` messages of a range begin. A prune leaves gaps, so that is no mere subtraction."""
    position: int | None = session.row(_counted_back(), conversation=id, start=start, stop=stop, count=count)[0]
    return position
