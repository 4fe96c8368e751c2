"""What OpenAI's Responses API accepts and counts."""

import base64
import re
from typing import Any

from msgspec.structs import replace

from store.formats.content import is_common_image, is_image, is_pdf
from store.formats.extras import RESPONSE_ONLY, note, noted, says_something, unnoted, untyped_keys, without
from store.formats.openai import OpenAIRules
from store.formats.openai_responses.codec import BUILT_IN, ITEM, KIND, OUTPUT_KINDS, UNSTORED, is_item
from store.formats.rules import (
    NO_LINKS,
    PLAIN_NAME,
    Links,
    Prefix,
    PrefixChanged,
    Rules,
    edited,
    keys_by_kind,
    plain_name,
    with_needs_met,
)
from store.model.json import Json, dumps, field, objects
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


class ResponsesRules(OpenAIRules):
    joins_replies = False
    longest_name = 128
    leftovers = frozenset({
        "parsed", "parsed_arguments", "created_by", "index", "output_index", "content_index", "sequence_number",
        "obfuscation",
    })  # fmt: skip
    known_keys = keys_by_kind({
        Message: "id phase status type",
        Text: "annotations cache_control logprobs prompt_cache_breakpoint",
        Reasoning: "content encrypted_content format id signature status summary",
        ToolCall: (
            "action actions arguments async call_id caller environment execution id namespace pending_safety_checks "
            "status"
        ),
        ToolOutput: (
            "acknowledged_safety_checks call_id caller execution id max_output_length name namespace output status"
        ),
        File: (  # A generated image is a whole item, and has the last of these.
            "detail file_data file_id file_url filename format image_url prompt_cache_breakpoint "
            "action background error id output_format quality revised_prompt size status svg_usage"
        ),
    })  # fmt: skip

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.counts_earlier_reasoning = self._family != "gpt" or self._version >= (5, 6)
        self._is_for_openai = bool(_OPENAI_MODEL.match(model or ""))

    def takes_file(self, file: File) -> bool:
        return is_common_image(file) or is_pdf(file)

    def file_given_up(self, file: File) -> Part:
        return _BLANK_SCREEN if note(file, "$image") == "computer_screenshot" else super().file_given_up(file)

    def takes_any_arguments(self, call: ToolCall) -> bool:
        return note(call, KIND) not in BUILT_IN

    def links(self, part: Part) -> Links:
        """Approvals, programs, and the tools that OpenAI runs itself."""
        if not (item := untyped_keys(part)):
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
                if not note(part, KIND) and (not isinstance(part.args, dict) or note(part, "$style") == "value"):
                    return None
                return part if PLAIN_NAME.fullmatch(part.name) else replace(part, name=plain_name(part.name))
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
        """Remove repeated ids, reasoning that cannot be sent, and the ids of the items whose reasoning is missing."""
        for_this_turn = prefix.names["reasoning that ends with its turn"]
        if for_this_turn and any(outgoing.message.role == "user" for outgoing in sent):
            raise PrefixChanged
        special = [
            part
            for outgoing in sent
            for part in outgoing.message.content
            if type(part) in _ITEMS_WITH_RULES
            or (part.extra and ("id" in part.extra or "caller" in part.extra))
            or outgoing.message.extra
        ]
        if not special:
            return sent
        sent = _with_unique_ids(sent, prefix.names["items"], edits)
        if [part for part in special if type(part) is AnyPart or (part.extra and part.extra.get("caller"))]:
            sent = _with_links_whole(sent, self, prefix, edits)
        kept: list[SentMessage] = []  # Newest first.
        is_current = True
        for outgoing in reversed(sent):
            content, is_current = outgoing.message.content, is_current and outgoing.message.role != "user"
            if not content or type(reasoning := content[-1]) is not Reasoning:
                kept.append(outgoing)
                continue
            is_foreign = self._is_from_elsewhere(reasoning.extra or {}, outgoing.message.model)
            # Servers that give plain text need it back within its turn, so that much is sent if no model is named.
            is_taken = not is_foreign or (is_current and self.model is None)
            if is_taken and kept and _can_follow(reasoning, kept[-1].message) and not self._is_lost(reasoning):
                kept.append(outgoing)
                if is_foreign:
                    for_this_turn.add(str(outgoing.position))
            else:
                _detach(kept, edits)
                kept += edited(outgoing, [part for part in content if type(part) is not Reasoning], "dropped", edits)
        return kept[::-1]

    def _is_from_elsewhere(self, reasoning: Json, author: str | None) -> bool:
        """Whether reasoning with these keys may have come from another server than the one that the request is for.

        OpenAI refuses reasoning in plain text, and no server can decrypt another's.
        """
        is_plain = bool(reasoning.get("$key") or reasoning.get("content"))
        if not self._is_for_openai:
            return is_plain and self.model is None
        return is_plain or bool(reasoning.get("$made_up")) or not (author is None or _OPENAI_MODEL.match(author))

    def _is_lost(self, reasoning: Part) -> bool:
        """Whether it has only its id to go by, and the provider has kept nothing under that."""
        if note(reasoning, "encrypted_content") or note(reasoning, "content") or note(reasoning, "$key"):
            return False
        return bool(note(reasoning, UNSTORED)) or "unstored reasoning" in self.refused_at(None)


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


