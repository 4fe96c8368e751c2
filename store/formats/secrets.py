"""A message without a secret, in a shape that its provider still accepts. Every part keeps its index."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.bookkeeping import CHANNEL_TAGS, EXTRA, METADATA, OTHERS, STATE, Holds, Layout
from store.formats.extras import RESPONSE_ONLY, UNSIGNED, is_signed, note, without
from store.formats.openai_responses.codec import KIND
from store.formats.openai_responses.rules import item_id, without_id
from store.formats.rules import plain_name
from store.model.json import Json, dumps
from store.model.message import Message
from store.model.parts import (
    Action,
    AnyPart,
    Citation,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    any_type,
    describe,
    is_text_file,
    output_parts,
)
from store.model.text import Redactor

PAYLOAD_KEYS = frozenset({"input", "args", "arguments", "output", "response", "metadata", "artifact"})
"""Under these keys, a provider's JSON holds the host's or the model's own values."""

_KEYWORD = re.compile(r"[$A-Za-z_./+*-]+[0-9]{0,2}")
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.+Z-]+")
_HOLDS_KEYWORD = re.compile(
    r"\$(?!\$|spelling|part|block).*|role|status|state|detail|format|(.*_)?(kind|type)|mimeType"
)
_HOLDS_ID = re.compile(r"id|.*_id|.*Id")
_LONGEST_COUNTER = 6


def redacted(message: Message, redactor: Redactor) -> Message:
    """The message's id, model and origin stay, since they are names by which other things find it."""
    return replace(
        message,
        role=_keyword(message.role, redactor),
        content=[_redacted_part(part, redactor) for part in message.content],
        name=message.name and redactor.text(message.name),
        user=message.user and redactor.text(message.user),
        stop_reason=message.stop_reason and _keyword(message.stop_reason, redactor),
        metadata=redacted_metadata(message.metadata, redactor),
        extra=_by_layout(message.extra, EXTRA.get(message.origin, Holds.FIELDS), redactor),
    )


def redacted_metadata(metadata: Any, redactor: Redactor) -> Any:
    return _by_layout(metadata, METADATA, redactor)


def redacted_state(namespace: str, key: str, value: Any, redactor: Redactor) -> tuple[str, str, Any] | None:
    """``None`` for bytes that hold the secret, since an edit would break them."""
    layout = STATE.get(namespace) or STATE.get(namespace.partition("/")[0] + "/")
    if layout is None:
        namespace, layout = redactor.text(namespace), Holds.TEXT
    is_bytes = isinstance(value, bytes)
    [(key, new)] = _by_layout({key: None if is_bytes else value}, layout, redactor).items()
    if is_bytes and layout is not Holds.BOOKKEEPING and redactor.is_in(value):
        return None
    return namespace, key, value if is_bytes else new


def _by_layout(value: Any, layout: Layout, redactor: Redactor, key: str = "") -> Any:
    """A value that is not as its layout says is searched whole."""
    match layout, value:
        case Holds.BOOKKEEPING, _:
            return value
        case Holds.FIELDS, _:
            return provider_json(value, redactor, key)
        case Holds.CALL_IDS, str():
            return redactor.identifier(value)
        case tuple(), list() if len(value) == len(layout):
            return [_by_layout(item, inner, redactor) for item, inner in zip(value, layout, strict=True)]
        case dict() | Holds.CALL_IDS | Holds.CHANNEL, list():
            return [_by_layout(item, layout, redactor) for item in value]
        case Holds.CHANNEL, dict() if len(value) == 1 and value.keys() <= CHANNEL_TAGS.keys():
            return _by_layout(value, CHANNEL_TAGS, redactor)
        case Holds.CHANNEL, dict():
            names = redactor.value(dict.fromkeys(value))
            return {name: _by_layout(item, layout, redactor) for name, item in zip(names, value.values(), strict=True)}
        case dict(), dict():
            declared = {
                name: _by_layout(item, inner, redactor, name)
                for name, item in value.items()
                if (inner := layout.get(name, layout.get(OTHERS)))
            }
            return redactor.value({name: item for name, item in value.items() if name not in declared}) | declared
    return redactor.value(value)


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
        if key.endswith("timestamp") and _TIME.fullmatch(value):
            return value
        if _HOLDS_KEYWORD.fullmatch(key):
            return _keyword(value, redactor)
        return redactor.identifier(value) if _HOLDS_ID.fullmatch(key) else redactor.text(value)
    # A short number here is an index or a count.
    return value if len(dumps(value)) <= _LONGEST_COUNTER else redactor.value(value)


