"""Anthropic's limits on the cache marks that the log and the tools already have."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from store.formats.extras import note, objects, without
from store.model.parts import AnyPart, Part, ToolOutput, output_parts
from store.model.window import Edit, SentMessage

MOST_CACHE_MARKS = 4


def within_mark_limits(sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
    """Only the newest marks stay, and one for an hour is shortened if one for five minutes comes before it."""
    places = sorted({at for at, one in enumerate(sent) for part in one.message.content if _may_be_marked(part)})
    marks: list[Any] = []

    def noting(mark: Any) -> Any:
        marks.append(mark)
        return mark

    for at in places:
        _remarked(sent[at].message.content, noting)
    on_tools = [tool["cache_control"] for tool in objects(tools) if tool.get("cache_control")]
    excess, follows_short = len(on_tools) + len(marks) - MOST_CACHE_MARKS, not all(map(_is_long, on_tools))

    def allowed(mark: Any) -> Any:
        nonlocal excess, follows_short
        if (excess := excess - 1) >= 0:
            return None
        follows_short = follows_short or not _is_long(mark)
        return without(mark, "ttl") if follows_short and _is_long(mark) else mark

    kept = list(sent)
    for at in places:
        if (content := _remarked(sent[at].message.content, allowed)) is not sent[at].message.content:
            kept[at] = sent[at].holding(content)
            edits.append(Edit("cache-mark", sent[at].position))
    return kept


def _is_long(mark: Any) -> bool:
    return isinstance(mark, dict) and mark.get("ttl") == "1h"


def _may_be_marked(part: Part) -> bool:
    if part.extra is not None and "cache_control" in part.extra:
        return True
    return type(part) is AnyPart or (type(part) is ToolOutput and type(part.output) is list)


def _remarked(parts: list[Part], change: Callable[[Any], Any]) -> list[Part]:
    """``parts`` with each mark passed through ``change``, in the order in which Anthropic reads them."""
    result = [_part_remarked(part, change) for part in parts]
    return parts if all(new is old for new, old in zip(result, parts, strict=True)) else result


def _part_remarked(part: Part, change: Callable[[Any], Any]) -> Part:
    if type(part) is ToolOutput and (held := output_parts(part)) and (inner := _remarked(held, change)) is not held:
        part = replace(part, output=inner)
    block = part.value if type(part) is AnyPart else None
    mark = block.get("cache_control") if isinstance(block, dict) else note(part, "cache_control")
    if not mark or (new := change(mark)) is mark:
        return part
    holder = block or part.extra or {}
    changed = {**holder, "cache_control": new} if new else without(holder, "cache_control")
    return replace(part, value=changed) if block else replace(part, extra=changed)
