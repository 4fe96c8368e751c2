"""Finding the conversations in a file: opening a zip, a database or JSON, and choosing the reader for what it holds."""

import io
import os
import re
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import msgspec

from store.errors import InvalidMessage, StoreError
from store.formats.registry import readable
from store.model.json import Json, objects
from store.model.message import Message
from store.model.parts import ToolOutput, is_interim, judged_text, output_text, reads_as_failure
from store.model.results import Status
from store.model.steps import make_ref
from store.transfer.records import SQLITE_HEADER, JsonRecord, items_of, parse_record, records_in, why_not_json
from store.transfer.sources import (
    atif,
    chat_apps,
    claude_code,
    codex,
    editors,
    gemini_cli,
    histories,
    opencode,
    otel,
    sharegpt,
)
from store.transfer.transcript import Transcript, Unreadable

Conversations: TypeAlias = Iterator[Transcript | Unreadable]

LARGEST_UNPACKED = 4 * 2**30
LARGEST_RATIO = 500
"""Real conversations unpack to about ten times their packed size, and deflate reaches a thousand."""
_ALWAYS_SAFE = 64 * 2**20
_ZIP_HEADERS = (b"PK\3\4", b"PK\5\6")
_ZIPPED_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json")
_SUFFIXES = (".json", ".jsonl", ".ndjson", ".zip")
_BYTES_TO_TELL = 512
_LINES_TO_TELL = 20
"""A log is recognised if one of this many first lines is."""


class LogKind(msgspec.Struct, frozen=True):
    """A kind whose lines only make sense together."""

    name: str
    recognises: Callable[[Json], bool]
    read: Callable[[Iterable[Json], Transcript, Path], Sequence[Transcript | Unreadable]]
    """Fills the transcript that it is given, and returns it with any other conversations of the file."""


class DocumentKind(msgspec.Struct, frozen=True):
    """A kind in which one JSON value is one conversation. The fields mean what those of `LogKind` do."""

    name: str
    recognises: Callable[[Any], bool]
    read: Callable[[Any, Transcript], None]


# Qwen Code and iFlow come before Claude Code, since their lines also have its keys.
LOGS = (
    LogKind("qwen-code", gemini_cli.is_qwen_code, gemini_cli.read_qwen_code),
    LogKind("iflow", gemini_cli.is_iflow, gemini_cli.read_iflow),
    LogKind("claude-code", claude_code.recognises, claude_code.read),
    LogKind("codex-cli", codex.recognises, codex.read),
    LogKind("gemini-cli", gemini_cli.is_gemini_cli, gemini_cli.read_gemini_cli),
    LogKind("cursor", editors.is_cursor, editors.read_cursor),
    LogKind("opencode", opencode.recognises, opencode.read),
    LogKind("cline", editors.is_cline_task, editors.read_cline_task),
    LogKind("otel", otel.is_span, otel.read_spans),
)
DOCUMENTS = (
    DocumentKind("atif", atif.recognises, atif.read),
    DocumentKind("chatgpt", chat_apps.is_chatgpt, chat_apps.read_chatgpt),
    DocumentKind("claude-ai", chat_apps.is_claude_ai, chat_apps.read_claude_ai),
    DocumentKind("cline", editors.is_cline_session, editors.read_cline_session),
    DocumentKind("sharegpt", sharegpt.recognises, sharegpt.read),
    DocumentKind("otel", otel.is_messages, otel.read_messages),
)


def kind_names() -> list[str]:
    """The names of the formats of messages, and of the kinds of file."""
    return list(dict.fromkeys([*readable, *(kind.name for kind in LOGS), *(kind.name for kind in DOCUMENTS)]))


def _log_kind(lines: list[Any]) -> LogKind | None:
    leading = objects(lines[:_LINES_TO_TELL])
    return next((kind for kind in LOGS if any(map(kind.recognises, leading))), None)


def _document_kind(data: Any) -> DocumentKind | None:
    return next((kind for kind in DOCUMENTS if kind.recognises(data)), None)


