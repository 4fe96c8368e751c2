"""What requests cost in dollars."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, time
from types import SimpleNamespace
from typing import Any

from sqlalchemy import ColumnElement, Double, case, cast, func, null, true

from store.database import schema
from store.database.encoding import decode_text
from store.database.session import ONE, ZERO, constant
from store.model.message import TOTALS, Usage
from store.model.results import COST_UNITS, as_microseconds, as_time

SLOT = 15 * 60 * 10**6
"""Prices change only on the quarter hour, so they are the same throughout a slot of this many microseconds."""
DECIMALS = 10  # Finer than any price, and coarse enough to hide the noise of adding floats.
_SLOTS_A_DAY = 96

_r = schema.requests.c


class PriceList:
    """What requests cost, by the list that comes with genai-prices. Nothing here starts its updater."""

    def __init__(self, snapshot: Any) -> None:
        self._snapshot = snapshot
        self._models: dict[str | None, Any] = {None: None}

    def _model(self, name: str | None) -> Any:
        if name is not None and name not in self._models:
            self._models[name] = None
            for provider, model in _spellings(name):
                with suppress(LookupError):
                    self._models[name] = self._snapshot.find_provider_model(model, None, provider, None)[1]
                    break
        return self._models[name]

    def has(self, name: str) -> bool:
        return self._model(name) is not None

    def cost(self, name: str | None, usage: Usage, at: int) -> float | None:
        """Of one request. It is ``None`` for a model that the list lacks."""
        if (model := self._model(name)) is None:
            return None
        rates = _rates(model.get_prices(as_time(at)), usage.input_tokens)
        return float(sum(map(operator.mul, _amounts(usage, 1, max), rates))) / 10**6


def _amounts(usage: Any, requests: Any, greater: Callable[[Any, Any], Any]) -> list[Any]:
    """What is charged for, in the order of `_rates`. ``usage`` holds numbers, or the ledger's columns."""
    return [
        greater(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens),
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.cache_write_1h_tokens,
        usage.output_tokens,
        greater(0, usage.input_audio_tokens - usage.cache_audio_read_tokens),
        greater(0, usage.input_image_tokens - usage.cache_image_read_tokens),
        usage.input_video_tokens,
        usage.cache_audio_read_tokens,
        usage.cache_image_read_tokens,
        usage.output_audio_tokens,
        usage.output_image_tokens,
        usage.output_video_tokens,
        requests,
        usage.web_searches,
    ]


def _rates(prices: Any, size: int) -> list[float]:
    """In millionths of a dollar, for a request whose input has this ``size``."""

    def rate(unit: str, otherwise: float = 0) -> float:
        if (price := vars(prices).get(unit)) is None:
            return otherwise
        reached = [tier.price for tier in getattr(price, "tiers", ()) if size > tier.start]
        return float(reached[-1] if reached else getattr(price, "base", price))

    # Each kind of token is part of a wider kind, and costs what that does unless it has a price of its own.
    sent, received = rate("input_mtok"), rate("output_mtok")
    read, written = rate("cache_read_mtok", sent), rate("cache_write_mtok", sent)
    return [
        sent,
        read,
        written,
        rate("cache_write_1h_mtok", written) - written,
        received,
        *(rate(f"input_{medium}_mtok", sent) - sent for medium in ("audio", "image", "video")),
        *(rate(f"cache_{medium}_read_mtok", read) - read for medium in ("audio", "image")),
        *(rate(f"output_{medium}_mtok", received) - received for medium in ("audio", "image", "video")),
        1000 * rate("requests_kcount"),
        1000 * rate("web_searches_kcount"),
    ]


def row_cost(prices: PriceList | None, models: list[str], dialect: str, **instead: Any) -> ColumnElement[Any]:
    """`PriceList.cost` in SQL, for a row of the ledger with one of ``models``, which the list has. Else it is null.

    It is in `COST_UNITS`, and whole, so that a sum is the same in whatever order the database adds it up.
    """
    counts = {name: _r[name] if name in TOTALS else func.coalesce(_r[name], ZERO) for name in Usage.__struct_fields__}
    greater = func.max if dialect == "sqlite" else func.greatest
    amounts = _amounts(SimpleNamespace(**counts | instead), case((_r.item == ZERO, ONE), else_=ZERO), greater)

    def at_size(listed: Any, size: int) -> ColumnElement[Any]:
        rates = (
            cast(constant(round(rate * COST_UNITS / 10**6)), Double) if rate else None for rate in _rates(listed, size)
        )
        charges = [amount * rate for amount, rate in zip(amounts, rates, strict=True) if rate is not None]
        return sum(charges, _r.input_tokens * ZERO)

    def by_size(listed: Any) -> ColumnElement[Any]:
        tiers = [(_r.input_tokens > constant(top), at_size(listed, top + 1)) for top in sorted(_bands(listed))[::-1]]
        return case(*tiers, else_=at_size(listed, 0)) if tiers else at_size(listed, 0)

    def by_time(model: Any) -> ColumnElement[Any]:
        first, *later = _all_prices(model)
        if not later:
            return by_size(first)
        return case(
            *((_is_in_force(dated.constraint), by_size(dated.prices)) for dated in model.prices[:0:-1]),
            else_=by_size(first),
        )

    if prices is None or not models:
        return cast(null(), Double)
    names = defaultdict(list)  # One model can have thousands, if it is fine-tuned for each customer.
    for name in models:
        names[id(prices._model(decode_text(name)))].append(name)
    return case(*((_r.model.in_(same), by_time(prices._model(decode_text(same[0])))) for same in names.values()))


def _is_in_force(constraint: Any) -> ColumnElement[bool]:
    if constraint is None:
        return true()
    if hasattr(constraint, "start_date"):
        return _r.made_at >= constant(as_microseconds(datetime.combine(constraint.start_date, time(), UTC)))
    slots = [constant(slot) for slot in range(_SLOTS_A_DAY) if constraint.active(as_time(slot * SLOT))]
    return (_r.made_at // constant(SLOT) % constant(_SLOTS_A_DAY)).in_(slots)


def _bands(prices: Any) -> set[int]:
    return {tier.start for price in vars(prices).values() for tier in getattr(price, "tiers", ())}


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
