"""Anda's conversions: making parts from other values, and getting values out again."""

import unicodedata
from typing import Any, TypeVar

import msgspec

from store.errors import InvalidMessage
from store.model.json import plain
from store.model.parts import AnyPart, FileData, InlineData, Part, Text, any_type, part_from_json

T = TypeVar("T")


class Attachment(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """Anda's resource record. Only ``blob``, ``uri`` and ``mime_type`` shape the part that `to_part` makes of it."""

    id: int = msgspec.field(default=0, name="_id")
    tags: list[str] = msgspec.field(default_factory=list)
    name: str = ""
    description: str | None = None
    uri: str | None = None
    mime_type: str | None = None
    blob: bytes | None = None
    size: int | None = None
    hash: bytes | None = None
    metadata: dict[str, Any] | None = None


def any_from(tag: str, value: Any) -> AnyPart:
    """Wrap ``value``. If its JSON form is an object, that gets ``tag`` as its ``type``."""
    form = plain(value, "The value")[0]
    return AnyPart({**form, "type": tag} if isinstance(form, dict) else form)


def any_into(part: Part, tag: str, cls: type[T]) -> T:
    """Decode an `AnyPart` whose ``type`` is ``tag`` as ``cls``. Raises `InvalidMessage` for any other part."""
    if not isinstance(part, AnyPart) or any_type(part) != tag:
        raise InvalidMessage(f"This {type(part).__name__} is not an AnyPart of type {tag!r}. Check the part first.")
    try:
        return msgspec.convert(part.value, cls)
    except msgspec.ValidationError as error:
        raise InvalidMessage(f"The {tag!r} part lacks a field of {cls!r}, or has one of another type.") from error


def to_part(value: Any) -> Part:
    """Make a part of a string, a JSON value (read as Anda reads it) or an `Attachment`."""
    if isinstance(value, Part):
        return value
    if isinstance(value, Attachment):
        return _part_of_attachment(value)
    return part_from_json(plain(value, "The value")[0])


def _part_of_attachment(attachment: Attachment) -> Part:
    if attachment.blob:
        if (text := _as_text(attachment.blob)) is not None:
            return Text(text)
        import filetype  # Slow to import, and seldom needed.

        mime_type = attachment.mime_type or filetype.guess_mime(attachment.blob) or "application/octet-stream"
        return InlineData(mime_type, attachment.blob)
    if attachment.uri and attachment.uri.strip():
        return FileData(attachment.uri, attachment.mime_type)
    raise InvalidMessage("The attachment has neither a blob nor a uri, so it makes no part. Give it one of them.")


def _as_text(blob: bytes) -> str | None:
    """Anda's test for text: valid UTF-8 whose first 4,096 characters are at most 5% controls."""
    try:
        text = blob.decode()
    except UnicodeDecodeError:
        return None
    sample = text[:4096]
    controls = sum(unicodedata.category(letter) == "Cc" and letter not in "\n\r\t" for letter in sample)
    return text if controls * 100 // len(sample) <= 5 else None
