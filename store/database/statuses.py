"""The statuses that a host gives to calls."""

from sqlalchemy import ClauseElement, Table, select, update

from store.database.reading import in_range
from store.database.session import Session, given, own, statement
from store.database.tables import parts, tool_calls
from store.model.parts import ToolCall
from store.model.steps import Place, Row, in_time

_c = tool_calls.c


@statement
def _set(table: Table, *names: str) -> ClauseElement:
    at = table.c.position == given("at_position"), table.c.part_index == given("at_index")
    return update(table).where(own(table), *at).values({name: given(name) for name in names})


@statement
def _output_of() -> ClauseElement:
    at = _c.position == given("at_position"), _c.part_index == given("at_index")
    return select(_c.output_position, _c.output_index).where(own(tool_calls), *at)


def mark(session: Session, id: str, call: Place, status: str) -> None:
    """The mark of an answered call is kept with its output."""
    at = {"conversation": id, "at_position": call[0], "at_index": call[1]}
    position, index = session.row(_output_of(), **at)
    if position is None:
        session.run(_set(tool_calls, "status", "marked_status"), **at, status=status, marked_status=status)
        return
    session.run(_set(tool_calls, "status"), **at, status=status)
    failed = status == "error"
    session.run(_set(parts, "marked_error"), conversation=id, at_position=position, at_index=index, marked_error=failed)


@statement
def _marked_errors() -> ClauseElement:
    p = parts.c
    return select(p.position, p.part_index).where(own(parts), p.position >= given("start"), p.marked_error.is_(True))


def marked_errors(session: Session, id: str, start: int) -> set[Place]:
    """The outputs from position ``start`` on that the host marked as failed."""
    return {(position, index) for position, index in session.rows(_marked_errors(), conversation=id, start=start)}


@statement
def _marks() -> ClauseElement:
    return select(_c.position, _c.part_index, _c.marked_status).where(
        in_range(tool_calls), _c.marked_status.is_not(None)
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
    for position, index, status in session.rows(
        _marks(), conversation=id, start=min(unanswered), stop=max(unanswered) + 1
    ):
        if row := unanswered.get(position):
            row.marks = (row.marks or {}) | {index: status}
