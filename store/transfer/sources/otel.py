"""OpenTelemetry's GenAI messages, as its semantic conventions spell them since 1.37."""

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
from store.formats.extras import Json, field, objects, text_or_none
from store.formats.registry import readable
from store.model.message import Message
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput, describe
from store.transfer.sources.fields import listed, other_keys, time_of
from store.transfer.transcript import Refusal, Transcript, Unreadable


def is_messages(data: Any) -> bool:
    messages = objects(data.get("messages") if isinstance(data, dict) else data)
    return any(map(_is_its_part, (part for one in messages if "role" in one for part in objects(one.get("parts")))))


def _is_its_part(part: Json) -> bool:
    kind = part.get("type")
    return kind in ("tool_call", "tool_call_response") or (kind in ("text", "reasoning", "blob") and "content" in part)


def read_messages(data: Any, into: Transcript) -> None:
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


_INPUT, _OUTPUT, _CONVERSATION = "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.conversation.id"
_SYSTEM, _TOOLS = "gen_ai.system_instructions", "gen_ai.tool.definitions"
_COUNTS = ("input_tokens", "output_tokens", "cache_read.input_tokens", "cache_creation.input_tokens")
_ABOUT_THE_SESSION = ("gen_ai.agent.", "gen_ai.provider.", "service.", "user.", "session.")
_NESTING = {"resourceSpans": ("scopeSpans", "spans"), "resourceLogs": ("scopeLogs", "logRecords")}


class _Span(msgspec.Struct):
    trace: str | None
    start: int | None
    end: int | None
    attributes: Json
    has_failed: bool


def is_span(line: Json) -> bool:
    attributes = _attributes(line.get("attributes")) or line
    is_span = "trace_id" in field(line, "context") and "attributes" in line
    return is_span or any(key in line for key in _NESTING) or _INPUT in attributes or _OUTPUT in attributes


def read_spans(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript | Refusal]:
    spans = sorted((span for line in lines for span in _spans(line)), key=lambda span: span.start or 0)
    named = {span.trace: span.attributes[_CONVERSATION] for span in spans if span.attributes.get(_CONVERSATION)}
    groups: dict[str, list[_Span]] = defaultdict(list)
    for span in spans:
        groups[str(span.attributes.get(_CONVERSATION) or named.get(span.trace) or span.trace or into.id)].append(span)
    found: list[Transcript | Refusal] = []
    for id, group in groups.items():
        calls = _model_calls(group)
        into.passed_over.update("spans with no messages of their own" for _ in range(len(group) - len(calls)))
        failed = {str(span.attributes.get("gen_ai.tool.call.id")) for span in group if span.has_failed}
        conversation = Transcript(id=id, kind=into.kind, where=f"{into.where}, conversation {id[:100]!r}")
        try:
            for call in calls:
                _lay_over(conversation, call, failed)
        except (Unreadable, InvalidMessage) as error:
            found.append(Refusal(conversation.where, f"a span cannot be read: {str(error).rstrip('.')}."))
        else:
            found += [conversation] if conversation.nodes else []
    if not found:
        raise Unreadable(f"it is OpenTelemetry data in which nothing has {_INPUT} or {_OUTPUT}.", is_foreign=True)
    next((one for one in found if isinstance(one, Transcript)), into).passed_over = into.passed_over
    return found


def _model_calls(spans: list[_Span]) -> list[_Span]:
    """The spans to read. An agent's span repeats its model calls, so it is read only if those have no spans."""
    spoken = [span for span in spans if span.attributes.get(_INPUT) or span.attributes.get(_OUTPUT)]
    named = [(str(span.attributes.get("gen_ai.operation.name")), span) for span in spoken]
    agents = [span for name, span in named if name.startswith("invoke_")]
    return [span for name, span in named if not name.startswith(("invoke_", "execute_"))] or agents


def _spans(line: Json) -> Iterator[_Span]:
    """OTLP's JSON, one span as an exporter prints it, or a span's attributes alone."""
    if not any(key in line for key in _NESTING):
        yield _span(line, _attributes(field(line, "resource").get("attributes")))
    for outer, (middle, inner) in _NESTING.items():
        for resource in objects(line.get(outer)):
            shared = _attributes(field(resource, "resource").get("attributes"))
            yield from (
                _span(one, shared) for scope in objects(resource.get(middle)) for one in objects(scope.get(inner))
            )


