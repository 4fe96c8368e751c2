"""Where the tokens went and how the tools did, added up by the database."""

from collections import Counter, defaultdict
from statistics import median
from typing import Any, TypeVar

import msgspec
from sqlalchemy import ClauseElement, Select, Table, case, func, literal_column, select

from store.database.calls import has_status, with_parts
from store.database.codec import decode_text
from store.database.dialect import looking_up
from store.database.ledger import Period, within
from store.database.session import CURRENT_BRANCH, Session, current, given, own, statement
from store.database.tables import messages, parts, tool_calls
from store.database.windows import all_records

Query = TypeVar("Query", bound="Select[*tuple[Any, ...]]")

_LARGEST = 10


class RoleStats(msgspec.Struct, frozen=True):
    role: str
    messages: int
    tokens: int


class ToolStats(msgspec.Struct, frozen=True):
    name: str
    calls: int
    errors: int
    pending: int
    failure_rate: float | None
    """Of the calls that were answered."""
    call_tokens: int
    output_tokens: int
    mean_seconds: float | None
    """From call to output, where those came in separate appends."""
    longest_seconds: float | None
    waiting: int
    void: int


class LargeOutput(msgspec.Struct, frozen=True):
    conversation_id: str
    position: int
    name: str | None
    tokens: int


class ModelStats(msgspec.Struct, frozen=True):
    model: str | None
    responses: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class WindowStats(msgspec.Struct, frozen=True):
    """Of the replies that have both a record of their window and a reported usage."""

    model: str | None
    """As it was asked for."""
    requests: int
    cache_hit_rate: float
    """The share of the input tokens that was read from the provider's cache."""
    median_error: float
    """Of a window's ``tokens``, as a share of the provider's count."""
    worst_error: float


class Stats(msgspec.Struct, frozen=True):
    roles: list[RoleStats]
    tools: list[ToolStats]
    largest_outputs: list[LargeOutput]
    models: list[ModelStats]
    windows: list[WindowStats]


def _within(query: Query, table: Table, one: bool) -> Query:
    return query.where(own(table) if one else current(table))


@statement
def _roles(one: bool, dialect: str) -> ClauseElement:
    # Anthropic and Gemini carry tool results in the user's messages.
    m = messages.c
    joined, first = looking_up(
        messages, parts, dialect, m.conversation_id, CURRENT_BRANCH, m.position, literal_column("0")
    )
    role = case((first.c.type == literal_column("'ToolOutput'"), literal_column("'tool'")), else_=m.role)
    tokens = func.sum(m.tokens)
    query = select(role, func.count(), tokens).select_from(joined).group_by(role)
    return _within(query, messages, one).order_by(tokens.desc(), role)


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
def _largest(one: bool, dialect: str) -> ClauseElement:
    p = parts.c
    joined, call = looking_up(
        parts, tool_calls, dialect, p.conversation_id, CURRENT_BRANCH, p.call_position, p.call_index
    )
    query = select(p.conversation_id, p.position, call.c.name, p.tokens).select_from(joined)
    query = _within(query, parts, one).where(p.type == literal_column("'ToolOutput'"))
    return query.order_by(p.tokens.desc(), p.conversation_id, p.position).limit(given("limit"))


@statement
def _models(one: bool, dialect: str) -> ClauseElement:
    sums = [func.sum(messages.c[name]) for name in ModelStats.__struct_fields__[2:]]
    query = select(messages.c.model, func.count(), *sums).where(messages.c.input_tokens.is_not(None))
    return _within(query, messages, one).group_by(messages.c.model).order_by(sums[0].desc())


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


def _of_windows(session: Session, id: str | None) -> list[WindowStats]:
    errors: dict[str | None, list[float]] = defaultdict(list)
    cached, reported = Counter[str | None](), Counter[str | None]()
    for record in all_records(session, id):
        if record.reported:
            errors[model := record.settings.model].append(abs(record.tokens / record.reported - 1))
            cached[model] += record.cached or 0
            reported[model] += record.reported
    return [
        WindowStats(model, len(errors[model]), cached[model] / total, median(errors[model]), max(errors[model]))
        for model, total in reported.most_common()
    ]


def gather(session: Session, id: str | None) -> Stats:
    """For one conversation, or for all."""
    roles, largest, models = (
        session.rows(query(id is not None, session.dialect.name), conversation=id, limit=_LARGEST)
        for query in (_roles, _largest, _models)
    )
    return Stats(
        [RoleStats(decode_text(role), int(count), int(tokens)) for role, count, tokens in roles],
        of_tools(session, Period(conversation=id)),
        [LargeOutput(*row) for row in largest],
        [ModelStats(model and decode_text(model), *map(int, counts)) for model, *counts in models],
        _of_windows(session, id),
    )
