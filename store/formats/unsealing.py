"""Taking from a message what a provider has signed or encrypted, since nobody else can tell what that holds."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.extras import RESPONSE_ONLY, UNSIGNED, is_signed, note, without
from store.formats.openai_responses.items import KIND
from store.formats.openai_responses.sequence import item_id, without_id
from store.formats.redacting import PAYLOAD_KEYS
from store.model.message import Message
from store.model.parts import AnyPart, Citation, Part, Reasoning, Text, ToolCall, ToolOutput, any_type, output_parts

_SEAL = re.compile(r"signature|encrypted|redacted_?(content|thinking)", re.IGNORECASE)
_ITEM_ID = re.compile(r"(msg|fc)_[0-9a-f]{20,}")
_GEMINIS_SEALS = ("thoughtSignature", "thought_signature")


def unsealed(message: Message) -> Message:
    """Every part keeps its index, so that refs still name the same calls."""
    # The use of a provider's own tool is refused without its result.
    uses = {
        str(part.value.get("tool_use_id"))
        for part in message.content
        if type(part) is AnyPart and any_type(part).endswith("_tool_result") and _part(part) != part
    }
    content = [
        _unsigned()
        if type(part) is AnyPart and any_type(part) and part.value.get("id") in [*uses]
        else _part(part, message.origin)
        for part in message.content
    ]
    message = replace(message, content=content, extra=_without_seals(message.extra) or None)
    # OpenAI keeps its own copy of an item under its id, and would look for the reasoning that came with it.
    if message.origin == "openai-responses" and content and item_id(message) and not note(content[0], KIND):
        return without_id(message) or message
    return message


def _unsigned(text: str = "") -> Reasoning:
    return Reasoning(text, extra={UNSIGNED: True})


def _part(part: Part, origin: str | None = None) -> Part:
    extra = _without_seals(part.extra) or None
    is_sealed = extra != (part.extra or None)
    if type(part) is Reasoning and (is_sealed or is_signed(part) or note(part, "id")):
        return _unsigned(part.text)
    if type(part) is Citation and is_sealed:
        return replace(part, extra={RESPONSE_ONLY: True})
    if type(part) is AnyPart and _without_seals([part.value]) != [part.value]:
        rest = without(part.value, *_GEMINIS_SEALS) if isinstance(part.value, dict) else None
        return replace(part, value=rest) if rest and _without_seals([rest]) == [rest] else _unsigned()
    if type(part) is ToolOutput and (held := output_parts(part)):
        kept = [inner for inner in map(_part, held) if not note(inner, UNSIGNED)]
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
