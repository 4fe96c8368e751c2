"""Decides which of a checkpoint's messages are new, and where in the conversation they go.

The current path is all that was said on the way to the newest checkpoint. It grows at its end, and branches where a
graph goes back in time or rewrites its newest messages. A message that the state drops stays on it.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from langchain_core.messages import BaseMessage

from store.integrations.langgraph.catalog import Catalog, NamedMessage, Spans, dump_in
from store.integrations.langgraph.messages import MessageDump, MessageRow, ThreadLog
from store.integrations.langgraph.records import Changes

_FIELDS, _EXTRA_FIELDS = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
_EMPTY: dict[type, Any] = {dict: {}, list: []}
"""Most fields are empty. With one object for them all, a comparison has less memory to read."""


@dataclass
class Placement:
    """One checkpoint's messages, on their way into a log. A checkpoint's tip is the newest row that leads to it."""

    log: ThreadLog
    messages: list[NamedMessage | MessageDump]
    """The messages, from `Catalog.identify`."""
    tip: str | None
    """That of the parent checkpoint."""
    _: KW_ONLY
    is_whole: bool = True
    """Whether these are all of the channel's messages, or only what a step wrote to it."""
    is_rewound: bool = False
    """Whether the parent checkpoint is not the newest, so that what follows its tip must become a branch."""
    is_shared: bool = False
    """Whether others may be writing this log too, so that it may only be continued from its very end."""
    is_billed: Callable[[str | None], bool] = lambda id: False
    """Whether the ledger has the request of the reply with this id already."""
    is_led: bool = False
    """Whether middleware is ahead. It has then chosen the branch, and its version of a message is the final one."""

    def place(self, catalog: Catalog, changes: Changes) -> str | None:
        """Append what is new, put names for the rows in ``messages``, and return the new tip."""
        log = self.log
        rows = self._rows()
        if self.tip and self.tip not in log.on_path and self._has_left_the_path(rows):
            log.switch(self.tip)
            rows = self._rows()
        while self._add(rows):
            self.is_rewound, rows = True, self._rows()
        previous = None
        for number, (message, row) in enumerate(zip(self.messages, rows, strict=True)):
            if row and not (
                isinstance(message, NamedMessage) and (named_row := self._named_row(message)) and named_row.id == row.id
            ):
                message = self.messages[number] = catalog.point(dump_in(message), log, row, previous, changes)
            previous = message if isinstance(message, NamedMessage) else None
        newest = self._newest(rows)
        return newest.id if newest else self.tip

    def becomes_the_path(self) -> bool:
        """If the messages go on from the whole current path, append the rest of them. No row is named."""
        rows, path = self._rows(), self.log.path
        if not path or rows[: len(path)] != path:
            return False
        self._add(rows)
        return [row and row.id for row in rows] == list(self.log.on_path)

    def _has_left_the_path(self, rows: list[MessageRow | None]) -> bool:
        """Middleware may have made the same branch already. The newest message that has a row tells."""
        if self.is_led or (self.is_shared and not self.is_rewound):
            return False
        for message, row in zip(reversed(self.messages), reversed(rows), strict=True):
            if row or (isinstance(message, NamedMessage) and message.pointer):
                return row is None
        return True

    def _named_row(self, named: NamedMessage) -> MessageRow | None:
        pointer = named.pointer
        row = self.log.on_path.get(pointer.id) if pointer and pointer.log == self.log.name else None
        return row if row and pointer and row.version == pointer.version else None

    def _tip_position(self) -> int:
        row = self.log.on_path.get(self.tip or "")
        return row.position if row else -1

    def _newest(self, rows: list[MessageRow | None]) -> MessageRow | None:
        candidates = filter(None, [*rows, self.log.on_path.get(self.tip or "")])
        return max(candidates, key=lambda row: row.position, default=None)

    def _rows(self) -> list[MessageRow | None]:
        """For each message, its row on the current path."""
        rows: list[MessageRow | None] = []
        tip = self._tip_position()
        last = -1 if self.is_whole else tip
        for message in self.messages:
            row, dump = self._named_row(message) if isinstance(message, NamedMessage) else None, dump_in(message)
            if row is None or (row.position <= last and not dump.id):
                # Messages without ids can repeat, so only their order tells them apart.
                similar = [row for row in self.log.with_key(dump.key) if dump.id or row.position > last]
                row = next((row for row in similar if row.dump.fields == dump.fields), None)
                if row is None and dump.id and not self.is_rewound:
                    # Middleware has stored its own version of this message since the checkpoint before.
                    row = next((row for row in similar if self.is_led or row.position > tip >= 0), None)
            rows.append(row)
            last = row.position if row else last
        return rows

    def _add(self, rows: list[MessageRow | None]) -> bool:
        """Put the new messages' rows in ``rows``; or return ``True`` after switching to a branch that has the first."""
        for number, message in enumerate(self.messages):
            if rows[number] is None:
                rows[number] = self.log.complete(dump_in(message))
        log, newest = self.log, self._newest(rows)
        stop = newest.position + 1 if newest else 0
        if self.is_rewound and (newest or not (self.tip or self.is_shared)):
            log.set_aside(stop)
        if self.is_shared and stop != log.end:
            return False
        new, at = self._new(rows)
        if not new:
            return False
        dumps = [dump_in(self.messages[number]) for number in new]
        ids: list[str | None] = []
        taken: set[str | None] = set()
        for dump in dumps:
            ids.append(dump.id if dump.id not in taken and log.is_free(dump.id) else None)
            taken.add(dump.id)
        if dumps[0].id and not ids[0] and (alternative := log.alternative(dumps[0], at)):
            version = log.version
            log.switch(alternative)
            return log.version != version
        billed = [
            self.is_billed(dump.id) or self._is_elsewhere(number) or bool(dump.id and not id)
            for number, dump, id in zip(new, dumps, ids, strict=True)
        ]
        for number, row in zip(new, log.append(dumps, ids, billed, at), strict=False):
            rows[number] = row
        return False

    def _is_elsewhere(self, number: int) -> bool:
        message = self.messages[number]
        return (
            isinstance(message, NamedMessage) and message.pointer is not None and message.pointer.log != self.log.name
        )

    def _new(self, rows: list[MessageRow | None]) -> tuple[list[int], int]:
        """Which messages to append, and at which position. One that stands before older rows cannot be a row."""
        log, tip = self.log, self._tip_position()
        start = len(rows) if self.is_whole else 0
        while start and not ((row := rows[start - 1]) and (tip < 0 or row.position <= tip)):
            start -= 1
        new = [
            number
            for number in range(start, len(rows))
            if rows[number] is None
            and dump_in(self.messages[number]).fields["type"] != "remove"
            and not (log.name and self._is_elsewhere(number))
            and not was_removed(self.messages[number], log)
        ]
        rewritten = {
            number: earlier[-1].position
            for number in new
            if (id := dump_in(self.messages[number]).id) and (earlier := log.with_key(id))
        }
        at = log.end
        if new and new[0] in rewritten:
            kept = max((row.position for row in rows if row), default=-1) if self.is_whole else at - 2
            at = rewritten[new[0]] if rewritten[new[0]] > kept else at
        return [number for number in new if rewritten.get(number, at) >= at], at


