"""What Bedrock's Converse API accepts and counts."""

import re
from itertools import count, groupby, pairwise, product
from typing import Any

from msgspec.structs import replace

from store.formats.bedrock.codec import FILE_KINDS, STAND_IN, definition, file_format, kind_of
from store.formats.cache_marks import CACHE_POINTS, CachePoints
from store.formats.claude import ON_ANY_PLATFORM, USUAL_RATES, ClaudeRules, binds_thinking
from store.formats.extras import JOINS_PREVIOUS, is_signed, note, noted, says_something, unnoted, with_content
from store.formats.rules import PLAIN_NAME, Limits, Prefix, edited, keys_by_kind, prompt_of
from store.model.json import field, text_or_none
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    output_parts,
    readable,
)
from store.model.window import Edit, SentMessage, opener

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_LARGEST_BYTES = {"image": 3_750_000, "document": 4_500_000, "video": 18_000_000, "audio": 18_000_000}
# As an AnyPart, a block with one of these keys is damaged, or belongs to another provider.
_NOT_OPAQUE = ("type", "text", "json", "cachePoint", "reasoningContent", *FILE_KINDS)
_OTHERS_RATES = replace(USUAL_RATES, text=1.0, call=10)
_LIMITS = Limits(images=100, request_bytes=20 * 10**6, images_if_large=(20, 2000))
_WANT_OUTPUTS_ALONE = ("meta", "mistral", "writer")


class BedrockRules(ClaudeRules):
    """A model that is not named is taken to be Claude, whose rules are the strictest and whose rates the highest."""

    limits = replace(_LIMITS, pdf_pages=100)
    leftovers = frozenset({"index", "contentBlockIndex"})
    known_keys = keys_by_kind({
        Text: "qualifiers",
        Reasoning: "signature data",
        ToolCall: "input toolUseId type",
        ToolOutput: "content status toolUseId type",
        File: "citations context error format name source",
    })  # fmt: skip

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self._maker = maker_of(model)
        self._is_claude = self._maker in (None, "anthropic")
        if not self._is_claude:
            self.rates, self.limits = _OTHERS_RATES, _LIMITS
        self.cache_marks = CachePoints(beside_tools=self._maker != "amazon")
        self.takes_files_in_outputs = self._is_claude or self._maker == "amazon"
        self.must_alternate = self._maker in _WANT_OUTPUTS_ALONE
        self.sends_as_stored = self._maker != "writer"

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """Nova gets instructions with its tools too, as its recorded usage shows."""
        if "amazon.nova" in (model := self.model or ""):
            return as_json + (850 if re.search(r"nova-\d", model) else 370)
        return super().tools_cost(tools, as_json) if self._is_claude else as_json

    def takes_id(self, call_id: str) -> bool:
        return bool(_ID.fullmatch(call_id))

    def takes_file(self, file: File) -> bool:
        """Only Amazon's own models read video, and files in S3."""
        kind, is_in_s3 = kind_of(file), isinstance(file, FileData) and file.file_uri.startswith("s3://")
        is_reachable = is_in_s3 or isinstance(file, InlineData)
        is_read = self._maker == "amazon" or not (is_in_s3 or kind == "video")
        return is_reachable and is_read and kind != "audio" and _is_valid_file(file)

    def lasting(self, message: Message) -> set[str]:
        blocks = [part.value for part in message.content if type(part) is AnyPart]
        changes = [field(block, kind) for block in blocks for kind in ("toolAddition", "toolRemoval")]
        return {f"{tool.get('serverName')} {tool.get('name')}" for change in changes if (tool := field(change, "tool"))}

    def mend_part(self, part: Part, role: str) -> Part | None:
        match part:
            case Text():
                is_valid = self.takes_text(part.text) and (role == "tool" or not note(part, "$json"))
            case ToolCall():
                is_valid = isinstance(part.args, dict) and PLAIN_NAME.fullmatch(part.name) is not None
                is_valid = is_valid and not note(part, "$omit")
            case ToolOutput():
                is_valid = not (note(part, "$list") or note(part, "$omit") or "status" in (part.extra or ()))
            case Reasoning():
                is_valid = role == "assistant"
            case FileData() | InlineData():
                is_valid = role in ("user", "tool") and _is_valid_file(part)
            case AnyPart():
                is_valid = _is_opaque(part.value, role)
            case _:
                is_valid = True
        return part if is_valid else None

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        """Writer's models refuse a result's status."""
        if self._maker != "writer" or output.is_error is None:
            return output
        text = f"Error: {output.output}" if output.is_error and isinstance(output.output, str) else output.output
        return replace(output, output=text, is_error=None)

    def mend_message(self, message: Message) -> Message | None:
        allowed = {CACHE_POINTS, "$role"} if message.role == "system" else {CACHE_POINTS}
        if message.extra and (others := message.extra.keys() - allowed):
            message = unnoted(message, *others)
        if message.role == "assistant":
            content = self._without_last_thinking(_with_server_tools_paired(message.content))
            if content and all(type(part) is Reasoning for part in content):
                return None
            message = with_content(message, content)
        if message.role == "system" and message.origin == self.name and not note(message, "$role"):
            return message  # An empty list is a system prompt that Bedrock takes.
        return message if says_something(message.content) else None

    def _is_thinking(self, part: Part) -> bool:
        """Other models' reasoning has no signature, and may end a reply."""
        return type(part) is Reasoning and is_signed(part)

    def is_bound(self, part: Part, message: Message) -> bool:
        """Claude signs its thinking over the history before it, and cites a document by its place among them all."""
        if type(part) is Reasoning:
            named = message.model or self.model
            return is_signed(part) and binds_thinking(str(named) if maker_of(named) else "claude")
        return type(part) is Citation and "web" not in field(part.extra, "location")

    def mark_for_cache(self, request: dict[str, Any], marked: list[int], *, by_turn: bool = False) -> int:
        """A model that does not cache refuses a request with a cache point."""
        caches = self._maker is None or _CACHING.search(self.model or "")
        return super().mark_for_cache(request, marked, by_turn=by_turn) if caches else 0

    def stand_in_tools(self, sent: list[SentMessage]) -> list[Any]:
        """Bedrock refuses a history that has tool blocks unless the request defines some tool."""
        names = sorted({call.name for outgoing in sent for call in outgoing.message.tool_calls()})
        return [definition(name, STAND_IN, {"type": "object", "properties": {}}) for name in names]

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        prompt = prompt_of(sent)
        body, maker = sent[len(prompt) :], self._maker
        parts = [part for outgoing in body for part in outgoing.message.content if type(part) is not Text]
        if maker and Reasoning in map(type, parts):
            body = [kept for outgoing in body for kept in _with_reasoning_for(maker, outgoing, edits)]
        body = _joined(self._well_ended(body, edits), self.name, edits)
        if any(map(_may_hold_files, parts)):
            body = with_files_in_order(body, prefix.names["documents"], edits)
        first = body[0].message if body else None
        # Claude lets the assistant begin, and Nova and Llama do not. With no model named, Bedrock's own log is trusted.
        may_begin = first is not None and (maker == "anthropic" if maker else first.origin == self.name)
        needs_opener = first is None or first.role == "system" or (first.role == "assistant" and not may_begin)
        if sent and prefix.is_empty and needs_opener:
            body = [opener(edits), *body]
        return self.cache_marks.within_limits(prompt + body, prefix, edits)


