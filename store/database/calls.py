"""Finding tool calls."""

from typing import Any

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, FromClause, and_, literal_column, select, tuple_

from store.database.codec import DECODING_ERRORS, decode_part, label
from store.database.dialect import looking_up
from store.database.reading import damaged
from store.database.session import Session, given, own, statement
from store.database.tables import parts, tool_calls
from store.model.pairing import OpenCall, make_ref
from store.model.parts import ToolCall, ToolOutput
from store.model.results import Status, ToolExchange, as_time

_c = tool_calls.c


def has_status(status: Status) -> ColumnElement[bool]:
    """Spelled out, since a partial index serves only a query that repeats its condition."""
    return _c.status == literal_column(f"'{status}'")


def with_parts(dialect: str, one: bool) -> tuple[FromClause, FromClause, FromClause]:
    """The calls joined to their parts, and in that join the call's part and the output's."""
    conversation = given("conversation") if one else _c.conversation_id  # Named, it routes Citus to one shard.
    joined, call = looking_up(tool_calls, parts, dialect, conversation, _c.position, _c.part_index)
    joined, output = looking_up(joined, parts, dialect, conversation, _c.output_position, _c.output_index)
    return joined, call, output


class CallFilter(msgspec.Struct, gc=False):
    """``None`` matches everything."""

    conversation: str | None = None
    call_id: str | None = None
    name: str | None = None
    status: Status | None = None
    owner: str | None = None
    since: int | None = None
    place: tuple[int, int] | None = None
    after: tuple[int, str, int, int] | None = None
    """Time, conversation, position and index of the last call of the page before."""
    limit: int | None = None


@statement
def _exchanges(dialect: str, status: Status | None, newest_first: bool, *wanted: str) -> ClauseElement:
    joined, call, output = with_parts(dialect, "conversation" in wanted)
    query = select(
        *(_c.conversation_id, _c.owner, _c.status, _c.position, _c.part_index, _c.output_position, _c.output_index),
        *(_c.called_at, _c.answered_at),
        *(part.c[name] for part in (call, output) for name in ("body", "exact_body", "data")),
    ).select_from(joined)
    order = [_c.called_at, _c.conversation_id, _c.position, _c.part_index]
    conditions = {
        "conversation": own(tool_calls),
        "call_id": _c.call_id == given("call_id"),
        "name": _c.name == given("name"),
        "owner": _c.owner == given("owner"),
        "since": _c.called_at >= given("since"),
        "place": and_(_c.position == given("position"), _c.part_index == given("part_index")),
        "after": and_(
            _c.called_at <= given("after_0"), tuple_(*order) < tuple_(*(given(f"after_{at}") for at in range(4)))
        ),
    }
    query = query.where(*(conditions[name] for name in wanted if name in conditions))
    if status is not None:
        query = query.where(has_status(status))
        if status != "ok" and "conversation" not in wanted:
            query = query.where(_c.status != literal_column("'ok'"))
    order = order[2:] if "conversation" in wanted else order
    query = query.order_by(*(column.desc() if newest_first else column for column in order))
    return query.limit(given("limit")) if "limit" in wanted else query


def exchanges(session: Session, wanted: CallFilter, *, newest_first: bool) -> list[ToolExchange]:
    values = {name: value for name, value in msgspec.structs.asdict(wanted).items() if value is not None}
    query = _exchanges(session.dialect.name, wanted.status, newest_first, *values)
    for name in ("call_id", "name"):
        if name in values:
            values[name] = label(values[name])
    if wanted.place:
        values["position"], values["part_index"] = wanted.place
    if wanted.after:
        values.update({f"after_{at}": value for at, value in enumerate(wanted.after)})
    return list(map(_exchange, session.rows(query, **values)))


def _exchange(row: Any) -> ToolExchange:
    id, owner, status, position, index, output_position, output_index, called_at, answered_at = row[:9]
    call = _part(ToolCall, row[9:12], id, position, index)
    output = None
    if output_position is not None:
        output = _part(ToolOutput, row[12:], id, output_position, output_index)
        output = output if output.name else msgspec.structs.replace(output, name=call.name)
    times = as_time(called_at), None if answered_at is None else as_time(answered_at)
    return ToolExchange(id, owner, make_ref(position, index), call, output, status, position, output_position, *times)


def _part(kind: type, columns: Any, conversation: str, position: int, index: int) -> Any:
    try:
        part = decode_part(*columns)
    except DECODING_ERRORS as error:
        raise damaged(conversation, position, index) from error
    if type(part) is not kind:
        raise damaged(conversation, position, index)
    return part


@statement
def _pending() -> ClauseElement:
    columns = (_c.position, _c.part_index, _c.reply_position, _c.call_id, _c.name)
    return select(*columns).where(own(tool_calls), has_status("pending")).limit(given("limit"))


def pending(session: Session, id: str, limit: int) -> list[OpenCall]:
    """Oldest first, with ids and names as labels. Which ones a ``limit`` leaves out is not defined."""
    return [OpenCall(*found) for found in sorted(map(tuple, session.rows(_pending(), conversation=id, limit=limit)))]
