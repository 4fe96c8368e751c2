"""Folding a stream of Chat Completions, from OpenAI or from a server that copies it."""

import base64
from typing import Any

from store.formats.codec import Codec, Fold
from store.formats.content import as_bytes, parse_arguments
from store.formats.extras import noted
from store.formats.openai import REASONING_FIELDS, REASONING_LISTS, REASONING_TEXTS
from store.formats.streams import Pieces, as_event, built, extend, fields_of, grow, index_in, is_error, update
from store.model.json import Json, copied, dumps, field, objects, present, text_or_none
from store.model.message import Message

_SDK_HELPER_EVENTS = ("content.", "refusal.", "tool_calls.", "logprobs.")
_TEXTS = ("refusal", *REASONING_TEXTS)
_ONLY_IN_DELTAS = ("role", "channel", "index", "token_id")


def as_content(value: Any) -> Any:
    """Some servers give content that reads as JSON, such as an object or a number, as that value and not as text."""
    is_parts = type(value) is list and all(isinstance(part, dict) and "type" in part for part in value)
    return value if value is None or type(value) is str or is_parts else dumps(value)


def event_of(native: Any) -> Json | None:
    if isinstance(native, (str, bytes)) and native.strip() in ("[DONE]", b"[DONE]"):
        return None
    if type(kind := fields_of(native).get("type")) is str:
        if kind.startswith(_SDK_HELPER_EVENTS):
            return None
        native = fields_of(native).get("chunk", native)
    event = as_event(native)
    for choice in objects(event.get("choices")):
        if choice.get("delta"):  # Perplexity repeats the whole message so far beside each delta.
            choice.pop("message", None)
    return event


class ChatFold(Fold):
    """Of several choices, the first is folded."""

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._model: str | None = None
        self._id: str | None = None
        self._finish_reason: str | None = None
        self._usage: Json = {}
        self._message: Json = {}
        self._content: list[Json] = []
        self._no_content: str | None = None
        """How the server spells the content of a reply that has no text."""
        self._calls, self._legacy_call = _StreamedCalls(), _StreamedCalls()
        self._audio: list[bytes] = []
        self._has_content = False

    def is_error(self, event: Json) -> bool:
        for choice in objects(event.get("choices")):
            if (choice.get("error") or choice.get("finish_reason") == "error") and not index_in(choice, "index"):
                return True
        return is_error(event)

    def take(self, event: Json) -> None:
        self._model = text_or_none(event.get("model")) or self._model
        self._id = self._id or text_or_none(event.get("id"))
        adds_content = False
        for choice in objects(event.get("choices")):
            if not index_in(choice, "index"):
                for key, value in (field(choice, "delta") or field(choice, "message")).items():
                    value = as_content(value) if key == "content" else value
                    if value and key not in _ONLY_IN_DELTAS:
                        adds_content = self._has_content = True
                        self._take_field(key, value)
                    elif key == "content" and value == "":
                        self._no_content = ""
                self._finish_reason = text_or_none(choice.get("finish_reason")) or self._finish_reason
                if choice.get("usage"):  # Moonshot puts it here.
                    update(self._usage, field(choice, "usage"))
        if adds_content or self._finish_reason:
            self.has_ended = bool(self._finish_reason)
        if usage := field(event, "usage") or ("x_groq" in event and field(event["x_groq"], "usage")):
            # Some servers give no finish reason. Their last chunk is the first to have usage, and has nothing else.
            if self._has_content and not adds_content and not self._usage and usage.get("completion_tokens"):
                self.has_ended = True
            update(self._usage, usage)

    def _take_field(self, key: str, value: Any) -> None:
        if key == "content" and type(value) is str and self._content and self._content[-1].get("type") == "text":
            grow(self._content[-1], "text", value)
        elif key == "content":
            for part in [{"type": "text", "text": value}] if type(value) is str else objects(value):
                _add_part(self._content, part)
        elif key in _TEXTS:
            grow(self._message, key, value)
        elif key == "tool_calls":
            for call in objects(value):
                self._calls.take(call)
        elif key == "function_call":
            self._legacy_call.take({"function": value})
        elif key in REASONING_LISTS:
            for entry in objects(value):
                _add_reasoning(self._message.setdefault(key, []), entry)
        elif key == "audio":
            self._take_audio(value if isinstance(value, dict) else {})
        elif isinstance(value, list):
            extend(self._message, key, value)
        else:
            self._message[key] = copied(value)

    def _take_audio(self, delta: Json) -> None:
        audio = self._message.setdefault("audio", {})
        update(audio, present(delta, "transcript", "data"))
        grow(audio, "transcript", delta.get("transcript"))
        if (piece := as_bytes(delta.get("data"))) is not None:
            self._audio.append(piece)

    def response(self) -> Json:
        message = {"role": "assistant", "content": built(self._content), **built(self._message)}
        calls, legacy = self._calls.built(), self._legacy_call.built()
        match message["content"]:
            case []:
                message["content"] = self._no_content
            case [{"type": "text", "text": text, **others}] if not others:
                message["content"] = text
        if calls:
            message["tool_calls"] = calls
        if legacy:
            message["function_call"] = legacy[0].get("function")
        if self._audio:
            message["audio"]["data"] = base64.b64encode(b"".join(self._audio)).decode()
        if tools := objects(message.get("executed_tools")):  # Groq repeats each tool once it has run.
            newest = {str(tool.get("index", at)): tool for at, tool in enumerate(tools)}
            message["executed_tools"] = list(newest.values())
        choice = {"message": message, "finish_reason": self._finish_reason}
        return {"id": self._id, "model": self._model, "choices": [choice], "usage": copied(self._usage)}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """A server that gives ``reasoning_content`` can refuse a call that comes back without that key."""
        [reply] = super().broken_off(messages)
        if "reasoning_content" in self._message and reply.tool_calls():
            reply = noted(reply, {"reasoning_content": ""})
        return [reply]


