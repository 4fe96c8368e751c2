"""What was used: the requests with their sums and costs, where the stored tokens are, and how the tools did."""

from collections import Counter, defaultdict
from itertools import groupby
from operator import attrgetter
from statistics import median
from typing import Any, cast, get_args

import msgspec
from msgspec.structs import astuple, replace
from sqlalchemy import ColumnElement, Double, Table, and_, case, exists, func, literal_column, null, select, tuple_

from store.database.encoding import decode_text
from store.database.schema import (
    RequestRecord,
    columns_of,
    conversations,
    messages,
    parts,
    requests,
    tool_calls,
    windows,
)
from store.database.session import ZERO, Session, constant, in_conversation, is_current, looking_up, on_path
from store.errors import InvalidArgument
from store.log import records
from store.log.calls import has_status, with_parts
from store.log.prices import DECIMALS, PriceList, price_list, row_cost
from store.log.requests import NO_CONVERSATION
from store.model.message import TOTALS, Usage
from store.model.reports import CacheMissStats, LargeOutput, ModelStats, RoleStats, Stats, ToolStats, WindowStats
from store.model.results import (
    COST_UNITS,
    CacheMiss,
    Grouping,
    Request,
    RequestFailure,
    Spend,
    Status,
    as_time,
    make_cursor,
)

_DAY = 86_400 * 10**6
_PIECE = 2**31
"""A cursor holds numbers below this, so a nonce is cut into three."""
_LARGEST = 10

_r, _m, _p, _c = requests.c, messages.c, parts.c, tool_calls.c


class Period(msgspec.Struct, frozen=True):
    """Whose rows to add up, and from when. ``None`` matches everything."""

    owner: str | None = None
    conversation: str | None = None
    since: int | None = None
    until: int | None = None
    with_orphans: bool = True
    """Whether the requests of deleted conversations count."""

    def conditions(self, time: Any) -> list[ColumnElement[bool]]:
        """For the table that has the column ``time``."""
        conditions = [] if self.owner is None else [time.table.c.owner == self.owner]
        if self.conversation is not None:
            conditions.append(in_conversation(time.table, self.conversation))
        return conditions + self.times(time)

    def times(self, time: ColumnElement[int]) -> list[ColumnElement[bool]]:
        conditions = [] if self.since is None else [time >= self.since]
        return conditions if self.until is None else [*conditions, time < self.until]

    def of_requests(self) -> list[ColumnElement[bool]]:
        return [*self.conditions(_r.made_at), *([] if self.with_orphans else [~_r.is_orphan])]


def has_requests(session: Session, period: Period) -> bool:
    return bool(session.rows(select(_r.item).where(*period.of_requests()).limit(1)))


def list_requests(
    session: Session,
    period: Period,
    *,
    failed: bool | None = None,
    after: tuple[Any, ...] | None = None,
    limit: int | None = None,
) -> list[Request]:
    """Newest first."""
    key = _r.made_at, _r.conversation_id, _r.nonce
    wanted = period.of_requests()
    if failed is not None:
        wanted.append(_r.error_type.is_not(None) if failed else _r.error_type.is_(None))
    if after is not None:
        made_at, id, *pieces = after
        nonce = sum(piece * _PIECE**number for number, piece in enumerate(pieces)) % 2**64 - 2**63
        wanted += [_r.made_at <= made_at, tuple_(*key) < (made_at, id, nonce)]
    order = [column.desc() for column in key]
    if limit == 0:
        return []
    if limit is not None:  # A request can have several rows, so the page is bounded by the key of its last.
        last = session.row(select(*key).where(*wanted, _r.item == 0).order_by(*order).offset(limit - 1).limit(1))
        wanted += [_r.made_at >= last[0], tuple_(*key) >= tuple(last)] if last else []
    rows = [RequestRecord(*row) for row in session.rows(select(requests).where(*wanted).order_by(*order, _r.item))]
    prices = price_list() if any(row.input_tokens is not None for row in rows) else None
    grouped = groupby(rows, lambda row: (row.made_at, row.conversation_id, row.nonce))
    return [_request(list(items), prices) for _, items in grouped][:limit]


