"""A large value of state, cut into pieces that go to the table of files.

A checkpoint often differs from the last in one corner. The cuts depend on the text around them, and not on their
offsets, so the rest of it makes the same pieces again, and those are stored already.
"""

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from store.database.encoding import NewFile
from store.database.session import Session
from store.log import files
from store.log.conversations import read_head
from store.log.files import FileReader, refs_in

LARGE = 2**14
"""The length from which a value is cut. A smaller one would save less than its statements cost."""
_SHORTEST_PIECE = 2**11
_MOST_PIECES = 2**9
_STRINGS_TO_A_CUT = 16
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_decode_texts = msgspec.json.Decoder(list[str | None]).decode


class StateColumns(NamedTuple):
    """With ``files``, ``body`` is a list of the pieces of the JSON, with null for each that is a file."""

    body: str | None
    data: bytes | None
    files: str | None = None


def stored(session: Session, id: str, body: str | None, data: bytes | None) -> StateColumns:
    """The columns for a value of conversation ``id``, whose files this stores."""
    if len(body or data or "") < LARGE or (head := read_head(session, id)) is None:
        return StateColumns(body, data)
    if body is None:
        return StateColumns(None, b"", files.hold(session, id, head.owner, [NewFile.of(data or b"")]))
    shortest = max(_SHORTEST_PIECE, 2 ** len(body).bit_length() // _MOST_PIECES)
    pieces = list(filter(None, _cut(body, shortest)))
    new = [NewFile.of(piece.encode()) for piece in pieces if len(piece) >= shortest]
    texts = [piece if len(piece) < shortest else None for piece in pieces]
    return StateColumns(msgspec.json.encode(texts).decode(), None, files.hold(session, id, head.owner, new))


def _cut(json: str, shortest: int) -> Iterator[str]:
    """Around each long string, and after a few of the others."""
    start = 0
    for string in _STRING.finditer(json):
        opening, end = string.span()
        if end - opening >= shortest:
            yield json[start:opening]
            yield string[0]
            start = end
        elif end - start >= shortest and not zlib.crc32(json[end - 64 : end].encode()) % _STRINGS_TO_A_CUT:
            yield json[start:end]
            start = end
    yield json[start:]


def joined(reader: FileReader, body: str | None, data: bytes | None, column: str | None) -> StateColumns:
    """The value in one piece. Raises ``ValueError`` for a damaged row."""
    if column is None:
        return StateColumns(body, data)
    reader.fetch([column])
    pieces = [reader.data(ref) for ref in refs_in(column)]
    if body is None:
        return StateColumns(None, b"".join(pieces))
    if (texts := _decode_texts(body)).count(None) != len(pieces):
        raise ValueError("the pieces do not match the files")
    pieces.reverse()
    return StateColumns("".join([pieces.pop().decode() if text is None else text for text in texts]), data)
