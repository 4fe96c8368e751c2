"""The index of tool calls: looking calls up, finding those that are open, and marking them."""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import msgspec
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Select,
    and_,
    bindparam,
    case,
    func,
    literal_column,
    null,
    select,
    tuple_,
    update,
)

from store.database.encoding import label
from store.database.schema import COPIED, SPENT, CallRecord, columns_of, parts, tool_calls
from store.database.session import (
    CONVERSATION,
    ZERO,
    Prepared,
    Session,
    in_conversation,
    is_current,
    looking_up,
    on_path,
    prepared,
    with_key,
)
from store.errors import NotFound
from store.log.files import with_files
from store.log.messages import PART_COLUMNS, damaged, in_range, stored_part
from store.model import arguments
from store.model.arguments import END
from store.model.json import dumps, loads
from store.model.parts import ToolCall, ToolOutput, skips_of
from store.model.results import OPEN_STATUSES, Decision, Status, ToolExchange, as_microseconds, as_time
from store.model.steps import Mark, OpenCall, Place, Row, in_time, make_ref

P = TypeVar("P", ToolCall, ToolOutput)

_c = tool_calls.c
_CALL_PART = slice(len(_c), len(_c) + len(PART_COLUMNS))
"""In the row of an exchange, these columns come after the index's own, and before the output's."""


class CallFilter(msgspec.Struct, gc=False):
    """``None`` matches everything."""

    conversation: str | None = None
    call_id: str | None = None
    name: str | None = None
    status: Status | None = None
    owner: str | None = None
    since: int | None = None
    until: int | None = None
    place: Place | None = None
    start: int | None = None
    stop: int | None = None
    after: tuple[int, str, int, int] | None = None
    """Time, conversation, position and index of the last call of the page before."""
    limit: int | None = None


def call_filter(*, call_id: Any, name: Any, status: Any, limit: Any) -> CallFilter:
    """From what a caller passed."""
    return CallFilter(
        call_id=None if call_id is None else arguments.text(call_id, "call_id"),
        name=None if name is None else arguments.text(name, "name"),
        status=None if status is None else arguments.status(status),
        limit=arguments.count(limit, "limit"),
    )


def has_status(status: Status) -> ColumnElement[bool]:
    return _c.status == literal_column(f"'{status}'")


def _unindexed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """The same text, in a form that the planner cannot look up in an index."""
    return func.coalesce(column, literal_column("''"))


def is_open(dialect: str) -> ColumnElement[bool]:
    is_ours: ColumnElement[bool] = in_conversation(tool_calls)
    if dialect == "sqlite":
        # If its statistics say that conversations are short, SQLite sees no gain in the smaller index of open calls.
        is_ours = func.unlikely(is_ours)
    return and_(is_ours, is_current(tool_calls), _c.output_position.is_(None))


def with_parts(dialect: str, conversation: Any) -> tuple[FromClause, FromClause, FromClause]:
    """The calls joined to their parts, and in that join the call's part and the output's.

    Where they are all in one ``conversation``, naming it routes Citus to one shard.
    """
    path = _c.conversation_id if conversation is None else conversation, ZERO
    joined, call = looking_up(tool_calls, parts, dialect, *path, _c.position, _c.part_index)
    joined, output = looking_up(joined, parts, dialect, *path, _c.output_position, _c.output_index)
    return joined, call, output


def _best_indexed(status: Status | None, filters: Sequence[str]) -> set[str]:
    """The filters whose index narrows the search most. A planner with no statistics would pick any of them."""
    rare_status = set() if status in (None, "ok") else {"status"}
    if "call_id" in filters:
        return {"call_id"}
    if "conversation" in filters:
        return set()
    if "owner" in filters:
        return {"owner", *rare_status}
    return rare_status or {"name"}


