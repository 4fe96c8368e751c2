"""Keeping the ``cachePoint`` blocks that the log has within Bedrock's limits."""

from typing import Any, TypeVar

from msgspec.structs import replace

from store.formats.bedrock.blocks import CACHE_POINTS
from store.formats.caching import LONG_LIFE, MOST_MARKS
from store.formats.extras import Json, note, objects, without
from store.model.message import Message
from store.model.parts import BasePart
from store.model.window import Edit, SentMessage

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
            is_long = _is_long(point) and all(map(_is_long, kept))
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


def _is_long(point: Any) -> bool:
    return isinstance(point, dict) and point.get("ttl") == LONG_LIFE
