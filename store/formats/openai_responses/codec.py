"""How OpenAI's Responses API is spelled."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, role_of, with_bill
from store.formats.content import (
    cited_blocks,
    is_image,
    read_arguments,
    read_base64,
    read_citations,
    read_sections,
    read_url,
    write_arguments,
    write_base64,
    write_sections,
    write_url,
)
from store.formats.extras import (
    RESPONSE_ONLY,
    RETAINS,
    as_read,
    is_compaction,
    lossless,
    note,
    noted,
    rest,
    restored,
    unnoted,
)
from store.formats.openai import error_text, read_annotation, read_bill, read_file, write_file
from store.formats.openai_responses import stream
from store.formats.streams import as_event, fields_of
from store.model.json import Json, as_text, copied, field, is_text, objects, present, text_or_none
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
    describe,
    output_parts,
    output_text,
)

_ONLY_A_STYLE = {"$style"}
_NULL_INSTRUCTIONS = "$null_instructions"
_FOR_THE_REQUEST = "$request"
"""On a written entry, until the request is made: the notes of its message that concern the request as a whole."""
UNSTORED = "$unstored"
"""On reasoning that OpenAI neither kept nor encrypted, and so cannot find by its id."""
_FROM_CLIENT = ("mcp_approval_response", "compaction_trigger")


class ResponsesCodec(Codec):
    history_key = "input"
    fold_type = stream.ResponsesFold
    system_argument = "instructions"
    history_arguments = ("previous_response_id", "conversation")
    counted_arguments = ("text", "text_format", "prompt")

    def read(self, data: Any) -> list[Message]:
        if type(data) is list:
            usual = []
            for item in data:
                if type(item) is not dict or (message := _read_common_item(item, self.name)) is None:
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

    def event_of(self, event: Any) -> Json | None:
        return as_event(event, stream.SNAPSHOTS.get(str(fields_of(event).get("type"))))

    def is_prelude(self, event: Any) -> bool:
        return fields_of(event).get("type") in ("response.created", "response.queued", "response.in_progress")

    def read_request(self, request: Json) -> list[Message]:
        instructions, history = self._system_in(request, str, "text"), request["input"]
        system = [] if instructions is None else [self.system_message(instructions)]
        if isinstance(history, str):
            messages = [*system, Message("user", history, origin=self.name, extra={"$bare": True})]
        else:
            messages = system + super().read_request(request)
        if messages and instructions is None and "instructions" in request:
            messages[0] = noted(messages[0], {_NULL_INSTRUCTIONS: True})
        return messages

    def read_response(self, data: Json) -> list[Message]:
        messages, model = [], text_or_none(data.get("model"))
        for item in objects([self.as_json(item) for item in data["output"]]):
            [message] = self.read_message(_as_input(item))
            content = message.content
            if data.get("store") is False and item.get("type") == "reasoning" and not item.get("encrypted_content"):
                content = [noted(part, {UNSTORED: True}) for part in content]
            for output in objects(item.get("outputs")):
                if image := read_url(output.get("url"), "image/*"):
                    content = [*content, noted(image, {RESPONSE_ONLY: True})]
            messages.append(replace(message, content=content, model=model if message.role == "assistant" else None))
        if data.get("object") == "response.compaction":
            _note_retained(messages)
        if messages:
            reason = field(data, "incomplete_details").get("reason") or data.get("status")
            ending = {"model": messages[-1].model, "stop_reason": text_or_none(reason) or "completed"}
            messages[-1] = with_bill(messages[-1], self.read_bill(data), **ending)
        return messages

    def read_bill(self, data: Json) -> Message:
        return read_bill(data, "input_tokens", "output_tokens")

    def read_message(self, data: Json) -> list[Message]:
        if (usual := _read_common_item(data, self.name)) is not None:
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
                parts += _read_reply_block(block) if role == "assistant" else [read_content(block)]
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
            if type(part) in _ALWAYS_ITEMS:
                return [restored(_item(part), extra)]
        if note(message, _NULL_INSTRUCTIONS):
            first, *others = self.write_message(unnoted(message, _NULL_INSTRUCTIONS))
            return [{**first, _FOR_THE_REQUEST: [*first.get(_FOR_THE_REQUEST, ()), _NULL_INSTRUCTIONS]}, *others]
        entries: list[Any] = []
        run: list[Part] = []
        for part in message.content:
            if is_item(part):
                entries += [self._typed(_write_run(message, run), message)] if run else []
                entries.append(as_read(part, _item))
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


def _read_common_item(item: Json, origin: str) -> Message | None:
    """A short cut for the commonest items, where they have no key beyond those that are typed."""
    kind, call_id = item.get("type"), item.get("call_id")
    if len(item) == 2 and type(text := item.get("content")) is str and item.get("role") in ("user", "assistant"):
        return Message(item["role"], [Text(text)], origin=origin)
    if type(call_id) is not str:
        return None
    if kind == "function_call_output" and len(item) == 3 and type(output := item.get("output")) is str:
        return Message("tool", [ToolOutput("", output, call_id=call_id)], origin=origin)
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


def _read_reply_block(block: Any) -> list[Part]:
    part: Part | None = None
    citations: list[Part] = []
    match block:
        case {"type": "output_text", "text": str(text)}:
            part = Text(text)
            if citations := read_citations(block, "annotations", read_annotation):
                block = {**block, "annotations": []}
        case {"type": "refusal", "refusal": str(text)}:
            part = Text(text, extra={"$refusal": True})
        case {"type": "input_text", "text": str(text)}:
            part = Text(text, extra={"$input": True})
    return [lossless(part, block, _reply_block), *citations]


def _reply_block(part: Part) -> Json:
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
        entry["content"] = [as_read(part, _content) for part in parts]
    else:
        entry["content"] = cited_blocks(parts, _reply_block, "annotations")
    return restored(entry, message.extra)


# The items that are not messages, and the content that messages and outputs share.

ITEM = "$item"
"""Marks a part that is a whole item, where its kind does not say so."""
_ALWAYS_ITEMS = frozenset({ToolCall, ToolOutput, Reasoning})
KIND = "$kind"
"""The type of a call or an output, unless it is a function's."""

