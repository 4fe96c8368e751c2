"""What OpenAI's Chat Completions API accepts and counts."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.content import is_common_image, is_image, is_pdf
from store.formats.extras import RESPONSE_ONLY, note, noted, says_something, unnoted, without
from store.formats.google import PLACEHOLDER_SIGNATURE
from store.formats.openai import REASONING_LISTS, REASONING_TEXTS, OpenAIRules, family_of
from store.formats.openai_chat.codec import AUDIO_FORMATS, is_keyed, is_thinking
from store.formats.rules import PLAIN_NAME, Prefix, files_set_aside, keys_by_kind
from store.model.json import field
from store.model.message import Message
from store.model.parts import AnyPart, File, FileData, InlineData, Part, Reasoning, Text, ToolCall, ToolOutput, any_type
from store.model.window import Edit, SentMessage

_NOT_IN_NAMES = re.compile(r"[\s<|\\/>]")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_LONGEST_ID_ELSEWHERE = 64
_TOOL_INSTRUCTIONS = 80
_OLDER_GEMMA = re.compile(r"gemma-?[23](?!\d)", re.IGNORECASE)
_NEEDS_REASONING = re.compile(
    r"deepseek-(?!chat|r1|coder)[\w.-]+|(.*/)?(kimi-(k2\.|k2-thinking|k[3-9]|for-coding)|mimo-).*", re.I
)
_NEEDS_SIGNATURES = re.compile(r"(models/)?gemini-[3-9].*")

_REASONING_KEYS = (*REASONING_TEXTS, *REASONING_LISTS)
_SERVERS_KEYS = (*_REASONING_KEYS, "prefix", "extra_content", "thought_signature", "provider_specific_fields")

# Beside OpenAI's own keys, those that the servers which copy it take.
_MARKS = "cache_control prompt_cache_breakpoint"
_SIGNATURES = "encrypted_content extra_content provider_specific_fields signature thought_signature"


class ChatRules(OpenAIRules):
    takes_files_in_outputs = False
    longest_id = 40
    leftovers = frozenset({"parsed", "parsed_arguments"})
    known_keys = keys_by_kind({
        Message: (
            f"{_MARKS} {_SIGNATURES} {' '.join(_REASONING_KEYS)} annotations audio content "
            "function_call images name partial phase prefix reasoning_opaque refusal tool_calls tool_plan tools"
        ),
        Text: f"{_MARKS} {_SIGNATURES}",
        ToolCall: f"{_MARKS} {_SIGNATURES} custom function.arguments function.thought_signature id index type",
        ToolOutput: f"{_MARKS} content name tool_call_id",
        File: (
            f"{_MARKS} audio_url document_name document_url file fps image_url.detail image_url.format input_audio "
            "max_pixels min_pixels uuid video_url"
        ),
    })  # fmt: skip

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self._is_not_openai = self._family not in (None, "gpt")
        """Whether the model is known not to be OpenAI's. If so, content that only OpenAI refuses can be sent."""
        self._needs_reasoning = bool(_NEEDS_REASONING.fullmatch(model or ""))
        self.must_alternate = self._family == "mistral" or bool(_OLDER_GEMMA.search(model or ""))
        self.sends_as_stored = self._family != "mistral"

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """Through this API, models from GPT-5 on get instructions with their tools."""
        has_instructions = self._family == "gpt" and self._version >= (5, 0)
        return super().tools_cost(tools, as_json) + (_TOOL_INSTRUCTIONS if has_instructions else 0)

    def takes_id(self, call_id: str) -> bool:
        if self._family == "mistral":
            return bool(_MISTRAL_ID.fullmatch(call_id))
        return 0 < len(call_id) <= (_LONGEST_ID_ELSEWHERE if self._is_not_openai else self.longest_id)

    def takes_file(self, file: File) -> bool:
        return is_common_image(file) or (
            isinstance(file, InlineData) and (is_pdf(file) or file.mime_type in AUDIO_FORMATS)
        )

    def made_up_id(self, digest: str) -> str:
        """Mistral takes only nine letters or digits, and every other server takes those too."""
        return digest[:9]

    def reuses_ids(self, message: Message) -> bool:
        return True

    def mend_part(self, part: Part, role: str) -> Part | None:
        if (part.extra is None and type(part) in (Text, ToolOutput)) or note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                if note(part, "$untyped") and self._family != "mistral":
                    part = unnoted(part, "$untyped", "type")
                faulty = note(part, "$legacy") or note(part, "$style") == "value"
                wanted = str if note(part, "$custom") else dict
                is_valid = not faulty and isinstance(part.args, wanted) and PLAIN_NAME.fullmatch(part.name)
                return part if is_valid else None
            case ToolOutput():
                return None if note(part, "$legacy") or note(part, "$value") or note(part, "$omit") else part
            case Text():
                return None if role != "assistant" and (note(part, "$refusal") or note(part, "$key")) else part
            case FileData() | InlineData() if self._family == "gpt" and note(part, "$kind"):
                return None
            case FileData() | InlineData() if role == "tool" and self._is_not_openai:
                return part if is_image(part) else None
            case FileData() | InlineData():
                return part if role == "user" and (part.extra or self.takes_file(part) or is_image(part)) else None
            case Reasoning():
                return part if is_keyed(part) or (is_thinking(part) and role == "assistant") else None
            case AnyPart():
                return part if self._is_not_openai and any_type(part) and not note(part, "$call") else None
        return part

    def mend_message(self, message: Message) -> Message | None:
        if message.name is not None and (not message.name or _NOT_IN_NAMES.search(message.name)):
            message = replace(message, name=_NOT_IN_NAMES.sub("_", message.name) or None)
        # Mistral's own client numbers its calls and sends empty lists, which OpenAI refuses.
        is_mistrals = self._family in (None, "mistral") and author_of(message) == "mistral"
        if not is_mistrals and any(note(call, "index") is not None for call in message.tool_calls()):
            message = replace(message, content=list(map(_without_stream_index, message.content)))
        if message.extra:
            has_empty_list = message.extra.get("tool_calls") is not None or (
                note(message, "$list") and message.text() is None and message.role == "assistant"
            )
            if has_empty_list and not is_mistrals:
                message = unnoted(message, "tool_calls", "$list")
            if message.role == "assistant" and note(message, "audio"):
                return message
        return message if says_something([part for part in message.content if type(part) is not Reasoning]) else None

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        if any(message.tool_calls() for message in reply[:-1]) or any(len(message.content) != 1 for message in answers):
            return False
        outputs = [part for message in answers for part in message.content if type(part) is ToolOutput]
        return len(outputs) == len(answers) and (self._is_not_openai or not files_set_aside(outputs)[1])

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """What depends on who wrote a reply is mended here, so that naming a model does not slow the other steps."""
        needs_reasoning = self._needs_reasoning or "missing reasoning" in self.refused_at(None)
        if self._family is None and not needs_reasoning:
            return sent
        mended = list(sent)
        for at, outgoing in enumerate(sent):
            if (reply := outgoing.message).role != "assistant":
                continue
            reply = self._for_this_model(reply) if self._family else reply
            if needs_reasoning:
                reply = _with_reasoning_key(reply, "" if self._family == "deepseek" else " ")
            elif self._family == "gemini" and _NEEDS_SIGNATURES.fullmatch(self.model or ""):
                reply = _signed(reply)
            if reply is not outgoing.message:
                mended[at] = SentMessage(outgoing.position, reply)
                edits.append(Edit("mended", outgoing.position))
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
        return reply