def files_in(folder: Path) -> list[Path]:
    """The files at any depth that are worth trying. A log comes before those of its sub-agents.

    A folder that cannot be listed is returned too, so that reading it reports why.
    """
    candidates: list[Path] = []
    for parent, _, names in os.walk(folder, onerror=lambda error: candidates.append(Path(error.filename))):
        paths = (Path(parent, name) for name in names)
        candidates.extend(path for path in paths if path.suffix.lower() in _SUFFIXES and _may_be_a_file(path))
    # Claude Code keeps a note beside each sub-agent's log, and macOS one beside each file that it copies.
    wanted = (path for path in candidates if not path.name.endswith(".meta.json") and not path.name.startswith("._"))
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
    errors: re.Pattern[str] | None = None,
    progress: Callable[[int], object] | None = None,
) -> Conversations:
    """Each conversation in a file, or why it was not read.

    An output with no flag in which ``errors`` is found is a failure. ``progress`` is told how many bytes are read.
    """
    try:
        with path.open("rb") as file:
            for result in _guarded(str(path), _read_any(path, file, format)):
                for member in result.family() if isinstance(result, Transcript) else ():
                    if pattern := errors or member.failure_pattern:
                        _mark_failures(member, pattern)
                yield result
                if progress and not file.closed and file.seekable():
                    progress(file.tell())
    except UnicodeError:
        yield Unreadable("its UTF-16 is damaged or cut short. Save it again.", where=str(path))
    except (BadZipFile, zlib.error, EOFError, NotImplementedError):
        yield Unreadable("it is a zip file that is damaged, cut short or packed in an unknown way.", where=str(path))
    except OSError as error:
        yield os_failure(path, error)


def _mark_failures(transcript: Transcript, pattern: re.Pattern[str]) -> None:
    """Mark each call whose output the pattern judges otherwise than the store would."""
    nodes = transcript.nodes
    failed = {at: outputs for at, node in enumerate(nodes) if (outputs := _other_verdicts(node.message, pattern))}
    for at, row, _ in transcript.placed() if failed else ():
        calls = row.answers or {}
        nodes[at].statuses |= {make_ref(*calls[n]): status for n, status in failed.get(at, {}).items() if n in calls}


def _other_verdicts(message: Message, pattern: re.Pattern[str]) -> dict[int, Status]:
    """By the outputs' indexes among the message's parts."""
    verdicts: dict[int, Status] = {}
    for index, part in enumerate(message.content):
        if isinstance(part, ToolOutput) and part.is_error is None and not is_interim(part):
            has_failed = bool(pattern.search((type(part.output) is dict and judged_text(part)) or output_text(part)))
            if has_failed != reads_as_failure(part):
                verdicts[index] = "error" if has_failed else "ok"
    return verdicts


def os_failure(path: Path, error: OSError) -> Unreadable:
    return Unreadable(f"it cannot be read: {error.strerror or error}.", where=str(path))


def _guarded(where: str, results: Conversations) -> Conversations:
    """Yield a reader's error as its last result, so that the conversations after this one are still read."""
    try:
        yield from results
    except Unreadable as error:
        error.where = error.where or where
        yield error
    except StoreError as error:
        yield Unreadable(error.reason, where=where, argument=error.argument, advice=error.advice)
    except RecursionError:
        yield Unreadable("it is nested too deep to read.", where=where)


def _read_any(path: Path, file: io.BufferedReader, format: str | None) -> Conversations:
    start = file.peek(_BYTES_TO_TELL)
    if start.startswith(SQLITE_HEADER):
        yield from _read_sqlite_sessions(path, format)
    elif start.startswith(_ZIP_HEADERS):
        yield from _read_zip(path, ZipFile(file), format)
    else:
        yield from _read_json(path, file, start, format)


