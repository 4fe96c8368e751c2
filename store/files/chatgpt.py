"""The conversations of ChatGPT's data export. Each is a tree, in which an edit or a new answer is a branch."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from store.files.reader import grow, other_keys, time_of
from store.files.records import Unreadable
from store.files.transcript import Transcript
from store.formats.arguments import parse_arguments
from store.formats.extras import Json, field, objects, text_or_none
from store.model.message import Message
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput, output_parts

_WORDS = ("title", "url", "text", "result", "user_profile", "user_instructions", "model_set_context")
"""The keys that hold what was said, in the kinds of content that have no parts."""
_CONTEXT = ("user_editable_context", "model_editable_context")


def recognises(data: Any) -> bool:
    nodes = objects(list(field(data, "mapping").values()))
    return any("message" in node for node in nodes) or (
        isinstance(data, dict) and {"mapping", "current_node"} <= {*data}
    )


def read(data: Json, into: Transcript) -> None:
    mapping = data["mapping"]
    if not isinstance(mapping, dict) or len(objects(list(mapping.values()))) < len(mapping):
        raise Unreadable("its mapping must be an object of nodes.")
    oldest_first = sorted(mapping, key=lambda key: time_of(field(mapping[key], "message").get("create_time")) or 0)
    parents = {key: text_or_none(mapping[key].get("parent")) for key in oldest_first}
    followers = Counter(parents.values())
    current = text_or_none(data.get("current_node"))
    if current not in parents:
        current = next((key for key in reversed(oldest_first) if not followers[key]), None)
    # The first exports have no id, and a conversation's place in the list changes from one export to the next.
    root = next((key for key, parent in parents.items() if parent is None), None)
    into.id = text_or_none(data.get("conversation_id") or data.get("id")) or root or into.id
    into.title = text_or_none(data.get("title")) or None
    into.metadata = other_keys(data, "mapping", "current_node", "conversation_id", "id", "title")
    grow(into, parents, current, lambda key: _add(into, key, mapping[key].get("message"), followers[parents[key]] == 1))
    time = time_of(data.get("create_time"))
    for node in into.nodes:
        node.time = node.time or (time if node.parent is None else into.nodes[node.parent].time)


def _add(into: Transcript, key: str, native: Any, is_only_follower: bool) -> None:
    if native is None:
        return
    author, content, about = field(native, "author"), field(native, "content"), field(native, "metadata")
    if not (role := text_or_none(author.get("role"))):
        raise Unreadable("one of its messages has no author.")
    kind, recipient = content.get("content_type"), text_or_none(native.get("recipient")) or "all"
    message = Message(
        "system" if kind in _CONTEXT else role,
        _parts(content),
        timestamp=time_of(native.get("create_time")),
        model=text_or_none(about.get("model_slug")) if role == "assistant" else None,
        metadata=other_keys(about | {"channel": native.get("channel")}, "model_slug", "parent_id", "timestamp_")
        or None,
    )
    if role == "tool":
        failed = (
            kind == "system_error"
            or field(about, "aggregate_result").get("status") == "failed_with_in_kernel_exception"
        )
        _add_result(into, key, replace(message, name=text_or_none(author.get("name"))), failed, is_only_follower)
    elif role == "assistant" and recipient != "all":
        into.add(replace(message, content=[ToolCall(recipient, parse_arguments(message.text() or ""), key)]), key=key)
    elif kind == "reasoning_recap":
        into.pass_over("messages", kind)
    elif message.content:
        into.add(message, key=key)
    else:
        into.pass_over("empty messages")


def _add_result(into: Transcript, key: str, message: Message, failed: bool, is_only_follower: bool) -> None:
    """Add a tool's message. Consecutive results of one call become one output, and some results have no call."""
    before = None if into.leaf is None else into.nodes[into.leaf]
    last = before.message.content[-1] if before and before.message.content else None
    if isinstance(last, ToolCall):
        output = ToolOutput(last.name, _output(message.content), failed or None, last.call_id)
        into.add(replace(message, content=[output], name=None), key=key)
    elif before and isinstance(last, ToolOutput) and is_only_follower:
        earlier: list[Part] = output_parts(last) or ([Text(last.output)] if last.output else [])
        output = replace(last, output=_output(earlier + message.content), is_error=failed or last.is_error)
        before.message = replace(before.message, content=[output])
    elif message.content:
        into.add(message, key=key)
    else:
        into.pass_over("empty messages")


def _output(parts: list[Part]) -> str | list[Part]:
    texts = [part.text for part in parts if isinstance(part, Text)]
    return "\n\n".join(texts) if len(texts) == len(parts) else parts


def _parts(content: Json) -> list[Part]:
    if isinstance(content.get("parts"), list):
        return [_part(part) for part in content["parts"] if part]
    if "thoughts" in content:
        thoughts = [(one.get("summary"), one.get("content")) for one in objects(content["thoughts"])]
        return [Reasoning("\n\n".join(str(text) for text in thought if text)) for thought in thoughts]
    if any(key in content for key in _WORDS):
        words = "\n".join(filter(None, (text_or_none(content.get(key)) for key in _WORDS)))
        return [Text(words)] if words else []
    return [AnyPart(content)] if other_keys(content, "content_type") else []


def _part(native: Any) -> Part:
    match native:
        case str(text) | {"text": str(text)}:
            return Text(text)
        case {"asset_pointer": str(pointer), "content_type": str(kind)}:
            return FileData(pointer, f"{kind.partition('_')[0]}/*")
    return AnyPart(native)
