"""How Anthropic's Messages API is spelled."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.anthropic import stream
from store.formats.anthropic.blocks import read_blocks, write_blocks
from store.formats.codec import Codec, role_of, usage_of
from store.formats.extras import RESPONSE_ONLY, Json, field, note, objects, present, rest, restored, text_or_none
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    FileData,
    Part,
    Text,
    describe,
)


class AnthropicCodec(Codec):
    fold_type = stream.AnthropicFold

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        return data if data.get("type") == "message" else _as_input(data)

    def is_response(self, data: Json) -> bool:
        return data.get("role") == "assistant" and ("stop_reason" in data or "usage" in data)

    def event_of(self, given: Any) -> Json | None:
        return stream.event_of(given)

    def read_request(self, request: Json) -> list[Message]:
        system = request.get("system")
        if system is not None and not isinstance(system, (str, list, tuple)):
            raise InvalidMessage("'system' must be text or a list of blocks in the anthropic format.")
        return ([] if system is None else [self._message("system", system, {})]) + super().read_request(request)

    def read_response(self, data: Json) -> list[Message]:
        content = data.get("content")
        blocks = [_as_input(block) for block in objects(content)]
        message = self._message("assistant", content if isinstance(content, str) else blocks, {})
        parts: list[Part] = []
        for part in message.content:
            made = objects(field(part.value, "content").get("content")) if isinstance(part, AnyPart) else []
            file_ids = filter(None, (text_or_none(file.get("file_id")) for file in made))
            parts += [part, *(FileData(file_id, extra={RESPONSE_ONLY: True}) for file_id in file_ids)]
        if refusal := text_or_none(field(data, "stop_details").get("explanation")):
            parts.append(Text(refusal))
        usage = None
        if counts := field(data, "usage"):
            keys = "input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
            usage = usage_of(*map(counts.get, keys))
            usage = replace(usage, input_tokens=usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens)
        model, stop_reason = text_or_none(data.get("model")), text_or_none(data.get("stop_reason"))
        return [replace(message, content=parts, model=model, usage=usage, stop_reason=stop_reason)]

    def read_message(self, data: Json) -> list[Message]:
        role, content = role_of(data), data.get("content")
        extra = rest(data, ("role", "content"))
        if role == "system" and "content" not in data and data.get("output_config"):
            content, extra["$omit"] = [], ["content"]
        if not isinstance(content, (str, list, tuple)):
            raise InvalidMessage("its content must be text or a list of blocks")
        if role in ("system", "tool"):
            extra["$role"] = role
        return [self._message(role, content, extra)]

    def _message(self, role: str, content: str | Sequence[Any], extra: Json) -> Message:
        if isinstance(content, str):
            return Message(role, content, origin=self.name, extra=extra or None)
        parts = read_blocks(content, self.as_json)
        return Message(
            role, parts, origin=self.name, extra={**extra, "$list": True} if _is_bare(parts) else extra or None
        )

    def write_message(self, message: Message) -> list[Any]:
        role = "user" if message.role == "tool" and not note(message, "$role") else message.role
        return [restored({"role": role, "content": _content(message)}, message.extra)]

    def stands_apart(self, system: Sequence[Message]) -> int:
        return len(list(takewhile(lambda message: not note(message, "$role"), system)))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"messages": entries}
        blocks = [block for message in apart for block in write_blocks(message.content)]
        return {"system": _content(apart[0]) if len(apart) == 1 else blocks, "messages": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}


def _as_input(block: Json) -> Json:
    """A response's block, without the fields that a request may not have."""
    if block.get("type") not in ("text", "tool_use"):
        return block
    block = present(block, "parsed_output")
    if cited := objects(block.get("citations")):
        block["citations"] = [{key: value for key, value in one.items() if key != "file_id"} for one in cited]
    return block


def _is_bare(parts: list[Part]) -> bool:
    return len(parts) == 1 and type(parts[0]) is Text and parts[0].extra is None


def _content(message: Message) -> str | list[Any]:
    if _is_bare(message.content) and not note(message, "$list"):
        return describe(message.content[0])
    return write_blocks(message.content)