def _request(items: list[RequestRecord], prices: PriceList | None) -> Request:
    row = items[0]
    used = [
        (item.model and decode_text(item.model), Usage(*(getattr(item, name) or 0 for name in Usage.__struct_fields__)))
        for item in items
        if item.input_tokens is not None
    ]
    costs = [prices.cost(model, usage, row.made_at) if prices else None for model, usage in used]
    pieces = ((row.nonce + 2**63) // _PIECE**number % _PIECE for number in range(3))
    return Request(
        conversation_id=None if row.conversation_id == NO_CONVERSATION else row.conversation_id,
        owner=row.owner,
        model=row.model and decode_text(row.model),
        made_at=as_time(row.made_at),
        started_at=None if row.started_at is None else as_time(row.started_at),
        seconds=None if row.microseconds is None else row.microseconds / 10**6,
        response_id=row.response_id,
        position=row.position,
        usage=Usage(*map(sum, zip(*(astuple(usage) for _, usage in used), strict=True))) if used else None,
        cost=round(sum(filter(None, costs), 0.0), DECIMALS) if used and None not in costs else None,
        error=None if row.error_type is None else RequestFailure(row.error_type, row.error_status, row.error_code),
        interrupted=row.is_interrupted,
        cache_miss=cast(CacheMiss | None, row.cache_miss),
        cursor=make_cursor("requests", row.owner, row.made_at, row.conversation_id, *pieces),
    )


class Pricing:
    """What the rows of the ledger that meet some conditions cost, in SQL. Prices are not stored."""

    def __init__(self, session: Session, *conditions: ColumnElement[bool]) -> None:
        self._session = session
        names = session.column(select(_r.model).where(*conditions).distinct())
        self._prices = prices = price_list() if any(names) else None
        self._names = [name for name in names if name and prices and prices.has(decode_text(name))]

    def cost(self, **counts: ColumnElement[int]) -> ColumnElement[Any]:
        """Of one row, in `COST_UNITS`; null without a usage or a price. ``counts`` stand in for the row's own."""
        return row_cost(self._prices, self._names, self._session.dialect.name, **counts)

    def is_unknown(self) -> ColumnElement[bool]:
        return _r.model.is_(None) | _r.model.not_in(self._names)


def expect_many_rows(session: Session) -> None:
    """By default PostgreSQL's sums spill to disk, and compiling the prices takes longer than it saves."""
    if session.dialect.name == "postgresql" and session.cursor is not None:  # A host's transaction keeps its settings.
        session.sql("SELECT set_config('work_mem', '64MB', true), set_config('jit', 'off', true)")


_KEYS: dict[Grouping | None, Any] = {
    "model": _r.model,
    "owner": _r.owner,
    "conversation": func.nullif(_r.conversation_id, literal_column(f"'{NO_CONVERSATION}'")),
    "day": _r.made_at // constant(_DAY),  # Spelled out, or PostgreSQL could not see that it is what is grouped by.
    None: null(),
}
_ALL_CACHED: dict[str, ColumnElement[int]] = {
    "cache_read_tokens": _r.input_tokens,
    "cache_write_tokens": ZERO,
    "cache_write_1h_tokens": ZERO,
    "cache_audio_read_tokens": func.coalesce(_r.input_audio_tokens, ZERO),
    "cache_image_read_tokens": func.coalesce(_r.input_image_tokens, ZERO),
}


def _spends(session: Session, key: Any, wanted: list[ColumnElement[bool]], **counts: Any) -> list[Spend]:
    """One for each ``key`` as it is stored. The costs are as for `Pricing.cost`."""
    pricing, has_prices = Pricing(session, *wanted), price_list() is not None
    is_request, is_metered = _r.item == ZERO, _r.input_tokens.is_not(None)
    has_used = sum([_r[name] for name in TOTALS], func.coalesce(_r.web_searches, ZERO)) > ZERO
    is_unmetered = ~is_metered, is_request, _r.error_type.is_(None)
    query = select(
        key.label("key"),
        func.count().filter(is_request).label("made"),
        func.count(_r.error_type).filter(~is_metered, is_request).label("failed"),
        func.count().filter(*is_unmetered).label("unmetered"),
        func.count().filter(_r.is_interrupted, is_request, is_metered).label("interrupted"),
        func.count().filter(pricing.is_unknown(), has_used).label("used_without_price"),
        func.count().filter(*is_unmetered, pricing.is_unknown()).label("unmetered_without_price"),
        func.sum(pricing.cost(**counts)).label("cost"),
        *(func.sum(_r[name]).label(name) for name in TOTALS),
    )
    expect_many_rows(session)
    spends = []
    for row in session.rows(query.where(*wanted).group_by(None if key is _KEYS[None] else key)):
        tokens = {name: int(getattr(row, name) or 0) for name in TOTALS}
        # Requests that used nothing add nothing, so their model needs no price unless there are no others.
        lacks_price = row.used_without_price or (row.unmetered_without_price and not any(tokens.values()))
        cost = round((row.cost or 0) / COST_UNITS, DECIMALS) if has_prices and not lacks_price else None
        counted = {"unmetered": row.unmetered, "failed": row.failed, "interrupted": row.interrupted}
        spends.append(Spend(row.key, row.made - row.failed, cost=cost, **counted, **tokens))
    return spends


def totals(session: Session, period: Period, by: Grouping | None) -> list[Spend]:
    if by is not None and by not in get_args(Grouping):
        raise InvalidArgument(f"by must be one of {', '.join(get_args(Grouping))}, or None; it is {by!r}.")
    spends = [replace(spend, key=_shown(spend.key, by)) for spend in _spends(session, _KEYS[by], period.of_requests())]
    if by is None:  # SQL gives a sum even of no rows.
        return [spend for spend in spends if spend.requests or spend.failed]
    return sorted(spends, key=lambda spend: (spend.key is None, spend.key))


def _shown(key: Any, by: Grouping | None) -> Any:
    if by == "day":
        return as_time(key * _DAY).date().isoformat()
    return decode_text(key) if key and by == "model" else key


def cache_misses(session: Session, period: Period) -> list[CacheMissStats]:
    """The dearest cause first."""
    stats, wanted = [], [*period.of_requests(), _r.cache_miss.is_not(None)]
    if_cached = {spend.key: spend.cost for spend in _spends(session, _r.cache_miss, wanted, **_ALL_CACHED)}
    for spend in filter(attrgetter("requests"), _spends(session, _r.cache_miss, wanted)):
        extra = spend.cost and round(max(0, spend.cost - (if_cached.get(spend.key) or 0)), DECIMALS)
        cause, uncached = cast(CacheMiss, spend.key), max(0, spend.input_tokens - spend.cache_read_tokens)
        stats.append(CacheMissStats(cause, spend.requests, uncached, spend.cost, extra, spend.is_complete))
    return sorted(stats, key=lambda miss: (-(miss.extra_cost or 0), -miss.uncached_tokens, miss.cause))


def stats(session: Session, period: Period) -> Stats:
    return Stats(
        _role_stats(session, period),
        tool_stats(session, period),
        _largest_outputs(session, period),
        _model_stats(session, period),
        _window_stats(session, period),
        cache_misses(session, period),
        totals(session, period, "model"),
    )


def _is_counted(table: Table, period: Period) -> ColumnElement[bool]:
    """A row of a message, a part or a window counts by its conversation's owner, and by the time of its message."""
    conditions = [is_current(table) if period.conversation is None else on_path(table, period.conversation)]
    if period.owner is not None:  # Beside an outer join, Citus refuses a condition that names no column of the query.
        is_owned = Period(period.owner, period.conversation).conditions(conversations.c.updated_at)
        conditions.append(table.c.conversation_id.in_(select(conversations.c.id).where(*is_owned)))
    its = messages if table is messages else messages.alias()
    if (is_in_time := period.times(its.c.created_at)) and its is not table:
        is_its_message = (its.c[name] == table.c[name] for name in ("conversation_id", "branch", "position"))
        is_in_time = [exists().where(*is_its_message, *is_in_time)]
    return and_(*conditions, *is_in_time)


def _role_stats(session: Session, period: Period) -> list[RoleStats]:
    # Anthropic and Gemini carry tool results in the user's messages.
    joined, first = looking_up(messages, parts, session.dialect.name, _m.conversation_id, ZERO, _m.position, ZERO)
    role = case((first.c.type == literal_column("'ToolOutput'"), literal_column("'tool'")), else_=_m.role)
    tokens = func.sum(_m.tokens)
    query = select(role, func.count(), tokens).select_from(joined).where(_is_counted(messages, period))
    rows = session.rows(query.group_by(role).order_by(tokens.desc(), role))
    return [RoleStats(decode_text(name), count, int(total)) for name, count, total in rows]


def tool_stats(session: Session, period: Period) -> list[ToolStats]:
    joined, call, output = with_parts(session.dialect.name, period.conversation)
    wait = func.nullif(_c.answered_at - func.coalesce(_c.started_at, _c.called_at), ZERO).cast(Double)
    counts = {status: func.count().filter(has_status(status)) for status in get_args(Status)}
    call_tokens, output_tokens = func.sum(call.c.tokens), func.coalesce(func.sum(output.c.tokens), ZERO)
    columns = columns_of(
        ToolStats,
        tool_calls,
        calls=func.count(),
        errors=counts["error"],
        failure_rate=counts["error"].cast(Double) / func.nullif(counts["ok"] + counts["error"], ZERO, type_=Double),
        call_tokens=call_tokens,
        output_tokens=output_tokens,
        mean_seconds=func.avg(wait, type_=Double) / 1e6,
        longest_seconds=func.max(wait) / 1e6,
        **counts,
    )
    query = select(*columns).select_from(joined).where(is_current(tool_calls), *period.conditions(_c.called_at))
    rows = session.rows(query.group_by(_c.name).order_by((call_tokens + output_tokens).desc(), _c.name))
    return [ToolStats(*row) for row in rows]


def _largest_outputs(session: Session, period: Period) -> list[LargeOutput]:
    key = _p.conversation_id, ZERO, _p.call_position, _p.call_index
    joined, call = looking_up(parts, tool_calls, session.dialect.name, *key)
    query = select(_p.conversation_id, _p.position, call.c.name, _p.tokens).select_from(joined)
    query = query.where(_is_counted(parts, period), _p.type == "ToolOutput")
    rows = session.rows(query.order_by(_p.tokens.desc(), _p.conversation_id, _p.position).limit(_LARGEST))
    return [LargeOutput(*row) for row in rows]


def _model_stats(session: Session, period: Period) -> list[ModelStats]:
    sums = [func.sum(_m[name]) for name in ModelStats.__struct_fields__[2:]]
    query = select(_m.model, func.count(), *sums).where(_is_counted(messages, period), _m.input_tokens.is_not(None))
    rows = session.rows(query.group_by(_m.model).order_by(sums[0].desc()))
    return [ModelStats(model and decode_text(model), *map(int, counts)) for model, *counts in rows]


def _window_stats(session: Session, period: Period) -> list[WindowStats]:
    errors: dict[str | None, list[float]] = defaultdict(list)
    cached, reported = Counter[str | None](), Counter[str | None]()
    for id, body in session.rows(select(windows.c.conversation_id, windows.c.body).where(_is_counted(windows, period))):
        record = records.decode_record(body, id)
        if record.reported:
            errors[model := record.settings.model].append(abs(record.tokens / record.reported - 1))
            cached[model] += record.cached or 0
            reported[model] += record.reported
    return [
        WindowStats(model, len(errors[model]), cached[model] / total, median(errors[model]), max(errors[model]))
        for model, total in reported.most_common()
    ]
