"""The items of the Responses API that are not messages, and the content that messages and outputs share."""

from typing import Any

from store.formats.arguments import read_arguments, write_arguments
from store.formats.extras import Json, field, is_text, lossless, note, noted, objects, restored, text_or_none
from store.formats.files import is_image, read_base64, read_url, write_base64, write_url
from store.formats.openai_chat.common import error_text, read_file, write_file
from store.model.json import as_text, copied
from store.model.parts import (
    AnyPart,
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

ITEM = "$item"
"""Marks a part that is a whole item, where its kind does not say so."""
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
            part = (sound := read_url(url)) and noted(sound, {"$audio": True})
        case {"type": "input_file"}:
            part = read_file(block)
    return lossless(part, block, _content)


def write_content(part: Part) -> Any:
    return copied(part.value) if isinstance(part, AnyPart) else restored(_content(part), part.extra)


def _content(part: Part) -> Json:
    if not isinstance(part, (FileData, InlineData)):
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
    return isinstance(part, (ToolCall, ToolOutput, Reasoning)) or bool(note(part, ITEM))


def write_item(part: Part) -> Any:
    return copied(part.value) if isinstance(part, AnyPart) else restored(_item(part), part.extra)


def _item(part: Part) -> Json:
    match part:
        case ToolCall():
            return _call(part)
        case ToolOutput():
            return _output(part)
        case InlineData():
            return {"type": "image_generation_call", "result": write_base64(part)}
    return _reasoning(part)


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
        item["output"] = write_content(parts[0])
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
        item["output"] = [write_content(part) for part in ([Text("Error:"), *parts] if output.is_error else parts)]
    elif note(output, "$failed"):
        item["output"] = output_text(output)
    else:
        item["output"] = error_text(output, output_text(output))
    return item


def _read_reasoning(item: Json) -> Reasoning | None:
    key = "content" if item.get("content") and not item.get("summary") else "summary"
    texts: list[Any] = [section.get("text") for section in objects(item.get(key))]
    if not is_text(*texts):
        return None
    notes: Json = {"$key": key} if key == "content" else {}
    if len(texts) > 1 or texts == [""]:
        notes["$lengths"] = [len(text) for text in texts]
    return Reasoning("\n\n".join(texts), extra=notes or None)


def _reasoning(part: Part) -> Json:
    text, lengths = describe(part), note(part, "$lengths")
    texts, start = [], 0
    for length in lengths if isinstance(lengths, list) and all(type(length) is int for length in lengths) else ():
        texts.append(text[start : start + length])
        start += length + 2
    if "\n\n".join(texts) != text:
        texts = [text]
    if note(part, "$key"):
        return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": t} for t in texts]}
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text} for text in texts]}
