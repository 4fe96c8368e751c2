"""Folding a stream of Gemini's generateContent API. Each chunk has the shape of a whole response."""

import re
from typing import Any

from store.formats.extras import Json, objects, present, text_or_none
from store.formats.folding import Fold, Reader, built, extend, grow, index_in, update, withheld
from store.formats.gemini.parts import SERVER_TOOLS, get
from store.model.json import copied
from store.model.message import Message
from store.model.parts import AnyPart

_OF_A_TEXT = frozenset({"text", "thought", "thoughtSignature", "thought_signature"})
_OF_A_USUAL_CANDIDATE = frozenset({"content", "index"})
_SOURCES = {
    "groundingMetadata": ("groundingChunks", "groundingSupports"),
    "citationMetadata": ("citationSources", "citations"),
}
_STEP = re.compile(r"""\[(\d+)\]|\['([^']*)'\]|\["([^"]*)"\]|\.([^.\[]+)""")
_OF_A_PIECE = ("partialArgs", "partial_args", "willContinue", "will_continue")


def finish_of(chunk: Json) -> str | None:
    """Why the reply ends with this chunk, if it does."""
    reason = text_or_none(
        get(_first_candidate(chunk), "finishReason") or get(get(chunk, "promptFeedback"), "blockReason")
    )
    return None if reason is None or reason.endswith("_UNSPECIFIED") else reason


def _first_candidate(chunk: Json) -> Json:
    for candidate in objects(chunk.get("candidates")):
        if not index_in(candidate, "index"):
            return candidate
    return {}


class GeminiFold(Fold):
    def __init__(self, codec: Reader) -> None:
        super().__init__(codec)
        self._response: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._open_call: Json | None = None

    def take(self, event: Json) -> None:
        if model := text_or_none(get(event, "modelVersion")):
            self._response["modelVersion"] = model
        if isinstance(counts := get(event, "usageMetadata"), dict) and counts:
            self._response["usageMetadata"] = {key: count for key, count in counts.items() if type(count) is int}
        candidate = _first_candidate(event)
        parts = objects(get(get(candidate, "content"), "parts"))
        if not (parts and _OF_A_USUAL_CANDIDATE.issuperset(candidate)):
            self._take_remarks(event, candidate)
        if self.has_ended and not self._parts:  # A stream of one chunk is a whole response, and is read as one.
            self._parts = copied(parts)
        else:
            for part in parts:
                self._take_part(part)

    def _take_remarks(self, event: Json, candidate: Json) -> None:
        """The sources, and why the reply ends."""
        for holder, keys in _SOURCES.items():
            if sources := get(candidate, holder):
                for key in keys:
                    _add_new(self._candidate.setdefault(holder, {}), key, objects(get(sources, key)))
        if finish_of(event):
            self.has_ended = True
            update(self._response, {"promptFeedback": get(event, "promptFeedback")})
            update(self._candidate, {key: get(candidate, key) for key in ("finishReason", "finishMessage")})

    def _take_part(self, part: Json) -> None:
        part = present(part) if len(part) > 1 else part
        if type(part.get("text")) is str and _OF_A_TEXT.issuperset(part):
            self._take_text(part)
        elif isinstance(call := get(part, "functionCall"), dict) and (
            any(map(call.get, _OF_A_PIECE)) or (self._open_call is not None and not call.get("name"))
        ):
            self._take_piece(part, call)
        elif part:
            self._parts.append(copied(part))

    def _take_text(self, part: Json) -> None:
        """A signature can come on an empty text after the text that it signs. A part can hold only one."""
        last = self._parts[-1] if self._parts else {}
        is_signed = len(part) > 1 and get(part, "thoughtSignature")
        if not part["text"] and not is_signed:
            return
        goes_on = "text" in last and bool(last.get("thought")) == bool(part.get("thought"))
        if not goes_on or (is_signed and get(last, "thoughtSignature")):
            self._parts.append(last := {})
        grow(last, "text", part["text"])
        if len(part) > 1:
            update(last, present(part, "text"))

    def _take_piece(self, part: Json, call: Json) -> None:
        """Vertex AI can stream a call's arguments, as values that each name their place."""
        if call.get("name") or self._open_call is None:
            self._open_call = {"functionCall": {"args": {}}}
            self._parts.append(self._open_call)
        update(self._open_call, present(part, "functionCall", "function_call"))
        update(body := self._open_call["functionCall"], present(call, *_OF_A_PIECE))
        for piece in objects(get(call, "partialArgs")):
            _place(body, piece)
        if not get(call, "willContinue"):
            self._open_call = None

    def response(self) -> Json:
        candidate = {**copied(self._candidate), "content": {"role": "model", "parts": built(self._parts)}}
        return {**copied(self._response), "candidates": [candidate]}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """A tool that Google runs is not sent back without its result."""
        parts = [part for message in messages for part in message.content if type(part) is AnyPart]
        unanswered: list[AnyPart] = []
        for use, result in SERVER_TOOLS:
            results = sum(get(part.value, result) is not None for part in parts)
            unanswered += [part for part in parts if get(part.value, use) is not None][results:]
        return super().broken_off(withheld(messages, lambda part: any(part is one for one in unanswered)))


def _add_new(holder: Json, key: str, items: list[Json]) -> None:
    """Add the sources that are not known yet. A chunk may hold only the new ones, or all of them so far."""
    known = holder.get(key, [])
    extend(holder, key, items[len(known) :] if items[: len(known)] == known else items)


def _place(call: Json, piece: Json) -> None:
    holder: Any = call
    key: Any = "args"
    for number, *names in _STEP.findall(str(get(piece, "jsonPath"))):
        step = int(number[:9]) if number else "".join(names)
        if type(holder[key]) is not (list if number else dict):
            holder[key] = [] if number else {}
        holder = holder[key]
        if isinstance(step, str):
            holder.setdefault(step, None)
        elif step >= len(holder):
            step = len(holder)
            holder.append(None)
        key = step
    if holder is call:
        return
    if (text := get(piece, "stringValue")) is not None:
        grow(growing := {"text": holder[key]}, "text", text)
        holder[key] = growing["text"]
    elif (value := get(piece, "numberValue")) is not None:
        # The SDK makes a float of every number.
        holder[key] = int(value) if type(value) is float and value.is_integer() else copied(value)
    elif (value := get(piece, "boolValue")) is not None:
        holder[key] = copied(value)
