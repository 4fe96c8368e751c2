"""What Gemini's generateContent API accepts and counts."""

import base64
import math
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from store.formats.content import guess_type_of_url, is_public, parse_arguments
from store.formats.costs import as_signatures, version_in
from store.formats.extras import RESPONSE_ONLY, is_signed, note, noted
from store.formats.gemini.codec import SERVER_TOOLS, get
from store.formats.rules import NO_LINKS, Limits, Links, Prefix, Rules, files_set_aside
from store.model.json import Json, dumps
from store.model.message import Message
from store.model.parts import AnyPart, File, FileData, Part, Text, ToolCall, ToolOutput, output_parts
from store.model.rates import Rates
from store.model.window import Edit, SentMessage, opener
from store.tokens.media import PDF, MediaRates

_SIGNATURE_CHARACTERS_A_TOKEN = 6
_AROUND_A_TOOL = 12


def _tiled_image(width: int, height: int) -> int:
    if max(width, height) <= 384:
        return 258
    scale = min(1, 3072 / max(width, height))
    tile = min(768, max(256, min(width, height) * scale // 1.5))
    return 258 * math.ceil(width * scale / tile) * math.ceil(height * scale / tile)


_USUAL_RATES = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=560))
_BEFORE_3 = Rates(text=1.12, message=1, media=MediaRates(_tiled_image, page=258))
_FROM_3 = Rates(text=1.12, message=1, media=MediaRates(lambda width, height: 1_100, page=540, video_second=100))


