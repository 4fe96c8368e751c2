"""How Gemini's generateContent API is spelled."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidArgument, InvalidMessage
from store.formats.codec import Codec, Fold, bill_of, merged, with_bill, withheld
from store.formats.content import first_text, parse_arguments, read_base64, write_base64
from store.formats.extras import RESPONSE_ONLY, as_read, lossless, note, noted, rest, restored
from store.formats.google import UsageKeys, get, read_usage, snake_case
from store.formats.rules import NO_ERROR_MESSAGE
from store.formats.streams import as_event, built, extend, grow, index_in, is_message, update
from store.model.json import Json, copied, dumps, field, objects, present, text_or_none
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
    describe,
    output_parts,
)

# Parts. A key may be in camelCase or in snake_case, and a note records which keys were in snake_case.


_SNAKE = {
    snake_case(key): key
    for key in ("inlineData", "fileData", "functionCall", "functionResponse", "thoughtSignature", "mimeType", "fileUri")
}
_FILE_KEYS = ("inlineData", "fileData")
SERVER_TOOLS = (("executableCode", "codeExecutionResult"), ("toolCall", "toolResponse"))
"""The keys of the use and of the result of a tool that Google runs."""


def _renamed(part: Json, names: dict[str, str]) -> Json:
    def rename(holder: Json) -> Json:
        return {key if names.get(key) in holder else names.get(key, key): value for key, value in holder.items()}

    files = {
        key: rename(part[key]) for key in part if _SNAKE.get(key, key) in _FILE_KEYS and isinstance(part[key], dict)
    }
    return rename({**part, **files})


def read_part(item: Any, as_json: Callable[[Any], Any]) -> Part:
    item = as_json(item)
    if isinstance(item, str):
        return Text(item)
    if not isinstance(item, dict):
        return AnyPart(item)
    native = _renamed(item, _SNAKE)
    files = [holder for key, holder in item.items() if _SNAKE.get(key, key) in _FILE_KEYS and isinstance(holder, dict)]
    snake = [key for holder in (item, *files) for key in holder if key in _SNAKE and _SNAKE[key] not in holder]
    part: Part | None = None
    match native:
        case {"text": str(text)}:
            part = Reasoning(text) if native.get("thought") is True else Text(text)
        case {"functionCall": {"name": str(name)} as call}:
            part = ToolCall(name, {} if call.get("args") is None else call["args"], text_or_none(call.get("id")))
        case {"functionResponse": {"name": str(name)} as result}:
            part = _read_output(name, result, as_json)
        case {"inlineData": {"mimeType": str(mime_type), "data": bytes(data)} as body}:
            part = InlineData(mime_type, data)
            native = {**native, "inlineData": {**body, "data": write_base64(part)}}
        case {"inlineData": {"mimeType": mime_type, "data": data}}:
            part = read_base64(mime_type, data)
        case {"fileData": {"fileUri": str(uri)} as body}:
            part = FileData(uri, text_or_none(body.get("mimeType")))
    part = lossless(part, native, _part)
    return AnyPart(item) if isinstance(part, AnyPart) else noted(part, {"$snake": snake} if snake else {})


def _read_output(name: str, result: Json, as_json: Callable[[Any], Any]) -> ToolOutput:
    value = {} if result.get("response") is None else result["response"]
    failed = True if isinstance(value, dict) and value.get("error") else None
    notes = None if isinstance(value, dict) else {"$value": True}
    if result.get("parts") and isinstance(result["parts"], list):
        value = [Text(dumps(value), extra={"$json": True}), *(read_part(part, as_json) for part in result["parts"])]
    return ToolOutput(name, value, failed, text_or_none(result.get("id")), extra=notes)


def write_part(part: Part) -> Any:
    native, snake = as_read(part, _part), note(part, "$snake")
    if type(snake) is not list or type(part) is AnyPart:
        return native
    return _renamed(native, {new: old for old, new in _SNAKE.items() if old in snake})


def _part(part: Part) -> Json:
    match part:
        case Reasoning():
            return {"text": part.text, "thought": True}
        case ToolCall():
            return {"functionCall": {**_identity(part), "args": copied(part.args)}}
        case ToolOutput():
            return {"functionResponse": {**_identity(part), **_result(part)}}
        case InlineData():
            return {"inlineData": {"mimeType": part.mime_type, "data": write_base64(part)}}
        case FileData():
            has_type = part.mime_type is not None and not part.mime_type.endswith("/*")
            return {"fileData": {"fileUri": part.file_uri, **({"mimeType": part.mime_type} if has_type else {})}}
    return {"text": describe(part)}


def _identity(part: ToolCall | ToolOutput) -> Json:
    return {"name": part.name} if part.call_id is None else {"id": part.call_id, "name": part.name}


def _result(output: ToolOutput) -> Json:
    value, files = output.output, []
    if parts := output_parts(output):
        files = [write_part(part) for part in parts if isinstance(part, (FileData, InlineData, AnyPart))]
        texts = [part for part in parts if not isinstance(part, (FileData, InlineData, AnyPart))]
        value = "\n".join(map(describe, texts))
        if len(texts) == 1 and note(texts[0], "$json"):
            value = parse_arguments(value)
    value = copied(value)
    if output.is_error and not (isinstance(value, dict) and value.get("error")):
        value = {"error": value or NO_ERROR_MESSAGE}
    elif not isinstance(value, dict) and not note(output, "$value"):
        value = {"output": value}
    return {"response": value, "parts": files} if files else {"response": value}


# Streams. Each chunk has the shape of a whole response.

_TEXT_KEYS = frozenset({"text", "thought", "thoughtSignature", "thought_signature"})
_USUAL_CANDIDATE_KEYS = frozenset({"content", "index"})
_SOURCES = {
    "groundingMetadata": ("groundingChunks", "groundingSupports"),
    "citationMetadata": ("citationSources", "citations"),
}
_JSON_PATH_STEP = re.compile(r"""\[(\d+)\]|\['([^']*)'\]|\["([^"]*)"\]|\.([^.\[]+)""")
_PARTIAL_CALL_KEYS = ("partialArgs", "partial_args", "willContinue", "will_continue")


