"""LangChain's messages, as ``message_to_dict`` gives them. Its other two dumps are read as that one."""

from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.anthropic.rules import links_of
from store.formats.claude import FrameworkRules
from store.formats.codec import Codec, Fold, count_of, usage_of
from store.formats.content import (
    as_object,
    read_arguments,
    read_base64,
    read_url,
    write_arguments,
    write_base64,
    write_url,
)
from store.formats.extras import as_read, leftover, lossless, note, noted, rest, restored
from store.formats.rules import Links, plain_name
from store.formats.streams import as_event, built, grow, update
from store.model.json import Json, as_text, copied, field, objects, plain, text_or_none
from store.model.message import Message, Usage
from store.model.parts import (
    AnyPart,
    File,
    FileData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    output_parts,
)

_GROWING = ("text", "thinking", "reasoning", "signature", "name", "args")
_CALL_BLOCKS = ("tool_use", "input_json_delta", "function_call", "tool_call", "tool_call_chunk")
"""These repeat what ``tool_call_chunks`` has."""


class LangChainFold(Fold):
    """An event is the dump of an ``AIMessageChunk``. The last chunk is marked as the last."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._text: Json = {"content": ""}
        self._blocks: dict[object, Json] = {}
        self._calls: dict[object, Json] = {}
        self._metadata: Json = {}
        self._usage: Json = {}

    def take(self, event: Json) -> None:
        grow(self._text, "content", event.get("content"))
        for block in objects(event.get("content")):
            if block.get("type") not in _CALL_BLOCKS:
                _merge(self._blocks, block)
        for call in objects(event.get("tool_call_chunks")):
            _merge(self._calls, call)
        update(self._metadata, field(event, "response_metadata"))
        _add_up(self._usage, field(event, "usage_metadata"))
        self.has_ended = self.has_ended or event.get("chunk_position") == "last"

    def response(self) -> Json:
        text, blocks = built(self._text["content"]), built(list(self._blocks.values()))
        content = [*([{"type": "text", "text": text}] if text else []), *blocks] if blocks else text
        body: Json = {"type": "ai", "content": content, "response_metadata": built(self._metadata)}
        for call in built(list(self._calls.values())):
            args = read_arguments(call.get("args") or "{}")[0]
            key, args = ("tool_calls", args) if isinstance(args, dict) else ("invalid_tool_calls", call.get("args"))
            body.setdefault(key, []).append({"name": call.get("name") or "", "args": args, "id": call.get("id")})
        return {**body, "usage_metadata": built(self._usage)} if self._usage else body


def _merge(blocks: dict[object, Json], piece: Json) -> None:
    """Pieces with the same index are one block, and a piece with none stands alone."""
    index = piece.get("index")
    whole = blocks.setdefault(index if isinstance(index, int | str) else (len(blocks),), {})
    for key, value in piece.items():
        if key in _GROWING and type(value) is str:
            grow(whole, key, value)
        elif not whole.get(key):
            update(whole, {key: value})


def _add_up(total: Json, counts: Json) -> None:
    for key, count in counts.items():
        if type(count) is dict and type(total.setdefault(key, {})) is dict:
            _add_up(total[key], count)
        elif type(count) is int and type(total.setdefault(key, 0)) is int:
            total[key] += count


_TYPES = {"system": "system", "user": "human", "assistant": "ai", "tool": "tool"}
_ROLES = {**{kind: role for role, kind in _TYPES.items()}, "function": "tool"}
_FILE_KINDS = ("image", "audio", "video", "file")
_STREAMED = ("content", "tool_call_chunks", "response_metadata", "usage_metadata", "chunk_position")
# A call can stand in the content too, in its provider's spelling.
_MIRRORS = {
    "tool_use": {"id": "call_id", "name": "name", "input": "args"},
    "tool_call": {"id": "call_id", "name": "name", "args": "args"},
    "function_call": {"call_id": "call_id", "name": "name", "arguments": "arguments"},
}


class LangChainCodec(Codec):
    fold_type = LangChainFold

    def event_of(self, event: Any) -> Json | None:
        """Most of a chunk's fields are empty, or say the same as its ``tool_call_chunks``."""
        if not hasattr(event, "tool_call_chunks"):
            return as_event(event)
        return as_event({key: value for key in _STREAMED if (value := getattr(event, key))})

    def read_response(self, data: Json) -> list[Message]:
        return self.read_message(data)

    def as_json(self, value: Any) -> Any:
        if hasattr(value, "model_dump") and not isinstance(value, type):
            return plain(value.model_dump(), "The message")[0]
        return value

    def read_message(self, data: Json) -> list[Message]:
        body = field(data, "data") or field(data, "kwargs") or data
        kind = data.get("type") if "data" in data else body.get("type")
        content = body.get("content")
        if not isinstance(kind, str) or not isinstance(content, (str, list)):
            raise InvalidMessage("it must have a type, and text or a list as its content")
        base = kind.removesuffix("MessageChunk").lower()
        role = text_or_none(body.get("role")) if base == "chat" else _ROLES.get(base)
        if role is None:
            raise InvalidMessage("its type is no kind of message")
        notes: Json = {} if kind == _TYPES.get(role) else {"$type": kind}
        parts: list[Part] = [_read_block(block) for block in content] if isinstance(content, list) else []
        if role == "tool" and base != "chat":
            name, call_id = text_or_none(body.get("name")) or "", text_or_none(body.get("tool_call_id"))
            failed = True if body.get("status") == "error" else None
            parts = [ToolOutput(name, parts or content, failed, call_id)]
        elif isinstance(content, list):
            notes["$list"] = True
        elif content:
            parts.append(Text(content))
        if role == "assistant":
            parts = _with_calls(parts, body)
        message = Message(role, parts, origin=self.name, extra=notes)
        if role != "tool":
            message = replace(message, name=text_or_none(body.get("name")))
        if role == "assistant":
            message = _with_response_fields(message, body)
        written = self.write_message(message)[0]["data"]
        return [replace(message, extra={**leftover(body, written), **notes} or None)]

    def write_message(self, message: Message) -> list[Any]:
        kind = note(message, "$type") or _TYPES.get(message.role, "human")
        outputs = [part for part in message.content if isinstance(part, ToolOutput)]
        others: list[Part] = [part for part in message.content if not isinstance(part, ToolOutput)]
        if message.role == "tool" and len(outputs) == 1 and not others:
            return [_entry(kind, _result(outputs[0]), message.extra)]
        results = [_entry("tool", _result(output)) for output in outputs]
        if outputs and not others:
            return results
        if kind == "tool":
            kind = "human"
        return [*results, _entry(kind, _message_body(message, others), message.extra)]

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", "function": super().write_tool(name, description, schema)}


