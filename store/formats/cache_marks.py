"""Where a request's cache marks go, for a provider that caches only up to the blocks that are marked."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from store.formats.extras import Json, field, note, objects, without
from store.model.message import Message
from store.model.parts import AnyPart, BasePart, Part, ToolOutput, output_parts
from store.model.window import Edit, SentMessage

MOST_MARKS = 4
_LOOK_BACK = 18
"""A mark finds an earlier request's entry within about 20 blocks."""
LONG_LIFE = "1h"


class Layout(msgspec.Struct, frozen=True):
    """A request as a row of blocks, numbered in the order in which the provider reads them."""

    marks: dict[int, bool]
    """The blocks that have a mark already, and whether that is one for an hour."""
    history_start: int
    """The first block after the tools and the system prompt."""
    prompt_end: int | None
    """The last block before that which can take a mark."""
    end: int | None
    previous_end: int | None
    """The last block of the previous request, which is the one that the newest reply answered."""


def marks_for(layout: Layout) -> tuple[dict[int, bool], list[int]]:
    """The marks to add, each with whether it must last an hour, and the old marks to take off to make room."""
    needed = [] if layout.end is None else [layout.end]
    if needed and layout.previous_end is not None and needed[0] - layout.previous_end > _LOOK_BACK:
        needed.append(layout.previous_end)
    new = [block for block in needed if block not in layout.marks]
    # Without the newest marks nothing new is cached, so the oldest ones in the history make way for them.
    spare = sorted(block for block in layout.marks if block >= layout.history_start and block not in needed)
    removed = spare[: max(0, len(layout.marks) + len(new) - MOST_MARKS)]
    kept = {block: is_long for block, is_long in layout.marks.items() if block not in removed}
    new += [] if layout.prompt_end is None or layout.prompt_end in kept else [layout.prompt_end]
    # A mark for an hour may not follow a shorter one.
    last_long = max((block for block, is_long in kept.items() if is_long), default=None)
    return {
        block: last_long is not None and block < last_long for block in new[: max(0, MOST_MARKS - len(kept))]
    }, removed


CACHE_POINTS = "$cachePoints"
"""The ``cachePoint`` blocks that follow a part, or that a message begins with."""


_MARK = "cache_control"
_TAKE_NO_MARK = ("thinking", "redacted_thinking")


def mark_for_cache(request: Json) -> int:
    """Marks ``request`` in place. Returns how many of its own marks had to go."""
    holders: list[tuple[Json, str]] = [(request, "tools"), (request, "system")]
    holders += [(message, "content") for message in request["messages"]]
    # Plain text is listed as its holder and key, because it is turned into a block only if it gets a mark.
    blocks: list[Json | tuple[Json, str]] = []
    starts: list[int] = []
    for holder, key in holders:
        starts.append(len(blocks))
        content = holder.get(key)
        if type(content) is str:
            blocks.append((holder, key))
        elif content:
            for block in content:
                if type(block) is dict:
                    if type(block.get("content")) is list:  # A mark inside a result counts too.
                        blocks += [inner for inner in objects(block["content"]) if inner.get(_MARK)]
                    blocks.append(block)

    def last_markable(start: int, stop: int) -> int | None:
        return next((at for at in reversed(range(start, stop)) if _takes_mark(blocks[at])), None)

    history_start = starts[2] if request["messages"] else len(blocks)
    previous = (
        last_markable(history_start, starts[2 + reply]) if (reply := _newest_reply(request["messages"])) else None
    )
    marks = {
        at: field(one, _MARK).get("ttl") == LONG_LIFE
        for at, one in enumerate(blocks)
        if type(one) is dict and one.get(_MARK)
    }
    ends = last_markable(0, history_start), last_markable(history_start, len(blocks))
    added, removed = marks_for(Layout(marks, history_start, *ends, previous))
    for at in removed:
        del _as_block(blocks[at])[_MARK]
    for at, is_long in added.items():
        _as_block(blocks[at])[_MARK] = {"type": "ephemeral", **({"ttl": LONG_LIFE} if is_long else {})}
    return len(removed)


def _newest_reply(messages: list[Json]) -> int | None:
    """Where the last run of the assistant's messages begins."""
    at = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), None)
    while at and messages[at - 1]["role"] == "assistant":
        at -= 1
    return at


def _takes_mark(block: Json | tuple[Json, str]) -> bool:
    if isinstance(block, tuple):
        return bool(block[0][block[1]])
    return block.get("type") not in _TAKE_NO_MARK and not block.get("defer_loading")


def _as_block(block: Json | tuple[Json, str]) -> Json:
    if not isinstance(block, tuple):
        return block
    holder, key = block
    made = {"type": "text", "text": holder[key]}
    holder[key] = [made]
    return made


def unmarked(entry: Any) -> Any:
    """A message, or the system prompt under its key, as the provider compares it: in blocks, and with no marks."""
    if not isinstance(entry, dict):
        return entry
    plain = {key: value for key, value in entry.items() if key != _MARK}
    for key in ("content", "system"):
        if isinstance(value := plain.get(key), list):
            plain[key] = list(map(unmarked, value))
        elif isinstance(value, str) and "type" not in plain:
            plain[key] = [{"type": "text", "text": value}]
    return plain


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


_POINT = "cachePoint"


def add_cache_points(request: Json, *, beside_tools: bool) -> int:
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


def without_cache_points(entry: Json) -> Json:
    """A message, or the system prompt under its key, with no points."""
    return {
        key: [block for block in value if not _is_point(block)] if isinstance(value, list) else value
        for key, value in entry.items()
    }


_Holder = TypeVar("_Holder", bound=BasePart | Message)


def with_newest_points(sent: list[SentMessage], tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
    """Keep only the log's newest cache points, and shorten a one-hour point that follows a shorter one."""
    marked = [
        at for at, one in enumerate(sent) for part in one.message.content if part.extra and CACHE_POINTS in part.extra
    ]
    marked += [at for at, one in enumerate(sent) if one.message.extra and CACHE_POINTS in one.message.extra]
    if not marked:
        return sent
    kept = [tool["cachePoint"] for tool in objects(tools) if "cachePoint" in tool]
    holders = [holder for at in set(marked) for holder in (sent[at].message, *sent[at].message.content)]
    excess = len(kept) + sum(len(objects(note(holder, CACHE_POINTS))) for holder in holders) - MOST_MARKS

    def mended(holder: _Holder) -> _Holder:
        nonlocal excess
        if not (given := objects(note(holder, CACHE_POINTS))):
            return holder
        points: list[Json] = []
        for point in given[max(0, excess) :]:
            is_long = _is_long_point(point) and all(map(_is_long_point, kept))
            points.append({"type": "default", **({"ttl": LONG_LIFE if is_long else "5m"} if "ttl" in point else {})})
            kept.append(points[-1])
        excess -= len(given)
        return replace(
            holder, extra=without({**(holder.extra or {}), CACHE_POINTS: points}, *([] if points else [CACHE_POINTS]))
        )

    result = list(sent)
    for at in sorted(set(marked)):
        one = sent[at]
        message = replace(mended(one.message), content=list(map(mended, one.message.content)))
        if message != one.message:
            result[at] = replace(one, message=message)
            edits.append(Edit("cache-mark", one.position))
    return result


def _is_long_point(point: Any) -> bool:
    return isinstance(point, dict) and point.get("ttl") == LONG_LIFE
