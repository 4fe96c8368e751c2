"""Where the tokens went and how the tools did, added up by the database."""

from collections import Counter, defaultdict
from statistics import median
from typing import Any, TypeVar

from sqlalchemy import ClauseElement, Select, Table, case, func, literal_column, select

from store.database.calls import has_status, with_parts
from store.database.codec import decode_text
from store.database.dialect import looking_up
from store.database.ledger import Period, within
from store.database.session import CURRENT_BRANCH, Session, current, given, own, statement
from store.database.tables import conversations, messages, parts, tool_calls, windows
from store.database.windows import decode_record
from store.model.reports import LargeOutput, ModelStats, RoleStats, Stats, ToolStats, WindowStats

Query = TypeVar("Query", bound="Select[*tuple[Any, ...]]")

_LARGEST = 10


def _within(query: Query, table: Table, wanted: tuple[str, ...]) -> Query:
    """``wanted`` names the filters that are given: ``conversation``, ``owner``, both or neither."""
    if "conversation" in wanted:  # Its owner has been checked.
        return query.where(own(table))
    if "owner" in wanted:
        owned = select(conversations.c.id).where(conversations.c.owner == given("owner"))
        query = query.where(table.c.conversation_id.in_(owned))
    return query.where(current(table))


@statement
def _roles(dialect: str, *wanted: str) -> ClauseElement:
    # Anthropic and Gemini carry tool results in the user's messages.
    m = messages.c
    joined, first = looking_up(
        messages, parts, dialect, m.conversation_id, CURRENT_BRANCH, m.position, literal_column("0")
    )
    role = case((first.c.type == literal_column("'ToolOutput'"), literal_column("'tool'")), else_=m.role)
    tokens = func.sum(m.tokens)
    query = select(role, func.count(), tokens).select_from(joined).group_by(role)
    return _within(query, messages, wanted).order_by(tokens.desc(), role)


@statement
def _tools(dialect: str, *wanted: str) -> ClauseElement:
    joined, call, output = with_parts(dialect, "conversation" in wanted)
    c, zero = tool_calls.c, literal_column("0", tool_calls.c.position.type)
    wait = func.nullif(c.answered_at - c.called_at, zero)
    tokens = func.sum(call.c.tokens), func.coalesce(func.sum(output.c.tokens), zero)
    counts = [func.count(case((has_status(status), zero))) for status in ("ok", "error", "pending", "waiting", "void")]
    query = select(c.name, func.count(), *counts, *tokens, func.avg(wait), func.max(wait)).select_from(joined)
    query = query.where(current(tool_calls), *within(c, c.called_at, wanted))
    return query.group_by(c.name).order_by((tokens[0] + tokens[1]).desc(), c.name)


@statement
def _largest(dialect: str, *wanted: str) -> ClauseElement:
    p = parts.c
    joined, call = looking_up(
        parts, tool_calls, dialect, p.conversation_id, CURRENT_BRANCH, p.call_position, p.call_index
    )
    query = select(p.conversation_id, p.position, call.c.name, p.tokens).select_from(joined)
    query = _within(query, parts, wanted).where(p.type == literal_column("'ToolOutput'"))
    return query.order_by(p.tokens.desc(), p.conversation_id, p.position).limit(given("limit"))


@statement
def _models(dialect: str, *wanted: str) -> ClauseElement:
    sums = [func.sum(messages.c[name]) for name in ModelStats.__struct_fields__[2:]]
    query = select(messages.c.model, func.count(), *sums).where(messages.c.input_tokens.is_not(None))
    return _within(query, messages, wanted).group_by(messages.c.model).order_by(sums[0].desc())


@statement
def _records(*wanted: str) -> ClauseElement:
    return _within(select(windows.c.conversation_id, windows.c.body), windows, wanted)


def _tool_stats(row: Any) -> ToolStats:
    name, calls, ok, errors, pending, waiting, void, call_tokens, output_tokens, *waits = row
    rate = errors / (ok + errors) if ok + errors else None
    mean, longest = (None if wait is None else float(wait) / 10**6 for wait in waits)
    return ToolStats(
        name, calls, errors, pending, rate, int(call_tokens), int(output_tokens), mean, longest, waiting, void
    )


def of_tools(session: Session, period: Period) -> list[ToolStats]:
    values = period.values()
    return list(map(_tool_stats, session.rows(_tools(session.dialect.name, *values), **values)))


def _of_windows(session: Session, filters: dict[str, Any]) -> list[WindowStats]:
    errors: dict[str | None, list[float]] = defaultdict(list)
    cached, reported = Counter[str | None](), Counter[str | None]()
    for id, body in session.rows(_records(*filters), **filters):
        record = decode_record(body, id)
        if record.reported:
            errors[model := record.settings.model].append(abs(record.tokens / record.reported - 1))
            cached[model] += record.cached or 0
            reported[model] += record.reported
    return [
        WindowStats(model, len(errors[model]), cached[model] / total, median(errors[model]), max(errors[model]))
        for model, total in reported.most_common()
    ]


def gather(session: Session, period: Period) -> Stats:
    filters = period.values()
    roles, largest, models = (
        session.rows(query(session.dialect.name, *filters), **filters, limit=_LARGEST)
        for query in (_roles, _largest, _models)
    )
    return Stats(
        [RoleStats(decode_text(role), int(count), int(tokens)) for role, count, tokens in roles],
        of_tools(session, period),
        [LargeOutput(*row) for row in largest],
        [ModelStats(model and decode_text(model), *map(int, counts)) for model, *counts in models],
        _of_windows(session, filters),
    )
