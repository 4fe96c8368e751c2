"""The marks for Claude's prompt cache, which holds a request only up to the blocks that are marked.

Anthropic and Bedrock have the same rules for them, and differ in how a mark is spelled and which blocks take one.
"""

import operator
from collections.abc import Callable
from itertools import compress
from typing import Any, ClassVar

from msgspec.structs import replace

from store.formats.extras import untyped_keys, without
from store.formats.rules import Prefix, PrefixChanged
from store.model.json import Json, field, objects
from store.model.message import Message
from store.model.parts import AnyPart, Part, ToolOutput, output_parts, replace_part
from store.model.window import Edit, SentMessage

CACHE_POINTS = "$cachePoints"
"""Bedrock's ``cachePoint`` blocks that follow a part, or that a message begins with."""
QUOTES_OPENING = "<earlier_passages>"
"""Begins the block that a user's message has for one turn only."""
_MOST_MARKS = 4
_LOOK_BACK = 18
"""A mark finds an earlier request's entry within about 20 blocks."""
_HOUR = "1h"

_Address = tuple[Any, Any]
"""Where a block is: a list and an index. For content that is plain text, its holder and its key."""
_Change = Callable[[Any], Any]
"""Takes a mark, and returns the one to send in its place, or ``None``."""


class CacheMarks:
    """The rules. A subclass has one provider's spelling."""

    key: ClassVar[str]
    """The key under which a block has its mark."""

    def within_limits(self, sent: list[SentMessage], prefix: Prefix, edits: list[Edit]) -> list[SentMessage]:
        """Keep only the newest of the log's own marks, and shorten one for an hour that follows a shorter one."""
        marked = self._maybe_marked(sent)
        if not marked:
            return sent
        earlier = [*(tool[self.key] for tool in prefix.tools if self._is_marked(tool)), *prefix.marks]
        excess, follows_short = len(earlier) - _MOST_MARKS, not all(map(_lasts_an_hour, earlier))

        def counted(mark: Any) -> Any:
            nonlocal excess
            excess += 1
            return mark

        def allowed(mark: Any) -> Any:
            nonlocal excess, follows_short
            if (excess := excess - 1) >= 0:
                return None
            follows_short = follows_short or not _lasts_an_hour(mark)
            prefix.marks += (mark,)
            return self._spelled(mark, for_an_hour=not follows_short)

        for at in marked:
            self._changed(sent[at].message, counted)
        if excess > 0 and prefix.marks:
            raise PrefixChanged
        kept = list(sent)
        for at in marked:
            if (message := self._changed(sent[at].message, allowed)) is not sent[at].message:
                kept[at] = SentMessage(sent[at].position, message, sent[at].answers)
                edits.append(Edit("cache-mark", sent[at].position))
        return kept

    def marked(self, messages: list[Json]) -> list[int]:
        """The indexes of the messages that have a mark. One inside a result counts too."""
        indexes = {
            at
            for at, message in enumerate(messages)
            if type(content := message.get("content")) is list
            for block in content
            if type(block) is dict
            and (self.key in block or (type(block.get("content")) is list and self.marked([block])))
        }
        return sorted(indexes)

    def add(self, request: Json, marked: list[int], *, by_turn: bool = False) -> int:
        """Mark the ends of the prompt and of the history, in place. Returns how many older marks had to go.

        Only the messages that are `marked`, and those from the end of the last request on, are looked at.
        ``by_turn`` is for a history whose turns may open with quotes, which the next turn's request will not have.
        """
        start = 0 if by_turn else self._last_request_end(request["messages"])
        messages = [request["messages"][at] for at in marked if at < start] + request["messages"][start:]
        prompt = [(self._holder_of_tools(request), "tools"), (request, "system")]
        addresses, starts = self._addresses(prompt + [(message, "content") for message in messages])
        starts = starts[len(prompt) :]
        blocks = [holder[key] for holder, key in addresses]
        marks = {at: _lasts_an_hour(block[self.key]) for at, block in enumerate(blocks) if self._is_marked(block)}

        def last_markable(start: int, stop: int) -> int | None:
            return next((at for at in reversed(range(start, stop)) if self._takes_mark(blocks[at])), None)

        history = starts[0] if starts else len(blocks)
        end = last_markable(history, len(blocks))
        needed = [] if end is None else [end]
        if end is not None and (reply := _newest_reply(messages)):
            previous_end = last_markable(history, starts[reply])
            if previous_end is not None and end - previous_end > _LOOK_BACK:
                needed.append(previous_end)
        if by_turn:
            ends = (last_markable(history, stop) for stop in _lasting_ends(messages, starts, blocks))
            needed += [at for at in dict.fromkeys(ends) if at is not None and at not in needed]
        new = [at for at in needed if at not in marks]
        # Without the newest marks nothing new is cached, so the oldest ones in the history make way for them.
        spare = [at for at in marks if at >= history and at not in needed]
        removed = spare[: max(0, len(marks) + len(new) - _MOST_MARKS)]
        kept = {at: is_long for at, is_long in marks.items() if at not in removed}
        if (prompt_end := last_markable(0, history)) is not None and prompt_end not in kept:
            new.append(prompt_end)
        # A mark for an hour may not follow a shorter one.
        last_long = max((at for at, is_long in kept.items() if is_long), default=-1)
        for at in sorted([*new[: max(0, _MOST_MARKS - len(kept))], *removed], reverse=True):
            if at in removed:
                self._remove(*addresses[at])
            else:
                self._put(*addresses[at], {"ttl": _HOUR} if at < last_long else {})
        return len(removed)

    def _last_request_end(self, messages: list[Json]) -> int:
        """The last message before the newest reply that has a block which takes a mark."""
        for at in reversed(range(_newest_reply(messages) or 0)):
            if any(self._takes_mark(holder[key]) for holder, key in self._addresses([(messages[at], "content")])[0]):
                return at
        return 0

    def _addresses(self, holders: list[tuple[Json, str]]) -> tuple[list[_Address], list[int]]:
        """The blocks under these keys in the order in which they are read, and the number of each holder's first."""
        addresses: list[_Address] = []
        starts = []
        for holder, key in holders:
            starts.append(len(addresses))
            content = holder.get(key) or ()
            if type(content) is str:
                addresses.append((holder, key))
                continue
            for index, block in enumerate(content):
                if type(block) is dict:
                    if type(inner := block.get("content")) is list:  # A mark inside a result counts too.
                        addresses += [(inner, at) for at in range(len(inner)) if self._is_marked(inner[at])]
                    addresses.append((content, index))
        return addresses, starts

    def _is_marked(self, block: Any) -> bool:
        return type(block) is dict and bool(block.get(self.key))

    def _holder_of_tools(self, request: Json) -> Json:
        return request

    def unmarked(self, entry: Any) -> Any:
        """A message, or the system prompt under its key, as the provider compares it with an earlier one."""
        raise NotImplementedError

    def _takes_mark(self, block: Json | str) -> bool:
        raise NotImplementedError

    def _put(self, holder: Any, key: Any, settings: Json) -> None:
        raise NotImplementedError

    def _remove(self, blocks: list[Json], index: int) -> None:
        raise NotImplementedError

    def _maybe_marked(self, sent: list[SentMessage]) -> list[int]:
        """The indexes of the messages that are worth searching for marks."""
        raise NotImplementedError

    def _changed(self, message: Message, change: _Change) -> Message:
        """``message`` with its marks passed through ``change`` in order. The same object if none of them changes."""
        raise NotImplementedError

    def _spelled(self, mark: Any, *, for_an_hour: bool) -> Any:
        raise NotImplementedError


