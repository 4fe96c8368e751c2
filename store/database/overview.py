"""What is kept beside a conversation's messages, read for all of its branches at once."""

from sqlalchemy import ClauseElement, select

from store.database.codec import decode_text
from store.database.declaring import Record, columns_of
from store.database.session import Session, on_any_branch, own, statement
from store.database.tables import parts, summaries, tool_calls
from store.model.results import Status
from store.model.steps import Summary


class CallLink(Record):
    """Where a call is, and where its output is."""

    branch: int
    position: int
    part_index: int
    status: Status
    output_position: int | None
    output_index: int | None


@statement
def _call_links() -> ClauseElement:
    return select(*columns_of(CallLink, tool_calls)).where(on_any_branch(tool_calls))


def call_links(session: Session, id: str) -> list[CallLink]:
    return [CallLink(*row) for row in session.rows(_call_links(), conversation=id)]


@statement
def _marked_outputs() -> ClauseElement:
    p = parts.c
    query = select(p.branch, p.position, p.part_index, p.marked_error)
    return query.where(on_any_branch(parts), p.marked_error.is_not(None))


def marked_outputs(session: Session, id: str) -> list[tuple[int, int, int, bool]]:
    """The outputs that the host marked: the branch, the position, the index, and whether it failed."""
    return session.rows(_marked_outputs(), conversation=id)


@statement
def _summaries() -> ClauseElement:
    return select(summaries.c.text, summaries.c.through).where(own(summaries)).order_by(summaries.c.through)


def all_summaries(session: Session, id: str) -> list[Summary]:
    """Those of the current path, oldest first."""
    return [Summary(decode_text(text), through) for text, through in session.rows(_summaries(), conversation=id)]
