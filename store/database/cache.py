"""What a store keeps in memory of its conversations, within a bound in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

MOST_BYTES = 256 * 2**20


class Cache:
    """One value for each conversation. Those that were used longest ago make room for new ones.

    A value is taken out while it is in use, so no two threads have the same one, and an error leaves none half changed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._taken: dict[str, object] = {}
        """For each conversation whose value may come back, the ticket that it must come with."""
        self.size = 0

    def take(self, id: str) -> tuple[Any, object]:
        """The value or ``None``, and a ticket for `give_back`. Take it before reading what the next is made of."""
        with self._lock:
            ticket = self._taken[id] = object()
            return self._remove(id), ticket

    def give_back(self, id: str, ticket: object, value: Any, size: int) -> None:
        """Keep ``value``, unless it is ``None``, or its conversation was forgotten or taken again meanwhile."""
        with self._lock:
            if self._taken.get(id) is not ticket:
                return
            del self._taken[id]
            if value is not None and size <= MOST_BYTES:
                self._values[id] = value, size
                self.size += size
                while self.size > MOST_BYTES:
                    self._remove(next(iter(self._values)))

    def forget(self, ids: Iterable[str]) -> None:
        with self._lock:
            for id in ids:
                self._taken.pop(id, None)
                self._remove(id)

    def clear(self) -> None:
        with self._lock:
            self._values, self._taken, self.size = OrderedDict(), {}, 0

    def _remove(self, id: str) -> Any:
        value, size = self._values.pop(id, (None, 0))
        self.size -= size
        return value
