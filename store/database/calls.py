"""Finding tool calls."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, FromClause, Select, and_, func, literal_column, select, tuple_

from store.database.codec import DECODING_ERRORS, decode_part, label
from store.database.declaring import Record, columns_of
from store.database.dialect import looking_up
from store.database.reading import damaged
from store.database.session import CURRENT_BRANCH, Session, current, given, on_any_branch, own, statement
from store.database.tables import parts, tool_calls
from store.model.parts import ToolCall, ToolOutput
from store.model.results import OPEN_STATUSES, Status, ToolExchange, as_time
from store.model.steps import OpenCall, make_ref

P = TypeVar("P", ToolCall, ToolOutput)

_c = tool_calls.c


def has_status(status: Status) -> ColumnElement[bool]:
    return _c.status == literal_column(f"'{status}'")


def _unindexed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """The same text, in a form that the planner cannot look up in an index."""
    return func.coalesce(column, literal_column("''"))


def _open_in_conversation(dialect: str) -> ColumnElement[bool]:
    ours: ColumnElement[bool] = on_any_branch(tool_calls)
    if dialect == "sqlite":
        # If its statistics say that conversations are short, SQLite sees no gain in the smaller index of open calls.
        ours = func.unlikely(ours)
    return and_(ours, current(tool_calls), _c.output_position.is_(None))


def with_parts(dialect: str, one: bool) -> tuple[FromClause, FromClause, FromClause]:
    """The calls joined to their parts, and in that join the call's part and the output's."""
    conversation = given("conversation") if one else _c.conversation_id  # Named, it routes Citus to one shard.
    path = conversation, CURRENT_BRANCH
    joined, call = looking_up(tool_calls, parts, dialect, *path, _c.position, _c.part_index)
    joined, output = looking_up(joined, parts, dialect, *path, _c.output_position, _c.output_index)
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


class _Exchange(Record):
    conversation_id: str
    owner: str | None
    status: Status
    position: int
    part_index: int
    output_position: int | None
    output_index: int
    called_at: int
    answered_at: int | None
    call_body: str
    call_exact_json: str | None
    call_data: bytes | None
    output_body: str
    output_exact_json: str | None
    output_data: bytes | None


def _looked_up_by(status: Status | None, wanted: Sequence[str]) -> set[str]:
    """The filters whose index narrows the search most. A planner with no statistics would pick any of them."""
    rare_status = set() if status in (None, "ok") else {"status"}
    if "call_id" in wanted:
        return {"call_id"}
    if "conversation" in wanted:
        return set()
    if "owner" in wanted:
        return {"owner", *rare_status}
    return rare_status or {"name"}


@statement
def _exchanges(dialect: str, status: Status | None, newest_first: bool, *wanted: str) -> ClauseElement:
    joined, call, output = with_parts(dialect, "conversation" in wanted)
    held = {
        f"{role}_{name}": part.c[name]
        for role, part in (("call", call), ("output", output))
        for name in ("body", "exact_json", "data")
    }
    query = select(*columns_of(_Exchange, tool_calls, **held)).select_from(joined).where(current(tool_calls))
    indexed = _looked_up_by(status, wanted)
    text = {
        name: _c[name] if name in indexed else _unindexed(_c[name]) for name in ("call_id", "name", "owner", "status")
    }
    # The index of times would give the order, but at the price of reading every call until the id comes up.
    time = _c.called_at + literal_column("0") if "call_id" in wanted else _c.called_at
    order = [time, _c.conversation_id, _c.position, _c.part_index]
    conditions = {
        **{name: text[name] == given(name) for name in ("call_id", "name", "owner")},
        "conversation": _open_in_conversation(dialect) if status in OPEN_STATUSES else own(tool_calls),
        "status": text["status"] == literal_column(f"'{status}'"),
        "since": time >= given("since"),
        "place": and_(_c.position == given("position"), _c.part_index == given("part_index")),
        "after": and_(time <= given("after_0"), tuple_(*order) < tuple_(*(given(f"after_{at}") for at in range(4)))),
    }
    if dialect == "sqlite":  # Unless it is told that an id is rare, SQLite may read all of a conversation's calls.
        conditions["call_id"] = func.likelihood(conditions["call_id"], literal_column("0.000001"))
    query = query.where(*(conditions[name] for name in wanted if name in conditions))
    # This says nothing new, but it repeats the condition of the partial indexes.
    if "status" in indexed:
        query = query.where(_c.status != literal_column("'ok'"))
    if "conversation" in wanted:
        # The primary key would give the order, but at the price of reading the answered calls too.
        order = [_c.position + literal_column("0") if status in OPEN_STATUSES else _c.position, _c.part_index]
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
    return [_exchange(_Exchange(*row)) for row in session.rows(query, **values)]


def _exchange(row: _Exchange) -> ToolExchange:
    place = row.conversation_id, row.position, row.part_index
    call = _part(ToolCall, place, row.call_body, row.call_exact_json, row.call_data)
    output = None
    if row.output_position is not None:
        place = row.conversation_id, row.output_position, row.output_index
        output = _part(ToolOutput, place, row.output_body, row.output_exact_json, row.output_data)
        output = output if output.name else msgspec.structs.replace(output, name=call.name)
    ref = make_ref(row.position, row.part_index)
    times = as_time(row.called_at), None if row.answered_at is None else as_time(row.answered_at)
    return ToolExchange(
        row.conversation_id, row.owner, ref, call, output, row.status, row.position, row.output_position, *times
    )


def _part(kind: type[P], place: tuple[str, int, int], body: str, exact_json: str | None, data: bytes | None) -> P:
    try:
        part = decode_part(body, exact_json, data)
    except DECODING_ERRORS as error:
        raise damaged(*place) from error
    if not isinstance(part, kind):
        raise damaged(*place)
    return part


def select_open(dialect: str) -> "Select[*tuple[Any, ...]]":
    columns = columns_of(OpenCall, tool_calls, index=_c.part_index, reply=_c.reply_position)
    return select(*columns).where(_open_in_conversation(dialect)).limit(given("limit"))


def oldest_first(calls: set[OpenCall]) -> list[OpenCall]:
    return sorted(calls, key=lambda call: (call.position, call.index))


@statement
def _open(dialect: str) -> ClauseElement:
    return select_open(dialect).order_by(_c.name)


def open_calls(session: Session, id: str, limit: int) -> list[OpenCall]:
    """Those with no output, oldest first, with ids and names as labels. A ``limit`` may leave out any of them."""
    found = session.rows(_open(session.dialect.name), conversation=id, limit=limit)
    return oldest_first({OpenCall(*row) for row in found})


@statement
def _open_by(dialect: str, way: str) -> ClauseElement:
    condition, indexed = {
        "id": (_c.call_id == given("value"), _c.call_id),
        "name": (_c.name == given("value"), _c.name),
        "name without id": (and_(_c.call_id.is_(None), _unindexed(_c.name) == given("value")), _c.call_id),
    }[way]
    return select_open(dialect).where(condition).order_by(indexed, _c.reply_position.desc(), _c.position, _c.part_index)


def answerable_by(session: Session, id: str, outputs: Sequence[ToolOutput]) -> list[OpenCall]:
    """Of the `open_calls`, enough that `Pairing` gives ``outputs`` the calls that it would give them from all."""
    lookups = set()
    for output in outputs:
        if output.call_id:
            lookups |= {("id", label(output.call_id)), ("name without id", label(output.name))}
        else:
            lookups.add(("name", label(output.name)))
    # Each output takes one call, so none can reach further down a list than there are outputs.
    dialect, limit = session.dialect.name, len(outputs)
    found = (session.rows(_open_by(dialect, way), conversation=id, value=value, limit=limit) for way, value in lookups)
    return oldest_first({OpenCall(*row) for rows in found for row in rows})
