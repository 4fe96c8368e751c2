"""How OpenAI's models count, through either of its APIs."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from store.formats.counting import as_signatures
from store.model.rates import Rates
from store.tokens.media import MediaRates, tiled_image

_VERSION = re.compile(r"gpt-(\d)(?:\.(\d+))?")
_PATCH_SIDE, _MOST_PATCHES = 32, 1_536
_AROUND_TOOLS, _AROUND_A_TOOL = 12, 6
_TOOL_INSTRUCTIONS = 80
_BUILT_IN_TOOLS = {"image_generation": 2_200, "tool_search": 300}
"""The tokens of OpenAI's own description of each tool. The request holds only the tool's name."""

USUAL_RATES = Rates(request=3)


def version_of(model: str | None) -> tuple[int, int] | None:
    found = _VERSION.search(model or "")
    return (int(found[1]), int(found[2] or 0)) if found else None


def patches(width: int, height: int) -> int:
    return math.ceil(width / _PATCH_SIDE) * math.ceil(height / _PATCH_SIDE)


def _patched_image(tokens_a_patch: float, width: int, height: int) -> int:
    return math.ceil(min(_MOST_PATCHES, patches(width, height)) * tokens_a_patch)


def _image_of_4o_mini(width: int, height: int) -> int:
    """Its images cost as much as gpt-4o's while its tokens cost a thirty-third, so an image counts 33 times as many."""
    return round(tiled_image(width, height) * 100 / 3)


_IMAGES: dict[str, Callable[[int, int], int]] = {
    "gpt-4o-mini": _image_of_4o_mini,
    r"gpt-[\d.]+-mini": partial(_patched_image, 1.62),
    r"gpt-[\d.]+-nano": partial(_patched_image, 2.46),
    "o4-mini": partial(_patched_image, 1.72),
}


def rates_of(model: str | None) -> Rates:
    image = next((cost for pattern, cost in _IMAGES.items() if re.search(pattern, model or "")), None)
    return USUAL_RATES if image is None else Rates(request=3, media=MediaRates(image))


def tools_cost(tools: list[Any]) -> int:
    undescribed = [tool for tool in tools if isinstance(tool, dict) and "description" not in tool]
    built_in = sum(_BUILT_IN_TOOLS.get(str(tool.get("type")), 0) for tool in undescribed)
    return _AROUND_TOOLS + _AROUND_A_TOOL * len(tools) + as_signatures(tools) + built_in


def tool_prompt(model: str | None) -> int:
    """Through the Chat API, models from GPT-5 on get instructions with their tools."""
    return _TOOL_INSTRUCTIONS if (version_of(model) or (0, 0)) >= (5, 0) else 0
