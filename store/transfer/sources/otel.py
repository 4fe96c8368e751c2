"""OpenTelemetry's GenAI messages, in a bare list or in spans, in the spellings of several instrumentations.

The span of each model call repeats the history so far, so the spans of a conversation are merged.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import role_of, usage_of
from store.formats.content import parse_arguments, read_base64, read_url
from store.formats.recognition import marks_in
from store.formats.registry import readable
from store.model.json import Json, dumps, field, objects, text_or_none
from store.model.message import Message, Usage
from store.model.parts import AnyPart, FileData, Part, Reasoning, Text, ToolCall, ToolOutput, describe
from store.transfer.records import from_json_text, listed, other_keys, text_parts, time_of
from store.transfer.transcript import Transcript, Unreadable

_Key: TypeAlias = tuple[str, ...]

_CONVERSATION = "gen_ai.conversation.id"
_SESSION_PREFIXES = ("gen_ai.agent.", "gen_ai.provider.", "service.", "user.", "session.")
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
            return replace(usage, input_tokens=usage.input_tokens + cached)
        return None if usage == Usage() else usage

    def request(self) -> list[Message]:
        messages, prompt = _messages_of(self.attributes.get(INPUT)), self.attributes.get("gen_ai.system_instructions")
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
    is_bare = has_trace and "role" not in native and "messages" not in native
    return bool(is_bare or INPUT in attributes or OUTPUT in attributes)


def _trace_of(native: Json) -> str | None:
    return text_or_none(_first(native, "traceId", "traceID", "trace_id") or field(native, "context").get("trace_id"))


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
    contents = _numbered(older, "contents")
    parts = (blocks if are_blocks else [{"type": "text", "text": content}] if content else []) + contents
    if call_id := older.get("tool_call_id"):
        texts = (text_or_none(part.get("text")) or "" for part in contents)
        parts = [{"type": "tool_call_response", "id": call_id, "response": content or "".join(texts)}]
    parts += [call | {"type": "tool_call"} for call in _numbered(older, "tool_calls")]
    return {"role": older.get("role") or usual_role, "parts": parts, "finish_reason": older.get("finish_reason")}


def _is_block(block: Json) -> bool:
    return block.get("type") in ("text", "reasoning") or bool(marks_in({"role": "user", "content": [block]}))


def _messages_of(value: Any) -> list[Message]:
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


# From spans to conversations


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
    into.extend(_messages_of(data))


def read_spans(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript | Unreadable]:
    spans = sorted((_span(*native) for line in lines for native in _natives(line)), key=lambda span: span.start or 0)
    ids_by_trace = {span.trace: span.attributes[_CONVERSATION] for span in spans if span.attributes.get(_CONVERSATION)}
    groups: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        id = str(span.attributes.get(_CONVERSATION) or ids_by_trace.get(span.trace) or span.trace or into.id)
        groups[id].append(span)
    results: list[Transcript | Unreadable] = []
    for id, group in groups.items():
        calls = _model_calls(group)
        into.pass_over("spans with no messages of their own", count=len(group) - len(calls))
        conversation = Transcript(id=id, kind=into.kind, where=f"{into.where}, conversation {id[:100]!r}")
        try:
            _add_model_calls(conversation, calls, tools={span.call_id(): span for span in group})
        except (Unreadable, InvalidMessage) as error:
            results.append(Unreadable(f"a span cannot be read: {str(error).rstrip('.')}.", where=conversation.where))
        else:
            results += [conversation] if conversation.nodes else []
    if not results:
        raise Unreadable(f"it is OpenTelemetry data in which no span has messages, such as {INPUT}.", is_foreign=True)
    next((result for result in results if isinstance(result, Transcript)), into).passed_over += into.passed_over
    return results


def _model_calls(spans: list[Span]) -> list[Span]:
    """The spans to read. An agent's span repeats its model calls, so it is read only if those have no spans."""
    with_messages = [span for span in spans if span.attributes.get(INPUT) or span.attributes.get(OUTPUT)]
    agents = [span for span in with_messages if span.operation().startswith("invoke_")]
    return [span for span in with_messages if not span.operation().startswith(("invoke_", "execute_"))] or agents


