"""A message without a secret, in a shape that its provider still accepts. Every part keeps its index."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.extras import Json, without
from store.formats.rules import plain_name
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import (
    Action,
    AnyPart,
    FileData,
    InlineData,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    is_text_file,
    output_parts,
)
from store.model.text import Redactor

PAYLOAD_KEYS = frozenset({"input", "args", "arguments", "output", "response", "metadata", "artifact"})
"""Under these keys, a provider's JSON holds the host's or the model's own values."""

_KEYWORD = re.compile(r"[$A-Za-z_./+*-]+[0-9]{0,2}|[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.+Z-]+")
_HOLDS_KEYWORD = re.compile(
    r"\$(?!\$|spelling|part|block).*|role|status|state|timestamp|detail|format|(.*_)?(kind|type)|mimeType"
)
_HOLDS_ID = re.compile(r"id|.*_id|.*Id")
_LONGEST_COUNTER = 6


def redacted(message: Message, redactor: Redactor) -> Message:
    """The message's id, model and origin stay, since they are names by which other things find it."""
    return replace(
        message,
        role=_keyword(message.role, redactor),
        content=[_part(part, redactor) for part in message.content],
        name=message.name and redactor.text(message.name),
        user=message.user and redactor.text(message.user),
        stop_reason=message.stop_reason and _keyword(message.stop_reason, redactor),
        metadata=redactor.value(message.metadata),
        extra=provider_json(message.extra, redactor),
    )


def provider_json(value: Any, redactor: Redactor, key: str = "") -> Any:
    """Redact a provider's JSON, but spare its keywords, so that a broad pattern cannot make it invalid."""
    if key in PAYLOAD_KEYS:
        return redactor.value(value)
    if isinstance(value, dict):
        outer = key if key[:1] == "$" and _HOLDS_KEYWORD.fullmatch(key) else None
        return {_keyword(name, redactor): provider_json(item, redactor, outer or name) for name, item in value.items()}
    if isinstance(value, list):
        return [provider_json(item, redactor, key) for item in value]
    if isinstance(value, str):
        if _HOLDS_KEYWORD.fullmatch(key):
            return _keyword(value, redactor)
        return redactor.identifier(value) if _HOLDS_ID.fullmatch(key) else redactor.text(value)
    # A short number here is an index or a count.
    return value if len(dumps(value)) <= _LONGEST_COUNTER else redactor.value(value)


def _keyword(text: str, redactor: Redactor) -> str:
    return text if redactor.is_broad and _KEYWORD.fullmatch(text) else redactor.text(text)


def _part(part: Part, redactor: Redactor) -> Part:
    extra: Json | None = part.extra
    changes: dict[str, Any]
    match part:
        case ToolCall():
            changes = {**_identity(part, redactor), "args": redactor.value(part.args)}
            if changes["args"] != part.args:
                extra = without(extra, "$spelling", "$tail")
        case ToolOutput():
            held = output_parts(part)
            output = [_part(inner, redactor) for inner in held] if held else redactor.value(part.output)
            changes = {**_identity(part, redactor), "output": output}
        case InlineData():
            changes = {"mime_type": _keyword(part.mime_type, redactor)}
            if is_text_file(part):
                changes["data"] = redactor.text_file(part.data)
            elif redactor.is_in(part.data):
                return Text(f"[{changes['mime_type']} file removed]")
        case FileData():
            changes = {"mime_type": part.mime_type and _keyword(part.mime_type, redactor)}
            if (uri := redactor.text(part.file_uri)) != part.file_uri:  # The provider could no longer fetch it.
                return Text(describe(FileData(uri, **changes)))
        case Action():
            count = redactor.count
            changes = {"name": redactor.text(part.name), "payload": redactor.value(part.payload)}
            if redactor.count > count or redactor.is_in(part.signature or b""):
                changes["signature"] = None
        case AnyPart():
            changes = {"value": provider_json(part.value, redactor)}
        case _:
            changes = {name: redactor.value(getattr(part, name)) for name in part.__struct_fields__ if name != "extra"}
    return replace(part, **changes, extra=provider_json(extra, redactor))


def _identity(part: ToolCall | ToolOutput, redactor: Redactor) -> dict[str, Any]:
    name = redactor.text(part.name)
    return {
        "name": name if name == part.name else plain_name(name),
        "call_id": part.call_id and redactor.identifier(part.call_id),
    }
