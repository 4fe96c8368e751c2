"""What OpenAI's Chat Completions API accepts and counts."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats import openai
from store.formats.content import is_common_image, is_image, is_pdf
from store.formats.extras import (
    RESPONSE_ONLY,
    field,
    note,
    without,
)
from store.formats.openai import LIST_KEYS, TEXT_KEYS, family_of, original_size_surcharge
from store.formats.openai_chat.codec import AUDIO_FORMATS, is_keyed, is_thinking
from store.formats.rules import PLAIN_NAME, Limits, Rules, files_set_aside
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
    any_type,
    replace_part,
)
from store.model.window import Edit, SentMessage

_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_LONGEST_ID_ELSEWHERE = 64
_OLDER_GEMMA = re.compile(r"gemma-?[23](?!\d)", re.IGNORECASE)
_THINKING_DEEPSEEK = re.compile(r"deepseek-(?!chat|r1|coder)[\w.-]+")


class ChatRules(Rules):
    longest_id = 40
    rates = openai.USUAL_RATES
    limits = Limits(images=500, request_bytes=50 * 10**6)
    takes_plain = (Text, ToolCall, ToolOutput)
    leftovers = frozenset({"parsed", "parsed_arguments"})
    joins_outputs = False

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.rates = openai.rates_of(model)
        self._family = family_of(model)
        self._is_elsewhere = self._family not in (None, "gpt")
        """Whether the model is known not to be OpenAI's. If so, content that only OpenAI refuses can be sent."""
        self._needs_reasoning = bool(_THINKING_DEEPSEEK.fullmatch(model or ""))
        self.must_alternate = self._family == "mistral" or bool(_OLDER_GEMMA.search(model or ""))
        self.sends_as_stored = self._family != "mistral"

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """The templates of other models mostly show the definitions as JSON."""
        return openai.tools_cost(tools) + openai.tool_prompt(self.model) if self._family == "gpt" else as_json

    def takes_id(self, call_id: str) -> bool:
        if self._family == "mistral":
            return bool(_MISTRAL_ID.fullmatch(call_id))
        return 0 < len(call_id) <= (_LONGEST_ID_ELSEWHERE if self._is_elsewhere else self.longest_id)

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_common_image(file) or (
            isinstance(file, InlineData) and (is_pdf(file) or file.mime_type in AUDIO_FORMATS)
        )

    def made_up_id(self, digest: str) -> str:
        """Mistral takes only nine letters or digits, and every other server takes those too."""
        return digest[:9]

    def reuses_ids(self, message: Message) -> bool:
        return True

    def surcharge(self, part: Part) -> int:
        return original_size_surcharge(part, field(part.extra, "image_url").get("detail"))

    def mend_part(self, part: Part, role: str) -> Part | None:
        if part.extra is None and type(part) in (Text, ToolOutput):
            return part
        if note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                if note(part, "$untyped") and self._family != "mistral":
                    part = replace(part, extra=without(part.extra, "$untyped", "type"))
                faulty = note(part, "$legacy") or note(part, "$style") == "value"
                wanted = str if note(part, "$custom") else dict
                return (
                    part if not faulty and isinstance(part.args, wanted) and PLAIN_NAME.fullmatch(part.name) else None
                )
            case ToolOutput():
                return None if note(part, "$legacy") or note(part, "$value") or note(part, "$omit") else part
            case Text():
                return None if role != "assistant" and (note(part, "$refusal") or note(part, "$key")) else part
            case FileData() | InlineData() if self._family == "gpt" and note(part, "$kind"):
                return None
            case FileData() | InlineData() if role == "tool" and self._is_elsewhere:
                return part if is_image(part) else None
            case FileData() | InlineData():
                return part if role == "user" and (part.extra or self.takes_file(part) or is_image(part)) else None
            case Reasoning():
                return part if is_keyed(part) or (is_thinking(part) and role == "assistant") else None
            case AnyPart():
                return part if self._is_elsewhere and any_type(part) and not note(part, "$call") else None
        return part

    def mend_message(self, message: Message) -> Message | None:
        if message.name is not None and (not message.name or _NOT_IN_NAMES.search(message.name)):
            message = replace(message, name=_NOT_IN_NAMES.sub("_", message.name) or None)
        # Mistral's own client numbers its calls and sends empty lists, which OpenAI refuses.
        is_mistrals = self._family in (None, "mistral") and author_of(message) == "mistral"
        if not is_mistrals and any(note(call, "index") is not None for call in message.tool_calls()):
            message = replace(message, content=list(map(unnumbered, message.content)))
        if message.extra:
            has_empty_list = message.extra.get("tool_calls") is not None or (
                note(message, "$list") and message.text() is None and message.role == "assistant"
            )
            if has_empty_list and not is_mistrals:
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
            and (
                self._is_elsewhere
                or not files_set_aside(
                    [part for message in answers for part in message.content if type(part) is ToolOutput]
                )[1]
            )
        )

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        outputs, files = files_set_aside(outputs)
        messages = super().results(outputs)
        return [*messages, Message("user", files, origin=self.name)] if files else messages

    def mend_request(self, sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
        """What depends on who wrote a reply is mended here, so that naming a model does not slow the other steps."""
        if self._family is None:
            return sent
        mended = list(sent)
        for at, one in enumerate(sent):
            if one.message.role == "assistant" and (reply := self._for_this_model(one.message)) is not one.message:
                mended[at] = SentMessage(one.position, reply)
                edits.append(Edit("mended", one.position))
        return mended

    def _for_this_model(self, reply: Message) -> Message:
        # A server that passes requests on to OpenAI puts its own name before the model's, and adds keys of its own.
        is_openai = self._family == "gpt" and "/" not in (self.model or "")
        was_passed_on = is_openai and "/" in (reply.model or "")
        if reply.model is not None and family_of(reply.model) == self._family and not was_passed_on:
            return reply
        if reply.extra or [part for part in reply.content if part.extra]:
            is_foreign = was_passed_on or (author != self._family if (author := author_of(reply)) else is_openai)
            if is_foreign and (plain := without_servers_own(reply)) != reply:
                reply = plain
        # When it thinks, DeepSeek refuses a call that comes without the key for its reasoning.
        if self._needs_reasoning and reply.tool_calls() and reply.thoughts() is None:
            given = note(reply, "reasoning_content") is not None
            return reply if given else replace(reply, extra={**(reply.extra or {}), "reasoning_content": ""})
        return reply


_SERVERS_KEYS = (*TEXT_KEYS, *LIST_KEYS, "prefix", "extra_content", "thought_signature", "provider_specific_fields")


def author_of(message: Message) -> str | None:
    """The family that wrote a reply. If it names no model, a ``prefix`` or thinking in pieces shows it is Mistral's."""
    is_mistrals = note(message, "prefix") is not None or any(note(part, "$lengths") for part in message.content)
    return family_of(message.model) or ("mistral" if is_mistrals else None)


def unnumbered(part: Part) -> Part:
    """Remove the ``index`` that collecting a stream leaves on a call.

    An index on reasoning is the server's, and stays.
    """
    return replace(part, extra=without(part.extra, "index")) if type(part) is ToolCall else part


def without_servers_own(message: Message) -> Message:
    """A reply without its reasoning and its server's own keys, so that any server takes it."""
    content: list[Part] = [
        replace_part(part, extra=without(part.extra, *_SERVERS_KEYS, "index")) if part.extra else part
        for part in message.content
        if type(part) is not Reasoning
    ]
    unwanted = [*_SERVERS_KEYS, *(["tool_calls"] if note(message, "tool_calls") is not None else [])]
    extra = without(message.extra, *unwanted, *(["$list"] if message.text() is None else []))
    return replace(message, content=content, extra=extra)
