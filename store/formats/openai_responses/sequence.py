"""The Responses API's rules on item ids and on what follows reasoning."""

from typing import Any

from msgspec.structs import replace

from store.formats.extras import note, without
from store.formats.openai_responses.items import ITEM, KIND, is_item
from store.model.message import Message
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, any_type
from store.model.sent import Edit, SentMessage

_ITEMS_WITH_RULES = {Reasoning, AnyPart}


def item_id(message: Message) -> Any:
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return note(message, "id")
    if isinstance(part, AnyPart):
        return part.value.get("id") if any_type(part) not in ("", "item_reference") else None
    return note(part, "id")


def without_id(message: Message) -> Message | None:
    """``message`` as a new item. ``None`` for one that means nothing without its id."""
    part = message.content[0] if message.content else None
    if part is None or not is_item(part):
        return replace(message, extra=None)
    if isinstance(part, (ToolCall, ToolOutput)):
        return replace(message, content=[replace(part, extra=without(part.extra, "id")), *message.content[1:]])
    return None


def _can_follow(reasoning: Part, message: Message) -> bool:
    """Reasoning that has an id is looked up by it, together with the item that came next."""
    if message.role != "assistant" or not message.content:
        return False
    part = message.content[0]
    if not is_item(part):
        return bool(note(message, "id") or not note(reasoning, "id"))
    return not any_type(part).endswith("_output") and not isinstance(part, ToolOutput)


def in_sequence(sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """No id twice, no reasoning without the item that it led to, and no item that names reasoning which is gone."""
    if not [
        part
        for one in sent
        for part in one.message.content
        if type(part) in _ITEMS_WITH_RULES or (part.extra and "id" in part.extra) or one.message.extra
    ]:
        return sent
    unique: list[SentMessage] = []
    seen: set[str] = set()
    for one in sent:
        if one.message.origin is not None and (found := item_id(one.message)):
            if str(found) in seen:
                renewed = without_id(one.message)
                edits.append(Edit("mended" if renewed else "dropped", one.position))
                unique += [SentMessage(one.position, renewed)] if renewed else []
                continue
            seen.add(str(found))
        unique.append(one)
    kept: list[SentMessage] = []  # Newest first.
    for one in reversed(unique):
        content = one.message.content
        if content and type(content[-1]) is Reasoning and not (kept and _can_follow(content[-1], kept[-1].message)):
            edits.append(Edit("dropped", one.position))
            _detach(kept, edits)
            spoken = [part for part in content if type(part) is not Reasoning]
            kept += [one.holding(list(spoken))] if spoken else []
        else:
            kept.append(one)
    return kept[::-1]


def _detach(later: list[SentMessage], edits: list[Edit]) -> None:
    """Take the ids from the rest of a reply, since the provider would look for the reasoning that they came with."""
    for at in reversed(range(len(later))):
        message = later[at].message
        if message.role != "assistant" or not message.content or isinstance(message.content[0], Reasoning):
            return
        part = message.content[0]
        if item_id(message) and not note(part, ITEM) and not note(part, KIND) and (renewed := without_id(message)):
            later[at] = SentMessage(later[at].position, renewed)
            edits.append(Edit("mended", later[at].position))