def finish_of(chunk: Json) -> str | None:
    """Why the reply ends with this chunk, if it does."""
    reason = _reason(chunk, _first_candidate(chunk))
    return None if reason is None or reason.endswith("_UNSPECIFIED") else reason


def _reason(response: Json, candidate: Json) -> str | None:
    return text_or_none(get(candidate, "finishReason") or get(get(response, "promptFeedback"), "blockReason"))


def _first_candidate(chunk: Json) -> Json:
    for candidate in objects(chunk.get("candidates")):
        if not index_in(candidate, "index"):
            return candidate
    return {}


class GeminiFold(Fold):
    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._response: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._open_call: Json | None = None

    def take(self, event: Json) -> None:
        for key in ("modelVersion", "responseId"):
            if name := text_or_none(get(event, key)):
                self._response[key] = name
        if isinstance(counts := get(event, "usageMetadata"), dict) and counts:
            self._response["usageMetadata"] = copied(counts)
        candidate = _first_candidate(event)
        parts = objects(get(get(candidate, "content"), "parts"))
        if not (parts and _USUAL_CANDIDATE_KEYS.issuperset(candidate)):
            self._take_sources_and_end(event, candidate)
        if self.has_ended and not self._parts:  # A stream of one chunk is a whole response, and is read as one.
            self._parts = copied(parts)
        else:
            for part in parts:
                self._take_part(part)

    def _take_sources_and_end(self, event: Json, candidate: Json) -> None:
        for holder, keys in _SOURCES.items():
            if sources := get(candidate, holder):
                for key in keys:
                    _add_new(self._candidate.setdefault(holder, {}), key, objects(get(sources, key)))
        if queries := _queries(get(candidate, "groundingMetadata")):
            _add_new(self._candidate["groundingMetadata"], "webSearchQueries", queries)
        if finish_of(event):
            self.has_ended = True
            update(self._response, {"promptFeedback": get(event, "promptFeedback")})
            update(self._candidate, {key: get(candidate, key) for key in ("finishReason", "finishMessage")})

    def _take_part(self, part: Json) -> None:
        part = present(part) if len(part) > 1 else part
        if type(part.get("text")) is str and _TEXT_KEYS.issuperset(part):
            self._take_text(part)
        elif isinstance(call := get(part, "functionCall"), dict) and (
            any(map(call.get, _PARTIAL_CALL_KEYS)) or (self._open_call is not None and not call.get("name"))
        ):
            self._take_partial_call(part, call)
        elif part:
            self._parts.append(copied(part))

    def _take_text(self, part: Json) -> None:
        """A signature can come on an empty text after the text that it signs. A part can hold only one."""
        last = self._parts[-1] if self._parts else {}
        is_signed = len(part) > 1 and get(part, "thoughtSignature")
        if not part["text"] and not is_signed:
            return
        goes_on = "text" in last and bool(last.get("thought")) == bool(part.get("thought"))
        if not goes_on or (is_signed and get(last, "thoughtSignature")):
            self._parts.append(last := {})
        grow(last, "text", part["text"])
        if len(part) > 1:
            update(last, present(part, "text"))

    def _take_partial_call(self, part: Json, call: Json) -> None:
        """Vertex AI can stream a call's arguments, as values that each name their place."""
        if call.get("name") or self._open_call is None:
            self._open_call = {"functionCall": {"args": {}}}
            self._parts.append(self._open_call)
        update(self._open_call, present(part, "functionCall", "function_call"))
        update(body := self._open_call["functionCall"], present(call, *_PARTIAL_CALL_KEYS))
        for piece in objects(get(call, "partialArgs")):
            _set_argument(body, piece)
        if not get(call, "willContinue"):
            self._open_call = None

    def response(self) -> Json:
        candidate = {**copied(self._candidate), "content": {"role": "model", "parts": built(self._parts)}}
        return {**copied(self._response), "candidates": [candidate]}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """A tool that Google runs is not sent back without its result."""
        parts = [part for message in messages for part in message.content if type(part) is AnyPart]
        unanswered: list[AnyPart] = []
        for use, result in SERVER_TOOLS:
            results = sum(get(part.value, result) is not None for part in parts)
            unanswered += [part for part in parts if get(part.value, use) is not None][results:]
        return super().broken_off(withheld(messages, lambda part: any(part is use_part for use_part in unanswered)))


