"""Removing and copying messages, and the summaries that stand for them. The caller holds the conversation's lock."""

from typing import Any

from sqlalchemy import ClauseElement, Table, delete, func, insert, literal_column, null, select, update

from store.database.codec import encode_text
from store.database.conversations import Head
from store.database.dialect import inserting
from store.database.reading import in_range
from store.database.session import Session, given, own, statement
from store.database.tables import conversations, messages, parts, summaries, tool_calls
from store.model.log import Summary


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
    for table in (tool_calls, parts, messages) if count else ():
        session.run(_delete(table), conversation=id, start=start, stop=stop)
    return count, tokens


@statement
def _answered_from() -> ClauseElement:
    call = parts.c.call_position, parts.c.call_index
    return select(*call).where(in_range(parts), parts.c.call_position < given("start"))


@statement
def _reopen() -> ClauseElement:
    call = tool_calls.c
    return (
        update(tool_calls)
        .where(own(tool_calls), call.position == given("call_position"), call.part_index == given("call_index"))
        .values(status=literal_column("'pending'"), answered_at=null(), output_position=null(), output_index=null())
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
    text = encode_text(summary.text)
    session.run(inserting(summaries), conversation_id=id, through=summary.through, tokens=tokens, text=text)


@statement
def _copy(table: Table) -> ClauseElement:
    changed: dict[str, Any] = {"conversation_id": given("copy"), "version": literal_column("1")}
    early = table.c["through" if table is summaries else "position"] < given("stop")
    source = select(*(changed.get(column.name, column) for column in table.columns)).where(own(table), early)
    return insert(table).from_select(table.columns.keys(), source)


@statement
def _description() -> ClauseElement:
    return select(conversations.c.title, conversations.c.metadata).where(own(conversations))


def copy(session: Session, source: Head, id: str, stop: int) -> dict[str, str | None]:
    """Copy all before ``stop`` into the empty conversation ``id``. Returns the title and metadata columns."""
    for table in (messages, parts, tool_calls, summaries):
        session.run(_copy(table), conversation=source.id, copy=id, stop=stop)
    reopen_calls(session, source, stop, id)
    title, metadata = session.row(_description(), conversation=source.id)
    return {"title": title, "metadata": metadata}
