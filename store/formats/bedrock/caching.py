"""Adding the ``cachePoint`` blocks that switch Bedrock's prompt cache on."""

from typing import Any

from store.formats.caching import LONG_LIFE, Layout, marks_for
from store.formats.extras import Json, field

_POINT = "cachePoint"


def mark_for_cache(request: Json, *, beside_tools: bool) -> int:
    """Marks ``request`` in place, and returns how many of its own points had to go.

    ``beside_tools`` says whether the model takes a point after a tool's definition, call or result.
    """
    messages = request["messages"]
    lists = [field(request, "toolConfig").get("tools", []), request.get("system", [])]
    lists += [message["content"] for message in messages]
    blocks: list[tuple[list[Any], int]] = []
    """Each block as its list and its index there."""
    starts = []
    for one in lists:
        starts.append(len(blocks))
        blocks += [(one, index) for index in range(len(one))]
    points = {at: field(one[index], _POINT) for at, (one, index) in enumerate(blocks) if _is_point(one[index])}

    def last_markable(start: int, stop: int) -> int | None:
        """A point that is there already stands for the block before it."""
        found = (at for at in reversed(range(start, stop)) if _takes_point(blocks[at][0][blocks[at][1]], beside_tools))
        return next(found, None)

    history_start = starts[2] if messages else len(blocks)
    reply = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), None)
    previous = last_markable(history_start, starts[2 + reply]) if reply else None
    marks = {at: point.get("ttl") == LONG_LIFE for at, point in points.items()}
    ends = last_markable(0, history_start), last_markable(history_start, len(blocks))
    added, removed = marks_for(Layout(marks, history_start, *ends, previous))
    for at in sorted([*added, *removed], reverse=True):
        one, index = blocks[at]
        if at in added:
            one.insert(index + 1, {_POINT: {"type": "default", **({"ttl": LONG_LIFE} if added[at] else {})}})
        else:
            del one[index]
    return len(removed)


def _is_point(block: Any) -> bool:
    return isinstance(block, dict) and _POINT in block


def _takes_point(block: Any, beside_tools: bool) -> bool:
    """Bedrock refuses a point after reasoning, a video, or a document that it moves to the front of the message."""
    if not isinstance(block, dict) or "reasoningContent" in block or "video" in block:
        return False
    if document := field(block, "document"):
        return beside_tools and (document.get("format") == "pdf" or "citations" in document)
    return beside_tools or block.keys().isdisjoint(("toolSpec", "systemTool", "toolUse", "toolResult"))


def unmarked(entry: Json) -> Json:
    """A message, or the system prompt under its key, with no points."""
    return {
        key: [block for block in value if not _is_point(block)] if isinstance(value, list) else value
        for key, value in entry.items()
    }
