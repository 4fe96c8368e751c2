"""What OpenAI's Responses API accepts and counts."""

import base64
import re
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from store.formats.content import is_common_image, is_image, is_pdf
from store.formats.extras import RESPONSE_ONLY, note, says_something, unnoted, without
from store.formats.openai import OpenAIRules
from store.formats.openai_responses.codec import BUILT_IN, ITEM, KIND, OUTPUT_KINDS, UNSTORED, is_item
from store.formats.rules import NO_LINKS, PLAIN_NAME, Links, Named, Prefix, PrefixChanged, Rules, keys, plain_name
from store.model.json import dumps, field, objects
from store.model.message import Message
from store.model.parts import (
    AnyPart,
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
    output_parts,
    output_text,
    replace_part,
)
from store.model.window import Edit, SentMessage

_ID_PREFIXES: dict[type, str] = {Reasoning: "rs", ToolCall: "fc"}
_ONE_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
_BLANK_SCREEN = InlineData("image/png", _ONE_PIXEL, extra={"$image": "computer_screenshot"})

_FILE_KEYS = keys(  # A generated image is a whole item, and has the last of these.
    "detail file_data file_id file_url filename format image_url prompt_cache_breakpoint "
    "action background error id output_format quality revised_prompt size status svg_usage"
)


