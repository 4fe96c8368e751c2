"""OpenTelemetry's GenAI messages, as its semantic conventions spell them since 1.37."""

from typing import Any

from store.files.reader import listed, other_keys
from store.files.transcript import Transcript
from store.formats.arguments import parse_arguments
from store.formats.codec import role_of
from store.formats.extras import Json, objects, text_or_none
from store.formats.files import read_base64
from store.formats.registry import readable
from store.model.message import Message
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput


def recognises(data: Any) -> bool:
    messages = objects(data.get("messages") if isinstance(data, dict) else data)
    return any(map(_is_its_part, (part for one in messages if "role" in one for part in objects(one.get("parts")))))


def _is_its_part(part: Json) -> bool:
    kind = part.get("type")
    return kind in ("tool_call", "tool_call_response") or (kind in ("text", "reasoning", "blob") and "content" in part)


def read(data: Any, into: Transcript) -> None:
    if isinstance(data, dict):
        into.metadata, data = other_keys(data, "messages", "id"), data["messages"]
    into.extend(messages_in(data))


def messages_in(value: Any) -> list[Message]:
    """Many instrumentations put OpenAI's messages where the conventions want their own."""
    natives = listed(value, "messages")
    return [_message(one) if "parts" in one else readable["openai-chat"].read_message(one)[0] for one in natives]


def parts_in(value: Any) -> list[Part]:
    return list(map(_part, listed(value, "parts")))


def _message(native: Json) -> Message:
    role = role_of(native)
    return Message(
        {"developer": "system", "model": "assistant"}.get(role, role),
        parts_in(native["parts"]),
        name=text_or_none(native.get("name")),
        stop_reason=text_or_none(native.get("finish_reason")) or None,
        metadata=other_keys(native, "role", "parts", "name", "finish_reason") or None,
    )


def _part(native: Json) -> Part:
    id, modality = text_or_none(native.get("id")), text_or_none(native.get("modality"))
    mime_type = text_or_none(native.get("mime_type")) or (modality and f"{modality}/*")
    match native:
        case {"type": "text", "content": str(text)}:
            return Text(text)
        case {"type": "reasoning" | "thinking", "content": str(text)}:
            return Reasoning(text)
        case {"type": "tool_call", "name": str(name)}:
            args = native.get("arguments") or {}
            return ToolCall(name, parse_arguments(args) if isinstance(args, str) else args, id)
        case {"type": "tool_call_response"}:
            # pydantic-ai, and the conventions' own first examples, call it a result.
            output = native.get("response", native.get("result", ""))
            return ToolOutput(text_or_none(native.get("name")) or "", output, None, id)
        case {"type": "blob", "content": content}:
            return read_base64(mime_type or "application/octet-stream", content) or AnyPart(native)
        case {"type": "uri", "uri": str(uri)} | {"type": "file", "file_id": str(uri)}:
            return FileData(uri, mime_type)
    return AnyPart(native)
