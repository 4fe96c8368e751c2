"""What Gemini's generateContent API accepts and counts."""

from msgspec.structs import replace

from store.formats.content import parse_arguments
from store.formats.extras import RESPONSE_ONLY, is_signed, note, noted
from store.formats.gemini.codec import SERVER_TOOLS
from store.formats.google import (
    PLACEHOLDER_SIGNATURE,
    GoogleRules,
    get,
    refs_in,
    signed_thoughts,
    snake_case,
    with_types,
)
from store.formats.rules import NO_LINKS, Links, Prefix, files_set_aside, keys_by_kind
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import AnyPart, File, Part, Reasoning, Text, ToolCall, ToolOutput, output_parts
from store.model.window import Edit, SentMessage, opener

_SERVER_TOOL_KEYS = [key for pair in SERVER_TOOLS for key in pair]
_OPAQUE = (*_SERVER_TOOL_KEYS, "thoughtSignature", "videoMetadata")
_TYPED = ("text", "inlineData", "fileData", "functionCall", "functionResponse")

_PART_KEYS = (
    "audioMetadata audioTranscription documentMetadata fileData.displayName fileData.mimeType functionCall.args "
    "functionCall.id functionResponse.id functionResponse.parts functionResponse.response functionResponse.scheduling "
    "functionResponse.willContinue imageMetadata inlineData.displayName mediaProcessing mediaResolution partMetadata "
    "speechMetadata spreadsheetMetadata thought thoughtSignature videoMetadata"
)
# The codec has put the outer key of a file, a call or a response in camelCase, and left the keys inside it.
_IN_SNAKE_CASE = " ".join(
    f"{outer}{dot}{snake_case(name)}" for outer, dot, name in (key.rpartition(".") for key in _PART_KEYS.split())
)


class GeminiRules(GoogleRules):
    known_keys = keys_by_kind(
        {Message: "parts role", Text | Reasoning | ToolCall | ToolOutput | File: f"{_PART_KEYS} {_IN_SNAKE_CASE}"}
    )
    takes_plain = (Text,)
    needs_ids = False
    needs_output_names = True

    def hidden_cost(self, sent: list[SentMessage]) -> int:
        replies = (outgoing.message for outgoing in sent if outgoing.message.role == "assistant")
        return signed_thoughts((part for reply in replies for part in reply.content), "thoughtSignature")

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
            return replace(output, output=dumps(output.output)) if any(refs_in(output.output)) else output
        files = [get(part.extra, key) for part in held for key in ("inlineData", "fileData")]
        names = [get(file, "displayName") for file in files]
        values = [parse_arguments(part.text) for part in held if type(part) is Text and note(part, "$json")]
        if all(ref["$ref"] in names for ref in refs_in(values)):
            return output
        return replace(output, output=[Text(part.text) if type(part) is Text else part for part in held])

    def mend_message(self, message: Message) -> Message | None:
        if all(note(part, RESPONSE_ONLY) for part in message.content):
            return None
        if note(message, "$role") not in (None, "function"):
            role = "user" if message.role == "system" else message.role
            message = replace(message, role=role, extra=None)
        message = with_types(message)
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
