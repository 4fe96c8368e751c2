"""Reading all that an append builds on in one statement, which sees one moment and needs no lock."""

from sqlalchemy import ClauseElement, Integer, literal_column, select, true

from store.database.calls import oldest_first, select_open
from store.database.conversations import Head
from store.database.declaring import columns_of
from store.database.dialect import looking_up
from store.database.reading import bare_columns, bare_row
from store.database.session import CURRENT_BRANCH, Session, given, own, statement
from store.database.tables import conversations, messages, tool_calls
from store.model.steps import OpenCall, Row

_HEAD, _CALL = len(Head.__struct_fields__), len(OpenCall.__struct_fields__)


@statement
def _end(dialect: str, limit: int) -> ClauseElement:
    position = conversations.c.next_position - literal_column("1", Integer)
    joined, last = looking_up(conversations, messages, dialect, given("conversation"), CURRENT_BRANCH, position)
    # With the limit spelled out, PostgreSQL keeps its plan.
    calls = select_open(dialect).order_by(tool_calls.c.name).limit(literal_column(str(limit))).subquery()
    columns = *columns_of(Head, conversations), *calls.c, *bare_columns(last)
    return select(*columns).select_from(joined.outerjoin(calls, true())).where(own(conversations))


def read_end(session: Session, id: str, most_calls: int) -> tuple[Head, Row, list[OpenCall]] | None:
    """The head, the `last_row` and the `open_calls`. ``None`` if one is missing, or the calls are too many."""
    rows = session.rows(_end(session.dialect.name, most_calls + 1), conversation=id)
    if not 0 < len(rows) <= most_calls or rows[0][_HEAD + _CALL] is None:
        return None
    calls = oldest_first({OpenCall(*row[_HEAD : _HEAD + _CALL]) for row in rows if row[_HEAD] is not None})
    return Head(*rows[0][:_HEAD]), bare_row(id, rows[0][_HEAD + _CALL :]), calls