def _keyword(text: str, redactor: Redactor) -> str:
    return text if redactor.is_broad and _KEYWORD.fullmatch(text) else redactor.text(text)


def _redacted_part(part: Part, redactor: Redactor) -> Part:
    extra: Json | None = part.extra
    changes: dict[str, Any]
    match part:
        case ToolCall():
            changes = {**_identity(part, redactor), "args": redactor.value(part.args)}
            if changes["args"] != part.args:
                extra = without(extra, "$spelling", "$tail")
        case ToolOutput():
            held = output_parts(part)
            output = [_redacted_part(inner, redactor) for inner in held] if held else redactor.value(part.output)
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


# What a provider has signed or encrypted is removed, since nobody else can tell what it holds.

_SEAL = re.compile(r"signature|encrypted|redacted_?(content|thinking)", re.IGNORECASE)
_ITEM_ID = re.compile(r"(msg|fc)_[0-9a-f]{20,}")
_GEMINI_SIGNATURES = ("thoughtSignature", "thought_signature")


def unsealed(message: Message) -> Message:
    """``message`` without its seals, which are signatures and encrypted content."""
    # The use of a provider's own tool is refused without its result.
    uses = [
        str(part.value.get("tool_use_id"))
        for part in message.content
        if type(part) is AnyPart and any_type(part).endswith("_tool_result") and _unsealed_part(part) != part
    ]
    content = [
        _unsigned()
        if type(part) is AnyPart and any_type(part) and part.value.get("id") in uses
        else _unsealed_part(part, message.origin)
        for part in message.content
    ]
    message = replace(message, content=content, extra=_without_seals(message.extra) or None)
    # OpenAI keeps its own copy of an item under its id, and would look for the reasoning that came with it.
    if message.origin == "openai-responses" and content and item_id(message) and not note(content[0], KIND):
        return without_id(message) or message
    return message


def _unsigned(text: str = "") -> Reasoning:
    return Reasoning(text, extra={UNSIGNED: True})


def _unsealed_part(part: Part, origin: str | None = None) -> Part:
    extra = _without_seals(part.extra) or None
    is_sealed = extra != (part.extra or None)
    if type(part) is Reasoning and (is_sealed or is_signed(part) or note(part, "id")):
        return _unsigned(part.text)
    if type(part) is Citation and is_sealed:
        return replace(part, extra={RESPONSE_ONLY: True})
    if type(part) is AnyPart and _without_seals([part.value]) != [part.value]:
        rest = without(part.value, *_GEMINI_SIGNATURES) if isinstance(part.value, dict) else None
        return replace(part, value=rest) if rest and _without_seals([rest]) == [rest] else _unsigned()
    if type(part) is ToolOutput and (held := output_parts(part)):
        kept = [inner for inner in map(_unsealed_part, held) if not note(inner, UNSIGNED)]
        return replace(part, output=kept or "", extra=extra)
    if isinstance(part, (Text, ToolCall)) and origin != "openai-responses":
        extra = _without_item_ids(extra)
    return part if extra == (part.extra or None) else replace(part, extra=extra)


def _without_item_ids(value: Any) -> Any:
    """A framework keeps the ids of OpenAI's items, and sends them back."""
    if isinstance(value, list):
        return list(map(_without_item_ids, value))
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if not (key == "id" and _ITEM_ID.fullmatch(str(item)))}
    return {key: _without_item_ids(item) for key, item in kept.items()}


def _without_seals(value: Any) -> Any:
    """Remove signatures and encrypted content.

    In a list the whole block goes, since it would be refused without them.
    """
    if isinstance(value, list):
        return [_without_seals(item) for item in value if not _is_sealed_block(item)]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not (item and _SEAL.search(key))}
        return {key: item if key in PAYLOAD_KEYS else _without_seals(item) for key, item in kept.items()}
    return value


def _is_sealed_block(block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    return any(_SEAL.search(word) for word in (str(block.get("type")), *(key for key in block if block[key])))
