"""Anthropic's content blocks."""

from collections.abc import Callable, Iterable
from typing import Any

from store.formats.citations import attached, is_attached, write_citation
from store.formats.extras import RESPONSE_ONLY, Json, lossless, note, noted, objects, restored, text_or_none
from store.formats.files import PDF, is_image, read_base64, read_url, write_base64
from store.model.json import as_text, copied
from store.model.parts import (
    INTERIM,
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


def read_blocks(blocks: Iterable[Any], as_json: Callable[[Any], Any]) -> list[Part]:
    parts: list[Part] = []
    for block in map(as_json, blocks):
        part: Part | None = None
        cited: list[Json] = []
        match block:
            case {"type": "text", "text": str(text)}:
                part = Text(text)
                if objects(block.get("citations")) == block.get("citations") != []:
                    cited = block["citations"]
                    block = {key: value for key, value in block.items() if key != "citations"}
            case {"type": "tool_use", "name": str(name)}:
                args = block.get("input")
                part = ToolCall(name, {} if args is None else args, text_or_none(block.get("id")))
            case {"type": "tool_result"}:
                content = block.get("content") or ""
                if isinstance(content, (list, tuple)):
                    content = read_blocks(content, as_json)
                    block = {**block, "content": write_blocks(content)}
                failed = block.get("is_error")
                notes: Json = {} if isinstance(content, (str, list)) else {"$value": True}
                if block.get("status") == "running":
                    notes[INTERIM] = True
                elif block.get("status") == "failed" and "is_error" not in block:
                    failed = notes["$failed"] = True
                call_id = text_or_none(block.get("tool_use_id"))
                part = ToolOutput(
                    "", content, failed if isinstance(failed, bool) else None, call_id, extra=notes or None
                )
            case {"type": "thinking", "thinking": str(text)}:
                part = Reasoning(text)
            case {"type": "redacted_thinking"}:
                part = Reasoning("", extra={"$redacted": True})
            case {"type": "image" | "document" as kind, "source": dict(source)}:
                part = _read_source(kind, source)
        parts.append(lossless(part, block, _block))
        parts += (attached(_read_citation(citation), citation) for citation in cited)
    return parts


def _read_source(kind: str, source: Json) -> FileData | InlineData | None:
    usual = "image/*" if kind == "image" else None
    file: FileData | InlineData | None = None
    match source:
        case {"type": "base64"}:
            file = read_base64(source.get("media_type"), source.get("data"))
        case {"type": "text", "media_type": str(mime_type), "data": str(text)}:
            file = InlineData(mime_type, text.encode("utf-8", "replace"), extra={"$text": True})
        case {"type": "url", "url": str(url)} if not url.startswith("data:"):
            file = read_url(url, usual) if usual else FileData(url, PDF)
        case {"type": "file", "file_id": str(file_id)}:
            file = FileData(file_id, usual, extra={"$id": True})
    return noted(file, {"$kind": kind}) if file and is_image(file) != (kind == "image") else file


def _read_citation(citation: Json) -> Citation:
    uri = text_or_none(citation.get("url")) or text_or_none(citation.get("source")) or ""
    resource_id = text_or_none(citation.get("file_id")) or uri or f"document-{citation.get('document_index', 0)}"
    label = text_or_none(citation.get("title")) or text_or_none(citation.get("document_title")) or resource_id
    return Citation(resource_id, label, uri, text_or_none(citation.get("cited_text")))


def write_blocks(parts: Iterable[Part]) -> list[Any]:
    blocks: list[Any] = []
    for part in parts:
        if type(part) is AnyPart:
            blocks.append(copied(part.value))
        elif type(part) is Citation and is_attached(part) and blocks and isinstance(blocks[-1], dict):
            blocks[-1] = {**blocks[-1], "citations": [*(blocks[-1].get("citations") or ()), write_citation(part)]}
        elif not note(part, RESPONSE_ONLY):
            blocks.append(restored(_block(part), part.extra))
    return blocks


def _block(part: Part) -> Json:
    block: Json
    if type(part) is Text:
        return {"type": "text", "text": part.text}
    if type(part) is ToolCall:
        block = {"type": "tool_use"} if part.call_id is None else {"type": "tool_use", "id": part.call_id}
        block.update(name=part.name, input=copied(part.args))
        return block
    if type(part) is ToolOutput:
        block = (
            {"type": "tool_result"} if part.call_id is None else {"type": "tool_result", "tool_use_id": part.call_id}
        )
        if parts := output_parts(part):
            block["content"] = write_blocks(parts)
        else:
            block["content"] = copied(part.output) if note(part, "$value") else as_text(part.output)
        if part.is_error is not None and not note(part, "$failed"):
            block["is_error"] = part.is_error
        return block
    if type(part) is Reasoning:
        return {"type": "redacted_thinking"} if note(part, "$redacted") else {"type": "thinking", "thinking": part.text}
    if isinstance(part, (FileData, InlineData)):
        return {"type": note(part, "$kind") or ("image" if is_image(part) else "document"), "source": _source(part)}
    return {"type": "text", "text": describe(part)}


def _source(file: FileData | InlineData) -> Json:
    if isinstance(file, FileData):
        return (
            {"type": "file", "file_id": file.file_uri} if note(file, "$id") else {"type": "url", "url": file.file_uri}
        )
    if note(file, "$text"):
        return {"type": "text", "media_type": file.mime_type, "data": file.data.decode("utf-8", "replace")}
    return {"type": "base64", "media_type": file.mime_type, "data": write_base64(file)}
