"""Parts made smaller: outputs masked, and anything too large cut to its head and tail."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from store.formats.extras import RESPONSE_ONLY, is_signed, note, without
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
)
from store.model.sent import Edit, SentMessage
from store.model.values import dumps
from store.pruning.options import Options
from store.pruning.repair import RepairedStep

T = TypeVar("T")

_MOST_CHARACTERS_A_TOKEN = 40
_QUOTING_TOKENS = 40
OUTPUTS = (ToolOutput,)
OUTPUTS_AND_REPLIES = (ToolOutput, Text, ToolCall)
EVERYTHING = (*OUTPUTS_AND_REPLIES, FileData, InlineData)


class Shortening(msgspec.Struct, frozen=True, gc=False):
    """What to do to one step."""

    cap: int | None = None
    """The most tokens that one part may take."""
    kinds: tuple[type, ...] = OUTPUTS
    """The kinds of part that the cap is for."""
    mask: bool = False


def shortened(step: RepairedStep, how: Shortening, options: Options) -> RepairedStep:
    cap, kinds = how.cap, how.kinds
    if cap and kinds != EVERYTHING:
        cap, kinds = _cap_for_each(step.messages, cap, how, options)
    if cap and step.strays:
        cap = max(0, cap - _QUOTING_TOKENS)
    messages, edits = [], list(step.edits)
    for one in step.messages:
        message, changes = one.message, {}

        def cost(part: Part, one: SentMessage = one) -> int:
            is_whole = len(one.message.content) == 1 and part is one.message.content[0]
            alone = Message(one.message.role, [part], origin=one.message.origin)
            return options.cost(alone, one.tokens if is_whole else None)

        for index, part in enumerate(message.content):
            if type(part) not in kinds or not _may_shorten(part, message, options):
                continue
            ref = make_ref(*(one.answers or {}).get(index, (one.position or 0, index)))
            if how.mask and type(part) is ToolOutput and one.position is not None:
                edit = Edit("masked", one.position, part.call_id)
                smaller = _as_text(part, f'[Output hidden. recall(ref="{ref}") shows it.]')
            elif cap is not None and cost(part) > cap:
                edit = Edit("shortened", one.position, getattr(part, "call_id", None))
                smaller = _within(cap, part, ref, cost, options)
            else:
                continue
            if cost(smaller) < cost(part):
                changes[index] = smaller
                edits.append(edit)
        messages.append(one.holding([changes.get(*found) for found in enumerate(message.content)]) if changes else one)
    return replace(step, messages=messages, edits=edits)


def largest_that_fits(make: Callable[[int], T], fits: Callable[[T], bool], too_large: int) -> T:
    """``make(n)`` for about the largest ``n`` that fits, or for 0."""
    best, low, high = make(0), 0, too_large
    while high - low > max(1, high // 64):
        middle = (low + high) // 2
        if fits(tried := make(middle)):
            best, low = tried, middle
        else:
            high = middle
    return best


def _cap_for_each(step: list[SentMessage], cap: int, how: Shortening, options: Options) -> tuple[int, tuple[type, ...]]:
    """A reply that is over the cap shares it with its outputs, and so do outputs that together outgrow the budget."""
    reply: list[int] = []
    outputs: list[int] = []
    unavoidable = 0
    for one in step:
        for part in one.message.content:
            if type(part) is ToolOutput:
                outputs += [] if how.mask else [options.cost(Message("tool", [part]))]
            elif type(part) in how.kinds and _may_shorten(part, one.message, options):
                reply.append(options.cost(Message("assistant", [part])))
                emptied = replace(part, args={}) if type(part) is ToolCall else Text("")
                unavoidable += options.cost(Message("assistant", [emptied]))
    if sum(reply) - unavoidable > cap:
        return _share(cap, reply + outputs), how.kinds
    stored = sum(type(part) is ToolOutput for one in step if one.position is not None for part in one.message.content)
    return _share(cap, outputs) if stored > 1 and sum(outputs) > 2 * cap else cap, OUTPUTS


def _share(cap: int, costs: list[int]) -> int:
    """An equal share of ``cap``, where a part that needs less than its share leaves the rest to the others."""
    costs = sorted(costs, reverse=True)
    while len(costs) > 1 and costs[-1] * len(costs) <= cap:
        cap -= costs.pop()
    return cap // len(costs)


def _may_shorten(part: Part, message: Message, options: Options) -> bool:
    if type(part) is ToolOutput:
        return True
    goes_back = message.origin == options.format.name or options.format.rules.takes_everything
    if note(part, RESPONSE_ONLY) or (goes_back and is_signed(part)):
        return False
    return message.role != "system" if isinstance(part, (FileData, InlineData)) else message.role == "assistant"


def _as_text(output: ToolOutput, text: str, files: list[Part] | None = None) -> Part:
    return replace(
        output, output=[Text(text), *files] if files else text, extra=without(output.extra, "$value", "$omit")
    )


def _within(cap: int, part: Part, ref: str, cost: Callable[[Part], int], options: Options) -> Part:
    def largest(make: Callable[[int], Part], length: int) -> Part:
        return largest_that_fits(make, lambda tried: cost(tried) <= cap, min(length, cap * _MOST_CHARACTERS_A_TOKEN))

    match part:
        case ToolOutput():
            files: list[Part] = []
            spent = bare = cost(_as_text(part, ""))
            for held in output_parts(part) or ():
                if isinstance(held, (FileData, InlineData)) and not is_text_file(held):
                    with_it = spent + cost(_as_text(part, "", [held])) - bare
                    if with_it <= cap * 0.75:
                        files.append(held)
                        spent = with_it
            text = output_text(part)
            return largest(lambda keep: _as_text(part, _ends(text, keep, ref, True), files), len(text) + 1)
        case ToolCall():
            text = dumps(part.args)
            trimmed = largest(lambda keep: replace(part, args=_strings_cut(part.args, keep, ref)), len(text))
            if cost(trimmed) <= cap or isinstance(part.args, str) or not options.format.rules.takes_any_arguments(part):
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
