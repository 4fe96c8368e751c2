"""Anthropic's Messages API."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.anthropic.blocks import read_blocks, write_blocks
from store.formats.anthropic.sequence import in_sequence
from store.formats.base import PLAIN_NAME, Edit, Format, Limits, Piece, binds_thinking, role_of, usage_of
from store.formats.extras import RESPONSE_ONLY, Json, field, note, objects, present, rest, restored, text_or_none
from store.formats.files import IMAGE_TYPES, is_common_image, is_image, is_pdf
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
    any_type,
    describe,
    output_parts,
    seal,
)
from store.tokens.media import image_size

_LARGEST_IMAGE_BYTES = 5 * 2**20 * 3 // 4  # The cap is on the base64.
_LONGEST_IMAGE_SIDE = 8000
# As an AnyPart, a block of one of these types is damaged, or belongs to another provider.
_NOT_OPAQUE = re.compile(r"|text|image|tool_use|tool_result|thinking|image_url|file|refusal|reasoning|(in|out)put_\w+")


class Anthropic(Format):
    name = "anthropic"
    longest_id = 256
    system_in_history = False
    limits = Limits(images=100, request_bytes=32 * 10**6, images_if_large=(20, 2000))

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        return data if data.get("type") == "message" else _as_input(data)

    def is_response(self, data: Json) -> bool:
        return data.get("role") == "assistant" and ("stop_reason" in data or "usage" in data)

    def read_system(self, request: Json) -> list[Message]:
        system = request.get("system")
        if system is None:
            return []
        if not isinstance(system, (str, list, tuple)):
            raise InvalidMessage("'system' must be text or a list of blocks in the anthropic format.")
        return [self._message("system", system, {})]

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
        if not isinstance(content, (str, list, tuple)):
            raise InvalidMessage("its content must be text or a list of blocks")
        extra = rest(data, ("role", "content"))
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

    def stands_apart(self, messages: Sequence[Message]) -> int:
        return len(list(takewhile(lambda message: not note(message, "$role"), messages)))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"messages": entries}
        blocks = [block for message in apart for block in write_blocks(message.content)]
        return {"system": _content(apart[0]) if len(apart) == 1 else blocks, "messages": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_pdf(file) or (is_common_image(file) and _is_small_enough(file))

    def takes_text(self, text: str) -> bool:
        return bool(text) and not text.isspace()

    def takes_id(self, call_id: str) -> bool:
        return super().takes_id(call_id) and bool(PLAIN_NAME.fullmatch(call_id))

    def mend_part(self, part: Part, role: str) -> Part | None:
        match part:
            case Text():
                sound = self.takes_text(part.text)
            case ToolCall():
                sound = isinstance(part.args, dict) and bool(part.name.strip()) and not note(part, "$omit")
            case ToolOutput():
                sound = not note(part, "$value")
            case Reasoning():
                sound = role == "assistant" and seal(part) is not None
            case FileData() | InlineData():
                image = (note(part, "$kind") or ("image" if is_image(part) else "document")) == "image"
                shown = (
                    not image
                    or isinstance(part, FileData)
                    or (part.mime_type in IMAGE_TYPES and _is_small_enough(part))
                )
                sound = bool(note(part, RESPONSE_ONLY)) or (role in ("user", "tool") and shown)
            case AnyPart():
                sound = not _NOT_OPAQUE.fullmatch(any_type(part))
            case _:
                sound = True
        return part if sound else None

    def mend_message(self, message: Message, repair: bool) -> Message | None:
        if not any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in message.content):
            return None
        extra = message.extra or {}
        allowed = {"$list"} | ({"$role", "clear_at", "output_config"} if message.role == "system" else set())
        if not extra.keys() <= allowed:
            message = replace(message, extra={key: extra[key] for key in extra if key in allowed} or None)
        if any(type(part) is ToolOutput and part.is_error for part in message.content):
            content = [
                _as_error(part) if type(part) is ToolOutput and part.is_error else part for part in message.content
            ]
            message = message if content == message.content else replace(message, content=content)
        return message

    def takes_as_placed(self, said: list[Message], answers: list[Message]) -> bool:
        return super().takes_as_placed(said, answers) and all(message.role != "system" for message in answers)

    def after_change(self, message: Message) -> Message:
        """Thinking is bound to the history before it, and a document is cited by its place among the documents."""
        bound = binds_thinking(message.model or "claude")
        content = [
            part
            for part in message.content
            if not (type(part) is Reasoning and bound)
            and not (type(part) is Citation and note(part, "type") != "web_search_result_location")
        ]
        return message if len(content) == len(message.content) else replace(message, content=content)

    def finish(self, pieces: list[Piece], tools: list[Any], edits: list[Edit]) -> list[Piece]:
        leading = [piece.message for piece in takewhile(lambda piece: piece.message.role == "system", pieces)]
        if leading and note(leading[0], "$role") and all(type(part) is Text for part in leading[0].content):
            leading[0] = replace(leading[0], extra=None)
            edits.append(Edit("mended", pieces[0].position))
            pieces = [Piece(pieces[0].position, leading[0]), *pieces[1:]]
        return in_sequence(pieces, self.stands_apart(leading), tools, edits)


def _is_small_enough(file: FileData | InlineData) -> bool:
    if isinstance(file, FileData):
        return True
    return len(file.data) <= _LARGEST_IMAGE_BYTES and max(image_size(file.data) or (0,)) <= _LONGEST_IMAGE_SIDE


def _as_error(output: ToolOutput) -> ToolOutput:
    """An error must have content, and only text."""
    if parts := output_parts(output):
        return replace(output, output=[part if isinstance(part, Text) else Text(describe(part)) for part in parts])
    return output if output.output != "" else replace(output, output="The tool failed, and gave no message.")


def _as_input(block: Json) -> Json:
    """A response's block less the fields that input does not have."""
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
