"""JSON values as tools really return them: with NaN, lone surrogates and integers of any size."""

import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from store.errors import InvalidMessage, LimitExceeded
from store.model.integers import from_digits, to_digits

Json = dict[str, Any]

MAX_PART_BYTES = 64 * 2**20
MAX_DEPTH = 128

# Python's JSON parser refuses an integer of more than 4,300 digits.
_HUGE = 10**4000
_CHUNK = 2**20
LONG_ESCAPES = bytes(set(range(32)) - set(b"\b\t\n\f\r"))
"""The control characters that take six bytes in JSON."""
_FIXED_SIZE = (bool, float, type(None))
_SURROGATE = re.compile("[\ud800-\udfff]")
# A JSON parser would join a high surrogate and the low one after it, so such a high one gets an escape of our own.
_JOINABLE = re.compile("[\ud800-\udbff](?=[\udc00-\udfff])")
_OWN_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*+(\\U[0-9a-f]{4})")
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_encode_scalar = json.JSONEncoder(ensure_ascii=False, default=msgspec.to_builtins).encode


def too_large(where: str) -> LimitExceeded:
    return LimitExceeded(
        f"{where} is larger than the limit of {MAX_PART_BYTES >> 20} MiB for a part. "
        "Keep the content elsewhere and store a FileData or a Resource that points to it."
    )


def utf8_size(text: str) -> int:
    """The size of ``text`` in UTF-8, without a copy of a large one."""
    if text.isascii() or len(text) > MAX_PART_BYTES:
        return len(text)
    return sum(len(text[at : at + _CHUNK].encode("utf-8", "surrogatepass")) for at in range(0, len(text), _CHUNK))


def escaped_size(text: str) -> int:
    """`utf8_size`, but with six bytes for each control character or lone surrogate that JSON writes in six."""
    length = len(text)
    if length > MAX_PART_BYTES or (length < 64 and text.isascii() and text.isprintable()):
        return length
    if length > _CHUNK:
        return sum(escaped_size(text[at : at + _CHUNK]) for at in range(0, length, _CHUNK))
    data = text.encode("utf-8", "backslashreplace")
    return 6 * len(data) - 5 * len(data.translate(None, LONG_ESCAPES))


def plain(value: Any, where: str) -> tuple[Any, int]:
    """Return ``value`` in its JSON form, with its approximate size in bytes. An error calls the value ``where``.

    Text inside a list or an object counts with its escapes, since it is stored, counted and sent as JSON.
    """
    if type(value) is str:
        return value, utf8_size(value)
    form, size, _ = _plain(value, where, 0, {})
    return form, size


def flat_copy(value: Any) -> dict[str, Any] | None:
    """A copy of a small object whose values are plain and not nested; ``None`` for anything else."""
    if type(value) is not dict or len(value) > 32:
        return None
    for key, item in value.items():
        kind = type(item)
        small = len(item) < 2**16 if kind is str else kind in _FIXED_SIZE or (kind is int and item.bit_length() < 99)
        if not small or type(key) is not str or len(key) > 2**10:
            return None
    return value.copy()


_Walked = tuple[Any, int, int]  # JSON form, size, levels of nesting


def _plain(value: Any, where: str, depth: int, seen: dict[int, tuple[Any, _Walked]]) -> _Walked:
    kind = type(value)
    if kind is str:
        return value, escaped_size(value) + 2, 0
    if kind is int:
        return value, value.bit_length() // 4 + 1, 0
    if value is None or kind is bool or kind is float:
        return value, 4, 0
    # A container that is referred to many times is walked once, so that a small value that would expand to
    # gigabytes is refused at once. `seen` holds on to the value, or its id could be given out again.
    known = seen.get(id(value))
    if known is not None:
        walked = known[1]
    elif depth > MAX_DEPTH:
        raise _too_deep(where)
    elif kind is dict or kind is list:
        walked = _container(value, where, depth, seen)
    else:
        walked = _plain(_json_form(value, where), where, depth, seen)
    seen[id(value)] = value, walked
    if depth + walked[2] > MAX_DEPTH:
        raise _too_deep(where)
    return walked


def _container(value: Any, where: str, depth: int, seen: dict[int, tuple[Any, _Walked]]) -> _Walked:
    if 2 * len(value) > MAX_PART_BYTES:
        raise too_large(where)
    is_object = type(value) is dict
    size, levels, items = 2, 0, []
    for item in value.values() if is_object else value:
        form, item_size, item_levels = _plain(item, where, depth + 1, seen)
        items.append(form)
        size += item_size + 1
        if item_levels > levels:
            levels = item_levels
        if size > MAX_PART_BYTES:
            raise too_large(where)
    if not is_object:
        return items, size, levels + 1
    keys = [key if type(key) is str else _key(key, where) for key in value]
    form = dict(zip(keys, items, strict=True))
    if len(form) < len(items):
        raise InvalidMessage(f"{where} has two keys that are the same in JSON, such as 1 and '1'. Rename one.")
    size += escaped_size("".join(keys)) if sum(map(len, keys)) < _CHUNK else sum(map(escaped_size, keys))
    if size > MAX_PART_BYTES:
        raise too_large(where)
    return form, size, levels + 1


def _key(key: Any, where: str) -> str:
    form = plain(key, where)[0]
    if isinstance(form, (dict, list)):
        raise InvalidMessage(f"{where} has a key of type {type(key).__name__}, which JSON cannot hold. Use text keys.")
    return form if isinstance(form, str) else dumps(form)


