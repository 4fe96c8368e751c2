"""Anthropic's ``cache_control`` marks."""

from typing import Any

from store.formats.caching import LONG_LIFE, Layout, marks_for
from store.formats.extras import Json, field, objects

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
