"""The ledger of what was spent: a row for each request to a model, and the sums and costs of those rows."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, get_args

import msgspec
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    bindparam,
    case,
    cast,
    delete,
    func,
    literal_column,
    null,
    select,
    update,
)

from store.database.encoding import decode_text, encode_text, encoded_messages
from store.database.schema import Record, spend
from store.database.session import Session, in_conversation
from store.errors import InvalidArgument, NotFound
from store.log.messages import nonce_at, position_on_path
from store.log.transaction import Transaction
from store.model import arguments
from store.model.message import Message, Usage
from store.model.results import Grouping, Spend, as_time

_DAY = 86_400 * 10**6
_SLOT = 15 * 60 * 10**6
"""Prices change only on the quarter hour, so they are the same throughout a slot of this many microseconds."""
_DECIMALS = 10  # Finer than any price, and coarse enough to hide the noise of adding floats.

_s = spend.c


class Period(msgspec.Struct, frozen=True):
    """Whose rows to add up, and from when. ``None`` matches everything."""

    owner: str | None = None
    conversation: str | None = None
    since: int | None = None
    until: int | None = None

    def conditions(self, columns: Any, time: ColumnElement[int]) -> list[ColumnElement[bool]]:
        conditions = []
        if self.owner is not None:
            conditions.append(columns.owner == self.owner)
        if self.conversation is not None:
            conditions.append(columns.conversation_id == self.conversation)
        if self.since is not None:
            conditions.append(time >= self.since)
        if self.until is not None:
            conditions.append(time < self.until)
        return conditions


def enter(log: Transaction, model: str, usage: Usage | None, *, of: int | str | None) -> None:
    """Enter a request that left no message, or correct the row ``of`` a reply."""
    if usage is not None and not isinstance(usage, Usage):
        raise InvalidArgument(f"usage must be a Usage or None, not a value of type {type(usage).__name__}.")
    [reply] = encoded_messages(log.id, [Message("assistant", model=arguments.name(model, "model"), usage=usage)])
    log.must_exist()
    if of is None:
        log.bill([reply])
        return
    nonce = nonce_at(log.session, log.id, position_on_path(log.session, log.id, of))
    reported = {name: getattr(reply.record, name) for name in ("model", *Usage.__struct_fields__)}
    if not log.session.run(update(spend).where(in_conversation(spend, log.id), _s.nonce == nonce).values(reported)):
        raise NotFound(f"The ledger of conversation {log.id!r} has no request for this message to correct.")
    log.touch()


def strike(log: Transaction, messages: list[tuple[int, int]]) -> None:
    """Take out of the ledger what was entered for some messages, each given by its time and its nonce."""
    is_its_row = in_conversation(spend, log.id), _s.spent_at == bindparam("time"), _s.nonce == bindparam("message")
    log.session.each(delete(spend).where(*is_its_row), ({"time": time, "message": nonce} for time, nonce in messages))


class Subtotal(Record):
    """Requests to one model whose inputs are in one band of sizes."""

    key: Any
    model: str | None
    requests: int
    metered: int
    first_at: int
    last_at: int
    largest_input: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


def _number(value: int) -> ColumnElement[int]:
    """Spelled out, since PostgreSQL must see that what is selected is what is grouped by."""
    return literal_column(str(value), BigInteger)


def _subtotals(
    session: Session, period: Period, by: Grouping | None, bands: tuple[int, ...], *, slots_of: str | None = None
) -> list[Subtotal]:
    """``bands`` are the largest input of each band of sizes. ``slots_of`` asks for one model, by the quarter hour."""
    keys = {
        "model": _s.model,
        "owner": _s.owner,
        "conversation": _s.conversation_id,
        "day": _s.spent_at // _number(_DAY),
    }
    key = keys.get(by or "")
    groups: list[Any] = [_s.model] if key is None or by == "model" else [key, _s.model]
    size = func.coalesce(_s.input_tokens, _number(0))
    if bands:
        groups.append(case(*((size <= _number(top), _number(number)) for number, top in enumerate(bands))))
    sums = [cast(func.coalesce(func.sum(_s[name]), _number(0)), BigInteger) for name in Usage.__struct_fields__]
    query = select(
        (null() if key is None else key).label("key"),
        _s.model,
        func.count(),
        func.count(_s.input_tokens),
        func.min(_s.spent_at),
        func.max(_s.spent_at),
        func.max(size),
        *sums,
    ).where(*period.conditions(_s, _s.spent_at))
    if slots_of is not None:
        query = query.where(_s.model == encode_text(slots_of))
        groups.append(_s.spent_at // _number(_SLOT))
    subtotals = [Subtotal(*row) for row in session.rows(query.group_by(*groups))]
    for subtotal in subtotals:
        subtotal.model = subtotal.model and decode_text(subtotal.model)
        if by == "model":
            subtotal.key = subtotal.model
        elif by == "day":
            subtotal.key = as_time(subtotal.key * _DAY).date().isoformat()
    return subtotals


def totals(session: Session, period: Period, by: Grouping | None) -> list[Spend]:
    if by is not None and by not in get_args(Grouping):
        raise InvalidArgument(f"by must be one of {', '.join(get_args(Grouping))}, or None; it is {by!r}.")
    prices = price_list()
    bands = prices.bands if prices else ()
    subtotals = _subtotals(session, period, by, bands)
    repriced = {spent.model for spent in subtotals if spent.model and prices and prices.changes_during(spent)}
    subtotals = [spent for spent in subtotals if spent.model not in repriced]
    for model in repriced:
        subtotals += _subtotals(session, period, by, bands, slots_of=model)
    groups: defaultdict[str | None, list[Subtotal]] = defaultdict(list)
    for spent in subtotals:
        groups[spent.key].append(spent)
    return [_total(key, groups[key], prices) for key in sorted(groups, key=lambda key: (key is None, key))]


def _total(key: str | None, group: list[Subtotal], prices: "PriceList | None") -> Spend:
    # Replies that reported nothing add nothing, so their model needs no price.
    priced = [spent for spent in group if spent.metered] or group
    costs = [prices.cost(spent) if prices else None for spent in priced]
    cost = None if None in costs else round(sum(filter(None, costs), 0.0), _DECIMALS)
    requests = sum(spent.requests for spent in group)
    counts = {name: sum(getattr(spent, name) for spent in group) for name in Usage.__struct_fields__}
    return Spend(key, requests, requests - sum(spent.metered for spent in group), **counts, cost=cost)


class PriceList:
    """What requests cost, by the list that comes with genai-prices. Nothing here starts its updater."""

    def __init__(self, snapshot: Any) -> None:
        self._snapshot = snapshot
        self._models: dict[str | None, Any] = {None: None}
        starts = {
            tier.start
            for provider in snapshot.providers
            for model in provider.models
            for prices in _all_prices(model)
            for price in vars(prices).values()
            for tier in getattr(price, "tiers", ())
        }
        self.bands: tuple[int, ...] = tuple(sorted(starts))
        """The sizes of input above which some model charges more for the whole request."""

    def _model(self, name: str | None) -> Any:
        if name is not None and name not in self._models:
            self._models[name] = None
            for provider, model in _spellings(name):
                with suppress(LookupError):
                    self._models[name] = self._snapshot.find_provider_model(model, None, provider, None)[1]
                    break
        return self._models[name]

    def changes_during(self, spent: Subtotal) -> bool:
        """Whether the model's price may differ between these requests, by their date or their time of day."""
        model = self._model(spent.model)
        if model is None or not isinstance(model.prices, list) or spent.first_at // _SLOT == spent.last_at // _SLOT:
            return False
        if any(hasattr(dated.constraint, "start_time") for dated in model.prices):
            return True
        return model.get_prices(as_time(spent.first_at)) is not model.get_prices(as_time(spent.last_at))

    def cost(self, spent: Subtotal) -> float | None:
        """In dollars, or ``None`` for a model that the list lacks.

        The library's own function prices dated request. Given a sum, it would charge the rate for very long inputs.
        """
        if (model := self._model(spent.model)) is None:
            return None
        prices = vars(model.get_prices(as_time(spent.first_at)))

        def rate(name: str, otherwise: float = 0) -> float:
            if (price := prices.get(name)) is None:
                return otherwise
            reached = [tier.price for tier in getattr(price, "tiers", ()) if spent.largest_input > tier.start]
            return float(reached[-1] if reached else getattr(price, "base", price))

        input_rate = rate("input_mtok")
        millionths = (
            max(0, spent.input_tokens - spent.cache_read_tokens - spent.cache_write_tokens) * input_rate
            + spent.cache_read_tokens * rate("cache_read_mtok", input_rate)
            + spent.cache_write_tokens * rate("cache_write_mtok", input_rate)
            + spent.output_tokens * rate("output_mtok")
        )
        return millionths / 10**6 + spent.metered * rate("requests_kcount") / 1000


def _all_prices(model: Any) -> list[Any]:
    return [dated.prices for dated in model.prices] if isinstance(model.prices, list) else [model.prices]


def _spellings(name: str) -> list[tuple[str | None, str]]:
    """The providers and models that a name may stand for, the likeliest first."""
    spellings: list[tuple[str | None, str]] = [(None, name.removeprefix("models/"))]
    if prefixed := re.fullmatch(r"([\w-]+)[/:](.+)", name):
        spellings.append((prefixed[1], prefixed[2]))
    if re.match(r"[a-z-]+\.[a-z]", name):  # Bedrock puts the region and the maker first.
        spellings.append(("aws", name))
    return spellings


def price_list() -> PriceList | None:
    """``None`` without the extra ``prices``."""
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return None
    return PriceList(get_snapshot())
