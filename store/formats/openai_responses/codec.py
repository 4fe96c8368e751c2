"""How OpenAI's Responses API is spelled."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.arguments import read_arguments, write_arguments
from store.formats.citations import attached, is_attached, write_citation
from store.formats.codec import Codec, role_of
from store.formats.events import fields_of
from store.formats.extras import (
    RESPONSE_ONLY,
    RETAINS,
    Json,
    field,
    is_compaction,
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
from store.formats.files import read_url
from store.formats.openai_chat.common import read_annotation, read_usage
from store.formats.openai_responses import stream
from store.formats.openai_responses.items import (
    OUTPUT_KINDS,
    is_item,
    read_content,
    read_item,
    write_content,
    write_item,
)
from store.model.json import copied
from store.model.message import Message
from store.model.parts import (
    AnyPart,
    Citation,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    describe,
)

_ONLY_A_STYLE = {"$style"}
_NULL_INSTRUCTIONS = "$null_instructions"
_FOR_THE_REQUEST = "$request"
"""On a written entry, until the request is made: the notes of its message that concern the request as a whole."""
_FROM_CLIENT = ("mcp_approval_response", "compaction_trigger")


class ResponsesCodec(Codec):
    history_key = "input"
    fold_type = stream.ResponsesFold

    def read(self, data: Any) -> list[Message]:
        if type(data) is list:
            usual = []
            for item in data:
                if type(item) is not dict or (message := _usual(item, self.name)) is None:
                    break
                usual.append(message)
            else:  # None of these can be an event, a response or another format's.
                return usual
        return self.read_request({"input": data}) if isinstance(data, str) else super().read(data)

    def dump(self, model: Any) -> Any:
        data = super().dump(model)
        return _as_input(data) if "type" in data else data

    def is_request(self, data: Json) -> bool:
        return "type" not in data and super().is_request(data)

    def is_response(self, data: Json) -> bool:
        return isinstance(data.get("output"), list) and "type" not in data and "role" not in data

    def event_of(self, given: Any) -> Json | None:
        return stream.event_of(given)

    def is_prelude(self, given: Any) -> bool:
        return fields_of(given).get("type") in ("response.created", "response.queued", "response.in_progress")

    def read_request(self, request: Json) -> list[Message]:
        instructions, history = request.get("instructions"), request["input"]
        if instructions is not None and not isinstance(instructions, str):
            raise InvalidMessage("'instructions' must be text in the openai-responses format.")
        system = [] if instructions is None else [self.system_message(instructions)]
        if isinstance(history, str):
            messages = [*system, Message("user", history, origin=self.name, extra={"$bare": True})]
        else:
            messages = system + super().read_request(request)
        if messages and instructions is None and "instructions" in request:
            messages[0] = replace(messages[0], extra={**(messages[0].extra or {}), _NULL_INSTRUCTIONS: True})
        return messages

    def read_response(self, data: Json) -> list[Message]:
        messages = []
        for item in objects([self.as_json(item) for item in data["output"]]):
            [message] = self.read_message(_as_input(item))
            images = (read_url(made.get("url"), "image/*") for made in objects(item.get("outputs")))
            made = [noted(image, {RESPONSE_ONLY: True}) for image in images if image]
            model = text_or_none(data.get("model")) if message.role == "assistant" else None
            messages.append(replace(message, content=[*message.content, *made], model=model))
        if data.get("object") == "response.compaction":
            _note_retained(messages)
        if messages:
            reason = field(data, "incomplete_details").get("reason") or data.get("status")
            usage = read_usage(field(data, "usage"), "input_tokens", "output_tokens")
            messages[-1] = replace(messages[-1], usage=usage, stop_reason=text_or_none(reason) or "completed")
        return messages

    def read_message(self, data: Json) -> list[Message]:
        if (usual := _usual(data, self.name)) is not None:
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
        # Short cuts for the commonest items, where nothing is particular about them.
        if len(message.content) == 1 and message.extra is None:
            [part] = message.content
            extra = part.extra
            if type(part) is ToolOutput:
                if extra is None and type(part.output) is str and part.call_id and not part.is_error:
                    return [{"type": "function_call_output", "call_id": part.call_id, "output": part.output}]
            elif type(part) is ToolCall:
                if part.call_id and (extra is None or extra.keys() == _ONLY_A_STYLE):
                    text = write_arguments(part)
                    return [{"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": text}]
            elif type(part) is Text and extra is None:
                return [self._typed({"role": message.role, "content": part.text}, message)]
        if note(message, _NULL_INSTRUCTIONS):
            first, *others = self.write_message(replace(message, extra=without(message.extra, _NULL_INSTRUCTIONS)))
            return [{**first, _FOR_THE_REQUEST: [*first.get(_FOR_THE_REQUEST, ()), _NULL_INSTRUCTIONS]}, *others]
        entries: list[Any] = []
        run: list[Part] = []
        for part in message.content:
            if is_item(part):
                entries += (
                    [self._typed(_write_run(message, run), message), write_item(part)] if run else [write_item(part)]
                )
                run = []
            elif not note(part, RESPONSE_ONLY):
                run.append(part)
        return [*entries, self._typed(_write_run(message, run), message)] if run or not entries else entries

    def _typed(self, entry: Json, message: Message) -> Json:
        """llama.cpp refuses an assistant item with no type, so add one unless the item was read from this format."""
        return {"type": "message", **entry} if message.role == "assistant" and message.origin != self.name else entry

    def stands_apart(self, system: Sequence[Message]) -> int:
        return int(bool(system and note(system[0], "$instructions")))

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        request: Json = {"instructions": "\n\n".join(map(describe, apart[0].content))} if apart else {}
        notes = [key for entry in entries if _FOR_THE_REQUEST in entry for key in entry.pop(_FOR_THE_REQUEST)]
        if _NULL_INSTRUCTIONS in notes:
            request.setdefault("instructions", None)
        request["input"] = entries[0]["content"] if "$bare" in notes and len(entries) == 1 else entries
        return request

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"type": "function", **super().write_tool(name, description, schema), "strict": False}

    def system_message(self, text: str) -> Message:
        return Message("system", text, origin=self.name, extra={"$instructions": True})


def _note_retained(messages: list[Message]) -> None:
    """A compaction replaces the history, but not the items before it in its own response. Note how many those are."""
    for at, message in enumerate(messages):
        if at and any(map(is_compaction, message.content)):
            messages[at] = replace(message, content=[noted(message.content[0], {RETAINS: at})])


def _usual(item: Json, origin: str) -> Message | None:
    """A short cut for the commonest items, where they have no key beyond those that are typed."""
    kind, call_id = item.get("type"), item.get("call_id")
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
            entry[_FOR_THE_REQUEST] = ["$bare"]
    elif role != "assistant":
        entry["content"] = [write_content(part) for part in parts]
    else:
        blocks = entry["content"] = []
        for part in parts:
            if isinstance(part, Citation) and is_attached(part) and blocks and isinstance(blocks[-1], dict):
                blocks[-1] = {**blocks[-1], "annotations": [*blocks[-1].get("annotations", ()), write_citation(part)]}
            else:
                blocks.append(copied(part.value) if isinstance(part, AnyPart) else restored(_said(part), part.extra))
    return restored(entry, message.extra)
