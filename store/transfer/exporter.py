"""Exporting: choosing the conversations, and reading each for its writer.

A family is a conversation with its children at any depth. Each is read in one snapshot, and a page at a time.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, TypeAlias

from store.database.session import Mode, Session
from store.errors import Conflict, InvalidArgument
from store.formats.registry import FormatName, read, writable
from store.log import files, records, rows, state
from store.log.conversations import family_of, ids_after, ids_of_owner, read_head, read_info, stored_info
from store.log.messages import entries_on
from store.log.reports import call_links
from store.log.state import Values
from store.log.transaction import Scope, Shared
from store.log.windows import read_outline
from store.model import arguments
from store.model.arguments import END
from store.model.json import Json, plain
from store.model.owners import EVERYONE, Reach, name_in, reaches
from store.model.results import ConversationInfo, as_microseconds
from store.transfer import writers
from store.transfer.archive import ArchiveWriter
from store.transfer.output import File, Write, exact_json, strict_json, write_lines, written_to
from store.transfer.transcript import IMPORTED_TOOLS
from store.transfer.writers import MessagePage, PagedConversation

ExportFormat: TypeAlias = FormatName | Literal["archive", "atif", "fine-tuning"]
_IDS_PER_QUERY = 500


class Choice:
    """What to export. A filter that is ``None`` matches everything.

    A child goes where its parent goes, unless ``ids`` names it.
    """

    def __init__(self, *, owner: Reach, ids: Any, since: Any, until: Any, metadata: Any, children: Any) -> None:
        if ids is not None and (isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable)):
            raise InvalidArgument(
                f"ids must be a list of conversations' ids, not a value of type {type(ids).__name__}."
            )
        if metadata is not None and not isinstance(metadata, Mapping):
            raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
        self.owner = owner
        self.ids = None if ids is None else list(dict.fromkeys(arguments.name(id, "The conversation id") for id in ids))
        self.since = None if since is None else arguments.moment(since, "since")
        self.until = None if until is None else arguments.moment(until, "until")
        self.metadata: Json = plain(metadata, "metadata")[0] or {}
        self.children = arguments.flag(children, "children")
        self.is_everything = ids is None and since is None and until is None and not metadata


def export_formats() -> list[str]:
    """The names that `Store.export` takes as ``format``."""
    return ["archive", "atif", "fine-tuning", *writable]


def export(shared: Shared, file: File, format: ExportFormat, choice: Choice) -> int:
    if not isinstance(format, str) or format not in export_formats():
        raise InvalidArgument(f"No format {format!r} can be exported. Use one of {', '.join(export_formats())}.")
    with written_to(file) as out:
        if format == "archive":
            return _write_archive(shared, choice, out)
        with closing(chosen(shared, choice)) as families:
            return sum(_write_family(session, family, format, out) for session, family in families)


def _write_family(session: Session, family: list[ConversationInfo], format: Any, out: Write) -> int:
    """Returns how many conversations were written."""
    children: dict[str | None, list[ConversationInfo]] = defaultdict(list)
    for info in family:
        children[info.parent].append(info)
    if format == "atif":
        write_lines(writers.trajectories(_paged(session, family[0], children)), out, strict_json)
        return sum(info.messages > 0 for info in family)
    conversations = (_paged(session, info, children) for info in family)
    if format == "fine-tuning":
        return write_lines(filter(None, map(writers.fine_tuning_example, conversations)), out, strict_json)
    if format == "ui-message":
        return write_lines(map(writers.ui_history, conversations), out, strict_json)
    if format == "anda":
        return write_lines(map(writers.anda_history, conversations), out, exact_json)
    return write_lines((writers.history(conversation, format) for conversation in conversations), out, exact_json)


def _paged(
    session: Session, info: ConversationInfo, children: Mapping[str | None, list[ConversationInfo]]
) -> PagedConversation:
    system = tools = None
    for _, record in records.newest(session, info.id, 0, END, 1):
        system, tools = (records.prompt(session, info.id, digest) for digest in (record.system, record.tools))
    tools = tools or Values(session, info.id).get(*IMPORTED_TOOLS, [])
    return PagedConversation(
        info,
        _pages(session, info.id),
        None if system is None else read("anda", system),
        tools if isinstance(tools, list) else [],
        lambda: outline.summary if (outline := read_outline(session, info.id)) else None,
        lambda: [_paged(session, child, children) for child in children.get(info.id, ())],
    )


def _pages(session: Session, id: str) -> Iterator[MessagePage]:
    head = read_head(session, id)
    page, start, last_output = MessagePage([], {}), 0, 0
    while head and start < head.next_position:
        stop = rows.page_end(session, id, start, head.next_position)
        entries, calls = entries_on(session, head, start, stop), call_links(session, id, 0, start, stop)
        now = read_head(session, id)
        if now is None or (now.history_mark, now.next_position) != (head.history_mark, head.next_position):
            raise _changed(id)
        for entry in entries:
            # A page may end only before a reply or a user's message, and where no earlier call has its output to come.
            last = page.entries[-1].message if page.entries else None
            is_in_a_reply = last and last.role == entry.message.role == "assistant" and last.stop_reason is None
            is_full = last and page.entries[0].position < start and last.role != "system"
            if is_full and entry.position > last_output and not is_in_a_reply:
                yield page
                page = MessagePage([], {})
            page.entries.append(entry)
            for index in range(len(entry.message.content)):
                if call := calls.get((entry.position, index)):
                    page.calls[entry.position, index] = call
                    last_output = max(last_output, call.output[0] if call.output else 0)
        start = stop
    if page.entries:
        yield page


def _changed(id: str) -> Conflict:
    """It can happen in the caller's own transaction, which need not be a snapshot."""
    return Conflict(f"Conversation {id!r} changed while it was being exported. Try again.")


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
                Scope(shared, id, choice.owner, create=False).head(session)
            named = set(choice.ids)
            ids = [id for id in choice.ids if not (choice.children and named.intersection(_ancestors(session, id)))]
        yield from ids
    elif isinstance(choice.owner, str):
        with database.session() as session:
            ids = ids_of_owner(session, choice.owner)
        yield from ids
    else:
        ids = [""]
        while ids:
            with database.session() as session:
                ids = ids_after(session, ids[-1], _IDS_PER_QUERY)
            yield from ids