def _lasts_an_hour(mark: Any) -> bool:
    return isinstance(mark, dict) and mark.get("ttl") == _HOUR


def _lasting_ends(messages: list[Json], starts: list[int], blocks: list[Any]) -> list[int]:
    """Where the newest turn's quotes begin. As a turn opens, also where the last one did, if no mark looks so far."""
    is_quotes = (type(block) is dict and str(block.get("text")).startswith(QUOTES_OPENING) for block in blocks)
    ends = list(compress(range(len(blocks)), is_quotes))[-1:]
    openers = [at for at, message in enumerate(messages) if _opens_a_turn(message)]
    if len(openers) > 1 and openers[-1] == len(messages) - 1 and len(blocks) - starts[openers[-2]] > _LOOK_BACK:
        ends.append(starts[openers[-2]])
    return ends


def _opens_a_turn(message: Json) -> bool:
    results = (block.get("type") == "tool_result" or "toolResult" in block for block in objects(message["content"]))
    return message["role"] == "user" and not any(results)


def _newest_reply(messages: list[Json]) -> int | None:
    """Where the last run of the assistant's messages begins."""
    at = next((at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant"), None)
    while at and messages[at - 1]["role"] == "assistant":
        at -= 1
    return at


class CacheControl(CacheMarks):
    """Anthropic's mark is a key of the block that it marks."""

    key = "cache_control"

    def unmarked(self, entry: Any) -> Any:
        """Plain text is compared as a block, since it becomes one when it is marked."""
        if not isinstance(entry, dict):
            return entry
        plain = {key: value for key, value in entry.items() if key != self.key}
        for key in ("content", "system"):
            if isinstance(value := plain.get(key), list):
                plain[key] = list(map(self.unmarked, value))
            elif isinstance(value, str) and "type" not in plain:
                plain[key] = [{"type": "text", "text": value}]
        return plain

    def _takes_mark(self, block: Json | str) -> bool:
        if isinstance(block, str):
            return True
        return block.get("type") not in ("thinking", "redacted_thinking") and not block.get("defer_loading")

    def _put(self, holder: Any, key: Any, settings: Json) -> None:
        if type(block := holder[key]) is str:
            block = {"type": "text", "text": block}
            holder[key] = [block]
        block[self.key] = {"type": "ephemeral", **settings}

    def _remove(self, blocks: list[Json], index: int) -> None:
        del blocks[index][self.key]

    def _maybe_marked(self, sent: list[SentMessage]) -> list[int]:
        indexes = {
            at
            for at, outgoing in enumerate(sent)
            for part in outgoing.message.content
            if (part.extra is not None and self.key in part.extra)
            or type(part) is AnyPart
            or (type(part) is ToolOutput and type(part.output) is list)
        }
        return sorted(indexes)

    def _changed(self, message: Message, change: _Change) -> Message:
        content = self._changed_parts(message.content, change)
        return message if content is message.content else replace(message, content=content)

    def _changed_parts(self, parts: list[Part], change: _Change) -> list[Part]:
        new = [self._changed_part(part, change) for part in parts]
        return parts if all(map(operator.is_, new, parts)) else new

    def _changed_part(self, part: Part, change: _Change) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            inner = self._changed_parts(held, change)
            part = part if inner is held else replace(part, output=inner)
        keys = untyped_keys(part)
        if not (mark := keys.get(self.key)) or (new := change(mark)) is mark:
            return part
        new_keys = {**keys, self.key: new} if new else without(keys, self.key)
        return replace_part(part, extra=new_keys) if keys is part.extra else replace(part, value=new_keys)

    def _spelled(self, mark: Any, *, for_an_hour: bool) -> Any:
        return without(mark, "ttl") if _lasts_an_hour(mark) and not for_an_hour else mark


class CachePoints(CacheMarks):
    """Bedrock's mark is a block of its own, which follows the one that it marks."""

    key = "cachePoint"

    def __init__(self, *, beside_tools: bool) -> None:
        self._beside_tools = beside_tools
        """Whether the model takes a point after a tool's definition, call or result."""

    def unmarked(self, entry: Any) -> Any:
        return {
            key: [block for block in value if not self._is_marked(block)] if isinstance(value, list) else value
            for key, value in entry.items()
        }

    def _is_marked(self, block: Any) -> bool:
        return type(block) is dict and self.key in block

    def _holder_of_tools(self, request: Json) -> Json:
        return field(request, "toolConfig")

    def _takes_mark(self, block: Json | str) -> bool:
        """Bedrock refuses a point after reasoning, a video, or a document that it moves to the front of the message."""
        if isinstance(block, str) or "reasoningContent" in block or "video" in block:
            return False
        if document := field(block, "document"):
            return self._beside_tools and (document.get("format") == "pdf" or "citations" in document)
        return self._beside_tools or block.keys().isdisjoint(("toolSpec", "systemTool", "toolUse", "toolResult"))

    def _put(self, holder: Any, key: Any, settings: Json) -> None:
        holder.insert(key + 1, {self.key: {"type": "default", **settings}})

    def _remove(self, blocks: list[Json], index: int) -> None:
        del blocks[index]

    def _maybe_marked(self, sent: list[SentMessage]) -> list[int]:
        indexes = {
            at
            for at, outgoing in enumerate(sent)
            for holder in (outgoing.message, *outgoing.message.content)
            if holder.extra and CACHE_POINTS in holder.extra
        }
        return sorted(indexes)

    def _changed(self, message: Message, change: _Change) -> Message:
        def changed(extra: Json | None) -> Json | None:
            if not extra or not (old := objects(extra.get(CACHE_POINTS))):
                return extra
            points = list(filter(None, map(change, old)))
            return {**extra, CACHE_POINTS: points} if points else without(extra, CACHE_POINTS)

        extra = changed(message.extra)
        content = [replace_part(part, extra=changed(part.extra)) for part in message.content]
        new = replace(message, content=content, extra=extra)
        return message if new == message else new

    def _spelled(self, mark: Any, *, for_an_hour: bool) -> Any:
        return {"type": "default", **({"ttl": _HOUR if for_an_hour else "5m"} if "ttl" in mark else {})}
