"""A provider's caps on images and on the size of a request."""

import math

from msgspec.json import encode
from msgspec.structs import replace

from store.formats.base import Edit, Format, Limits, Piece
from store.formats.extras import RESPONSE_ONLY, note
from store.formats.files import is_image
from store.model.parts import FileData, InlineData, Part, ToolOutput, flattened, output_parts
from store.pruning.step import after_change
from store.tokens.media import image_size

_File = FileData | InlineData
_HEADROOM = 2**20  # For the tools, and the rest of the request.


def packed(piece: Piece, format: Format) -> bytes:
    """The piece's entries as JSON, with commas between them and no brackets around."""
    if piece.packed is None:
        piece.packed = encode(format.write_message(piece.message))[1:-1]
    return piece.packed


def within_limits(pieces: list[Piece], format: Format, slack: float, edits: list[Edit]) -> list[Piece]:
    """Give up the oldest files. They go in batches, so that the request's start does not change with every new one."""
    if format.limits is None:
        return pieces
    files = [part for piece in pieces for part in flattened(piece.message.content) if isinstance(part, _File)]
    size = sum(len(packed(piece, format)) for piece in pieces)
    unwanted = _over_limits(files, size, format.limits, slack)
    if not unwanted:
        return pieces
    numbers = iter(range(len(files)))

    def kept(part: Part) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            return replace(part, output=[kept(inner) for inner in held])
        return format.file_given_up(part) if isinstance(part, _File) and next(numbers) in unwanted else part

    result, first = [], len(pieces)
    for at, piece in enumerate(pieces):
        content = [kept(part) for part in piece.message.content]
        if content != piece.message.content:
            edits.append(Edit("over-limit", piece.position))
            piece, first = piece.holding(content), min(first, at)
        result.append(piece)
    return result[: first + 1] + after_change(result[first + 1 :], format, edits)


def _over_limits(files: list[_File], size: int, limits: Limits, slack: float) -> set[int]:
    room = limits.request_bytes - _HEADROOM
    sent = {number: file for number, file in enumerate(files) if not note(file, RESPONSE_ONLY)}
    sizes = {number: len(file.data) * 4 // 3 for number, file in sent.items() if isinstance(file, InlineData)}
    unwanted = {number for number, one in sizes.items() if one > room}
    images = [number for number, file in sent.items() if is_image(file) and number not in unwanted]
    most = limits.images
    if limits.images_if_large:
        fewer, side = limits.images_if_large
        large = (age for age, number in enumerate(images[::-1][:most]) if _longest_side(files[number]) > side)
        most = max(fewer, next(large, most))
    if len(images) > most:
        unwanted.update(images[: min(len(images) - 1, _in_batches(len(images) - most, slack * most))])
    excess = size - sum(sizes.get(number, 0) for number in unwanted) - room
    left = [number for number in sizes if number not in unwanted]
    freed = 0
    for number in left:
        if freed >= (excess if number == left[-1] else _in_batches(excess, slack * room)):
            break
        unwanted.add(number)
        freed += sizes[number]
    return unwanted


def _in_batches(excess: int, batch: float) -> int:
    size = max(1, int(batch))
    return math.ceil(excess / size) * size


def _longest_side(file: _File) -> int:
    return max(image_size(file.data) or (0,)) if isinstance(file, InlineData) else 0
