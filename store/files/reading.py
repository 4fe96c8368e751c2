"""From a file as people have it to the conversations in it, one at a time."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from store.database.session_files import SQLITE_HEADER, sessions_in
from store.errors import InvalidArgument, StoreError
from store.files import histories
from store.files.failures import mark_failures
from store.files.records import Record, Unreadable, parsed, records_in, whole
from store.files.transcript import Refusal, Transcript
from store.formats.registry import readable

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".zip")


def kinds() -> list[str]:
    """What ``format`` can be."""
    return list(readable)


def files_in(folder: Path) -> list[Path]:
    """The files at any depth that are worth trying. A log comes before those of its sub-agents."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES and path.is_file())
    return sorted(found, key=lambda path: (len(path.parts), path.name.startswith("agent-"), path))


def read_file(
    path: Path,
    *,
    format: str | None = None,
    errors: str | re.Pattern[str] | None = None,
    progress: Callable[[int], object] | None = None,
) -> Iterator[Transcript | Refusal]:
    """Each conversation in a file, or why it was not read. Only a bad argument raises.

    An output with no flag in which ``errors`` is found is a failure. ``progress`` is told how many bytes are read.
    """
    if format is not None and format not in kinds():
        raise InvalidArgument(f"There is no format {format!r}. Use one of {', '.join(kinds())}.")
    try:
        pattern = None if errors is None else re.compile(errors)
    except re.error as error:
        raise InvalidArgument(f"errors is not a regular expression: {error}.") from None
    try:
        with path.open("rb") as file:
            for found in _in_file(path, file, format):
                if isinstance(found, Transcript):
                    mark_failures(found, pattern)
                yield found
                if progress and not file.closed and file.seekable():
                    progress(file.tell())
    except InvalidArgument as error:
        yield Refusal(str(path), str(error))
    except UnicodeError:
        yield Refusal(str(path), "its UTF-16 is damaged or cut short. Save it again.")
    except OSError as error:
        yield Refusal(str(path), f"it cannot be read: {error.strerror}.")


def _in_file(path: Path, file: io.BufferedReader, format: str | None) -> Iterator[Transcript | Refusal]:
    if file.peek(len(SQLITE_HEADER)).startswith(SQLITE_HEADER):
        for id, items in sessions_in(path):
            rows = (parsed(f"{path}, row {number}", text) for number, text in items)
            into = Transcript(id=id, kind="", where=f"{path}, session {id!r}")
            yield _filled(into, partial(_read_lines, rows, format or "openai-responses"))
        return
    records = records_in(str(path), file, histories.is_history)
    leading = []
    for record in records:
        leading.append(record)
        if not record.fault:
            break
    if not leading:
        yield Refusal(str(path), "it is empty.", is_foreign=True)
    elif not histories.is_history(leading[-1].data):
        into = Transcript(id=path.stem, kind="", where=str(path), is_alone=True)
        yield _filled(into, partial(_read_lines, chain(leading, records), format))
    else:
        leading += islice(records, 1)
        yield from _one_each(path, chain(leading, records), len(leading) == 1, format)


def _read_lines(records: Iterator[Record], format: str | None, into: Transcript) -> None:
    histories.read_lines(list(whole(records)), into, format)


def _one_each(
    path: Path, records: Iterator[Record], is_alone: bool, format: str | None
) -> Iterator[Transcript | Refusal]:
    for number, record in enumerate(records, 1):
        own = record.data.get("id") if isinstance(record.data, dict) else None
        if is_alone and (record.where == str(path) or path.suffix.lower() == ".json" or own is None):
            id = path.stem
        else:
            # The first keeps the stem, so that it is the same conversation when its file has grown.
            numbered = path.stem if number == 1 else f"{path.stem}-{number}"
            id = numbered if own is None or isinstance(own, (dict, list)) else str(own)
        if record.fault or not histories.is_history(record.data):
            yield Refusal(record.where, record.fault or "it is not a conversation, as the first line is.")
        else:
            into = Transcript(id=id, kind="", where=record.where, is_alone=is_alone)
            yield _filled(into, partial(histories.read, record.data, format=format))


def _filled(into: Transcript, read: Callable[[Transcript], None]) -> Transcript | Refusal:
    try:
        read(into)
    except Unreadable as error:
        return Refusal(error.where or into.where, str(error), error.is_foreign)
    except StoreError as error:
        return Refusal(into.where, str(error))
    return into