# The request as a whole: item ids, what follows reasoning, and items that name each other.

_ITEMS_WITH_RULES = {Reasoning, AnyPart}
_OPENAI_MODEL = re.compile(r"(openai/|ft:)?(gpt-(?!oss)|chatgpt-|o\d|codex-|computer-use-)")
_UNDECIDED = "No decision was recorded for this request, so the tool was not run."
_PLACEHOLDER_ID = "__fake_id__"  # The Agents SDK gives it to every item that it makes of another API's reply.


def item_id(message: Message) -> Any:
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return note(message, "id")
    if type(part) is AnyPart:
        return part.value.get("id") if any_type(part) not in ("", "item_reference") else None
    return part.extra.get("id") if part.extra else None


def without_id(message: Message) -> Message | None:
    """``message`` as a new item. ``None`` for one that means nothing without its id."""
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return replace(message, extra=None)
    if isinstance(part, (ToolCall, ToolOutput)):
        return replace(message, content=[unnoted(part, "id"), *message.content[1:]])
    if type(part) is Reasoning and note(part, "id") == _PLACEHOLDER_ID:
        return replace(message, content=[noted(unnoted(part, "id"), {"$made_up": True})])
    return None


def _can_follow(reasoning: Part, message: Message) -> bool:
    """Whether ``message`` may follow ``reasoning``. OpenAI looks up reasoning by its id, along with the next item."""
    if message.role != "assistant" or not message.content:
        return False
    part = message.content[0]
    if not is_item(part):
        return bool(note(message, "id") or not note(reasoning, "id"))
    return not any_type(part).endswith("_output") and not isinstance(part, ToolOutput)


def _with_unique_ids(sent: list[SentMessage], seen: set[str], edits: list[Edit]) -> list[SentMessage]:
    unique: list[SentMessage] = []
    for outgoing in sent:
        if outgoing.message.origin is not None and (id := item_id(outgoing.message)):
            if str(id) in seen:
                renewed = without_id(outgoing.message)
                edits.append(Edit("mended" if renewed else "dropped", outgoing.position))
                unique += [SentMessage(outgoing.position, renewed)] if renewed else []
                continue
            seen.add(str(id))
        unique.append(outgoing)
    return unique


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


def _with_links_whole(sent: list[SentMessage], rules: Rules, prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
    """Repair the items that name a missing one, and add a denial for each request for approval that nobody decided."""
    parts = (part for outgoing in sent for part in outgoing.message.content)
    decisions = {str(untyped_keys(part).get("approval_request_id")) for part in parts if any_type(part)}
    decided, denied = prefix.names["decided requests"], prefix.names["denied requests"]
    if not denied.isdisjoint(decisions):
        raise PrefixChanged
    decided.update(decisions)
    kept: list[SentMessage] = []
    denials: list[SentMessage] = []
    for outgoing in sent:
        if outgoing.message.role != "assistant":
            kept += denials
            denials = []
        content = [mended for part in outgoing.message.content if (mended := with_needs_met(part, rules, prefix))]
        kept += edited(outgoing, content, "mended" if content else "dropped", edits)
        for part in content:
            if any_type(part) == "mcp_approval_request" and (id := rules.links(part).name) not in decided:
                denied.add(str(id))
                denial = {"type": "mcp_approval_response", "approval_request_id": id, "approve": False}
                answer = AnyPart({**denial, "reason": _UNDECIDED}, extra={ITEM: True})
                denials.append(SentMessage(None, Message("tool", [answer], origin=rules.name)))
                edits.append(Edit("stand-in", outgoing.position, id))
    return kept + denials