def _is_valid_file(file: File) -> bool:
    """Whether the file has a format that Bedrock knows, and is within its caps."""
    kind = kind_of(file)
    # For a file read from Bedrock, also accept a document that names no format, and video or sound in a format that we
    # know no MIME type for.
    stated = (file.extra or {}).get("format", "" if note(file, "$omit") else None)
    if not file_format(file) and not (stated == "" if kind == "document" else stated and kind != "image"):
        return False
    if isinstance(file, FileData):
        return True
    return 0 < len(file.data) <= _LARGEST_BYTES[kind] and (kind != "image" or ON_ANY_PLATFORM.holds_for(file))


def _is_opaque(block: Any, role: str) -> bool:
    if not isinstance(block, dict) or len(block) != 1:
        return False
    [kind] = block
    if role == "system":
        return kind in ("guardContent", "toolAddition", "toolRemoval")
    if kind in ("toolUse", "toolResult"):
        return role == "assistant" and "type" in field(block, kind)
    return kind not in _NOT_OPAQUE or (role != "assistant" and "content" in field(field(block, "document"), "source"))


def _with_server_tools_paired(content: list[Part]) -> list[Part]:
    """A tool that Bedrock ran has its use and its result in one message, and neither goes without the other."""

    def ids(part: Part, kind: str) -> set[str]:
        body = field(part.value, kind) if type(part) is AnyPart else {}
        return {str(body.get("toolUseId"))} if body else set()

    uses, results = ({id for part in content for id in ids(part, kind)} for kind in ("toolUse", "toolResult"))
    return [part for part in content if ids(part, "toolUse") <= results and ids(part, "toolResult") <= uses]


# The models behind Converse.

_MAKER = re.compile(
    r"\b(anthropic|amazon|meta|mistral|cohere|ai21|deepseek|writer|qwen|openai|google|moonshot|moonshotai|minimax|zai"
    r"|nvidia|xai)\.\w"
)
_CACHING = re.compile(r"amazon\.nova|anthropic\.claude-(?!v\d|instant|3-(haiku|sonnet|opus|5-sonnet))")


