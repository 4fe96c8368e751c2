"""The statements that only an import needs, since it gives the times and numbers that an append makes up."""

from typing import Any

from sqlalchemy import ClauseElement, delete, literal_column, select, update

from store.database.codec import label
from store.database.session import Session, given, on_any_branch, statement
from store.database.tables import conversations, spend, tool_calls
from store.model.steps import make_ref

_c = tool_calls.c


@statement
def _set(*names: str) -> ClauseElement:
    changes = {name: given(f"new_{name}") for name in names}
    return update(conversations).where(on_any_branch(conversations)).values(changes)


def set_columns(session: Session, id: str, **columns: Any) -> None:
    session.run(_set(*columns), conversation=id, **{f"new_{name}": value for name, value in columns.items()})


@statement
def _unspend() -> ClauseElement:
    return delete(spend).where(on_any_branch(spend), spend.c.spent_at == given("time"), spend.c.nonce == given("nonce"))


def unspend(session: Session, id: str, messages: list[tuple[int, int]]) -> None:
    """Take out of the ledger what was entered for some messages, each given by its time and its nonce."""
    session.each(_unspend(), ({"conversation": id, "time": time, "nonce": nonce} for time, nonce in messages))


@statement
def _call() -> ClauseElement:
    found = select(_c.position, _c.part_index, _c.called_at).where(on_any_branch(tool_calls), _c.call_id == given("id"))
    return found.order_by(_c.branch, _c.position.desc()).limit(literal_column("1"))


def link_to_call(session: Session, id: str, call_id: str) -> str | None:
    """What a child's ``parent_call`` holds for the call with this id, on whatever branch it is."""
    found = session.row(_call(), conversation=id, id=label(call_id))
    return None if found is None else f"{make_ref(found[0], found[1])} {found[2]}"