def _add_new(holder: Json, key: str, items: list[Any]) -> None:
    """Add the sources that are not known yet. A chunk may hold only the new ones, or all of them so far."""
    earlier = holder.get(key, [])
    extend(holder, key, items[len(earlier) :] if items[: len(earlier)] == earlier else items)


def _set_argument(call: Json, piece: Json) -> None:
    holder: Any = call
    key: Any = "args"
    for number, *names in _JSON_PATH_STEP.findall(str(get(piece, "jsonPath"))):
        step = int(number[:9]) if number else "".join(names)
        if type(holder[key]) is not (list if number else dict):
            holder[key] = [] if number else {}
        holder = holder[key]
        if isinstance(step, str):
            holder.setdefault(step, None)
        elif step >= len(holder):
            step = len(holder)
            holder.append(None)
        key = step
    if holder is call:
        return
    if (text := get(piece, "stringValue")) is not None:
        grow(growing := {"text": holder[key]}, "text", text)
        holder[key] = growing["text"]
    elif (value := get(piece, "numberValue")) is not None:
        # The SDK makes a float of every number.
        holder[key] = int(value) if type(value) is float and value.is_integer() else copied(value)
    elif (value := get(piece, "boolValue")) is not None:
        holder[key] = copied(value)


# Messages, requests and responses.

_ROLES = {"model": "assistant", "function": "tool"}
_USAGE_KEYS = {
    "input_tokens": UsageKeys(
        ("promptTokenCount", "toolUsePromptTokenCount"), ("promptTokensDetails", "toolUsePromptTokensDetails")
    ),
    "output_tokens": UsageKeys(("candidatesTokenCount", "thoughtsTokenCount"), ("candidatesTokensDetails",)),
    "cache_read_tokens": UsageKeys(("cachedContentTokenCount",), ("cacheTokensDetails",)),
}
_SCHEMA_KEYS = {"type", "title", "description", "properties", "required", "items", "enum"}


