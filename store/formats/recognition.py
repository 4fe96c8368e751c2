"""Recognising the format of some JSON, by the keys and types that only one format has."""

import re
from collections.abc import Iterator
from typing import Any

from store.errors import InvalidArgument
from store.formats.gemini_interactions.codec import CONTENT_TYPES
from store.formats.registry import RegisteredName, readable
from store.model.json import Json, field, objects
from store.model.message import Message
from store.model.parts import PART_TYPES

HISTORY_KEYS = ("messages", "input", "contents")

_BY_KEY = {
    "contents": "gemini",
    "candidates": "gemini",
    "choices": "openai-chat",
    "tool_calls": "openai-chat",
    "tool_call_id": "openai-chat",
    "function_call": "openai-chat",
    "reasoning_content": "openai-chat",
    "origin": "anda",
}
_BY_BLOCK = {
    **dict.fromkeys(PART_TYPES, "anda"),
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"), "anthropic"),
    **dict.fromkeys(("image", "document", "compaction", "container_upload", "search_result"), "anthropic"),
    **dict.fromkeys(("image_url", "file"), "openai-chat"),
    **dict.fromkeys(("input_text", "input_image", "input_file", "output_text"), "openai-responses"),
}
_BEDROCK_BLOCKS = frozenset(
    {"text", "image", "document", "video", "toolUse", "toolResult", "reasoningContent", "guardContent", "cachePoint"}
)
_RESPONSES_ITEM = re.compile(r"\w+_(call|output)|mcp_\w+|reasoning|compaction|item_reference")
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "chat", "function", "AIMessageChunk")


def marks_in(data: Any) -> set[str]:
    """The formats of which ``data`` has a key or a type that no other format has."""
    records = [data] if isinstance(data, dict) else objects(data)
    formats = _marks_of_all(records)
    systems = [record["system"] for record in records if "messages" in record and record.get("system")]
    return formats | {"anthropic" for system in systems if all("type" in block for block in objects(system))}


def _messages(records: list[Json]) -> list[Json]:
    return [message for record in records for message in objects(record.get("messages")) or [record]]


def recognised(data: Any) -> str | None:
    """Messages of text alone mean the same in every format, and are read as OpenAI's."""
    if formats := marks_in(data):
        return _the_only(formats)
    records = [data] if isinstance(data, dict) else objects(data)
    messages = _messages(records)
    blocks = [block for message in messages for block in objects(message.get("content"))]
    are_messages = all("role" in message or message.get("messages") == [] for message in messages)
    if not are_messages or (data and not records) or not all("type" in block for block in blocks):
        return None
    if any(message.get("type") == "message" for message in messages):
        return "openai-responses"
    return "anthropic" if any("cache_control" in block or "citations" in block for block in blocks) else "openai-chat"


def likely_format(data: Any) -> RegisteredName:
    """The format to read ``data`` in, where none is named. As ``anda``, a provider's calls would be lost."""
    items = [item for item in (data if isinstance(data, (list, tuple)) else [data]) if not isinstance(item, Message)]
    if not (records := objects(list(map(readable["anda"].as_json, items)))):
        return RegisteredName("anda")
    formats = {name for name, codec in readable.items() if codec.is_stream(records)} or marks_in(records)
    if not formats and any(hasattr(item, "model_dump") for item in items):  # An SDK's message of text alone.
        formats = {recognised(records) or "anda"}
    return RegisteredName("anda" if "anda" in formats or not formats else _the_only(formats))


def _the_only(formats: set[str]) -> str:
    if len(formats) > 1:
        reason = f"it has the marks of {' and '.join(sorted(formats))}."
        raise InvalidArgument(reason, argument="format", advice="Name its format with format=.")
    return next(iter(formats))


def _marks_of_all(records: list[Json]) -> set[str]:
    """Google's Interactions API has an ``input`` and kinds of call in common with OpenAI's Responses."""
    formats = {format for message in _messages(records) for format in _marks_of(message)}
    return formats - {"openai-responses"} if "gemini-interactions" in formats else formats


def _marks_of(record: Json) -> Iterator[str]:
    kind = record.get("type")
    if "lc" in record or (kind in _LANGCHAIN_TYPES and (field(record, "data") or "content" in record)):
        yield "langchain"
    elif any("type" in part for part in objects(record.get("parts"))) and "role" in record:
        yield "ui-message"
    elif "parts" in record and record.get("kind") in ("request", "response"):
        yield "pydantic-ai"
    elif "parts" in record:
        if record["parts"] or record.get("role") == "model":  # An empty message could be the AI SDK's too.
            yield "gemini"
    elif "role" not in record and _is_interactions(record):
        yield "gemini-interactions"
    elif "role" not in record and _is_responses(record):
        yield "openai-responses"
    else:
        yield from (format for key, format in _BY_KEY.items() if record.get(key))
        kinds = (block.get("type") for block in objects(record.get("content")))
        yield from (_BY_BLOCK[kind] for kind in kinds if isinstance(kind, str) and kind in _BY_BLOCK)
        if field(record, "output").get("message") or any(map(_is_bedrock_block, objects(record.get("content")))):
            yield "bedrock"
        if kind == "message" and "stop_reason" in record:
            yield "anthropic"


def _is_bedrock_block(block: Json) -> bool:
    return len(block) == 1 and not _BEDROCK_BLOCKS.isdisjoint(block)


def _is_interactions(record: Json) -> bool:
    """A step, or a request or a response that has one or has a key of this API's own."""
    if "type" in record:
        return _is_step(record)
    history = record.get("input")
    inputs = [history] if isinstance(history, dict) else objects(history)
    has_settings = history is not None and not record.keys().isdisjoint(("system_instruction", "generation_config"))
    has_content = any(block.get("type") in CONTENT_TYPES and "content" not in block for block in inputs)
    has_steps = any(map(_is_step, inputs + objects(record.get("steps"))))
    return has_settings or has_content or has_steps or record.get("object") == "interaction"


def _is_step(record: Json) -> bool:
    match record:
        case {"type": "user_input" | "model_output" | "system_input", "content": list()}:
            return True
        case {"type": "thought", "signature": str()} | {"type": "function_result", "call_id": str()}:
            return True
        case {"type": "function_call", "id": str(), "arguments": dict()}:
            return "call_id" not in record
    return False


def _is_responses(record: Json) -> bool:
    """A request, a response or an item. Much other JSON has keys of the same names."""
    if "type" in record:
        return bool(_RESPONSES_ITEM.fullmatch(str(record["type"])))
    return (
        isinstance(record.get("output"), list) if "output" in record else isinstance(record.get("input"), (str, list))
    )
