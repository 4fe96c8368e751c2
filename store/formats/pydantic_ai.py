"""pydantic-ai's messages, as ``ModelMessagesTypeAdapter`` dumps them.

A request holds parts of several roles, so each of its parts is a message here, and they are joined again on writing.
"""

import base64
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, Fold, usage_of
from store.formats.content import parse_arguments, read_arguments, read_base64, write_arguments
from store.formats.extras import RESPONSE_ONLY, as_read, lossless, note, noted, rest, restored
from store.formats.streams import INTERRUPTED, as_event, built, grow, index_in, update
from store.model.json import Json, copied, dumps, field, objects, text_or_none
from store.model.message import Message, Usage
from store.model.parts import (
    AnyPart,
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    output_parts,
)

_JOINED = "$joined"
_WHOLE = "$whole"
_URL_KINDS = ("image-url", "audio-url", "video-url", "document-url")
_DELTAS = ("content_delta", "signature_delta", "tool_name_delta", "args_delta", "tool_call_id")


class PydanticAIFold(Fold):
    """The events have no end mark of their own, so the whole ``ModelResponse`` serves as one."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._parts: dict[int | None, Json] = {}
        self._whole: Json | None = None

    def take(self, event: Json) -> None:
        kind, index = event.get("event_kind"), index_in(event, "index")
        if event.get("kind") == "response":
            self._whole, self.has_ended = built(event), True
        elif kind == "part_start" and field(event, "part"):
            self._parts[index] = built(event["part"])
        elif kind == "part_delta" and index in self._parts:
            _apply(field(event, "delta"), self._parts[index])

    def response(self) -> Any:
        return built(self._whole or {"parts": list(self._parts.values()), "state": "interrupted", "kind": "response"})


def _apply(delta: Json, part: Json) -> None:
    grow(part, "content", delta.get("content_delta"))
    grow(part, "tool_name", delta.get("tool_name_delta"))
    grow(part, "args", delta.get("args_delta"))
    if more := field(delta, "args_delta"):
        part["args"] = field(part, "args") | built(more)
    update(part, {"signature": delta.get("signature_delta"), "tool_call_id": delta.get("tool_call_id")})


class PydanticAICodec(Codec):
    fold_type = PydanticAIFold

    def event_of(self, event: Any) -> Json | None:
        kind = getattr(event, "event_kind", None)
        if kind == "part_start":
            from pydantic_ai.messages import ModelResponse

            part = self.as_json(ModelResponse([event.part]))["parts"][0]
            return as_event({"event_kind": kind, "index": event.index, "part": part})
        if kind == "part_delta":
            delta = {key: value for key in _DELTAS if (value := getattr(event.delta, key, None))}
            return as_event({"event_kind": kind, "index": event.index, "delta": delta})
        return None if kind else as_event(self.as_json(event))

    def read_response(self, data: Json) -> list[Message]:
        return self.read_message(data)

    def as_json(self, value: Any) -> Any:
        if getattr(value, "kind", None) not in ("request", "response"):
            return value
        from pydantic_ai.messages import ModelMessagesTypeAdapter

        try:
            return ModelMessagesTypeAdapter.dump_python([value], mode="json")[0]
        except ValueError as error:
            raise InvalidMessage("it holds a value that has no JSON form") from error

    def read_message(self, data: Json) -> list[Message]:
        parts = data.get("parts")
        if data.get("kind") not in ("request", "response") or objects(parts) != parts:
            raise InvalidMessage("it must have a list of parts, and be of kind request or response")
        envelope = rest(data, ("kind", "parts"))
        if data["kind"] == "response":
            counts = field(data, "usage")  # Its names are ours, since both are those of genai-prices.
            is_measured = counts and not counts.get("unmeasured_requests")
            is_interrupted = data.get("state") == INTERRUPTED
            message = Message(
                "assistant",
                [part for native in objects(parts) for part in _read_response_part(native)],
                model=text_or_none(data.get("model_name")),
                usage=usage_of(*map(counts.get, Usage.__struct_fields__)) if is_measured else None,
                response_id=text_or_none(data.get("provider_response_id")),
                stop_reason=INTERRUPTED if is_interrupted else text_or_none(data.get("finish_reason")),
            )
            return [replace(message, origin=self.name, extra=envelope or None)]
        messages = [_read_request_part(part) for part in objects(parts)] or [Message("user")]
        notes = [envelope, *({_JOINED: True} for _ in messages[1:])]
        return [replace(message, origin=self.name) for message in map(noted, messages, notes)]

    def write_message(self, message: Message) -> list[Any]:
        if message.role == "assistant":
            response = [as_read(part, _response_part) for part in message.content if not note(part, RESPONSE_ONLY)]
            return [restored({"parts": response, "kind": "response"}, message.extra)]
        parts: list[Any] = []
        for alone, run in groupby(message.content, lambda part: type(part) is ToolOutput or bool(note(part, _WHOLE))):
            held = list(run)
            parts += [as_read(part, _tool_return) for part in held] if alone else [_prompt(message, held)]
        if not message.content and note(message, "$part") is not None:
            parts.append(_prompt(message, []))
        entry = restored({"parts": parts, "kind": "request"}, message.extra)
        return [{**entry, _JOINED: True} if note(message, _JOINED) else entry]

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        messages: list[Json] = []
        for entry in entries:
            if entry.pop(_JOINED, False) and messages and messages[-1]["kind"] == "request":
                messages[-1]["parts"] += entry["parts"]
            else:
                messages.append(entry)
        return {"messages": messages}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "parameters_json_schema": schema}


def _read_item(item: Any) -> Part:
    """One piece of a user's prompt."""
    part: Part | None = None
    match item:
        case str():
            return Text(item)
        case {"kind": "text-content", "content": str(text)}:
            part = Text(text, extra={"$object": True})
        case {"kind": "binary", "media_type": mime_type, "data": data}:
            part = read_base64(mime_type, data)
        case {"kind": kind, "url": str(url)} if kind in _URL_KINDS:
            part = FileData(url, text_or_none(item.get("media_type")), extra={"$kind": kind})
    return lossless(part, item, _item)


