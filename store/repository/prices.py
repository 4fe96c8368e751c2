"""What requests cost, by the price list that comes with genai-prices. Nothing here starts that library's updater."""

import re
from contextlib import suppress
from typing import Any

from store.database.ledger import Subtotal
from store.model.results import as_time

SLOT = 15 * 60 * 10**6
"""Prices change only on the quarter hour, so they are the same throughout a slot of this many microseconds."""


class PriceList:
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
        if model is None or not isinstance(model.prices, list) or spent.first_at // SLOT == spent.last_at // SLOT:
            return False
        if any(hasattr(one.constraint, "start_time") for one in model.prices):
            return True
        return model.get_prices(as_time(spent.first_at)) is not model.get_prices(as_time(spent.last_at))

    def cost(self, spent: Subtotal) -> float | None:
        """In dollars, or ``None`` for a model that the list lacks.

        The library's own function prices one request. Given a sum, it would charge the rate for very long inputs.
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
    return [one.prices for one in model.prices] if isinstance(model.prices, list) else [model.prices]


def _spellings(name: str) -> list[tuple[str | None, str]]:
    """The providers and models that a name may stand for, the likeliest first."""
    found: list[tuple[str | None, str]] = [(None, name.removeprefix("models/"))]
    if prefixed := re.fullmatch(r"([\w-]+)[/:](.+)", name):
        found.append((prefixed[1], prefixed[2]))
    if re.match(r"[a-z-]+\.[a-z]", name):  # Bedrock puts the region and the maker first.
        found.append(("aws", name))
    return found


def price_list() -> PriceList | None:
    """``None`` without the extra ``prices``."""
    try:
        from genai_prices.data_snapshot import get_snapshot
    except ImportError:
        return None
    return PriceList(get_snapshot())
