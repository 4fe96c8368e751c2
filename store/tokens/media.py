"""What a file is, by its bytes, and its tokens, by its pixels, its pages or its duration."""

import io
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

PDF = "application/pdf"
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")
_LEAST_KILOBITS = 2
"""The lowest bit rate to assume, in kilobits a second. No encoder in common use goes lower."""

# A damaged PDF is an ordinary input here, and not worth a warning on the host's standard error.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


class FileFacts(NamedTuple):
    mime_type: str | None = None
    """``None`` for bytes of no known kind."""
    fault: str | None = None
    """Why no provider could open the file."""
    size: tuple[int, int] | None = None
    """An image's width and height."""
    pages: int | None = None
    seconds: float | None = None


def inspect_file(data: bytes) -> FileFacts:
    """This parses the file, which is slow. For a part, use `facts_of`, which does so only once."""
    import filetype  # This and the parsers are slow to import, and many conversations have no files.

    # PDF readers allow some stray bytes before the header.
    kind: str | None = filetype.guess_mime(data) or (PDF if b"%PDF-" in data[:1024] else None)
    if kind == PDF:
        return _pdf(data)
    if kind == "image/apng":
        kind = "image/png"
    if kind and kind.removeprefix("image/").upper() in _IMAGE_FORMATS:
        return _image(kind, data)
    return FileFacts(kind, seconds=_seconds(data) if kind and kind.startswith(("audio/", "video/")) else None)


def _image(kind: str, data: bytes) -> FileFacts:
    from PIL import Image

    size = None
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            size = max(1, image.width), max(1, image.height)
            if image.format == "PNG":  # Its checksums show damage far sooner than decoding it would.
                image.verify()
            else:
                image.draft("L", (1, 1))
                image.load()
    except Exception:  # On damaged files, the parsers raise errors of every kind.
        return FileFacts(kind, "is damaged", size)
    return FileFacts(kind, size=size)


def _pdf(data: bytes) -> FileFacts:
    from pypdf import PdfReader
    from pypdf.errors import DependencyError, FileNotDecryptedError

    try:
        pages = len(PdfReader(io.BytesIO(data)).pages)
    except (DependencyError, FileNotDecryptedError):  # The first is raised for a cipher that needs another package.
        return FileFacts(PDF, "is locked by a password")
    except Exception:
        pages = 0
    return FileFacts(PDF, pages=pages) if pages else FileFacts(PDF, "is damaged")


def _seconds(data: bytes) -> float | None:
    from tinytag import TinyTag

    try:
        tag = TinyTag.get(file_obj=io.BytesIO(data), tags=False)
    except Exception:
        return None
    # A file that was written as a stream claims the longest possible duration, so cap that by the file's size.
    return tag.duration and min(tag.duration, len(data) * 8 / 1000 / max(tag.bitrate or 0, _LEAST_KILOBITS))


# Allowances for what cannot be measured: a file at a URL, or bytes that do not parse.
UNKNOWN_IMAGE = (1024, 1024)
UNKNOWN_PAGES = 3
AUDIO_TOKENS = 2_000
VIDEO_TOKENS = 18_000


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


def media_tokens(mime_type: str | None, facts: FileFacts, rates: MediaRates) -> int:
    """The tokens of a file that is not text."""
    kind = (mime_type or "").lower()
    if facts.size or (kind.startswith("image/") and not facts.pages):
        return rates.image(*(facts.size or UNKNOWN_IMAGE))
    if kind.startswith("audio/"):
        return math.ceil(facts.seconds * rates.audio_second) if facts.seconds else AUDIO_TOKENS
    if kind.startswith("video/"):
        return math.ceil(facts.seconds * rates.video_second) if facts.seconds else VIDEO_TOKENS
    return rates.page * (facts.pages or UNKNOWN_PAGES)