def _add_model_calls(conversation: Transcript, calls: list[Span], *, tools: dict[str, Span]) -> None:
    agents = [_Agent(conversation, tools)]
    for span in calls:
        request = _joined(span.request())
        keys = set(map(_key, request))
        agent = max(agents, key=lambda agent: len(keys.intersection(agent.keys)))
        # A request with a new system prompt and no known message is a sub-agent's.
        if conversation.nodes and request and request[0].role == "system" and keys.isdisjoint(agent.keys):
            conversation.children.append(conversation.another(f"agent-{len(agents)}"))
            agents.append(agent := _Agent(conversation.children[-1], tools))
        agent.add(span, request)
    for agent in agents:
        agent.add_outputs_of_tools()


class _Agent:
    """Merges the model calls of one agent into its history."""

    def __init__(self, into: Transcript, tools: dict[str, Span]) -> None:
        self._into, self._tools = into, tools
        self.keys: list[_Key] = []
        """For each message of the current path."""
        self._path: list[int] = []
        self._last_end = 0

    def add(self, span: Span, request: list[Message]) -> None:
        """Add what is new in a call's request, and then its answer. Several choices become branches."""
        into, answers = self._into, _messages_of(span.attributes.get(OUTPUT))
        if not (are_choices := _are_choices(answers, span)):
            answers = _joined(answers)
        if answers and (span.start or 0) < self._last_end and _key(answers[0]) in self.keys[-1:]:
            # A framework and its client can both trace a call, and only the client may know its usage.
            reply = into.nodes[self._path[-1]]
            reply.message = replace(reply.message, usage=reply.message.usage or span.usage())
            into.pass_over("spans that repeat the call around them")
            return
        self._last_end = span.end or 0
        into.tools = objects(from_json_text(span.attributes.get("gen_ai.tool.definitions"))) or into.tools
        about = span.attributes.items()
        into.metadata |= other_keys({key: value for key, value in about if key.startswith(_SESSION_PREFIXES)})
        # Some write the request down only after the tools have run, when it has their outputs too.
        new_calls = _call_ids(answers) - _call_ids(request) - {call.call_id for call in self._last_calls()}
        late = [message for message in request if new_calls.intersection(_output_ids(message))]
        unseen = self._unseen([message for message in request if new_calls.isdisjoint(_output_ids(message))])
        if not any(map(_output_ids, unseen)):
            self.add_outputs_of_tools()
        self._extend(unseen, span.start)
        answers = [replace(answer, model=span.model()) if answer.role == "assistant" else answer for answer in answers]
        if answers:
            billed = 0 if are_choices else -1
            response_id = text_or_none(span.attributes.get("gen_ai.response.id"))
            answers[billed] = replace(answers[billed], usage=span.usage(), response_id=response_id)
        prompt = into.leaf
        self._extend(answers[:1] if are_choices else answers, span.end)
        chosen = into.leaf
        for choice in answers[1:] if are_choices else ():
            into.leaf = prompt
            into.add(replace(choice, timestamp=span.end))
        into.leaf = chosen
        self._extend(late, span.end)

    def add_outputs_of_tools(self) -> None:
        """Answer the last reply's calls from the tools' own spans, where no request holds their outputs."""
        for call in self._last_calls():
            if call.call_id and (span := self._tools.get(call.call_id)) and span.result() is not None:
                self._extend([Message("tool", [ToolOutput(call.name, span.result(), None, call.call_id)])], span.end)

    def _last_calls(self) -> list[ToolCall]:
        """Those of the last message, if it is a reply."""
        last = self._into.nodes[self._path[-1]].message if self._path else None
        return last.tool_calls() if last and last.role == "assistant" else []

    def _extend(self, messages: list[Message], time: int | None) -> None:
        for are_outputs, group in groupby(messages, lambda message: bool(_output_ids(message))):
            run = list(group)
            self.keys += map(_key, run)
            for message in self._paired(run) if are_outputs else run:
                self._path.append(len(self._into.nodes))
                self._into.add(replace(message, timestamp=time))

    def _paired(self, messages: list[Message]) -> list[Message]:
        """Flag the outputs whose tools failed. If their ids are not those of the calls, they answer them in order.

        ADK makes up ids from the parts' places, and OpenLLMetry gives a call its item's id in place of its own.
        """
        calls = self._last_calls()
        ids = [id for message in messages for id in _output_ids(message)]
        are_known = None not in ids and set(ids) <= {call.call_id for call in calls}
        in_order = iter(calls if len(ids) == len(calls) and not are_known else [])

        def paired(part: Part) -> Part:
            if not isinstance(part, ToolOutput):
                return part
            if (part.call_id or not part.name) and (call := next(in_order, None)):
                part = replace(part, call_id=call.call_id, name=call.name)
            has_failed = part.call_id in self._tools and self._tools[part.call_id].has_failed
            return replace(part, is_error=has_failed or part.is_error)

        return [replace(message, content=list(map(paired, message.content))) for message in messages]

    def _unseen(self, request: list[Message]) -> list[Message]:
        """Go back to the last message that the request shares with the current path, and return those after it."""
        start = len(list(takewhile(lambda message: message.role == "system", request)))
        prompts = [message for message in request[:start] if _key(message) not in self.keys]
        # System messages are left out of the comparison, since a changed prompt is added where it changed.
        places = [at for at, key in enumerate(self.keys) if key[0] != "system"]
        old, rest = [self.keys[at] for at in places], request[start:]
        numbers = [number for number, message in enumerate(rest) if message.role != "system"]
        new = [_key(rest[number]) for number in numbers]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False))))
        if 0 < shared < len(old):
            del self.keys[places[shared - 1] + 1 :], self._path[places[shared - 1] + 1 :]
            self._into.leaf = self._path[-1]
        elif not shared:
            # The oldest messages were cut from this request, or its server keeps the history.
            shared = next((size for size in range(min(len(old), len(new)), 0, -1) if old[-size:] == new[:size]), 0)
        rest = rest[numbers[shared - 1] + 1 :] if shared else rest
        # A changed system prompt must not come between a call and its result.
        return rest + prompts if self._path else prompts + rest