def signed_thoughts(sent: list[SentMessage]) -> int:
    """A signature holds the thinking that led to its part, and Google often counts that again."""
    replies = (one.message for one in sent if one.message.role == "assistant")
    signatures = (note(part, "thoughtSignature") for reply in replies for part in reply.content)
    return sum(len(one) // _SIGNATURE_CHARACTERS_A_TOKEN for one in signatures if isinstance(one, str))


PLACEHOLDER_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
"""What Google says to put on a call that Gemini did not sign. A signature is bytes, and so base64 in JSON."""
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/heic", "image/heif", "image/gif", "image/*")
_SERVER_TOOL_KEYS = [key for keys in SERVER_TOOLS for key in keys]
_OPAQUE = (*_SERVER_TOOL_KEYS, "thoughtSignature", "videoMetadata")
_TYPED = ("text", "inlineData", "fileData", "functionCall", "functionResponse")
_TYPED_BY_GOOGLE = re.compile(r"https://(generativelanguage\.googleapis\.com|(www\.)?youtube\.com|youtu\.be)/")
_USUAL_TYPES = {"image/*": "image/jpeg", "audio/*": "audio/mpeg", "video/*": "video/mp4"}


class GeminiRules(Rules):
    rates = _USUAL_RATES
    takes_plain = (Text,)
    needs_ids = False
    needs_output_names = True
    longest_id = 256
    longest_name = 128
    system_in_history = False
    limits = Limits(images=900, request_bytes=20 * 10**6)

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        version = version_in(model, r"gemini-(\d)(?:\.(\d))?")
        self._is_before_3 = version is not None and version < (3, 0)
        self.rates = _USUAL_RATES if version is None else _BEFORE_3 if self._is_before_3 else _FROM_3

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """From Gemini 3 on, definitions cost about what their JSON does."""
        if not self._is_before_3:
            return as_json
        return min(as_json, round(as_signatures(tools) * self.rates.text) + _AROUND_A_TOOL * len(tools))

    def hidden_cost(self, sent: list[SentMessage]) -> int:
        return signed_thoughts(sent)

    def takes_file(self, file: File) -> bool:
        kind = file.mime_type or ""
        if isinstance(file, FileData) and not (is_public(file) or file.file_uri.startswith("gs://")):
            return False
        return kind in (*_IMAGE_TYPES, PDF) or kind.startswith(("audio/", "video/"))

    def reuses_ids(self, message: Message) -> bool:
        return message.origin == self.name

    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall:
            is_valid = isinstance(part.args, dict) and bool(part.name.strip())
        elif type(part) is ToolOutput:
            is_valid = not note(part, "$value")
        elif type(part) is AnyPart:
            opaque = [key for key in _SERVER_TOOL_KEYS if get(part.value, key) is not None]
            typed = any(get(part.value, key) is not None for key in _TYPED)
            is_valid = not typed and len(opaque) <= 1 and any(get(part.value, key) for key in _OPAQUE)
        else:
            is_valid = True
        # Only one field of a part may hold data.
        has_second_field = part.extra and any(get(part.extra, key) for key in ("text", *_SERVER_TOOL_KEYS))
        return part if is_valid and not has_second_field else None

    def links(self, part: Part) -> Links:
        """The result of a tool that Google ran needs the part that started that tool."""
        for start, end in SERVER_TOOLS:
            if type(part) is AnyPart and get(part.value, start) is not None:
                return Links(start)
            if type(part) is AnyPart and get(part.value, end) is not None:
                return Links(needs=(start,))
        return NO_LINKS

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """Any ``$ref`` key must name a file of the response. A value with another, such as a schema, goes as text."""
        if not (held := output_parts(output)):
            return replace(output, output=dumps(output.output)) if any(_refs(output.output)) else output
        files = [get(part.extra, key) for part in held for key in ("inlineData", "fileData")]
        names = [get(file, "displayName") for file in files]
        values = [parse_arguments(part.text) for part in held if type(part) is Text and note(part, "$json")]
        if all(ref["$ref"] in names for ref in _refs(values)):
            return output
        return replace(output, output=[Text(part.text) if type(part) is Text else part for part in held])

    def mend_message(self, message: Message) -> Message | None:
        if all(note(part, RESPONSE_ONLY) for part in message.content):
            return None
        if note(message, "$role") not in (None, "function"):
            role = "user" if message.role == "system" else message.role
            message = replace(message, role=role, extra=None)
        if (content := list(map(_with_type, message.content))) != message.content:
            message = replace(message, content=content)
        calls = message.tool_calls()
        if calls and not is_signed(calls[0]):
            signed = {"thoughtSignature": PLACEHOLDER_SIGNATURE}
            content = [
                noted(part, signed) if type(part) is ToolCall and not is_signed(part) else part
                for part in message.content
            ]
            return replace(message, content=content, origin=self.name)
        return message

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        has_earlier_calls = any(message.tool_calls() for message in reply[:-1])
        return len(answers) == 1 and answers[0].role != "system" and not has_earlier_calls

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        # Only the newer models take files inside a response, and all take them beside it.
        outputs, files = files_set_aside(outputs)
        return [Message("tool", [*outputs, *files], origin=self.name)]

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """Gemini wants a call straight after a user turn, so join any model turns before a call to that call's turn."""
        kept: list[SentMessage] = []
        for outgoing in sent:
            if outgoing.message.role == "assistant" and outgoing.message.tool_calls():
                while kept and kept[-1].message.role == "assistant":
                    earlier = kept.pop()
                    edits.append(Edit("joined", earlier.position))
                    message = replace(outgoing.message, content=earlier.message.content + outgoing.message.content)
                    outgoing = SentMessage(earlier.position, message)
                if prefix.is_empty and all(other.message.role == "system" for other in kept):
                    kept.append(opener(edits))
            kept.append(outgoing)
        if kept and all(outgoing.message.role == "system" for outgoing in kept):
            kept.append(opener(edits))
        return kept


def _refs(value: Any) -> Iterator[Json]:
    """The objects in ``value`` that have a ``$ref`` key."""
    waiting = [value]
    while waiting:
        if type(item := waiting.pop()) is dict:
            if "$ref" in item:
                yield item
            waiting += item.values()
        elif type(item) is list:
            waiting += item


def _with_type(part: Part) -> Part:
    """Vertex AI refuses an address with no MIME type, so one is guessed from its ending or from the kind of file."""
    if type(part) is ToolOutput and (held := output_parts(part)):
        return replace(part, output=list(map(_with_type, held)))
    if type(part) is not FileData or _TYPED_BY_GOOGLE.match(part.file_uri):
        return part
    guess = _USUAL_TYPES.get(part.mime_type) if part.mime_type else guess_type_of_url(part.file_uri)
    return replace(part, mime_type=guess) if guess else part