def _item(part: Part) -> Json:
    if isinstance(part, InlineData):
        return {"kind": "binary", "media_type": part.mime_type, "data": base64.urlsafe_b64encode(part.data).decode()}
    if isinstance(part, FileData):
        family = (part.mime_type or "").partition("/")[0] + "-url"
        kind = note(part, "$kind") or (family if family in _URL_KINDS else "document-url")
        guessed = part.mime_type == "image/*"  # pydantic-ai insists on a type, and providers read the real one.
        return {"kind": kind, "url": part.file_uri, "media_type": "image/jpeg" if guessed else part.mime_type}
    return {"kind": "text-content", "content": describe(part)}


def _write_item(part: Part) -> Any:
    if type(part) is Text and not note(part, "$object"):
        return parse_arguments(part.text) if note(part, "$json") else part.text
    return as_read(part, _item)


def _is_file(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(_read_item(value), File)


def _read_request_part(native: Json) -> Message:
    kind, content = native.get("part_kind"), native.get("content")
    notes = {"$part": rest(native, ("part_kind", "content"))}
    if kind in ("system-prompt", "user-prompt") and isinstance(content, str):
        return Message(kind.removesuffix("-prompt"), content, extra=notes)
    if kind == "user-prompt" and isinstance(content, list):
        return Message("user", [_read_item(item) for item in content], extra={**notes, "$list": True})
    answers = kind in ("tool-return", "retry-prompt") and isinstance(native.get("tool_name"), str)
    part = lossless(_read_tool_return(native) if answers else None, native, _tool_return)
    # Whatever else is in a request is the framework's doing, and so opens no turn.
    role = "system" if str(kind).startswith("instruction") else "tool"
    return Message(role, [noted(part, {_WHOLE: True}) if isinstance(part, AnyPart) else part])


def _prompt(message: Message, parts: list[Part]) -> Json:
    content: Any = [_write_item(part) for part in parts]
    if message.role == "system":
        content = "\n\n".join(map(describe, parts))
    elif len(content) == 1 and isinstance(content[0], str) and not note(message, "$list"):
        content = content[0]
    kind = "system-prompt" if message.role == "system" else "user-prompt"
    return restored({"content": content, "part_kind": kind}, note(message, "$part"))


def _read_tool_return(native: Json) -> ToolOutput:
    value, outcome = native.get("content"), native.get("outcome")
    notes: Json = {"$outcome": outcome} if outcome != "success" else {}
    if native["part_kind"] == "retry-prompt":
        notes["$retry"] = True
    if _is_file(value):
        value, notes["$one"] = [_read_item(value)], True
    elif isinstance(value, list) and any(map(_is_file, value)):
        value = [
            _read_item(item) if isinstance(item, str) or _is_file(item) else Text(dumps(item), extra={"$json": True})
            for item in value
        ]
    failed = True if "$retry" in notes or outcome not in (None, "success") else None
    return ToolOutput(native["tool_name"], value, failed, text_or_none(native.get("tool_call_id")), extra=notes or None)


def _tool_return(output: ToolOutput) -> Json:
    if not (parts := output_parts(output)):
        content = copied(output.output)
    else:
        content = [_write_item(part) for part in parts]
        content = content[0] if len(content) == 1 and note(output, "$one") else content
    retry = output.is_error and note(output, "$retry")
    entry = {"tool_name": output.name, "content": content, "part_kind": "retry-prompt" if retry else "tool-return"}
    if output.call_id is not None:
        entry["tool_call_id"] = output.call_id
    notes = output.extra or {}
    if output.is_error and not retry:
        entry["outcome"] = notes.get("$outcome") or "failed"
    elif not retry and notes.get("$outcome", "success") is not None:
        entry["outcome"] = "success"
    return entry


def _read_response_part(native: Json) -> list[Part]:
    part: Part | None = None
    match native:
        case {"part_kind": "text", "content": str(text)}:
            part = Text(text)
        case {"part_kind": "thinking", "content": str(text)}:
            part = Reasoning(text)
        case {"part_kind": "tool-call", "tool_name": str(name)}:
            args, notes = native.get("args"), None
            if isinstance(args, str):
                args, spelling = read_arguments(args)
                notes = {**(spelling or {}), "$text": True}
            part = ToolCall(name, args, text_or_none(native.get("tool_call_id")), extra=notes)
        case {"part_kind": "file", "content": {"media_type": mime_type, "data": data}}:
            part = read_base64(mime_type, data)
    sources = [source for cited in objects(native.get("citations")) for source in objects(cited.get("sources"))]
    return [lossless(part, native, _response_part), *map(_read_source, sources)]


def _read_source(source: Json) -> Citation:
    uri = text_or_none(source.get("url")) or ""
    resource_id = text_or_none(source.get("document_id")) or uri
    return Citation(resource_id, text_or_none(source.get("title")) or resource_id, uri, extra={RESPONSE_ONLY: True})


def _response_part(part: Part) -> Json:
    if isinstance(part, ToolCall):
        args = write_arguments(part) if note(part, "$text") else copied(part.args)
        call = {"tool_name": part.name, "args": args, "part_kind": "tool-call"}
        return call if part.call_id is None else {**call, "tool_call_id": part.call_id}
    if isinstance(part, InlineData):
        return {"content": _item(part), "part_kind": "file"}
    return {"content": describe(part), "part_kind": "thinking" if isinstance(part, Reasoning) else "text"}
