"""Which call an output answers. This is the only place that decides it."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import TypeAlias

import msgspec

Place: TypeAlias = tuple[int, int]
"""Where a part is stored: its message's position, and its index."""

_ANY = ("any", "")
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


class Pairing:
    """The open calls of a conversation, taken oldest first."""

    def __init__(self, pending: Iterable[OpenCall] = ()) -> None:
        # For each way of finding a call: reply -> its calls, both in order.
        self._open: dict[tuple[str, str], dict[int, dict[OpenCall, None]]] = {}
        for call in pending:
            self.open(call)

    def open(self, call: OpenCall) -> None:
        for key in _keys(call):
            self._open.setdefault(key, {}).setdefault(call.reply, {})[call] = None

    def answer(self, call_id: str | None, name: str, closes: bool = True) -> OpenCall | None:
        """The first matching call of the nearest reply that has one. ``None`` for an orphan."""
        if call_id:
            call = self._first(("id", call_id))
            by_name = self._first(("name without id", name))
            if by_name is not None and (call is None or by_name.reply > call.reply):
                call = by_name
        else:
            call = self._first(("name", name))
        if call is not None and closes:
            for key in _keys(call):
                replies = self._open[key]
                del replies[call.reply][call]
                if not replies[call.reply]:
                    del replies[call.reply]
        return call

    def first_of(self, reply: int, count: int) -> list[OpenCall]:
        """The first ``count`` open calls of a reply."""
        return list(islice(self._open.get(_ANY, {}).get(reply, ()), count))

    def _first(self, key: tuple[str, str]) -> OpenCall | None:
        replies = self._open.get(key)
        return next(iter(next(reversed(replies.values())))) if replies else None


def _keys(call: OpenCall) -> tuple[tuple[str, str], ...]:
    return _ANY, ("name", call.name), ("id", call.call_id) if call.call_id else ("name without id", call.name)
