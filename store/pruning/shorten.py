"""Parts made smaller: outputs masked, and anything too large cut to its head and tail."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from store.formats.base import Edit
from store.formats.extras import RESPONSE_ONLY, note
from store.model.log import Row
from store.model.message import Message
from store.model.pairing import make_ref
from store.model.parts import (
    FileData,
    InlineData,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    is_text_file,
    output_parts,
    output_text,
    seal,
)
from store.model.values import dumps
from store.pruning.options import Options
from store.pruning.repair import with_content

_MOST_CHARACTERS_A_TOKEN = 40


def shortened(row: Row, options: Options, edits: list[Edit], *, mask: bool, cap: int | None, everything: bool) -> Row:
    """``row`` with no output over ``cap`` tokens; with ``everything``, no other part that may be shortened either."""
    message, content = row.message, list(row.message.content)
    alone = len(content) == 1 and row.tokens and options.counter is None
    changed = False

    def cost(part: Part) -> int:
        known = row.tokens if alone and part is message.content[0] else None
        return options.cost(Message(message.role, [part], origin=message.origin), known)

    for index, part in enumerate(message.content):
        if not (type(part) is ToolOutput or (everything and _may_shorten(part, message, options))):
            continue
        ref = make_ref(*(row.answers or {}).get(index, (row.position, index)))
        if mask and type(part) is ToolOutput and row.position >= 0:
            kind, smaller = "masked", _as_text(part, f'[Output hidden. recall(ref="{ref}") shows it.]')
        elif cap is not None and cost(part) > cap:
            kind, smaller = "shortened", _within(cap, part, ref, cost, options)
        else:
            continue
        if cost(smaller) < cost(part):
            content[index], changed = smaller, True
            edits.append(Edit(kind, row.position if row.position >= 0 else None, getattr(part, "call_id", None)))
    return with_content(row, content) if changed else row


def shared(cap: int, rows: list[Row], options: Options) -> int:
    """The cap for each output of a step. Outputs that together outgrow the whole budget share what one may take."""
    outputs = (part for row in rows for part in row.message.content if type(part) is ToolOutput)
    costs = sorted(options.cost(Message("tool", [output])) for output in outputs)
    if sum(costs) <= 2 * cap:
        return cap
    while len(costs) > 1 and costs[0] * len(costs) <= cap:
        cap -= costs.pop(0)
    return cap // len(costs)


def _may_shorten(part: Part, message: Message, options: Options) -> bool:
    goes_back = message.origin == options.format.name or options.format.takes_everything
    if note(part, RESPONSE_ONLY) or (goes_back and seal(part)):
        return False
    if isinstance(part, (FileData, InlineData)):
        return message.role != "system"
    return isinstance(part, (Text, ToolCall)) and message.role == "assistant"


def _as_text(output: ToolOutput, text: str, files: list[Part] | None = None) -> Part:
    extra = {key: value for key, value in (output.extra or {}).items() if key not in ("$value", "$omit")}
    return replace(output, output=[Text(text), *files] if files else text, extra=extra or None)


def _within(cap: int, part: Part, ref: str, cost: Callable[[Part], int], options: Options) -> Part:
    def largest(make: Callable[[int], Part], length: int) -> Part:
        """``make(n)`` for about the largest number of characters that fits, or for none."""
        best, low, high = make(0), 0, min(length, cap * _MOST_CHARACTERS_A_TOKEN)
        while high - low > max(1, high // 64):
            middle = (low + high) // 2
            if cost(tried := make(middle)) <= cap:
                best, low = tried, middle
            else:
                high = middle
        return best

    match part:
        case ToolOutput():
            files: list[Part] = []
            for held in output_parts(part) or ():
                is_media = isinstance(held, (FileData, InlineData)) and not is_text_file(held)
                if is_media and cost(_as_text(part, "", [*files, held])) <= cap * 0.75:
                    files.append(held)
            text = output_text(part)
            return largest(lambda keep: _as_text(part, _ends(text, keep, ref, True), files), len(text) + 1)
        case ToolCall():
            text = dumps(part.args)
            trimmed = largest(lambda keep: replace(part, args=_strings_cut(part.args, keep, ref)), len(text))
            if cost(trimmed) <= cap or isinstance(part.args, str) or not options.format.takes_any_arguments(part):
                return trimmed
            whole = largest(lambda keep: replace(part, args={"input": _ends(text, keep, ref)}), len(text))
            return min(trimmed, whole, key=cost)
        case Text():
            return largest(lambda keep: replace(part, text=_ends(part.text, keep, None)), len(part.text))
    return Text(describe(part))


def _ends(text: str, keep: int, ref: str | None, recallable: bool = False) -> str:
    if keep >= len(text):
        return text
    head, tail = keep - keep // 3, keep // 3
    where = f'; recall(ref="{ref}", offset={head}) reads on' if recallable else f" of call {ref}" if ref else ""
    return f"{text[:head]}[… {len(text) - keep:,} characters left out{where} …]{text[len(text) - tail :]}"


def _strings_cut(value: Any, keep: int, ref: str) -> Any:
    """The arguments with their shape and their short values intact."""
    if isinstance(value, dict):
        return {key: _strings_cut(item, keep, ref) for key, item in value.items()}
    if isinstance(value, list):
        return [_strings_cut(item, keep, ref) for item in value]
    return min(value, _ends(value, keep, ref), key=len) if isinstance(value, str) else value
