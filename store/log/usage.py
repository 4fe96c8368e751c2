"""What was used: the requests with their sums and costs, where the stored tokens are, and how the tools did."""

from collections import Counter, defaultdict
from itertools import groupby
from statistics import median
from typing import Any, cast, get_args

import msgspec
from sqlalchemy import ColumnElement, Double, Table, and_, case, exists, func, literal_column, null, select, tuple_

from store.database.encoding import decode_text, encode_text
from store.database.schema import (
    Record,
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
from store.log.prices import DECIMALS, SLOT, PriceList, price_list
from store.log.requests import NO_CONVERSATION
from store.model.message import TOTALS, Usage
from store.model.reports import CacheMissStats, LargeOutput, ModelStats, RoleStats, Stats, ToolStats, WindowStats
from store.model.results import CacheMiss, Grouping, Request, RequestFailure, Spend, Status, as_time, make_cursor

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
        usage=_sum([usage for _, usage in used]) if used else None,
        cost=_sum_of_costs(costs) if used else None,
        error=None if row.error_type is None else RequestFailure(row.error_type, row.error_status, row.error_code),
        interrupted=row.is_interrupted,
        cache_miss=cast(CacheMiss | None, row.cache_miss),
        cursor=make_cursor("requests", row.owner, row.made_at, row.conversation_id, *pieces),
    )


def _sum(usages: list[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(msgspec.structs.astuple, usages), strict=True)))


def _sum_of_costs(costs: list[float | None]) -> float | None:
    return None if None in costs else round(sum(filter(None, costs), 0.0), DECIMALS)


class Subtotal(Record):
    """Requests to one model whose inputs are in one band of sizes."""

    key: Any
    model: str | None
    rows: int
    metered: int
    failed: int
    interrupted: int
    first_at: int
    last_at: int
    largest_input: int
    usage: Usage

    def cost(self, prices: PriceList | None, usage: Usage | None = None) -> float | None:
        """With ``usage``, what that would have cost in place of its own."""
        if prices is None:
            return None
        size = self.largest_input
        return prices.cost(self.model, usage or self.usage, self.first_at, requests=self.metered, largest_input=size)


_KEYS: dict[str | None, Any] = {
    "model": _r.model,
    "owner": _r.owner,
    "conversation": _r.conversation_id,
    "day": _r.made_at // constant(_DAY),
    "cache_miss": _r.cache_miss,
}


def _subtotals(
    session: Session, period: Period, by: str | None, bands: tuple[int, ...], *, slots_of: str | None = None
) -> list[Subtotal]:
    """``bands`` are the largest input of each band of sizes. ``slots_of`` asks for one model, by the quarter hour."""
    key = _KEYS.get(by)
    # Numbers are spelled out, since PostgreSQL must see that what is selected is what is grouped by.
    groups: list[Any] = [_r.model] if key is None or by == "model" else [key, _r.model]
    size = func.coalesce(_r.input_tokens, ZERO)
    if bands:
        groups.append(case(*((size <= constant(top), constant(number)) for number, top in enumerate(bands))))
    is_request, is_metered = _r.item == ZERO, _r.input_tokens.is_not(None)
    query = select(
        (null() if key is None else key).label("key"),
        _r.model,
        func.count().filter(is_request),
        func.count(_r.input_tokens).filter(is_request),
        func.count(_r.error_type).filter(is_request, ~is_metered),
        func.count().filter(_r.is_interrupted, is_request, is_metered),
        func.min(_r.made_at),
        func.max(_r.made_at),
        func.max(size),
        *(func.sum(_r[name]) for name in Usage.__struct_fields__),
    ).where(*period.of_requests())
    if slots_of is not None:
        query = query.where(_r.model == encode_text(slots_of))
        groups.append(_r.made_at // constant(SLOT))
    subtotals, counts = [], len(Usage.__struct_fields__)
    for row in session.rows(query.group_by(*groups)):
        subtotal = Subtotal(*row[:-counts], Usage(*[int(count or 0) for count in row[-counts:]]))  # type: ignore[call-arg]
        subtotal.model = subtotal.model and decode_text(subtotal.model)
        if by == "model":
            subtotal.key = subtotal.model
        elif by == "day":
            subtotal.key = as_time(subtotal.key * _DAY).date().isoformat()
        elif by == "conversation" and subtotal.key == NO_CONVERSATION:
            subtotal.key = None
        subtotals.append(subtotal)
    return subtotals


def _grouped(
    session: Session, period: Period, by: str | None, prices: PriceList | None
) -> dict[str | None, list[Subtotal]]:
    """By key, subtotals that each have one price."""
    bands = prices.bands if prices else ()
    subtotals = _subtotals(session, period, by, bands)
    repriced = {
        spent.model
        for spent in subtotals
        if spent.model and prices and prices.changes_between(spent.model, spent.first_at, spent.last_at)
    }
    subtotals = [spent for spent in subtotals if spent.model not in repriced]
    for model in repriced:
        subtotals += _subtotals(session, period, by, bands, slots_of=model)
    groups: defaultdict[str | None, list[Subtotal]] = defaultdict(list)
    for spent in subtotals:
        groups[spent.key].append(spent)
    return groups


def totals(session: Session, period: Period, by: Grouping | None) -> list[Spend]:
    if by is not None and by not in get_args(Grouping):
        raise InvalidArgument(f"by must be one of {', '.join(get_args(Grouping))}, or None; it is {by!r}.")
    groups = _grouped(session, period, by, prices := price_list())
    return [_total(key, groups[key], prices) for key in sorted(groups, key=lambda key: (key is None, key))]


def cache_misses(session: Session, period: Period) -> list[CacheMissStats]:
    """The dearest cause first."""
    stats = []
    for cause, group in _grouped(session, period, "cache_miss", prices := price_list()).items():
        if cause is None or not (spend := _total(cause, group, prices)).requests:
            continue
        if_cached = _sum_of_costs([spent.cost(prices, _all_cached(spent.usage)) for spent in group if spent.metered])
        extra = None if spend.cost is None or if_cached is None else round(max(0, spend.cost - if_cached), DECIMALS)
        uncached = max(0, spend.input_tokens - spend.cache_read_tokens)
        stats.append(
            CacheMissStats(cast(CacheMiss, cause), spend.requests, uncached, spend.cost, extra, spend.is_complete)
        )
    return sorted(stats, key=lambda miss: (-(miss.extra_cost or 0), -miss.uncached_tokens, miss.cause))


def _all_cached(usage: Usage) -> Usage:
    return msgspec.structs.replace(
        usage,
        cache_read_tokens=usage.input_tokens,
        cache_write_tokens=0,
        cache_write_1h_tokens=0,
        cache_audio_read_tokens=usage.input_audio_tokens,
        cache_image_read_tokens=usage.input_image_tokens,
    )


def _total(key: str | None, group: list[Subtotal], prices: PriceList | None) -> Spend:
    # Requests that used nothing add nothing, so their model needs no price.
    priced = [spent for spent in group if spent.usage != Usage()]
    priced = priced or [spent for spent in group if spent.rows > spent.failed + spent.metered]
    failed, usage = sum(spent.failed for spent in group), _sum([spent.usage for spent in group])
    count = sum(spent.rows for spent in group) - failed
    return Spend(
        key=key,
        requests=count,
        unmetered=count - sum(spent.metered for spent in group),
        **{name: getattr(usage, name) for name in TOTALS},
        cost=_sum_of_costs([spent.cost(prices) for spent in priced]) if prices else None,
        failed=failed,
        interrupted=sum(spent.interrupted for spent in group),
    )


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
