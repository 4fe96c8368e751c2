"""From a file as people have it to the conversations in it, one at a time."""

import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from store.database.session_files import SQLITE_HEADER, sessions_in
from store.files.recognising import HISTORY_KEYS
from store.model.values import is_strict, loads


class Found(msgspec.Struct):
    """A conversation, or one record of a file."""

    where: str
    data: Any = None
    fault: str | None = None
    id: str | None = None
    format: str | None = None
    places: list[str] = []
    """Where each message is, if they have lines of their own."""
    is_alone: bool = False


def conversations_in(path: Path, file: io.BufferedReader) -> Iterator[Found]:
    start = file.peek(len(SQLITE_HEADER))
    if start.startswith(SQLITE_HEADER):
        for id, items in sessions_in(path):
            rows = [_parsed(f"{path}, row {number}", text) for number, text in items]
            yield msgspec.structs.replace(_joined(f"{path}, session {id!r}", rows), id=id, format="openai-responses")
        return
    # Bytes that do not decode are kept, so that the error can name their line.
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    records = _records(path, text)
    leading = []
    for record in records:
        leading.append(record)
        if not record.fault:
            break
    if not leading:
        yield Found(str(path), fault="it is empty.")
    elif not _is_conversation(leading[-1].data):
        yield msgspec.structs.replace(_joined(str(path), [*leading, *records]), id=path.stem, is_alone=True)
    else:
        leading += islice(records, 1)
        yield from _one_each(path, chain(leading, records), len(leading) == 1)


def _one_each(path: Path, records: Iterator[Found], is_alone: bool) -> Iterator[Found]:
    for number, record in enumerate(records, 1):
        own = record.data.get("id") if isinstance(record.data, dict) else None
        if is_alone and (record.where == str(path) or path.suffix.lower() == ".json" or own is None):
            record.id = path.stem
        else:
            # The first keeps the stem, so that it is the same conversation when its file has grown.
            numbered = path.stem if number == 1 else f"{path.stem}-{number}"
            record.id = numbered if own is None or isinstance(own, (dict, list)) else str(own)
        if not record.fault and not _is_conversation(record.data):
            record.fault = "it is not a conversation, as the first line is."
        record.is_alone = is_alone
        yield record


def _is_conversation(data: Any) -> bool:
    if not isinstance(data, dict):
        return isinstance(data, list)
    is_item = "role" in data or ("type" in data and "messages" not in data)
    return not is_item and (any(key in data for key in HISTORY_KEYS) or isinstance(data.get("request"), dict))


def _joined(where: str, records: list[Found]) -> Found:
    """One message a record: a single broken one spoils the conversation."""
    broken = next((record for record in records if record.fault), None)
    return broken or Found(where, [record.data for record in records], places=[record.where for record in records])


def _records(path: Path, text: io.TextIOWrapper) -> Iterator[Found]:
    """The lines of JSON Lines. Of a JSON document: itself, or its items if those are conversations."""
    number, first = next(((number, line) for number, line in enumerate(text, 1) if line.strip()), (0, ""))
    if not first:
        return
    record, rest = _parsed(f"{path}:{number}", first), iter(text)
    if record.fault:
        others = list(rest)
        whole = _parsed(str(path), "".join(["\n" * (number - 1), first, *others]), is_document=True)
        second = next((line for line in others if line.strip()), "")
        is_lines = whole.fault and first.strip() not in "[{" and _parsed("", second).fault is None
        record, rest = (record, iter(others)) if is_lines else (whole, iter(()))
    if isinstance(record.data, list) and record.data and all(map(_is_conversation, record.data)):
        yield from (Found(f"{record.where}, item {at}", item) for at, item in enumerate(record.data, 1))
    else:
        yield record
    yield from (_parsed(f"{path}:{at}", line) for at, line in enumerate(rest, number + 1) if line.strip())


def _parsed(where: str, text: str, *, is_document: bool = False) -> Found:
    if not is_strict(text):
        line = next(number for number, line in enumerate(text.split("\n"), 1) if not is_strict(line))
        return Found(f"{where}:{line}" if is_document else where, fault="it is not UTF-8 or UTF-16. Save it as UTF-8.")
    try:
        # Files that were joined end to end have a byte order mark on later lines too.
        return Found(where, loads(text.removeprefix("\ufeff")))
    except json.JSONDecodeError as error:
        fault = f"it is not valid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}."
        return Found(f"{where}:{error.lineno}" if is_document else where, fault=fault)
    except RecursionError:
        return Found(where, fault="it is nested too deep to read.")
