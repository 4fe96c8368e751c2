"""The data exports of ChatGPT and Claude.ai. In both, an edit or a new answer is a branch of the conversation."""

from collections import Counter
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from store.formats.content import parse_arguments
from store.model.json import Json, field, objects, strict, text_or_none
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    output_parts,
)
from store.transfer.records import as_output, listed, other_keys, text_of, text_parts, time_of
from store.transfer.transcript import Transcript, Unreadable

_CHATGPT_TEXT_KEYS = ("title", "url", "text", "result", "user_profile", "user_instructions", "model_set_context")
"""The keys that hold what was said, in the kinds of content that have no parts."""
_CHATGPT_SYSTEM_CONTENT = ("user_editable_context", "model_editable_context")
_CLAUDE_ROLES = {"human": "user", "user": "user", "assistant": "assistant", "system": "system"}
_CLAUDE_ROOT = "00000000-0000-4000-8000-000000000000"
_CLAUDE_NOT_METADATA = ("uuid", "text", "content", "sender", "created_at", "updated_at", "parent_message_uuid")


def is_chatgpt(data: Any) -> bool:
    if not isinstance(data, dict) or "mapping" not in data:
        return False
    return "current_node" in data or any("message" in node for node in objects(list(field(data, "mapping").values())))


def read_chatgpt(data: Json, into: Transcript) -> None:
    mapping = data["mapping"]
    if not isinstance(mapping, dict) or len(objects(list(mapping.values()))) < len(mapping):
        raise Unreadable("its mapping must be an object of nodes.")
    oldest_first = sorted(mapping, key=lambda key: time_of(field(mapping[key], "message").get("create_time")) or 0)
    parents = {key: text_or_none(mapping[key].get("parent")) for key in oldest_first}
    child_counts = Counter(parents.values())
    current = text_or_none(data.get("current_node"))
    if current not in parents:
        current = next((key for key in reversed(oldest_first) if not child_counts[key]), None)
    # The first exports have no id, and a conversation's place in the list changes from one export to the next.
    root = next((key for key, parent in parents.items() if parent is None), None)
    into.id = text_or_none(data.get("conversation_id") or data.get("id")) or root or into.id
    into.title = text_or_none(data.get("title")) or None
    into.metadata = other_keys(data, "mapping", "current_node", "conversation_id", "id", "title")

    def add(key: str) -> None:
        if (native := mapping[key].get("message")) is not None:
            _add_chatgpt_message(into, key, native, is_only_child=child_counts[parents[key]] == 1)

    into.add_tree(parents, current, add)
    time = time_of(data.get("create_time"))
    for node in into.nodes:
        node.time = node.time or (time if node.parent is None else into.nodes[node.parent].time)


def _add_chatgpt_message(into: Transcript, key: str, native: Any, *, is_only_child: bool) -> None:
    author, content, about = field(native, "author"), field(native, "content"), field(native, "metadata")
    if not (role := text_or_none(author.get("role"))):
        raise Unreadable("one of its messages has no author.")
    kind, recipient = content.get("content_type"), text_or_none(native.get("recipient")) or "all"
    metadata = other_keys(about | {"channel": native.get("channel")}, "model_slug", "parent_id", "timestamp_")
    message = Message(
        "system" if kind in _CHATGPT_SYSTEM_CONTENT else role,
        _chatgpt_parts(content),
        name=text_or_none(author.get("name")) if role == "tool" else None,
        timestamp=time_of(native.get("create_time")),
        model=text_or_none(about.get("model_slug")) if role == "assistant" else None,
        metadata=metadata or None,
    )
    previous = None if into.leaf is None else into.nodes[into.leaf]
    last_part = previous.message.content[-1] if previous and previous.message.content else None
    status = field(about, "aggregate_result").get("status")
    failed = kind == "system_error" or status == "failed_with_in_kernel_exception"
    if role == "assistant" and recipient != "all":
        into.add(replace(message, content=[ToolCall(recipient, parse_arguments(message.text() or ""), key)]), key=key)
    elif role == "tool" and isinstance(last_part, ToolCall):
        output = ToolOutput(last_part.name, as_output(message.content, "\n\n"), failed or None, last_part.call_id)
        into.add(replace(message, content=[output], name=None), key=key)
    elif role == "tool" and previous and isinstance(last_part, ToolOutput) and is_only_child:
        # Consecutive results of one call become one output.
        parts = (output_parts(last_part) or text_parts(last_part.output)) + message.content
        output = replace(last_part, output=as_output(parts, "\n\n"), is_error=failed or last_part.is_error)
        previous.message = replace(previous.message, content=[output])
    elif kind == "reasoning_recap":
        into.pass_over("messages", of_type=kind)
    elif message.content:
        into.add(message, key=key)
    else:
        into.pass_over("empty messages")


