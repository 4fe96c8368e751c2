"""Where an export goes, and writing its JSON a piece at a time."""

import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import msgspec

from store.errors import InvalidArgument
from store.model.json import dumps, strict
from store.transfer.records import SQLITE_HEADER

File: TypeAlias = str | os.PathLike[str] | IO[bytes] | IO[str]
Write: TypeAlias = Callable[[bytes], object]
Members: TypeAlias = Iterable[tuple[str, Any]]

MOST_NESTED = 30
"""Children are nested this deep in JSON, and then begin again at the top, since parsers refuse deep values."""

# JSON lets these stand, but a terminal acts on them, and some readers of JSON Lines take them for line ends.
_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def escape_controls(json: bytes) -> bytes:
    if json.isascii() and b"\x7f" not in json:
        return json
    return _CONTROLS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), json)


def exact_json(value: Any) -> bytes:
    """JSON that loses nothing: NaN and lone surrogates are spelled as Python spells them."""
    return escape_controls(dumps(value).encode())


def strict_json(value: Any) -> bytes:
    """JSON for other programs, whose parsers may refuse NaN and lone surrogates."""
    return exact_json(strict(value))


class LazyObject(msgspec.Struct, frozen=True):
    """A JSON object whose members are made as they are written, so that a later one can sum up an earlier one."""

    members: Members


def write_lines(objects: Iterable[Members], out: Write, encode: Callable[[Any], bytes]) -> int:
    """Write JSON Lines, and return how many."""
    count = 0
    for members in objects:
        _write_json(LazyObject(members), out, encode)
        out(b"\n")
        count += 1
    return count


def _write_json(value: Any, out: Write, encode: Callable[[Any], bytes]) -> None:
    """Write an iterator as a list, and a `LazyObject` as an object, without holding either in memory."""
    if isinstance(value, LazyObject):
        out(b"{")
        for number, (key, member) in enumerate(value.members):
            out((b"," if number else b"") + encode(key) + b":")
            _write_json(member, out, encode)
        out(b"}")
    elif isinstance(value, Iterator):
        out(b"[")
        for number, item in enumerate(value):
            out(b"," if number else b"")
            _write_json(item, out, encode)
        out(b"]")
    else:
        out(encode(value))


def make_folder(folder: Path) -> None:
    """Make it and any that are missing above it, each for its owner alone."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def write_file(file: File, data: bytes) -> None:
    with written_to(file) as write:
        write(data)


@contextmanager
def written_to(file: File) -> Iterator[Write]:
    """A path gets all that is written, or stays as it was, and a new file is for its owner alone.

    An open file is left open.
    """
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
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
            if path.exists():
                shutil.copymode(path, partial)
            yield new
            new.flush()
            os.fsync(new.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
