"""OpenTelemetry's spans: the files that hold them, and the ways in which instrumentations spell a model call in one."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from store.formats.codec import role_of, usage_of
from store.formats.content import parse_arguments, read_base64, read_url
from store.formats.recognition import marks_in
from store.formats.registry import readable
from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message, Usage
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.sources.fields import from_json_text, listed, other_keys, text_parts, time_of

INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_NUMBERED = {INPUT: ("gen_ai.prompt", "llm.input_messages"), OUTPUT: ("gen_ai.completion", "llm.output_messages")}
"""OpenLLMetry's and OpenInference's prefixes for a message's fields, as in ``gen_ai.prompt.0.role``."""
_WRAPPER = re.compile(r"\A(message\.|message_content\.|(tool_call\.)?(function\.)?)")
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(system|user|assistant|tool)\.message|choice)")
_GROUPS = ("resourceSpans", "resource_spans", "batches", "resourceLogs")
_SCOPES = ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "scopeLogs")
_COUNTS = (
    ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "gen_ai.usage.details.cache_read_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    (
        "gen_ai.usage.cache_creation.input_tokens",
        "gen_ai.usage.cache_creation_input_tokens",
        "gen_ai.usage.cache_write_input_tokens",
        "gen_ai.usage.details.cache_write_tokens",
        "llm.token_count.prompt_details.cache_write",
    ),
)
_OPERATIONS = {"LLM": "chat", "TOOL": "execute_tool"}
"""By OpenInference's kinds of span. The other kinds stand around model calls, as an agent's span does."""
_ROLES = {
    **dict.fromkeys(("ai", "model", "tool-call"), "assistant"),
    "developer": "system",
    "human": "user",
    "tool-response": "tool",
}


class Span(msgspec.Struct):
    trace: str | None
    start: int | None
    end: int | None
    attributes: Json
    """Its messages are under `INPUT` and `OUTPUT`, however they were spelled."""
    has_failed: bool

    def operation(self) -> str:
        kind = self.attributes.get("openinference.span.kind") or "LLM"
        return str(self.attributes.get("gen_ai.operation.name") or _OPERATIONS.get(str(kind), "invoke_agent"))

    def call_id(self) -> str:
        """In a tool's span, that of the call that it runs."""
        return str(_first(self.attributes, "gen_ai.tool.call.id", "tool.id", "tool_call.id"))

    def result(self) -> Any:
        """In a tool's span, what it gave. ``None`` if that is not recorded."""
        otherwise = self.attributes.get("output.value", "" if self.has_failed else None)
        return self.attributes.get("gen_ai.tool.call.result", otherwise)

    def model(self) -> str | None:
        return text_or_none(_first(self.attributes, "gen_ai.response.model", "gen_ai.request.model", "llm.model_name"))

    def usage(self) -> Usage | None:
        usage = usage_of(*(_first(self.attributes, *names) for names in _COUNTS))
        cached = usage.cache_read_tokens + usage.cache_write_tokens
        if cached > usage.input_tokens:  # Some pass on Anthropic's count, which leaves the cache out.
            return msgspec.structs.replace(usage, input_tokens=usage.input_tokens + cached)
        return None if usage == Usage() else usage

    def request(self) -> list[Message]:
        messages, prompt = messages_of(self.attributes.get(INPUT)), self.attributes.get("gen_ai.system_instructions")
        system = _parts(prompt) if objects(from_json_text(prompt)) else text_parts(text_or_none(prompt))
        is_among_them = messages and messages[0].role == "system" and messages[0].content == system
        return [Message("system", system), *messages] if system and not is_among_them else messages


def _first(record: Json, *keys: str) -> Any:
    return next(filter(None, map(record.get, keys)), None)


def is_span(line: Json) -> bool:
    """Whether it is a span, or holds some."""
    natives = (native for native, _ in _natives(line))
    return any(key in line for key in _GROUPS if key != "batches") or any(map(_is_one_span, natives))


def _is_one_span(native: Json) -> bool:
    attributes = _attributes(native.get("attributes")) or native
    has_trace = _trace_of(native) and ("attributes" in native or "spanID" in native)
    return bool(has_trace and "role" not in native and "messages" not in native) or bool(
        {INPUT, OUTPUT} & {*attributes}
    )


def _trace_of(native: Json) -> str | None:
    return text_or_none(_first(native, "traceId", "traceID", "trace_id") or field(native, "context").get("trace_id"))


def spans_in(line: Json) -> Iterator[Span]:
    return (_span(native, resource) for native, resource in _natives(line))


def _natives(line: Json) -> Iterator[tuple[Json, Json]]:
    """Each span with its resource: from OTLP, Tempo or Jaeger, from a list under ``spans``, or the line itself."""
    groups = objects(_first(line, *_GROUPS, "data")) or [line]
    for group in groups:
        for scope in objects(_first(group, *_SCOPES)) or [group]:
            natives = objects(_first(scope, "spans", "logRecords")) or ([line] if scope is line else [])
            yield from ((native, field(native, "resource") or field(group, "resource")) for native in natives)


