"""Anthropic's prompt cache, simulated: exact prefixes that end at marks, found by looking back up to 20 blocks."""

import hashlib
import json
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from store import Message

_LOOK_BACK, _LEAST_TOKENS = 20, 1024
_WRITE_PRICE, _READ_PRICE = 1.25, 0.1


def blocks_of(request: dict[str, Any]) -> list[tuple[str, bool]]:
    """Each block in the order in which it is read, without its mark, and whether it had one."""
    held = [("tools", request.get("tools")), ("system", request.get("system"))]
    held += [(message["role"], message["content"]) for message in request["messages"]]
    return [
        (json.dumps([role, {key: block[key] for key in block if key != "cache_control"}]), "cache_control" in block)
        for role, content in held
        for block in ([{"type": "text", "text": content}] if isinstance(content, str) else content or ())
    ]


def extends(request: dict[str, Any], before: dict[str, Any]) -> bool:
    new, old = ([text for text, _ in blocks_of(one)] for one in (request, before))
    return new[: len(old)] == old


@dataclass
class PromptCache:
    """Nothing in it expires, as in a loop whose steps are under five minutes apart."""

    total: int = 0
    read: int = 0
    written: int = 0
    _entries: set[bytes] = field(default_factory=set)

    def serve(self, request: dict[str, Any]) -> None:
        blocks = blocks_of(request)
        ends = list(accumulate(Message("user", text).estimated_tokens() for text, _ in blocks))
        keys = list(
            accumulate(blocks, lambda key, block: hashlib.sha256(key + block[0].encode()).digest(), initial=b"")
        )[1:]
        marks = [at for at, (_, is_marked) in enumerate(blocks) if is_marked and ends[at] >= _LEAST_TOKENS]
        reached = {at for mark in marks for at in range(max(0, mark - _LOOK_BACK), mark + 1)}
        read = max((ends[at] for at in reached if keys[at] in self._entries), default=0)
        self._entries |= {keys[mark] for mark in marks}
        self.total += ends[-1]
        self.read += read
        self.written += ends[marks[-1]] - read if marks else 0

    @property
    def bill(self) -> float:
        """In tokens at the plain input price."""
        return self.total - self.read - self.written + _READ_PRICE * self.read + _WRITE_PRICE * self.written
