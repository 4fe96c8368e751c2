"""A provider's caps on images and on the size of a request."""

import math
from collections.abc import Container

from msgspec.json import encode
from msgspec.structs import replace

from store.formats.extras import RESPONSE_ONLY, note
from store.formats.files import is_image
from store.formats.registry import Format
from store.formats.rules import Limits
from store.model.parts import FileData, InlineData, Part, ToolOutput, flattened, output_parts
from store.model.window import Edit, SentMessage
from store.pruning.translate import unbound
from store.tokens.media import image_size

_File = FileData | InlineData
_HEADROOM = 2**20  # For the tools, and the rest of the request.


def within_limits(
    sent: list[SentMessage], format: Format, slack: float, edits: list[Edit], recorded: Container[int | None]
) -> list[SentMessage]:
    """Give up the oldest files. They go in batches, so that the request's start does not change with every new one."""
    if format.rules.limits is None:
        return sent
    files = [part for one in sent for part in flattened(one.message.content) if isinstance(part, _File)]
    size = sum(len(encode(format.codec.write_message(one.message))) for one in sent)
    unwanted = _over_limits(files, size, format.rules.limits, slack)
    if not unwanted:
        return sent
    numbers = iter(range(len(files)))

    def kept(part: Part) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            return replace(part, output=[kept(inner) for inner in held])
        return format.rules.file_given_up(part) if isinstance(part, _File) and next(numbers) in unwanted else part

    result, first = [], len(sent)
    for at, one in enumerate(sent):
        content = [kept(part) for part in one.message.content]
        if content != one.message.content:
            edits.append(Edit("over-limit", one.position))
            one, first = one.holding(content), min(first, at)
        result.append(one)
    return result[: first + 1] + unbound(result[first + 1 :], format.rules, edits, recorded)


def _over_limits(files: list[_File], size: int, limits: Limits, slack: float) -> set[int]:
    room = limits.request_bytes - min(_HEADROOM, limits.request_bytes // 16)
    sent = {number: file for number, file in enumerate(files) if not note(file, RESPONSE_ONLY)}
    sizes = {number: len(file.data) * 4 // 3 for number, file in sent.items() if isinstance(file, InlineData)}
    unwanted = {number for number, size_of_one in sizes.items() if size_of_one > room}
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