class GeminiCodec(Codec):
    history_key = "contents"
    has_system_key = True
    fold_type = GeminiFold
    system_argument = "system_instruction"
    counted_arguments = ("response_schema", "response_json_schema")
    nested_arguments = ("config",)

    def dump(self, model: Any) -> Any:
        added_by_sdk = {"sdk_http_response", "automatic_function_calling_history", "parsed"}
        return model.model_dump(by_alias=True, exclude_none=True, exclude=added_by_sdk, warnings=False)

    def is_response(self, data: Json) -> bool:
        return "candidates" in data or any(get(data, key) for key in ("promptFeedback", "finishReason"))

    def is_stream(self, items: list[Any]) -> bool:
        """A chunk looks like a whole response, but only the last one says why it finished."""
        chunks = [isinstance(item, dict) and self.is_event(item) for item in items]
        unfinished = [at for at, is_chunk in enumerate(chunks) if is_chunk and not finish_of(items[at])]
        if any(map(is_message, items)):
            return any(True in chunks[at + 1 : at + 2] for at in unfinished)
        if unfinished or not all(map(self.is_response, objects(items))):
            return any(chunks)
        # Some models give a reason in every chunk, and then only the id shows that they are one reply.
        ids = [get(item, "responseId") for item in items]
        return len(ids) > 1 and bool(ids[0]) and ids.count(ids[0]) == len(ids)

    def event_of(self, event: Any) -> Json | None:
        return as_event(event if type(event) is dict or not hasattr(event, "model_dump") else self.dump(event))

    def read_request(self, request: Json) -> list[Message]:
        history = self.as_json(request["contents"])
        if isinstance(history, str):
            return [*self._read_system(request), Message("user", history, origin=self.name)]
        turns = [history] if isinstance(history, dict) else history
        return self._read_system(request) + super().read_request({"contents": turns})

    def _read_system(self, request: Json) -> list[Message]:
        key = "systemInstruction" if request.get("systemInstruction") is not None else "system_instruction"
        system = self.as_json(request.get(key))
        if system is None:
            return []
        if not isinstance(system, dict) or "text" in system:
            system = {"parts": system if isinstance(system, list) else [system]}
        extra = {**rest(system, ["parts"]), **({"$snake": True} if "_" in key else {})}
        return [self._message("system", system.get("parts"), extra)]

    def read_response(self, data: Json) -> list[Message]:
        candidate = (objects(data.get("candidates")) or [data])[0]
        feedback = get(data, "promptFeedback")
        message = self._message("assistant", get(get(candidate, "content"), "parts") or [], {})
        added: list[Part] = [noted(citation, {RESPONSE_ONLY: True}) for citation in _citations(candidate)]
        refusal = text_or_none(get(feedback, "blockReasonMessage") or get(candidate, "finishMessage"))
        if refusal and not message.content:
            added.append(Text(refusal))
        reason = _reason(data, candidate)
        return [with_bill(message, self.read_bill(data), content=message.content + added, stop_reason=reason)]

    def read_bill(self, data: Json) -> Message:
        counts, model = get(data, "usageMetadata"), text_or_none(get(data, "modelVersion"))
        groundings = (get(candidate, "groundingMetadata") for candidate in objects(data.get("candidates")))
        queries = {query for grounding in groundings for query in _queries(grounding)}
        usage = read_usage(counts, _USAGE_KEYS, len(queries), model) if counts else None
        return bill_of(model=model, response_id=get(data, "responseId"), usage=usage)

    def read_message(self, data: Json) -> list[Message]:
        if "parts" not in data and ("content" in data or "role" not in data):
            raise InvalidMessage("it has no parts")
        role = text_or_none(data.get("role"))
        extra = rest(data, ["parts", "role"] if role else ["parts"])
        if role not in ("user", "model"):
            extra["$role"] = role or None
        return [self._message(_ROLES.get(role, role) if role else "user", data.get("parts"), extra)]

    def _message(self, role: str, parts: Any, extra: Json) -> Message:
        if parts is None:
            parts, extra["$omit"] = [], ["parts"]
        elif not isinstance(parts, (list, tuple)):
            parts, extra["$one"] = [parts], True
        return Message(role, [read_part(part, self.as_json) for part in parts], origin=self.name, extra=extra or None)

    def write_message(self, message: Message) -> list[Any]:
        role: str | None = "model" if message.role == "assistant" else "user"
        if message.extra and "$role" in message.extra:
            as_spelled = text_or_none(message.extra["$role"])
            role = as_spelled if _ROLES.get(as_spelled or "", as_spelled or "user") == message.role else role
        return [{"role": role, **_content(message)} if role else _content(message)]

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"contents": entries}
        system = replace(apart[0], content=[part for message in apart for part in message.content])
        key = "system_instruction" if note(system, "$snake") else "systemInstruction"
        return {key: _content(system), "contents": entries}

    def check_arguments(self, argument: Callable[[str], Any]) -> None:
        is_run = any(callable(tool) or hasattr(tool, "call_tool") for tool in argument("tools") or ())
        if is_run and not get(self.as_json(argument("automatic_function_calling")), "disable"):
            raise InvalidArgument(
                "Google's SDK runs the functions and MCP sessions among its tools, and their calls would not be "
                "stored. Give functions to the Policy as tools, and run them with run_tools."
            )
        if argument("should_return_http_response"):
            raise InvalidArgument("With should_return_http_response, there is no reply to store. Leave it out.")

    def call_arguments(self, request: Json, arguments: Json) -> Json:
        """The SDK takes all but ``contents`` in its ``config``, as a dict or as an object, in either spelling."""
        config = arguments.get("config") or {}
        if not isinstance(config, dict):
            config = {name: getattr(config, name) for name in config.model_fields_set}
        config = {_snake(key): value for key, value in config.items() if value is not None}
        beside = {_snake(key): value for key, value in request.items() if key != "contents"}
        merged(beside, arguments)  # Raises if the caller has also given one of these outside ``config``.
        call = merged({"contents": request["contents"]}, arguments)
        return call | {"config": merged(beside, config)} if beside else call

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        key = "parameters" if _is_googles_schema(schema) else "parametersJsonSchema"
        return {"functionDeclarations": [{"name": name, "description": description, key: schema}]}


