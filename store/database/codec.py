"""Parts and names as column values, and back."""

import hashlib
import io
from typing import Any

import msgspec

from store.model.json import (
    LONG_ESCAPES,
    MAX_PART_BYTES,
    dumps,
    escaped_size,
    is_strict,
    loads,
    strict,
    too_large,
    utf8_size,
)
from store.model.parts import (
    BYTES_KEYS,
    FIELDS,
    HOLDS_PARTS,
    PART_TYPES,
    Action,
    InlineData,
    Part,
    ToolOutput,
    output_parts,
)

_LONGEST_LABEL = 128
_DIGEST_PREFIX = "sha256:"
_TEXTS_IN_DATA = "textsInData"
_LONG_TEXT = 2**20
_BLANKED = bytes.maketrans(LONG_ESCAPES, b" " * len(LONG_ESCAPES))
_encode = msgspec.json.Encoder().encode
decode_simple_part = msgspec.json.Decoder(Part).decode
"""For a part that has neither ``exact_json`` nor ``data``."""


def is_storable(text: str) -> bool:
    """Whether both databases take ``text`` in a text column."""
    return "\0" not in text and (text.isascii() or is_strict(text))


def encode_text(text: str) -> str:
    """``text`` itself, or as a JSON string where a text column could not hold it."""
    return text if text.isidentifier() or (text[:1] != '"' and is_storable(text)) else dumps(within_limit(text))


def within_limit(value: Any) -> Any:
    """Refuses text that would pass the limit once it is written as JSON."""
    if type(value) is str and len(value) > _LONG_TEXT and escaped_size(value) > MAX_PART_BYTES:
        raise too_large("A title, a summary or a field of a message, with its control characters escaped,")
    return value


def decode_text(column: str) -> str:
    return loads(column) if column[:1] == '"' else column


def label(text: str) -> str:
    """A call id or a tool's name as it is indexed: itself, or its digest where an index could not hold it."""
    if len(text) <= _LONGEST_LABEL and is_storable(text) and not text.startswith(_DIGEST_PREFIX):
        return text
    return _DIGEST_PREFIX + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def encode_part(part: Part) -> tuple[str, str | None, bytes | None]:
    """``body``, which any SQL JSON function takes; ``exact_json``, if that changed something; and ``data``."""
    held = output_parts(part) if type(part) is ToolOutput else None
    swells = _swells([part, *held] if held else [part])
    if not (swells or held or type(part) is InlineData or type(part) is Action) and (body := _simple_body(part)):
        return body, None, None
    blobs: list[bytes] = []
    value = _to_json(part, blobs, texts_in_data=swells)
    exact = dumps(value)
    if swells:
        body = dumps(strict(_to_json(_blanked(part), [])))
    else:
        body = exact if is_strict(value) else dumps(strict(value))
    if "\\u0000" in body:
        body = body.replace("\\\\", "\0").replace("\\u0000", "\ufffd").replace("\0", "\\\\")
    return body, None if body == exact else exact, b"".join(blobs)


def _simple_body(part: Part) -> str | None:
    try:
        body = _encode(part).decode()
    except ValueError:
        return None
    # msgspec writes NaN as null, and PostgreSQL's JSON refuses NUL.
    return body if "\\u0000" not in body and ("null" not in body or is_strict(part)) else None


def _swells(parts: list[Part]) -> bool:
    """Whether their text is long, and escapes would make it half as large again, as they do to a binary file."""
    texts, length = [], 0
    for part in parts:
        for field in msgspec.structs.astuple(part):
            if type(field) is str:
                texts.append(field)
                length += len(field)
    return length > _LONG_TEXT and 2 * sum(map(escaped_size, texts)) > 3 * sum(map(utf8_size, texts))


def _blanked(part: Part) -> Part:
    """A stand-in whose text needs no long escapes, and still has its words for the search index."""
    changes: dict[str, Any] = {
        name: field.encode("utf-8", "replace").translate(_BLANKED).decode()
        for name, field in msgspec.structs.asdict(part).items()
        if type(field) is str
    }
    if type(part) is ToolOutput and (held := output_parts(part)):
        changes["output"] = list(map(_blanked, held))
    return msgspec.structs.replace(part, **changes)


def _to_json(part: Part, blobs: list[bytes], *, texts_in_data: bool = False) -> dict[str, Any]:
    """Bytes go to ``blobs``, and their length stands in their place. With ``texts_in_data``, text goes there too."""
    value: dict[str, Any] = {"type": type(part).__name__}
    for name, key, required in FIELDS[type(part)]:
        field = getattr(part, name)
        if texts_in_data and type(field) is str:
            value.setdefault(_TEXTS_IN_DATA, []).append(key)
            field = field.encode("utf-8", "surrogatepass")
        if type(field) is bytes:
            blobs.append(field)
            field = len(field)
        if required or field is not None:
            value[key] = field
    if type(part) is ToolOutput and (held := output_parts(part)):
        value["output"] = [_to_json(inner, blobs, texts_in_data=texts_in_data) for inner in held]
        value[HOLDS_PARTS] = True
    return value


def decode_part(body: str, exact_json: str | None, data: bytes | None) -> Part:
    """Raises one of `DECODING_ERRORS` for a damaged row."""
    if data is None and exact_json is None:
        part: Part = decode_simple_part(body)
        return part
    return _from_json(loads(exact_json or body), io.BytesIO(data or b""))


DECODING_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


def _from_json(value: dict[str, Any], blobs: io.BytesIO) -> Part:
    kind = PART_TYPES[value["type"]]
    texts, bytes_key = value.get(_TEXTS_IN_DATA, ()), BYTES_KEYS.get(value["type"])
    fields: dict[str, Any] = {}
    for name, key, _ in FIELDS[kind]:
        if key in texts:
            fields[name] = _read(blobs, value[key]).decode("utf-8", "surrogatepass")
        elif key in value:
            fields[name] = _read(blobs, value[key]) if key == bytes_key else value[key]
    if value.get(HOLDS_PARTS):
        fields["output"] = [_from_json(inner, blobs) for inner in value["output"]]
    return kind(**fields)


def _read(blobs: io.BytesIO, length: int) -> bytes:
    data = blobs.read(length)
    if len(data) != length:
        raise ValueError("the bytes are cut short")
    return data
