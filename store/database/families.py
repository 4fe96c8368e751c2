"""Conversations that are children of others. A parent is always locked before its children."""

from collections.abc import Callable

from sqlalchemy import ClauseElement, literal_column, select, tuple_

from store.database import conversations as rows
from store.database.conversations import Head
from store.database.session import Session, given, own, statement
from store.database.tables import conversations, tool_calls
from store.model.steps import Place

_c = conversations.c


@statement
def _child_ids() -> ClauseElement:
    return select(_c.id).where(_c.parent_id == given("parent")).order_by(_c.child_name)


def locked_family(session: Session, head: Head) -> list[Head]:
    """``head``, which the caller has locked, and all below it. Parents come first."""
    return family_of(session, head, rows.lock)


def family_of(session: Session, head: Head, find: Callable[[Session, str], Head | None] = rows.head) -> list[Head]:
    family = {head.id: head}
    waiting = [head.id]
    while waiting:
        for (id,) in session.rows(_child_ids(), parent=waiting.pop()):
            if id not in family and (child := find(session, id)):
                family[id] = child
                waiting.append(id)
    return list(family.values())


@statement
def _oldest(by: str, children: bool) -> ClauseElement:
    wanted = _c.owner == given("value") if by == "owner" else _c.updated_at < given("value")
    later = tuple_(_c.updated_at, _c.id) > tuple_(given("after_time"), given("after_id"))
    kind = _c.parent_id.is_not(None) if children else _c.parent_id.is_(None)
    return select(_c.updated_at, _c.id).where(wanted, later, kind).order_by(_c.updated_at, _c.id).limit(given("limit"))


def oldest(
    session: Session, by: str, value: str | int, children: bool, after: tuple[int, str], limit: int
) -> list[tuple[int, str]]:
    """The times and ids of some conversations of an ``owner``, or last changed ``before`` a time."""
    found = session.rows(_oldest(by, children), value=value, after_time=after[0], after_id=after[1], limit=limit)
    return [(time, id) for time, id in found]


@statement
def _called_at() -> ClauseElement:
    at = tool_calls.c.position == given("position"), tool_calls.c.part_index == given("part_index")
    return select(tool_calls.c.called_at).where(own(tool_calls), *at).limit(literal_column("1"))


def called_at(session: Session, id: str, place: Place) -> int | None:
    found = session.row(_called_at(), conversation=id, position=place[0], part_index=place[1])
    return found[0] if found else None
