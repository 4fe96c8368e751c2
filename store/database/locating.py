"""Finding where a message is stored, by its position or its id."""

from collections.abc import Sequence

from sqlalchemy import ClauseElement, Integer, literal_column, select, union_all

from store.database.declaring import Record, columns_of
from store.database.session import CURRENT_BRANCH, Session, given, on_any_branch, own, statement
from store.database.tables import messages
from store.model.message import parse_given_id

_IDS_AT_ONCE = 32
_m = messages.c
_BRANCH = _m.branch + literal_column("0")
"""The sum keeps the planner from choosing the primary key, and repeats the condition of the index of nonces."""


class Location(Record):
    """Every index has these two columns. If a query asked for more, SQLite would pass over the index of ids."""

    branch: int
    """0 for the current path."""
    position: int


_LOCATIONS = select(*columns_of(Location, messages))


@statement
def _at_position() -> ClauseElement:
    return _LOCATIONS.where(own(messages), _m.position == given("position"))


def at_position(session: Session, conversation: str, position: int) -> Location | None:
    found = session.row(_at_position(), conversation=conversation, position=position)
    return Location(*found) if found else None


@statement
def _with_nonce() -> ClauseElement:
    same = _LOCATIONS.where(_m.position == given("position"), _m.nonce == given("nonce"))
    return union_all(same.where(own(messages)), same.where(on_any_branch(messages), _BRANCH != CURRENT_BRANCH))


def with_nonce(session: Session, conversation: str, position: int, nonce: int) -> Location | None:
    found = session.row(_with_nonce(), conversation=conversation, position=position, nonce=nonce)
    return Location(*found) if found else None


@statement
def _with_hosts_id() -> ClauseElement:
    named = _LOCATIONS.where(on_any_branch(messages), _m.id == given("id"))
    order = _BRANCH != CURRENT_BRANCH, _BRANCH.desc()
    return named.order_by(*order).limit(literal_column("1", Integer))


def with_id(session: Session, conversation: str, id: str) -> Location | None:
    """Several branches can have a host's id. The current path comes first, then the one that was set aside last."""
    if found := session.row(_with_hosts_id(), conversation=conversation, id=id):
        return Location(*found)
    numbers = parse_given_id(id)
    return with_nonce(session, conversation, *numbers) if numbers else None


@statement
def _on_the_path(count: int) -> ClauseElement:
    wanted = _m.id.in_([given(f"id_{number}") for number in range(count)])
    return select(_m.id).where(on_any_branch(messages), wanted, _BRANCH == CURRENT_BRANCH)


def first_taken(session: Session, conversation: str, ids: Sequence[str]) -> str | None:
    """One of ``ids`` that is on the current path, or that the store gave to a message on any branch."""
    count = 1 if len(ids) == 1 else _IDS_AT_ONCE
    for start in range(0, len(ids), count):
        values = {f"id_{number}": ids[min(start + number, len(ids) - 1)] for number in range(count)}
        if found := session.row(_on_the_path(count), conversation=conversation, **values):
            return str(found[0])
    for id in ids:
        if (numbers := parse_given_id(id)) and with_nonce(session, conversation, *numbers):
            return id
    return None