@prepared
def _exchanges(dialect: str, status: Status | None, *filters: str, newest_first: bool) -> ClauseElement:
    joined, call, output = with_parts(dialect, CONVERSATION if "conversation" in filters else None)
    query = select(tool_calls, *call.c[PART_COLUMNS], *output.c[PART_COLUMNS])
    query = query.select_from(joined).where(is_current(tool_calls))
    indexed = _best_indexed(status, filters)
    text = {
        name: _c[name] if name in indexed else _unindexed(_c[name]) for name in ("call_id", "name", "owner", "status")
    }
    # The index of times would give the order, but at the price of reading every call until the id comes up.
    time = _c.called_at + ZERO if "call_id" in filters else _c.called_at
    order = [time, _c.conversation_id, _c.position, _c.part_index]
    last_shown = [bindparam(f"after_{at}", type_=column.type) for at, column in enumerate(order)]
    conditions = {
        **{name: text[name] == bindparam(name) for name in ("call_id", "name", "owner")},
        "conversation": is_open(dialect) if status in OPEN_STATUSES else on_path(tool_calls),
        "status": text["status"] == literal_column(f"'{status}'"),
        "since": time >= bindparam("since"),
        "until": time < bindparam("until"),
        "start": _c.position >= bindparam("start"),
        "stop": _c.position < bindparam("stop"),
        "place": and_(_c.position == bindparam("position"), _c.part_index == bindparam("part_index")),
        "after": and_(time <= last_shown[0], tuple_(*order) < tuple_(*last_shown)),
    }
    if dialect == "sqlite":  # Unless it is told that an id is rare, SQLite may read all of a conversation's calls.
        conditions["call_id"] = func.likelihood(conditions["call_id"], literal_column("0.000001"))
    query = query.where(*(conditions[name] for name in filters if name in conditions))
    if "status" in indexed:  # This says nothing new, but it repeats the condition of the partial indexes.
        query = query.where(_c.status != literal_column("'ok'"))
    if "conversation" in filters:
        # The primary key would give the order, but at the price of reading the answered calls too.
        order = [_c.position + ZERO if status in OPEN_STATUSES else _c.position, _c.part_index]
    query = query.order_by(*(column.desc() if newest_first else column for column in order))
    return query.limit(bindparam("limit")) if "limit" in filters else query


def exchanges(session: Session, wanted: CallFilter, *, newest_first: bool = False) -> list[ToolExchange]:
    values = {name: value for name, value in msgspec.structs.asdict(wanted).items() if value is not None}
    query = _exchanges(session.dialect.name, wanted.status, *values, newest_first=newest_first)
    for name in ("call_id", "name"):
        if name in values:
            values[name] = label(values[name])
    if wanted.place:
        values["position"], values["part_index"] = wanted.place
    if wanted.after:
        values.update({f"after_{at}": value for at, value in enumerate(wanted.after)})
    return with_files(lambda: [_as_exchange(session, row) for row in session.rows(query, **values)])


def exchange_at(session: Session, id: str, call: Place) -> ToolExchange | None:
    return next(iter(exchanges(session, CallFilter(conversation=id, place=call))), None)


def _as_exchange(session: Session, columns: Sequence[Any]) -> ToolExchange:
    row = CallRecord(*columns[: _CALL_PART.start])
    id, place = row.conversation_id, (row.position, row.part_index)
    call, output = _part(session, ToolCall, id, place, columns[_CALL_PART]), None
    if row.output_position is not None:
        output_place = row.output_position, row.output_index or 0
        output = _part(session, ToolOutput, id, output_place, columns[_CALL_PART.stop :])
        output = output if output.name else msgspec.structs.replace(output, name=call.name)
    return ToolExchange(
        conversation_id=id,
        owner=row.owner,
        ref=make_ref(*place),
        call=call,
        output=output,
        status=cast(Status, row.status),
        position=row.position,
        output_position=row.output_position,
        called_at=as_time(row.called_at),
        answered_at=None if row.answered_at is None else as_time(row.answered_at),
        started_at=None if row.started_at is None else as_time(row.started_at),
        decision=read_decision(row.decision),
    )


def read_decision(stored: str | None) -> Decision | None:
    if stored is None:
        return None
    fields = loads(stored)
    return Decision(fields["approved"] is True, fields["by"], fields["reason"], as_time(fields["at"]))


def written_decision(decision: Decision) -> str:
    return dumps(msgspec.structs.asdict(decision) | {"at": as_microseconds(decision.at)})


def no_such_call(id: str) -> NotFound:
    return NotFound(f"Conversation {id!r} has no call with this ref. Use the ref of a ToolExchange.")


def _part(session: Session, kind: type[P], id: str, place: Place, columns: Sequence[Any]) -> P:
    if not isinstance(part := stored_part(session, id, place, *columns), kind):
        raise damaged(id, *place)
    return part


def select_open(dialect: str) -> "Select[*tuple[Any, ...]]":
    """The calls with no output, as the fields of `OpenCall`. Ids and names are labels."""
    return select(*columns_of(OpenCall, tool_calls, index=_c.part_index, reply=_c.reply_position)).where(
        is_open(dialect)
    )


def oldest_first(calls: set[OpenCall]) -> list[OpenCall]:
    return sorted(calls, key=lambda call: (call.position, call.index))