def _chatgpt_parts(content: Json) -> list[Part]:
    if isinstance(content.get("parts"), list):
        return [_chatgpt_part(part) for part in content["parts"] if part]
    if "thoughts" in content:
        thoughts = [(thought.get("summary"), thought.get("content")) for thought in objects(content["thoughts"])]
        return [Reasoning("\n\n".join(str(text) for text in thought if text)) for thought in thoughts]
    if any(key in content for key in _CHATGPT_TEXT_KEYS):
        return text_parts("\n".join(filter(None, (text_or_none(content.get(key)) for key in _CHATGPT_TEXT_KEYS))))
    return [AnyPart(content)] if other_keys(content, "content_type") else []


def _chatgpt_part(native: Any) -> Part:
    match native:
        case str(text) | {"text": str(text)}:
            return Text(text)
        case {"asset_pointer": str(pointer), "content_type": str(kind)}:
            return FileData(pointer, f"{kind.partition('_')[0]}/*")
    return AnyPart(native)


def is_claude_ai(data: Any) -> bool:
    return isinstance(data, dict) and "chat_messages" in data


def read_claude_ai(data: Json, into: Transcript) -> None:
    into.id = text_or_none(data.get("uuid")) or into.id
    into.title = text_or_none(data.get("name")) or None
    into.metadata = other_keys(data, "uuid", "name", "chat_messages", "current_leaf_message_uuid")
    records = listed(data["chat_messages"], "chat_messages")
    natives = {str(native.get("uuid") or f"message-{number}"): native for number, native in enumerate(records)}
    into.pass_over("repeated messages", count=len(records) - len(natives))
    parents: dict[str, str | None] = {}
    for key, native in natives.items():
        # Older exports name no parents.
        parent = text_or_none(native.get("parent_message_uuid"))
        parents[key] = parent if parent in natives or parent == _CLAUDE_ROOT else next(reversed(parents), None)
    current = text_or_none(data.get("current_leaf_message_uuid"))
    if current not in natives:
        with_children = set(parents.values())
        leaves = [key for key in reversed(natives) if key not in with_children]
        current = max(leaves, key=lambda key: time_of(natives[key].get("created_at")) or 0, default=None)
    into.add_tree(parents, current, lambda key: into.extend(_claude_messages(natives[key], into), key))


def _claude_messages(native: Json, into: Transcript) -> list[Message]:
    """One of Claude.ai's messages holds a whole turn, so it is split where tools' results begin and end."""
    if (role := _CLAUDE_ROLES.get(str(native.get("sender")))) is None:
        raise Unreadable("the sender of each message must be human or assistant.")
    parts = [part for block in listed(native.get("content"), "content") for part in _claude_parts(block, into)]
    parts = parts or text_parts(text_of(native.get("text"), "text"))
    attachments = listed(native.get("attachments"), "attachments")
    texts = filter(None, (text_or_none(attachment.get("extracted_content")) for attachment in attachments))
    parts[:0] = (InlineData("text/plain", strict(text).encode()) for text in texts)
    time = time_of(native.get("created_at"))
    runs = groupby(parts, lambda part: "tool" if isinstance(part, ToolOutput) else role)
    messages = [Message(speaker, list(run), timestamp=time) for speaker, run in runs]
    first, *others = messages or [Message(role, timestamp=time)]
    about = native | {"attachments": [other_keys(attachment, "extracted_content") for attachment in attachments]}
    return [replace(first, metadata=other_keys(about, *_CLAUDE_NOT_METADATA) or None), *others]


def _claude_parts(block: Json, into: Transcript) -> list[Part]:
    match block:
        case {"type": "text" | "voice_note", "text": str(text)}:
            citations = objects(block.get("citations"))
            cited = (citation.get("url") or field(citation, "details").get("url") for citation in citations)
            urls = dict.fromkeys(filter(None, map(text_or_none, cited)))
            return [Text(text), *(Citation(url, url, url) for url in urls)] if text else []
        case {"type": "thinking", "thinking": str(text)}:
            return [Reasoning(text)]
        case {"type": "tool_use", "name": str(name)}:
            return [ToolCall(name, block.get("input") or {}, text_or_none(block.get("id")))]
        case {"type": "tool_result"}:
            name, id = text_or_none(block.get("name")) or "", text_or_none(block.get("tool_use_id"))
            return [ToolOutput(name, _claude_output(block.get("content")), block.get("is_error") is True, id)]
        case {"type": "token_budget"}:
            into.pass_over("blocks", of_type=block["type"])
            return []
    return [AnyPart(block)]


def _claude_output(content: Any) -> Any:
    texts = [block.get("text") for block in objects(content) if block.get("type") == "text"]
    is_text = isinstance(content, list) and len(texts) == len(content) and all(isinstance(text, str) for text in texts)
    return "\n\n".join(map(str, texts)) if is_text else content or ""
