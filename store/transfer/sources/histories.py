"""Histories in the providers' and frameworks' formats: requests, lists of messages, and runs."""

import re
from typing import Any, cast

from msgspec import UNSET

from store.errors import InvalidArgument, InvalidMessage
from store.formats import read as read_format
from store.formats.recognition import HISTORY_KEYS, marks_in, recognised
from store.formats.registry import ReadableName, readable
from store.model.json import Json, field, objects, text_or_none
from store.model.message import ROLES, Message
from store.model.parts import AnyPart, any_type
from store.model.steps import Summary
from store.transfer.records import from_json_text, other_keys, time_of
from store.transfer.transcript import Transcript, Unreadable

_OTHER_HISTORY_KEYS = ("traj", "conversation", "conversations")
"""What benchmarks and data sets call their lists of messages."""
_TOOL_BLOCK = re.compile(r"(tool|function)[_-]?(call|use|result|response)", re.IGNORECASE)
_TOOL_KEY = re.compile(r"(tool|function)[_-]?(call|use|invocation|result|response|output)s?", re.IGNORECASE)
_TEXT_KEYS = ("text", "message", "value", "body", "content", "parts", "contents", "segments", "blocks", "response")
_OTHER_REPLY_ROLES = ("ai", "agent", "bot", "chatbot", "gpt", "model")
_PROVIDERS = ("anthropic", "bedrock", "gemini", "openai-chat", "openai-responses")
_TIME_KEYS = ("timestamp", "created_at", "createdAt", "created", "started_at", "start_time", "time")
_SYSTEM_KEYS = {
    "openai-responses": ["instructions"],
    "gemini": ["systemInstruction", "system_instruction"],
    "gemini-interactions": ["system_instruction"],
}
_NOT_METADATA = ("system", "request", "response", "owner", "tools", "toolConfig")
_NAME_THE_FORMAT = "If it holds messages, name its format with format=."
_UNREAD_KINDS = {
    "Alpaca instruction data": {"instruction", "output"},
    "pairs of a prompt and a completion": {"prompt", "completion"},
    "preference pairs": {"chosen", "rejected"},
    "pairs of whole conversations": {"chosen_messages", "rejected_messages"},
    "a Google AI Studio prompt": {"chunkedPrompt"},
    "Codex CLI's history of prompts, not a rollout": {"session_id", "ts", "text"},
    "the events of `codex exec --json`, not a rollout": {"type", "thread_id"},
    "Claude Code's history of prompts, not a session log": {"display", "project"},
    "Gemini CLI's history of prompts, not a session": {"sessionId", "messageId", "message"},
    "a SWE-agent trajectory": {"trajectory", "history"},
    "an Inspect log": {"eval", "plan"},
    "an Open WebUI export": {"chat", "user_id"},
    "the results of a provider's batch": {"custom_id"},
    "what Cline shows on its screen, not a task's api_conversation_history.json": {"ts", "type", "say"},
    "a Jupyter notebook": {"cells", "nbformat"},
}
"""Files that people mistake for conversations, by their keys, so that the error can say what they are."""


def is_history(data: Any) -> bool:
    """Whether a value is a whole conversation, as opposed to one message."""
    if not isinstance(data, dict):
        return isinstance(data, list)
    is_item = "role" in data or (("type" in data or isinstance(data.get("output"), str)) and "messages" not in data)
    has_messages = any(key in _with_usual_key(data) for key in HISTORY_KEYS)
    return not is_item and (has_messages or isinstance(data.get("request"), dict))


def _with_usual_key(run: Json) -> Json:
    """The run with its messages under ``messages``, if it has them under another name."""
    if run.keys().isdisjoint(HISTORY_KEYS):
        for name in _OTHER_HISTORY_KEYS:
            if any("role" in message for message in objects(run.get(name))):
                return {"messages" if key == name else key: value for key, value in run.items()}
    return run


