"""OpenTelemetry's GenAI messages, as its semantic conventions spell them since 1.37: in a bare list, or in spans.

The span of each model call repeats the history so far, so the spans of a conversation are merged.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import role_of, usage_of
from store.formats.content import parse_arguments, read_base64
from store.formats.registry import readable
from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput, describe
from store.transfer.sources.fields import from_json_text, listed, other_keys, time_of
from store.transfer.transcript import Transcript, Unreadable

_INPUT, _OUTPUT, _CONVERSATION = "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.conversation.id"
_SYSTEM, _TOOLS = "gen_ai.system_instructions", "gen_ai.tool.definitions"
_COUNTS = ("input_tokens", "output_tokens", "cache_read.input_tokens", "cache_creation.input_tokens")
_SESSION_PREFIXES = ("gen_ai.agent.", "gen_ai.provider.", "service.", "user.", "session.")
_NESTING = {"resourceSpans": ("scopeSpans", "spans"), "resourceLogs": ("scopeLogs", "logRecords")}


class _Span(msgspec.Struct):
    trace: str | None
    start: int | None
    end: int | None
    attributes: Json
    has_failed: bool


def is_messages(data: Any) -> bool:
    messages = objects(data.get("messages") if isinstance(data, dict) else data)
    parts = (part for message in messages if "role" in message for part in objects(message.get("parts")))
    return any(map(_is_otel_part, parts))


def _is_otel_part(part: Json) -> bool:
    kind = part.get("type")
    return kind in ("tool_call", "tool_call_response") or (kind in ("text", "reasoning", "blob") and "content" in part)


def read_messages(data: Any, into: Transcript) -> None:
    if isinstance(data, dict):
        into.metadata, data = other_keys(data, "messages", "id"), data["messages"]
    into.extend(_messages(data))


def _messages(value: Any) -> list[Message]:
    return list(map(_message, listed(value, "messages")))


def _parts(value: Any) -> list[Part]:
    return list(map(_part, listed(value, "parts")))


def _message(native: Json) -> Message:
    if "parts" not in native:  # Many instrumentations put OpenAI's messages where the conventions want their own.
        return readable["openai-chat"].read_message(native)[0]
    role = role_of(native)
    return Message(
        {"developer": "system", "model": "assistant"}.get(role, role),
        _parts(native["parts"]),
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
            return ToolCall(name, from_json_text(args), id)
        case {"type": "tool_call_response"}:
            # pydantic-ai, and the conventions' own first examples, call it a result.
            output = native.get("response", native.get("result", ""))
            return ToolOutput(text_or_none(native.get("name")) or "", output, None, id)
        case {"type": "blob", "content": content}:
            return read_base64(mime_type or "application/octet-stream", content) or AnyPart(native)
        case {"type": "uri", "uri": str(uri)} | {"type": "file", "file_id": str(uri)}:
            return FileData(uri, mime_type)
    return AnyPart(native)


def is_span(line: Json) -> bool:
    attributes = _attributes(line.get("attributes")) or line
    is_span = "trace_id" in field(line, "context") and "attributes" in line
    return is_span or any(key in line for key in _NESTING) or _INPUT in attributes or _OUTPUT in attributes


def read_spans(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript | Unreadable]:
    spans = sorted((span for line in lines for span in _spans(line)), key=lambda span: span.start or 0)
    ids_by_trace = {span.trace: span.attributes[_CONVERSATION] for span in spans if span.attributes.get(_CONVERSATION)}
    groups: dict[str, list[_Span]] = defaultdict(list)
    for span in spans:
        id = str(span.attributes.get(_CONVERSATION) or ids_by_trace.get(span.trace) or span.trace or into.id)
        groups[id].append(span)
    results: list[Transcript | Unreadable] = []
    for id, group in groups.items():
        calls = _model_calls(group)
        into.pass_over("spans with no messages of their own", count=len(group) - len(calls))
        failed_calls = {str(span.attributes.get("gen_ai.tool.call.id")) for span in group if span.has_failed}
        conversation = Transcript(id=id, kind=into.kind, where=f"{into.where}, conversation {id[:100]!r}")
        try:
            for call in calls:
                _add_model_call(conversation, call, failed_calls)
        except (Unreadable, InvalidMessage) as error:
            results.append(Unreadable(f"a span cannot be read: {str(error).rstrip('.')}.", where=conversation.where))
        else:
            results += [conversation] if conversation.nodes else []
    if not results:
        raise Unreadable(f"it is OpenTelemetry data in which nothing has {_INPUT} or {_OUTPUT}.", is_foreign=True)
    next((result for result in results if isinstance(result, Transcript)), into).passed_over = into.passed_over
    return results


def _model_calls(spans: list[_Span]) -> list[_Span]:
    """The spans to read. An agent's span repeats its model calls, so it is read only if those have no spans."""
    with_messages = [span for span in spans if span.attributes.get(_INPUT) or span.attributes.get(_OUTPUT)]
    operations = [(str(span.attributes.get("gen_ai.operation.name")), span) for span in with_messages]
    agents = [span for operation, span in operations if operation.startswith("invoke_")]
    return [span for operation, span in operations if not operation.startswith(("invoke_", "execute_"))] or agents


