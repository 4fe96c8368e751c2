"""From a file as people save it to the JSON values in it."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from store.errors import InvalidArgument
from store.model.values import is_strict, loads


class Unreadable(InvalidArgument):
    """Ends the reading of one conversation, and becomes its `Refusal`."""

    def __init__(self, reason: str, where: str | None = None, *, is_foreign: bool = False) -> None:
        super().__init__(reason)
        self.where, self.is_foreign = where, is_foreign


class Record(msgspec.Struct):
    """A line of JSON Lines, a whole JSON document, or an item of one."""

    where: str
    data: Any = None
    fault: str | None = None


def records_in(name: str, file: io.BufferedReader, is_conversation: Callable[[Any], bool]) -> Iterator[Record]:
    """The lines of JSON Lines. Of a JSON document: itself, or its items if those are conversations."""
    # Bytes that do not decode are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")
    number, first = next(((number, line) for number, line in enumerate(text, 1) if line.strip()), (0, ""))
    if not first:
        return
    record, rest = parsed(f"{name}:{number}", first), iter(text)
    if record.fault:
        others = list(rest)
        whole = parsed(name, "".join(["\n" * (number - 1), first, *others]), is_document=True)
        second = next((line for line in others if line.strip()), "")
        is_lines = whole.fault and first.strip() not in "[{" and parsed("", second).fault is None
        record, rest = (record, iter(others)) if is_lines else (whole, iter(()))
    if isinstance(record.data, list) and record.data and all(map(is_conversation, record.data)):
        yield from (Record(f"{record.where}, item {at}", item) for at, item in enumerate(record.data, 1))
    else:
        yield record
    yield from (parsed(f"{name}:{at}", line) for at, line in enumerate(rest, number + 1) if line.strip())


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


def whole(records: Iterable[Record]) -> Iterator[Record]:
    """The records of one conversation, which a single broken one spoils."""
    for record in records:
        if record.fault:
            raise Unreadable(record.fault, record.where)
        yield record
