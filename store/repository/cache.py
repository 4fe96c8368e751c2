"""The store's one cache: how each conversation ended when this store last appended to it.

With that, the next append can be written at once, on condition that the conversation's ``write_mark`` is unchanged.
It holds no message content, and nothing in it is ever handed to a caller.
"""

import sys
import threading
from collections import OrderedDict

import msgspec

from store.database import forking
from store.database.conversations import Head
from store.model.steps import OpenCall, Row

_ROOM_BYTES = 8 * 2**20
# What Python takes for the objects of an entry and of an open call, apart from their texts.
_ENTRY_BYTES, _CALL_BYTES = 1_000, 200


class ConversationEnd(msgspec.Struct, frozen=True, gc=False):
    """What placing the next message takes."""

    head: Head
    last: Row | None
    """Without its message's content."""
    open_calls: list[OpenCall] | None
    """``None`` when they are too many to keep."""

    def size(self) -> int:
        size = _ENTRY_BYTES + sys.getsizeof(self.head.id) + sys.getsizeof(self.head.owner)
        for call in self.open_calls or ():
            size += _CALL_BYTES + sys.getsizeof(call.call_id) + sys.getsizeof(call.name)
        return size


class EndCache:
    """When it is full, the conversation that was appended to longest ago goes."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[ConversationEnd, int]] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()
        forking.watch(self)

    def get(self, id: str) -> ConversationEnd | None:
        entry = self._entries.get(id)
        return entry[0] if entry else None

    def put(self, end: ConversationEnd) -> None:
        size = end.size()
        with self._lock:
            self._drop(end.head.id)
            self._entries[end.head.id] = end, size
            self._used += size
            while self._used > _ROOM_BYTES:
                self._drop(next(iter(self._entries)))

    def forget(self, id: str) -> None:
        with self._lock:
            self._drop(id)

    def _drop(self, id: str) -> None:
        if entry := self._entries.pop(id, None):
            self._used -= entry[1]

    def before_fork(self) -> None:
        self._lock.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        self._lock.release()
