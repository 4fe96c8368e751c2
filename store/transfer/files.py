"""From a file as people have it to the conversations in it, one at a time."""

import io
import json
import os
import re
import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias
from zipfile import BadZipFile, ZipFile, ZipInfo

from store.errors import InvalidArgument, InvalidMessage, StoreError
from store.formats.registry import readable
from store.transfer.records import SQLITE_HEADER, Record, not_json, parsed, records_in
from store.transfer.sources import histories
from store.transfer.sources.kinds import DOCUMENTS, LINES_TO_TELL, LOGS, Log, document_kind, log_kind, mark_failures
from store.transfer.transcript import Refusal, Transcript, Unreadable

Found: TypeAlias = Iterator[Transcript | Refusal]

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".zip")
_START = 512
_MESSAGE_NUMBER = re.compile(r"Message ([0-9]+) cannot be read")


def kinds() -> list[str]:
    """What ``format`` can be."""
    return list(dict.fromkeys([*readable, *(kind.name for kind in LOGS), *(kind.name for kind in DOCUMENTS)]))


def files_in(folder: Path) -> list[Path]:
    """The files at any depth that are worth trying. A log comes before those of its sub-agents.

    A folder that cannot be listed is given too, so that reading it reports why.
    """
    found: list[Path] = []
    for within, _, names in os.walk(folder, onerror=lambda error: found.append(Path(error.filename))):
        paths = (Path(within, name) for name in names)
        found.extend(path for path in paths if path.suffix.lower() in _SUFFIXES and _may_be_a_file(path))
    # Claude Code keeps a note beside each sub-agent's log, and macOS one beside each file that it copies.
    wanted = (path for path in found if not path.name.endswith(".meta.json") and not path.name.startswith("._"))
    return sorted(wanted, key=lambda path: (len(path.parts), path.name.startswith("agent-"), path))


def _may_be_a_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Reading it will say what is wrong.
        return True


def read_file(
    path: Path,
    *,
    format: str | None = None,
    errors: str | re.Pattern[str] | None = None,
    progress: Callable[[int], object] | None = None,
) -> Found:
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
        yield _refusal(str(path), error)
    except UnicodeError:
        yield Refusal(str(path), "its UTF-16 is damaged or cut short. Save it again.")
    except (BadZipFile, zlib.error, EOFError, NotImplementedError):
        yield Refusal(str(path), "it is a zip file that is damaged, cut short or packed in an unknown way.")
    except OSError as error:
        yield Refusal(str(path), f"it cannot be read: {error.strerror or error}.")


def _in_file(path: Path, file: io.BufferedReader, format: str | None) -> Found:
    start = file.peek(_START)
    if start.startswith(SQLITE_HEADER):
        for id, items in sessions_in(path):
            rows = (parsed(f"{path}, row {number}", text) for number, text in items)
            into = Transcript(id=id, kind="", where=f"{path}, session {id!r}")
            yield from _tried(into, partial(_read_messages, rows, format or "openai-responses"))
    elif start.startswith(ZIP_HEADERS):
        yield from _in_zip(path, ZipFile(file), format)
    else:
        yield from _in_json(path, file, start, format)


def _in_zip(path: Path, archive: ZipFile, format: str | None) -> Found:
    members = conversation_files(archive)
    others = Counter("other files in the zip" for one in archive.infolist() if not one.is_dir() and one not in members)
    for member in members:
        with archive.open(member) as file:
            start = file.read(_START)
            file.seek(0)
            for found in _in_json(Path(f"{path}/{member.filename}"), file, start, format):
                if isinstance(found, Transcript):
                    found.is_alone &= len(members) == 1
                    found.passed_over, others = found.passed_over + others, Counter()
                yield found


def _in_json(path: Path, file: IO[bytes], start: bytes, format: str | None) -> Found:
    records = records_in(str(path), file, start, _is_conversation)
    leading = []
    for record in records:
        leading.append(record)
        if not record.fault:
            break
    if not leading:
        raise Unreadable("it is empty.", is_foreign=True)
    first = leading[-1].data
    if leading[-1].fault and (reason := not_json(start, start.decode(json.detect_encoding(start), "replace"))):
        raise Unreadable(reason, is_foreign=True)
    leading += islice(records, 1 if _is_conversation(first) else LINES_TO_TELL)
    if len(leading) == 1 and isinstance(first, list) and log_kind(first):
        leading = [Record(f"{path}, item {at}", item) for at, item in enumerate(first, 1)]
    elif _is_conversation(first):
        yield from _one_each(path, chain(leading, records), len(leading) == 1, format)
        return
    into = Transcript(id=path.stem, kind="", where=str(path), is_alone=True)
    if log := log_kind([record.data for record in leading]):
        yield from _tried(into, partial(_read_log, log, chain(leading, records), path, format))
    else:
        yield from _tried(into, partial(_read_messages, chain(leading, records), format))


def _is_conversation(data: Any) -> bool:
    # An older session of Gemini CLI is a log of one line, although it has a list of messages.
    is_log = isinstance(data, dict) and log_kind([data])
    return not is_log and (document_kind(data) is not None or histories.is_history(data))


def _one_each(path: Path, records: Iterator[Record], is_alone: bool, format: str | None) -> Found:
    for number, record in enumerate(records, 1):
        own = record.data.get("id") if isinstance(record.data, dict) else None
        if is_alone and (record.where == str(path) or path.suffix.lower() == ".json" or own is None):
            id = path.stem
        else:
            # The first keeps the stem, so that it is the same conversation when its file has grown.
            numbered = path.stem if number == 1 else f"{path.stem}-{number}"
            id = numbered if own is None or isinstance(own, (dict, list)) else str(own)
        if record.fault or not _is_conversation(record.data):
            yield Refusal(record.where, record.fault or "it is not a conversation, as the first line is.")
        else:
            into = Transcript(id=id, kind="", where=record.where, is_alone=is_alone)
            yield from _tried(into, partial(_read_document, record.data, format))


