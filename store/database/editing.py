"""Removing and copying messages, and the summaries that stand for them. The caller holds the conversation's lock."""

from typing import Any

from sqlalchemy import ClauseElement, Table, delete, func, insert, literal_column, null, select, update

from store.database.codec import encode_text
from store.database.conversations import Head
from store.database.layout import layout
from store.database.reading import in_range
from store.database.session import Session, given, on_any_branch, own, statement
from store.database.tables import SummaryRecord, messages, owner_state, parts, summaries, tool_calls
from store.model.steps import Summary

_NOT_INHERITED = {*Head.__struct_fields__, "parent_id", "child_name", "parent_call", "redacted_version"}


@statement
def _amount() -> ClauseElement:
    return select(func.count(), func.sum(messages.c.tokens)).where(in_range(messages))


def amount(session: Session, id: str, start: int, stop: int) -> tuple[int, int]:
    """The messages in a range, and their tokens."""
    count, tokens = session.row(_amount(), conversation=id, start=start, stop=stop)
    return count, int(tokens or 0)


@statement
def _delete(table: Table) -> ClauseElement:
    return delete(table).where(in_range(table))


def remove_range(session: Session, id: str, start: int, stop: int) -> tuple[int, int]:
    """Returns the `amount` that went."""
    count, tokens = amount(session, id, start, stop)
    for table in reversed(layout(session).of_messages) if count else ():
        session.run(_delete(table), conversation=id, start=start, stop=stop)
    return count, tokens


@statement
def _delete_all(table: Table) -> ClauseElement:
    return delete(table).where(on_any_branch(table))


def remove_conversations(session: Session, ids: list[str]) -> None:
    """From each table, since a host's SQLite connection may have foreign keys off."""
    for table in reversed(layout(session).tables) if ids else ():
        session.each(_delete_all(table), ({"conversation": id} for id in ids))


@statement
def _delete_owner_state() -> ClauseElement:
    return delete(owner_state).where(owner_state.c.owner == given("owner"))


def remove_owner_state(session: Session, owner: str) -> None:
    session.run(_delete_owner_state(), owner=owner)


@statement
def _answered_from() -> ClauseElement:
    call = parts.c.call_position, parts.c.call_index
    return select(*call).where(in_range(parts), parts.c.call_position < given("start"))


@statement
def _reopen() -> ClauseElement:
    call = tool_calls.c
    status = func.coalesce(call.marked_status, literal_column("'pending'"))
    return (
        update(tool_calls)
        .where(own(tool_calls), call.position == given("call_position"), call.part_index == given("call_index"))
        .values(status=status, answered_at=null(), output_position=null(), output_index=null())
    )


def reopen_calls(session: Session, source: Head, start: int, id: str) -> None:
    """In conversation ``id``, make pending the earlier calls that ``source`` answers from ``start`` on."""
    found = session.rows(_answered_from(), conversation=source.id, start=start, stop=source.next_position)
    session.each(_reopen(), ({"conversation": id, "call_position": at, "call_index": index} for at, index in found))


@statement
def _drop_summaries() -> ClauseElement:
    return delete(summaries).where(own(summaries), summaries.c.through >= given("start"))


def drop_summaries(session: Session, id: str, start: int) -> None:
    """Those that stand for the message at ``start``."""
    session.run(_drop_summaries(), conversation=id, start=start)


def add_summary(session: Session, id: str, summary: Summary, tokens: int) -> None:
    """It replaces those that reach as far, so the newest is always the one that reaches farthest."""
    drop_summaries(session, id, summary.through)
    record = SummaryRecord(conversation_id=id, through=summary.through, tokens=tokens, text=encode_text(summary.text))
    session.dialect.insert(session, summaries, [record])


@statement
def _copy(table: Table, position: str | None) -> ClauseElement:
    changed: dict[str, Any] = {"conversation_id": given("copy")}
    if table.name == messages.name:
        changed["version"] = literal_column("1")
    early = [table.c[position] < given("stop")] if position else []
    source = select(*(changed.get(column.name, column) for column in table.columns)).where(own(table), *early)
    return insert(table).from_select(table.columns.keys(), source)


@statement
def _values(table: Table, *names: str) -> ClauseElement:
    return select(*(table.c[name] for name in names)).where(own(table))


@statement
def _set(table: Table, *names: str) -> ClauseElement:
    return update(table).where(own(table)).values({name: given(f"new_{name}") for name in names})


def _inherit(session: Session, conversations: Table, source: str, id: str) -> None:
    """In two statements, since Citus refuses an update that reads from another shard."""
    names = [column.name for column in conversations.columns if column.name not in _NOT_INHERITED]
    values = session.row(_values(conversations, *names), conversation=source)
    inherited = {f"new_{name}": value for name, value in zip(names, values, strict=True)}
    session.run(_set(conversations, *names), conversation=id, **inherited)


def copy(session: Session, source: Head, id: str, stop: int) -> None:
    """Copy the current path before ``stop``, and the title and metadata, into the empty conversation ``id``."""
    found = layout(session)
    for table in found.forked:
        position = "position" if table in found.of_messages else "through" if table.name == summaries.name else None
        session.run(_copy(table, position), conversation=source.id, copy=id, stop=stop)
    reopen_calls(session, source, stop, id)
    _inherit(session, found.conversations, source.id, id)