def _span(native: Json, shared: Json) -> _Span:
    attributes = shared | (_attributes(native["attributes"]) if "attributes" in native else native)
    for event in objects(native.get("events")):
        attributes = _attributes(event.get("attributes")) | attributes
    status = field(native, "status")
    start = next(filter(None, map(native.get, ("startTimeUnixNano", "timeUnixNano", "start_time", "timestamp"))), None)
    return _Span(
        text_or_none(native.get("traceId") or native.get("trace_id") or field(native, "context").get("trace_id")),
        time_of(start),
        time_of(native.get("endTimeUnixNano") or native.get("end_time") or start),
        attributes,
        "error.type" in attributes
        or status.get("code", status.get("status_code")) in (2, "STATUS_CODE_ERROR", "ERROR"),
    )


def _attributes(given: Any) -> Json:
    return (
        given if isinstance(given, dict) else {str(one.get("key")): _value(one.get("value")) for one in objects(given)}
    )


def _value(typed: Any) -> Any:
    match typed:
        case {"arrayValue": array}:
            return [_value(item) for item in objects(array.get("values"))] if isinstance(array, dict) else []
        case {"kvlistValue": dict(pairs)}:
            return _attributes(pairs.get("values"))
        case {"intValue": str(digits)}:
            return parse_arguments(digits)
    return next(iter(typed.values()), None) if isinstance(typed, dict) else typed


def _lay_over(conversation: Transcript, span: _Span, failed: set[str]) -> None:
    attributes = span.attributes
    system = parts_in(attributes.get(_SYSTEM))
    given = ([Message("system", system)] if system else []) + messages_in(attributes.get(_INPUT))
    into = _speaker(conversation, given)
    into.tools = listed(attributes.get(_TOOLS), _TOOLS) or into.tools
    into.metadata |= other_keys({key: one for key, one in attributes.items() if key.startswith(_ABOUT_THE_SESSION)})
    for message in _continued(into, given):
        parts = [
            replace(part, is_error=True) if isinstance(part, ToolOutput) and part.call_id in failed else part
            for part in message.content
        ]
        into.add(replace(message, content=parts, timestamp=span.start))
    answers = messages_in(attributes.get(_OUTPUT))
    model = text_or_none(attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model"))
    counts = [attributes.get(f"gen_ai.usage.{name}") for name in _COUNTS]
    are_choices = all(answer.role == "assistant" and answer.stop_reason for answer in answers)
    prompt, first = into.leaf, len(into.nodes)
    for number, answer in enumerate(answers):
        is_billed = any(counts) and number == (0 if are_choices else len(answers) - 1)
        usage, by = usage_of(*counts) if is_billed else None, model if answer.role == "assistant" else None
        into.leaf = prompt if are_choices else into.leaf
        into.add(replace(answer, timestamp=span.end, model=by, usage=usage))
    if answers and are_choices:
        into.leaf = first


def _speaker(conversation: Transcript, given: list[Message]) -> Transcript:
    """The conversation that a request belongs to. One with a new system prompt and no known message starts a child."""
    if not conversation.nodes or not given or given[0].role != "system":
        return conversation
    gists = set(_gists(given))
    for known in (conversation, *conversation.children):
        if not gists.isdisjoint(_gists(known.messages())):
            return known
    name = f"agent-{len(conversation.children) + 1}"
    conversation.children.append(Transcript(id=name, kind=conversation.kind, where=conversation.where))
    return conversation.children[-1]


def _continued(into: Transcript, given: list[Message]) -> list[Message]:
    """Move the leaf to the last known message that ``given`` shares, and return the messages that follow it."""
    path = into.path()
    known = [into.nodes[at].message for at in path]
    old, new = _gists(known), _gists(given)
    old_start, new_start = (len(list(takewhile(lambda one: one.role == "system", some))) for some in (known, given))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old[old_start:], new[new_start:], strict=False))))
    if shared:
        into.leaf = path[old_start + shared - 1]
    else:
        # The oldest messages were cut from this request, or its server keeps the history.
        sizes = range(min(len(old) - old_start, len(new) - new_start), 0, -1)
        shared = next((size for size in sizes if old[-size:] == new[new_start : new_start + size]), 0)
    known_gists = set(old)
    prompts = [message for message, gist in zip(given[:new_start], new, strict=False) if gist not in known_gists]
    rest = given[new_start + shared :]
    # A changed system prompt must not come between a call and its result.
    return prompts + rest if not path else rest + prompts


def _gists(messages: list[Message]) -> list[tuple[str, ...]]:
    """A key for each message, made of what stays the same when an answer is sent back as input."""
    return [
        (
            message.role,
            *(
                part.call_id or part.name if isinstance(part, (ToolCall, ToolOutput)) else describe(part)
                for part in message.content
                if not isinstance(part, Reasoning)
            ),
        )
        for message in messages
    ]