def _add_part(parts: list[Json], part: Json) -> None:
    """Neighbouring texts are one text, and neighbouring thinking is one part, which can itself hold a list of texts."""
    kind = part.get("type")
    if kind not in ("text", "thinking"):
        parts.append(copied(part))
        return
    if not parts or parts[-1].get("type") != kind:
        parts.append({"type": kind})
    last, piece = parts[-1], part.get(kind)
    if isinstance(piece, list) and type(last.setdefault(kind, [])) is list:
        for inner in objects(piece):
            _add_part(last[kind], inner)
    else:
        grow(last, kind, piece)
    if len(part) > 2:
        update(last, present(part, kind))


def _add_reasoning(entries: list[Json], entry: Json) -> None:
    """An entry's text comes in pieces and its signature comes last. An encrypted entry comes whole."""
    name = next((name for name in REASONING_FIELDS if entry.get(name) is not None), None)
    last = entries[-1] if entries else {}
    goes_on = (
        bool(last)
        and not entry.get("data")
        and not (last.get("signature") and name and entry[name])
        and all(entry.get(key) is None or last.get(key) in (None, entry[key]) for key in ("type", "index", "id"))
    )
    if not goes_on:
        entries.append(last := {})
    if name:
        # Along with the signature, LiteLLM can repeat all the text that it signs.
        is_repeat = entry.get("signature") and type(last.get(name)) is Pieces and last[name].text() == entry[name]
        grow(last, name, "" if is_repeat else entry[name])
    update(last, {key: value for key, value in entry.items() if key != name and (value or key not in last)})


# Tool calls. Servers leave out or repeat the index, the id and the name.

_ARGUMENTS = {"function": "arguments", "custom": "input"}


class _StreamedCalls:
    def __init__(self) -> None:
        self._calls: list[Json] = []
        self._by_index: dict[int | None, Json] = {}
        self._by_id: dict[str | None, Json] = {}

    def take(self, delta: Json) -> None:
        kind = "custom" if any(field(delta, "custom").values()) else "function"
        body, key = field(delta, kind), _ARGUMENTS[kind]
        index, call_id = index_in(delta, "index"), text_or_none(delta.get("id")) or None
        name, arguments = text_or_none(body.get("name")), body.get(key)
        call = self._continued(index, call_id, name, arguments)
        if call is None:
            call = {}
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call
        if call_id:
            self._by_id[call.setdefault("id", call_id)] = call
        call.setdefault("type", kind)
        held = call.setdefault(kind, {})
        if name and name != held.get("name"):
            held["name"] = held.get("name", "") + name
        if isinstance(arguments, dict):
            held[key] = copied(arguments)
        else:
            grow(held, key, arguments)
        update(held, present(body, "name", key))
        update(call, present(delta, "index", "id", "type", *_ARGUMENTS))

    def _continued(self, index: int | None, call_id: str | None, name: str | None, arguments: object) -> Json | None:
        """The call that a delta belongs to, or ``None`` if it begins one."""
        call, with_that_id = self._by_index.get(index), self._by_id.get(call_id)
        if call is None:
            return None if name else with_that_id if call_id else self._by_index.get(None)
        if call_id and call.get("id", call_id) != call_id:
            if with_that_id is None:
                return None if name else call
            call = with_that_id
        return None if name and _begins_again(field(call, "function"), name, arguments) else call

    def built(self) -> list[Json]:
        calls = [call for call in built(self._calls) if call[call["type"]].get("name")]
        for call in calls:
            body, key = call[call["type"]], _ARGUMENTS[call["type"]]
            # A call with no arguments streams none, and has an empty object unstreamed.
            body[key] = body.get(key) or ("{}" if key == "arguments" else "")
        return calls


def _begins_again(function: Json, name: str, arguments: object) -> bool:
    """Where neither the index nor the id tells two calls apart, the second begins once the first is whole JSON."""
    so_far = function.get("arguments")
    if type(so_far) is not Pieces or not so_far:
        starts = isinstance(arguments, dict) or str(arguments).startswith("{")
        return type(so_far) is dict and starts
    if not so_far[-1].rstrip().endswith("}") or (name == function.get("name") and not str(arguments).startswith("{")):
        return False
    return isinstance(parse_arguments(so_far.text()), dict)
