"""How Bedrock's Converse API is spelled."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.bedrock.blocks import CACHE_POINTS, cache_points, read_blocks, write_blocks
from store.formats.bedrock.stream import BedrockFold
from store.formats.bedrock.tools import definition, joined_config
from store.formats.codec import Codec, merged, role_of, usage_of
from store.formats.extras import Json, field, note, objects, present, rest, restored, text_or_none
from store.model.message import Message


class BedrockCodec(Codec):
    model_key = "modelId"
    fold_type = BedrockFold

    def is_response(self, data: Json) -> bool:
        return "message" in field(data, "output") or "stopReason" in data

    def read_request(self, request: Json) -> list[Message]:
        system = request.get("system")
        if system is not None and not isinstance(system, (list, tuple)):
            raise InvalidMessage("'system' must be a list of blocks in the bedrock format.")
        return ([] if system is None else [self._message("system", system, {})]) + super().read_request(request)

    def read_response(self, data: Json) -> list[Message]:
        said = field(field(data, "output"), "message")
        if not said:
            raise InvalidMessage("the response has no message")
        message = self._message("assistant", list(map(_as_input, objects(said.get("content")))), {})
        usage = None
        if counts := field(data, "usage"):
            keys = "inputTokens", "outputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"
            usage = usage_of(*map(counts.get, keys))
            usage = replace(usage, input_tokens=usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens)
        # A response names its model only when a router has chosen it.
        model = text_or_none(field(field(data, "trace"), "promptRouter").get("invokedModelId"))
        return [replace(message, model=model, usage=usage, stop_reason=text_or_none(data.get("stopReason")))]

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

    def stands_apart(self, system: Sequence[Message]) -> int:
        return len(list(takewhile(lambda message: not note(message, "$role"), system)))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"messages": entries}
        return {"system": [block for message in apart for block in _content(message)], "messages": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return definition(name, description, schema)

    def add_tools(self, request: Json, tools: list[Any]) -> None:
        request["toolConfig"] = {"tools": tools}

    def call_arguments(self, request: Json, given: Json) -> Json:
        if "toolConfig" not in request:
            return merged(request, given)
        config = joined_config(request["toolConfig"], given.get("toolConfig"))
        return merged(request, present(given, "toolConfig")) | {"toolConfig": config}


def _as_input(block: Json) -> Json:
    """A response gives a client's call a type, which a request may give only to a call that Bedrock ran."""
    call = field(block, "toolUse")
    return {**block, "toolUse": present(call, "type")} if call.get("type") == "tool_use" else block


def _content(message: Message) -> list[Any]:
    blocks = write_blocks(message.content)
    return cache_points(message.extra) + blocks if message.extra else blocks
