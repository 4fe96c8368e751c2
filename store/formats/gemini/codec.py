"""How Gemini's generateContent API is spelled."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, merged, usage_of
from store.formats.events import as_event, is_message
from store.formats.extras import RESPONSE_ONLY, Json, note, noted, objects, rest, restored, text_or_none
from store.formats.gemini.parts import get, read_part, write_part
from store.formats.gemini.stream import GeminiFold, finish_of
from store.model.message import Message
from store.model.parts import (
    Citation,
    Part,
    Text,
)

_ROLES = {"model": "assistant", "function": "tool"}


class GeminiCodec(Codec):
    history_key = "contents"
    fold_type = GeminiFold

    def dump(self, model: Any) -> Any:
        own = {"sdk_http_response", "automatic_function_calling_history", "parsed"}
        return model.model_dump(by_alias=True, exclude_none=True, exclude=own, warnings=False)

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

    def event_of(self, given: Any) -> Json | None:
        return as_event(given if type(given) is dict or not hasattr(given, "model_dump") else self.dump(given))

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
        if not isinstance(system, dict):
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
        usage = None
        if counts := get(data, "usageMetadata"):
            sent = _total(counts, "promptTokenCount", "toolUsePromptTokenCount")
            made = _total(counts, "candidatesTokenCount", "thoughtsTokenCount")
            usage = usage_of(sent, made, get(counts, "cachedContentTokenCount"))
        reason = text_or_none(get(candidate, "finishReason") or get(feedback, "blockReason"))
        model = text_or_none(get(data, "modelVersion"))
        return [replace(message, content=message.content + added, model=model, usage=usage, stop_reason=reason)]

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
            given = text_or_none(message.extra["$role"])
            role = given if _ROLES.get(given or "", given or "user") == message.role else role
        return [{"role": role, **_content(message)} if role else _content(message)]

    def stands_apart(self, system: Sequence[Message]) -> int:
        return len(list(takewhile(lambda message: not note(message, "$role"), system)))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"contents": entries}
        system = replace(apart[0], content=[part for message in apart for part in message.content])
        key = "system_instruction" if note(system, "$snake") else "systemInstruction"
        return {key: _content(system), "contents": entries}

    def call_arguments(self, request: Json, given: Json) -> Json:
        """The SDK takes all but ``contents`` in its ``config``, as a dict or as an object, in either spelling."""
        config = given.get("config") or {}
        if not isinstance(config, dict):
            config = {name: getattr(config, name) for name in config.model_fields_set}
        config = {_snake(key): value for key, value in config.items() if value is not None}
        beside = {_snake(key): value for key, value in request.items() if key != "contents"}
        merged(beside, given)
        return merged({"contents": request["contents"]}, given) | ({"config": merged(beside, config)} if beside else {})

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"functionDeclarations": [super().write_tool(name, description, schema)]}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _total(counts: Any, *keys: str) -> int:
    return sum(count for key in keys if type(count := get(counts, key)) is int)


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
        backed = (get(s, "segment") for s in supports if number in _listed(get(s, "groundingChunkIndices")))
        excerpt = text_or_none(source.get("text") or get(next(backed, None), "text"))
        uri = text_or_none(source.get("uri")) or ""
        resource_id = uri or text_or_none(get(source, "fileSearchStore")) or f"chunk-{number}"
        yield Citation(resource_id, text_or_none(source.get("title")) or resource_id, uri, excerpt)
    recited = get(candidate, "citationMetadata")
    for source in objects(get(recited, "citationSources") or get(recited, "citations")):
        uri, title = text_or_none(source.get("uri")) or "", text_or_none(source.get("title"))
        if uri or title:
            yield Citation(uri or title or "", title or uri, uri)
