"""What a format provides. Reading and writing are its own; the rest tells crossings and windows what it accepts."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from store.errors import InvalidMessage
from store.formats.extras import Json
from store.model.message import Message, Usage
from store.model.parts import FileData, InlineData, Part, Text, ToolCall, ToolOutput, describe, output_parts
from store.model.values import plain

PLAIN_NAME = re.compile(r"[A-Za-z0-9_-]+")
ROLES = ("system", "user", "assistant", "tool")
_OLDER_CLAUDE = re.compile(r"claude-(3|(opus|sonnet|haiku)-4)")


class Edit(msgspec.Struct, frozen=True):
    """One way in which a window differs from the log."""

    kind: str
    position: int | None
    """The stored message that it concerns; ``None`` for one that the window added."""
    call_id: str | None = None
    """The id as stored."""


class Piece(msgspec.Struct, gc=False):
    """A message as it is sent."""

    position: int | None
    message: Message
    neutral: int | None = None
    """``message.estimated_tokens()``, where that is known from the log."""
    cost: int | None = None
    packed: bytes | None = None
    """Its entries in the request, as JSON."""

    def holding(self, content: list[Part]) -> "Piece":
        return Piece(self.position, msgspec.structs.replace(self.message, content=content))


class Limits(msgspec.Struct, frozen=True):
    """A provider's caps on one request."""

    images: int
    request_bytes: int
    images_if_large: tuple[int, int] | None = None
    """A lower cap on images, and the side in pixels past which one image brings it into force."""


