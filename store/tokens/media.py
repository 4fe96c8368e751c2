"""The tokens in a file, by each provider's published formula. The length of its base64 says nothing."""

import functools
import io
import logging
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from store.tokens.text import text_tokens

T = TypeVar("T")

# Allowances for what cannot be measured: a file at a URL, sound, film, or bytes that do not parse.
UNKNOWN_IMAGE = (1024, 1024)
UNKNOWN_PAGES = 3
AUDIO_TOKENS = 2_000
VIDEO_TOKENS = 18_000

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")

# A damaged PDF is an ordinary input here, and not worth a warning on the host's standard error.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def _openai_image(width: int, height: int) -> int:
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * math.ceil(max(1, round(width * scale)) / 512) * math.ceil(max(1, round(height * scale)) / 512)


def _anthropic_image(width: int, height: int) -> int:
    scale = min(1, 1568 / max(width, height))
    return min(1600, math.ceil(width * scale * height * scale / 750))


def _gemini_image(width: int, height: int) -> int:
    if max(width, height) <= 384:
        return 258
    scale = min(1, 3072 / max(width, height))
    tile = min(768, max(256, min(width, height) * scale // 1.5))
    return 258 * math.ceil(width * scale / tile) * math.ceil(height * scale / tile)


class _Prices(NamedTuple):
    image: Callable[[int, int], int]
    page: int


_OPENAI = _Prices(_openai_image, 800)
_PRICES = {"anthropic": _Prices(_anthropic_image, 1_900), "gemini": _Prices(_gemini_image, 560)}


def is_text_type(mime_type: str | None) -> bool:
    return (mime_type or "").lower().startswith(_TEXT_TYPES)


def media_tokens(mime_type: str | None, data: bytes | None, format: str = "anda") -> int:
    """``data`` is ``None`` for a file that is kept elsewhere. Formats of no provider are priced as OpenAI's."""
    prices = _PRICES.get(format, _OPENAI)
    kind = (mime_type or "").lower()
    if kind.startswith("image/"):
        return prices.image(*((image_size(data) if data else None) or UNKNOWN_IMAGE))
    if kind.startswith("audio/"):
        return AUDIO_TOKENS
    if kind.startswith("video/"):
        return VIDEO_TOKENS
    if data is not None and is_text_type(kind):
        return text_tokens(data.decode("utf-8", "replace"))
    return prices.page * ((_pages(data) if data and kind.startswith("application/pdf") else None) or UNKNOWN_PAGES)


def _remembered(measure: Callable[[bytes], T]) -> Callable[[bytes], T | None]:
    """Keep recent results, without keeping the files alive. A file that does not parse gives ``None``."""
    results: dict[tuple[int, int], T | None] = {}

    @functools.wraps(measure)
    def remembering(data: bytes) -> T | None:
        key = len(data), hash(data)
        try:
            return results[key]
        except KeyError:
            pass
        try:
            result = measure(data)
        except Exception:  # On damaged files, both parsers raise errors of every kind.
            result = None
        if len(results) >= 4096:
            results.clear()
        results[key] = result
        return result

    return remembering


@_remembered
def image_size(data: bytes) -> tuple[int, int]:
    """Width and height, from the header alone."""
    from PIL import Image

    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP", "BMP")) as image:
        return max(1, image.width), max(1, image.height)


@_remembered
def _pages(data: bytes) -> int:
    from pypdf import PdfReader

    return len(PdfReader(io.BytesIO(data)).pages)
