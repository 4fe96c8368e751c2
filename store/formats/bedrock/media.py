"""Converse's images, documents, video and sound. boto3 has bytes where the wire has base64."""

import base64
from typing import Any

from store.formats.extras import Json, field, note, noted
from store.formats.files import PDF, read_base64
from store.model.parts import FileData, InlineData

File = FileData | InlineData

_OFFICE = "application/vnd.openxmlformats-officedocument"
_TYPES = {
    "image": {name: f"image/{name}" for name in ("png", "jpeg", "gif", "webp")},
    "document": {
        "pdf": PDF, "csv": "text/csv", "html": "text/html", "txt": "text/plain", "md": "text/markdown",
        "doc": "application/msword", "docx": f"{_OFFICE}.wordprocessingml.document",
        "xls": "application/vnd.ms-excel", "xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    },
    "video": {
        "mp4": "video/mp4", "webm": "video/webm", "mpeg": "video/mpeg", "mkv": "video/x-matroska",
        "mov": "video/quicktime", "flv": "video/x-flv", "wmv": "video/x-ms-wmv", "three_gp": "video/3gpp",
    },
    "audio": {"mp3": "audio/mpeg", **{name: f"audio/{name}" for name in ("wav", "aac", "flac", "ogg", "opus", "mp4")}},
}  # fmt: skip
KINDS = tuple(_TYPES)
_BLOCK_OF = {mime_type: (kind, name) for kind, types in _TYPES.items() for name, mime_type in types.items()}
_BINARY_KEYS = ("bytes", "redactedContent")
_FREE_JSON = ("input", "json")


def kind_of(file: File) -> str:
    """The key of the block that holds ``file``."""
    kind = note(file, "$kind")
    return str(kind) if kind in KINDS else _BLOCK_OF.get(file.mime_type or "", ("document", ""))[0]


def format_of(file: File) -> str:
    """Empty for a type that Converse has no name for."""
    return _BLOCK_OF.get(file.mime_type or "", ("", ""))[1]


def as_bytes(value: Any) -> bytes | None:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    return file.data if (file := read_base64("", value)) else None


def read_file(kind: str, body: Json) -> tuple[File | None, Json]:
    """The part, and ``body`` as boto3 has it."""
    otherwise = "application/octet-stream" if kind == "document" else f"{kind}/*"
    mime_type, source = _TYPES[kind].get(str(body.get("format")), otherwise), field(body, "source")
    file: File | None = None
    if (data := as_bytes(source.get("bytes"))) is not None:
        file, body = InlineData(mime_type, data), {**body, "source": {**source, "bytes": data}}
    elif isinstance(uri := field(source, "s3Location").get("uri"), str):
        file = FileData(uri, mime_type)
    elif isinstance(text := source.get("text"), str):
        mime_type = mime_type if mime_type.startswith("text/") else "text/plain"
        file = InlineData(mime_type, text.encode("utf-8", "replace"), extra={"$text": True})
    return file and noted(file, {} if kind_of(file) == kind else {"$kind": kind}), body


def write_file(file: File) -> Json:
    source: Json
    if isinstance(file, FileData):
        source = {"s3Location": {"uri": file.file_uri}}
    else:
        source = {"text": file.data.decode("utf-8", "replace")} if note(file, "$text") else {"bytes": file.data}
    return {"format": format_of(file), "source": source}


def with_base64(value: Any) -> Any:
    """A block as JSON can hold it."""
    if isinstance(value, dict):
        return {key: with_base64(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(with_base64, value))
    return base64.b64encode(value).decode() if isinstance(value, (bytes, bytearray, memoryview)) else value


def with_bytes(value: Any, key: str = "") -> Any:
    """A copy of a stored block, as boto3 takes it. A tool's own JSON is left alone, whatever its keys are called."""
    if isinstance(value, dict):
        return {name: with_bytes(item, key if key in _FREE_JSON else name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_bytes(item, key) for item in value]
    return as_bytes(value) or value if key in _BINARY_KEYS else value
