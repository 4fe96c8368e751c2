"""How Claude models count, and which of them bind their thinking."""

import math
import re
from functools import partial

from store.model.rates import Rates
from store.tokens.media import MediaRates

# A date can follow the version, so a minor version is a single digit.
_UNBOUND = re.compile(r"claude-(3|(opus|sonnet|haiku)-4|((opus|sonnet|fable|mythos)-5|mythos-5[-.]1)(?![-.]?\d(?!\d)))")


def binds_thinking(model: str) -> bool:
    """Whether ``model`` refuses its own thinking once the history before that has changed."""
    return "claude" in model and not _UNBOUND.search(model)


_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?")


def _image_tokens(longest_side: int, most: int, width: int, height: int) -> int:
    scale = min(1, longest_side / max(width, height))
    return min(most, math.ceil(width * scale * height * scale / 750))


USUAL_RATES = Rates(1.15, request=4, message=4, call=30, media=MediaRates(partial(_image_tokens, 1568, 1600), 1_900))
_NEWER_RATES = Rates(1.4, request=4, message=4, call=20, media=MediaRates(partial(_image_tokens, 2576, 4784), 2_200))


def _version(model: str | None) -> tuple[int, int] | None:
    found = _VERSION.search(model or "")
    return (int(found[1]), int(found[2] or 0)) if found else None


def rates_of(model: str | None) -> Rates:
    """Claude 4.7 brought a tokenizer that makes more tokens of the same text, and larger images."""
    version = _version(model)
    return _NEWER_RATES if version and version >= (4, 7) else USUAL_RATES


def tool_prompt(model: str | None) -> int:
    """The tokens of the instructions that Anthropic adds to a request that has tools. Other servers add none."""
    if model is not None and "claude" not in model.lower():
        return 0
    version = _version(model) or (4, 5)
    return 315 if version < (4, 5) else 495 if version < (4, 7) else 400


def counts_earlier_thinking(model: str | None) -> bool:
    version = _version(model)
    return version is None or version >= ((4, 5) if "opus" in (model or "") else (4, 6))
