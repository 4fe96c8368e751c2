"""OpenAI's Responses API. One item is one message."""

import base64
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.arguments import as_object, read_arguments
from store.formats.base import PLAIN_NAME, Edit, Format, Piece, plain_name, role_of
from store.formats.citations import attached, is_attached, write_citation
from store.formats.extras import (
    RESPONSE_ONLY,
    Json,
    field,
    is_text,
    lossless,
    note,
    noted,
    objects,
    present,
    rest,
    restored,
    text_or_none,
    without,
)
from store.formats.files import is_common_image, is_image, is_pdf, read_url
from store.formats.openai_chat import OPENAI_LIMITS
from store.formats.openai_files import read_annotation, read_usage
from store.formats.openai_responses.items import (
    BUILT_IN,
    ITEM,
    KIND,
    OUTPUT_KINDS,
    is_item,
    read_content,
    read_item,
    write_content,
    write_item,
)
from store.formats.openai_responses.sequence import in_sequence, item_id, without_id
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

_FROM_CLIENT = ("mcp_approval_response", "compaction_trigger")
_ID_PREFIXES: dict[type, str] = {Reasoning: "rs", ToolCall: "fc"}
_ONE_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
_BLANK_SCREEN = InlineData("image/png", _ONE_PIXEL, extra={"$image": "computer_screenshot"})


class OpenAIResponses(Format):
    name = "openai-responses"
    history_key = "input"
    joins_replies = False
    limits = OPENAI_LIMITS

    def read(self, data: Any) -> list[Message]:
        return self.read_history(data) if isinstance(data, str) else super().read(data)

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        return _as_input(data) if "type" in data else data

    def is_request(self, data: Json) -> bool:
        return "type" not in data

    def is_response(self, data: Json) -> bool:
        return isinstance(data.get("output"), list) and "type" not in data and "role" not in data

    def read_system(self, request: Json) -> list[Message]:
        instructions = request.get("instructions")
        if instructions is not None and not isinstance(instructions, str):
            raise InvalidMessage("'instructions' must be text in the openai-responses format.")
        return [] if instructions is None else [self.system_message(instructions)]

    def read_history(self, history: Any) -> list[Message]:
        if isinstance(history, str):
            return [Message("user", history, origin=self.name, extra={"$bare": True})]
        return super().read_history(history)

    def read_response(self, data: Json) -> list[Message]:
        messages = []
        for item in objects([self.as_json(item) for item in data["output"]]):
            [message] = self.read_message(_as_input(item))
            images = (read_url(made.get("url"), "image/*") for made in objects(item.get("outputs")))
            made = [noted(image, {RESPONSE_ONLY: True}) for image in images if image]
            model = text_or_none(data.get("model")) if message.role == "assistant" else None
            messages.append(replace(message, content=[*message.content, *made], model=model))
        if messages:
            reason = field(data, "incomplete_details").get("reason") or data.get("status")
            usage = read_usage(field(data, "usage"), "input_tokens", "output_tokens")
            messages[-1] = replace(messages[-1], usage=usage, stop_reason=text_or_none(reason) or "completed")
        return messages

    def read_message(self, data: Json) -> list[Message]:
        if (usual := _usual(data)) is not None:
            return [usual]
        kind = data.get("type") or ("message" if "role" in data else "item_reference" if "id" in data else None)
        if kind is None:
            raise InvalidMessage("it has no type, role or id")
        if kind != "message":
            if isinstance(data.get("output"), (list, tuple)):
                data = {**data, "output": [self.as_json(block) for block in data["output"]]}
            part = read_item(data)
            role = "tool" if isinstance(part, ToolOutput) or kind in _FROM_CLIENT else "assistant"
            role = text_or_none(data.get("role")) or role
            return [Message("system" if role == "developer" else role, [part], origin=self.name)]
        role, content = role_of(data), data.get("content")
        extra = rest(data, ("role", "content"))
        parts: list[Part] = []
        if isinstance(content, str):
            parts.append(Text(content))
        elif isinstance(content, (list, tuple)):
            extra["$list"] = True
            for block in map(self.as_json, content):
                parts += _read_said(block) if role == "assistant" else [read_content(block)]
        else:
            raise InvalidMessage("its content must be text or a list of parts")
        if role == "developer":
            role, extra["$role"] = "system", role
        return [Message(role, parts, origin=self.name, extra=extra or None)]

    def write_message(self, message: Message) -> list[Any]:
        if len(message.content) == 1:
            part = message.content[0]
            if type(part) is ToolCall or type(part) is ToolOutput:
                return [write_item(part)]
            if type(part) is Text and part.extra is None and message.extra is None:
                return [{"role": message.role, "content": part.text}]
        entries: list[Any] = []
        run: list[Part] = []
        for part in message.content:
            if is_item(part):
                entries += [_write_run(message, run), write_item(part)] if run else [write_item(part)]
                run = []
            elif not note(part, RESPONSE_ONLY):
                run.append(part)
        return [*entries, _write_run(message, run)] if run or not entries else entries

    def stands_apart(self, messages: Sequence[Message]) -> int:
        return int(bool(messages and note(messages[0], "$instructions")))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        request: Json = {"instructions": "\n\n".join(map(describe, apart[0].content))} if apart else {}
        bare = [entry.pop("$bare") for entry in entries if "$bare" in entry]
        request["input"] = entries[0]["content"] if bare and len(entries) == 1 else entries
        return request

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", **super().write_tool(name, description, schema), "strict": False}

    def system_message(self, text: str) -> Message:
        return Message("system", text, origin=self.name, extra={"$instructions": True})

    def takes_file(self, file: FileData | InlineData) -> bool:
        return is_common_image(file) or is_pdf(file)

    def file_given_up(self, file: FileData | InlineData) -> Part:
        return _BLANK_SCREEN if note(file, "$image") == "computer_screenshot" else super().file_given_up(file)

    def takes_any_arguments(self, call: ToolCall) -> bool:
        return note(call, KIND) not in BUILT_IN

    def mend_part(self, part: Part, role: str) -> Part | None:
        if note(part, RESPONSE_ONLY):
            return part
        match part:
            case ToolCall():
                kind = note(part, KIND)
                sound = kind or (isinstance(part.args, dict) and note(part, "$style") != "value")
                if sound and PLAIN_NAME.fullmatch(part.name):
                    return part
                # The item's id ties it to its reasoning, so that stays when the rest is renewed.
                kept = {"id": note(part, "id")} if note(part, "id") and not kind else None
                return ToolCall(plain_name(part.name), as_object(part.args), part.call_id, extra=kept)
            case Text() if note(part, "$input"):
                return None
            case ToolOutput():
                return None if note(part, "$value") or note(part, "$omit") else part
            case Reasoning():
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
                return part if (note(part, ITEM) and not broken) or (kind == "input_audio" and role == "user") else None
        return part

    def mend_message(self, message: Message, repair: bool) -> Message | None:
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

    def answer(self, call: ToolCall, output: ToolOutput) -> ToolOutput:
        wanted = OUTPUT_KINDS.get(str(note(call, KIND)))
        if wanted == "tool_search_output":  # Text can answer a search only as a function's output.
            wanted = wanted if note(output, KIND) == wanted and isinstance(output.output, list) else None
        if note(output, KIND) == wanted:
            return output
        return replace(output, extra={KIND: wanted, "$by_id": wanted == "local_shell_call_output"} if wanted else None)

    def takes_as_placed(self, said: list[Message], answers: list[Message]) -> bool:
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

    def finish(self, pieces: list[Piece], tools: list[Any], edits: list[Edit]) -> list[Piece]:
        return in_sequence(pieces, edits)


