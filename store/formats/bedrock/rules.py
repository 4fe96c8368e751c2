"""What Bedrock's Converse API accepts and counts."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.anthropic import counting as claude
from store.formats.anthropic.models import binds_thinking
from store.formats.bedrock import caching
from store.formats.bedrock.blocks import CACHE_POINTS
from store.formats.bedrock.media import KINDS, File, format_of, kind_of
from store.formats.bedrock.models import maker_of, takes_cache_points, tool_prompt
from store.formats.bedrock.sequence import in_sequence
from store.formats.bedrock.tools import stand_ins
from store.formats.counting import earlier_reasoning
from store.formats.extras import RESPONSE_ONLY, field, is_signed, note, without
from store.formats.rules import PLAIN_NAME, Limits, Rules, files_set_aside
from store.model.message import Message
from store.model.parts import AnyPart, Citation, FileData, InlineData, Part, Reasoning, Text, ToolCall, ToolOutput
from store.model.window import Edit, SentMessage
from store.tokens.media import image_size

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_LARGEST_BYTES = {"image": 3_750_000, "document": 4_500_000, "video": 18_000_000, "audio": 18_000_000}
_LONGEST_IMAGE_SIDE = 8000
# As an AnyPart, a block with one of these keys is damaged, or belongs to another provider.
_NOT_OPAQUE = ("type", "text", "json", "cachePoint", "reasoningContent", *KINDS)
_OTHERS_RATES = replace(claude.USUAL_RATES, text=1.0, call=10)
_TAKE_FILES_IN_OUTPUTS = (None, "anthropic", "amazon")
_WANT_OUTPUTS_ALONE = ("meta", "mistral", "writer")


class BedrockRules(Rules):
    rates = claude.USUAL_RATES  # Claude's rates are the highest, so they are safe for an unknown model.
    limits = Limits(images=100, request_bytes=20 * 10**6, images_if_large=(20, 2000))
    takes_plain = (Text, ToolCall, ToolOutput)
    leftovers = frozenset({"index", "contentBlockIndex"})
    binds_thinking = True
    keeps_reasoning_apart = True
    system_in_history = False

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self._maker = maker_of(model)
        self._is_claude = self._maker in (None, "anthropic")
        self.rates = claude.rates_of(model) if self._is_claude else _OTHERS_RATES
        self.must_alternate = self._maker in _WANT_OUTPUTS_ALONE
        self.sends_as_stored = self._maker != "writer"

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        return as_json + (claude.tool_prompt(self.model) if self._is_claude else tool_prompt(self.model))

    def billed_differently(self, sent: list[SentMessage]) -> int:
        return 0 if claude.counts_earlier_thinking(self.model) else -earlier_reasoning(sent, self.rates)

    def takes_text(self, text: str) -> bool:
        return bool(text) and not text.isspace()

    def takes_id(self, call_id: str) -> bool:
        return bool(_ID.fullmatch(call_id))

    def takes_file(self, file: File) -> bool:
        """Only Amazon's own models read video, and files in S3."""
        kind = kind_of(file)
        if isinstance(file, FileData) or kind == "video":
            is_at_hand = isinstance(file, InlineData) or file.file_uri.startswith("s3://")
            return self._maker == "amazon" and is_at_hand and kind != "audio" and _is_sound(file)
        return kind != "audio" and _is_sound(file)

    def lasting(self, message: Message) -> set[str]:
        blocks = [part.value for part in message.content if type(part) is AnyPart]
        changes = [field(block, kind) for block in blocks for kind in ("toolAddition", "toolRemoval")]
        return {f"{tool.get('serverName')} {tool.get('name')}" for one in changes if (tool := field(one, "tool"))}

    def mend_part(self, part: Part, role: str) -> Part | None:
        match part:
            case Text():
                sound = self.takes_text(part.text) and (role == "tool" or not note(part, "$json"))
            case ToolCall():
                sound = isinstance(part.args, dict) and PLAIN_NAME.fullmatch(part.name) is not None
                sound = sound and not note(part, "$omit")
            case ToolOutput():
                sound = not (note(part, "$list") or note(part, "$omit") or "status" in (part.extra or ()))
            case Reasoning():
                sound = role == "assistant"
            case FileData() | InlineData():
                sound = role in ("user", "tool") and _is_sound(part)
            case AnyPart():
                sound = _is_opaque(part.value, role)
            case _:
                sound = True
        return part if sound else None

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """Writer's models refuse a result's status."""
        if self._maker != "writer" or output.is_error is None:
            return output
        said = f"Error: {output.output}" if output.is_error and isinstance(output.output, str) else output.output
        return replace(output, output=said, is_error=None)

    def mend_message(self, message: Message) -> Message | None:
        allowed = {CACHE_POINTS, "$role"} if message.role == "system" else {CACHE_POINTS}
        if message.extra and (others := message.extra.keys() - allowed):
            message = replace(message, extra=without(message.extra, *others))
        if message.role == "assistant" and (content := _well_ended(_paired(message.content))) != message.content:
            message = replace(message, content=content)
        if message.role == "system" and message.origin == self.name and not note(message, "$role"):
            return message  # An empty list is a system prompt that Bedrock takes.
        says_something = any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in message.content)
        return message if says_something else None

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        return super().takes_as_placed(reply, answers) and all(message.role != "system" for message in answers)

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        if self._maker in _TAKE_FILES_IN_OUTPUTS:
            return super().results(outputs)
        outputs, files = files_set_aside(outputs)
        return super().results(outputs) + ([Message("user", files, origin=self.name)] if files else [])

    def is_bound(self, part: Part, message: Message) -> bool:
        """Claude signs its thinking over the history before it, and cites a document by its place among them all."""
        if type(part) is Reasoning:
            named = message.model or self.model
            return is_signed(part) and binds_thinking(str(named) if maker_of(named) else "claude")
        return type(part) is Citation and "web" not in field(part.extra, "location")

    def mark_for_cache(self, request: dict[str, Any]) -> int:
        if not takes_cache_points(self.model):
            return 0
        return caching.mark_for_cache(request, beside_tools=self._maker != "amazon")

    def unmarked(self, entry: Any) -> Any:
        return caching.unmarked(entry)

    def stand_in_tools(self, sent: list[SentMessage]) -> list[Any]:
        return stand_ins(sent)

    def mend_request(self, sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
        return in_sequence(sent, self.name, self._maker, tools, edits)


def _is_sound(file: File) -> bool:
    """Whether the file has a format that Bedrock knows, and is within its caps."""
    kind = kind_of(file)
    # For a file read from Bedrock, also accept a document that names no format, and video or sound in a format that we
    # know no MIME type for.
    given = (file.extra or {}).get("format", "" if note(file, "$omit") else None)
    if not format_of(file) and not (given == "" if kind == "document" else given and kind != "image"):
        return False
    if isinstance(file, FileData):
        return True
    side = max(image_size(file.data) or (0,)) if kind == "image" else 0
    return 0 < len(file.data) <= _LARGEST_BYTES[kind] and side <= _LONGEST_IMAGE_SIDE


def _is_opaque(block: Any, role: str) -> bool:
    if not isinstance(block, dict) or len(block) != 1:
        return False
    [kind] = block
    if role == "system":
        return kind in ("guardContent", "toolAddition", "toolRemoval")
    if kind in ("toolUse", "toolResult"):
        return role == "assistant" and "type" in field(block, kind)
    return kind not in _NOT_OPAQUE or (role != "assistant" and "content" in field(field(block, "document"), "source"))


def _paired(content: list[Part]) -> list[Part]:
    """A tool that Bedrock ran has its use and its result in one message, and neither goes without the other."""

    def ids(part: Part, kind: str) -> set[str]:
        body = field(part.value, kind) if type(part) is AnyPart else {}
        return {str(body.get("toolUseId"))} if body else set()

    uses, results = ({id for part in content for id in ids(part, kind)} for kind in ("toolUse", "toolResult"))
    return [part for part in content if ids(part, "toolUse") <= results and ids(part, "toolResult") <= uses]


def _well_ended(content: list[Part]) -> list[Part]:
    """Remove trailing thinking, which Claude refuses. A reply that holds only reasoning is removed for every model."""
    while content and type(content[-1]) is Reasoning and is_signed(content[-1]):
        content = content[:-1]
    return [] if all(type(part) is Reasoning for part in content) else content