def _is_googles_schema(schema: Any) -> bool:
    """``parameters`` takes only a part of JSON Schema, in which all has one type and an object has properties."""
    if not isinstance(schema, dict) or not schema.keys() <= _SCHEMA_KEYS:
        return False
    if schema.get("type") == "object":
        return bool(properties := field(schema, "properties")) and all(map(_is_googles_schema, properties.values()))
    if schema.get("type") == "array":
        return _is_googles_schema(schema.get("items"))
    return schema.get("type") in (("string",) if "enum" in schema else ("string", "integer", "number", "boolean"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _queries(grounding: Any) -> list[str]:
    """Google charges for each distinct query that is not empty."""
    return list(filter(text_or_none, _listed(get(grounding, "webSearchQueries"))))


def _snake(key: str) -> str:
    return "system_instruction" if key == "systemInstruction" else key


def _content(message: Message) -> Json:
    parts = [write_part(part) for part in message.content if not note(part, RESPONSE_ONLY)]
    return restored({"parts": parts[0] if len(parts) == 1 and note(message, "$one") else parts}, message.extra)


def _citations(candidate: Json) -> Iterator[Citation]:
    """One for each grounding chunk, and one for each source that the model recited."""
    grounding = get(candidate, "groundingMetadata")
    supports = objects(get(grounding, "groundingSupports"))
    for number, chunk in enumerate(objects(get(grounding, "groundingChunks"))):
        source = next(iter(objects(list(chunk.values()))), {})
        backing = (support for support in supports if number in _listed(get(support, "groundingChunkIndices")))
        excerpt = text_or_none(source.get("text") or get(get(next(backing, None), "segment"), "text"))
        uri = first_text(source, "uri")
        resource_id = uri or text_or_none(get(source, "fileSearchStore")) or f"chunk-{number}"
        yield Citation(resource_id, text_or_none(source.get("title")) or resource_id, uri, excerpt)
    recited = get(candidate, "citationMetadata")
    for source in objects(get(recited, "citationSources") or get(recited, "citations")):
        uri, title = first_text(source, "uri"), first_text(source, "title")
        if uri or title:
            yield Citation(uri or title, title or uri, uri)
