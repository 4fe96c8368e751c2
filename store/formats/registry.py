"""The formats by name."""

import importlib
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

from store.errors import InvalidArgument, InvalidMessage
from store.formats.arranging import arrange
from store.formats.base import Format, Piece
from store.formats.crossing import adapted_message, adapted_parts, compaction_as_text
from store.model.checking import checked
from store.model.log import placed
from store.model.message import Message
from store.model.parts import Text, ToolCall, ToolOutput
from store.model.steps import steps_backwards

_CLASSES = {
    "anda": "Anda",
    "openai-chat": "OpenAIChat",
    "openai-responses": "OpenAIResponses",
    "anthropic": "Anthropic",
    "gemini": "Gemini",
    "pydantic-ai": "PydanticAI",
    "langchain": "LangChain",
    "claude-code": "ClaudeCode",
}
READABLE = tuple(_CLASSES)
FORMATS = tuple(name for name in READABLE if name != "claude-code")
"""The formats that can be both read and written."""


@cache
def _load(name: str) -> Format:
    format: Format = getattr(importlib.import_module(f"store.formats.{name.replace('-', '_')}"), _CLASSES[name])()
    return format


def reader(name: str) -> Format:
    if name not in READABLE:
        raise InvalidArgument(f"There is no format {name!r}. Use one of {', '.join(READABLE)}.")
    return _load(name)


def writer(name: str) -> Format:
    if name not in FORMATS:
        raise InvalidArgument(f"No format {name!r} can be written. Use one of {', '.join(FORMATS)}.")
    return _load(name)


def read(format: str, data: Any) -> list[Message]:
    """The messages in a request body, a list of messages, one message, a response body, or an SDK's object."""
    source = reader(format)
    if (
        isinstance(data, Iterable)
        and not isinstance(data, (dict, list, str, bytes))
        and not hasattr(data, "model_dump")
    ):
        data = dict(data) if hasattr(data, "keys") else list(data)
    try:
        return source.read(data)
    except RecursionError:
        raise InvalidMessage(f"The {format} input contains itself, or is nested too deep to read.") from None


def write(format: str, messages: Iterable[Message]) -> dict[str, Any]:
    """The history keys of a request. Messages read from ``format`` come back as they were; others are translated."""
    target = writer(format)
    given = [checked(message, number) for number, message in enumerate(as_messages(messages))]
    if target.takes_everything or all(message.origin == format for message in given):
        sent = [_unarranged(message, target) for message in given]
    else:
        sent = [piece.message for piece in _crossed(given, target)]
    apart = count_apart(sent, target)
    entries = [entry for message in sent[apart:] for entry in target.write_message(message)]
    return target.write_request(sent[:apart], entries)  # Checking made copies, so it shares nothing with the caller.


def as_messages(messages: Iterable[Message] | Message) -> list[Message]:
    given: list[Any] = [messages] if isinstance(messages, (Message, str, dict)) else list(messages)
    for number, message in enumerate(given):
        if not isinstance(message, Message):
            raise InvalidMessage(
                f"Message {number} is of type {type(message).__name__}, not a Message. formats.read() makes those."
            )
    return given


def count_apart(messages: Iterable[Message], format: Format) -> int:
    return format.stands_apart(list(takewhile(lambda message: message.role == "system", messages)))


def _unarranged(message: Message, format: Format) -> Message:
    if len(message.content) == 1:
        only = message.content[0]
        if type(only) is Text or type(only) is ToolCall or (type(only) is ToolOutput and type(only.output) is str):
            return message
    content = [part for part in adapted_parts(message, format, False) if part is not None]
    return adapted_message(message, content, format, False, True) or message


def _crossed(messages: Sequence[Message], format: Format) -> list[Piece]:
    pieces: list[Piece] = []
    taken: set[str] = set()
    leading = True
    for rows in reversed(list(steps_backwards(reversed(placed(messages))))):
        first = rows[0].message
        if leading and first.role != "system":
            leading = False
            if first.origin != format.name and (summary := compaction_as_text(first)):
                pieces.append(Piece(None, summary))
        step = arrange(rows, format, repair=False, taken=taken, leading=leading)
        pieces += step.pieces
        taken |= step.ids
    return format.finish(pieces, [], [])
