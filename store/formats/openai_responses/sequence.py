"""The Responses API's rules on item ids and on what follows reasoning."""

import re
from typing import Any

from msgspec.structs import replace

from store.formats.extras import note, without
from store.formats.openai_responses.items import ITEM, KIND, is_item
from store.formats.openai_responses.links import with_links_whole
from store.formats.rules import Rules
from store.model.message import Message
from store.model.parts import AnyPart, Part, Reasoning, ToolCall, ToolOutput, any_type
from store.model.window import Edit, SentMessage

_ITEMS_WITH_RULES = {Reasoning, AnyPart}
_OPENAI_MODEL = re.compile(r"(openai/|ft:)?(gpt-(?!oss)|chatgpt-|o\d|codex-|computer-use-)")
_PLACEHOLDER_ID = "__fake_id__"  # The Agents SDK gives it to every item that it makes of another API's reply.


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
    if type(part) is Reasoning and note(part, "id") == _PLACEHOLDER_ID:
        return replace(message, content=[replace(part, extra={**(without(part.extra, "id") or {}), "$made_up": True})])
    return None


def _is_from_elsewhere(reasoning: Part, message: Message, model: str | None, is_current: bool) -> bool:
    """Whether ``reasoning`` may have come from another server than the one that the request is for.

    OpenAI refuses reasoning in plain text, and no server can decrypt another's. Those that give plain text need it
    back only within its turn, so that is all that is sent when no ``model`` is named.
    """
    is_plain = bool(note(reasoning, "$key") or note(reasoning, "content"))
    if model is None:
        return is_plain and not is_current
    is_for_openai = bool(_OPENAI_MODEL.match(model))
    if is_plain or note(reasoning, "$made_up"):
        return is_for_openai
    return is_for_openai and message.model is not None and not _OPENAI_MODEL.match(message.model)


def _can_follow(reasoning: Part, message: Message) -> bool:
    """Whether ``message`` may follow ``reasoning``. OpenAI looks up reasoning by its id, along with the next item."""
    if message.role != "assistant" or not message.content:
        return False
    part = message.content[0]
    if not is_item(part):
        return bool(note(message, "id") or not note(reasoning, "id"))
    return not any_type(part).endswith("_output") and not isinstance(part, ToolOutput)


def in_sequence(sent: list[SentMessage], rules: Rules, edits: list[Edit]) -> list[SentMessage]:
    """Remove repeated ids, reasoning whose next item is missing, and the ids of items whose reasoning is missing."""
    if not [
        part
        for one in sent
        for part in one.message.content
        if type(part) in _ITEMS_WITH_RULES
        or (part.extra and ("id" in part.extra or "caller" in part.extra))
        or one.message.extra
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
    is_current = True
    for one in reversed(with_links_whole(unique, rules, edits) if _has_links(unique) else unique):
        content, is_current = one.message.content, is_current and one.message.role != "user"
        if (
            content
            and type(content[-1]) is Reasoning
            and (
                not (kept and _can_follow(content[-1], kept[-1].message))
                or _is_from_elsewhere(content[-1], one.message, rules.model, is_current)
            )
        ):
            edits.append(Edit("dropped", one.position))
            _detach(kept, edits)
            spoken = [part for part in content if type(part) is not Reasoning]
            kept += [one.holding(list(spoken))] if spoken else []
        else:
            kept.append(one)
    return kept[::-1]


def _has_links(sent: list[SentMessage]) -> bool:
    return any(type(part) is AnyPart or note(part, "caller") for one in sent for part in one.message.content)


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