def _with_response_apart(run: Json) -> Json:
    """An interaction that was fetched from Google is a request and a response in one. Its steps may hold the input."""
    if not ("input" in run and isinstance(run.get("steps"), list) and marks_in(run) == {"gemini-interactions"}):
        return run
    has_input = any(step.get("type") == "user_input" for step in objects(run["steps"]))
    request = {key: value for key, value in run.items() if key not in ("steps", "status", "usage")}
    return request | {"input": [] if has_input else run["input"] or [], "response": run}


def seeming_format(data: Any) -> str:
    if not (name := recognised(field(data, "request") or data)):
        raise _unrecognised(data)
    return name


def read(data: Any, into: Transcript, format: str | None) -> None:
    """Read a list of messages, a request, or a run: an object with either of those and perhaps a response."""
    run = _with_response_apart(_with_usual_key(data)) if isinstance(data, dict) else {}
    history, response = field(run, "request") or run or data, field(run, "response")
    exchange = [history, response] if response else history
    declared = run.get("format") if run.get("format") in list(readable) else None
    if not (name := format or declared or recognised(exchange)):
        raise _unrecognised(data)
    into.kind = name
    messages = _messages(name, history, response)
    if run.get("response") and not response:
        raise Unreadable("its response is not a provider's response body. Make it one of the messages.")
    if isinstance(history, dict) and history.get("system") and messages and messages[0].role != "system":
        reason = f"it has a system prompt where {name} has none."
        raise Unreadable(reason, argument="format", advice=_NAME_THE_FORMAT)
    if not messages and not declared:
        raise Unreadable("it holds no messages.", is_foreign=True)
    if name != declared:  # Our own exports declare their format, and need no check.
        marks = marks_in(exchange) | ({declared} if declared else set())
        _refuse_wrong_format(name, messages, history, response, marks)
    _add(messages, into, _time(run), _time(response))
    _describe(into, run, field(run, "request"), is_export=bool(declared))
    unread_keys = other_keys(into.metadata, *field(run, "metadata"))
    if not (format or declared) and (leftover := _leftover(messages, unread_keys)):
        reason = f"it is not quite {name}, which would leave {leftover} unread."
        raise Unreadable(reason, argument="format", advice="To import it all the same, name its format with format=.")


def _messages(format: str, history: Any, response: Json) -> list[Message]:
    name = cast(ReadableName, format)
    return read_format(name, history) + (read_format(name, response) if response else [])


def _refuse_wrong_format(name: str, messages: list[Message], history: Any, response: Json, marks: set[str]) -> None:
    """Refuse a file that seems to have been read in the wrong format.

    A codec keeps whatever it does not know, so the wrong codec raises nothing. It only finds fewer calls and texts.
    """
    parts = [part for message in messages for part in message.content]
    if any(any_type(part) in ("tool-call", "tool-result") for part in parts) and name != "anda":
        raise Unreadable("it seems to be the AI SDK's ModelMessages, which are not read. Save its UIMessages.")
    for other in sorted(marks - {name}):
        try:
            other_reading = _messages(other, history, response)
        except (InvalidMessage, InvalidArgument):
            continue
        if _count_known_parts(other_reading) > _count_known_parts(messages):
            raise Unreadable(f"it seems to be {other}, and not {name}. Check the format named.")
    has_no_such_block = name not in marks or name in _PROVIDERS
    if has_no_such_block and (kind := next(filter(_TOOL_BLOCK.fullmatch, map(any_type, parts)), None)):
        raise Unreadable(f"it has blocks of type {kind}, which {name} does not have. Check its format.")
    extras = (message.extra or {} for message in messages if not message.tool_calls())
    tool_keys = (key for extra in extras for key in extra if _TOOL_KEY.fullmatch(key) and _is_filled(extra[key]))
    if key := next(tool_keys, None):
        raise Unreadable(f"a message has {key} that are not spelled as {name} spells its calls.")
    if name not in marks and not _count_known_parts(messages):
        raise Unreadable(f"nothing in it is text or a call, as {name} spells them. Check its format.", is_foreign=True)