def _read_json(path: Path, file: IO[bytes], start: bytes, format: str | None) -> Conversations:
    """The first records tell whether each record is a conversation, a line of a tool's log, or a message."""
    records = records_in(str(path), file, start, is_conversation=_is_conversation)
    leading = []
    for record in records:
        leading.append(record)
        if not record.fault:
            break
    if not leading:
        raise Unreadable("it is empty.", is_foreign=True)
    if leading[-1].fault and (reason := why_not_json(start)):
        raise Unreadable(reason, is_foreign=True)
    first = leading[-1].data
    leading += islice(records, 1 if _is_conversation(first) else _LINES_TO_TELL)
    if len(leading) == 1 and isinstance(first, list) and _log_kind(first):  # A log that was saved as one list.
        leading = items_of(str(path), first)
    elif _is_conversation(first):
        yield from _read_documents(path, chain(leading, records), format, is_alone=len(leading) == 1)
        return
    into = Transcript(id=path.stem, where=str(path), is_alone=True)
    if kind := _log_kind([record.data for record in leading]):
        yield from _guarded(into.where, _read_log(kind, chain(leading, records), into, path, format))
    else:
        yield from _guarded(into.where, _read_messages(chain(leading, records), into, format))


def _is_conversation(data: Any) -> bool:
    # An older session of Gemini CLI is a log of one line, although it has a list of messages.
    is_log = isinstance(data, dict) and _log_kind([data])
    return not is_log and (_document_kind(data) is not None or histories.is_history(data))


def _read_documents(path: Path, records: Iterator[JsonRecord], format: str | None, *, is_alone: bool) -> Conversations:
    """Read a file in which each record is a conversation."""
    for number, record in enumerate(records, 1):
        if record.fault or not _is_conversation(record.data):
            yield Unreadable(record.fault or "it is not a conversation, as the first line is.", where=record.where)
            continue
        id = record.data.get("id") if isinstance(record.data, dict) else None
        is_whole_file = is_alone and (record.where == str(path) or path.suffix.lower() == ".json")
        if is_whole_file or id is None or isinstance(id, (dict, list)):
            # The first has no number, so that it is the same conversation when its file has grown.
            id = path.stem if number == 1 else f"{path.stem}-{number}"
        into = Transcript(id=str(id), where=record.where, is_alone=is_alone)
        yield from _guarded(into.where, _read_document(record.data, into, format))


def _read_document(data: Any, into: Transcript, format: str | None) -> Conversations:
    if kind := _document_kind(data):
        into.kind = _expected(kind.name, format)
        kind.read(data, into)
    else:
        if format and format not in readable:
            _expected(histories.seeming_format(data), format)
        histories.read(data, into, format)
    yield into


def _read_messages(records: Iterable[JsonRecord], into: Transcript, format: str | None) -> Conversations:
    """Read a file in which each record is a message."""
    messages = list(_intact(records, into))
    try:
        yield from _read_document([record.data for record in messages], into, format)
    except InvalidMessage as error:
        raise Unreadable(str(error), where="" if error.index is None else messages[error.index].where) from None


def _read_log(
    kind: LogKind, records: Iterable[JsonRecord], into: Transcript, path: Path, format: str | None
) -> Conversations:
    into.kind = _expected(kind.name, format)
    current_line = ""

    def lines() -> Iterator[Any]:
        nonlocal current_line
        for record in _intact(records, into):
            current_line = record.where
            if isinstance(record.data, dict):
                yield record.data
            else:
                into.pass_over("lines that are no objects")
        current_line = ""

    try:
        results = kind.read(lines(), into, path)
    except InvalidMessage as error:
        reason = f"a message cannot be read as {kind.name}: {str(error).rstrip('.')}."
        raise Unreadable(reason, where=current_line) from None
    if not (results := [result for result in results if isinstance(result, Unreadable) or result.nodes]):
        raise Unreadable(f"it is a log of {kind.name} that holds no messages.", is_foreign=True)
    for result in results:
        if isinstance(result, Transcript):
            result.is_alone = len(results) == 1
        yield result


def _intact(records: Iterable[JsonRecord], into: Transcript) -> Iterator[JsonRecord]:
    """The records of one conversation. A broken one spoils it, unless it is the last and is still being written."""
    for record in records:
        if record.is_cut_off:
            into.pass_over("last lines that were cut off")
        elif record.fault:
            raise Unreadable(record.fault, where=record.where)
        else:
            yield record


