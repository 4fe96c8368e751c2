"""From a file as people save it to the JSON values in it."""

import io
import json
import re
import secrets
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec

from store.formats.extras import Json
from store.model.json import is_strict, loads

LARGEST_WHOLE = 8 * 2**20
"""The items of a JSON list that has more characters than this are read one at a time."""
_CHUNK = 2**20
_NEXT_OBJECT = re.compile(r"(?<=\n\}\n)(?=\s*\{)")
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Record(msgspec.Struct):
    """A line of JSON Lines, a whole JSON document, or an item of one."""

    where: str
    data: Any = None
    fault: str | None = None
    is_cut_off: bool = False
    """Whether it is a last line that its writer has not finished."""


def records_in(name: str, file: IO[bytes], start: bytes, is_conversation: Callable[[Any], bool]) -> Iterator[Record]:
    """Yield each line of JSON Lines.

    For a JSON document, yield the document, or its items if they are conversations.
    """
    # Bytes that do not decode are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    lines = enumerate(iter(lambda: text.readline(LARGEST_WHOLE), ""), 1)
    number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    if not first:
        return
    record = parsed(f"{name}:{number}", first)
    if record.fault and first.lstrip().startswith("["):
        first += text.read(LARGEST_WHOLE)
        if len(first) >= LARGEST_WHOLE:
            yield from _large_list(name, _Source(first, text), is_conversation)
            return
    records: Iterator[Record] = chain([record], _lines(name, text, number + 1))
    if record.fault:
        records = _spread_out(name, "\n" * (number - 1) + first + text.read())
    record = next(records)
    if isinstance(record.data, list) and record.data and all(map(is_conversation, record.data)):
        yield from (Record(f"{record.where}, item {at}", item) for at, item in enumerate(record.data, 1))
    else:
        yield record
    yield from records


def _lines(name: str, text: IO[str], first: int) -> Iterator[Record]:
    for number, line in enumerate(text, first):
        if line.strip():
            record = parsed(f"{name}:{number}", line)
            record.is_cut_off = bool(record.fault) and line.lstrip().startswith("{") and not line.endswith("\n")
            yield record


def _spread_out(name: str, text: str) -> Iterator[Record]:
    """Read a file whose first line is not whole JSON: one document, a series of indented objects, or broken lines."""
    document = parsed(name, text, is_document=True)
    if not document.fault:
        return iter([document])
    objects = _NEXT_OBJECT.split(text)
    if len(objects) > 1 and not parsed(name, objects[0]).fault:
        return (parsed(f"{name}, object {at}", one) for at, one in enumerate(objects, 1))
    leading = list(islice(_lines(name, io.StringIO(text), 1), 2))
    opens_document = text.lstrip().partition("\n")[0].strip() in "[{"
    is_lines = not opens_document and any(not record.fault for record in leading)
    return _lines(name, io.StringIO(text), 1) if is_lines else iter([document])


class _Source:
    """Feeds text to ijson as bytes. Escapes are disguised on the way, since ijson corrupts that of a lone surrogate."""

    def __init__(self, start: str, text: IO[str]) -> None:
        # The parser makes all the items of a chunk at once.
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


def _large_list(name: str, source: _Source, is_conversation: Callable[[Any], bool]) -> Iterator[Record]:
    import ijson  # Seldom needed.

    items = enumerate(ijson.items(source, "item"), 1)
    records = (parsed(f"{name}, item {at}", source.undisguised(item)) for at, item in items)
    try:
        first = next(records, Record(name))
        if is_conversation(first.data):
            yield from chain([first], records)
        else:
            listed = [first, *records]
            yield next((one for one in listed if one.fault), Record(name, [one.data for one in listed]))
    except (ijson.JSONError, RecursionError):
        yield Record(name, fault="it is cut off, or is not valid JSON in UTF-8 or UTF-16, so the rest was not read.")


def parsed(where: str, text: str, *, is_document: bool = False) -> Record:
    if not is_strict(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if not is_strict(line))
        return Record(f"{where}:{line}" if is_document else where, fault="it is not UTF-8 or UTF-16. Save it as UTF-8.")
    try:
        # Files that were joined end to end have a byte order mark on later lines too.
        return Record(where, loads(text.removeprefix("\ufeff")))
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}."
        return Record(f"{where}:{error.lineno}" if is_document else where, fault=fault)
    except RecursionError:
        return Record(where, fault="it is nested too deep to read.")


def lines_naming(log: Path, word: str) -> Iterator[Json]:
    """The lines of another log that hold ``word``; none if it is not there."""
    try:
        with log.open(encoding="utf-8", errors="replace") as text:
            found = (parsed("", line).data for line in text if word in line)
            yield from (line for line in found if isinstance(line, dict))
    except (OSError, ValueError):
        return


SQLITE_HEADER = b"SQLite format 3\0"


_BY_START = {
    "HTML or XML": re.compile(r"\s*<"),
    "a transcript in plain text": re.compile(r"\s*(user|human|system):", re.IGNORECASE),
    "plain text": re.compile(r"\s*[^\s\[{]"),
}


def not_json(start: bytes, text: str) -> str | None:
    """Say what a file with no line of JSON seems to be, from how it starts. ``None`` if it seems to be broken JSON."""
    import filetype  # Slow to import, and seldom needed.

    what = next((name for name, pattern in _BY_START.items() if pattern.match(text)), None)
    if what and (mime_type := filetype.guess_mime(start)):
        what = f"a file of type {mime_type}"
    return what and f"it is not valid JSON, and seems to be {what}."