def _is_filled(value: Any) -> bool:
    """Whether it could hold part of a conversation, as a count or a flag cannot."""
    return bool(value) and isinstance(value, (str, list, dict))


def _leftover(messages: list[Message], metadata: Json) -> str | None:
    """Name something that looks like conversation, but that the codec only kept, and no window or search would use."""
    texts = {message.text() for message in messages} - {None}
    for holder in (metadata, *(message.extra or {} for message in messages)):
        for key, value in holder.items():
            others = (other for other in objects(value) or objects([value]) if "role" in other)
            contents = (other.get("content") or other.get("parts") for other in others)
            if any(_is_filled(content) and text_or_none(content) not in texts for content in contents):
                return f"the messages under {key[:40]!r}"
    for message in messages:
        role = message.role.strip().lower()
        if message.role not in ROLES and (role in (*ROLES, *_OTHER_REPLY_ROLES) or _TOOL_KEY.fullmatch(role)):
            return f"the role {message.role!r}"
        if not message.content and (keys := [key for key in _TEXT_KEYS if _is_filled((message.extra or {}).get(key))]):
            return f"a message's {keys[0]!r}"
        for part in message.content if message.origin in _PROVIDERS else ():
            if isinstance(part, AnyPart) and isinstance(part.value, dict) and part.value.keys() & {"text", "value"}:
                return f"the text in blocks of type {any_type(part)!r}"
    return None


def _count_known_parts(messages: list[Message]) -> int:
    return sum(not isinstance(part, AnyPart) for message in messages for part in message.content)


def _time(holder: Json | None) -> int | None:
    return next(filter(None, (time_of(holder.get(key)) for key in _TIME_KEYS)), None) if holder else None


def _add(messages: list[Message], into: Transcript, began: int | None, answered: int | None) -> None:
    """A message with no time of its own takes the time of the message before it."""
    time = began
    for number, message in enumerate(messages, 1):
        message_time = message.timestamp or _time(message.extra) or _time(message.metadata)
        time = message_time or (answered if number == len(messages) else None) or time
        into.add(message, time)


def _describe(into: Transcript, run: Json, request: Json, *, is_export: bool) -> None:
    """Take the run's summary, title, owner and tools. Its other keys become metadata."""
    match run.get("summary"):
        case {"text": str(text), "through": int(through)} if 0 <= through < len(into.nodes) and text.strip():
            into.summary = Summary(text, through)
    request_keys = [*_NOT_METADATA, readable[into.kind].history_key, *_SYSTEM_KEYS.get(into.kind, ())]
    run_keys = [*request_keys, *(["format"] if is_export else []), *(["summary"] if into.summary else [])]
    run_keys += [key for key, kind in (("title", str), ("metadata", dict)) if isinstance(run.get(key), kind)]
    run_keys += ["id"] if str(run.get("id")) == into.id or is_export else []
    into.title, into.owner = text_or_none(run.get("title")), run.get("owner", UNSET)
    into.metadata = other_keys(request, *request_keys) | other_keys(run, *run_keys) | field(run, "metadata")
    tools = (request | run).get("tools") or field(request | run, "toolConfig").get("tools")
    tools = from_json_text(tools)
    into.tools = tools if isinstance(tools, list) else [tools] if tools else []


def _unrecognised(data: Any) -> Unreadable:
    first = data if isinstance(data, dict) else next(iter(objects(data)), {})
    what = next((name for name, keys in _UNREAD_KINDS.items() if keys <= first.keys()), None)
    if what:
        return Unreadable(f"it seems to be {what}, which is not read.", is_foreign=True)
    keys = ", ".join(key[:30] for key in list(first)[:8])
    what = f"JSON with the keys {keys}" if keys else "JSON that holds no objects"
    reason = f"it is in no format that can be recognised, and seems to be other {what}."
    return Unreadable(reason, is_foreign=True, argument="format", advice=_NAME_THE_FORMAT)
