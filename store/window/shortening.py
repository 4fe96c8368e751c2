"""Parts made smaller: outputs masked, and anything too large cut to its head and tail."""

import functools
from collections.abc import Callable
from typing import cast

import msgspec
from msgspec.structs import replace

from store.formats.extras import RESPONSE_ONLY, is_signed, note, without
from store.model.json import dumps
from store.model.message import Message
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
from store.model.steps import make_ref
from store.model.text import head_and_tail, largest_that_fits, with_short_strings
from store.model.window import Edit, SentMessage
from store.window.policy import Policy
from store.window.repairs import RepairedStep

_MOST_CHARACTERS_A_TOKEN = 40
_QUOTING_TOKENS = 40
OUTPUTS = (ToolOutput,)
OUTPUTS_AND_REPLIES = (ToolOutput, Text, ToolCall)
EVERYTHING = (*OUTPUTS_AND_REPLIES, FileData, InlineData)


class Shortening(msgspec.Struct, frozen=True, gc=False):
    cap: int | None = None
    """The most tokens that one part of these ``kinds`` may take."""
    kinds: tuple[type, ...] = OUTPUTS
    mask: bool = False


WHOLE = Shortening()


def shortened(step: RepairedStep, how: Shortening, policy: Policy) -> RepairedStep:
    cap, kinds = how.cap, how.kinds
    if cap and kinds != EVERYTHING:
        cap, kinds = _cap_for_each(step.messages, cap, how, policy)
    if cap and step.strays:
        cap = max(0, cap - _QUOTING_TOKENS)
    messages, edits = [], list(step.edits)
    for outgoing in step.messages:
        changes, cost = {}, functools.partial(_cost, outgoing, policy)
        for index, part in enumerate(outgoing.message.content):
            # Never shorten what the window added, such as a stand-in output, since recall could not show it.
            if outgoing.position is None or type(part) not in kinds or not _may_shorten(part, outgoing.message, policy):
                continue
            ref = make_ref(*(outgoing.answers or {}).get(index, (outgoing.position, index)))
            is_masked = how.mask and type(part) is ToolOutput
            if is_masked:
                where = f' recall(ref="{ref}") shows it.' if policy.settings.names_recall else ""
                smaller = _as_text(cast(ToolOutput, part), f"[Output hidden.{where}]")
            else:
                smaller = part if cap is None or cost(part) <= cap else _within(cap, part, ref, cost, policy)
            if smaller is not part and cost(smaller) < cost(part):
                changes[index] = smaller
                edits.append(
                    Edit("masked" if is_masked else "shortened", outgoing.position, getattr(part, "call_id", None))
                )
        messages.append(
            outgoing.holding([changes.get(*indexed) for indexed in enumerate(outgoing.message.content)])
            if changes
            else outgoing
        )
    return replace(step, messages=messages, edits=edits)


def _cost(outgoing: SentMessage, policy: Policy, part: Part) -> int:
    """What ``part`` would cost as a message of its own. If it is the only part, the stored estimate is used."""
    is_all = len(outgoing.message.content) == 1 and part is outgoing.message.content[0]
    return policy.cost(
        Message(outgoing.message.role, [part], origin=outgoing.message.origin), outgoing.tokens if is_all else None
    )


def _cap_for_each(step: list[SentMessage], cap: int, how: Shortening, policy: Policy) -> tuple[int, tuple[type, ...]]:
    """The cap for each part of the step, and the kinds of part that it applies to.

    A reply that exceeds the cap shares it with its outputs. Parallel outputs share it if they exceed the budget
    together.
    """
    reply: list[int] = []
    outputs: list[int] = []
    unavoidable = 0
    for outgoing in step:
        for part in outgoing.message.content:
            if type(part) is ToolOutput:
                outputs += [] if how.mask else [policy.cost(Message("tool", [part]))]
            elif type(part) in how.kinds and _may_shorten(part, outgoing.message, policy):
                reply.append(policy.cost(Message("assistant", [part])))
                emptied = replace(part, args={}) if type(part) is ToolCall else Text("")
                unavoidable += policy.cost(Message("assistant", [emptied]))
    # An older step of nearly the whole budget would leave the window empty once it was cut.
    crowds_out = how.kinds != OUTPUTS and sum(reply + outputs) > cap
    if crowds_out or sum(reply) - unavoidable > cap:
        return _share(cap, reply + outputs), how.kinds
    stored = sum(
        type(part) is ToolOutput
        for outgoing in step
        if outgoing.position is not None
        for part in outgoing.message.content
    )
    return _share(cap, outputs) if stored > 1 and sum(outputs) > 2 * cap else cap, OUTPUTS


def _share(cap: int, costs: list[int]) -> int:
    """An equal share of ``cap``, where a part that needs less than its share leaves the rest to the others."""
    costs = sorted(costs, reverse=True)
    while len(costs) > 1 and costs[-1] * len(costs) <= cap:
        cap -= costs.pop()
    return cap // len(costs)


def _may_shorten(part: Part, message: Message, policy: Policy) -> bool:
    if type(part) is ToolOutput:
        return True
    goes_back = message.origin == policy.format or policy.rules.takes_everything
    if note(part, RESPONSE_ONLY) or (goes_back and is_signed(part)):
        return False
    return message.role != "system" if isinstance(part, (FileData, InlineData)) else message.role == "assistant"


def _as_text(output: ToolOutput, text: str, files: list[Part] | None = None) -> Part:
    return replace(
        output, output=[Text(text), *files] if files else text, extra=without(output.extra, "$value", "$omit")
    )


def _within(cap: int, part: Part, ref: str, cost: Callable[[Part], int], policy: Policy) -> Part:
    def largest(make: Callable[[int], Part], length: int) -> Part:
        return largest_that_fits(make, lambda tried: cost(tried) <= cap, min(length, cap * _MOST_CHARACTERS_A_TOKEN))

    reads_on, of_call = f'; recall(ref="{ref}", offset={{offset}}) reads on', f" of call {ref}"
    reads_on = reads_on if policy.settings.names_recall else ""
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
            return largest(lambda keep: _as_text(part, head_and_tail(text, keep, reads_on), files), len(text) + 1)
        case ToolCall():
            call = replace(part, extra=without(part.extra, "$spelling", "$tail", "$style"))
            if cost(call) <= cap:  # Only the way in which the arguments were spelled was long.
                return call
            text = dumps(part.args)
            trimmed = largest(lambda keep: replace(call, args=with_short_strings(call.args, keep, of_call)), len(text))
            if cost(trimmed) <= cap or isinstance(part.args, str) or not policy.rules.takes_any_arguments(part):
                return trimmed
            whole = largest(lambda keep: replace(call, args={"input": head_and_tail(text, keep, of_call)}), len(text))
            return min(trimmed, whole, key=cost)
        case Text():
            return largest(lambda keep: replace(part, text=head_and_tail(part.text, keep)), len(part.text))
    return Text(describe(part))