def was_removed(message: NamedMessage | MessageDump, log: ThreadLog) -> bool:
    """Whether a message that a running graph still has was a row of the log, and has been deleted."""
    pointer = message.pointer if isinstance(message, NamedMessage) else None
    if pointer and pointer.log == log.name:
        return log.row(pointer.id, pointer.version) is None
    return log.was_removed(dump_in(message).id)


class LastMessages:
    """The messages of the checkpoint that was stored last. The next one mostly begins with them, and only adds to them.

    Times are spelled as a checkpoint's ``ts`` is, so they compare as text.
    """

    def __init__(self) -> None:
        self.messages: list[BaseMessage] = []
        self.spans: Spans = []
        self.last: NamedMessage | None = None
        self._values: list[Any] = []
        """Those of all the messages' fields. One flat list is compared faster than a dict for each message."""
        self._made_at, self._compared_at = "", _now()

    def begins(self, messages: list[BaseMessage], made_at: str) -> bool:
        """A node can change any message in place, so all their fields must be compared.

        Where quick nodes run ahead of the saver, one comparison serves all the checkpoints that were made before it.
        """
        same = messages[: len(self.messages)]
        is_covered = self._made_at < made_at < self._compared_at
        if is_covered and len(same) == len(self.messages) and all(map(is_, same, self.messages)):
            return True
        now, values = _now(), list(chain.from_iterable(map(dict.values, map(_FIELDS, same))))
        if values != self._values or any(map(_EXTRA_FIELDS, same)):
            return False
        self.messages, self._compared_at = same, now
        return True

    def extend(
        self, messages: list[BaseMessage], added: list[NamedMessage | MessageDump], spans: Spans, made_at: str
    ) -> None:
        """``added`` stands for the new messages. Their own texts are kept, since the same object compares at once."""
        for message, identified in zip(messages[len(self.messages) :], added, strict=True):
            fields = dump_in(identified).fields
            for name, value in message.__dict__.items():
                kept = value if type(value) is str and value == fields.get(name) else fields.get(name)
                self._values.append(kept or _EMPTY.get(type(kept), kept))
        if added:
            self.last = added[-1] if isinstance(added[-1], NamedMessage) else None
        self.messages, self.spans, self._made_at = list(messages), spans, made_at


def _now() -> str:
    return datetime.now(UTC).isoformat()
