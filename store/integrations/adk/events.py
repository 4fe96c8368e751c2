"""How a session's events and state are stored.

An event is a message: its content is the parts, and all else about it is in the metadata. A rewind sets messages aside
as a branch, and names them, since ADK expects them to stay in the session's list.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from google.adk.events import Event, EventActions
from google.adk.sessions import State
from google.genai import types
from msgspec.structs import replace

from store import Conversation, Message, Store, formats
from store.integrations.run import entry_of, not_stored

EVENT = "adk_event"
_HELD_PARTS = "adk_held_parts"
_NO_CONTENT = "event"
"""The role of a message with no parts. Unlike ``user`` it opens no turn, and unlike ``assistant`` it is no reply."""
_QUESTIONS = ("adk_request_confirmation", "adk_request_credential")
_USUALLY_EMPTY = ("stateDelta", "artifactDelta", "requestedAuthConfigs", "requestedToolConfirmations")
"""The actions that are empty in most events, and by default."""
_SET_ASIDE = "adk_set_aside"
SESSION = "adk"
"""The namespace in a conversation's state. It has the session's record, and a slot for each key that has changed."""
RECORD = "session"
_LONGEST = 80


def as_json(model: Any, **options: Any) -> dict[str, Any]:
    """By way of JSON text, so that values come back just as they do from ADK's own databases."""
    text = model.model_dump_json(by_alias=True, exclude_none=True, fallback=not_stored, **options)
    fields: dict[str, Any] = json.loads(text)
    return fields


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
    temporary = {key for key in event.actions.state_delta if key.startswith(State.TEMP_PREFIX)}
    fields = as_json(event, exclude={"id": True, "actions": {"state_delta": temporary}})
    actions = fields["actions"].items()
    fields["actions"] = {name: value for name, value in actions if value != {} or name not in _USUALLY_EMPTY}
    metadata: dict[str, Any] = {EVENT: fields}
    parts = fields.get("content", {}).get("parts", [])
    if held := [index for index, part in enumerate(event.content.parts if parts else ()) if _is_held(part, event)]:
        metadata[_HELD_PARTS] = [[index, parts[index]] for index in held]
        parts[:] = [part for index, part in enumerate(parts) if index not in held]
    if parts:
        [message] = formats.read("gemini", [fields.pop("content")])
    else:
        message = Message("assistant" if event.usage_metadata else _NO_CONTENT)
    if message.role == "assistant":
        message = _as_a_reply(message, event, model)
    return replace(message, id=event.id, metadata=metadata)


def _as_a_reply(message: Message, event: Event, model: str | None) -> Message:
    counts = event.usage_metadata and as_json(event.usage_metadata)
    model = event.model_version or model
    [reported] = formats.read("gemini", {"candidates": [{}], "usageMetadata": counts, "modelVersion": model})
    usage = reported.usage and replace(reported.usage, cache_write_tokens=event.cache_creation_token_count or 0)
    reason = "interrupted" if event.interrupted else getattr(event.finish_reason, "value", event.finish_reason)
    return replace(message, name=event.author or None, model=model, usage=usage, stop_reason=reason)


def written(message: Message) -> Any:
    # Without its origin, a message that the host has rewritten would be mended as if for a request.
    bare = Message(message.role, message.content, origin="gemini", extra=message.extra)
    return formats.write("gemini", [bare])["contents"][0]


def event_of(message: Message, content: Any) -> Event:
    """``content`` is what `written` gives, if the message has any."""
    metadata = message.metadata or {}
    fields = {**metadata[EVENT], "id": message.id}
    if message.content:
        fields["content"] = {**content, "parts": list(content["parts"])}
    for index, part in metadata.get(_HELD_PARTS, ()):
        fields["content"]["parts"].insert(index, part)
    return Event.model_validate_json(json.dumps(fields))


def newest_first(chat: Conversation, page: int | None = None) -> Iterator[Message]:
    """The messages of all events, rewound ones too. With no ``page``, the path is read at once."""
    stop = None
    while entries := chat.entries(stop=stop, last=page):
        stack: list[Message | str] = [entry.message for entry in entries]
        while stack:
            if isinstance(message := stack.pop(), str):
                stack += [entry.message] if (entry := entry_of(message, chat)) else []  # Its branch may be gone.
            elif is_event(message):
                yield message
                stack += (message.metadata or {}).get(_SET_ASIDE, ())
        if page is None or len(entries) < page:
            return
        stop, page = entries[0].position, 2 * page


def time_of(message: Message) -> float:
    return float((message.metadata or {})[EVENT]["timestamp"])


def as_a_branch(chat: Conversation, rewind: Message, invocation: str) -> tuple[int | None, Message]:
    """Where a rewind goes, and its message with the ids of the events that it sets aside.

    The position is ``None`` if the invocation does not begin on the current path, as when it is rewound already.
    """
    first = None
    for message in newest_first(chat):
        first = message.id if (message.metadata or {})[EVENT].get("invocationId") == invocation else first
    path = [entry for entry in chat.entries() if is_event(entry.message)]
    if first not in (ids := [entry.id for entry in path]):
        return None, rewind
    index = ids.index(first)
    return path[index].position, replace(rewind, metadata={**(rewind.metadata or {}), _SET_ASIDE: ids[index:]})


def short_name(name: str) -> str:
    """A name with no slash, of which three fit in an id. Different names give different results."""
    quoted = quote(name, safe="@:", errors="surrogatepass")
    if len(quoted) <= _LONGEST:
        return quoted
    return f"{quoted[: _LONGEST - 33]}#{hashlib.sha256(quoted.encode()).hexdigest()[:32]}"


def _shared_scopes(db: Store, app: str, user: str) -> dict[str, tuple[Any, str]]:
    """For the prefix of each scope that sessions share, its handle and its namespace."""
    return {
        State.APP_PREFIX: (db.state(owner=f"adk-app/{short_name(app)}"), "adk-app"),
        State.USER_PREFIX: (db.state(owner=user), f"adk-user/{short_name(app)}"),
    }


def shared_state(db: Store, app: str, user: str) -> dict[str, Any]:
    scopes = _shared_scopes(db, app, user).items()
    return {prefix + key: value for prefix, (state, namespace) in scopes for _, (key, value) in state.list(namespace)}


def split_state(db: Store, app: str, user: str, values: dict[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The session's own values as JSON, and the shared ones as ``append(state=...)`` takes them."""
    lasting = {key: value for key, value in values.items() if not key.startswith(State.TEMP_PREFIX)}
    if not lasting:
        return {}, {}
    of_session, changes = as_json(EventActions(state_delta=lasting))["stateDelta"], {}
    for prefix, (state, namespace) in _shared_scopes(db, app, user).items():
        if shared := {key.removeprefix(prefix): of_session.pop(key) for key in [*of_session] if key.startswith(prefix)}:
            changes[state] = {namespace: slots(shared)}
    return of_session, changes


def slots(values: dict[str, Any]) -> dict[str, Any]:
    """A row for each key, so that writers of different keys never undo each other. A long key is kept in the value."""
    return {f"key/{short_name(key)}": [key, value] for key, value in values.items()}
