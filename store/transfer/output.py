"""Where an export goes, and its JSON as bytes."""

import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from store.errors import InvalidArgument
from store.model.json import dumps, strict
from store.transfer.records import SQLITE_HEADER

File: TypeAlias = str | os.PathLike[str] | IO[bytes] | IO[str]
Write: TypeAlias = Callable[[bytes], object]

# JSON lets these stand, but a terminal acts on them, and some readers of JSON Lines take them for line ends.
_ACTIVE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def harmless(json: bytes) -> bytes:
    if json.isascii() and b"\x7f" not in json:
        return json
    return _ACTIVE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), json)


def exact_json(value: Any) -> bytes:
    """NaN and half a character are spelled as Python does, so that nothing is lost."""
    return harmless(dumps(value).encode())


def strict_json(value: Any) -> bytes:
    """JSON for other programs, whose parsers may refuse NaN and lone surrogates."""
    return exact_json(strict(value))


class Items:
    """Writes the items of a JSON list one by one, with commas between them."""

    def __init__(self, write: Write) -> None:
        self._write, self.count = write, 0

    def add(self, value: Any) -> None:
        self.begin()
        self._write(strict_json(value))

    def begin(self) -> None:
        """For an item that the caller writes in pieces."""
        self._write(b"," if self.count else b"")
        self.count += 1


def opening(keys: dict[str, Any], last: str) -> bytes:
    """The beginning of an object, up to the items of the list under its ``last`` key."""
    return strict_json({**keys, last: []})[:-2]


def closing(keys: dict[str, Any]) -> bytes:
    """The end of that list, and the object's other keys."""
    return b"]," + strict_json(keys)[1:] if keys else b"]}"


@contextmanager
def written_to(file: File) -> Iterator[Write]:
    """A path gets all that is written, or stays as it was. An open file is left open."""
    if isinstance(file, (str, os.PathLike)):
        with _replacing(Path(file)) as opened:
            yield opened.write
    elif not callable(write := getattr(file, "write", None)):
        raise InvalidArgument(f"Export to a path or an open file, not to a value of type {type(file).__name__}.")
    elif isinstance(file, io.TextIOBase) or hasattr(file, "encoding"):
        yield lambda data: write(data.decode())
    else:
        yield write


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        with path.open("wb") as stream:
            yield stream
        return
    if path.exists():
        with path.open("rb") as old:
            if old.read(len(SQLITE_HEADER)) == SQLITE_HEADER:
                raise InvalidArgument(
                    f"{path} is a SQLite database, which the export would replace. Name another file."
                )
    path = path.resolve()
    if not path.parent.is_dir():
        raise InvalidArgument(f"There is no folder {path.parent} to export into. Make it first.")
    partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as new:
            if path.exists():
                shutil.copymode(path, partial)
            yield new
            new.flush()
            os.fsync(new.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
