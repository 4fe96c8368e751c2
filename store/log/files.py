"""The table of files, where the bytes that parts and state hold are stored once for each owner.

A row names its files in its ``files`` column. From those columns follows which conversations are the holders of a file,
and a file goes with its last holder. Holders change under their conversation's lock. The files' own rows change just
before the commit, in the order of their digests, so no two writers can wait for each other.
"""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Table,
    and_,
    bindparam,
    delete,
    func,
    null,
    select,
    union_all,
    update,
)

from store.database.encoding import NewFile, decode_part, recall_facts
from store.database.schema import HOLDING_FILES, FileRecord, HolderRecord, file_holders, files
from store.database.session import ONE, Prepared, Session, adding, among, in_conversation, prepared
from store.errors import DatabaseError
from store.model.parts import InlineData, LazyBytes, Part, is_text_file

T = TypeVar("T")

_MOST_TRIES = 10
_SPOOLED_IN_MEMORY = 2**22

_f, _h = files.c, file_holders.c
_IS_THE_FILE = _f.digest == bindparam("file")


class FileRef(NamedTuple):
    """An item of a ``files`` column, which is a JSON list."""

    digest: str
    length: int


_decode_refs = msgspec.json.Decoder(list[FileRef]).decode


def refs_in(column: str | None) -> list[FileRef]:
    """Raises ``ValueError`` for a damaged column."""
    return [] if column is None else _decode_refs(column)


def digest_of(owner: str | None, sha256: bytes) -> str:
    """It covers the owner, so no two owners share a file."""
    return hashlib.sha256(sha256 + (owner or "").encode()).hexdigest()


def column_of(owner: str | None, new: Iterable[NewFile]) -> str:
    return msgspec.json.encode([FileRef(digest_of(owner, file.sha256), len(file.data)) for file in new]).decode()


# Writing.

_STORED = Prepared(select(ONE).where(_IS_THE_FILE))
_LOCK = Prepared(update(files).where(_IS_THE_FILE).values(facts=_f.facts))
"""An update, so that a host's transaction with an older snapshot fails, and does not miss a holder. No bytes move."""
_HAS_HOLDER = Prepared(select(ONE).where(_h.digest == bindparam("file")).limit(ONE))
_DELETE = Prepared(delete(files).where(_IS_THE_FILE))


class _Changes:
    """What one write has yet to do to the files' rows."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.offered: dict[str, tuple[str | None, NewFile]] = {}
        """Each with its owner."""
        self.spool: Spool | None = None
        self.held: set[str] = set()
        self.released: set[str] = set()

    def __call__(self) -> None:
        session = self._session
        session.before_commit = None
        for digest in sorted(self.offered.keys() | self.held | self.released):
            is_stored = self._lock(digest)
            # A statement of its own sees the holders of the writer that the lock waited for.
            if digest in self.released and not session.rows(_HAS_HOLDER, file=digest):
                session.run(_DELETE, file=digest)
            elif not is_stored and digest in self.offered:
                owner, file = self.offered[digest]
                row = asdict(FileRecord(digest, owner, file.facts, bytes(file.data)))
                while not (session.run(adding(files, session.dialect.name), **row) or self._lock(digest)):
                    pass  # Others added it, and removed it again, between the two statements.

    def _lock(self, digest: str) -> bool:
        """Says whether the file is there. On SQLite, a write has every lock from its start."""
        if self._session.dialect.name == "sqlite":
            return bool(self._session.rows(_STORED, file=digest))
        return bool(self._session.run(_LOCK, file=digest))


def _changes(session: Session) -> _Changes:
    if not isinstance(changes := session.before_commit, _Changes):
        changes = session.before_commit = _Changes(session)
    return changes


def hold(session: Session, id: str, owner: str | None, new: list[NewFile]) -> str:
    """Store files for a row of conversation ``id``. Returns that row's ``files`` column."""
    _add_holder(session, id, offer(session, owner, new))
    return column_of(owner, new)


def _add_holder(session: Session, id: str, digests: Collection[str]) -> None:
    holders = (asdict(HolderRecord(id, digest)) for digest in digests)
    session.each(adding(file_holders, session.dialect.name), holders)
    _changes(session).held.update(digests)


def names_files(table: Table, dialect: str) -> ColumnElement[bool]:
    """A conversation's rows that name any."""
    # If its statistics say that conversations are short, SQLite sees no gain in the smaller index of these rows.
    is_ours = func.unlikely(in_conversation(table)) if dialect == "sqlite" else in_conversation(table)
    return and_(is_ours, table.c.files.is_not(None))


@prepared
def _held_and_named(dialect: str) -> ClauseElement:
    named = (select(null(), table.c.files).where(names_files(table, dialect)) for table in HOLDING_FILES)
    return union_all(select(_h.digest, null()).where(in_conversation(file_holders)), *named)


class Holding(NamedTuple):
    held: set[str]
    """The files that a conversation is entered as a holder of."""
    named: set[str]
    """Those that its rows name."""


def holding(session: Session, id: str) -> Holding:
    rows = session.rows(_held_and_named(session.dialect.name), conversation=id)
    held = {digest for digest, _ in rows if digest is not None}
    try:
        return Holding(held, {ref.digest for column in {column for _, column in rows} for ref in refs_in(column)})
    except ValueError:  # A damaged row could name any of them, and reading it says so.
        return Holding(held, held)


_LET_GO = Prepared(delete(file_holders).where(in_conversation(file_holders), _h.digest == bindparam("file")))


