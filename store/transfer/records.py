"""The JSON records in another tool's file, however it was saved, and their fields."""

import io
import json
import re
import secrets
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec

from store.formats.content import parse_arguments
from store.model.json import Json, is_strict, loads, objects
from store.model.parts import Part, Text
from store.transfer.transcript import Unreadable

SQLITE_HEADER = b"SQLite format 3\0"
_OTHER_TEXT = {
    "HTML or XML": re.compile(r"\s*<"),
    "a transcript in plain text": re.compile(r"\s*(user|human|system):", re.IGNORECASE),
    "plain text": re.compile(r"\s*[^\s\[{]"),
}
LARGEST_WHOLE = 8 * 2**20
"""The items of a JSON list that has more characters than this are read one at a time."""
_CHUNK = 2**20
_NEXT_OBJECT = re.compile(r"(?<=\n\}\n)(?=\s*\{)")
_encode = msgspec.json.Encoder(decimal_format="number").encode


class JsonRecord(msgspec.Struct):
    """A line of JSON Lines, a whole JSON document, or an item of one."""

    where: str
    data: Any = None
    fault: str | None = None
    """Why it could not be parsed, if so."""
    is_cut_off: bool = False
    """Whether it is a last line that its writer has not finished."""


def records_in(
    name: str, file: IO[bytes], start: bytes, *, is_conversation: Callable[[Any], bool]
) -> Iterator[JsonRecord]:
    """Each line of JSON Lines. For a JSON document, the document, or its items if they are conversations.

    ``start`` is the file's first bytes, which tell its encoding.
    """
    # Bytes that do not decode are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    lines = enumerate(iter(lambda: text.readline(LARGEST_WHOLE), ""), 1)
    number, first_line = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first_line:
        return
    record = parse_record(f"{name}:{number}", first_line)
    if record.fault and first_line.lstrip().startswith("["):
        first_line += text.read(LARGEST_WHOLE)
        if len(first_line) >= LARGEST_WHOLE:
            yield from _large_list_records(name, _ByteStream(first_line, text), is_conversation)
            return
    records: Iterator[JsonRecord] = chain([record], _line_records(name, text, number + 1))
    if record.fault:
        records = _multiline_records(name, "\n" * (number - 1) + first_line + text.read())
    record = next(records)
    if isinstance(record.data, list) and record.data and all(map(is_conversation, record.data)):
        yield from items_of(record.where, record.data)
    else:
        yield record
    yield from records


def items_of(where: str, items: list[Any]) -> list[JsonRecord]:
    return [JsonRecord(f"{where}, item {number}", item) for number, item in enumerate(items, 1)]


def _line_records(name: str, text: IO[str], first_number: int) -> Iterator[JsonRecord]:
    for number, line in enumerate(text, first_number):
        if line.strip():
            record = parse_record(f"{name}:{number}", line)
            record.is_cut_off = bool(record.fault) and line.lstrip().startswith("{") and not line.endswith("\n")
            yield record


def _multiline_records(name: str, text: str) -> Iterator[JsonRecord]:
    """Read a file whose first line is not whole JSON: one document, a series of indented objects, or broken lines."""
    document = parse_record(name, text, is_document=True)
    if not document.fault:
        return iter([document])
    objects = _NEXT_OBJECT.split(text)
    if len(objects) > 1 and not parse_record(name, objects[0]).fault:
        return (parse_record(f"{name}, object {number}", piece) for number, piece in enumerate(objects, 1))
    leading = list(islice(_line_records(name, io.StringIO(text), 1), 2))
    opens_document = text.lstrip().partition("\n")[0].strip() in "[{"
    is_lines = not opens_document and any(not record.fault for record in leading)
    return _line_records(name, io.StringIO(text), 1) if is_lines else iter([document])


class _ByteStream:
    """Feeds text to ijson as bytes. Escapes are disguised on the way, since ijson corrupts that of a lone surrogate."""

    def __init__(self, start: str, text: IO[str]) -> None:
        # ijson builds all the items of a chunk at once, so the text that was already read is cut into chunks too.
        leading = (start[at : at + _CHUNK] for at in range(0, len(start), _CHUNK))
        self._chunks = chain(leading, iter(lambda: text.read(_CHUNK), ""))
        self._disguise = "\\n" + secrets.token_urlsafe(9)

    def read(self, size: int) -> bytes:
        chunk = next(self._chunks, "") if size else ""
        while chunk.endswith("\\") and (more := next(self._chunks, "")):
            chunk += more
        return chunk.replace("\\u", self._disguise).encode("utf-8", "surrogateescape")

    def undisguised(self, item: Any) -> str:
        return _encode(item).decode().replace(self._disguise, "\\u")


