"""What Anthropic's Messages API accepts and counts."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import groupby, islice
from typing import Any

from msgspec.structs import replace

from store.formats.anthropic.codec import block_type
from store.formats.cache_marks import CacheControl
from store.formats.claude import ClaudeRules, binds_thinking
from store.formats.content import IMAGE_TYPES, is_common_image, is_pdf
from store.formats.extras import (
    RESPONSE_ONLY,
    is_compaction,
    is_signed,
    note,
    noted,
    says_something,
    unnoted,
    untyped_keys,
    with_content,
)
from store.formats.rules import (
    NO_ERROR_MESSAGE,
    NO_LINKS,
    PLAIN_NAME,
    Limits,
    Links,
    Prefix,
    PrefixChanged,
    Rules,
    edited,
    keys_by_kind,
    prompt_of,
    with_needs_met,
)
from store.formats.translation import with_reasoning_apart, words_in
from store.model.json import Json, dumps, field, objects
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
    any_type,
    describe,
    flattened,
    output_parts,
)
from store.model.window import Edit, SentMessage, opener

_LIMITS = Limits(images=100, request_bytes=32 * 10**6, images_if_large=(20, 2000), pdf_pages=100)
_WITH_A_LONG_CONTEXT = replace(_LIMITS, images=600, pdf_pages=600)
_ON_THE_CLAUDE_API = 7_500_000  # The cap on an image is 10 MB of base64.
_ON_ANOTHER_PLATFORM = re.compile(r"anthropic\.|@")  # The ids of Bedrock and of Vertex AI.
# As an AnyPart, a block of one of these types is damaged, or belongs to another provider.
_NOT_OPAQUE = re.compile(r"|text|image|tool_use|tool_result|thinking|image_url|file|refusal|reasoning|(in|out)put_\w+")
_OF_A_SYSTEM_MESSAGE = {"$list", "$role", "$omit", "clear_at", "output_config"}


class AnthropicRules(ClaudeRules):
    cache_marks = CacheControl()
    limits = _LIMITS
    longest_id = 256
    longest_name = 200
    leftovers = frozenset({"index", "partial_json", "parsed_output", "parsed", "__json_buf", "json_buf"})
    known_keys = keys_by_kind({
        Text: "cache_control citations",
        Reasoning: "signature data",
        ToolCall: "cache_control caller id input toolset_name",
        ToolOutput: "cache_control content is_error status tool_use_id toolset_name",
        File: "cache_control citations context source title transformations",
    })  # fmt: skip
    never_null = frozenset({"caller", "status"})

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        if self._version and self._version >= (4, 6):
            self.limits = _WITH_A_LONG_CONTEXT
        if not _ON_ANOTHER_PLATFORM.search(model or ""):
            self.image_limit = self.image_limit._replace(bytes=_ON_THE_CLAUDE_API)

    def takes_file(self, file: File) -> bool:
        return is_pdf(file) or (
            is_common_image(file) and (isinstance(file, FileData) or self.image_limit.holds_for(file))
        )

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
        toolset = note(call, "toolset_name")
        return output if toolset == note(output, "toolset_name") else noted(output, {"toolset_name": toolset})

    def mend_part(self, part: Part, role: str) -> Part | None:
        match part:
            case Text():
                is_valid = self.takes_text(part.text)
            case ToolCall():
                is_valid = isinstance(part.args, dict) and bool(part.name.strip()) and not note(part, "$omit")
            case ToolOutput():
                # Anthropic refuses ``is_error`` together with ``status``.
                if part.is_error is not None and note(part, "status") and not note(part, "$failed"):
                    part = replace(part, is_error=None) if self.stays_open(part) else unnoted(part, "status")
                is_valid = not note(part, "$value")
            case Reasoning():
                is_valid = role == "assistant" and is_signed(part)
            case FileData() | InlineData():
                is_valid = bool(note(part, RESPONSE_ONLY)) or (role in ("user", "tool") and not _is_refused_image(part))
            case AnyPart():
                is_valid = not _NOT_OPAQUE.fullmatch(any_type(part))
            case _:
                is_valid = True
        return part if is_valid else None

    def mend_message(self, message: Message) -> Message | None:
        if not says_something(message.content) and not is_directive(message):
            return None
        allowed = _OF_A_SYSTEM_MESSAGE if message.role == "system" else {"$list"}
        if message.extra and (others := message.extra.keys() - allowed):
            message = unnoted(message, *others)
        if any(type(part) is ToolOutput and (part.is_error or output_parts(part)) for part in message.content):
            return with_content(message, list(map(_with_valid_content, message.content)))
        return message

    def is_bound(self, part: Part, message: Message) -> bool:
        """Thinking is signed over the history before it, and a document is cited by its place among the documents."""
        if type(part) is Reasoning:
            return binds_thinking(message.model or "claude")
        return type(part) is Citation and note(part, "type") != "web_search_result_location"

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        if sent and self._could_be_the_prompt(first := sent[0].message):
            edits.append(Edit("mended", sent[0].position))
            sent = [SentMessage(sent[0].position, replace(first, extra=None)), *sent[1:]]
        prompt = prompt_of(sent)
        body = sent[len(prompt) :]
        # The rules on references, links and marks apply to few messages, so find those in one pass.
        special = [
            outgoing
            for outgoing in sent
            for part in outgoing.message.content
            if part.extra is not None
            or type(part) is AnyPart
            or (type(part) is ToolOutput and type(part.output) is list)
        ]
        if gone := _tools_gone(special, prefix):
            body = _changed(body, lambda at, part: without_references(part, gone), edits)
        if special and "claude" in (self.model or ""):
            body = _without_foreign_thinking(body, edits)
        if special or prefix.names[_OPEN_USES]:
            body = _server_tools_paired(body, self, prefix, edits)
        body = with_system_in_place(self._well_ended(body, edits), edits, follows_input=not prefix.is_empty)
        if sent and all(is_directive(outgoing.message) for outgoing in body):
            body = [*body, opener(edits)]
        return self.cache_marks.within_limits(prompt + body, prefix, edits) if special else prompt + body

    def _could_be_the_prompt(self, message: Message) -> bool:
        """Whether it is a system message of the history that holds only text."""
        is_in_history = message.role == "system" and bool(note(message, "$role"))
        return is_in_history and all(type(part) is Text for part in message.content) and not self.lasting(message)


def _is_refused_image(file: File) -> bool:
    return type(file) is InlineData and block_type(file) == "image" and file.mime_type not in IMAGE_TYPES


def _with_valid_content(output: Part) -> Part:
    """An error must have content, and only text. Search results that are mixed with other blocks become text."""
    if type(output) is not ToolOutput:
        return output
    parts = output_parts(output) or []
    if output.is_error and output.output == "":
        return replace(output, output=NO_ERROR_MESSAGE)
    if output.is_error and parts:
        return replace(output, output=list(map(_as_text, parts)))
    if len({any_type(part) == "search_result" for part in parts}) < 2:
        return output
    return replace(output, output=[_as_text(part) if any_type(part) == "search_result" else part for part in parts])


def _as_text(part: Part) -> Part:
    words = words_in(part.value) if type(part) is AnyPart else ""
    return part if type(part) is Text else Text(words or describe(part))


# The request as a whole.

_OPEN_USES, _ABANDONED_USES = "open uses", "abandoned uses"


def _without_foreign_thinking(sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """Servers that copy this API sign their thinking in ways that Anthropic refuses."""
    foreign = {at for at, outgoing in enumerate(sent) if "claude" not in (outgoing.message.model or "claude")}
    if not foreign:
        return sent
    return _changed(sent, lambda at, part: None if at in foreign and type(part) is Reasoning else part, edits)


def _changed(
    sent: list[SentMessage], change: Callable[[int, Part], Part | None], edits: list[Edit]
) -> list[SentMessage]:
    """``change`` is given each part in order, with its message's index. Neighbours of one role are one turn."""
    kept: list[SentMessage] = []
    for _, run in groupby(enumerate(sent), lambda numbered: numbered[1].message.role):
        turn = list(run)
        changed = [change(at, part) for at, outgoing in turn for part in outgoing.message.content]
        parts = iter(with_reasoning_apart(changed))
        for _, outgoing in turn:
            count = len(outgoing.message.content)
            content = [part for part in islice(parts, count) if part is not None]
            kept += edited(outgoing, content, "dropped" if len(content) < count else "mended", edits)
    return kept