def offer(session: Session, owner: str | None, new: Iterable[NewFile]) -> list[str]:
    """Have files at hand for the rows that will name them. Returns their digests."""
    changes = _changes(session)
    offered = {digest_of(owner, f.sha256): (owner, changes.spool.add(f) if changes.spool else f) for f in new}
    changes.offered.update(offered)
    return list(offered)


def update_holders(session: Session, id: str) -> None:
    """After rows were copied, changed or deleted: make the conversation a holder of just the files that they name."""
    held, named = holding(session, id)
    if named - held:
        _add_holder(session, id, named - held)
    if held - named:
        session.each(_LET_GO, ({"conversation": id, "file": digest} for digest in held - named))
        release(session, held - named)


def release(session: Session, digests: Iterable[str]) -> None:
    """Delete those of the files that have no holder when the write ends."""
    _changes(session).released.update(digests)


def held_by(session: Session, ids: list[str]) -> list[str]:
    return session.column(select(_h.digest).where(among(session, _h.conversation_id, ids)))


def owned_by(session: Session, owner: str) -> list[str]:
    return session.column(select(_f.digest).where(_f.owner == owner))


class Spool:
    """Keeps files on disk until a write ends, where there may be more of them than memory holds."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY)  # noqa: SIM115
        self._places: dict[str, tuple[int, int]] = {}

    def add(self, file: NewFile) -> NewFile:
        if isinstance(file.data, LazyBytes):
            return file
        if (name := file.sha256.hex()) not in self._places:
            self._places[name] = self._file.seek(0, os.SEEK_END), self._file.write(file.data)
        return file._replace(data=LazyBytes(name, len(file.data), self._read))

    def _read(self, name: str) -> bytes:
        start, length = self._places[name]
        self._file.seek(start)
        return self._file.read(length)

    def close(self) -> None:
        self._file.close()


@contextmanager
def spooled(session: Session) -> Iterator[None]:
    """The files that the block stores wait on disk, and are written at its end. No lock may be taken after it."""
    with closing(Spool()) as spool:
        _changes(session).spool = spool
        yield
        session.finish()


# Reading.


class FileLost(DatabaseError):
    """A row names a file that is not there."""


def _lost(digest: str) -> FileLost:
    return FileLost(
        f"The file {digest[:64]!r} is missing. Restore it from a backup, or give it up with "
        "`transcript-store db check --repair`."
    )


def with_files(read: Callable[[], T]) -> T:
    """Outside a snapshot, a row and its file can go between the two reads. Only one that stays missing is lost."""
    failures: Counter[str] = Counter()
    while True:
        try:
            return read()
        except FileLost as error:
            failures[str(error)] += 1
            if failures[str(error)] == _MOST_TRIES:
                raise


_RECORD = Prepared(select(files).where(_IS_THE_FILE))


def read_record(session: Session, digest: str) -> FileRecord:
    if (row := session.row(_RECORD, file=digest)) is None:
        raise _lost(digest)
    record = FileRecord(*row)
    return replace(record, data=bytes(record.data))


def read_data(session: Session, digest: str) -> bytes:
    return read_record(session, digest).data


class FileReader:
    """Puts the files back into rows. It reads each once, however many rows name it.

    With ``later``, it reads only what they are, and a part's bytes come from that function when they are asked for.
    """

    def __init__(self, session: Session, later: Callable[[str], bytes] | None = None) -> None:
        self._session, self._later = session, later
        self._facts: dict[str, str | None] = {}
        self._data: dict[str, bytes] = {}

    def fetch(self, columns: Iterable[str | None]) -> None:
        """Read together the files that these ``files`` columns name."""
        wanted: set[str] = set()
        for column in columns:
            with suppress(ValueError):  # Its own row will report it.
                wanted.update(ref.digest for ref in refs_in(column) if ref.digest not in self._facts)
        offered = self._offered()
        self._facts |= {digest: offered[digest][1].facts for digest in wanted if digest in offered}
        if stored := [digest for digest in wanted if digest not in offered]:
            query = select(_f.digest, _f.facts, null() if self._later else _f.data)
            for digest, facts, data in self._session.rows(query.where(among(self._session, _f.digest, stored))):
                self._facts[digest] = facts
                if data is not None:
                    self._data[digest] = bytes(data)

    def _offered(self) -> dict[str, tuple[str | None, NewFile]]:
        """The files that this very write has yet to store."""
        return changes.offered if isinstance(changes := self._session.before_commit, _Changes) else {}

    def data(self, ref: FileRef) -> bytes:
        if ref.digest not in self._data:
            offered = self._offered().get(ref.digest)
            self._data[ref.digest] = bytes(offered[1].data) if offered else read_data(self._session, ref.digest)
        if len(data := self._data[ref.digest]) != ref.length:
            raise ValueError("the file has another length")
        return data

    def part(self, body: str, exact_json: str | None, data: bytes | None, column: str | None) -> Part:
        """Raises one of `DECODING_ERRORS` for a damaged row."""
        if column is None:
            return decode_part(body, exact_json, data)
        self.fetch([column])
        refs = refs_in(column)[::-1]
        return decode_part(body, exact_json, data, lambda empty: self.filled(empty, refs.pop()))

    def filled(self, empty: InlineData, ref: FileRef) -> Part:
        if ref.digest not in self._facts:
            raise _lost(ref.digest)
        if self._later is None or is_text_file(empty):  # Text is counted and cut, which takes its bytes.
            file = replace(empty, data=self.data(ref))
        else:
            file = replace(empty, data=LazyBytes(ref.digest, ref.length, self._later))
        recall_facts(file, self._facts[ref.digest])
        return file


def unread(session: Session) -> FileReader:
    """For work that has no use for a file's bytes."""
    return FileReader(session, partial(read_data, session))
