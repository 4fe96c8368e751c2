"""The conversations of Claude.ai's data export. One assistant message holds a whole turn, with its tool results."""

from itertools import groupby
from typing import Any

from msgspec.structs import replace

from store.files.reader import grow, listed, other_keys, text_of, time_of
from store.files.records import Unreadable
from store.files.transcript import Transcript
from store.formats.extras import Json, field, objects, text_or_none
from store.model.json import strict
from store.model.message import Message
from store.model.parts import AnyPart, Citation, InlineData, Part, Reasoning, Text, ToolCall, ToolOutput

_ROLES = {"human": "user", "user": "user", "assistant": "assistant", "system": "system"}
_NO_PARENT = "00000000-0000-4000-8000-000000000000"
_TYPED = ("uuid", "text", "content", "sender", "created_at", "updated_at", "parent_message_uuid")


def recognises(data: Any) -> bool:
    return isinstance(data, dict) and "chat_messages" in data


def read(data: Json, into: Transcript) -> None:
    into.id = text_or_none(data.get("uuid")) or into.id
    into.title = text_or_none(data.get("name")) or None
    into.metadata = other_keys(data, "uuid", "name", "chat_messages", "current_leaf_message_uuid")
    given = listed(data["chat_messages"], "chat_messages")
    natives = {str(native.get("uuid") or f"message-{number}"): native for number, native in enumerate(given)}
    into.passed_over.update("repeated messages" for _ in range(len(given) - len(natives)))
    parents: dict[str, str | None] = {}
    for key, native in natives.items():
        # Older exports name no parents.
        parent = text_or_none(native.get("parent_message_uuid"))
        parents[key] = parent if parent in natives or parent == _NO_PARENT else next(reversed(parents), None)
    current = text_or_none(data.get("current_leaf_message_uuid"))
    if current not in natives:
        followed = set(parents.values())
        leaves = [key for key in reversed(natives) if key not in followed]
        current = max(leaves, key=lambda key: time_of(natives[key].get("created_at")) or 0, default=None)
    grow(into, parents, current, lambda key: into.extend(_messages(natives[key], into), key))


def _messages(native: Json, into: Transcript) -> list[Message]:
    if (role := _ROLES.get(str(native.get("sender")))) is None:
        raise Unreadable("the sender of each message must be human or assistant.")
    parts = [part for block in listed(native.get("content"), "content") for part in _parts(block, into)]
    if not parts and (text := text_of(native.get("text"), "text")):
        parts = [Text(text)]
    attachments = listed(native.get("attachments"), "attachments")
    texts = filter(None, (text_or_none(attachment.get("extracted_content")) for attachment in attachments))
    parts[:0] = (InlineData("text/plain", strict(text).encode()) for text in texts)
    time = time_of(native.get("created_at"))
    runs = groupby(parts, lambda part: "tool" if isinstance(part, ToolOutput) else role)
    first, *others = [Message(who, list(run), timestamp=time) for who, run in runs] or [Message(role, timestamp=time)]
    about = native | {"attachments": [other_keys(attachment, "extracted_content") for attachment in attachments]}
    return [replace(first, metadata=other_keys(about, *_TYPED) or None), *others]


def _parts(block: Json, into: Transcript) -> list[Part]:
    match block:
        case {"type": "text" | "voice_note", "text": str(text)}:
            cited = (one.get("url") or field(one, "details").get("url") for one in objects(block.get("citations")))
            urls = dict.fromkeys(filter(None, map(text_or_none, cited)))
            return [Text(text), *(Citation(url, url, url) for url in urls)] if text else []
        case {"type": "thinking", "thinking": str(text)}:
            return [Reasoning(text)]
        case {"type": "tool_use", "name": str(name)}:
            return [ToolCall(name, block.get("input") or {}, text_or_none(block.get("id")))]
        case {"type": "tool_result"}:
            name, id = text_or_none(block.get("name")) or "", text_or_none(block.get("tool_use_id"))
            return [ToolOutput(name, _output(block.get("content")), block.get("is_error") is True, id)]
        case {"type": "token_budget"}:
            into.pass_over("blocks", block["type"])
            return []
    return [AnyPart(block)]


def _output(content: Any) -> Any:
    texts = [block.get("text") for block in objects(content) if block.get("type") == "text"]
    is_text = isinstance(content, list) and len(texts) == len(content) and all(isinstance(one, str) for one in texts)
    return "\n\n".join(map(str, texts)) if is_text else content or ""