def _json_form(value: Any, where: str) -> Any:
    """Take one step from an object towards JSON."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    if isinstance(value, (bytes, bytearray, memoryview)) and len(value) > MAX_PART_BYTES:
        raise too_large(where)
    try:
        return msgspec.to_builtins(value, enc_hook=_unknown_type)
    except RecursionError:
        raise _too_deep(where) from None
    except (TypeError, ValueError) as error:
        raise InvalidMessage(
            f"{where} holds a value of type {type(value).__name__}, which has no JSON form. Convert it first."
        ) from error


def _unknown_type(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json")
    raise TypeError(type(value).__name__)


def _too_deep(where: str) -> LimitExceeded:
    return LimitExceeded(
        f"{where} is nested deeper than the limit of {MAX_DEPTH} levels, or contains itself. Store it as text."
    )


def dumps(value: Any) -> str:
    """Compact JSON of a plain value, from which `loads` gives back an equal one. It always encodes as UTF-8."""
    try:
        data: bytes | bytearray = _encode(value)
        # msgspec writes NaN and the infinities as null.
        if b"null" not in data or is_strict(value):
            return data.decode()
    except ValueError:
        pass
    data = bytearray()
    _write(value, data)
    return data.decode()


def _write(value: Any, out: bytearray) -> None:
    """Write what msgspec cannot. All of it goes into one buffer, so that nesting copies nothing."""
    if isinstance(value, str):
        _write_text(value, out)
    elif isinstance(value, dict):
        out += b"{"
        for number, (key, item) in enumerate(value.items()):
            out += b"," if number else b""
            _write(key, out)
            out += b":"
            _write(item, out)
        out += b"}"
    elif isinstance(value, list):
        out += b"["
        for number, item in enumerate(value):
            out += b"," if number else b""
            _write(item, out)
        out += b"]"
    else:
        out += (to_digits(value) if type(value) is int else _encode_scalar(value)).encode()


def _write_text(text: str, out: bytearray) -> None:
    def write(start: int, stop: int) -> None:
        for at in range(start, stop, _CHUNK):
            out.extend(_encode_scalar(text[at : min(stop, at + _CHUNK)])[1:-1].encode("utf-8", "backslashreplace"))

    out += b'"'
    written = 0
    for half in () if text.isascii() else _JOINABLE.finditer(text):
        write(written, half.start())
        out += b"\\U%04x" % ord(half[0])
        written = half.end()
    write(written, len(text))
    out += b'"'


def loads(text: str) -> Any:
    """The reverse of `dumps`. Raises ``ValueError`` for what is not JSON."""
    try:
        return _decode(text)
    except ValueError:
        pass
    return json.loads(_without_own_escapes(text) if "\\U" in text else text, parse_int=from_digits)


def _without_own_escapes(text: str) -> str:
    # Unlike re.sub, this holds no list of all the pieces.
    out, copied_up_to = io.StringIO(), 0
    for escape in _OWN_ESCAPE.finditer(text):
        out.write(text[copied_up_to : escape.start(1)] + chr(int(escape[1][2:], 16)))
        copied_up_to = escape.end()
    out.write(text[copied_up_to:])
    return out.getvalue()


def is_strict(value: Any) -> bool:
    """Whether every JSON parser takes ``value``: a plain value, a part or a message."""
    if isinstance(value, str):
        return value.isascii() or not _SURROGATE.search(value)
    if isinstance(value, dict):
        return all(map(is_strict, value)) and all(map(is_strict, value.values()))
    if isinstance(value, list):
        return all(map(is_strict, value))
    if isinstance(value, msgspec.Struct):
        return all(map(is_strict, filter(None, msgspec.structs.astuple(value))))
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, int) or -_HUGE < value < _HUGE


def strict(value: Any) -> Any:
    """A copy of ``value`` that `is_strict`: U+FFFD for half a character, and text for a number that JSON lacks."""
    if isinstance(value, str):
        return value if is_strict(value) else _whole_characters(value)
    if isinstance(value, dict):
        return {strict(key): strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return type(value)(**{name: strict(getattr(value, name)) for name in value.__struct_fields__})
    return value if is_strict(value) else dumps(value)


def _whole_characters(text: str) -> str:
    if _JOINABLE.search(text):
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    # With no halves to join, this gives the same result several times quicker.
    return "".join(_SURROGATE.sub("\ufffd", text[at : at + _CHUNK]) for at in range(0, len(text), _CHUNK))


def copied(value: Any) -> Any:
    """A deep copy of a plain value, a part or a message."""
    if type(value) is dict:
        return {key: item if type(item) is str else copied(item) for key, item in value.items()}
    if type(value) is list:
        return [item if type(item) is str else copied(item) for item in value]
    if isinstance(value, msgspec.Struct):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        return msgspec.structs.replace(
            value, **{name: copied(v) for name, v in fields.items() if type(v) in (dict, list)}
        )
    return value


def as_text(value: Any) -> str:
    """A string as it is, and any other plain value as JSON."""
    return value if isinstance(value, str) else dumps(value)


def is_storable(text: str) -> bool:
    """Whether both databases take ``text`` in a text column."""
    return "\0" not in text and (text.isascii() or is_strict(text))


# Reading another program's JSON, in which any value may have the wrong type.


def is_text(*values: Any) -> bool:
    return all(isinstance(value, str) for value in values)


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def field(holder: Any, key: str) -> Json:
    """The object under ``key``; an empty one for anything else."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    """The objects in a list; none for anything else."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def present(native: Json, *unwanted: str) -> Json:
    """``native`` less its nulls and the ``unwanted`` keys."""
    return {key: value for key, value in native.items() if value is not None and key not in unwanted}
