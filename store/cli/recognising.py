"""Which format some JSON is in, told by what only one of them has."""

from collections.abc import Iterator
from typing import Any

from store.errors import InvalidArgument
from store.formats.extras import Json, field, objects
from store.model.wire import PART_TYPES

HISTORY_KEYS = ("messages", "input", "contents")

_BY_KEY = {
    "contents": "gemini",
    "candidates": "gemini",
    "choices": "openai-chat",
    "tool_calls": "openai-chat",
    "tool_call_id": "openai-chat",
    "function_call": "openai-chat",
    "origin": "anda",
}
_BY_BLOCK = {
    **dict.fromkeys(PART_TYPES, "anda"),
    **dict.fromkeys(("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"), "anthropic"),
    **dict.fromkeys(("image", "document", "compaction", "container_upload", "search_result"), "anthropic"),
    **dict.fromkeys(("image_url", "file"), "openai-chat"),
    **dict.fromkeys(("input_text", "input_image", "input_file", "output_text"), "openai-responses"),
}
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "chat", "function", "AIMessageChunk")


def recognised(data: Any) -> str:
    """Messages of text alone mean the same in every format, and are read as OpenAI's."""
    records = [data] if isinstance(data, dict) else objects(data)
    if any(
        "parentUuid" in record or "leafUuid" in record or {"sessionId", "type"} <= record.keys() for record in records
    ):
        return "claude-code"
    messages = [message for record in records for message in objects(record.get("messages")) or [record]]
    found = {format for message in messages for format in _signs(message)}
    found |= {"anthropic" for record in records if "messages" in record and record.get("system")}
    if len(found) > 1:
        raise InvalidArgument(f"it has the marks of {' and '.join(sorted(found))}. Name its format with --format.")
    if found:
        return found.pop()
    if not all("role" in message or message.get("messages") == [] for message in messages) or (data and not records):
        raise InvalidArgument("it is in no format that can be recognised. Name its format with --format.")
    blocks = [block for message in messages for block in objects(message.get("content"))]
    if any(message.get("type") == "message" for message in messages):
        return "openai-responses"
    return "anthropic" if any("cache_control" in block or "citations" in block for block in blocks) else "openai-chat"


def _signs(record: Json) -> Iterator[str]:
    kind = record.get("type")
    if "lc" in record or (kind in _LANGCHAIN_TYPES and (field(record, "data") or "content" in record)):
        yield "langchain"
    elif "parts" in record:
        yield "pydantic-ai" if record.get("kind") in ("request", "response") else "gemini"
    elif "role" not in record and ("input" in record or "output" in record or isinstance(kind, str)):
        yield "openai-responses"
    else:
        yield from (format for key, format in _BY_KEY.items() if record.get(key))
        kinds = (block.get("type") for block in objects(record.get("content")))
        yield from (_BY_BLOCK[kind] for kind in kinds if isinstance(kind, str) and kind in _BY_BLOCK)
        if kind == "message" and "stop_reason" in record:
            yield "anthropic"
