"""What OpenAI's two APIs spell alike: files, citations, errors and usage."""

from typing import Any

from store.formats.codec import usage_of
from store.formats.extras import Json, field, note, noted, text_or_none
from store.formats.files import guess_type, read_base64, read_url, write_base64, write_url
from store.model.message import Usage
from store.model.parts import Citation, FileData, InlineData, ToolOutput

_CACHED_ELSEWHERE = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")  # DeepSeek, Mistral, Together.


def read_file(body: Json) -> FileData | InlineData | None:
    """The part for ``file_data``, ``file_id`` or ``file_url``."""
    mime_type = guess_type(body.get("filename"))
    file: FileData | InlineData | None
    if isinstance(data := body.get("file_data"), str):
        if data.startswith("data:"):
            file = read_url(data)
        elif file := read_base64(mime_type or "application/octet-stream", data):
            file = noted(file, {"$bare": True})
    elif isinstance(body.get("file_id"), str):
        file = FileData(body["file_id"], mime_type, extra={"$id": True})
    else:
        file = read_url(body.get("file_url"))
    return noted(file, {"$file": True}) if file else None


def write_file(file: FileData | InlineData) -> Json:
    if isinstance(file, FileData):
        return {"file_id" if note(file, "$id") else "file_url": file.file_uri}
    body = {"file_data": write_base64(file) if note(file, "$bare") else write_url(file)}
    return body if note(file, "$file") else {"filename": "document.pdf", **body}


def read_annotation(annotation: Json) -> Citation:
    """Chat nests the fields under the annotation's type, and Responses does not."""
    body = field(annotation, str(annotation.get("type"))) or annotation
    uri = text_or_none(body.get("url")) or ""
    label = text_or_none(body.get("title")) or text_or_none(body.get("filename")) or ""
    resource_id = text_or_none(body.get("file_id")) or uri
    return Citation(resource_id, label or resource_id, uri)


def read_usage(usage: Json, sent: str, received: str) -> Usage | None:
    details: Any = field(usage, f"{sent}_details")
    cached = details.get("cached_tokens") or next(filter(None, map(usage.get, _CACHED_ELSEWHERE)), None)
    counts = usage.get(sent), usage.get(received), cached, details.get("cache_write_tokens")
    return usage_of(*counts) if usage else None


def error_text(output: ToolOutput, text: str) -> str:
    """Neither API has a flag for a failed call, so the text says so."""
    return f"Error: {text}" if output.is_error and text[:5].lower() != "error" else text