def _read_document(data: Any, format: str | None, into: Transcript) -> list[Transcript]:
    kind = document_kind(data)
    if kind or (format and format not in readable):
        into.kind = _as_named(kind.name if kind else histories.seeming_format(data), format)
    if kind:
        kind.read(data, into)
    else:
        histories.read(data, into, format)
    return [into]


def _read_messages(records: Iterable[Record], format: str | None, into: Transcript) -> list[Transcript]:
    """One message a record."""
    whole = list(_whole(records, into))
    try:
        return _read_document([record.data for record in whole], format, into)
    except InvalidMessage as error:
        number = _MESSAGE_NUMBER.match(str(error))
        raise Unreadable(str(error), whole[int(number[1])].where if number else None) from None


def _read_log(log: Log, records: Iterable[Record], path: Path, format: str | None, into: Transcript) -> Found:
    into.kind, where = _as_named(log.name, format), None

    def lines() -> Iterator[Any]:
        nonlocal where
        for record in _whole(records, into):
            where = record.where
            if isinstance(record.data, dict):
                yield record.data
            else:
                into.pass_over("lines that are no objects")
        where = None

    try:
        found = [one for one in log.read(lines(), into, path) if isinstance(one, Refusal) or one.nodes]
    except InvalidMessage as error:
        raise Unreadable(f"a message cannot be read as {log.name}: {str(error).rstrip('.')}.", where) from None
    if not found:
        raise Unreadable(f"it is a log of {log.name} that holds no messages.", is_foreign=True)
    for one in found:
        if isinstance(one, Transcript):
            one.is_alone = len(found) == 1
        yield one


def _whole(records: Iterable[Record], into: Transcript) -> Iterator[Record]:
    """The records of one conversation. A broken one spoils it, unless it is the last and is still being written."""
    for record in records:
        if record.is_cut_off:
            into.pass_over("last lines that were cut off")
        elif record.fault:
            raise Unreadable(record.fault, record.where)
        else:
            yield record


def _as_named(kind: str, format: str | None) -> str:
    if format not in (None, kind):
        raise Unreadable(f"it seems to be {kind}, and not {format}. Check the format named.")
    return kind


def _tried(into: Transcript, read: Callable[[Transcript], Iterable[Transcript | Refusal]]) -> Found:
    try:
        yield from read(into)
    except StoreError as error:
        yield _refusal(into.where, error)
    except RecursionError:
        yield Refusal(into.where, "it is nested too deep to read.")


def _refusal(where: str, error: StoreError) -> Refusal:
    if isinstance(error, Unreadable):
        return Refusal(error.where or where, str(error), error.is_foreign)
    return Refusal(where, str(error))


ZIP_HEADERS = (b"PK\3\4", b"PK\5\6")
LARGEST_UNPACKED = 4 * 2**30
LARGEST_RATIO = 500
"""Real conversations unpack to about ten times their packed size, and deflate reaches a thousand."""
_ALWAYS_SAFE = 64 * 2**20
_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json")


def conversation_files(archive: ZipFile) -> list[ZipInfo]:
    """The sizes that a zip states can be trusted, since `zipfile` reads no further."""
    members = archive.infolist()
    found = [member for member in members if _CONVERSATIONS.fullmatch(PurePosixPath(member.filename).name)]
    if not found:
        raise Unreadable("it is a zip file with no conversations.json. Unpack it, and import that.", is_foreign=True)
    if any(member.flag_bits & 1 for member in found):
        raise Unreadable("it is a zip file with a password. Unpack it, and import that.")
    size, packed = sum(member.file_size for member in found), sum(member.compress_size for member in found)
    if size > min(LARGEST_UNPACKED, max(_ALWAYS_SAFE, LARGEST_RATIO * packed)):
        raise Unreadable(
            f"it would unpack to {size >> 20:,} MiB, and the limit is {LARGEST_UNPACKED >> 30} GiB or "
            f"{LARGEST_RATIO} times its packed size. If you trust it, unpack it and import that."
        )
    return sorted(found, key=lambda member: member.filename)


def _opened(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))


def has_checkpoints(path: Path) -> bool:
    """Whether it is a ``SqliteSaver``'s file. A pipe is none, and must not be read from."""
    if path.is_file():
        with suppress(sqlite3.Error), _opened(path) as connection:
            connection.execute("SELECT thread_id, checkpoint_ns, checkpoint FROM checkpoints LIMIT 0")
            return True
    return False


def sessions_in(path: Path) -> Iterator[tuple[str, list[tuple[int, str]]]]:
    """Each session's id, with the row id and the JSON of its items."""
    try:
        with _opened(path) as connection:
            rows = connection.execute("SELECT session_id, id, message_data FROM agent_messages ORDER BY session_id, id")
            for id, items in groupby(rows, lambda row: row[0]):
                yield str(id), [(number, str(text)) for _, number, text in items]
    except sqlite3.Error as error:
        if has_checkpoints(path):
            remedy = "Import it with the command, or with StoreSaver.import_sqlite"
            raise InvalidArgument(f"it holds LangGraph's checkpoints. {remedy}.") from error
        cause = str(error).partition(" with text ")[0]
        raise InvalidArgument(f"it is a SQLite file, but cannot be read as a SQLiteSession's: {cause}.") from error