class ResponsesRules(OpenAIRules):
    joins_replies = False
    longest_name = 128
    leftovers = frozenset({
        "parsed", "parsed_arguments", "created_by", "index", "output_index", "content_index", "sequence_number",
        "obfuscation",
    })  # fmt: skip
    known_keys = MappingProxyType({
        Message: keys("id phase status type"),
        Text: keys("annotations cache_control logprobs prompt_cache_breakpoint"),
        Reasoning: keys("content encrypted_content format id signature status summary"),
        ToolCall: keys(
            "action actions arguments async call_id caller environment execution id namespace pending_safety_checks "
            "status"
        ),
        ToolOutput: keys(
            "acknowledged_safety_checks call_id caller execution id max_output_length name namespace output status"
        ),
        FileData: _FILE_KEYS,
        InlineData: _FILE_KEYS,
    })  # fmt: skip

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.counts_earlier_reasoning = self._family != "gpt" or self._version >= (5, 6)

    def takes_file(self, file: File) -> bool:
        return is_common_image(file) or is_pdf(file)

    def file_given_up(self, file: File) -> Part:
        return _BLANK_SCREEN if note(file, "$image") == "computer_screenshot" else super().file_given_up(file)

    def takes_any_arguments(self, call: ToolCall) -> bool:
        return note(call, KIND) not in BUILT_IN

    def links(self, part: Part) -> Links:
        return links_of(part)

    def lasting(self, message: Message) -> set[str]:
        match message.content:
            case [AnyPart(value={"type": "additional_tools" | "configuration_update"} as item)]:
                settings = {f"{group}.{key}" for group in ("reasoning", "text") for key in field(item, group)}
                # Each change of the tools builds on those before it, so only an equal one replaces it.
                return settings | {dumps(item["tools"])} if item.get("tools") else settings
        return set()

    def stays_open(self, part: Part) -> bool:
        return type(part) is ToolCall and note(part, "async") is True

    def in_prompt(self, tools: list[Any]) -> list[Any]:
        return list(map(_undeferred, tools))

    def mend_part(self, part: Part, role: str) -> Part | None:
        if note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                kind = note(part, KIND)
                is_valid = kind or (isinstance(part.args, dict) and note(part, "$style") != "value")
                if PLAIN_NAME.fullmatch(part.name):
                    return part if is_valid else None
                return replace(part, name=plain_name(part.name)) if is_valid else None
            case Text() if note(part, "$input"):
                return None
            case ToolOutput():
                return None if note(part, "$value") or note(part, "$omit") else part
            case Reasoning():
                if part.extra and part.extra.get("status", "") is None:  # An SDK's dump has it, and OpenAI refuses it.
                    part = unnoted(part, "status")
                identified = note(part, "id") or note(part, "encrypted_content") or note(part, "$key")
                return part if identified and role == "assistant" and not note(part, "$omit") else None
            case FileData() | InlineData():
                is_valid = note(part, ITEM) or (role != "assistant" and (part.extra or self.takes_file(part)))
                return part if is_valid else None
            case AnyPart():
                kind = any_type(part)
                broken = kind == "reasoning" or (kind.removesuffix("_output") in OUTPUT_KINDS and "search" not in kind)
                is_audio = kind == "input_audio" and role in ("user", "tool")
                return part if (note(part, ITEM) and not broken) or is_audio else None
        return part

    def mend_message(self, message: Message) -> Message | None:
        if not says_something(message.content):
            return None
        if (id := item_id(message)) is not None:
            part = message.content[0]
            prefix = "msg" if not is_item(part) else None if note(part, KIND) else _ID_PREFIXES.get(type(part))
            if prefix and not (isinstance(id, str) and id.startswith(prefix) and PLAIN_NAME.fullmatch(id)):
                return without_id(message)
        return message

    def mend_output(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        wanted = OUTPUT_KINDS.get(str(note(call, KIND)))
        if wanted == "tool_search_output":  # Text can answer a search only as a function's output.
            wanted = wanted if note(output, KIND) == wanted and isinstance(output.output, list) else None
        if note(output, KIND) == wanted:
            return output
        return replace(output, extra={KIND: wanted, "$by_id": wanted == "local_shell_call_output"} if wanted else None)

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        return not any(_lacks_screenshot(part) for message in answers for part in message.content)

    def results(self, outputs: list[ToolOutput]) -> list[Message]:
        """A computer call is answered by a screenshot alone, so whatever else there is to say follows as text."""
        messages, remarks = [], []
        for output in outputs:
            if _lacks_screenshot(output):
                parts = output_parts(output) or [Text(output_text(output))]
                screens = [part for part in parts if isinstance(part, File) and is_image(part)]
                screen = screens[0] if screens else _BLANK_SCREEN
                if text := "\n".join(describe(part) for part in parts if part is not screen):
                    remarks.append(Text(f"[From the computer call {output.call_id}:]\n{text}"))
                output = replace(output, output=[replace_part(screen, extra={"$image": "computer_screenshot"})])
            messages.append(Message("tool", [output], origin=self.name))
        return [*messages, Message("user", remarks)] if remarks else messages

    def mend_request(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        return in_sequence(sent, self, prefix, edits)


def _undeferred(tool: Any) -> Any:
    """What the model sees of a tool at first. For a deferred tool, that is only the name and the description."""
    if not isinstance(tool, dict):
        return tool
    if isinstance(tool.get("tools"), list):  # A namespace stands for its deferred members.
        return {**tool, "tools": [member for member in objects(tool["tools"]) if not member.get("defer_loading")]}
    return without(tool, "parameters", "format") if tool.get("defer_loading") else tool


def _lacks_screenshot(part: Part) -> bool:
    if not isinstance(part, ToolOutput) or note(part, KIND) != "computer_call_output":
        return False
    parts = output_parts(part) or []
    return len(parts) != 1 or note(parts[0], "$image") != "computer_screenshot"


# The request as a whole: item ids, and what follows reasoning.

_ITEMS_WITH_RULES = {Reasoning, AnyPart}
_OPENAI_MODEL = re.compile(r"(openai/|ft:)?(gpt-(?!oss)|chatgpt-|o\d|codex-|computer-use-)")
_PLACEHOLDER_ID = "__fake_id__"  # The Agents SDK gives it to every item that it makes of another API's reply.


def item_id(message: Message) -> Any:
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return note(message, "id")
    if isinstance(part, AnyPart):
        return part.value.get("id") if any_type(part) not in ("", "item_reference") else None
    return note(part, "id")


def without_id(message: Message) -> Message | None:
    """``message`` as a new item. ``None`` for one that means nothing without its id."""
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return replace(message, extra=None)
    if isinstance(part, (ToolCall, ToolOutput)):
        return replace(message, content=[unnoted(part, "id"), *message.content[1:]])
    if type(part) is Reasoning and note(part, "id") == _PLACEHOLDER_ID:
        return replace(message, content=[replace(part, extra={**(without(part.extra, "id") or {}), "$made_up": True})])
    return None


def _is_from_elsewhere(reasoning: Part, message: Message, model: str | None, *, is_current: bool = False) -> bool:
    """Whether ``reasoning`` may have come from another server than the one that the request is for.

    OpenAI refuses reasoning in plain text, and no server can decrypt another's. Those that give plain text need it
    back only within its turn, so that is all that is sent when no ``model`` is named.
    """
    is_plain = bool(note(reasoning, "$key") or note(reasoning, "content"))
    if model is None:
        return is_plain and not is_current
    is_for_openai = bool(_OPENAI_MODEL.match(model))
    if is_plain or note(reasoning, "$made_up"):
        return is_for_openai
    return is_for_openai and message.model is not None and not _OPENAI_MODEL.match(message.model)


def _is_lost(reasoning: Part, rules: Rules) -> bool:
    """Whether it has only its id to go by, and the provider has kept nothing under that."""
    is_unstored = note(reasoning, UNSTORED) or "unstored reasoning" in rules.refused_at(None)
    return bool(is_unstored) and not any(note(reasoning, key) for key in ("encrypted_content", "content", "$key"))


def _can_follow(reasoning: Part, message: Message) -> bool:
    """Whether ``message`` may follow ``reasoning``. OpenAI looks up reasoning by its id, along with the next item."""
    if message.role != "assistant" or not message.content:
        return False
    part = message.content[0]
    if not is_item(part):
        return bool(note(message, "id") or not note(reasoning, "id"))
    return not any_type(part).endswith("_output") and not isinstance(part, ToolOutput)


def in_sequence(sent: list[SentMessage], rules: Rules, prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
    """Remove repeated ids, reasoning whose next item is missing, and the ids of items whose reasoning is missing."""
    for_this_turn = prefix.names["reasoning that ends with its turn"]
    if for_this_turn and any(outgoing.message.role == "user" for outgoing in sent):
        raise PrefixChanged
    if not [
        part
        for outgoing in sent
        for part in outgoing.message.content
        if type(part) in _ITEMS_WITH_RULES
        or (part.extra and ("id" in part.extra or "caller" in part.extra))
        or outgoing.message.extra
    ]:
        return sent
    unique: list[SentMessage] = []
    seen = prefix.names["items"]
    for outgoing in sent:
        if outgoing.message.origin is not None and (found := item_id(outgoing.message)):
            if str(found) in seen:
                renewed = without_id(outgoing.message)
                edits.append(Edit("mended" if renewed else "dropped", outgoing.position))
                unique += [SentMessage(outgoing.position, renewed)] if renewed else []
                continue
            seen.add(str(found))
        unique.append(outgoing)
    kept: list[SentMessage] = []  # Newest first.
    is_current = True
    for outgoing in reversed(with_links_whole(unique, rules, prefix, edits) if _has_links(unique) else unique):
        content, is_current = outgoing.message.content, is_current and outgoing.message.role != "user"
        if (
            content
            and type(content[-1]) is Reasoning
            and (
                not (kept and _can_follow(content[-1], kept[-1].message))
                or _is_from_elsewhere(content[-1], outgoing.message, rules.model, is_current=is_current)
                or _is_lost(content[-1], rules)
            )
        ):
            edits.append(Edit("dropped", outgoing.position))
            _detach(kept, edits)
            spoken = [part for part in content if type(part) is not Reasoning]
            kept += [outgoing.holding(list(spoken))] if spoken else []
        else:
            if (
                content
                and type(content[-1]) is Reasoning
                and _is_from_elsewhere(content[-1], outgoing.message, rules.model)
            ):
                for_this_turn.add(str(outgoing.position))
            kept.append(outgoing)
    return kept[::-1]


def _has_links(sent: list[SentMessage]) -> bool:
    return any(type(part) is AnyPart or note(part, "caller") for outgoing in sent for part in outgoing.message.content)


def _detach(later: list[SentMessage], edits: list[Edit]) -> None:
    """Take the ids from the rest of a reply, since the provider would look for the reasoning that they came with."""
    for at in reversed(range(len(later))):
        message = later[at].message
        if message.role != "assistant" or not message.content or isinstance(message.content[0], Reasoning):
            return
        part = message.content[0]
        if item_id(message) and not note(part, ITEM) and not note(part, KIND) and (renewed := without_id(message)):
            later[at] = SentMessage(later[at].position, renewed)
            edits.append(Edit("mended", later[at].position))


# Items that name each other: approvals, programs, and the tools that OpenAI runs itself.

_UNDECIDED = "No decision was recorded for this request, so the tool was not run."


def links_of(part: Part) -> Links:
    item = part.value if type(part) is AnyPart and type(part.value) is dict else part.extra
    if not item:
        return NO_LINKS
    kind, program = any_type(part), field(item, "caller").get("caller_id")
    needs = () if program is None else (f"program {program}",)
    if type(part) is not AnyPart:
        return Links(needs=needs)
    if kind == "mcp_approval_response":
        return Links(needs=(str(item.get("approval_request_id")),))
    if kind in ("mcp_approval_request", "item_reference", ""):
        return Links(str(item.get("id")), needs)
    name = f"{kind.removesuffix('_output').removesuffix('_call')} {item.get('call_id')}"
    return Links(needs=(*needs, name)) if kind.endswith("_output") else Links(name, needs)


def with_links_whole(sent: list[SentMessage], rules: Rules, prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
    """Repair the items that name a missing one, and add a denial for each request for approval that nobody decided."""
    named, kept = Named(rules, prefix), list[SentMessage]()
    items = [
        part.value for outgoing in sent for part in outgoing.message.content if type(part) is AnyPart and any_type(part)
    ]
    decided, denied = prefix.names["decided requests"], prefix.names["denied requests"]
    decisions = {str(item.get("approval_request_id")) for item in items}
    if not denied.isdisjoint(decisions):
        raise PrefixChanged
    decided.update(decisions)
    denials: list[SentMessage] = []
    for outgoing in sent:
        if outgoing.message.role != "assistant":
            kept += denials
            denials = []
        content = [mended for part in outgoing.message.content if (mended := named.mended(part)) is not None]
        if content == outgoing.message.content:
            kept.append(outgoing)
        else:
            edits.append(Edit("mended" if content else "dropped", outgoing.position))
            kept += [outgoing.holding(content)] if content else []
        for part in content:
            if any_type(part) == "mcp_approval_request" and (id := links_of(part).name) not in decided:
                denied.add(str(id))
                denial = {"type": "mcp_approval_response", "approval_request_id": id, "approve": False}
                answer = AnyPart({**denial, "reason": _UNDECIDED}, extra={ITEM: True})
                denials.append(SentMessage(None, Message("tool", [answer], origin=rules.name)))
                edits.append(Edit("stand-in", outgoing.position, id))
    return kept + denials