@prepared
def _open_by(dialect: str, way: str) -> ClauseElement:
    value = bindparam("value", type_=_c.name.type)
    condition, indexed = {
        "id": (_c.call_id == value, _c.call_id),
        "name": (_c.name == value, _c.name),
        "name without id": (and_(_c.call_id.is_(None), _unindexed(_c.name) == value), _c.call_id),
    }[way]
    order = indexed, _c.reply_position.desc(), _c.position, _c.part_index
    return select_open(dialect).where(condition).order_by(*order).limit(bindparam("limit"))


def answerable_by(session: Session, id: str, outputs: Sequence[ToolOutput]) -> list[OpenCall]:
    """Of the open calls, enough that `Pairing` gives ``outputs`` the calls that it would give them from all."""
    lookups = set()
    for output in outputs:
        if output.call_id:
            lookups |= {("id", label(output.call_id)), ("name without id", label(output.name))}
        else:
            lookups.add(("name", label(output.name)))
    # Each output takes one call, so none can reach further down a list than there are outputs and skips.
    dialect, limit = session.dialect.name, len(outputs) + max(map(skips_of, outputs), default=0)
    lists = (session.rows(_open_by(dialect, way), conversation=id, value=value, limit=limit) for way, value in lookups)
    return oldest_first({OpenCall(*row) for rows in lists for row in rows})


def reopen(session: Session, id: str, start: int, *, source: str | None = None) -> None:
    """Open again the earlier calls that are answered from ``start`` on: here, or in the ``source`` of a fork."""
    p = parts.c
    answered = select(p.call_position, p.call_index).where(in_range(parts, source or id, start, END))
    places = session.rows(answered.where(p.call_position < start))
    is_answered = with_key(tool_calls, id, ZERO, bindparam("at"), bindparam("index"))
    status = func.coalesce(_c.marked_status, "pending")
    reopening = update(tool_calls).where(is_answered).values(claim=func.coalesce(_c.claim, SPENT), renewed_at=null())
    reopening = reopening.values(status=status, answered_at=null(), output_position=null(), output_index=null())
    session.each(reopening, ({"at": position, "index": index} for position, index in places))


def lose_copies(session: Session, id: str) -> None:
    """In a new fork. A call that is waiting or void has run nowhere, unless it has had an output."""
    never_ran = _c.status.in_(["waiting", "void"]) & _c.claim.is_(None)
    declined = case((_c.marked_status == "void", _c.decision))
    copied = update(tool_calls).where(on_path(tool_calls, id), ~never_ran)
    session.run(copied.values(claim=COPIED, renewed_at=null(), decision=declined))


def as_copied(call: CallRecord) -> CallRecord:
    """A call as it arrives from a file. A claim stays, though its holder cannot renew it here."""
    if call.claim is None and call.status in ("pending", "running"):
        call.claim = COPIED
    call.renewed_at = None
    return call


def set_mark(session: Session, id: str, call: Place, status: Status) -> None:
    """The mark of an answered call is kept with its output."""
    is_the_call = with_key(tool_calls, id, ZERO, *call)
    position, index = session.row(select(_c.output_position, _c.output_index).where(is_the_call))
    if position is None:
        session.run(update(tool_calls).where(is_the_call).values(status=status, marked_status=status))
        return
    session.run(update(tool_calls).where(is_the_call).values(status=status))
    session.run(update(parts).where(with_key(parts, id, ZERO, position, index)).values(marked_error=status == "error"))


_MARKS = Prepared(
    select(_c.position, _c.part_index, _c.marked_status, _c.decision).where(
        in_range(tool_calls), _c.marked_status.is_not(None)
    )
)


def attach_marks(session: Session, id: str, rows: list[Row]) -> None:
    """Give their marks to the rows with a call that needs a stand-in. Where there is none, this reads nothing."""
    answered = {call for row in rows if row.answers for call in row.answers.values() if in_time(row, call)}
    unanswered = {
        row.position: row
        for row in rows
        if row.ready_from is None
        for index, part in enumerate(row.message.content)
        if type(part) is ToolCall and (row.position, index) not in answered
    }
    if not unanswered:
        return
    marks = session.rows(_MARKS, conversation=id, start=min(unanswered), stop=max(unanswered) + 1)
    for position, index, status, stored in marks:
        if row := unanswered.get(position):
            decision = read_decision(stored)
            mark = Mark(status, True, decision.reason) if decision and not decision.approved else Mark(status)
            row.marks = (row.marks or {}) | {index: mark}
