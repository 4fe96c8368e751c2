"""How Bedrock's Converse API is spelled."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from store.errors import InvalidMessage
from store.formats.cache_marks import CACHE_POINTS
from store.formats.claude import read_usage
from store.formats.codec import BlockFold, Codec, bill_of, merged, role_of, with_bill
from store.formats.content import as_bytes, attached, first_text, is_attached, parse_arguments, write_citation
from store.formats.extras import RESPONSE_ONLY, lossless, note, noted, rest, restored
from store.formats.streams import extend, grow, index_in, update
from store.model.json import Json, as_text, copied, dumps, field, loads, objects, present, text_or_none
from store.model.message import Message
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
from store.tokens.media import PDF

# Images, documents, video and sound. boto3 has bytes where the wire has base64.

_OFFICE = "application/vnd.openxmlformats-officedocument"
_TYPES = {
    "image": {name: f"image/{name}" for name in ("png", "jpeg", "gif", "webp")},
    "document": {
        "pdf": PDF, "csv": "text/csv", "html": "text/html", "txt": "text/plain", "md": "text/markdown",
        "doc": "application/msword", "docx": f"{_OFFICE}.wordprocessingml.document",
        "xls": "application/vnd.ms-excel", "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    },
    "video": {
        "mp4": "video/mp4", "webm": "video/webm", "mpeg": "video/mpeg", "mkv": "video/x-matroska",
        "mov": "video/quicktime", "flv": "video/x-flv", "wmv": "video/x-ms-wmv", "three_gp": "video/3gpp",
    },
    "audio": {"mp3": "audio/mpeg", **{name: f"audio/{name}" for name in ("wav", "aac", "flac", "ogg", "opus", "mp4")}},
}  # fmt: skip
FILE_KINDS = tuple(_TYPES)
_BLOCK_OF = {mime_type: (kind, name) for kind, types in _TYPES.items() for name, mime_type in types.items()}
_BINARY_KEYS = ("bytes", "redactedContent")
_FREE_JSON = ("input", "json")


def kind_of(file: File) -> str:
    """The key of the block that holds ``file``."""
    kind = note(file, "$kind")
    return str(kind) if kind in FILE_KINDS else _BLOCK_OF.get(file.mime_type or "", ("document", ""))[0]


def file_format(file: File) -> str:
    """Empty for a type that Converse has no name for."""
    return _BLOCK_OF.get(file.mime_type or "", ("", ""))[1]


def read_file(kind: str, body: Json) -> tuple[File | None, Json]:
    """The part, and ``body`` as boto3 has it."""
    otherwise = "application/octet-stream" if kind == "document" else f"{kind}/*"
    mime_type, source = _TYPES[kind].get(str(body.get("format")), otherwise), field(body, "source")
    file: File | None = None
    if (data := as_bytes(source.get("bytes"))) is not None:
        file, body = InlineData(mime_type, data), {**body, "source": {**source, "bytes": data}}
    elif isinstance(uri := field(source, "s3Location").get("uri"), str):
        file = FileData(uri, mime_type)
    elif isinstance(text := source.get("text"), str):
        mime_type = mime_type if mime_type.startswith("text/") else "text/plain"
        file = InlineData(mime_type, text.encode("utf-8", "replace"), extra={"$text": True})
    return file and noted(file, {} if kind_of(file) == kind else {"$kind": kind}), body


def write_file(file: File) -> Json:
    source: Json
    if isinstance(file, FileData):
        source = {"s3Location": {"uri": file.file_uri}}
    else:
        source = {"text": file.data.decode("utf-8", "replace")} if note(file, "$text") else {"bytes": file.data}
    return {"format": file_format(file), "source": source}


def with_base64(value: Any) -> Any:
    """A block as JSON can hold it."""
    if isinstance(value, dict):
        return {key: with_base64(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(with_base64, value))
    return base64.b64encode(value).decode() if isinstance(value, (bytes, bytearray, memoryview)) else value


def with_bytes(value: Any, key: str = "") -> Any:
    """A copy of a stored block, as boto3 takes it. A tool's own JSON is left alone, whatever its keys are called."""
    if isinstance(value, dict):
        return {name: with_bytes(item, key if key in _FREE_JSON else name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_bytes(item, key) for item in value]
    return as_bytes(value) or value if key in _BINARY_KEYS else value


# Content blocks. Each has one key, and a part's ``extra`` is about the object under that key.

NO_OUTPUT = "[The tool gave no output.]"
_STATUSES = {"error": True, "success": False}


def read_blocks(blocks: Iterable[Any], role: str) -> tuple[list[Part], list[Any]]:
    """The parts, and the cache points that come before the first of them."""
    parts: list[Part] = []
    leading: list[Any] = []
    for block in blocks:
        match block:
            case {"cachePoint": dict(point), **others} if not others:
                if parts:
                    parts[-1] = noted(parts[-1], {CACHE_POINTS: [*(note(parts[-1], CACHE_POINTS) or ()), point]})
                else:
                    leading.append(point)
            case {"citationsContent": dict(body), **others} if not others:
                cited = _read_cited(body)
                parts += cited if write_blocks(cited) == [block] else [AnyPart(block)]
            case _:
                parts.append(_read_block(block, role))
    return parts, leading


def _read_block(block: Any, role: str) -> Part:
    part: Part | None = None
    body: Any = None
    match block if isinstance(block, dict) and len(block) == 1 else None:
        case {"text": str(text)}:
            return Text(text)
        case {"json": value} if role == "tool":
            return Text(dumps(value), extra={"$json": True})
        case {"guardContent": {"text": {"text": str(text)} as body}}:
            part = Text(text, extra={"$kind": "guardContent"})
        case {"toolUse": {"name": str(name)} as body} if body.get("type") != "server_tool_use":
            args = body.get("input")
            part = ToolCall(name, {} if args is None else args, text_or_none(body.get("toolUseId")))
        case {"toolResult": {"content": list(content)} as body} if not (role == "assistant" and "type" in body):
            part = _read_result(content, body)
            body = {**body, "content": _result_content(part)}
        case {"reasoningContent": {"reasoningText": {"text": str(text)} as body}}:
            part = Reasoning(text)
        case {"reasoningContent": {"redactedContent": sealed}} if (data := as_bytes(sealed)) is not None:
            return Reasoning("", extra={"$redacted": True, "data": with_base64(data)})
        case dict() if (kind := next(iter(block))) in FILE_KINDS:
            part, body = read_file(kind, field(block, kind))
    part = lossless(part, body, _body)
    return AnyPart(with_base64(block)) if type(part) is AnyPart else part


def _read_result(content: list[Any], body: Json) -> ToolOutput:
    output: Any
    notes: Json | None = None
    match content:
        case []:
            output, notes = "", {"$list": True}
        case [{"text": str(output), **others}] if output.strip() and not others:
            pass
        case [{"json": dict(output), **others}] if not others:
            notes = {"$value": True}
        case _:
            output = [_read_block(block, "tool") for block in content]
    failed = _STATUSES.get(str(body.get("status")))
    return ToolOutput("", output, failed, text_or_none(body.get("toolUseId")), extra=notes)


def _read_cited(body: Json) -> list[Part]:
    """The cited text, if the block has any of its own, and then its sources."""
    texts = [Text(str(item.get("text"))) for item in objects(body.get("content"))]
    sources = [attached(_read_citation(item), item) for item in objects(body.get("citations"))]
    if sources and not texts:
        sources[0] = noted(sources[0], {"$alone": True})
    return [*texts, *sources]


def _read_citation(citation: Json) -> Citation:
    location = field(citation, "location")
    uri = first_text(field(location, "web"), "url") or first_text(citation, "source")
    indexes = (field(location, key).get("documentIndex", 0) for key in location)
    resource_id = uri or f"document-{next(indexes, 0)}"
    excerpt = "\n".join(str(item.get("text", "")) for item in objects(citation.get("sourceContent")))
    return Citation(resource_id, text_or_none(citation.get("title")) or resource_id, uri, excerpt or None)


def write_blocks(parts: Iterable[Part]) -> list[Any]:
    blocks: list[Any] = []
    for part in parts:
        if part.extra is None:
            blocks.append(_block(part))
            continue
        if type(part) is Citation and is_attached(part):
            _cite(part, blocks)
        elif not part.extra.get(RESPONSE_ONLY):
            blocks.append(_block(part))
        blocks += cache_points(part.extra)
    return blocks


def cache_points(extra: Json | None) -> list[Json]:
    return [{"cachePoint": copied(point)} for point in objects(extra.get(CACHE_POINTS))] if extra else []


def _cite(citation: Citation, blocks: list[Any]) -> None:
    last = blocks[-1] if blocks and isinstance(blocks[-1], dict) and not note(citation, "$alone") else {}
    if "text" in last:
        blocks[-1] = {"citationsContent": {"content": [last]}}
    elif not field(last, "citationsContent").get("citations"):
        blocks.append({"citationsContent": {}})
    blocks[-1]["citationsContent"].setdefault("citations", []).append(write_citation(citation))


def _block(part: Part) -> Any:
    if type(part) is Text and part.extra is None:
        return {"text": part.text}
    if type(part) is AnyPart:
        return with_bytes(part.value)
    body = restored(_body(part), part.extra)
    match part:
        case ToolCall():
            return {"toolUse": body}
        case ToolOutput():
            return {"toolResult": body}
        case Reasoning() if note(part, "$redacted"):
            return {"reasoningContent": {"redactedContent": as_bytes(note(part, "data")) or b""}}
        case Reasoning():
            return {"reasoningContent": {"reasoningText": body}}
        case FileData() | InlineData():
            return {kind_of(part): body}
        case Text() if note(part, "$kind") == "guardContent":
            return {"guardContent": {"text": body}}
        case Text() if note(part, "$json"):
            try:
                return {"json": loads(part.text)}
            except ValueError:  # It has been shortened.
                pass
    return {"text": body["text"]}


def _body(part: Part) -> Json:
    if type(part) is ToolCall:
        return {"toolUseId": part.call_id or "", "name": part.name, "input": copied(part.args)}
    if type(part) is ToolOutput:
        body: Json = {"toolUseId": part.call_id or "", "content": _result_content(part)}
        if part.is_error is not None:
            body["status"] = "error" if part.is_error else "success"
        return body
    return write_file(part) if isinstance(part, File) else {"text": describe(part)}


def _result_content(output: ToolOutput) -> list[Any]:
    """Bedrock refuses a result that is empty or blank."""
    if parts := output_parts(output):
        return write_blocks(parts)
    if type(output.output) is dict and note(output, "$value"):
        return [{"json": copied(output.output)}]
    text = as_text(output.output)
    if text and not text.isspace():
        return [{"text": text}]
    return [] if note(output, "$list") else [{"text": NO_OUTPUT}]


# Streams.

_PIECES = "(bytes)"
"""The key for a block's bytes, until they are joined."""


class BedrockFold(BlockFold):
    """No event starts text or reasoning, so a block has a body under each kind that its deltas name."""

    def take(self, event: Json) -> None:
        if body := field(event, "contentBlockDelta"):
            block = self._by_index.get(index := index_in(body, "contentBlockIndex"))
            if block is None or block.is_stopped:
                block = self._start(index, {})
            for kind, delta in field(body, "delta").items():
                _take_delta(block.body, kind, delta)
        elif body := field(event, "contentBlockStart"):
            bodies = {kind: start for kind, start in field(body, "start").items() if start and isinstance(start, dict)}
            self._start(index_in(body, "contentBlockIndex"), bodies)
        elif "contentBlockStop" in event:
            self._stop(index_in(field(event, "contentBlockStop"), "contentBlockIndex"))
        elif "messageStop" in event:
            self.has_ended = True
            update(self._response, field(event, "messageStop"))
        else:
            update(self._response, field(event, "metadata"))

    def response(self) -> Json:
        blocks = []
        for block, is_whole in self._built():
            blocks += [_unstreamed(kind, body, is_whole=is_whole) for kind, body in block.items()]
        message = {"role": "assistant", "content": list(filter(None, blocks))}
        return {**copied(self._response), "output": {"message": message}}


def _take_delta(block: Json, kind: str, delta: Any) -> None:
    if kind in ("text", "citation"):
        body = block.setdefault("text", {})
        grow(body, "text", delta)
        if isinstance(delta, dict):
            extend(body, "citations", [delta])
    elif kind == "toolResult":
        extend(block.setdefault(kind, {}), "content", objects(delta))
    elif isinstance(delta, dict) and kind in ("toolUse", "reasoningContent", "image"):
        body = block.setdefault(kind, {})
        for key in ("input", "text", "signature"):
            grow(body, key, delta.get(key))
        source = field(delta, "source")
        if (binary := delta.get("redactedContent") or source.get("bytes")) and (data := as_bytes(binary)):
            extend(body, _PIECES, [data])
        elif source:
            body["source"] = copied(source)


def _unstreamed(kind: str, body: Json, *, is_whole: bool) -> Json | None:
    binary = b"".join(body.pop(_PIECES, ()))
    if kind == "text":
        text, cited = body.pop("text", ""), body
        if cited and (text or is_whole):
            return {"citationsContent": {"content": [{"text": text}], **cited} if text else cited}
        return {"text": text} if text else None
    if kind == "toolUse":
        arguments = body.get("input") or {}
        body["input"] = parse_arguments(arguments) if isinstance(arguments, str) else arguments
        is_valid = body.get("type") != "server_tool_use" or (is_whole and not isinstance(body["input"], str))
        return {kind: body} if is_valid and "name" in body else None
    if kind == "reasoningContent" and not binary:
        return {kind: {"reasoningText": {"text": "", **(body if is_whole else present(body, "signature"))}}}
    if not is_whole:
        return None
    if kind == "reasoningContent":
        return {kind: {"redactedContent": binary}}
    return {kind: {**body, "source": {"bytes": binary}} if binary else body}


# Messages, requests and responses.

STAND_IN = "No longer available. Do not call it."
"""The description of a tool that is defined only because the history calls it."""


class BedrockCodec(Codec):
    model_key = "modelId"
    has_system_key = True
    fold_type = BedrockFold
    system_argument = "system"
    counted_arguments = ("outputConfig", "promptVariables")
    nested_arguments = ("toolConfig",)

    def is_response(self, data: Json) -> bool:
        return "message" in field(data, "output") or "stopReason" in data

    def read_request(self, request: Json) -> list[Message]:
        system = self._system_in(request, (list, tuple), "a list of blocks")
        return ([] if system is None else [self._message("system", system, {})]) + super().read_request(request)

    def read_response(self, data: Json) -> list[Message]:
        reply = field(field(data, "output"), "message")
        if not reply:
            raise InvalidMessage("the response has no message")
        message = self._message("assistant", list(map(_as_input, objects(reply.get("content")))), {})
        return [with_bill(message, self.read_bill(data), stop_reason=text_or_none(data.get("stopReason")))]

    def read_bill(self, data: Json) -> Message:
        counts = field(data, "usage")
        hourly = (kept.get("inputTokens") for kept in objects(counts.get("cacheDetails")) if kept.get("ttl") == "1h")
        keys = "inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"
        return bill_of(
            model=field(field(data, "trace"), "promptRouter").get("invokedModelId"),  # Only a router names it.
            response_id=field(data, "ResponseMetadata").get("RequestId"),
            usage=read_usage(counts, *keys, cache_write_1h_tokens=next(hourly, None)),
        )

    def read_message(self, data: Json) -> list[Message]:
        role, content = role_of(data), data.get("content")
        if not isinstance(content, (list, tuple)):
            raise InvalidMessage("its content must be a list of blocks")
        extra = rest(data, ("role", "content"))
        if role in ("system", "tool"):
            extra["$role"] = role
        return [self._message(role, content, extra)]

    def _message(self, role: str, content: Sequence[Any], extra: Json) -> Message:
        parts, points = read_blocks(content, role if role == "assistant" else "user")
        extra = {**extra, CACHE_POINTS: points} if points else extra
        return Message(role, parts, origin=self.name, extra=extra or None)

    def write_message(self, message: Message) -> list[Any]:
        role = "user" if message.role == "tool" and not note(message, "$role") else message.role
        return [restored({"role": role, "content": _content(message)}, message.extra)]

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"messages": entries}
        return {"system": [block for message in apart for block in _content(message)], "messages": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return definition(name, description, schema)

    def add_tools(self, request: Json, tools: list[Any]) -> None:
        request["toolConfig"] = {"tools": tools}

    def call_arguments(self, request: Json, arguments: Json) -> Json:
        """The caller's ``toolConfig`` can add a ``toolChoice``, or have real tools in place of the stand-ins."""
        if "toolConfig" not in request:
            return merged(request, arguments)
        from_window, from_caller = request["toolConfig"], dict(arguments.get("toolConfig") or {})
        stands_in = STAND_IN in (field(tool, "toolSpec").get("description") for tool in from_window["tools"])
        config = from_caller if stands_in and from_caller.get("tools") else merged(from_window, from_caller)
        return merged(request, present(arguments, "toolConfig")) | {"toolConfig": config}


def _as_input(block: Json) -> Json:
    """A response gives a client's call a type, which a request may give only to a call that Bedrock ran."""
    call = field(block, "toolUse")
    return {**block, "toolUse": present(call, "type")} if call.get("type") == "tool_use" else block


def _content(message: Message) -> list[Any]:
    blocks = write_blocks(message.content)
    return cache_points(message.extra) + blocks if message.extra else blocks


def definition(name: str, description: str, schema: Json) -> Json:
    return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": schema}}}
