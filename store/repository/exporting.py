"""Writing conversations to a file. Each family is read in one snapshot, and a page at a time."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal, TypeAlias

from store.database import conversations, scanning, windows
from store.database.branches import END
from store.database.conversations import Head
from store.database.entries import entries_on
from store.database.session import Session
from store.database.state import Values
from store.errors import Conflict, InvalidArgument
from store.files.writing import atif, fine_tuning, histories
from store.files.writing.output import File, Write, written_to
from store.files.writing.source import Call, Page, Source
from store.formats.converting import read
from store.formats.registry import FormatName, writable
from store.model.json import loads
from store.model.results import ConversationInfo
from store.repository.archiving import write_archive
from store.repository.choosing import Choice, chosen
from store.repository.scope import Shared
from store.repository.transcripts import IMPORTED_TOOLS

ExportFormat: TypeAlias = FormatName | Literal["archive", "atif", "fine-tuning"]
FILE_FORMATS = ("archive", "atif", "fine-tuning")


def export(shared: Shared, file: File, format: ExportFormat, choice: Choice) -> int:
    if not isinstance(format, str) or format not in (*FILE_FORMATS, *writable):
        raise InvalidArgument(
            f"No format {format!r} can be exported. Use one of {', '.join([*FILE_FORMATS, *writable])}."
        )
    with written_to(file) as out:
        if format == "archive":
            return write_archive(shared, choice, out)
        with closing(chosen(shared, choice)) as families:
            return sum(_write(session, family, format, out) for session, family in families)


def _write(session: Session, family: list[ConversationInfo], format: Any, out: Write) -> int:
    if format == "atif":
        return atif.write(_source(session, family[0], family), out)
    count = 0
    for info in family:
        source = _source(session, info, family)
        if format == "fine-tuning":
            count += fine_tuning.write(source, out)
        elif format == "ui-message":
            count += histories.write_ui_messages(source, out)
        elif format == "anda":
            outline = conversations.outline(session, info.id)
            count += histories.write_anda(source, outline.summary if outline else None, out)
        else:
            count += histories.write(source, format, out)
    return count


def _source(session: Session, info: ConversationInfo, family: list[ConversationInfo]) -> Source:
    system = tools = None
    for _, record in windows.records(session, info.id, 0, END, 1):
        bodies = (digest and windows.prompt(session, info.id, digest) for digest in (record.system, record.tools))
        system, tools = (loads(body) if body else None for body in bodies)
    tools = tools or Values(session, info.id).get(*IMPORTED_TOOLS, [])
    return Source(
        info,
        _pages(session, info.id),
        None if system is None else read("anda", system),
        tools if isinstance(tools, list) else [],
        lambda: [_source(session, one, family) for one in family if one.parent == info.id],
    )


def _pages(session: Session, id: str) -> Iterator[Page]:
    head = conversations.head(session, id)
    page, start, reach = Page([], {}), 0, 0
    while head and start < head.next_position:
        stop = scanning.page_end(session, id, start, head.next_position)
        found = scanning.calls(session, id, start, stop)
        calls = {(at, index): Call(status, None if to is None else (to, part)) for at, index, status, to, part in found}
        entries = entries_on(session, head, 0, start, stop)
        _must_be_unchanged(session, head)
        for entry in entries:
            # A page may end only before a reply or a user's message, and where no earlier call has its output to come.
            last = page.entries[-1].message if page.entries else None
            is_in_a_reply = last and last.role == entry.message.role == "assistant" and last.stop_reason is None
            is_full = last and page.entries[0].position < start and last.role != "system"
            if is_full and entry.position > reach and not is_in_a_reply:
                yield page
                page = Page([], {})
            page.entries.append(entry)
            for index in range(len(entry.message.content)):
                if call := calls.get((entry.position, index)):
                    page.calls[entry.position, index] = call
                    reach = max(reach, call.output[0] if call.output else 0)
        start = stop
    if page.entries:
        yield page


def _must_be_unchanged(session: Session, head: Head) -> None:
    """A host's transaction need not be a snapshot."""
    now = conversations.head(session, head.id)
    if now is None or (now.history_mark, now.next_position) != (head.history_mark, head.next_position):
        raise Conflict(f"Conversation {head.id!r} changed while it was being exported. Try again.")
