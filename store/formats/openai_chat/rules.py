"""What OpenAI's Chat Completions API accepts and counts."""

import re

from msgspec.structs import replace

from store.formats.extras import (
    RESPONSE_ONLY,
    note,
    without,
)
from store.formats.files import is_common_image, is_image, is_pdf
from store.formats.openai_chat.codec import AUDIO_FORMATS
from store.formats.rules import PLAIN_NAME, Limits, Rules, files_set_aside
from store.model.estimate import Rates
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
)

_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")


class ChatRules(Rules):
    longest_id = 40
    rates = Rates(request=3)
    limits = Limits(images=500, request_bytes=50 * 10**6)
    takes_plain = (Text, ToolCall, ToolOutput)
    joins_outputs = False

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_common_image(file) or (
            isinstance(file, InlineData) and (is_pdf(file) or file.mime_type in AUDIO_FORMATS)
        )

    def made_up_id(self, digest: str) -> str:
        """Mistral takes only nine letters or digits, and every other server takes those too."""
        return digest[:9]

    def reuses_ids(self, message: Message) -> bool:
        return True

    def mend_part(self, part: Part, role: str) -> Part | None:
        if part.extra is None and type(part) in (Text, ToolOutput):
            return part
        if note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                faulty = note(part, "$legacy") or note(part, "$untyped") or note(part, "$style") == "value"
                wanted = str if note(part, "$custom") else dict
                return (
                    part if not faulty and isinstance(part.args, wanted) and PLAIN_NAME.fullmatch(part.name) else None
                )
            case ToolOutput():
                return None if note(part, "$legacy") or note(part, "$value") or note(part, "$omit") else part
            case Text():
                return None if role != "assistant" and (note(part, "$refusal") or note(part, "$key")) else part
            case FileData() | InlineData():
                return part if role == "user" and (part.extra or self.takes_file(part) or is_image(part)) else None
            case Reasoning():
                return part if note(part, "$key") else None
        return None if isinstance(part, AnyPart) else part

    def mend_message(self, message: Message) -> Message | None:
        if message.name is not None and (not message.name or _NOT_IN_NAMES.search(message.name)):
            message = replace(message, name=_NOT_IN_NAMES.sub("_", message.name) or None)
        if message.extra:
            if message.extra.get("tool_calls") is not None or (
                note(message, "$list") and message.text() is None and message.role == "assistant"
            ):
                message = replace(message, extra=without(message.extra, "tool_calls", "$list"))
            if message.role == "assistant" and note(message, "audio"):
                return message
        says_something = any(
            type(part) not in (Reasoning, Citation) and not note(part, RESPONSE_ONLY) for part in message.content
        )
        return message if says_something else None

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        return (
            not any(message.tool_calls() for message in reply[:-1])
            and all(len(message.content) == 1 and type(message.content[0]) is ToolOutput for message in answers)
            and not files_set_aside(
                [part for message in answers for part in message.content if type(part) is ToolOutput]
            )[1]
        )

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        outputs, files = files_set_aside(outputs)
        messages = super().results(outputs)
        return [*messages, Message("user", files, origin=self.name)] if files else messages
