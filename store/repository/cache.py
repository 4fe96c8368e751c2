"""What a store remembers of its conversations. Nothing here is used until the database has confirmed it."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from store.database import forking

T = TypeVar("T")

_ENTRY_BYTES = 1_000


class Cache(Generic[T]):
    """The values that were put last, up to ``room`` bytes as stored."""

    def __init__(self, room: int) -> None:
        self._room, self._used = room, 0
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()
        forking.watch(self)

    def get(self, id: str) -> T | None:
        entry = self._entries.get(id)
        return entry[0] if entry else None

    def put(self, id: str, value: T, size: int) -> None:
        size += _ENTRY_BYTES
        with self._lock:
            self._drop(id)
            if size <= self._room // 4:
                self._entries[id] = value, size
                self._used += size
                while self._used > self._room:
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
