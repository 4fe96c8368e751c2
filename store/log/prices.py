"""What requests cost in dollars."""

import re
from contextlib import suppress
from typing import Any

from store.model.message import Usage
from store.model.results import as_time

SLOT = 15 * 60 * 10**6
"""Prices change only on the quarter hour, so they are the same throughout a slot of this many microseconds."""
DECIMALS = 10  # Finer than any price, and coarse enough to hide the noise of adding floats.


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

    def changes_between(self, name: str, first_at: int, last_at: int) -> bool:
        """Whether a model's price may differ between these times, by their date or their time of day."""
        model = self._model(name)
        if model is None or not isinstance(model.prices, list) or first_at // SLOT == last_at // SLOT:
            return False
        if any(hasattr(dated.constraint, "start_time") for dated in model.prices):
            return True
        return model.get_prices(as_time(first_at)) is not model.get_prices(as_time(last_at))

    def cost(
        self, name: str | None, usage: Usage, at: int, *, requests: int = 1, largest_input: int | None = None
    ) -> float | None:
        """Of one request, or of the sum of several in one band. It is ``None`` for a model that the list lacks.

        The library's own function prices one request. Given a sum, it would charge the rate for very long inputs.
        """
        if (model := self._model(name)) is None:
            return None
        prices = vars(model.get_prices(as_time(at)))
        size = usage.input_tokens if largest_input is None else largest_input

        def rate(unit: str, otherwise: float = 0) -> float:
            if (price := prices.get(unit)) is None:
                return otherwise
            reached = [tier.price for tier in getattr(price, "tiers", ()) if size > tier.start]
            return float(reached[-1] if reached else getattr(price, "base", price))

        # Each kind of token is part of a wider kind, and costs what that does unless it has a price of its own.
        sent, received = rate("input_mtok"), rate("output_mtok")
        read, written = rate("cache_read_mtok", sent), rate("cache_write_mtok", sent)
        millionths = (
            max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens) * sent
            + usage.cache_read_tokens * read
            + usage.cache_write_tokens * written
            + usage.cache_write_1h_tokens * (rate("cache_write_1h_mtok", written) - written)
            + usage.output_tokens * received
        )
        for medium, inputs, cached, outputs in (
            ("audio", usage.input_audio_tokens, usage.cache_audio_read_tokens, usage.output_audio_tokens),
            ("image", usage.input_image_tokens, usage.cache_image_read_tokens, usage.output_image_tokens),
            ("video", usage.input_video_tokens, 0, usage.output_video_tokens),
        ):
            if inputs or outputs:
                millionths += max(0, inputs - cached) * (rate(f"input_{medium}_mtok", sent) - sent)
                millionths += cached * (rate(f"cache_{medium}_read_mtok", read) - read)
                millionths += outputs * (rate(f"output_{medium}_mtok", received) - received)
        thousandths = requests * rate("requests_kcount") + usage.web_searches * rate("web_searches_kcount")
        return millionths / 10**6 + thousandths / 1000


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