class Format:
    name: ClassVar[str]
    history_key: ClassVar[str] = "messages"
    takes_everything: ClassVar[bool] = False
    needs_ids: ClassVar[bool] = True
    needs_output_names: ClassVar[bool] = False
    longest_id: ClassVar[int] = 64
    system_in_history: ClassVar[bool] = True
    """Whether every model takes a system message after the conversation has begun."""
    joins_replies: ClassVar[bool] = True
    """Whether a reply is one message."""
    limits: ClassVar[Limits | None] = None

    def read(self, data: Any) -> list[Message]:
        """A request, a response, a message, or a list of messages and responses."""
        data = self.as_json(data)
        if isinstance(data, (list, tuple)):
            return [message for number, item in enumerate(data) for message in self._read_one(item, number)]
        if isinstance(data, dict) and self.history_key in data and not self.is_response(data) and self.is_request(data):
            history = self.as_json(data[self.history_key])
            return self.read_system(data) + self.read_history(history)
        return self._read_one(data, 0)

    def _read_one(self, item: Any, number: int) -> list[Message]:
        try:
            if isinstance(item, Message):
                return [item]
            item = self.as_json(item)
            if not isinstance(item, dict):
                raise InvalidMessage(f"it is of type {type(item).__name__}, and must be an object")
            return self.read_response(item) if self.is_response(item) else self.read_message(item)
        except InvalidMessage as error:
            raise InvalidMessage(
                f"Message {number} cannot be read as {self.name}: {str(error).rstrip('.')}. "
                "Check the message, and the format named."
            ) from None

    def as_json(self, value: Any) -> Any:
        """An SDK's object as the JSON that it was made from. Anything else as it is."""
        if type(value) is dict or not hasattr(value, "model_dump") or isinstance(value, type):
            return value
        return plain(self.dump(value), "The SDK's object")[0]

    def dump(self, model: Any) -> Any:
        return model.model_dump(by_alias=True, exclude_unset=True, warnings=False)

    def is_request(self, data: Json) -> bool:
        return True

    def is_response(self, data: Json) -> bool:
        return False

    def read_system(self, request: Json) -> list[Message]:
        return []

    def read_history(self, history: Any) -> list[Message]:
        if not isinstance(history, (list, tuple)):
            raise InvalidMessage(f"{self.history_key!r} must be a list in the {self.name} format.")
        return self.read(history)

    def read_message(self, data: Json) -> list[Message]:
        raise NotImplementedError

    def read_response(self, data: Json) -> list[Message]:
        raise NotImplementedError

    def write_message(self, message: Message) -> list[Any]:
        """The entries of the history for one message. They may share values with it."""
        raise NotImplementedError

    def stands_apart(self, messages: Sequence[Message]) -> int:
        """How many of the leading system ``messages`` go under a key of their own."""
        return 0

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        return {self.history_key: entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "parameters": schema}

    def system_message(self, text: str) -> Message:
        return Message("system", text)

    def takes_file(self, file: FileData | InlineData) -> bool:
        """Whether a user's or a tool's file from elsewhere can be sent."""
        return False

    def file_given_up(self, file: FileData | InlineData) -> Part:
        """What stands for a file that the provider's caps leave no room for."""
        return Text(describe(file))

    def takes_any_arguments(self, call: ToolCall) -> bool:
        """Whether the shape of the arguments is the tool's own affair, and so can be given up to shorten them."""
        return True

    def takes_text(self, text: str) -> bool:
        return bool(text)

    def takes_id(self, call_id: str) -> bool:
        return 0 < len(call_id) <= self.longest_id

    def reuses_ids(self, message: Message) -> bool:
        """Whether ``message`` may use an id that an earlier step has used."""
        return False

    def mend_part(self, part: Part, role: str) -> Part | None:
        """A part of this format's own as the provider takes it; ``None`` to treat it as one from elsewhere."""
        return part

    def mend_message(self, message: Message, repair: bool) -> Message | None:
        """The last word on a message whose parts are fit to send. ``None`` leaves it out."""
        return message if message.content else None

    def answer(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """``output`` in the form that ``call`` asks for."""
        return output

    def takes_as_placed(self, said: list[Message], answers: list[Message]) -> bool:
        """Whether a reply and the messages up to its last output can go in their stored order."""
        parts = [part for message in answers for part in message.content]
        calls = sum(len(message.tool_calls()) for message in said)
        return all(type(part) is ToolOutput for part in parts[:calls])

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        """The messages that answer a reply."""
        return [Message("tool", outputs, origin=self.name)]

    def after_change(self, message: Message) -> Message:
        """``message`` less whatever holds only while the history before it is as it was."""
        return message

    def finish(self, pieces: list[Piece], tools: list[Any], edits: list[Edit]) -> list[Piece]:
        """Mend what shows only in the request as a whole. ``pieces`` are shared, and must not be changed."""
        return pieces


def binds_thinking(model: str) -> bool:
    """Whether ``model`` refuses its own thinking once the history before that has changed."""
    return "claude" in model and not _OLDER_CLAUDE.search(model)


def opener() -> Piece:
    """For a provider that will not begin with what comes first."""
    return Piece(None, Message("user", "[The conversation begins here.]"))


def plain_name(name: str) -> str:
    """A tool's name in the letters that every provider takes."""
    return name if PLAIN_NAME.fullmatch(name) else re.sub(r"[^A-Za-z0-9_-]", "_", name) or "unknown"


def role_of(data: Json) -> str:
    role = data.get("role")
    if not isinstance(role, str):
        raise InvalidMessage("it has no role")
    return role


def usage_of(*counts: Any) -> Usage:
    return Usage(*(count if type(count) is int and count > 0 else 0 for count in counts))


def error_text(output: ToolOutput, text: str) -> str:
    """``text`` flagged in words, for a format with no flag."""
    return f"Error: {text}" if output.is_error and text[:5].lower() != "error" else text


def files_set_aside(outputs: list[ToolOutput]) -> tuple[list[ToolOutput], list[Part]]:
    """Outputs with text alone, and their files as parts to send after them."""
    kept: list[ToolOutput] = []
    aside: list[Part] = []
    for output in outputs:
        parts = output_parts(output) or []
        files = [part for part in parts if isinstance(part, (FileData, InlineData))]
        if files:
            texts = [describe(part) for part in parts if not isinstance(part, (FileData, InlineData))]
            texts.append("[The files from this call follow the tool results.]")
            output = msgspec.structs.replace(output, output="\n".join(texts))
            aside += [Text(f"[Files from the tool call {output.call_id or output.name}:]"), *files]
        kept.append(output)
    return kept, aside
