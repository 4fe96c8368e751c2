"""The archive: a store's rows as JSON Lines with checksums, and restoring a store from one.

After a first line with the version come the sections, each a conversation, the files that the next conversation is the
first to name, an owner's state, or the requests of an owner's deleted conversations. A section has an object that opens
it, a list ``[table, columns]`` for each row, and an object with the SHA-256 of all lines so far. One more ends it all.
What a release has written must be read by every later one, so nothing here may change its meaning.
"""

import hashlib
import io
import json
import uuid
from collections.abc import Iterator
from itertools import islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from store.database.encoding import NewFile
from store.database.schema import ConversationRecord
from store.database.session import Mode, Session
from store.errors import Conflict, InvalidArgument, NotOwner
from store.log import files, requests, rows, terms
from store.log.conversations import child_id, lock_head
from store.log.conversion import convert
from store.log.state import StateValue, Values, checked_names
from store.log.transaction import Shared
from store.model import arguments
from store.model.json import Json
from store.transfer.output import Write, escape_controls
from store.transfer.transcript import Imported

VERSION = 2
"""1 holds the rows of format 2.0, and 2 those of 3.0."""
_NAME = "transcript-store-archive"
_REQUESTS_AT_ONCE = 5_000
_KINDS = ("conversation", "owner", "requests", "files")
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class Damaged(InvalidArgument):
    """Nothing more can be read from the archive."""


class Section(NamedTuple):
    kind: str
    about: Json
    """The conversation's own row, or the owner's name."""
    rows: Iterator[tuple[str, Json]]
    """Raises `Damaged` after the last row if the section does not match its checksum."""
    version: int


class ArchiveWriter:
    def __init__(self, out: Write) -> None:
        self._out, self._hash = out, hashlib.sha256()
        self._line({_NAME: VERSION})

    def section(self, kind: str, about: Json, rows: Iterator[tuple[str, Json]]) -> None:
        self._line({kind: about})
        for row in rows:
            self._line(row)
        self._line({"sha256": self._hash.hexdigest()})

    def end(self) -> None:
        self._line({"end": self._hash.hexdigest()})

    def _line(self, value: Any) -> None:
        line = escape_controls(_encode(value))
        self._hash.update(line)
        self._out(line + b"\n")


