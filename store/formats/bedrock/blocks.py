"""Converse's content blocks. Each has one key, and a part's ``extra`` is about the object under that key."""

from collections.abc import Iterable
from typing import Any

from store.formats.bedrock.media import KINDS, as_bytes, kind_of, read_file, with_base64, with_bytes, write_file
from store.formats.citations import attached, is_attached, write_citation
from store.formats.extras import RESPONSE_ONLY, Json, field, lossless, note, noted, objects, restored, text_or_none
from store.model.json import as_text, copied, dumps, loads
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
    describe,
    output_parts,
)

CACHE_POINTS = "$cachePoints"
"""The ``cachePoint`` blocks that follow a part, or that a message begins with."""
NO_OUTPUT = "[The tool gave no output.]"
_STATUSES = {"error": True, "success": False}


def read_blocks(blocks: Iterable[Any], role: str) -> tuple[list[Part], list[Any]]:
    """The parts, and the cache points that come before the first of them."""
    parts: list[Part] = []
    leading: list[Any] = []
    for block in blocks:
        match block:
            case {"cachePoint": dict(point), **others} if not others:
                if parts:
                    parts[-1] = noted(parts[-1], {CACHE_POINTS: [*(note(parts[-1], CACHE_POINTS) or ()), point]})
                else:
                    leading.append(point)
            case {"citationsContent": dict(body), **others} if not others:
                cited = _read_cited(body)
                parts += cited if write_blocks(cited) == [block] else [AnyPart(block)]
            case _:
                parts.append(_read_block(block, role))
    return parts, leading


def _read_block(block: Any, role: str) -> Part:
    part: Part | None = None
    body: Any = None
    match block if isinstance(block, dict) and len(block) == 1 else None:
        case {"text": str(text)}:
            return Text(text)
        case {"json": value} if role == "tool":
            return Text(dumps(value), extra={"$json": True})
        case {"guardContent": {"text": {"text": str(text)} as body}}:
            part = Text(text, extra={"$kind": "guardContent"})
        case {"toolUse": {"name": str(name)} as body} if body.get("type") != "server_tool_use":
            args = body.get("input")
            part = ToolCall(name, {} if args is None else args, text_or_none(body.get("toolUseId")))
        case {"toolResult": {"content": list(content)} as body} if not (role == "assistant" and "type" in body):
            part = _read_result(content, body)
            body = {**body, "content": _result_content(part)}
        case {"reasoningContent": {"reasoningText": {"text": str(text)} as body}}:
            part = Reasoning(text)
        case {"reasoningContent": {"redactedContent": sealed}} if (data := as_bytes(sealed)) is not None:
            return Reasoning("", extra={"$redacted": True, "data": with_base64(data)})
        case dict() if (kind := next(iter(block))) in KINDS:
            part, body = read_file(kind, field(block, kind))
    part = lossless(part, body, _body)
    return AnyPart(with_base64(block)) if type(part) is AnyPart else part


def _read_result(content: list[Any], body: Json) -> ToolOutput:
    output: Any
    notes: Json | None = None
    match content:
        case []:
            output, notes = "", {"$list": True}
        case [{"text": str(output), **others}] if output.strip() and not others:
            pass
        case [{"json": dict(output), **others}] if not others:
            notes = {"$value": True}
        case _:
            output = [_read_block(block, "tool") for block in content]
    failed = _STATUSES.get(str(body.get("status")))
    return ToolOutput("", output, failed, text_or_none(body.get("toolUseId")), extra=notes)


def _read_cited(body: Json) -> list[Part]:
    """The cited text, if the block has any of its own, and then its sources."""
    texts = [Text(str(one.get("text"))) for one in objects(body.get("content"))]
    sources = [attached(_read_citation(one), one) for one in objects(body.get("citations"))]
    if sources and not texts:
        sources[0] = noted(sources[0], {"$alone": True})
    return [*texts, *sources]


def _read_citation(citation: Json) -> Citation:
    location = field(citation, "location")
    uri = text_or_none(field(location, "web").get("url")) or text_or_none(citation.get("source")) or ""
    indexes = (field(location, key).get("documentIndex", 0) for key in location)
    resource_id = uri or f"document-{next(indexes, 0)}"
    excerpt = "\n".join(str(one.get("text", "")) for one in objects(citation.get("sourceContent")))
    return Citation(resource_id, text_or_none(citation.get("title")) or resource_id, uri, excerpt or None)


def write_blocks(parts: Iterable[Part]) -> list[Any]:
    blocks: list[Any] = []
    for part in parts:
        extra = part.extra
        if extra is None:
            blocks.append(_block(part))
            continue
        if type(part) is Citation and is_attached(part):
            _cite(part, blocks)
        elif not extra.get(RESPONSE_ONLY):
            blocks.append(_block(part))
        blocks += cache_points(extra)
    return blocks


def cache_points(extra: Json | None) -> list[Json]:
    return [{"cachePoint": copied(point)} for point in objects(extra.get(CACHE_POINTS))] if extra else []


def _cite(citation: Citation, blocks: list[Any]) -> None:
    last = blocks[-1] if blocks and isinstance(blocks[-1], dict) and not note(citation, "$alone") else {}
    if "text" in last:
        blocks[-1] = {"citationsContent": {"content": [last]}}
    elif not field(last, "citationsContent").get("citations"):
        blocks.append({"citationsContent": {}})
    blocks[-1]["citationsContent"].setdefault("citations", []).append(write_citation(citation))


def _block(part: Part) -> Any:
    if type(part) is AnyPart:
        return with_bytes(part.value)
    if type(part) is Text and part.extra is None:
        return {"text": part.text}
    body = restored(_body(part), part.extra)
    match part:
        case ToolCall():
            return {"toolUse": body}
        case ToolOutput():
            return {"toolResult": body}
        case Reasoning() if note(part, "$redacted"):
            return {"reasoningContent": {"redactedContent": as_bytes(note(part, "data")) or b""}}
        case Reasoning():
            return {"reasoningContent": {"reasoningText": body}}
        case FileData() | InlineData():
            return {kind_of(part): body}
        case Text() if note(part, "$kind") == "guardContent":
            return {"guardContent": {"text": body}}
        case Text() if note(part, "$json"):
            try:
                return {"json": loads(part.text)}
            except ValueError:  # It has been shortened.
                pass
    return {"text": body["text"]}


def _body(part: Part) -> Json:
    if type(part) is ToolCall:
        return {"toolUseId": part.call_id or "", "name": part.name, "input": copied(part.args)}
    if type(part) is ToolOutput:
        body: Json = {"toolUseId": part.call_id or "", "content": _result_content(part)}
        if part.is_error is not None:
            body["status"] = "error" if part.is_error else "success"
        return body
    return write_file(part) if isinstance(part, (FileData, InlineData)) else {"text": describe(part)}


def _result_content(output: ToolOutput) -> list[Any]:
    """Bedrock refuses a result that is empty or blank."""
    if parts := output_parts(output):
        return write_blocks(parts)
    if type(output.output) is dict and note(output, "$value"):
        return [{"json": copied(output.output)}]
    text = as_text(output.output)
    if text and not text.isspace():
        return [{"text": text}]
    return [] if note(output, "$list") else [{"text": NO_OUTPUT}]
