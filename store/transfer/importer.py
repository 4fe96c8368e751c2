"""Importing a file or a folder. What cannot be imported is reported, and the rest goes in."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from store.errors import Conflict, DatabaseError, InvalidArgument, StoreError
from store.log.conversations import Head, child_id, read_head
from store.log.transaction import Shared
from store.model import arguments
from store.transfer.archive import ArchiveReader, Damaged, Restorer, is_archive
from store.transfer.files import LOGS, files_in, kind_names, os_failure, read_file
from store.transfer.merge import store_transcript
from store.transfer.transcript import Imported, Transcript, Unreadable

Progress = Callable[[int, int], object]


class ImportFailure(str):
    """The text that says what could not be imported, and why."""

    error: StoreError
    """The same as an error, for its class and its fields."""


class _FirstFile(NamedTuple):
    """The first file of a folder that was stored under some id."""

    path: Path
    stored_as: str
    fingerprint: int | None


def import_formats() -> list[str]:
    """The names that `Store.import_file` takes as ``format``."""
    return [*kind_names(), "archive"]


def has_conversations(path: Path, format: str | None = None) -> bool:
    """Whether an import would try to store anything."""
    for file in files_in(path) if path.is_dir() else [path]:
        if not os.access(file, os.R_OK) or not file.is_file() or format == "archive" or is_archive(file):
            return True
        if any(isinstance(result, Transcript) for result in read_file(file, format=format)):
            return True
    return False


class Importer:
    """One call of `Store.import_file`."""

    def __init__(
        self,
        shared: Shared,
        *,
        format: str | None,
        id: str | None,
        owner: str | None,
        errors: str | re.Pattern[str] | None,
        on_failure: Callable[[ImportFailure], object] | None,
    ) -> None:
        if format is not None and format not in import_formats():
            raise InvalidArgument(f"There is no format {format!r}. Use one of {', '.join(import_formats())}.")
        self._shared, self._format, self._owner, self._on_failure = shared, format, owner, on_failure
        self._id = None if id is None else arguments.name(id, "The conversation id")
        self._errors = None if errors is None else _pattern(errors)
        self._stored, self._left_out = Imported(), Imported()  # Apart, since each sum copies the lists.
        self._first_error: StoreError | None = None
        self._folder: Path | None = None
        self._first_files: dict[str, _FirstFile] = {}
        self._postponed: dict[Path, set[tuple[str, str]]] | None = {}
        """By file, the place and id of each conversation that conflicts with a stored one. ``None`` in the retry."""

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
        done, in_all, report = 0, sum(sizes), progress or (lambda done, total: None)
        for file, size in zip(files, sizes, strict=True):
            self._import_file(file, lambda read, done=done, size=size: report(done + min(read, size), in_all))  # type: ignore[misc]
            done += size
            report(done, in_all)
        self._retry_postponed()
        total = self._stored + self._left_out
        if self._first_error and not (self._folder or self._on_failure or total.conversations or total.unchanged):
            raise self._first_error
        return total

    def _import_file(self, path: Path, progress: Callable[[int], object]) -> None:
        try:
            if self._format == "archive" or is_archive(path):
                return self._import_archive(path, progress)
        except OSError as error:
            return self._fail(str(path), os_failure(path, error))
        except Damaged as error:
            return self._fail(str(path), error)
        counts = []
        for result in read_file(path, format=self._format, errors=self._errors, progress=progress):
            if isinstance(result, Unreadable):
                if result.is_foreign and self._folder:
                    self._left_out.skipped.append(f"{result.where}: {result.reason}")
                else:
                    self._fail(result.where, result)
            elif self._id is not None and not result.is_alone:
                raise InvalidArgument(f"An id names one conversation, and {path} has its own ids or holds several.")
            else:
                with self._reported(result.where):
                    self._import_transcript(result, path)
                    counts += [member.count_calls() for member in result.family()]
            del result  # It would stay in memory while the next one is read.
        calls, unanswered = sum(calls for calls, _ in counts), sum(unanswered for _, unanswered in counts)
        if 2 * unanswered > calls:
            warning = f"{path}: most of its tool calls have no output ({unanswered:,} of {calls:,})."
            self._left_out.warnings.append(warning)
        return None

    def _import_transcript(self, transcript: Transcript, path: Path) -> None:
        """Store it under its id or, if another file of the folder has that id for another run, under its path."""
        id, parent = (transcript.id, self._parent_of(transcript)) if self._id is None else (self._id, None)
        first, fingerprint = self._first_files.get(id), _fingerprint(transcript, path)
        is_taken = first is not None and first.path != path
        is_another_run = first is not None and fingerprint is not None and first.fingerprint not in (None, fingerprint)
        name = self._id_by_path(transcript, path) if is_taken and is_another_run else id
        try:
            stored_as, added = store_transcript(self._shared, transcript, name, parent=parent, owner=self._owner)
        except Conflict:
            if self._folder is None or name != id:
                raise
            name = self._id_by_path(transcript, path)
            if not is_taken and (name == id or self._head(name) is None):
                if first or self._postponed is None:
                    raise
                # A later file of the folder may turn out to be the source of the stored conversation.
                self._postponed.setdefault(path, set()).add((transcript.where, transcript.id))
                return
            stored_as, added = store_transcript(self._shared, transcript, name, parent=parent, owner=self._owner)
        if self._folder and name == id:
            self._first_files.setdefault(id, _FirstFile(path, stored_as, fingerprint))
        self._stored += added

    def _id_by_path(self, transcript: Transcript, path: Path) -> str:
        relative = path.relative_to(self._folder or path.parent).with_suffix("").as_posix()
        return relative if transcript.is_alone else f"{relative}/{transcript.id}"

    def _head(self, id: str) -> Head | None:
        with self._shared.database.session() as session:
            return read_head(session, arguments.name(id, "Its id"))

    def _retry_postponed(self) -> None:
        """By now it is known whether the conversation that was in the way came from another file of the folder."""
        postponed, self._postponed = self._postponed or {}, None
        for path, wanted in postponed.items():
            for transcript in read_file(path, format=self._format, errors=self._errors):
                if isinstance(transcript, Transcript) and (transcript.where, transcript.id) in wanted:
                    with self._reported(transcript.where):
                        self._import_transcript(transcript, path)

    def _parent_of(self, transcript: Transcript) -> str | None:
        """A sub-agent's log becomes a child, unless its file is imported alone. Once stored, it stays what it is."""
        if (parent := transcript.parent) is None:
            return None
        if parent in self._first_files:  # A sub-agent can have sub-agents of its own.
            parent = self._first_files[parent].stored_as
        parent, id = arguments.name(parent, "Its parent's id"), arguments.name(transcript.id, "Its id")
        heads = self._head(child_id(parent, id)), self._head(id)
        is_child, is_separate = (head is not None and self._owner in (None, head.owner) for head in heads)
        return parent if is_child or ((self._folder or not transcript.is_alone) and not is_separate) else None

    def _import_archive(self, path: Path, progress: Callable[[int], object]) -> None:
        if self._format not in (None, "archive"):
            raise Damaged(f"it is an archive, and not {self._format}. Check the format named.")
        if path.is_file():  # A pipe can be read only once, so its damage is found when its turn comes.
            self._verify(path)
        restorer = Restorer(self._shared, id=self._id, owner=self._owner)
        with path.open("rb") as file, closing(restorer):
            for section in ArchiveReader(file).sections():
                name = section.about.get("id" if section.kind == "conversation" else "owner")
                with self._reported(f"{path}, {section.kind} {str(name)[:300]!r}"):
                    self._stored += restorer.restore(section)
                progress(file.tell() if file.seekable() else 0)

    def _verify(self, path: Path) -> None:
        """Nothing is imported from an archive unless all of it is sound."""
        ids: list[object] = []
        with path.open("rb") as file:
            for section in ArchiveReader(file).sections():
                if self._id is not None and section.kind == "conversation":
                    if ids and section.about.get("parent_id") not in ids:
                        raise InvalidArgument(f"An id names one conversation, and {path} holds several.")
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
        self._left_out.failures.append(text := f"{where}: {error}")
        failure = ImportFailure(text)
        failure.error = copy.copy(error)  # A copy has no traceback, which would keep the whole transcript in memory.
        failure.error.args = (text,)
        self._first_error = self._first_error or failure.error
        if self._on_failure:
            self._on_failure(failure)


def _fingerprint(transcript: Transcript, path: Path) -> int | None:
    """A hash that tells apart two runs that share only a file name, even if one is the beginning of the other.

    ``None`` for a tool's log or a conversation with an id of its own, of which a shorter file is an older copy.
    """
    is_named_by_file = path.stem in (transcript.id, transcript.id.rpartition("-")[0])
    if not is_named_by_file or any(transcript.kind == kind.name for kind in LOGS):
        return None
    return hash((len(transcript.nodes), transcript.title, repr(transcript.metadata)))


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
