"""Gemini's parts. A key may be in camelCase or in snake_case, and a note records which keys were in snake_case."""

import functools
import re
from collections.abc import Callable
from typing import Any

from store.formats.arguments import parse_arguments
from store.formats.extras import Json, lossless, note, noted, restored, text_or_none
from store.formats.files import read_base64, write_base64
from store.model.json import copied, dumps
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
)


@functools.cache
def _snake_case(key: str) -> str:
    return re.sub("[A-Z]", r"_\g<0>", key).lower()


_SNAKE = {
    _snake_case(key): key
    for key in ("inlineData", "fileData", "functionCall", "functionResponse", "thoughtSignature", "mimeType", "fileUri")
}
_HOLDERS = ("inlineData", "fileData")
SERVER_TOOLS = (("executableCode", "codeExecutionResult"), ("toolCall", "toolResponse"))
"""The keys of the use and of the result of a tool that Google runs."""


def get(holder: Any, key: str) -> Any:
    """The value under ``key`` in either spelling."""
    if not isinstance(holder, dict):
        return None
    value = holder.get(key)
    return holder.get(_snake_case(key)) if value is None else value


def _renamed(part: Json, names: dict[str, str]) -> Json:
    def rename(holder: Json) -> Json:
        return {key if names.get(key) in holder else names.get(key, key): value for key, value in holder.items()}

    files = {key: rename(part[key]) for key in part if _SNAKE.get(key, key) in _HOLDERS and isinstance(part[key], dict)}
    return rename({**part, **files})


def read_part(given: Any, as_json: Callable[[Any], Any]) -> Part:
    given = as_json(given)
    if isinstance(given, str):
        return Text(given)
    if not isinstance(given, dict):
        return AnyPart(given)
    native = _renamed(given, _SNAKE)
    files = [holder for key, holder in given.items() if _SNAKE.get(key, key) in _HOLDERS and isinstance(holder, dict)]
    snake = [key for holder in (given, *files) for key in holder if key in _SNAKE and _SNAKE[key] not in holder]
    part: Part | None = None
    match native:
        case {"text": str(text)}:
            part = Reasoning(text) if native.get("thought") is True else Text(text)
        case {"functionCall": {"name": str(name)} as call}:
            part = ToolCall(name, {} if call.get("args") is None else call["args"], text_or_none(call.get("id")))
        case {"functionResponse": {"name": str(name)} as result}:
            part = _read_output(name, result, as_json)
        case {"inlineData": {"mimeType": str(mime_type), "data": bytes(data)} as body}:
            part = InlineData(mime_type, data)
            native = {**native, "inlineData": {**body, "data": write_base64(part)}}
        case {"inlineData": {"mimeType": mime_type, "data": data}}:
            part = read_base64(mime_type, data)
        case {"fileData": {"fileUri": str(uri)} as body}:
            part = FileData(uri, text_or_none(body.get("mimeType")))
    part = lossless(part, native, _part)
    return AnyPart(given) if isinstance(part, AnyPart) else noted(part, {"$snake": snake} if snake else {})


def _read_output(name: str, result: Json, as_json: Callable[[Any], Any]) -> ToolOutput:
    value = {} if result.get("response") is None else result["response"]
    failed = True if isinstance(value, dict) and value.get("error") else None
    notes = None if isinstance(value, dict) else {"$value": True}
    if result.get("parts") and isinstance(result["parts"], list):
        value = [Text(dumps(value), extra={"$json": True}), *(read_part(part, as_json) for part in result["parts"])]
    return ToolOutput(name, value, failed, text_or_none(result.get("id")), extra=notes)


def write_part(part: Part) -> Any:
    if isinstance(part, AnyPart):
        return copied(part.value)
    native = restored(_part(part), part.extra)
    snake = note(part, "$snake")
    return (
        _renamed(native, {new: old for old, new in _SNAKE.items() if old in snake}) if type(snake) is list else native
    )


def _part(part: Part) -> Json:
    match part:
        case Reasoning():
            return {"text": part.text, "thought": True}
        case ToolCall():
            return {"functionCall": {**_identity(part), "args": copied(part.args)}}
        case ToolOutput():
            return {"functionResponse": {**_identity(part), **_result(part)}}
        case InlineData():
            return {"inlineData": {"mimeType": part.mime_type, "data": write_base64(part)}}
        case FileData():
            known = part.mime_type is not None and not part.mime_type.endswith("/*")
            return {"fileData": {"fileUri": part.file_uri, **({"mimeType": part.mime_type} if known else {})}}
    return {"text": describe(part)}


def _identity(part: ToolCall | ToolOutput) -> Json:
    return {"name": part.name} if part.call_id is None else {"id": part.call_id, "name": part.name}


def _result(output: ToolOutput) -> Json:
    value, files = output.output, []
    if parts := output_parts(output):
        files = [write_part(part) for part in parts if isinstance(part, (FileData, InlineData, AnyPart))]
        texts = [part for part in parts if not isinstance(part, (FileData, InlineData, AnyPart))]
        value = "\n".join(map(describe, texts))
        if len(texts) == 1 and note(texts[0], "$json"):
            value = parse_arguments(value)
    value = copied(value)
    if output.is_error and not (isinstance(value, dict) and value.get("error")):
        value = {"error": value or "The tool failed, and gave no message."}
    elif not isinstance(value, dict) and not note(output, "$value"):
        value = {"output": value}
    return {"response": value, "parts": files} if files else {"response": value}
