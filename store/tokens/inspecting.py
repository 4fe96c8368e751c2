"""What a file is, by its bytes. It is worked out when the file is first counted, and remembered after that."""

import io
import logging
from typing import NamedTuple

PDF = "application/pdf"
_IMAGE_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")
_MOST_REMEMBERED = 4096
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
    pages: int | None = None
    seconds: float | None = None


_remembered: dict[tuple[int, int], FileFacts] = {}


def inspected(data: bytes) -> FileFacts:
    if (facts := _remembered.get(_key(data))) is None:
        remember(data, facts := _facts(data))
    return facts


def remember(data: bytes, facts: FileFacts) -> None:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[_key(data)] = facts


def _key(data: bytes) -> tuple[int, int]:
    """A cache key that holds no reference to the bytes, so that they can be freed."""
    return len(data), hash(data)


def _facts(data: bytes) -> FileFacts:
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
    return FileFacts(kind, None, size)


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
        found = TinyTag.get(file_obj=io.BytesIO(data), tags=False)
    except Exception:
        return None
    # A file that was written as a stream claims the longest possible duration, so cap that by the file's size.
    return found.duration and min(found.duration, len(data) * 8 / 1000 / max(found.bitrate or 0, _LEAST_KILOBITS))
