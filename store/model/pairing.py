"""Which call an output answers. This is the only place that decides it."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import TypeAlias

import msgspec

Place: TypeAlias = tuple[int, int]
"""Where a part is stored: its message's position, and its index."""

_REF = re.compile(r"m([0-9]{1,9})p([0-9]{1,9})")


def make_ref(position: int, index: int) -> str:
    """The short name of a part in its conversation."""
    return f"m{position}p{index}"


def parse_ref(ref: object) -> Place | None:
    found = _REF.fullmatch(ref.strip()) if isinstance(ref, str) else None
    return (int(found[1]), int(found[2])) if found else None


class OpenCall(msgspec.Struct, frozen=True):
    """A call that has no output yet. Ids and names are only compared, so any one-to-one spelling will do."""

    position: int
    index: int
    reply: int
    """The same for all calls of one reply, and higher for a later reply."""
    call_id: str | None
    name: str

    @property
    def place(self) -> Place:
        return self.position, self.index


_ByReply: TypeAlias = dict[int, dict[OpenCall, None]]
"""For each reply, its calls. Both are in order."""


class Pairing:
    """The open calls of a conversation, taken oldest first."""

    def __init__(self, pending: Iterable[OpenCall] = ()) -> None:
        self._open: _ByReply = {}
        # Most outputs answer the next open call, so this index is built only when an output does not.
        self._index: dict[tuple[str, str], _ByReply] | None = None
        for call in pending:
            self.open(call)

    def open(self, call: OpenCall) -> None:
        for replies in self._holding(call):
            replies.setdefault(call.reply, {})[call] = None

    def answer(self, call_id: str | None, name: str, closes: bool = True) -> OpenCall | None:
        """Find an output's call: the first match in the latest reply that has one. ``None`` if no call matches."""
        call = _first(self._open)
        if call is not None and (call.call_id != call_id if call_id else call.name != name):
            call = self._looked_up(call_id, name)
        if call is not None and closes:
            for replies in self._holding(call):
                del replies[call.reply][call]
                if not replies[call.reply]:
                    del replies[call.reply]
        return call

    def first_of(self, reply: int, count: int) -> list[OpenCall]:
        """The first ``count`` open calls of a reply."""
        return list(islice(self._open[reply], count)) if reply in self._open else []

    def _holding(self, call: OpenCall) -> list[_ByReply]:
        if self._index is None:
            return [self._open]
        by_id = ("id", call.call_id) if call.call_id else ("name without id", call.name)
        return [self._open, self._index.setdefault(("name", call.name), {}), self._index.setdefault(by_id, {})]

    def _looked_up(self, call_id: str | None, name: str) -> OpenCall | None:
        if self._index is None:
            self._index = {}
            for call in [call for calls in self._open.values() for call in calls]:
                self.open(call)
        if not call_id:
            return _first(self._index.get(("name", name)))
        by_id, by_name = _first(self._index.get(("id", call_id))), _first(self._index.get(("name without id", name)))
        return by_name if by_name is not None and (by_id is None or by_name.reply > by_id.reply) else by_id


def _first(replies: _ByReply | None) -> OpenCall | None:
    """The first call of the latest reply."""
    return next(iter(replies[next(reversed(replies))])) if replies else None