def _server_tools_paired(sent: list[SentMessage], rules: Rules, prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
    """Leave out a server tool's result that has no use, and a use that has no result.

    A use may stay until the user speaks again, since Anthropic can still resume it.
    """
    linked = [
        (at, part)
        for at, outgoing in enumerate(sent)
        for part in outgoing.message.content
        if type(part) is AnyPart or (part.extra is not None and "caller" in part.extra and rules.links(part).needs)
    ]
    open_uses, abandoned = prefix.names[_OPEN_USES], prefix.names[_ABANDONED_USES]
    if not linked and not open_uses:
        return sent
    spoke = max((at for at, outgoing in enumerate(sent) if _is_users_word(outgoing)), default=-1)
    answered_at = {rules.links(part).needs[-1]: at for at, part in linked if any_type(part).endswith("_tool_result")}
    open_uses.difference_update(answered_at)
    if (open_uses and spoke >= 0) or not abandoned.isdisjoint(answered_at):
        raise PrefixChanged

    def paired(at: int, part: Part) -> Part | None:
        if (use := rules.links(part).name) is not None and answered_at.get(use, -1) < at:
            (abandoned if at < spoke else open_uses).add(use)
            if at < spoke:
                return None
        is_first = at == 0 and prefix.is_empty
        return None if is_compaction(part) and not is_first else with_needs_met(part, rules, prefix)

    return _changed(sent, paired, edits)


def _is_users_word(outgoing: SentMessage) -> bool:
    return outgoing.message.role == "user" and any(type(part) is not ToolOutput for part in outgoing.message.content)


# System messages after the conversation has begun.


def is_directive(message: Message) -> bool:
    """Whether it only changes a setting, such as the effort. Such a message may stand anywhere."""
    return message.role == "system" and not message.content and bool(note(message, "output_config"))


def with_system_in_place(sent: list[SentMessage], edits: list[Edit], *, follows_input: bool) -> list[SentMessage]:
    """Move each misplaced system message on to the next place where Anthropic takes one.

    Such a place comes after the model's input, and is not followed by more input.
    """
    if not [outgoing for outgoing in sent if outgoing.message.role == "system"]:
        return sent
    kept: list[SentMessage] = []
    held: list[tuple[int, SentMessage]] = []
    last_place = None

    def release(at: int) -> None:
        edits.extend(Edit("moved", outgoing.position) for was_at, outgoing in held if was_at != at)
        kept[at:at] = [outgoing for _, outgoing in held]
        held.clear()

    for outgoing in sent:
        message = outgoing.message
        if is_directive(message) and not held:
            kept.append(outgoing)
        elif message.role == "system":
            held.append((len(kept), outgoing))
        else:
            if message.role == "assistant" and follows_input:
                release(len(kept))
                last_place = len(kept)
            kept.append(outgoing)
            last_block = any_type(message.content[-1]) if message.content else ""
            follows_input = message.role != "assistant" or last_block.endswith("_tool_result")
    if held and not follows_input and last_place is None:
        kept.append(opener(edits))
    release(len(kept) if follows_input or last_place is None else last_place)
    return kept


# Blocks that name something else: a tool that Anthropic ran, or one of the request's tools.

_NONE_LEFT = "[The tools that were found here are no longer available.]"


def links_of(part: Part) -> Links:
    """A server tool's result needs its use, and a call that code made needs the block with that code."""
    if not (block := untyped_keys(part)):
        return NO_LINKS
    kind, caller = any_type(part), field(block, "caller").get("tool_id")
    needs = () if caller is None else (str(caller),)
    if kind.endswith("_tool_result"):
        return Links(needs=(*needs, str(block.get("tool_use_id"))))
    return Links(str(block.get("id")) if kind.endswith("_tool_use") else None, needs)


def _blocks(sent: list[SentMessage]) -> Iterator[Json]:
    """The blocks that can refer to a tool or define one."""
    for outgoing in sent:
        for part in flattened(outgoing.message.content):
            if type(part) is AnyPart and any_type(part):
                yield part.value
                yield from objects(part.value.get("tool_changes"))
                yield from objects(field(part.value, "content").get("tool_references"))


def _tool_named(block: Json) -> str | None:
    if block.get("type") == "tool_reference":
        return str(block.get("tool_name"))
    tool = field(block, "tool")
    return str(tool.get("name")) if tool.get("type") == "tool_reference" else None


def tools_named(sent: list[SentMessage]) -> set[str]:
    return {name for block in _blocks(sent) if (name := _tool_named(block)) is not None}


def tools_changed(message: Message) -> Iterator[str]:
    """A name for each tool that the message offers or withdraws, and another for each that it defines."""
    for part in message.content:
        if type(part) is AnyPart and any_type(part) in ("tool_addition", "tool_removal"):
            tool = field(part.value, "tool")
            named = field(tool, "definition") or tool
            name = dumps([named.get(key) for key in ("name", "server_name", "mcp_server_name")])
            yield from [f"tool {name}"] if named is tool else [f"tool {name}", f"definition {name}"]


def _tools_gone(sent: list[SentMessage], prefix: Prefix) -> set[str]:
    """The tools that the messages name and that are no longer defined.

    This is empty if the window has no tools, or has a toolset, since a toolset does not list its members.
    """
    if not prefix.tools or not (blocks := list(_blocks(sent))):
        return set()
    defined, toolsets, gone = (prefix.names[kind] for kind in ("defined tools", "toolsets", "tools that are gone"))
    added = filter(None, (field(field(block, "tool"), "definition") for block in blocks))
    for tool in [*objects(prefix.tools), *added]:
        if "name" in tool:
            defined.add(str(tool["name"]))
        else:
            toolsets.add(str(tool.get("type")))
    if gone and (toolsets or not gone.isdisjoint(defined)):
        raise PrefixChanged
    missing = set() if toolsets else tools_named(sent) - defined
    gone.update(missing)
    return missing


def without_references(part: Part, gone: set[str]) -> Part | None:
    if type(part) is ToolOutput and (held := output_parts(part)):
        kept = [inner for inner in held if without_references(inner, gone) is not None]
        return part if len(kept) == len(held) else replace(part, output=kept or _NONE_LEFT)
    if type(part) is not AnyPart or not any_type(part):
        return part
    if _tool_named(part.value) in gone:
        return None
    value = _less(part.value, "tool_changes", gone)
    if content := field(value, "content"):
        value = {**value, "content": _less(content, "tool_references", gone)}
    return part if value == part.value else replace(part, value=value)


def _less(holder: Json, key: str, gone: set[str]) -> Json:
    blocks = objects(holder.get(key))
    return {**holder, key: [block for block in blocks if _tool_named(block) not in gone]} if blocks else holder
