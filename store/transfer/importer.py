"""Importing a file or a folder. What cannot be imported is reported, and the rest goes in."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from store.database import conversations
from store.errors import Conflict, DatabaseError, InvalidArgument, StoreError
from store.repository import arguments
from store.repository.children import child_id
from store.repository.scope import Shared
from store.transfer.archive import ArchiveReader, Damaged, Restorer, is_archive
from store.transfer.files import files_in, kinds, read_file
from store.transfer.merge import store_transcript
from store.transfer.sources.kinds import LOGS
from store.transfer.transcript import Imported, Refusal, Tally, Transcript

Progress = Callable[[int, int], object]


class _Claim(NamedTuple):
    stored_as: str
    file: Path
    outline: int | None


def import_formats() -> list[str]:
    return [*kinds(), "archive"]


def has_conversations(path: Path, format: str | None = None) -> bool:
    """Whether an import would try to store anything."""
    for file in files_in(path) if path.is_dir() else [path]:
        if not os.access(file, os.R_OK) or not file.is_file() or format == "archive" or is_archive(file):
            return True
        if any(isinstance(found, Transcript) for found in read_file(file, format=format)):
            return True
    return False


class Importer:
    def __init__(
        self,
        shared: Shared,
        format: str | None,
        id: str | None,
        owner: str | None,
        errors: str | re.Pattern[str] | None,
        on_failure: Callable[[str], object] | None,
    ) -> None:
        if format is not None and format not in import_formats():
            raise InvalidArgument(f"There is no format {format!r}. Use one of {', '.join(import_formats())}.")
        self._shared, self._format, self._owner, self._on_failure = shared, format, owner, on_failure
        self._id = None if id is None else arguments.name(id, "The conversation id")
        self._errors = None if errors is None else _pattern(errors)
        self._tally, self._failures, self._skipped = Tally(), list[str](), list[str]()
        self._first_error: StoreError | None = None
        self._folder: Path | None = None
        self._claims: dict[str, _Claim] = {}
        """In a folder: for each id, the first file that was stored under it."""
        self._postponed: dict[Path, set[tuple[str, str]]] | None = {}
        """The place and id of each conversation that differs from the stored one; ``None`` on their second try."""

    def run(self, path: str | os.PathLike[str], progress: Progress | None) -> Imported:
        if not isinstance(path, (str, os.PathLike)):
            raise InvalidArgument(f"Import from a path, not from a value of type {type(path).__name__}.")
        if not (path := Path(path).expanduser()).exists():
            raise InvalidArgument(f"There is no file or folder {path}. Check the path.")
        self._folder = path if path.is_dir() else None
        if self._folder and self._id is not None:
            raise InvalidArgument(f"An id names one conversation, and {path} is a folder.")
        files = files_in(path) if self._folder else [path]
        sizes = list(map(_size, files))
        done, total, report = 0, sum(sizes), progress or (lambda done, total: None)
        for file, size in zip(files, sizes, strict=True):
            self._file(file, lambda read, done=done, size=size: report(done + min(read, size), total))  # type: ignore[misc]
            done += size
            report(done, total)
        self._retry_postponed()
        tally = self._tally
        if self._first_error and not (self._folder or self._on_failure or tally.conversations or tally.unchanged):
            raise self._first_error
        counts = tally.conversations, tally.messages, tally.unchanged
        return Imported(*counts, self._failures, self._skipped, dict(tally.passed_over.most_common()))

    def _file(self, path: Path, progress: Callable[[int], object]) -> None:
        try:
            if self._format == "archive" or is_archive(path):
                return self._archive(path, progress)
        except OSError as error:
            return self._fail(str(path), InvalidArgument(f"it cannot be read: {error.strerror or error}."))
        except Damaged as error:
            return self._fail(str(path), InvalidArgument(str(error)))
        for found in read_file(path, format=self._format, errors=self._errors, progress=progress):
            if isinstance(found, Refusal):
                self._refused(found)
            elif self._id is not None and not found.is_alone:
                raise InvalidArgument(f"--id names one conversation, and {path} has its own ids or holds several.")
            else:
                with self._reported(found.where):
                    self._transcript(found, path)
            del found  # It would stay in memory while the next one is read.
        return None

    def _refused(self, refusal: Refusal) -> None:
        if refusal.is_foreign and self._folder:
            self._skipped.append(f"{refusal.where}: {refusal.reason}")
        else:
            self._fail(refusal.where, InvalidArgument(refusal.reason))

    def _transcript(self, found: Transcript, path: Path) -> None:
        id, parent = (found.id, self._parent_of(found)) if self._id is None else (self._id, None)
        # Runs are often saved under one name, each in a folder of its own.
        first, outline = self._claims.get(id), _outline(found, path)
        is_taken = first is not None and first.file != path
        is_another_run = first is not None and outline is not None and first.outline not in (None, outline)
        name = self._id_by_path(found, path) if is_taken and is_another_run else id
        try:
            stored_as, tally = store_transcript(self._shared, found, name, parent, self._owner)
        except Conflict:
            if self._folder is None or name != id:
                raise
            name = self._id_by_path(found, path)
            if not is_taken and (name == id or not self._is_stored(name)):
                if first or self._postponed is None:
                    raise
                self._postponed.setdefault(path, set()).add((found.where, found.id))
                return
            stored_as, tally = store_transcript(self._shared, found, name, parent, self._owner)
        if self._folder and name == id:
            self._claims.setdefault(id, _Claim(stored_as, path, outline))
        self._tally.add(tally)

    def _id_by_path(self, found: Transcript, path: Path) -> str:
        own = path.relative_to(self._folder or path.parent).with_suffix("").as_posix()
        return own if found.is_alone else f"{own}/{found.id}"

    def _is_stored(self, id: str) -> bool:
        with self._shared.database.session() as session:
            return conversations.head(session, arguments.name(id, "Its id")) is not None

    def _retry_postponed(self) -> None:
        """By now it is known whether the conversation that was in the way came from another file of the folder."""
        postponed, self._postponed = self._postponed or {}, None
        for path, wanted in postponed.items():
            for found in read_file(path, format=self._format, errors=self._errors):
                if isinstance(found, Transcript) and (found.where, found.id) in wanted:
                    with self._reported(found.where):
                        self._transcript(found, path)

    def _parent_of(self, found: Transcript) -> str | None:
        """A sub-agent's log is a child in a folder, and stands alone by itself. One that is stored stays as it is."""
        if (parent := found.parent) is None:
            return None
        if parent in self._claims:  # A sub-agent can have sub-agents of its own.
            parent = self._claims[parent].stored_as
        parent, id = arguments.name(parent, "Its parent's id"), arguments.name(found.id, "Its id")
        with self._shared.database.session() as session:
            heads = [conversations.head(session, one) for one in (child_id(parent, id), id)]
        is_child, is_alone = (head is not None and self._owner in (None, head.owner) for head in heads)
        return parent if is_child or ((self._folder or not found.is_alone) and not is_alone) else None

    def _archive(self, path: Path, progress: Callable[[int], object]) -> None:
        if self._format not in (None, "archive"):
            raise Damaged(f"it is an archive, and not {self._format}. Check the format named.")
        if path.is_file():  # A pipe can be read only once, so its damage is found when its turn comes.
            self._verify(path)
        restorer = Restorer(self._shared, self._id, self._owner)
        with path.open("rb") as file:
            for section in ArchiveReader(file).sections():
                named = section.about.get("id" if section.kind == "conversation" else "owner")
                with self._reported(f"{path}, {section.kind} {str(named)[:300]!r}"):
                    self._tally.add(restorer.restore(section))
                progress(file.tell() if file.seekable() else 0)

    def _verify(self, path: Path) -> None:
        """Nothing is imported from an archive unless all of it is sound."""
        ids: list[object] = []
        with path.open("rb") as file:
            for section in ArchiveReader(file).sections():
                if self._id is not None and section.kind == "conversation":
                    if ids and section.about.get("parent_id") not in ids:
                        raise InvalidArgument(f"--id names one conversation, and {path} holds several.")
                    ids.append(section.about.get("id"))

    @contextmanager
    def _reported(self, where: str) -> Iterator[None]:
        """A failure of the database or of the whole archive would only repeat itself, so those end the work."""
        try:
            yield
        except (DatabaseError, Damaged):
            raise
        except StoreError as error:
            self._fail(where, error)

    def _fail(self, where: str, error: StoreError) -> None:
        failure = f"{where}: {error}"
        self._failures.append(failure)
        self._first_error = self._first_error or type(error)(failure)
        if self._on_failure:
            self._on_failure(failure)


def _outline(found: Transcript, path: Path) -> int | None:
    """Tells apart two runs that share only a file name, even if one's messages are the beginning of the other's.

    ``None`` for a tool's log or a conversation with an id of its own, of which a shorter file is an older copy.
    """
    is_named_by_file = path.stem in (found.id, found.id.rpartition("-")[0])
    if not is_named_by_file or any(found.kind == log.name for log in LOGS):
        return None
    return hash((len(found.nodes), found.title, repr(found.metadata)))


def _pattern(errors: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return errors if isinstance(errors, re.Pattern) else re.compile(arguments.text(errors, "errors"))
    except re.error as error:
        raise InvalidArgument(f"errors is not a regular expression: {error}.") from None


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will say what is wrong.
        return 0
