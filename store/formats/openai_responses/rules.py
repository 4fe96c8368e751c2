"""What OpenAI's Responses API accepts and counts."""

import base64
from typing import Any

from msgspec.structs import replace

from store.formats.counting import earlier_reasoning
from store.formats.extras import (
    RESPONSE_ONLY,
    field,
    note,
    objects,
    without,
)
from store.formats.files import is_common_image, is_image, is_pdf
from store.formats.openai_chat import counting
from store.formats.openai_chat.families import family_of
from store.formats.openai_chat.images import original_size_surcharge
from store.formats.openai_chat.rules import ChatRules
from store.formats.openai_responses.items import (
    BUILT_IN,
    ITEM,
    KIND,
    OUTPUT_KINDS,
    is_item,
)
from store.formats.openai_responses.links import links_of
from store.formats.openai_responses.sequence import in_sequence, item_id, without_id
from store.formats.rules import PLAIN_NAME, Links, Rules, plain_name
from store.model.json import dumps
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
    output_text,
)
from store.model.window import Edit, SentMessage

_ID_PREFIXES: dict[type, str] = {Reasoning: "rs", ToolCall: "fc"}
_ONE_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
_BLANK_SCREEN = InlineData("image/png", _ONE_PIXEL, extra={"$image": "computer_screenshot"})


class ResponsesRules(Rules):
    joins_replies = False
    joins_outputs = False
    longest_name = 128
    leftovers = frozenset({
        "parsed", "parsed_arguments", "created_by", "index", "output_index", "content_index", "sequence_number",
        "obfuscation",
    })  # fmt: skip
    rates = ChatRules.rates
    limits = ChatRules.limits
    takes_plain = (Text, ToolCall, ToolOutput)

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self.rates = counting.rates_of(model)

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        return counting.tools_cost(tools) if family_of(self.model) == "gpt" else as_json

    def billed_differently(self, sent: list[SentMessage]) -> int:
        """Before GPT-5.6, only the current turn's reasoning is read."""
        is_dropped = family_of(self.model) == "gpt" and (counting.version_of(self.model) or (0, 0)) < (5, 6)
        return -earlier_reasoning(sent, self.rates) if is_dropped else 0

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_common_image(file) or is_pdf(file)

    def file_given_up(self, file: FileData | InlineData) -> Part:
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

    def surcharge(self, part: Part) -> int:
        return original_size_surcharge(part, note(part, "detail"))

    def in_prompt(self, tools: list[Any]) -> list[Any]:
        return list(map(_undeferred, tools))

    def mend_part(self, part: Part, role: str) -> Part | None:
        if note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                kind = note(part, KIND)
                sound = kind or (isinstance(part.args, dict) and note(part, "$style") != "value")
                if PLAIN_NAME.fullmatch(part.name):
                    return part if sound else None
                return replace(part, name=plain_name(part.name)) if sound else None
            case Text() if note(part, "$input"):
                return None
            case ToolOutput():
                return None if note(part, "$value") or note(part, "$omit") else part
            case Reasoning():
                if part.extra and part.extra.get("status", "") is None:  # An SDK's dump has it, and OpenAI refuses it.
                    part = replace(part, extra=without(part.extra, "status"))
                identified = note(part, "id") or note(part, "encrypted_content") or note(part, "$key")
                return part if identified and role == "assistant" and not note(part, "$omit") else None
            case FileData() | InlineData():
                return (
                    part
                    if note(part, ITEM) or (role != "assistant" and (part.extra or self.takes_file(part)))
                    else None
                )
            case AnyPart():
                kind = any_type(part)
                broken = kind == "reasoning" or (kind.removesuffix("_output") in OUTPUT_KINDS and "search" not in kind)
                is_sound = kind == "input_audio" and role in ("user", "tool")
                return part if (note(part, ITEM) and not broken) or is_sound else None
        return part

    def mend_message(self, message: Message) -> Message | None:
        if not any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in message.content):
            return None
        if message.extra and ("tool_calls" in message.extra or "tool_call_id" in message.extra):
            message = replace(message, extra=without(message.extra, "tool_calls", "tool_call_id"))
        if (found := item_id(message)) is not None:
            part = message.content[0]
            prefix = "msg" if not is_item(part) else None if note(part, KIND) else _ID_PREFIXES.get(type(part))
            if prefix and not (isinstance(found, str) and found.startswith(prefix) and PLAIN_NAME.fullmatch(found)):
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
                screens = [part for part in parts if isinstance(part, (FileData, InlineData)) and is_image(part)]
                screen = screens[0] if screens else _BLANK_SCREEN
                if said := "\n".join(describe(part) for part in parts if part is not screen):
                    remarks.append(Text(f"[From the computer call {output.call_id}:]\n{said}"))
                output = replace(output, output=[replace(screen, extra={"$image": "computer_screenshot"})])
            messages.append(Message("tool", [output], origin=self.name))
        return [*messages, Message("user", remarks)] if remarks else messages

    def mend_request(self, sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
        return in_sequence(sent, self, edits)


def _undeferred(tool: Any) -> Any:
    """What the model sees of a tool at first. For a deferred tool, that is only the name and the description."""
    if not isinstance(tool, dict):
        return tool
    if isinstance(tool.get("tools"), list):  # A namespace stands for its deferred members.
        return {**tool, "tools": [one for one in objects(tool["tools"]) if not one.get("defer_loading")]}
    return without(tool, "parameters", "format") if tool.get("defer_loading") else tool


def _lacks_screenshot(part: Part) -> bool:
    if not isinstance(part, ToolOutput) or note(part, KIND) != "computer_call_output":
        return False
    parts = output_parts(part) or []
    return len(parts) != 1 or note(parts[0], "$image") != "computer_screenshot"
