"""A repaired step in the shape that its format wants, with its cost."""

from collections.abc import Collection, Container, Sequence
from collections.abc import Set as AbstractSet

import msgspec

from store.formats.arranging import arrange
from store.formats.rules import Rules
from store.model.parts import Citation, FileData, InlineData, Reasoning, ToolOutput, flattened
from store.model.window import Edit, SentMessage
from store.pruning.options import Options
from store.pruning.repair import RepairedStep, with_strays_quoted


class SentStep(msgspec.Struct, frozen=True, gc=False):
    span: range
    """The positions that it covers, which are none for a message that the window adds."""
    messages: list[SentMessage]
    edits: Sequence[Edit]
    call_ids: Collection[str]
    cost: int
    may_be_bound: bool
    """Whether it holds reasoning or a citation."""
    has_files: bool = False
    outputs: int = 0
    source: RepairedStep | None = None
    """What it was translated from, unless it took the direct path."""


def translated(step: RepairedStep, options: Options, taken: AbstractSet[str] = frozenset()) -> SentStep:
    """``taken`` are the call ids that earlier steps use."""
    messages = with_strays_quoted(step.messages, step.strays) if step.strays else step.messages
    done = arrange(messages, options.format.rules, repair=True, taken=taken, leading=step.leads, left_out=step.strays)
    sent = [options.counted(one) for one in done.messages]
    kinds = [type(part) for one in step.messages if one.position is not None for part in flattened(one.message.content)]
    cost, has_files = sum(one.cost or 0 for one in sent), FileData in kinds or InlineData in kinds
    edits, may_be_bound = step.edits + done.edits, Reasoning in kinds or Citation in kinds
    return SentStep(step.span, sent, edits, done.call_ids, cost, may_be_bound, has_files, kinds.count(ToolOutput), step)


def after_change(step: SentStep, options: Options, recorded: Container[int | None] = ()) -> SentStep:
    """The step without the parts that the provider refuses once the history before them has changed."""
    if not step.may_be_bound:
        return step
    edits = list(step.edits)
    sent = [options.counted(one) for one in unbound(step.messages, options.format.rules, edits, recorded)]
    return msgspec.structs.replace(step, messages=sent, edits=edits, cost=sum(one.cost or 0 for one in sent))


def unbound(
    sent: list[SentMessage], rules: Rules, edits: list[Edit], recorded: Container[int | None]
) -> list[SentMessage]:
    """``sent`` less the parts that the provider refuses once the history before them has changed.

    Thinking in a ``recorded`` reply stays for now, since its record tells exactly whether it is still good.
    """
    kept = []
    for one in sent:
        message = one.message
        content = [
            part
            for part in message.content
            if message.origin != rules.name
            or not rules.is_bound(part, message)
            or (type(part) is Reasoning and one.position in recorded)
        ]
        if len(content) == len(message.content):
            kept.append(one)
        else:
            edits.append(Edit("unbound", one.position))
            kept += [one.holding(content)] if content else []
    return kept
