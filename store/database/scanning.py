"""Reading all rows of a conversation, or all conversations, a few megabytes at a time."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Integer,
    LargeBinary,
    Table,
    Text,
    func,
    literal_column,
    select,
    tuple_,
)

from store.database.reading import in_range
from store.database.session import Session, given, statement
from store.database.tables import conversations, messages, parts, tool_calls

PAGE_BYTES = 2**21
_PAGE_ROWS = 1000
_LIMIT = literal_column(str(_PAGE_ROWS), Integer)
_c = conversations.c


def _size(table: Table) -> ColumnElement[Any]:
    kinds = (Text, LargeBinary)
    sizes = [func.coalesce(func.length(one), literal_column("0")) for one in table.c if isinstance(one.type, kinds)]
    return sum(sizes[1:], sizes[0])


def _fitting(sizes: list[int]) -> int:
    """How many of the rows make a page."""
    return max(1, bisect_right(list(accumulate(sizes)), PAGE_BYTES))


@statement
def _page(table: Table, sizes: bool, paged: bool) -> ClauseElement:
    holder, *key = table.primary_key.columns
    query = (select(_size(table)) if sizes else select(table)).where(holder == given("holder"))
    if paged:
        query = query.where(tuple_(*key) > tuple_(*(given(f"after_{column.name}") for column in key)))
    return query.order_by(holder, *key).limit(given("limit"))


def rows(session: Session, table: Table, holder: str) -> Iterator[dict[str, Any]]:
    """The rows whose key begins with ``holder``, in the key's order. One row can be large, so sizes are read first."""
    names, after = table.columns.keys(), dict[str, Any]()
    while sizes := session.rows(_page(table, True, bool(after)), holder=holder, limit=_PAGE_ROWS, **after):
        count = _fitting([size for (size,) in sizes])
        found = session.rows(_page(table, False, bool(after)), holder=holder, limit=count, **after)
        yield from (dict(zip(names, row, strict=True)) for row in found)
        if not found or count == len(sizes) < _PAGE_ROWS:
            return
        after = {f"after_{name}": value for name, value in zip(names, found[-1], strict=True)}


@statement
def _sizes(table: Table) -> ClauseElement:
    return select(table.c.position, _size(table)).where(in_range(table)).order_by(table.c.position).limit(_LIMIT)


def page_end(session: Session, id: str, start: int, stop: int) -> int:
    """Where a page of the current path ends that begins at ``start``."""
    for table in (messages, parts):
        found = session.rows(_sizes(table), conversation=id, start=start, stop=stop)
        count = _fitting([size for _, size in found])
        if count < len(found) or count == _PAGE_ROWS:
            stop = found[count - 1][0] + 1
    return stop


@statement
def _calls() -> ClauseElement:
    c = tool_calls.c
    return select(c.position, c.part_index, c.status, c.output_position, c.output_index).where(in_range(tool_calls))


def calls(session: Session, id: str, start: int, stop: int) -> list[tuple[int, int, str, int | None, int]]:
    """Each call's place and status, and its output's place."""
    return session.rows(_calls(), conversation=id, start=start, stop=stop)


@statement
def _owned_ids() -> ClauseElement:
    return select(_c.id).where(_c.owner == given("owner")).order_by(_c.updated_at, _c.id)


def owned_ids(session: Session, owner: str) -> list[str]:
    """Children too, oldest change first. They come at once, since a change would move one from page to page."""
    return [id for (id,) in session.rows(_owned_ids(), owner=owner)]
