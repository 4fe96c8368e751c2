"""Changing a stored message where it is, on any branch. The caller holds the conversation's lock."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ClauseElement, ColumnElement, Table, and_, delete, select, update

from store.database.codec import label
from store.database.declaring import columns_of
from store.database.layout import layout
from store.database.locating import Location
from store.database.records import Encoded
from store.database.session import Session, given, on_branch, statement
from store.database.tables import CallRecord, messages, parts, tool_calls
from store.model.json import dumps, loads
from store.model.parts import ToolCall, ToolOutput

_FROM_THE_MESSAGE = (
    "role", "pinned", "tokens", "origin", "envelope", "model",
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens",
)  # fmt: skip


def _of_message(table: Table) -> ColumnElement[bool]:
    return and_(on_branch(table), table.c.position == given("position"))


def _key(id: str, at: Location) -> dict[str, Any]:
    return {"conversation": id, "branch": at.branch, "position": at.position}


@statement
def _set(*names: str) -> ClauseElement:
    # SQLAlchemy keeps the names of an updated table's columns for itself, so the values go by other names.
    at = messages.c.conversation_id == given("conversation"), messages.c.branch == given("at_branch")
    changes = {name: given(f"new_{name}") for name in names}
    return update(messages).where(*at, messages.c.position == given("at_position")).values(changes)


def _update(session: Session, id: str, at: Location, **columns: Any) -> None:
    values = {f"new_{name}": value for name, value in columns.items()}
    session.run(_set(*columns), conversation=id, at_branch=at.branch, at_position=at.position, **values)


@statement
def _envelope() -> ClauseElement:
    return select(messages.c.envelope).where(_of_message(messages))


def set_metadata(session: Session, id: str, at: Location, metadata: dict[str, Any]) -> None:
    """The envelope is changed as JSON, so that it keeps the fields that a later release has added."""
    [envelope] = session.row(_envelope(), **_key(id, at))
    _update(session, id, at, envelope=dumps({**loads(envelope or "{}"), "metadata": metadata}))


@statement
def _calls() -> ClauseElement:
    return select(*columns_of(CallRecord, tool_calls)).where(_of_message(tool_calls))


@statement
def _marked_errors() -> ClauseElement:
    return select(parts.c.part_index, parts.c.marked_error).where(_of_message(parts))


@statement
def _delete(table: Table) -> ClauseElement:
    return delete(table).where(_of_message(table))


def rewrite(session: Session, id: str, at: Location, new: Encoded, former_indexes: Sequence[int | None]) -> None:
    """What depends on other messages is left for the caller to work out again.

    For each new part, ``former_indexes`` says which old part it continues. Calls and outputs keep the marks of those.
    """
    stored = {call.part_index: call for call in (CallRecord(*row) for row in session.rows(_calls(), **_key(id, at)))}
    failed = dict(session.rows(_marked_errors(), **_key(id, at)))
    for table in reversed(layout(session).of_messages):
        if "part_index" in table.c:
            session.run(_delete(table), **_key(id, at))
    _update(session, id, at, **{name: getattr(new.record, name) for name in _FROM_THE_MESSAGE})
    for record, part, former in zip(new.parts, new.message.content, former_indexes, strict=True):
        record.branch, record.position = at.branch, at.position
        if type(part) is ToolOutput and part.is_error is None and failed.get(former):
            record.marked_error = True
    session.dialect.insert(session, parts, new.parts)
    kept = [
        replace(
            stored[former],
            part_index=index,
            call_id=label(part.call_id) if part.call_id else None,
            name=label(part.name),
        )
        for index, (part, former) in enumerate(zip(new.message.content, former_indexes, strict=True))
        if type(part) is ToolCall and former is not None and former in stored
    ]
    session.dialect.insert(session, tool_calls, kept)