# The tools that the client runs: their name here, the key of their arguments, and the type of their output.
BUILT_IN = {
    "computer_call": ("computer", "action", "computer_call_output"),
    "shell_call": ("shell", "action", "shell_call_output"),
    "local_shell_call": ("local_shell", "action", "local_shell_call_output"),
    "apply_patch_call": ("apply_patch", "operation", "apply_patch_call_output"),
    "tool_search_call": ("tool_search", "arguments", "tool_search_output"),
}
OUTPUT_KINDS = {
    "function_call": "function_call_output",
    "custom_tool_call": "custom_tool_call_output",
    **{kind: output for kind, (_, _, output) in BUILT_IN.items()},
}


def read_content(block: Any) -> Part:
    part: Part | None = None
    match block:
        case {"type": "input_text", "text": str(text)}:
            part = Text(text)
        case {"type": "input_image" | "computer_screenshot"}:
            part = read_url(block.get("image_url"), "image/*")
            if part is None and isinstance(block.get("file_id"), str):
                part = FileData(block["file_id"], "image/*", extra={"$id": True})
            part = part and noted(part, {"$image": block["type"]})
        case {"type": "input_audio", "audio_url": str(url)} if url.startswith("data:"):
            part = (audio := read_url(url)) and noted(audio, {"$audio": True})
        case {"type": "input_file"}:
            part = read_file(block)
    return lossless(part, block, _content)


def _content(part: Part) -> Json:
    if not isinstance(part, File):
        return {"type": "input_text", "text": describe(part)}
    if note(part, "$audio"):
        return {"type": "input_audio", "audio_url": write_url(part)}
    if kind := note(part, "$image"):
        return {"type": kind, "file_id" if note(part, "$id") else "image_url": write_url(part)}
    if is_image(part) and not note(part, "$file"):
        return {"type": "input_image", "image_url": write_url(part), "detail": "auto"}
    return {"type": "input_file", **write_file(part)}


def read_item(item: Json) -> Part:
    kind = str(item.get("type"))
    part: Part | None = None
    if kind.startswith("tool_search") and item.get("execution") != "client":
        pass
    elif kind in OUTPUT_KINDS:
        part = _read_call(kind, item)
    elif kind in OUTPUT_KINDS.values():
        part = _read_output(kind, item)
    elif kind == "reasoning":
        part = _read_reasoning(item)
    elif kind == "image_generation_call" and item.get("result"):
        part = read_base64(f"image/{item.get('output_format') or 'png'}", item["result"])
    part = lossless(part, item, _item)
    return noted(part, {ITEM: True}) if isinstance(part, (AnyPart, InlineData)) else part


def is_item(part: Part) -> bool:
    return type(part) in _ALWAYS_ITEMS or bool(note(part, ITEM))


def _item(part: Part) -> Json:
    if type(part) is ToolCall:
        return _call(part)
    if type(part) is InlineData:
        return {"type": "image_generation_call", "result": write_base64(part)}
    return _output(part) if type(part) is ToolOutput else _reasoning(part)