def _with_reasoning_key(reply: Message, nothing: str) -> Message:
    """When they think, some models refuse a call that comes without the key for its reasoning. Kimi wants some text."""
    has_key = reply.thoughts() is not None or note(reply, "reasoning_content") is not None
    return reply if has_key or not reply.tool_calls() else noted(reply, {"reasoning_content": nothing})


def _signed(reply: Message) -> Message:
    """Google's own copy of this API wants a signature on a reply's first call, as its other APIs do."""
    calls = reply.tool_calls()
    if not calls or field(field(calls[0].extra, "extra_content"), "google").get("thought_signature"):
        return reply
    signed = noted(calls[0], {"extra_content": {"google": {"thought_signature": PLACEHOLDER_SIGNATURE}}})
    return replace(reply, content=[signed if part is calls[0] else part for part in reply.content])


def author_of(message: Message) -> str | None:
    """The family that wrote a reply. If it names no model, a ``prefix`` or thinking in pieces shows it is Mistral's."""
    is_mistrals = note(message, "prefix") is not None or any(note(part, "$lengths") for part in message.content)
    return family_of(message.model) or ("mistral" if is_mistrals else None)


def _without_stream_index(part: Part) -> Part:
    """Remove the ``index`` that collecting a stream leaves on a call. One on reasoning is the server's, and stays."""
    return unnoted(part, "index") if type(part) is ToolCall else part


def without_servers_own(message: Message) -> Message:
    """A reply without its reasoning and its server's own keys, so that any server takes it."""
    content: list[Part] = [
        unnoted(part, *_SERVERS_KEYS, "index") if part.extra else part
        for part in message.content
        if type(part) is not Reasoning
    ]
    unwanted = [*_SERVERS_KEYS, *(["tool_calls"] if note(message, "tool_calls") is not None else [])]
    extra = without(message.extra, *unwanted, *(["$list"] if message.text() is None else []))
    return replace(message, content=content, extra=extra)
