"""What Anthropic's Messages API accepts and counts."""

import re
from collections.abc import Collection
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from store.formats.anthropic import caching, counting
from store.formats.anthropic.models import binds_thinking
from store.formats.anthropic.references import links_of, tools_changed, tools_named
from store.formats.anthropic.sequence import in_sequence
from store.formats.anthropic.system_messages import is_directive
from store.formats.counting import earlier_reasoning
from store.formats.crossing import words_in
from store.formats.extras import (
    RESPONSE_ONLY,
    field,
    is_signed,
    note,
    noted,
    objects,
    without,
)
from store.formats.files import IMAGE_TYPES, is_common_image, is_image, is_pdf
from store.formats.rules import PLAIN_NAME, Limits, Links, Rules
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
    describe,
    output_parts,
)
from store.model.window import Edit, SentMessage
from store.tokens.media import image_size

_LARGEST_IMAGE_BYTES = 5 * 2**20 * 3 // 4  # The cap is on the base64.
_LONGEST_IMAGE_SIDE = 8000
# As an AnyPart, a block of one of these types is damaged, or belongs to another provider.
_NOT_OPAQUE = re.compile(r"|text|image|tool_use|tool_result|thinking|image_url|file|refusal|reasoning|(in|out)put_\w+")


class AnthropicRules(Rules):
    rates = counting.USUAL_RATES
    binds_thinking = True
    takes_plain = (Text, ToolCall, ToolOutput)
    longest_id = 256
    longest_name = 200
    leftovers = frozenset({"index", "partial_json", "parsed_output", "parsed", "__json_buf", "json_buf"})
    never_null = frozenset({"caller", "status"})
    keeps_reasoning_apart = True
    system_in_history = False
    limits = Limits(images=100, request_bytes=32 * 10**6, images_if_large=(20, 2000))

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.rates = counting.rates_of(model)

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        return as_json + counting.tool_prompt(self.model)

    def billed_differently(self, sent: list[SentMessage]) -> int:
        return 0 if counting.counts_earlier_thinking(self.model) else -earlier_reasoning(sent, self.rates)

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_pdf(file) or (is_common_image(file) and _is_small_enough(file))

    def takes_text(self, text: str) -> bool:
        return bool(text) and not text.isspace()

    def takes_id(self, call_id: str) -> bool:
        return super().takes_id(call_id) and bool(PLAIN_NAME.fullmatch(call_id))

    def links(self, part: Part) -> Links:
        return links_of(part)

    def lasting(self, message: Message) -> set[str]:
        return {*tools_changed(message), *field(message.extra, "output_config")} if message.role == "system" else set()

    def stays_open(self, part: Part) -> bool:
        return type(part) is ToolOutput and note(part, "status") == "running"

    def in_prompt(self, tools: list[Any]) -> list[Any]:
        return [tool for tool in tools if not (isinstance(tool, dict) and tool.get("defer_loading"))]

    def loaded(self, tools: list[Any], sent: list[SentMessage]) -> list[Any]:
        deferred = [tool for tool in objects(tools) if tool.get("defer_loading")]
        named = tools_named(sent) if deferred else set()
        return [tool for tool in deferred if str(tool.get("name")) in named]

    def withdrawn(self, message: Message) -> Collection[int]:
        """When another model takes over a reply, only the first one's text and its finished server tools stay."""
        hops = [at for at, part in enumerate(message.content) if type(part) is AnyPart and any_type(part) == "fallback"]
        if not hops:
            return ()
        finished = {None, *(name for part in message.content for name in links_of(part).needs[-1:] if any_type(part))}
        return [
            at
            for at, part in enumerate(message.content[: hops[-1]])
            if type(part) in (ToolCall, Reasoning)
            or any_type(part) == "connector_text"
            or links_of(part).name not in finished
        ]

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """A result must name the toolset of its call."""
        if (toolset := note(call, "toolset_name")) == note(output, "toolset_name"):
            return output
        return noted(output, {"toolset_name": toolset})

    def mend_part(self, part: Part, role: str) -> Part | None:
        match part:
            case Text():
                sound = self.takes_text(part.text)
            case ToolCall():
                sound = isinstance(part.args, dict) and bool(part.name.strip()) and not note(part, "$omit")
            case ToolOutput():
                if part.is_error is not None and note(part, "status") and not note(part, "$failed"):
                    # Anthropic refuses ``is_error`` together with ``status``.
                    is_open = self.stays_open(part)
                    part = (
                        replace(part, is_error=None) if is_open else replace(part, extra=without(part.extra, "status"))
                    )
                sound = not note(part, "$value")
            case Reasoning():
                sound = role == "assistant" and is_signed(part)
            case FileData() | InlineData():
                image = (note(part, "$kind") or ("image" if is_image(part) else "document")) == "image"
                shown = (
                    not image
                    or isinstance(part, FileData)
                    or (part.mime_type in IMAGE_TYPES and _is_small_enough(part))
                )
                sound = bool(note(part, RESPONSE_ONLY)) or (role in ("user", "tool") and shown)
            case AnyPart():
                sound = not _NOT_OPAQUE.fullmatch(any_type(part))
            case _:
                sound = True
        return part if sound else None

    def mend_message(self, message: Message) -> Message | None:
        is_shown = any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in message.content)
        if not is_shown and not is_directive(message):
            return None
        extra = message.extra or {}
        allowed = {"$list"} | ({"$role", "$omit", "clear_at", "output_config"} if message.role == "system" else set())
        if not extra.keys() <= allowed:
            message = replace(message, extra={key: extra[key] for key in extra if key in allowed} or None)
        if any(type(part) is ToolOutput and (part.is_error or output_parts(part)) for part in message.content):
            content = [_well_filled(part) if type(part) is ToolOutput else part for part in message.content]
            message = message if content == message.content else replace(message, content=content)
        return message

    def _is_only_text(self, message: Message) -> bool:
        return all(type(part) is Text for part in message.content) and not self.lasting(message)

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        return super().takes_as_placed(reply, answers) and all(message.role != "system" for message in answers)

    def is_bound(self, part: Part, message: Message) -> bool:
        """Thinking is signed over the history before it, and a document is cited by its place among the documents."""
        if type(part) is Reasoning:
            return binds_thinking(message.model or "claude")
        return type(part) is Citation and note(part, "type") != "web_search_result_location"

    def mark_for_cache(self, request: dict[str, Any]) -> int:
        return caching.mark_for_cache(request)

    def unmarked(self, entry: Any) -> Any:
        return caching.unmarked(entry)

    def mend_request(self, sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
        leading = [one.message for one in takewhile(lambda one: one.message.role == "system", sent)]
        if leading and note(leading[0], "$role") and self._is_only_text(leading[0]):
            leading[0] = replace(leading[0], extra=None)
            edits.append(Edit("mended", sent[0].position))
            sent = [SentMessage(sent[0].position, leading[0]), *sent[1:]]
        apart = len(list(takewhile(lambda one: not note(one, "$role"), leading)))
        return in_sequence(sent, apart, tools, self, edits)


def _is_small_enough(file: FileData | InlineData) -> bool:
    if isinstance(file, FileData):
        return True
    return len(file.data) <= _LARGEST_IMAGE_BYTES and max(image_size(file.data) or (0,)) <= _LONGEST_IMAGE_SIDE


def _well_filled(output: ToolOutput) -> ToolOutput:
    """Make an output's content acceptable. Search results that are mixed with other blocks become text."""
    if output.is_error:
        return _as_error(output)
    parts = output_parts(output) or []
    if len({any_type(part) == "search_result" for part in parts}) < 2:
        return output
    return replace(output, output=[_as_text(part) if any_type(part) == "search_result" else part for part in parts])


def _as_text(part: Part) -> Part:
    words = words_in(part.value) if type(part) is AnyPart else ""
    return part if type(part) is Text else Text(words or describe(part))


def _as_error(output: ToolOutput) -> ToolOutput:
    """An error must have content, and only text."""
    if parts := output_parts(output):
        return replace(output, output=list(map(_as_text, parts)))
    return output if output.output != "" else replace(output, output="The tool failed, and gave no message.")
