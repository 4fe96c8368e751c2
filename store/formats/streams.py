"""The events of a stream: their JSON, whose they are, and the pieces that a fold collects from them."""

from typing import Any

import msgspec

from store.errors import InvalidMessage
from store.model.json import Json, copied, dumps, is_strict, objects, plain
from store.model.message import Message

INTERRUPTED = "interrupted"


class Pieces(list[str]):
    """A text that is still growing. Joining it only when it is read keeps the cost of each event constant."""

    def text(self) -> str:
        text = "".join(self)
        # The two halves of a character can come in two events.
        return text if is_strict(text) else text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def grow(holder: Json, key: str, piece: Any) -> None:
    """Add ``piece``, if it is text, to the text under ``key``."""
    if type(piece) is str:
        if type(pieces := holder.get(key)) is not Pieces:
            pieces = holder[key] = Pieces([pieces] if type(pieces) is str else ())
        if piece:
            pieces.append(piece)


def extend(holder: Json, key: str, items: list[Any]) -> None:
    """Add copies of ``items`` to the list under ``key``."""
    if type(holder.get(key)) is not list:
        holder[key] = []
    holder[key] += copied(items)


def update(holder: Json, newer: Json) -> None:
    """A null never replaces a value, since SDKs and servers fill in the fields that an event does not use."""
    for key, value in newer.items():
        if value is not None:
            holder[key] = copied(value)


def built(value: Any) -> Any:
    """A copy of ``value`` with each growing text joined."""
    if type(value) is dict:
        return {key: built(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(built, value))
    return value.text() if type(value) is Pieces else value


def index_in(event: Json, key: str) -> int | None:
    return index if type(index := event.get(key)) is int else None


# Events as plain JSON.

ESCAPED = "escapedEvent"
"""The key for an event that strict JSON cannot hold, as text. A server can split a character between events."""
_ANTHROPIC = frozenset({
    "message_start", "message_delta", "message_stop",
    "content_block_start", "content_block_delta", "content_block_stop",
})  # fmt: skip
_BEDROCK = frozenset({"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"})
_GEMINI = frozenset({"candidates", "promptFeedback", "prompt_feedback", "usageMetadata"})
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def fields_of(event: Any) -> Json:
    """The top-level fields of an event, without the cost of dumping an SDK's object."""
    return event if type(event) is dict else getattr(event, "__dict__", {})


def as_event(native: Any, snapshots: Any = None) -> Json:
    """A copy of ``native`` as strict JSON. ``snapshots`` names the fields to leave out, in pydantic's way."""
    if isinstance(native, dict):
        if snapshots and not native.keys().isdisjoint(snapshots):
            native = {key: value for key, value in native.items() if key not in snapshots or snapshots[key] is not True}
    elif hasattr(native, "model_dump") and not isinstance(native, type):
        native = native.model_dump(by_alias=True, exclude_unset=True, exclude=snapshots, warnings=False)
    else:
        raise InvalidMessage(
            f"An event must be a dict or an SDK's object, and this is of type {type(native).__name__}. "
            "Parse each event's JSON first."
        )
    try:
        event: Json = _decode(_encode(native))
    except (TypeError, ValueError, RecursionError):
        return {ESCAPED: dumps(plain(native, "The event")[0])}
    return event


def format_of(event: Json) -> str | None:
    """The built-in format that ``event`` plainly belongs to. An error or a keep-alive could be anyone's."""
    if type(kind := event.get("type")) is str:
        if kind in _ANTHROPIC:
            return "anthropic"
        if kind.startswith("response."):
            return "openai-responses"
        if kind == "chunk" and "chunk" in event:
            return "openai-chat"
    if type(kind := event.get("event_type")) is str and kind.startswith(("interaction.", "step.")):
        return "gemini-interactions"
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