def maker_of(model: str | None) -> str | None:
    """The maker that a model id names. ``None`` if it names none, as with the ARN of an inference profile."""
    return maker[1] if (maker := _MAKER.search(model or "")) else None


# The request as a whole.

_ONE_SIDE = {("assistant", "assistant"), *product(("user", "tool"), repeat=2)}


def _may_hold_files(part: Part) -> bool:
    return type(part) in (FileData, InlineData) or (type(part) is ToolOutput and type(part.output) is list)


def _with_reasoning_for(maker: str, outgoing: SentMessage, edits: list[Edit]) -> list[SentMessage]:
    """Claude refuses reasoning that it did not sign, and the other models refuse Claude's."""
    author = maker_of(outgoing.message.model)

    def is_taken(part: Part) -> bool:
        if maker == "anthropic":
            return is_signed(part) and author in (None, maker)
        return author == maker if author else not note(part, "signature")

    content = [part for part in outgoing.message.content if type(part) is not Reasoning or is_taken(part)]
    return edited(outgoing, content, "dropped", edits)


def _joined(body: list[SentMessage], name: str, edits: list[Edit]) -> list[SentMessage]:
    """Bedrock has refused neighbours of one role in the past, and every model takes them as one message."""
    joined = list(body)
    for at, pair in enumerate(pairwise([outgoing.message.role for outgoing in body]), 1):
        if pair in _ONE_SIDE and not note(body[at].message, JOINS_PREVIOUS):
            outgoing = joined[at] = replace(body[at], message=noted(body[at].message, {JOINS_PREVIOUS: True}))
            edits += [Edit("joined", outgoing.position)] if outgoing.message.origin == name else []
    return joined


# The files of a request: their number in a message, and the names of documents.

_MOST_IN_A_MESSAGE = {"image": 20, "document": 5}
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_()\[\]-]+")
_LONGEST_NAME = 200
_BESIDE_A_DOCUMENT = "[A document is attached.]"


def with_files_in_order(body: list[SentMessage], names: set[str], edits: list[Edit]) -> list[SentMessage]:
    """Neighbouring user and tool messages are counted together, since they are written as one message."""
    turns = groupby(body, lambda outgoing: outgoing.message.role in ("user", "tool"))
    capped = [outgoing for _, turn in turns for outgoing in _within_caps(list(turn), edits)]
    return [_named(outgoing, names, edits) for each in capped for outgoing in _with_text(each, edits)]


def _kind(part: Part) -> str | None:
    return kind_of(part) if isinstance(part, File) else None


def _within_caps(turn: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """The oldest files of a kind are given up. A text file is still sent, as text."""
    kinds = [_kind(part) for outgoing in turn for part in outgoing.message.content]
    excess = {kind: kinds.count(kind) - most for kind, most in _MOST_IN_A_MESSAGE.items()}

    def kept(part: Part) -> Part:
        if (kind := _kind(part)) is None or excess.get(kind, 0) <= 0:
            return part
        excess[kind] -= 1
        return Text(readable(part))

    contents = ((outgoing, list(map(kept, outgoing.message.content))) for outgoing in turn)
    return [capped for outgoing, content in contents for capped in edited(outgoing, content, "over-limit", edits)]


def _with_text(outgoing: SentMessage, edits: list[Edit]) -> list[SentMessage]:
    """A document needs a text block in its message. Each message gets its own, in case the two are kept apart."""
    content = outgoing.message.content
    if any(type(part) is Text and not note(part, "$kind") for part in content) or "document" not in map(_kind, content):
        return [outgoing]
    return edited(outgoing, [*content, Text(_BESIDE_A_DOCUMENT)], "mended", edits)


def _named(outgoing: SentMessage, taken: set[str], edits: list[Edit]) -> SentMessage:
    """Give each document a legal, unique name. It depends only on earlier ones, so a new one spoils no cache."""

    def named(part: Part) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            return replace(part, output=list(map(named, held)))
        if _kind(part) != "document":
            return part
        stated = note(part, "name")
        name = _NOT_IN_NAMES.sub(" ", text_or_none(stated) or "")[:_LONGEST_NAME].strip() or "Document"
        if name in taken:
            numbered = (f"{name[: _LONGEST_NAME - 10].strip()} ({number})" for number in count(2))
            name = next(other for other in numbered if other not in taken)
        taken.add(name)
        if stated not in (None, name):
            edits.append(Edit("mended", outgoing.position))
        return noted(part, {"name": name})

    content = list(map(named, outgoing.message.content))
    return outgoing if content == outgoing.message.content else outgoing.holding(content)
