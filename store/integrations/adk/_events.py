"""An event as a message: its content is the parts, and all else about it is in the metadata."""

import json
from typing import Any

from google.adk.events import Event
from google.adk.sessions import State
from google.genai import types
from msgspec.structs import replace

from store import Message, formats
from store.integrations._binding import not_stored

EVENT = "adk_event"
_HELD = "adk_held_parts"
_NO_CONTENT = "event"
"""The role of a message with no parts. Unlike ``user`` it opens no turn, and unlike ``assistant`` it is no reply."""
_QUESTIONS = ("adk_request_confirmation", "adk_request_credential")


def as_json(model: Any, **options: Any) -> dict[str, Any]:
    """By way of JSON text, so that values come back just as they do from ADK's own databases."""
    text = model.model_dump_json(by_alias=True, exclude_none=True, fallback=not_stored, **options)
    found: dict[str, Any] = json.loads(text)
    return found


def is_event(message: Message) -> bool:
    """Other messages are the host's own, or what came of a stream that broke off."""
    return EVENT in (message.metadata or ())


def waiting_calls(event: Event) -> set[str]:
    """The ids of the calls that cannot run until the user has confirmed them, or has signed in."""
    return {*event.actions.requested_tool_confirmations, *event.actions.requested_auth_configs}


def _is_held(part: types.Part, event: Event) -> bool:
    """Whether a part is ADK's question to the user, its answer, or what stands in for a result meanwhile.

    Those are kept out of the rows, so that the call stays open until its real output comes.
    """
    if part.function_call:
        return part.function_call.name in _QUESTIONS
    response = part.function_response
    return bool(response and (response.name in _QUESTIONS or response.id in waiting_calls(event)))


def message_of(event: Event, model: str | None = None) -> Message:
    """``model`` is the one that was asked, for a response that does not name its own."""
    fields = as_json(event, exclude={"id": True, "actions": {"state_delta": _temporary_keys(event)}})
    fields["actions"] = {name: value for name, value in fields["actions"].items() if value != {} or name not in _MAPS}
    metadata: dict[str, Any] = {EVENT: fields}
    parts = fields.get("content", {}).get("parts", [])
    if held := [at for at, part in enumerate(event.content.parts if parts else ()) if _is_held(part, event)]:
        metadata[_HELD] = [[at, parts[at]] for at in held]
        parts[:] = [part for at, part in enumerate(parts) if at not in held]
    if parts:
        [message] = formats.read("gemini", [fields.pop("content")])
    else:
        message = Message("assistant" if event.usage_metadata else _NO_CONTENT)
    if message.role == "assistant":
        message = _as_a_reply(message, event, model)
    return replace(message, id=event.id, metadata=metadata)


_MAPS = ("stateDelta", "artifactDelta", "requestedAuthConfigs", "requestedToolConfirmations")
"""The actions that are empty in most events, and by default."""


def _temporary_keys(event: Event) -> set[str]:
    return {key for key in event.actions.state_delta if key.startswith(State.TEMP_PREFIX)}


def _as_a_reply(message: Message, event: Event, model: str | None) -> Message:
    counts = event.usage_metadata and as_json(event.usage_metadata)
    [reported] = formats.read("gemini", {"candidates": [{}], "usageMetadata": counts})
    usage = reported.usage and replace(reported.usage, cache_write_tokens=event.cache_creation_token_count or 0)
    reason = "interrupted" if event.interrupted else getattr(event.finish_reason, "value", event.finish_reason)
    return replace(
        message, name=event.author or None, model=event.model_version or model, usage=usage, stop_reason=reason
    )


def _written(message: Message) -> Any:
    # Without its origin, a message that the host has rewritten would be mended as if for a request.
    return formats.write("gemini", [replace(message, origin="gemini")])["contents"][0]


def content_of(message: Message) -> types.Content:
    """What the rows hold of an event's content."""
    return types.Content.model_validate_json(json.dumps(_written(message)))


def event_of(message: Message) -> Event:
    metadata = message.metadata or {}
    fields = {**metadata[EVENT], "id": message.id}
    if message.content:
        fields["content"] = _written(message)
    for at, part in metadata.get(_HELD, ()):
        fields["content"]["parts"].insert(at, part)
    return Event.model_validate_json(json.dumps(fields))