def _large_list_records(name: str, stream: _ByteStream, is_conversation: Callable[[Any], bool]) -> Iterator[JsonRecord]:
    import ijson  # Seldom needed.

    items = enumerate(ijson.items(stream, "item"), 1)
    records = (parse_record(f"{name}, item {number}", stream.undisguised(item)) for number, item in items)
    try:
        first = next(records, JsonRecord(name))
        if is_conversation(first.data):
            yield from chain([first], records)
        else:
            messages = [first, *records]
            broken = next((record for record in messages if record.fault), None)
            yield broken or JsonRecord(name, [record.data for record in messages])
    except (ijson.JSONError, RecursionError):
        fault = "it is cut off, or is not valid JSON in UTF-8 or UTF-16, so the rest was not read."
        yield JsonRecord(name, fault=fault)


def parse_record(where: str, text: str, *, is_document: bool = False) -> JsonRecord:
    if not is_strict(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if not is_strict(line))
        fault = "it is not UTF-8 or UTF-16. Save it as UTF-8."
        return JsonRecord(f"{where}:{line}" if is_document else where, fault=fault)
    try:
        # Files that were joined end to end have a byte order mark on later lines too.
        return JsonRecord(where, loads(text.removeprefix("\ufeff")))
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}."
        return JsonRecord(f"{where}:{error.lineno}" if is_document else where, fault=fault)
    except RecursionError:
        return JsonRecord(where, fault="it is nested too deep to read.")


def why_not_json(start: bytes) -> str | None:
    """Say what a file with no line of JSON seems to be, from how it starts. ``None`` if it seems to be broken JSON."""
    import filetype  # Slow to import, and seldom needed.

    text = start.decode(json.detect_encoding(start), "replace")
    what = next((name for name, pattern in _OTHER_TEXT.items() if pattern.match(text)), None)
    if what and (mime_type := filetype.guess_mime(start)):
        what = f"a file of type {mime_type}"
    return what and f"it is not valid JSON, and seems to be {what}."


# A record's fields, which can be missing or spelled in several ways


_FIRST_SECOND, _LAST_SECOND = 10**8, 10**10
"""From 1973 to 2286. A smaller number is a duration, and a larger one counts a smaller unit."""


def time_of(value: Any) -> int | None:
    """Unix milliseconds, from ISO 8601 or from Unix time in any unit. A time with no zone is taken as UTC."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value)
            value = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    readings = (seconds / unit for unit in (1, 1e3, 1e6, 1e9))
    return next((round(reading * 1000) for reading in readings if _FIRST_SECOND < reading < _LAST_SECOND), None)


def other_keys(record: Json, *taken: str) -> Json:
    """The keys to keep as metadata: those that have a value and are not stored elsewhere."""
    return {key: value for key, value in record.items() if key not in taken and value not in (None, "", [], {})}


def keys_of(record: Json, *wanted: str) -> Json:
    """Those of the wanted keys that have a value."""
    return other_keys({key: record.get(key) for key in wanted})


def listed(value: Any, what: str) -> list[Json]:
    """A list of objects, which may be missing, or be given as JSON text."""
    value = from_json_text(value) if value else []
    if not isinstance(value, list) or len(objects(value)) < len(value):
        raise Unreadable(f"its {what} must be a list of objects.")
    return value


def text_of(value: Any, what: str) -> str:
    """Text, which may be missing."""
    if value is not None and not isinstance(value, str):
        raise Unreadable(f"its {what} must be text.")
    return value or ""


def text_parts(text: str | None) -> list[Part]:
    return [Text(text)] if text else []


def as_output(parts: list[Part], separator: str) -> str | list[Part]:
    """A tool's output is one text, unless it has media."""
    texts = [part.text for part in parts if isinstance(part, Text)]
    return separator.join(texts) if len(texts) == len(parts) else parts


def from_json_text(value: Any) -> Any:
    """The value that some JSON text spells. Any other text or value stays as it is."""
    return parse_arguments(value) if isinstance(value, str) else value


def lines_naming(log: Path, word: str) -> Iterator[Json]:
    """The lines of another log that hold ``word``, as when a parent's log names a sub-agent. It need not exist."""
    try:
        with log.open(encoding="utf-8", errors="replace") as text:
            records = (parse_record(str(log), line).data for line in text if word in line)
            yield from (line for line in records if isinstance(line, dict))
    except (OSError, ValueError):
        return
