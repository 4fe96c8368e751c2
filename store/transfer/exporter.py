"""Writing conversations to a file. Each family is read in one snapshot, and a page at a time."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, TypeAlias

import msgspec

from store.database import archiving, conversations, families, migrating, scanning, state, windows
from store.database.branches import END
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.entries import entries_on
from store.database.session import Session
from store.database.state import Values
from store.errors import Conflict, DatabaseError, InvalidArgument
from store.formats.registry import FormatName, read, writable
from store.model.json import loads, plain
from store.model.results import ConversationInfo, as_microseconds
from store.repository import arguments
from store.repository.children import with_call
from store.repository.scope import Scope, Shared
from store.transfer import writers
from store.transfer.archive import ArchiveWriter
from store.transfer.output import File, Write, written_to
from store.transfer.transcript import IMPORTED_TOOLS
from store.transfer.writers import Call, Page, Source

ExportFormat: TypeAlias = FormatName | Literal["archive", "atif", "fine-tuning"]


class Choice(msgspec.Struct, frozen=True):
    """``None`` matches everything. A child goes where its parent goes, unless ``ids`` names it."""

    owner: str | None
    ids: list[str] | None
    since: int | None
    until: int | None
    metadata: dict[str, Any] | None
    children: bool

    def is_everything(self) -> bool:
        """Of its owner, if it has one."""
        return self.ids is None and self.since is None and self.until is None and not self.metadata


def choice_of(owner: Any, ids: Any, since: Any, until: Any, metadata: Any, children: Any) -> Choice:
    if ids is not None and (isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable)):
        raise InvalidArgument(f"ids must be a list of conversations' ids, not a value of type {type(ids).__name__}.")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
    return Choice(
        arguments.owner_of(owner),
        None if ids is None else list(dict.fromkeys(arguments.name(id, "The conversation id") for id in ids)),
        None if since is None else arguments.moment(since, "since"),
        None if until is None else arguments.moment(until, "until"),
        plain(metadata, "metadata")[0],
        arguments.flag(children, "children"),
    )


def export_formats() -> list[str]:
    """The names that `Store.export` takes as ``format``."""
    return ["archive", "atif", "fine-tuning", *writable]


def export(shared: Shared, file: File, format: ExportFormat, choice: Choice) -> int:
    if not isinstance(format, str) or format not in export_formats():
        raise InvalidArgument(f"No format {format!r} can be exported. Use one of {', '.join(export_formats())}.")
    with written_to(file) as out:
        if format == "archive":
            return write_archive(shared, choice, out)
        with closing(chosen(shared, choice)) as families:
            return sum(_write(session, family, format, out) for session, family in families)


def _write(session: Session, family: list[ConversationInfo], format: Any, out: Write) -> int:
    if format == "atif":
        return writers.write_atif(_source(session, family[0], family), out)
    count = 0
    for info in family:
        source = _source(session, info, family)
        if format == "fine-tuning":
            count += writers.write_example(source, out)
        elif format == "ui-message":
            count += writers.write_ui_messages(source, out)
        elif format == "anda":
            outline = conversations.outline(session, info.id)
            count += writers.write_anda(source, outline.summary if outline else None, out)
        else:
            count += writers.write_history(source, format, out)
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


_PAGE = 500


def chosen(shared: Shared, choice: Choice) -> Generator[tuple[Session, list[ConversationInfo]], None, None]:
    """Each family, parents first, with the snapshot in which it was chosen. Close this to end the last snapshot."""
    for id in _candidates(shared, choice):
        with shared.database.session(Mode.SNAPSHOT) as session:
            if family := _family(session, id, choice):
                yield session, family


def _candidates(shared: Shared, choice: Choice) -> Iterator[str]:
    database = shared.database
    if choice.ids is not None:
        # All are checked before the first is written, since a stream cannot be taken back.
        with database.session() as session:
            for id in choice.ids:
                Scope(shared, id, choice.owner, False).permitted(conversations.head(session, id))
            named = set(choice.ids)
            ids = [id for id in choice.ids if not (choice.children and named.intersection(_ancestors(session, id)))]
        yield from ids
    elif choice.owner is not None:
        with database.session() as session:
            ids = scanning.owned_ids(session, choice.owner)
        yield from ids
    else:
        ids = [""]
        while ids:
            with database.session() as session:
                ids = conversations.ids(session, ids[-1], _PAGE)
            yield from ids


def _ancestors(session: Session, id: str) -> list[str]:
    line = [id]
    while (info := conversations.info(session, line[-1])) and info.parent and info.parent not in line:
        line.append(info.parent)
    return line[1:]


def _family(session: Session, id: str, choice: Choice) -> list[ConversationInfo]:
    head, info = conversations.head(session, id), conversations.info(session, id)
    if head is None or info is None or choice.owner not in (None, info.owner):
        return []
    if choice.ids is None and info.parent is not None:
        parent = conversations.head(session, info.parent)
        if parent is not None and parent.owner == info.owner:
            return []
    has = info.metadata or {}
    if any(key not in has or has[key] != value for key, value in (choice.metadata or {}).items()):
        return []
    below = (conversations.info(session, one.id) for one in families.family_of(session, head)[1:])
    family = [with_call(session, one) for one in (info, *below) if one and one.owner == info.owner]
    changed = max(as_microseconds(one.updated_at) for one in family if one.updated_at)
    if (choice.since is not None and changed < choice.since) or (choice.until is not None and changed >= choice.until):
        return []
    return family if choice.children else family[:1]


def write_archive(shared: Shared, choice: Choice, out: Write) -> int:
    with shared.database.session() as session:
        if migrating.is_ahead(session):
            raise DatabaseError(
                f"A newer release has added to {shared.database.name}, and an archive from this one would lack that. "
                "Upgrade transcript-store."
            )
        owners = state.owners(session) if choice.owner is None else [choice.owner]
    archive, count = ArchiveWriter(out), 0
    with closing(chosen(shared, choice)) as families:
        for session, family in families:
            for info in family:
                count += _write_conversation(session, info.id, archive)
    for owner in owners if choice.is_everything() else ():
        with shared.database.session(Mode.SNAPSHOT) as session:
            if state.has_any(session, owner):
                archive.section("owner", {"owner": owner}, archiving.rows_of_owner(session, owner))
    archive.end()
    return count


def _write_conversation(session: Session, id: str, archive: ArchiveWriter) -> int:
    head = conversations.head(session, id)
    if (about := archiving.conversation(session, id)) is None:
        return 0

    def rows() -> Iterator[archiving.ArchivedRow]:
        yield from archiving.rows_of_conversation(session, id)
        if conversations.head(session, id) != head:  # A host's transaction need not be a snapshot.
            raise Conflict(f"Conversation {id!r} changed while it was being exported. Try again.")

    archive.section("conversation", about, rows())
    return 1
