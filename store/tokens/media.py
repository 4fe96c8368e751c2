"""The tokens in a file, from its pixels or its pages. The length of its base64 says nothing."""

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


def tiled_image(width: int, height: int) -> int:
    """85 tokens, and 170 for each square of 512 pixels once the image has been scaled down."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * math.ceil(max(1, round(width * scale)) / 512) * math.ceil(max(1, round(height * scale)) / 512)


class MediaRates(NamedTuple):
    image: Callable[[int, int], int] = tiled_image
    """The tokens of an image, from its width and height."""
    page: int = 800


_USUAL_RATES = MediaRates()


def is_text_type(mime_type: str | None) -> bool:
    return (mime_type or "").lower().startswith(_TEXT_TYPES)


def media_tokens(mime_type: str | None, data: bytes | None, rates: MediaRates = _USUAL_RATES) -> int:
    """``data`` is ``None`` for a file that is kept elsewhere."""
    kind = (mime_type or "").lower()
    if kind.startswith("image/"):
        return rates.image(*((image_size(data) if data else None) or UNKNOWN_IMAGE))
    if kind.startswith("audio/"):
        return AUDIO_TOKENS
    if kind.startswith("video/"):
        return VIDEO_TOKENS
    if data is not None and is_text_type(kind):
        return text_tokens(data.decode("utf-8", "replace"))
    return rates.page * ((_pages(data) if data and kind.startswith("application/pdf") else None) or UNKNOWN_PAGES)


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