class LangChainRules(FrameworkRules):
    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall and note(part, "$invalid"):  # Its ``extra`` only says why it was invalid.
            return ToolCall(plain_name(part.name), as_object(part.args), part.call_id)
        return super().mend_part(part, role)

    def links(self, part: Part) -> Links:
        """The blocks of Claude's own tools are kept as Anthropic spells them."""
        return links_of(part)


def _entry(kind: str, body: Json, extra: Json | None = None) -> Json:
    return {"type": kind, "data": restored(body, extra)}


def _with_response_fields(message: Message, body: Json) -> Message:
    counts, report = field(body, "usage_metadata"), field(body, "response_metadata")
    return replace(
        message,
        model=text_or_none(report.get("model_name") or report.get("model")),
        usage=_usage(counts) if counts else None,
        response_id=text_or_none(report.get("id")),
        stop_reason=text_or_none(report.get("finish_reason") or report.get("stop_reason")),
    )


def _usage(counts: Json) -> Usage:
    inputs, outputs = field(counts, "input_token_details"), field(counts, "output_token_details")

    def total(*kinds: str) -> int:
        """For OpenAI, a key can begin with the tier of service, as ``flex_cache_read`` does."""
        return sum(count_of(count) for key, count in inputs.items() if key.endswith(kinds))

    # Where Anthropic gives the writes by their lifetime, LangChain may set their sum to 0.
    written = total("cache_creation") or total("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
    return usage_of(
        *(counts.get("input_tokens"), counts.get("output_tokens"), total("cache_read"), written),
        cache_write_1h_tokens=total("ephemeral_1h_input_tokens"),
        input_audio_tokens=inputs.get("audio"),
        output_audio_tokens=outputs.get("audio"),
    )


def _read_block(block: Any) -> Part:
    part: Part | None = None
    match block:
        case str():
            return Text(block, extra={"$bare": True})
        case {"type": "text", "text": str(text)}:
            part = Text(text)
        case {"type": "thinking" | "reasoning" as key}:
            part = Reasoning(text_or_none(block.get(key)) or "", extra={"$key": key})
        case {"type": "image_url", "image_url": {"url": url}}:
            part = (file := read_url(url, "image/*")) and noted(file, {"$kind": "image_url"})
        case {"type": "image" | "document" as kind, "source": {"media_type": mime_type, "data": data}}:
            part = (file := read_base64(mime_type, data)) and noted(file, {"$kind": kind, "$source": True})
        case {"type": kind, "url": str(url)} if kind in _FILE_KINDS:
            mime_type = text_or_none(block.get("mime_type"))
            notes = {"$kind": kind} if mime_type else {"$kind": kind, "$guessed": True}
            part = FileData(url, mime_type or (None if kind == "file" else f"{kind}/*"), extra=notes)
        case {"type": kind, "mime_type": mime_type} if kind in _FILE_KINDS:
            key = "base64" if "base64" in block else "data"
            part = (file := read_base64(mime_type, block.get(key))) and noted(file, {"$kind": kind, "$key": key})
    return lossless(part, block, _block)


def _block(part: Part) -> Json:
    if isinstance(part, Reasoning):
        key = str(note(part, "$key") or "reasoning")
        return {"type": key, key: part.text}
    if not isinstance(part, File):
        return {"type": "text", "text": describe(part)}
    family = (part.mime_type or "").partition("/")[0]
    kind = note(part, "$kind") or (family if family in _FILE_KINDS else "file")
    if kind == "image_url":
        return {"type": kind, kind: {"url": write_url(part)}}
    if isinstance(part, FileData):
        has_type = part.mime_type and not part.mime_type.endswith("/*") and not note(part, "$guessed")
        return {"type": kind, "url": part.file_uri, **({"mime_type": part.mime_type} if has_type else {})}
    if note(part, "$source"):
        return {"type": kind, "source": {"media_type": part.mime_type, "data": write_base64(part)}}
    return {"type": kind, note(part, "$key") or "base64": write_base64(part), "mime_type": part.mime_type}


def _write_block(part: Part) -> Any:
    return part.text if type(part) is Text and note(part, "$bare") else as_read(part, _block)


def _with_calls(parts: list[Part], body: Json) -> list[Part]:
    """``parts``, followed by the calls. A block that repeats a call becomes a note on it, so both change together."""
    calls: list[ToolCall] = []
    for key, notes in (("tool_calls", None), ("invalid_tool_calls", {"$invalid": True})):
        for native in objects(body.get(key)):
            name, call_id = text_or_none(native.get("name")) or "", text_or_none(native.get("id"))
            call = ToolCall(name, native.get("args"), call_id, extra=notes)
            calls.append(noted(call, leftover(native, _call(call))))
    kept: list[Part] = []
    for at, part in enumerate(parts):
        block = part.value if isinstance(part, AnyPart) and isinstance(part.value, dict) else {}
        keys = _MIRRORS.get(str(block.get("type")), {})
        call_id = block.get(next(iter(keys))) if keys else None
        with_that_id = (index for index, call in enumerate(calls) if call_id and call.call_id == call_id)
        repeated = [index for index in with_that_id if not note(calls[index], "$block")]
        if not repeated:
            kept.append(part)
            continue
        call = noted(calls[repeated[0]], read_arguments(block.get("arguments", ""))[1] or {})
        same = {key: name for key, name in keys.items() if key in block and block[key] == _mirrored(call, name)}
        calls[repeated[0]] = noted(call, {"$block": [at, same, rest(block, same)]})
    return [*kept, *calls]


def _mirrored(call: ToolCall, name: str) -> Any:
    return write_arguments(call) if name == "arguments" else copied(getattr(call, name))


def _call(call: ToolCall) -> Json:
    return {"name": call.name, "args": copied(call.args), "id": call.call_id}


def _message_body(message: Message, parts: list[Part]) -> Json:
    calls = [part for part in parts if isinstance(part, ToolCall)]
    shown = [part for part in parts if not isinstance(part, ToolCall)]
    content: Any = [_write_block(part) for part in shown]
    mirrored = [call for call in calls if note(call, "$block")]
    for call in sorted(mirrored, key=lambda call: note(call, "$block")[0]):
        at, same, others = note(call, "$block")
        content.insert(at, restored({key: _mirrored(call, name) for key, name in same.items()}, others))
    all_text = all(type(part) is Text and part.extra is None for part in shown)
    if all_text and len(shown) <= 1 and not mirrored and not note(message, "$list"):
        content = "".join(map(describe, shown))
    body = {"content": content}
    for call in calls:
        key = "invalid_tool_calls" if note(call, "$invalid") else "tool_calls"
        body.setdefault(key, []).append(restored(_call(call), call.extra))
    return body if message.name is None else {**body, "name": message.name}


def _result(output: ToolOutput) -> Json:
    parts = output_parts(output)
    content = [_write_block(part) for part in parts] if parts else [] if output.output == [] else as_text(output.output)
    body = {"content": content, "tool_call_id": output.call_id or "", "name": output.name or None}
    return {**body, "status": "error"} if output.is_error else body