def is_archive(path: Path) -> bool:
    """A pipe never counts as one, since looking at its first bytes would consume them."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return start.decode(json.detect_encoding(start), "replace").lstrip().startswith(f'{{"{_NAME}"')


class ArchiveReader:
    def __init__(self, file: io.BufferedReader) -> None:
        # The checksums leave out the encoding and the line ends, which a shell may have changed.
        self._text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
        self._hash, self._digest, self._line_number = hashlib.sha256(), "", 0

    def sections(self) -> Iterator[Section]:
        first = self._next()
        if not isinstance(first, dict) or type(first.get(_NAME)) is not int:
            raise Damaged("it is not an archive. Check the format named.")
        if first[_NAME] > VERSION:
            raise Damaged("a newer release wrote this archive. Upgrade transcript-store.")
        while (opening := self._next()) != {"end": self._digest}:
            kind = next((kind for kind in _KINDS if isinstance(opening, dict) and kind in opening), None)
            if kind is None or not isinstance(opening[kind], dict):
                raise self._damaged()
            rows = self._rows()
            yield Section(kind, opening[kind], rows, first[_NAME])
            for _ in rows:  # Read the rows that the caller skipped, since the checksums cover them too.
                pass
        if self._line():
            raise self._damaged()

    def _rows(self) -> Iterator[tuple[str, Json]]:
        while type(row := self._next()) is list:
            if len(row) != 2 or type(row[0]) is not str or type(row[1]) is not dict:
                raise self._damaged()
            yield row[0], row[1]
        if row != {"sha256": self._digest}:
            raise self._damaged()

    def _next(self) -> Any:
        if not (line := self._line()):
            raise Damaged("the archive is cut short. Copy or export it again.")
        if line[:1] == b"{":
            self._digest = self._hash.hexdigest()  # If this line is a checksum, it covers the lines before it.
        self._hash.update(line)
        try:
            return _decode(line)
        except (ValueError, RecursionError):
            raise self._damaged() from None

    def _line(self) -> bytes:
        try:
            for line in self._text:
                self._line_number += 1
                if not line.isspace():
                    return line.strip().encode()
        except UnicodeError:
            raise self._damaged() from None
        return b""

    def _damaged(self) -> Damaged:
        return Damaged(f"the archive is damaged or cut short near line {self._line_number:,}. Copy or export it again.")


class Restorer:
    """Takes the sections of one archive in order. Each is restored whole or not at all."""

    def __init__(self, shared: Shared, *, id: str | None, owner: str | None) -> None:
        self._shared, self._id, self._owner = shared, id, owner
        self._renamed: dict[str, str] = {}
        self._failed: set[str] = set()
        # Files are kept to the end, since the conversation that they came with may fail, and a later one need them.
        self._spool = files.Spool()
        self._files: dict[str, NewFile] = {}
        """By their digests in the archive, which under another owner are not those that they get."""

    def close(self) -> None:
        self._spool.close()

    def restore(self, section: Section) -> Imported:
        if section.kind == "files":
            for file in starmap(rows.file_record, section.rows):
                self._files[file.digest] = self._spool.add(NewFile.of(file.data, file.facts))
            return Imported()
        if section.kind == "owner":
            return self._restore_owners_state(section)
        if section.kind == "requests":
            return self._restore_orphans(section)
        record = rows.conversation_record(section.about)
        old_id, is_orphan = record.id, record.parent_id in self._failed
        self._failed.add(old_id)
        if is_orphan:
            raise InvalidArgument("its parent could not be imported.")
        self._set_id_and_owner(record)
        with self._shared.database.session(Mode.WRITE) as session:
            restored = self._restore_conversation(session, record, section)
        self._failed.remove(old_id)
        return restored

    def _set_id_and_owner(self, record: ConversationRecord) -> None:
        owner = self._owner or record.owner
        record.owner = None if owner is None else arguments.name(owner, "Its owner")
        if record.parent_id is not None and record.id != child_id(record.parent_id, record.child_name or ""):
            raise InvalidArgument("its id is not that of its parent's child. Export it again.")
        if self._id is not None:
            if self._renamed and record.parent_id not in self._renamed:
                raise InvalidArgument("an id names one conversation, and the archive holds several.")
            record.parent_id = self._renamed.get(record.parent_id or "")
            new_id = self._id if record.parent_id is None else child_id(record.parent_id, record.child_name or "")
            self._renamed[record.id], record.id = new_id, new_id
        arguments.name(record.id, "Its id")

    def _restore_conversation(self, session: Session, record: ConversationRecord, section: Section) -> Imported:
        parent = None if record.parent_id is None else lock_head(session, record.parent_id)
        passed_over = {"links to a parent that is not here": int(parent is None and record.parent_id is not None)}
        if parent is None:
            record.parent_id = record.child_name = record.parent_call = None
        stored = lock_head(session, record.id)
        for head in filter(None, (parent, stored)):
            if head.owner != record.owner:
                whose = "no owner" if record.owner is None else f"the owner {record.owner!r}"
                raise NotOwner(f"it has {whose}, and the stored conversation {head.id!r} has not. Give it another id.")
        ledger: list[Json] = []
        with_files = (self._with_files(session, record.owner, *row) for row in section.rows)
        section = section._replace(rows=rows.without_requests(with_files, ledger))
        if stored is None:
            restored = Imported(conversations=1, messages=_restore(session, record, section))
        elif _is_stored(session, record, section):
            restored = Imported(unchanged=1)
        else:
            raise Conflict("it exists, and differs from the archive's. Delete it first, or import under another id.")
        its_own = {"conversation_id": record.id, "owner": record.owner, "is_orphan": False}
        requests.restore(session, [rows.request_record(columns, **its_own) for columns in ledger])
        return replace(restored, passed_over=passed_over)

    def _restore_orphans(self, section: Section) -> Imported:
        owner = self._owner or section.about.get("owner")
        owner = None if owner is None else arguments.name(owner, "The owner")
        with self._shared.database.session(Mode.WRITE) as session:
            while page := [rows.orphan_record(*row, owner) for row in islice(section.rows, _REQUESTS_AT_ONCE)]:
                requests.restore(session, page)
        return Imported()

    def _with_files(self, session: Session, owner: str | None, table: str, columns: Json) -> tuple[str, Json]:
        """A row can name only files that the archive has, so it cannot reach any that are stored already."""
        columns.pop("file_facts", None)  # Format 2.0 had this beside the bytes, and `convert` finds it again.
        if columns.get("files") is not None:
            try:
                new = [self._files[ref.digest] for ref in files.refs_in(columns["files"])]
            except (KeyError, TypeError, ValueError):
                raise InvalidArgument("it names a file that the archive lacks. Export it again.") from None
            files.offer(session, owner, new)
            columns["files"] = files.column_of(owner, new)
        return table, columns

    def _restore_owners_state(self, section: Section) -> Imported:
        owner, differing = arguments.name(self._owner or section.about.get("owner"), "The owner"), 0
        with self._shared.database.session(Mode.WRITE) as session:
            values = Values(session, owner, of_owner=True)
            for row in section.rows:
                record = rows.owners_value(*row)
                value = StateValue(*checked_names(record.namespace, record.key), record.body, record.data)
                if not values.put(value, if_absent=True):
                    differing += values.stored(value.namespace, value.key) != value
        return Imported(passed_over={"values of an owner's state that differ from the stored ones": differing})


def _restore(session: Session, record: ConversationRecord, section: Section) -> int:
    count = rows.restore(session, record, section.rows)
    if section.version < VERSION:
        convert(session, record.id)
    terms.fill(session, record.id)
    return count


def _is_stored(session: Session, record: ConversationRecord, section: Section) -> bool:
    """Whether the database has this conversation exactly."""
    if section.version == VERSION:
        return rows.is_stored(session, record, section.rows)
    # Older rows can be compared only once they are converted, which is done on a copy that is never kept.
    session.sql("SAVEPOINT comparison")
    _restore(session, copy := replace(record, id=uuid.uuid4().hex), section)
    converted = rows.conversation_record((rows.conversation(session, copy.id) or {}) | {"id": record.id})
    is_stored = rows.is_stored(session, converted, rows.rows_of_conversation(session, copy.id))
    session.sql("ROLLBACK TO SAVEPOINT comparison")
    return is_stored
