"""Gemini's generateContent."""

import base64
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.base import Edit, Format, Limits, Piece, files_set_aside, opener, usage_of
from store.formats.extras import RESPONSE_ONLY, Json, note, noted, objects, rest, restored, text_or_none
from store.formats.files import PDF, guess_type, is_public
from store.formats.gemini.parts import get, read_part, write_part
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    FileData,
    InlineData,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    output_parts,
    seal,
)

PLACEHOLDER_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
"""What Google says to put on a call that Gemini did not sign. A signature is bytes, and so base64 in JSON."""

_ROLES = {"model": "assistant", "function": "tool"}
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", "image/gif", "image/*")
_OPAQUE = ("executableCode", "codeExecutionResult", "toolCall", "toolResponse", "thoughtSignature", "videoMetadata")
_TYPED = ("text", "inlineData", "fileData", "functionCall", "functionResponse")
_TYPED_BY_GOOGLE = re.compile(r"https://(generativelanguage\.googleapis\.com|(www\.)?youtube\.com|youtu\.be)/")
_USUAL_TYPES = {"image/*": "image/jpeg", "audio/*": "audio/mpeg", "video/*": "video/mp4"}


class Gemini(Format):
    name = "gemini"
    history_key = "contents"
    needs_ids = False
    needs_output_names = True
    longest_id = 256
    system_in_history = False
    limits = Limits(images=900, request_bytes=20 * 10**6)

    def dump(self, model: Any) -> Any:
        own = {"sdk_http_response", "automatic_function_calling_history", "parsed"}
        return model.model_dump(by_alias=True, exclude_none=True, exclude=own, warnings=False)

    def is_response(self, data: Json) -> bool:
        return "candidates" in data or any(get(data, key) for key in ("promptFeedback", "finishReason"))

    def read_system(self, request: Json) -> list[Message]:
        key = "systemInstruction" if request.get("systemInstruction") is not None else "system_instruction"
        system = self.as_json(request.get(key))
        if system is None:
            return []
        if not isinstance(system, dict):
            system = {"parts": system if isinstance(system, list) else [system]}
        extra = {**rest(system, ["parts"]), **({"$snake": True} if "_" in key else {})}
        return [self._message("system", system.get("parts"), extra)]

    def read_history(self, history: Any) -> list[Message]:
        if isinstance(history, str):
            return [Message("user", history, origin=self.name)]
        return super().read_history([history] if isinstance(history, dict) else history)

    def read_response(self, data: Json) -> list[Message]:
        candidate = (objects(data.get("candidates")) or [data])[0]
        feedback = get(data, "promptFeedback")
        message = self._message("assistant", get(get(candidate, "content"), "parts") or [], {})
        added: list[Part] = [noted(citation, {RESPONSE_ONLY: True}) for citation in _citations(candidate)]
        refusal = text_or_none(get(feedback, "blockReasonMessage") or get(candidate, "finishMessage"))
        if refusal and not message.content:
            added.append(Text(refusal))
        usage = None
        if counts := get(data, "usageMetadata"):
            sent = sum(get(counts, key) or 0 for key in ("promptTokenCount", "toolUsePromptTokenCount"))
            made = sum(get(counts, key) or 0 for key in ("candidatesTokenCount", "thoughtsTokenCount"))
            usage = usage_of(sent, made, get(counts, "cachedContentTokenCount"))
        reason = text_or_none(get(candidate, "finishReason") or get(feedback, "blockReason"))
        model = text_or_none(get(data, "modelVersion"))
        return [replace(message, content=message.content + added, model=model, usage=usage, stop_reason=reason)]

    def read_message(self, data: Json) -> list[Message]:
        if "parts" not in data and ("content" in data or "role" not in data):
            raise InvalidMessage("it has no parts")
        role = text_or_none(data.get("role"))
        extra = rest(data, ["parts", "role"] if role else ["parts"])
        if role not in ("user", "model"):
            extra["$role"] = role or None
        return [self._message(_ROLES.get(role, role) if role else "user", data.get("parts"), extra)]

    def _message(self, role: str, parts: Any, extra: Json) -> Message:
        if parts is None:
            parts, extra["$omit"] = [], ["parts"]
        elif not isinstance(parts, (list, tuple)):
            parts, extra["$one"] = [parts], True
        return Message(role, [read_part(part, self.as_json) for part in parts], origin=self.name, extra=extra or None)

    def write_message(self, message: Message) -> list[Any]:
        role: str | None = "model" if message.role == "assistant" else "user"
        if message.extra and "$role" in message.extra:
            given = text_or_none(message.extra["$role"])
            role = given if _ROLES.get(given or "", given or "user") == message.role else role
        return [{"role": role, **_content(message)} if role else _content(message)]

    def stands_apart(self, messages: Sequence[Message]) -> int:
        return len(list(takewhile(lambda message: not note(message, "$role"), messages)))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        if not apart:
            return {"contents": entries}
        system = replace(apart[0], content=[part for message in apart for part in message.content])
        key = "system_instruction" if note(system, "$snake") else "systemInstruction"
        return {key: _content(system), "contents": entries}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"functionDeclarations": [super().write_tool(name, description, schema)]}

    def takes_file(self, file: FileData | InlineData) -> bool:
        kind = file.mime_type or ""
        if isinstance(file, FileData) and not (is_public(file) or file.file_uri.startswith("gs://")):
            return False
        return kind in (*_IMAGE_TYPES, PDF) or kind.startswith(("audio/", "video/"))

    def reuses_ids(self, message: Message) -> bool:
        return message.origin == self.name

    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall:
            sound = isinstance(part.args, dict) and bool(part.name.strip())
        elif type(part) is ToolOutput:
            sound = not note(part, "$value")
        elif type(part) is AnyPart:
            opaque = [key for key in _OPAQUE[:4] if get(part.value, key) is not None]
            typed = any(get(part.value, key) is not None for key in _TYPED)
            sound = not typed and len(opaque) <= 1 and any(get(part.value, key) for key in _OPAQUE)
        else:
            sound = True
        # Only one field of a part may hold data.
        twice = part.extra and any(get(part.extra, key) for key in ("text", *_OPAQUE[:4]))
        return part if sound and not twice else None

    def mend_message(self, message: Message, repair: bool) -> Message | None:
        if all(note(part, RESPONSE_ONLY) for part in message.content):
            return None
        if note(message, "$role") not in (None, "function"):
            role = "user" if message.role == "system" else message.role
            message = replace(message, role=role, extra=None)
        if (content := list(map(_with_type, message.content))) != message.content:
            message = replace(message, content=content)
        calls = message.tool_calls()
        if calls and not seal(calls[0]):
            signed = {"thoughtSignature": PLACEHOLDER_SIGNATURE}
            content = [
                noted(part, signed) if type(part) is ToolCall and not seal(part) else part for part in message.content
            ]
            return replace(message, content=content, origin=self.name)
        return message

    def takes_as_placed(self, said: list[Message], answers: list[Message]) -> bool:
        return len(answers) == 1 and answers[0].role != "system" and not any(m.tool_calls() for m in said[:-1])

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        # Only the newer models take files inside a response, and all take them beside it.
        outputs, files = files_set_aside(outputs)
        return [Message("tool", [*outputs, *files], origin=self.name)]

    def finish(self, pieces: list[Piece], tools: list[Any], edits: list[Edit]) -> list[Piece]:
        """A call comes straight after a turn of the user's, so the model's turns before it are joined to it."""
        kept: list[Piece] = []
        for piece in pieces:
            if piece.message.role == "assistant" and piece.message.tool_calls():
                while kept and kept[-1].message.role == "assistant":
                    earlier = kept.pop()
                    edits.append(Edit("joined", earlier.position))
                    message = replace(piece.message, content=earlier.message.content + piece.message.content)
                    piece = Piece(earlier.position, message)
                if not kept or all(other.message.role == "system" for other in kept):
                    kept.append(opener())
                    edits.append(Edit("opened", None))
            kept.append(piece)
        if kept and all(piece.message.role == "system" for piece in kept):
            kept.append(opener())
            edits.append(Edit("opened", None))
        return kept


def _with_type(part: Part) -> Part:
    """Vertex AI refuses an address with no MIME type, so one is guessed from its ending or from the kind of file."""
    if type(part) is ToolOutput and (held := output_parts(part)):
        return replace(part, output=list(map(_with_type, held)))
    if type(part) is not FileData or _TYPED_BY_GOOGLE.match(part.file_uri):
        return part
    guess = _USUAL_TYPES.get(part.mime_type) if part.mime_type else guess_type(re.split("[?#]", part.file_uri)[0])
    return replace(part, mime_type=guess) if guess else part


def _content(message: Message) -> Json:
    parts = [write_part(part) for part in message.content if not note(part, RESPONSE_ONLY)]
    return restored({"parts": parts[0] if len(parts) == 1 and note(message, "$one") else parts}, message.extra)


def _citations(candidate: Json) -> Iterator[Citation]:
    """One for each grounding chunk, and one for each source that the model recited."""
    grounding = get(candidate, "groundingMetadata")
    supports = objects(get(grounding, "groundingSupports"))
    for number, chunk in enumerate(objects(get(grounding, "groundingChunks"))):
        source = next(iter(objects(list(chunk.values()))), {})
        backed = (get(s, "segment") for s in supports if number in (get(s, "groundingChunkIndices") or ()))
        excerpt = text_or_none(source.get("text") or get(next(backed, None), "text"))
        uri = text_or_none(source.get("uri")) or ""
        resource_id = uri or text_or_none(get(source, "fileSearchStore")) or f"chunk-{number}"
        yield Citation(resource_id, text_or_none(source.get("title")) or resource_id, uri, excerpt)
    recited = get(candidate, "citationMetadata")
    for source in objects(get(recited, "citationSources") or get(recited, "citations")):
        uri, title = text_or_none(source.get("uri")) or "", text_or_none(source.get("title"))
        if uri or title:
            yield Citation(uri or title or "", title or uri, uri)