def _span(native: Json, resource: Json) -> Span:
    attributes = _attributes(resource.get("attributes")) | (_attributes(_first(native, "attributes", "tags")) or native)
    events: Json = {INPUT: [], OUTPUT: []}
    for event in objects(_first(native, "events", "span_events", "logs")):
        about = _attributes(_first(event, "attributes", "fields"))
        if match := _MESSAGE_EVENT.fullmatch(str(_first(event, "name", "event_name") or about.get("event"))):
            content = about.get("content", about.get("message"))
            events[INPUT if match[1] else OUTPUT].append(about | {"role": match[1] or "assistant", "content": content})
        else:
            attributes = about | attributes
    for key, prefixes in _NUMBERED.items():
        if not attributes.get(key):
            numbered = [message for prefix in prefixes for message in _numbered(attributes, prefix)]
            # The spans of an agent's loop and of its tools have such events too.
            older = numbered or (events[key] if "gen_ai.request.model" in attributes else [])
            attributes[key] = [_in_conventions(message, "user" if key == INPUT else "assistant") for message in older]
    if attributes[OUTPUT] and not attributes[INPUT] and attributes.get("openinference.span.kind") == "AGENT":
        attributes[INPUT] = [_in_conventions({"content": attributes.get("input.value")}, "user")]
    code = _first(field(native, "status"), "code", "status_code") or attributes.get("otel.status_code")
    start = _first(native, "startTimeUnixNano", "start_time_unix_nano", "timeUnixNano", "start_time", "startTime")
    end = _first(native, "endTimeUnixNano", "end_time_unix_nano", "end_time", "endTime")
    if isinstance(start, int) and isinstance(native.get("duration"), int):  # Jaeger's are both in microseconds.
        end = end or start + native["duration"]
    return Span(
        trace=_trace_of(native),
        start=time_of(start or native.get("timestamp")),
        end=time_of(end or start or native.get("timestamp")),
        attributes=attributes,
        has_failed=code in (2, "STATUS_CODE_ERROR", "ERROR") or "error.type" in attributes,
    )


def _attributes(native: Any) -> Json:
    """Attributes as an object, or as a list of keys and values."""
    if isinstance(native, dict):
        return native
    return {str(pair.get("key")): _value(pair.get("value")) for pair in objects(native)}


def _value(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    match typed:
        case {"arrayValue": array}:
            return [_value(item) for item in objects(array.get("values"))] if isinstance(array, dict) else []
        case {"kvlistValue": dict(pairs)}:
            return _attributes(pairs.get("values"))
        case {"intValue": str(digits)}:
            return parse_arguments(digits)
    return next(iter(typed.values()), None) if isinstance(typed, dict) else typed


def _numbered(attributes: Json, prefix: str) -> list[Json]:
    """The objects that were flattened into keys such as ``prefix.0.role``."""
    items: dict[int, Json] = defaultdict(dict)
    for key, value in attributes.items():
        if key.startswith(prefix) and (match := re.fullmatch(r"\.([0-9]{1,9})\.(.+)", key.removeprefix(prefix))):
            items[int(match[1])][_WRAPPER.sub("", match[2])] = value
    return [items[number] for number in sorted(items)]


def _in_conventions(older: Json, usual_role: str) -> Json:
    """A message of an older spelling, in today's. Its content is text, or a provider's blocks as JSON text."""
    content = older.get("content") or ""
    blocks = from_json_text(content)
    are_blocks = objects(blocks) == blocks != [] and all(map(_is_block, blocks))
    parts = (blocks if are_blocks else [{"type": "text", "text": content}] if content else []) + _numbered(
        older, "contents"
    )
    if call_id := older.get("tool_call_id"):
        texts = (text_or_none(part.get("text")) or "" for part in _numbered(older, "contents"))
        parts = [{"type": "tool_call_response", "id": call_id, "response": content or "".join(texts)}]
    calls = [call | {"type": "tool_call"} for call in _numbered(older, "tool_calls")]
    return {
        "role": older.get("role") or usual_role,
        "parts": parts + calls,
        "finish_reason": older.get("finish_reason"),
    }


def _is_block(block: Json) -> bool:
    return block.get("type") in ("text", "reasoning") or bool(marks_in({"role": "user", "content": [block]}))


def messages_of(value: Any) -> list[Message]:
    return list(map(_message, listed(value, "messages")))


def _message(native: Json) -> Message:
    if "parts" not in native:  # Many instrumentations put the provider's messages where the conventions want their own.
        return readable[min(marks_in(native) - {"anda"}, default="openai-chat")].read_message(native)[0]
    role = role_of(native)
    return Message(
        _ROLES.get(role, role),
        _parts(native["parts"]),
        name=text_or_none(native.get("name")),
        stop_reason=text_or_none(native.get("finish_reason")) or None,
        metadata=other_keys(native, "role", "parts", "name", "finish_reason") or None,
    )


def _parts(value: Any) -> list[Part]:
    return [part for native in listed(value, "parts") for part in _part(native)]


def _part(native: Json) -> list[Part]:
    id, modality = text_or_none(native.get("id")), text_or_none(native.get("modality"))
    mime_type = text_or_none(native.get("mime_type")) or (modality and f"{modality}/*")
    match native:
        case {"type": "reasoning" | "thinking", "content": str(text)} | {"type": "reasoning", "text": str(text)}:
            return [Reasoning(text)]
        case {"type": "text", "content": str(text)} | {"text": str(text)}:
            return [Text(text)]
        case {"type": "tool_call", "name": str(name)}:
            return [ToolCall(name, from_json_text(native.get("arguments") or {}), id)]
        case {"type": "tool_call_response"}:
            # pydantic-ai, and the conventions' own first examples, call it a result.
            output = native.get("response", native.get("result", ""))
            return [ToolOutput(text_or_none(native.get("name")) or "", output, None, id)]
        case {"type": "blob", "content": content}:
            return [read_base64(mime_type or "application/octet-stream", content) or AnyPart(native)]
        case {"type": "uri", "uri": str(uri)} | {"type": "file", "file_id": str(uri)}:
            return [FileData(uri, mime_type)]
        case {"image.image.url": url}:
            return [read_url(url, "image/*") or AnyPart(native)]
    block = {"role": "user", "content": [native]}
    format = min(marks_in(block) - {"anda"}, default=None)
    return readable[format].read_message(block)[0].content if format else [AnyPart(native)]