def _expected(kind: str, format: str | None) -> str:
    if format not in (None, kind):
        raise Unreadable(f"it seems to be {kind}, and not {format}. Check the format named.")
    return kind


def _read_zip(path: Path, archive: ZipFile, format: str | None) -> Conversations:
    """Read a data export of ChatGPT or Claude.ai. Nothing is unpacked to disk."""
    members = _conversation_members(archive)
    other_files = sum(not member.is_dir() for member in archive.infolist()) - len(members)
    for member in members:
        with archive.open(member) as file:
            start = file.read(_BYTES_TO_TELL)
            file.seek(0)
            for result in _read_json(Path(f"{path}/{member.filename}"), file, start, format):
                if isinstance(result, Transcript):
                    result.is_alone &= len(members) == 1
                    result.pass_over("other files in the zip", count=other_files)
                    other_files = 0
                yield result


def _conversation_members(archive: ZipFile) -> list[ZipInfo]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and _ZIPPED_CONVERSATIONS.fullmatch(PurePosixPath(member.filename).name)
    ]
    if not members:
        raise Unreadable("it is a zip file with no conversations.json. Unpack it, and import that.", is_foreign=True)
    if any(member.flag_bits & 1 for member in members):
        raise Unreadable("it is a zip file with a password. Unpack it, and import that.")
    # Python unpacks the other methods with no regard for the size that the zip states.
    if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
        raise Unreadable("it is a zip file that is not packed with deflate. Unpack it, and import that.")
    size, packed = sum(member.file_size for member in members), sum(member.compress_size for member in members)
    if size > min(LARGEST_UNPACKED, max(_ALWAYS_SAFE, LARGEST_RATIO * packed)):
        raise Unreadable(
            f"it would unpack to {size >> 20:,} MiB, and the limit is {LARGEST_UNPACKED >> 30} GiB or "
            f"{LARGEST_RATIO} times its packed size. If you trust it, unpack it and import that."
        )
    return sorted(members, key=lambda member: member.filename)


def _read_sqlite_sessions(path: Path, format: str | None) -> Conversations:
    """Read opencode's database, or the file of the OpenAI Agents SDK's ``SQLiteSession``."""
    try:
        with _read_only(path) as connection:
            connection.row_factory = sqlite3.Row

            def query(statement: str, *parameters: str) -> Iterator[dict[str, Any]]:
                return map(dict, connection.execute(statement, parameters))

            tables = {row["name"] for row in query("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if opencode.is_database(tables):
                _expected("opencode", format)
                yield from opencode.read_database(query, tables, path)
                return
            rows = connection.execute("SELECT session_id, id, message_data FROM agent_messages ORDER BY session_id, id")
            for id, items in groupby(rows, lambda row: str(row[0])):
                records = [parse_record(f"{path}, row {number}", str(text)) for _, number, text in items]
                into = Transcript(id=id, where=f"{path}, session {id!r}")
                yield from _guarded(into.where, _read_messages(records, into, format or "openai-responses"))
    except sqlite3.Error as error:
        if has_checkpoints(path):
            remedy = "Import it with the command, or with StoreSaver.import_sqlite."
            raise Unreadable(f"it holds LangGraph's checkpoints. {remedy}") from None
        cause = str(error).partition(" with text ")[0]  # The rest quotes a message.
        reason = f"it is a SQLite file, but cannot be read as a SQLiteSession's or opencode's: {cause}."
        raise Unreadable(reason) from None


def has_checkpoints(path: Path) -> bool:
    """Whether it is the file of LangGraph's ``SqliteSaver``. A pipe is not looked at, since that would consume it."""
    if path.is_file():
        with suppress(sqlite3.Error), _read_only(path) as connection:
            connection.execute("SELECT thread_id, checkpoint_ns, checkpoint FROM checkpoints LIMIT 0")
            return True
    return False


def _read_only(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))