def _usual(item: Json) -> Message | None:
    """A short cut for the commonest items, where they have no key beyond those that are typed."""
    origin, kind, call_id = OpenAIResponses.name, item.get("type"), item.get("call_id")
    if len(item) == 2 and type(text := item.get("content")) is str and item.get("role") in ("user", "assistant"):
        return Message(item["role"], [Text(text)], origin=origin)
    if type(call_id) is not str:
        return None
    if kind == "function_call_output" and len(item) == 3 and type(output := item.get("output")) is str:
        return Message("tool", [ToolOutput("", output, None, call_id)], origin=origin)
    if kind == "function_call" and len(item) == 4 and is_text(item.get("name"), item.get("arguments")):
        args, notes = read_arguments(item["arguments"])
        return Message("assistant", [ToolCall(item["name"], args, call_id, extra=notes)], origin=origin)
    return None


def _lacks_screenshot(part: Part) -> bool:
    if not isinstance(part, ToolOutput) or note(part, KIND) != "computer_call_output":
        return False
    parts = output_parts(part) or []
    return len(parts) != 1 or note(parts[0], "$image") != "computer_screenshot"


def _as_input(item: Json) -> Json:
    """An output item less what the SDK adds to it and what the API refuses in input."""
    if item.get("type") == "message":
        return {**present(item), "content": [present(block, "parsed") for block in objects(item.get("content"))]}
    if item.get("type") in ("reasoning", "compaction", *OUTPUT_KINDS) and item["type"] != "tool_search_call":
        return present(item, "parsed_arguments", "created_by")
    return {key: value for key, value in item.items() if key != "created_by"}


def _read_said(block: Any) -> list[Part]:
    part: Part | None = None
    citations: list[Part] = []
    bare = block
    match block:
        case {"type": "output_text", "text": str(text)}:
            part = Text(text)
            if (cited := objects(block.get("annotations"))) and cited == block["annotations"]:
                citations = [attached(read_annotation(annotation), annotation) for annotation in cited]
                bare = {**block, "annotations": []}
        case {"type": "refusal", "refusal": str(text)}:
            part = Text(text, extra={"$refusal": True})
        case {"type": "input_text", "text": str(text)}:
            part = Text(text, extra={"$input": True})
    return [lossless(part, bare, _said), *citations]


def _said(part: Part) -> Json:
    if note(part, "$refusal"):
        return {"type": "refusal", "refusal": describe(part)}
    if note(part, "$input"):
        return {"type": "input_text", "text": describe(part)}
    return {"type": "output_text", "text": describe(part), "annotations": []}


def _write_run(message: Message, parts: list[Part]) -> Json:
    """A message item for neighbouring parts that are not items themselves."""
    role = message.role
    entry: Json = {"role": "developer" if role == "system" and note(message, "$role") else role}
    all_text = all(type(part) is Text and part.extra is None for part in parts)
    if all_text and not note(message, "$list") and (len(parts) == 1 or role == "assistant"):
        entry["content"] = "\n\n".join(map(describe, parts))
        if note(message, "$bare"):
            entry["$bare"] = True
    elif role != "assistant":
        entry["content"] = [write_content(part) for part in parts]
    else:
        blocks = entry["content"] = []
        for part in parts:
            if isinstance(part, Citation) and is_attached(part) and blocks and isinstance(blocks[-1], dict):
                blocks[-1] = {**blocks[-1], "annotations": [*blocks[-1].get("annotations", ()), write_citation(part)]}
            else:
                blocks.append(part.value if isinstance(part, AnyPart) else restored(_said(part), part.extra))
    return restored(entry, message.extra)
