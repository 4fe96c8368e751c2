"""A part's JSON: Anda's own for the kinds that Anda has, with added keys that Anda passes over."""

import base64
from typing import Any, get_args

import msgspec

from store.model.parts import Action, AnyPart, InlineData, Part, Text, ToolOutput, output_parts
from store.model.principal import principal
from store.model.values import copied

PART_TYPES: dict[str, type[Part]] = {kind.__name__: kind for kind in get_args(Part)}
FIELDS = {
    kind: [
        (field.name, field.encode_name, field.required)
        for field in sorted(msgspec.structs.fields(kind), key=lambda field: field.name == "extra")
    ]
    for kind in PART_TYPES.values()
}
BYTES_KEYS = {"InlineData": "data", "Action": "signature"}
# Tells a list of parts from a tool's JSON that happens to look like one.
HOLDS_PARTS = "outputIsParts"


def part_to_json(part: Part) -> Any:
    # Write an AnyPart as its bare value, unless that would lose its ``extra`` or be read back as a typed part.
    if isinstance(part, AnyPart) and part.extra is None and _typed(part.value) is None:
        return copied(part.value)
    data: dict[str, Any] = {"type": type(part).__name__}
    for name, key, required in FIELDS[type(part)]:
        value = getattr(part, name)
        if required or value is not None:
            data[key] = "b64:" + base64.urlsafe_b64encode(value).decode() if type(value) is bytes else copied(value)
    if isinstance(part, ToolOutput) and (parts := output_parts(part)):
        data["output"] = [part_to_json(inner) for inner in parts]
        data[HOLDS_PARTS] = True
    return data


def part_from_json(value: Any) -> Part:
    """Never fails: what is no valid typed part is an `AnyPart`."""
    part = _typed(value)
    return AnyPart(value) if part is None else part


def _typed(value: Any) -> Part | None:
    if isinstance(value, str):
        return Text(value)
    tag = value.get("type") if isinstance(value, dict) else None
    if not isinstance(tag, str) or tag not in PART_TYPES:
        return None
    kind = PART_TYPES[tag]
    fields = {key: value[key] for _, key, _ in FIELDS[kind] if key in value}
    if not isinstance(fields.get("extra"), dict):
        fields.pop("extra", None)
    try:
        if (key := BYTES_KEYS.get(tag)) and fields.get(key) is not None:
            fields[key] = read_bytes(fields[key])
        part = msgspec.convert(fields, kind)
        if isinstance(part, ToolOutput):
            if value.get(HOLDS_PARTS) is True and isinstance(part.output, list):
                part = msgspec.structs.replace(part, output=[part_from_json(inner) for inner in part.output])
            if part.remote_id is not None:
                part = msgspec.structs.replace(part, remote_id=principal(part.remote_id))
        elif isinstance(part, Action) and part.recipients:
            part = msgspec.structs.replace(part, recipients=[principal(text) for text in part.recipients])
        elif isinstance(part, InlineData):
            part = msgspec.structs.replace(part, data=bytes(part.data))
    except ValueError:
        return None
    return part


def read_bytes(value: Any) -> bytes:
    """Bytes in any spelling that Anda accepts. Raises ``ValueError`` for the rest."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list) and all(type(item) is int for item in value):
        return bytes(value)
    if not isinstance(value, str):
        raise ValueError("not bytes")
    letters = value.removeprefix("b64:").rstrip("=")
    alphabet = b"-_" if "-" in letters or "_" in letters else b"+/"
    data = base64.b64decode(letters + "=" * (-len(letters) % 4), alphabet)
    # Decoders forgive mixed alphabets, white space and spare bits, and Anda does not.
    if base64.b64encode(data, alphabet).decode().rstrip("=") != letters:
        raise ValueError("not base64")
    return data
