"""How Gemini models count."""

import math
import re
from typing import Any

from store.formats.counting import as_signatures
from store.formats.extras import note
from store.model.rates import Rates
from store.model.window import SentMessage
from store.tokens.media import MediaRates

_VERSION = re.compile(r"gemini-(\d)")
_SIGNATURE_CHARACTERS_A_TOKEN = 6
_AROUND_A_TOOL = 12


def _tiled_image(width: int, height: int) -> int:
    if max(width, height) <= 384:
        return 258
    scale = min(1, 3072 / max(width, height))
    tile = min(768, max(256, min(width, height) * scale // 1.5))
    return 258 * math.ceil(width * scale / tile) * math.ceil(height * scale / tile)


USUAL_RATES = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=560))
_BEFORE_3 = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=258))
_FROM_3 = Rates(text=1.12, message=1, media=MediaRates(lambda width, height: 1_100, page=540, video_second=100))


def _version(model: str | None) -> int | None:
    found = _VERSION.search(model or "")
    return int(found[1]) if found else None


def rates_of(model: str | None) -> Rates:
    version = _version(model)
    return USUAL_RATES if version is None else _BEFORE_3 if version < 3 else _FROM_3


def tools_cost(tools: list[Any], as_json: int, model: str | None) -> int:
    """From Gemini 3 on, definitions cost about what their JSON does."""
    if (_version(model) or 3) >= 3:
        return as_json
    return min(as_json, round(as_signatures(tools) * USUAL_RATES.text) + _AROUND_A_TOOL * len(tools))


def signed_thoughts(sent: list[SentMessage]) -> int:
    """A signature holds the thinking that led to its part, and Google often counts that again."""
    replies = (one.message for one in sent if one.message.role == "assistant")
    signatures = (note(part, "thoughtSignature") for reply in replies for part in reply.content)
    return sum(len(one) // _SIGNATURE_CHARACTERS_A_TOKEN for one in signatures if isinstance(one, str))
