"""Reading messages, by ranges of the primary key."""

from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, FromClause, Table, and_, exists, func, select

from store.database.codec import DECODING_ERRORS, decode_message, decode_part, decode_simple_part
from store.database.conversations import Head
from store.database.session import Session, given, own, statement
from store.database.tables import conversations, messages, parts
from store.errors import DatabaseError
from store.model.log import ROW_BYTES, Row
from store.model.message import Message
from store.model.parts import Part

_m, _p = messages.c, parts.c
_PLACE = (_m.tokens, _m.running_tokens, _m.turn_position, _m.reply_position, _m.compaction_position)


def in_range(table: Table) -> ColumnElement[bool]:
    return and_(own(table), table.c.position >= given("start"), table.c.position < given("stop"))


def damaged(conversation: str, position: int, index: int | None = None) -> DatabaseError:
    what = "The envelope" if index is None else f"Part {index}"
    return DatabaseError(
        f"{what} of message {position} in conversation {conversation!r} cannot be decoded. "
        "If a newer release wrote it, upgrade transcript-store; otherwise restore the row from a backup."
    )


@statement
def _range(placed: bool, dialect: str) -> ClauseElement:
    """Finds nothing once a message has been removed, so that rows of two versions are never mixed."""
    outer: FromClause = messages
    inner: FromClause = parts
    if dialect == "sqlite":
        m, p = outer.c, inner.c
        joined = messages.outerjoin(parts, and_(own(parts), p.position == m.position))
        wanted = [in_range(messages)]
    else:
        # PostgreSQL cannot run a full join as a nested loop, which it would choose, at a quadratic cost, for a long
        # conversation that its statistics take for a short one.
        outer, inner = (select(table).where(in_range(table)).subquery() for table in (messages, parts))
        m, p = outer.c, inner.c
        joined, wanted = outer.join(inner, p.position == m.position, full=True), []
    columns = [m.position, m.role, m.origin, m.envelope, p.body, p.exact_json, p.data]
    if placed:
        columns += [p.call_position, p.call_index, m.version, m.created_at, *(m[column.name] for column in _PLACE)]
    intact = exists().where(own(conversations), conversations.c.history_mark == given("history_mark"))
    return select(*columns).select_from(joined).where(*wanted, intact).order_by(m.position, p.part_index)


def _found(session: Session, head: Head, start: int, stop: int, placed: bool) -> list[Any]:
    query = _range(placed, session.dialect.name)
    return session.rows(query, conversation=head.id, start=start, stop=stop, history_mark=head.history_mark)


def read_messages(session: Session, head: Head, start: int, stop: int) -> list[Message]:
    result: list[Message] = []
    content: list[Part] = []
    current = None
    for position, role, origin, envelope, body, exact, data in _found(session, head, start, stop, False):
        try:
            if position != current:
                content = []
                result.append(decode_message(role, origin, envelope, content)[0])
                current = position
            if body is not None:
                content.append(decode_simple_part(body) if data is None else decode_part(body, exact, data))
        except DECODING_ERRORS as error:
            raise damaged(head.id, position, len(content) if position == current else None) from error
    return result


def read_rows(session: Session, head: Head, start: int, stop: int) -> list[Row]:
    result: list[Row] = []
    content: list[Part] = []
    current = None
    for found in _found(session, head, start, stop, True):
        position, role, origin, envelope, body, exact, data, call, call_index, version, created_at, *place = found
        try:
            if position != current:
                content = []
                message, strict = decode_message(role, origin, envelope, content)
                tokens, total, turn, reply, compaction = place
                size = ROW_BYTES + len(envelope or "")
                row = Row(
                    position, message, tokens, total, turn, reply, compaction, None, strict, version, created_at, size
                )
                result.append(row)
                current = position
            if body is None:
                continue
            if call is not None:
                row.answers = row.answers or {}
                row.answers[len(content)] = call, call_index
            row.size += len(body)
            if data is None:
                content.append(decode_simple_part(body))
            else:
                content.append(decode_part(body, exact, data))
                row.size += len(data)
                row.strict = row.strict and exact is None
        except DECODING_ERRORS as error:
            raise damaged(head.id, position, len(content) if position == current else None) from error
    return result


@statement
def _last() -> ClauseElement:
    columns = (_m.position, _m.role, _m.envelope, *_PLACE)
    return select(*columns).where(own(messages)).order_by(_m.position.desc()).limit(1)


def last_row(session: Session, id: str) -> Row | None:
    """The newest message without its content, which is all that placing the next one takes."""
    if (found := session.row(_last(), conversation=id)) is None:
        return None
    position, role, envelope, *place = found
    try:
        return Row(position, decode_message(role, None, envelope, [])[0], *place)
    except DECODING_ERRORS as error:
        raise damaged(id, position) from error


@statement
def _counted_back() -> ClauseElement:
    newest = select(_m.position).where(in_range(messages)).order_by(_m.position.desc()).limit(given("count")).subquery()
    return select(func.min(newest.c.position))


def counted_back(session: Session, id: str, start: int, stop: int, count: int) -> int | None:
    """Where the last ``count`` messages of a range begin. A prune leaves gaps, so that is no mere subtraction."""
    position: int | None = session.row(_counted_back(), conversation=id, start=start, stop=stop, count=count)[0]
    return position


@statement
def _first_after_system() -> ClauseElement:
    return select(_m.position).where(own(messages), _m.role != "system").order_by(_m.position).limit(1)


def first_after_system(session: Session, id: str) -> int | None:
    found = session.row(_first_after_system(), conversation=id)
    return found[0] if found else None