def _spans(line: Json) -> Iterator[_Span]:
    """OTLP's JSON, one span as an exporter prints it, or a span's attributes alone."""
    if not any(key in line for key in _NESTING):
        yield _span(line, field(line, "resource"))
    for resources_key, (scopes_key, spans_key) in _NESTING.items():
        for group in objects(line.get(resources_key)):
            for scope in objects(group.get(scopes_key)):
                yield from (_span(native, field(group, "resource")) for native in objects(scope.get(spans_key)))


def _span(native: Json, resource: Json) -> _Span:
    shared = _attributes(resource.get("attributes"))
    attributes = shared | (_attributes(native["attributes"]) if "attributes" in native else native)
    for event in objects(native.get("events")):
        attributes = _attributes(event.get("attributes")) | attributes
    status = field(native, "status")
    start = next(filter(None, map(native.get, ("startTimeUnixNano", "timeUnixNano", "start_time", "timestamp"))), None)
    has_error_status = status.get("code", status.get("status_code")) in (2, "STATUS_CODE_ERROR", "ERROR")
    return _Span(
        trace=text_or_none(native.get("traceId") or native.get("trace_id") or field(native, "context").get("trace_id")),
        start=time_of(start),
        end=time_of(native.get("endTimeUnixNano") or native.get("end_time") or start),
        attributes=attributes,
        has_failed=has_error_status or "error.type" in attributes,
    )


def _attributes(native: Any) -> Json:
    """Attributes as an object, or as OTLP's list of keys and values."""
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


def _add_model_call(conversation: Transcript, span: _Span, failed_calls: set[str]) -> None:
    """Add what is new in a call's request, and then its answers. Several choices become branches."""
    attributes = span.attributes
    system = _parts(attributes.get(_SYSTEM))
    request = ([Message("system", system)] if system else []) + _messages(attributes.get(_INPUT))
    into = _agent_of(conversation, request)
    into.tools = listed(attributes.get(_TOOLS), _TOOLS) or into.tools
    into.metadata |= other_keys({key: value for key, value in attributes.items() if key.startswith(_SESSION_PREFIXES)})
    for message in _unseen_messages(into, request):
        parts = [
            replace(part, is_error=True) if isinstance(part, ToolOutput) and part.call_id in failed_calls else part
            for part in message.content
        ]
        into.add(replace(message, content=parts, timestamp=span.start))
    answers = _messages(attributes.get(_OUTPUT))
    model = text_or_none(attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model"))
    counts = [attributes.get(f"gen_ai.usage.{name}") for name in _COUNTS]
    are_choices = all(answer.role == "assistant" and answer.stop_reason for answer in answers)
    prompt, first_answer = into.leaf, len(into.nodes)
    for number, answer in enumerate(answers):
        is_billed = any(counts) and number == (0 if are_choices else len(answers) - 1)
        usage = usage_of(*counts) if is_billed else None
        if are_choices:
            into.leaf = prompt
        into.add(replace(answer, timestamp=span.end, model=model if answer.role == "assistant" else None, usage=usage))
    if answers and are_choices:
        into.leaf = first_answer


def _agent_of(conversation: Transcript, request: list[Message]) -> Transcript:
    """The conversation that a request belongs to. One with a new system prompt and no known message starts a child."""
    if not conversation.nodes or not request or request[0].role != "system":
        return conversation
    keys = set(_content_keys(request))
    for agent in (conversation, *conversation.children):
        if not keys.isdisjoint(_content_keys(agent.messages())):
            return agent
    name = f"agent-{len(conversation.children) + 1}"
    conversation.children.append(conversation.another(name))
    return conversation.children[-1]


def _unseen_messages(into: Transcript, request: list[Message]) -> list[Message]:
    """Move the leaf to the last message that the request shares with the current path, and return those after it."""
    path, history = into.path(), into.messages()
    old, new = _content_keys(history), _content_keys(request)
    old_start, new_start = _system_length(history), _system_length(request)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old[old_start:], new[new_start:], strict=False))))
    if shared:
        into.leaf = path[old_start + shared - 1]
    else:
        # The oldest messages were cut from this request, or its server keeps the history.
        sizes = range(min(len(old) - old_start, len(new) - new_start), 0, -1)
        shared = next((size for size in sizes if old[-size:] == new[new_start : new_start + size]), 0)
    prompts = [request[index] for index in range(new_start) if new[index] not in old]
    rest = request[new_start + shared :]
    # A changed system prompt must not come between a call and its result.
    return rest + prompts if path else prompts + rest


def _system_length(messages: list[Message]) -> int:
    return len(list(takewhile(lambda message: message.role == "system", messages)))


def _content_keys(messages: list[Message]) -> list[tuple[str, ...]]:
    """A key for each message, made of what stays the same when an answer is sent back as input."""

    def key_of(part: Part) -> str:
        return part.call_id or part.name if isinstance(part, (ToolCall, ToolOutput)) else describe(part)

    return [
        (message.role, *(key_of(part) for part in message.content if not isinstance(part, Reasoning)))
        for message in messages
    ]
