"""What is kept beside a conversation's messages, read for all of its branches at once."""

from collections import defaultdict

from sqlalchemy import ClauseElement, select

from store.database.codec import decode_text
from store.database.session import Session, on_any_branch, own, statement
from store.database.tables import parts, summaries, tool_calls
from store.model.reports import CallLink
from store.model.steps import Place, Summary


@statement
def _call_links() -> ClauseElement:
    c = tool_calls.c
    query = select(c.branch, c.position, c.part_index, c.status, c.output_position, c.output_index)
    return query.where(on_any_branch(tool_calls))


def call_links(session: Session, id: str) -> defaultdict[int, dict[Place, CallLink]]:
    """By branch, and then by the place of the call."""
    links: defaultdict[int, dict[Place, CallLink]] = defaultdict(dict)
    for branch, position, index, status, output_position, output_index in session.rows(_call_links(), conversation=id):
        output = None if output_position is None else (output_position, output_index)
        links[branch][position, index] = CallLink(status, output)
    return links


@statement
def _marked_outputs() -> ClauseElement:
    p = parts.c
    query = select(p.branch, p.position, p.part_index, p.marked_error)
    return query.where(on_any_branch(parts), p.marked_error.is_not(None))


def marked_outputs(session: Session, id: str) -> defaultdict[int, dict[Place, bool]]:
    """Whether each output that the host marked has failed: by branch, and then by its place."""
    marked: defaultdict[int, dict[Place, bool]] = defaultdict(dict)
    for branch, position, index, failed in session.rows(_marked_outputs(), conversation=id):
        marked[branch][position, index] = bool(failed)
    return marked


@statement
def _summaries() -> ClauseElement:
    return select(summaries.c.text, summaries.c.through).where(own(summaries)).order_by(summaries.c.through)


def all_summaries(session: Session, id: str) -> list[Summary]:
    """Those of the current path, oldest first."""
    return [Summary(decode_text(text), through) for text, through in session.rows(_summaries(), conversation=id)]
