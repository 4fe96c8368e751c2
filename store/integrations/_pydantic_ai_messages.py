"""pydantic-ai's messages, on their way into the log and out of it."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, Final

from msgspec.structs import replace

from store import Conversation, Message, formats
from store.integrations._binding import needs_extra, not_stored

with needs_extra("pydantic-ai"):
    from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest, ModelRequestPart

FORMAT: Final = "pydantic-ai"


def mark_of(messages: Sequence[ModelMessage], at: int) -> object:
    """Tells a message from the others of a run, although the run copies it, or merges earlier requests into it."""
    message = messages[at]
    if not isinstance(message, ModelRequest):
        return message.timestamp, mark_of(messages, at - 1) if at and isinstance(
            messages[at - 1], ModelRequest
        ) else None
    last = next((part for part in reversed(message.parts) if not _is_change(part)), message)
    return type(last), getattr(last, "timestamp", None) or message.timestamp, getattr(last, "tool_call_id", None)


def _is_change(part: ModelRequestPart) -> bool:
    return part.part_kind.endswith("-delta")


def changes_in(message: ModelMessage) -> list[ModelRequestPart]:
    return list(takewhile(_is_change, reversed(message.parts)))[::-1] if isinstance(message, ModelRequest) else []


def to_store(messages: Sequence[ModelMessage]) -> list[Message]:
    """A prompt gets the id that a user interface gave it, by which it is known if it is sent again."""
    stored: list[Message] = []
    ids: set[str] = set()
    for message, as_json in zip(messages, dumped(messages), strict=True):
        ours = (message.metadata or {}).get("__pydantic_ai__")
        id = ours.get("ui_message_id") if isinstance(ours, dict) else None
        for one in formats.read(FORMAT, as_json):
            if one.role == "user" and isinstance(id, str) and id and id not in ids:
                one = replace(one, id=id)
                ids.add(id)
            stored.append(one)
    return stored


def dumped(messages: Sequence[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(list(messages), mode="json", fallback=not_stored)


def loaded(request: dict[str, Any]) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_python(request["messages"])


def after_the_last_response(messages: Sequence[ModelMessage]) -> int:
    return max((at for at, message in enumerate(messages, 1) if message.kind == "response"), default=0)


def from_the_last_response(chat: Conversation) -> list[ModelMessage]:
    """The end of the log, as it is stored."""
    count = 16
    while len(found := chat.messages(last=count)) == count and all(one.role != "assistant" for one in found):
        count *= 4
    start = max((at for at, message in enumerate(found) if message.role == "assistant"), default=0)
    return loaded(formats.write(FORMAT, found[start:]))
