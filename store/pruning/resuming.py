"""Outputs that come in a later turn, for calls that the provider lets stay open."""

from msgspec.structs import replace

from store.formats.arranging import Slot
from store.formats.rules import Rules
from store.model.message import Message
from store.model.parts import ToolCall, ToolOutput
from store.pruning.options import Options
from store.pruning.repair import RepairedStep
from store.pruning.translate import SentStep, translated


def resumed(steps: list[SentStep], options: Options) -> list[SentStep]:
    """Undo the quoting of each late output whose call is in the window and is still open."""
    if not any(step.source and step.source.strays for step in steps):
        return steps
    rules, open_ids, taken = options.format.rules, set[str | None](), set[str]()
    result, last = [], Message("assistant")
    for step in steps:
        if open_ids and (source := step.source) and (slots := _awaited(source, open_ids, last, rules)):
            step = translated(_unquoted(source, slots), options, taken)
        for one in step.messages:
            last = one.message
            for part in last.content if last.origin == rules.name else ():
                if type(part) is ToolCall or type(part) is ToolOutput:
                    (open_ids.add if rules.stays_open(part) else open_ids.discard)(part.call_id)
        taken.update(step.call_ids)
        result.append(step)
    return result


def _awaited(step: RepairedStep, open_ids: set[str | None], before: Message, rules: Rules) -> dict[Slot, str | None]:
    """The stray outputs that answer open calls, with their call ids.

    If the format puts all outputs in one message, an output that follows text stays quoted.
    """
    found: dict[Slot, str | None] = {}
    waiting = set(open_ids)
    follows_words = before.role != "assistant" and any(type(part) is not ToolOutput for part in before.content)
    for one in step.messages:
        for index, part in enumerate(one.message.content):
            if one.message.role == "assistant":
                follows_words = False
            elif type(part) is not ToolOutput:
                follows_words = True
            elif (one.position, index) in step.strays:
                is_awaited = one.message.origin == rules.name and part.call_id in waiting
                if is_awaited and not (follows_words and rules.joins_outputs):
                    found[one.position, index] = part.call_id
                    waiting -= set() if rules.stays_open(part) else {part.call_id}
                else:
                    follows_words = True
    return found


def _unquoted(step: RepairedStep, slots: dict[Slot, str | None]) -> RepairedStep:
    outputs = {(position, call_id) for (position, _), call_id in slots.items()}
    edits = [
        edit
        for edit in step.edits
        if edit.kind not in ("late", "orphan") or (edit.position, edit.call_id) not in outputs
    ]
    return replace(step, strays=step.strays - slots.keys(), edits=edits)
