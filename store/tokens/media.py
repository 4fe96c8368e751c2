"""The tokens in a file, from its pixels, its pages or its duration. The length of its base64 says nothing."""

import math
from collections.abc import Callable
from typing import NamedTuple

from store.tokens.inspecting import FileFacts, inspected
from store.tokens.text import text_tokens

# Allowances for what cannot be measured: a file at a URL, or bytes that do not parse.
UNKNOWN_IMAGE = (1024, 1024)
UNKNOWN_PAGES = 3
AUDIO_TOKENS = 2_000
VIDEO_TOKENS = 18_000

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def tiled_image(width: int, height: int) -> int:
    """85 tokens, and 170 for each square of 512 pixels once the image has been scaled down."""
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 85 + 170 * math.ceil(max(1, round(width * scale)) / 512) * math.ceil(max(1, round(height * scale)) / 512)


class MediaRates(NamedTuple):
    image: Callable[[int, int], int] = tiled_image
    """The tokens of an image, from its width and height."""
    page: int = 800
    audio_second: int = 32
    video_second: int = 300


_USUAL_RATES = MediaRates()


def is_text_type(mime_type: str | None) -> bool:
    return (mime_type or "").lower().startswith(_TEXT_TYPES)


def media_tokens(mime_type: str | None, data: bytes | None, rates: MediaRates = _USUAL_RATES) -> int:
    """``data`` is ``None`` for a file that is kept elsewhere."""
    kind = (mime_type or "").lower()
    if data is not None and is_text_type(kind):
        return text_tokens(data.decode("utf-8", "replace"))
    facts = inspected(data) if data else FileFacts()
    if facts.size or (kind.startswith("image/") and not facts.pages):
        return rates.image(*(facts.size or UNKNOWN_IMAGE))
    if kind.startswith("audio/"):
        return math.ceil(facts.seconds * rates.audio_second) if facts.seconds else AUDIO_TOKENS
    if kind.startswith("video/"):
        return math.ceil(facts.seconds * rates.video_second) if facts.seconds else VIDEO_TOKENS
    return rates.page * (facts.pages or UNKNOWN_PAGES)


def image_size(data: bytes) -> tuple[int, int] | None:
    return inspected(data).size
