"""Files as providers spell them: base64, data URLs and addresses."""

import base64
import mimetypes
import re
from typing import Any

from store.formats.extras import Json, note
from store.model.parts import FileData, InlineData
from store.tokens.media import PDF as PDF

IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")

_DATA_URL = re.compile(r"data:([^,]{0,255}?);base64,")
_LINE = re.compile(r"[^\r\n]*+(\r?\n)")
_TYPES = mimetypes.MimeTypes()  # Python's own table, so that every machine guesses alike.
_TYPES.add_type("image/webp", ".webp")
# Only Gemini can read what was uploaded to it, although the address looks public.
_PRIVATE = "https://generativelanguage.googleapis.com/"


def read_base64(mime_type: Any, text: Any) -> InlineData | None:
    if not isinstance(mime_type, str) or not isinstance(text, str):
        return None
    notes: Json = {}
    letters = text
    if line := _LINE.match(text):
        notes["$lines"] = [line.start(1), line[1], text.endswith("\n")]
        letters = text.replace(line[1], "")
    if "-" in letters or "_" in letters:
        notes["$urlsafe"] = True
    if len(letters) % 4:
        notes["$unpadded"] = True
    try:
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_" if "$urlsafe" in notes else None)
    except ValueError:
        return None
    return InlineData(mime_type, data, extra=notes or None)


def write_base64(file: InlineData) -> str:
    text = base64.b64encode(file.data, b"-_" if note(file, "$urlsafe") else None).decode()
    if note(file, "$unpadded"):
        text = text.rstrip("=")
    match note(file, "$lines"):
        case [int(width), str(end), closed] if width > 0:
            return end.join(text[at : at + width] for at in range(0, len(text), width)) + (end if closed else "")
    return text


def read_url(url: Any, otherwise: str | None = None) -> FileData | InlineData | None:
    """A data URL as its bytes, and any other as an address whose type is guessed, or is ``otherwise``."""
    if not isinstance(url, str):
        return None
    if found := _DATA_URL.match(url):
        return read_base64(found[1], url[found.end() :])
    guess = guess_type(re.split("[?#]", url, maxsplit=1)[0])
    fits = guess and (otherwise is None or guess.split("/")[0] == otherwise.split("/")[0])
    return FileData(url, guess if fits else otherwise)


def guess_type(name: Any) -> str | None:
    return _TYPES.types_map[True].get("." + name.rpartition(".")[2].lower()) if isinstance(name, str) else None


def write_url(file: FileData | InlineData) -> str:
    return file.file_uri if isinstance(file, FileData) else f"data:{file.mime_type};base64,{write_base64(file)}"


def is_image(file: FileData | InlineData) -> bool:
    return (file.mime_type or "").startswith("image/")


def is_public(file: FileData) -> bool:
    return file.file_uri.startswith(("https://", "http://")) and not file.file_uri.startswith(_PRIVATE)


def is_common_image(file: FileData | InlineData) -> bool:
    """Whether OpenAI and Anthropic can both show ``file`` to a model."""
    if isinstance(file, FileData):
        return is_public(file) and file.mime_type in (*IMAGE_TYPES, "image/*")
    return file.mime_type in IMAGE_TYPES and bool(file.data)


def is_pdf(file: FileData | InlineData) -> bool:
    return file.mime_type == PDF and (is_public(file) if isinstance(file, FileData) else bool(file.data))
