"""The events of a stream as plain JSON, and which provider's they are."""

from typing import Any

import msgspec

from store.errors import InvalidMessage
from store.formats.extras import Json, objects
from store.model.json import dumps, loads, plain
from store.model.message import Message

_SPELLED = "escapedEvent"
"""The key for an event that strict JSON cannot hold, as text. A server can split a character between events."""
_ANTHROPIC = frozenset({
    "message_start", "message_delta", "message_stop",
    "content_block_start", "content_block_delta", "content_block_stop",
})  # fmt: skip
_BEDROCK = frozenset({"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"})
_GEMINI = frozenset({"candidates", "promptFeedback", "prompt_feedback", "usageMetadata"})
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def fields_of(given: Any) -> Json:
    """The top-level fields of an event, without the cost of dumping an SDK's object."""
    return given if type(given) is dict else getattr(given, "__dict__", {})


def as_event(given: Any, snapshots: Any = None) -> Json:
    """A copy of ``given`` as strict JSON. ``snapshots`` names the fields to leave out, in pydantic's way."""
    if isinstance(given, dict):
        if snapshots and not given.keys().isdisjoint(snapshots):
            given = {key: value for key, value in given.items() if key not in snapshots or snapshots[key] is not True}
    elif hasattr(given, "model_dump") and not isinstance(given, type):
        given = given.model_dump(by_alias=True, exclude_unset=True, exclude=snapshots, warnings=False)
    else:
        raise InvalidMessage(
            f"An event must be a dict or an SDK's object, and this is of type {type(given).__name__}. "
            "Parse each event's JSON first."
        )
    try:
        event: Json = _decode(_encode(given))
    except (TypeError, ValueError, RecursionError):
        return {_SPELLED: dumps(plain(given, "The event")[0])}
    return event


def unspelled(event: Json) -> Json:
    return loads(event[_SPELLED]) if _SPELLED in event else event


def format_of(event: Json) -> str | None:
    """The built-in format that ``event`` plainly belongs to. An error or a keep-alive could be anyone's."""
    if type(kind := event.get("type")) is str:
        if kind in _ANTHROPIC:
            return "anthropic"
        if kind.startswith("response."):
            return "openai-responses"
        if kind == "chunk" and "chunk" in event:
            return "openai-chat"
    if "choices" in event:
        return "openai-chat" if _is_chunk(event) else None
    if not _BEDROCK.isdisjoint(event):
        return "bedrock"
    return None if _GEMINI.isdisjoint(event) else "gemini"


def _is_chunk(event: Json) -> bool:
    """Perplexity puts both a message and a delta in its chunks, and also in its whole responses."""
    if event.get("object") == "chat.completion.chunk":
        return True
    if choices := objects(event["choices"]):
        delta = choices[0].get("delta")
        return isinstance(delta, dict) and bool(delta.get("content") or not choices[0].get("message"))
    return "prompt_filter_results" in event


def is_message(item: Any) -> bool:
    """Whether ``item`` is an entry of a history, which a fold would pass over as an event that it does not know."""
    return isinstance(item, Message) or (isinstance(item, dict) and ("role" in item or "parts" in item))


def is_error(event: Json) -> bool:
    """Whether ``event`` reports a failure, in any provider's way."""
    if (kind := event.get("type")) is not None:
        return bool(kind == "error")
    return bool(event.get("error")) or (len(event) == 1 and str(next(iter(event))).endswith("Exception"))