def _read_call(kind: str, item: Json) -> ToolCall | None:
    call_id = text_or_none(item.get("call_id"))
    if kind in BUILT_IN:
        name, key, _ = BUILT_IN[kind]
        if isinstance(item.get(key), dict):
            return ToolCall(name, item[key], call_id, extra={KIND: kind})
        return ToolCall(name, {"actions": item.get("actions")}, call_id, extra={KIND: kind, "$batch": True})
    if not isinstance(item.get("name"), str):
        return None
    if kind == "custom_tool_call":
        return ToolCall(item["name"], item.get("input"), call_id, extra={KIND: kind})
    args, notes = read_arguments(item.get("arguments"))
    return ToolCall(item["name"], args, call_id, extra=notes)


def _call(call: ToolCall) -> Json:
    kind = str(note(call, KIND) or "function_call")
    item: Json = {"type": kind} if call.call_id is None else {"type": kind, "call_id": call.call_id}
    if note(call, "$batch") and isinstance(call.args, dict):
        item["actions"] = copied(call.args.get("actions"))
    elif kind in BUILT_IN:
        item[BUILT_IN[kind][1]] = copied(call.args)
    elif kind == "custom_tool_call":
        item.update(name=call.name, input=as_text(call.args))
    else:
        item.update(name=call.name, arguments=write_arguments(call))
    return item


def _read_output(kind: str, item: Json) -> ToolOutput:
    value = item.get("tools" if kind == "tool_search_output" else "output")
    notes: Json = {} if kind == "function_call_output" else {KIND: kind}
    call_id = text_or_none(item.get("call_id"))
    if kind == "local_shell_call_output" and call_id is None:
        call_id, notes["$by_id"] = text_or_none(item.get("id")), True
    if kind == "computer_call_output" and isinstance(value, dict):
        value = [read_content(value)]
    elif kind in ("function_call_output", "custom_tool_call_output") and isinstance(value, list):
        value = [read_content(block) for block in value]
    elif value and not isinstance(value, str) and kind not in ("shell_call_output", "tool_search_output"):
        notes["$value"] = True
    failed = kind == "apply_patch_call_output" and item.get("status") == "failed"
    if not value and kind not in ("shell_call_output", "tool_search_output"):
        value = ""
    return ToolOutput("", value, failed or None, call_id, extra=notes or None)


def _output(output: ToolOutput) -> Json:
    """Write an output in the shape that its kind needs, even if it is a stand-in or was shortened."""
    kind = note(output, KIND) or "function_call_output"
    if kind == "tool_search_output" and isinstance(output.output, str):  # A search's output cannot hold text.
        kind = "function_call_output"
    item: Json = {"type": kind}
    if output.call_id is not None:
        item["id" if note(output, "$by_id") else "call_id"] = output.call_id
    parts, value = output_parts(output), output.output
    if note(output, "$value"):
        item["output"] = copied(value)
    elif kind == "computer_call_output" and parts:
        item["output"] = as_read(parts[0], _content)
    elif kind == "shell_call_output":
        if value == [] or (objects(value) and all(field(run, "outcome") for run in value)):
            item["output"] = copied(value)
        else:
            streams = {"stdout": "", "stderr": "", "stderr" if output.is_error else "stdout": output_text(output)}
            item["output"] = [{**streams, "outcome": {"type": "exit", "exit_code": int(bool(output.is_error))}}]
    elif kind == "tool_search_output":
        item["tools"] = copied(objects(value))
    elif kind == "apply_patch_call_output":
        item.update(status="failed" if output.is_error else "completed", output=output_text(output))
    elif parts and kind != "local_shell_call_output":
        item["output"] = [as_read(part, _content) for part in ([Text("Error:"), *parts] if output.is_error else parts)]
    elif note(output, "$failed"):
        item["output"] = output_text(output)
    else:
        item["output"] = error_text(output, output_text(output))
    return item


def _read_reasoning(item: Json) -> Reasoning | None:
    key = "content" if item.get("content") and not item.get("summary") else "summary"
    reasoning = read_sections([section.get("text") for section in objects(item.get(key))])
    return noted(reasoning, {"$key": key}) if reasoning and key == "content" else reasoning


def _reasoning(part: Part) -> Json:
    texts = write_sections(part)
    if note(part, "$key"):
        content = [{"type": "reasoning_text", "text": text} for text in texts]
        return {"type": "reasoning", "summary": [], "content": content}
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text} for text in texts]}