def _ancestors(session: Session, id: str) -> list[str]:
    lineage = [id]
    while (info := stored_info(session, lineage[-1])) and info.parent and info.parent not in lineage:
        lineage.append(info.parent)
    return lineage[1:]


def _family(session: Session, id: str, choice: Choice) -> list[ConversationInfo]:
    head, info = read_head(session, id), read_info(session, id)
    if head is None or info is None or not reaches(choice.owner, info.owner):
        return []
    if choice.ids is None and info.parent is not None:
        parent = read_head(session, info.parent)
        if parent is not None and parent.owner == info.owner:
            return []
    metadata = info.metadata or {}
    if any(key not in metadata or metadata[key] != value for key, value in choice.metadata.items()):
        return []
    descendants = (read_info(session, member.id) for member in family_of(session, head)[1:])
    family = [member for member in (info, *descendants) if member and member.owner == info.owner]
    changed = max(as_microseconds(member.updated_at) for member in family if member.updated_at)
    if (choice.since is not None and changed < choice.since) or (choice.until is not None and changed >= choice.until):
        return []
    return family if choice.children else family[:1]


def _write_archive(shared: Shared, choice: Choice, out: Write) -> int:
    with shared.database.session() as session:
        owners = state.owners(session) if choice.owner is EVERYONE else [choice.owner] if choice.owner else []
    archive, count, written = ArchiveWriter(out), 0, set[str]()
    with closing(chosen(shared, choice)) as families:
        for session, family in families:
            for info in family:
                count += _write_conversation(session, info.id, archive, written)
    for owner in owners if choice.is_everything else ():
        with shared.database.session(Mode.SNAPSHOT) as session:
            if Values(session, owner, of_owner=True).namespaces():
                archive.section("owner", {"owner": owner}, rows.rows_of_owner(session, owner))
    with shared.database.session(Mode.SNAPSHOT) as session:
        for payer in rows.owners_of_orphans(session, name_in(choice.owner)) if choice.is_everything else ():
            archive.section("requests", {"owner": payer}, rows.orphans_of(session, payer))
    archive.end()
    return count


def _write_conversation(session: Session, id: str, archive: ArchiveWriter, written: set[str]) -> int:
    """``written`` has the files that are in the archive already."""
    head = read_head(session, id)
    if (about := rows.conversation(session, id)) is None:
        return 0

    def archived() -> Iterator[rows.ArchivedRow]:
        yield from rows.rows_of_conversation(session, id)
        yield from rows.requests_of(session, id)
        if read_head(session, id) != head:
            raise _changed(id)

    if new := files.holding(session, id).named - written:
        archive.section("files", {}, rows.rows_of_files(session, sorted(new)))
        written |= new
    archive.section("conversation", about, archived())
    return 1