def _call_ids(messages: list[Message]) -> set[str]:
    return {call.call_id for message in messages for call in message.tool_calls() if call.call_id}


def _output_ids(message: Message) -> list[str | None]:
    return [part.call_id for part in message.content if isinstance(part, ToolOutput)]


def _are_choices(answers: list[Message], span: Span) -> bool:
    """Whether they are alternatives. Some instrumentations give each piece of one reply a finish reason too."""
    are_finished = all(answer.role == "assistant" and answer.stop_reason for answer in answers)
    were_asked_for = str(span.attributes.get("gen_ai.request.choice.count", 1)) != "1"
    return are_finished and (were_asked_for or all(map(_is_words, answers)))


def _is_words(message: Message) -> bool:
    return bool(message.text()) and not message.tool_calls()


def _joined(messages: list[Message]) -> list[Message]:
    """Each reply as one message, since an answer and the next request may split it differently."""
    joined: list[Message] = []
    for message in messages:
        is_reply = joined and joined[-1].role == message.role == "assistant"
        if is_reply and not (_is_words(joined[-1]) and _is_words(message)):
            joined[-1] = replace(message, content=joined[-1].content + message.content)
        else:
            joined.append(message)
    return joined


def _key(message: Message) -> _Key:
    """What stays the same when a message is sent again. A call's id need not, nor the words beside it."""
    if calls := message.tool_calls():
        return "calls", *(call.name + dumps(call.args) for call in calls)
    parts = (part for part in message.content if not isinstance(part, Reasoning))
    texts = ((isinstance(part, ToolOutput) and part.call_id) or describe(part).strip() for part in parts)
    return message.role, "".join(texts)
