"""A conversation's rows as the saver and the middleware remember them, and where a checkpoint's new messages go.

The current path is all that was said on the way to the newest checkpoint. It grows at its end, and branches where a
graph goes back in time or rewrites its newest messages. A message that the state drops stays on it.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from store import Attempt, ConversationInfo, Entry, Message, NotFound, formats
from store.integrations.langgraph.messages import FORMAT, Catalog, MessageDump, StateMessage, as_row
from store.integrations.langgraph.records import RowPointer
from store.integrations.run import LONGEST_NAME, Run, entry_of


class MessageRow(msgspec.Struct, frozen=True):
    """A message that is stored in the conversation itself, and not in its state."""

    id: str
    position: int
    version: int
    dump: MessageDump
    own_id: str | None
    """The id that a graph gave it. A row that the host wrote or replaced has none."""


def _dumps(messages: list[Message]) -> list[MessageDump]:
    written = formats.write(FORMAT, messages)["messages"]
    if len(written) > len(messages) > 1:  # A row from another format can be several of LangChain's messages.
        return [_dumps([message])[0] for message in messages]
    return [MessageDump({**item["data"], "type": item["type"]}) for item in written]


def _rows(entries: list[Entry]) -> list[MessageRow]:
    rows = []
    for entry, dump in zip(entries, _dumps([entry.message for entry in entries]), strict=False):
        rows.append(MessageRow(entry.id, entry.position, entry.version, dump, dump.id))
        dump.fields.setdefault("id", entry.id)  # LangGraph would make up a new id for the host's row.
    return rows


def _characters(value: Any) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


class ThreadLog:
    """The rows of one conversation, kept in memory for as long as its version shows that they hold."""

    def __init__(self, name: str, run: Run) -> None:
        self.name, self.run, self.version = name, run, -1
        self.start = 0
        """The position from which the rows are read."""
        self.reloads = 0
        """How often anything but an append has changed the conversation."""
        self._reset()

    def _reset(self) -> None:
        self.path: list[MessageRow] = []
        self.characters = 0
        """Of the path's messages. Unlike their tokens, these count a file by its size."""
        self.on_path: dict[str | None, MessageRow] = {}
        self.by_key: dict[Hashable, list[MessageRow]] = {}
        self._aside: dict[tuple[str, int], MessageRow | None] = {}
        self._has_others = False
        """Whether there may be rows that are not in ``path``."""

    def _extend(self, rows: list[MessageRow]) -> None:
        self.path += rows
        for row in rows:
            self.characters += _characters(row.dump.fields)
            self.on_path[row.id] = row
            self.by_key.setdefault(row.dump.key, []).append(row)

    @property
    def end(self) -> int:
        return self.path[-1].position + 1 if self.path else 0

    def sync(self, info: ConversationInfo | None = None) -> None:
        # The version is read first. If it is behind the rows, the next write fails its `expect`.
        version = (info or self.run.chat.info(totals=False)).version
        if version == self.version:
            return
        if entries := self._appended(version):
            self._extend(_rows(entries))
        else:
            entries = self.run.chat.entries(start=self.start) if version else []
            if self.start and not entries:
                self.start, entries = 0, self.run.chat.entries()
            self._reset()
            self._extend(_rows(entries))
            self._has_others = bool(self.start or (version and self.alternatives(self.end)))
            self.reloads += 1
        self._has_others |= any(entry.branches > 1 for entry in entries)
        self.version = version

    def _appended(self, version: int) -> list[Entry]:
        """What others have appended, if that accounts for every version since."""
        entries = self.run.chat.entries(start=self.end - 1) if self.path else []
        goes_on = entries and (entries[0].id, entries[0].version) == (self.path[-1].id, self.path[-1].version)
        is_all = {entry.version for entry in entries[1:]} == set(range(self.version + 1, version + 1))
        return entries[1:] if goes_on and is_all else []

    def row_of(self, id: str | None) -> MessageRow | None:
        """The newest on the path that holds the message with this id."""
        return rows[-1] if (rows := self.by_key.get(id)) and rows[-1].dump.id == id else None

    def named_row(self, pointer: RowPointer | None) -> MessageRow | None:
        """If it is on the current path. The version tells alternatives apart that have one id."""
        row = self.on_path.get(pointer.id) if pointer and pointer.log == self.name else None
        return row if row and pointer and row.version == pointer.version else None

    def row_aside(self, pointer: RowPointer) -> MessageRow | None:
        """On any branch; ``None`` if it was deleted."""
        if (key := (pointer.id, pointer.version)) not in self._aside:
            entry = entry_of(pointer.id, self.run.chat)
            if entry and entry.version != pointer.version and entry.branches > 1:
                # Of the alternatives that share an id, only one is listed under it.
                others = self.run.chat.branches(pointer.id)
                entry = next((other for other in others if (other.message.id, other.version) == key), entry)
            self._aside[key] = _rows([entry])[0] if entry else None
        return self._aside[key]

    def alternatives(self, at: int) -> list[MessageRow]:
        """Those that were set aside from this place."""
        with suppress(NotFound):
            return _rows([entry for entry in self.run.chat.branches(at) if entry.id not in self.on_path])
        return []

    def switch(self, id: str) -> None:
        with suppress(NotFound):  # A prune took it, so there is nothing to go back to.
            self.run.chat.switch(id, expect=self.version)
            self.sync()

    def complete(self, call_id: str | None, output: Callable[[], Message]) -> MessageRow | None:
        """Middleware stores an output without its id when a step breaks off. A later one takes its place."""
        for row in takewhile(lambda row: call_id and row.dump.fields["type"] == "tool", reversed(self.path)):
            if row.dump.id is None and row.dump.fields.get("tool_call_id") == call_id:
                self.run.chat.replace(row.id, output(), expect=self.version)
                self.sync()
                return self.on_path.get(row.id)
        return None

    def was_removed(self, message: StateMessage) -> bool:
        """Whether a message that a running graph still has was a row, and is now on no branch."""
        if (pointer := message.pointer) and pointer.log == self.name:
            return not (self.named_row(pointer) or self.row_aside(pointer))
        id = message.dump.id
        return bool(id and id in self.run.stamps and id not in self.on_path and entry_of(id, self.run.chat) is None)

    def is_free(self, id: str | None) -> bool:
        """Whether a new row can have this id, which must name no other row on any branch."""
        if not id or len(id) > LONGEST_NAME or not id.isprintable() or id in self.on_path:
            return False
        return id not in self.run.stamps and (not self._has_others or entry_of(id, self.run.chat) is None)

    def append(self, messages: list[Message], at: int, *, is_billed: bool) -> list[MessageRow]:
        options: dict[str, Any] = {} if at == self.end else {"at": at, "keep": True, "window": None}
        appended = self.run.add(messages, is_billed=is_billed, expect=self.version, **options)
        assert appended is not None
        ids = [message.id for message in messages if message.id]
        if options or len(ids) < len(messages) or (appended.position, appended.version) != (at, self.version + 1):
            self.sync()
            return [row for row in self.path if row.version == appended.version and row.position >= appended.position]
        self.version, stored = appended.version, enumerate(zip(ids, _dumps(messages), strict=True), at)
        self._extend(rows := [MessageRow(id, position, self.version, dump, id) for position, (id, dump) in stored])
        return rows


@dataclass
class Placement:
    """One checkpoint's messages, on their way into a log. A checkpoint's tip is the newest row that leads to it."""

    log: ThreadLog
    messages: list[StateMessage]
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

    def place(self, catalog: Catalog) -> str | None:
        """Append what is new, put names for the rows in ``messages``, and return the new tip."""
        log, rows = self.log, self._rows()
        if self.tip and self.tip not in log.on_path and self._has_left_the_path(rows):
            log.switch(self.tip)
            rows = self._rows()
        while self._add(rows):
            self.is_rewound, rows = True, self._rows()
        previous = None
        for number, (message, row) in enumerate(zip(self.messages, rows, strict=True)):
            if row and not ((named_row := log.named_row(message.pointer)) and named_row.id == row.id):
                pointer, is_whole = RowPointer(log.name, row.id, row.version), message.dump == row.dump
                self.messages[number] = catalog.point(message.dump, pointer, is_whole=is_whole, previous=previous)
            previous = self.messages[number].name or None
        return newest.id if (newest := self._newest(rows)) else self.tip

    def becomes_the_path(self) -> bool:
        """If the messages go on from the whole current path, append the rest of them. No row is named."""
        rows, path = self._rows(), self.log.path
        if not path or rows[: len(path)] != path:
            return False
        self._add(rows)
        return [row and row.id for row in rows] == list(self.log.on_path)

    def _has_left_the_path(self, rows: list[MessageRow | None]) -> bool:
        """A subgraph may have made the same branch already. The newest message that has a row tells."""
        if self.is_led or (self.is_shared and not self.is_rewound):
            return False
        pairs = zip(reversed(self.messages), reversed(rows), strict=True)
        return next((row is None for message, row in pairs if row or message.pointer), True)

    def _tip_position(self) -> int:
        return row.position if (row := self.log.on_path.get(self.tip)) else -1

    def _newest(self, rows: list[MessageRow | None]) -> MessageRow | None:
        return max(filter(None, [*rows, self.log.on_path.get(self.tip)]), key=lambda row: row.position, default=None)

    def _rows(self) -> list[MessageRow | None]:
        """For each message, its row on the current path."""
        rows: list[MessageRow | None] = []
        tip = self._tip_position()
        last = -1 if self.is_whole else tip
        for message in self.messages:
            row, dump = self.log.named_row(message.pointer), message.dump
            if row is None or (row.position <= last and not dump.id):
                # Messages without ids can repeat, so only their order tells them apart.
                similar = [row for row in self.log.by_key.get(dump.key, ()) if dump.id or row.position > last]
                row = next((row for row in similar if row.dump.fields == dump.fields), None)
                row = row or (self.log.row_of(dump.id) if self.is_led else None)
            rows.append(row)
            last = row.position if row else last
        return rows

    def _add(self, rows: list[MessageRow | None]) -> bool:
        """Put the new messages' rows in ``rows``; or return ``True`` after switching to a branch that has the first."""
        log = self.log
        for number, message in enumerate(self.messages):
            if rows[number] is None and message.dump.id:
                rows[number] = log.complete(message.dump.fields.get("tool_call_id"), partial(as_row, message.dump))
        stop = newest.position + 1 if (newest := self._newest(rows)) else 0
        if self.is_rewound and stop < log.end and (newest or not (self.tip or self.is_shared)):
            log.run.chat.truncate(stop, keep=True, expect=log.version)
            log.sync()
        new, at = self._new(rows)
        if not new or (self.is_shared and stop != log.end):
            return False
        if (first := self.messages[new[0]].dump).id and not log.is_free(first.id):
            for equal in (row for row in log.alternatives(at) if row.dump.fields == first.fields):
                version = log.version
                log.switch(equal.id)
                return log.version != version
        for number, row in zip(new, self._append([self.messages[number] for number in new], at), strict=False):
            rows[number] = row
        return False

    def _append(self, messages: list[StateMessage], at: int) -> list[MessageRow]:
        stored, taken, unbilled, is_billed = [], set[str | None](), [], False
        for message in messages:
            is_free = (id := message.dump.id) not in taken and self.log.is_free(id)
            taken.add(id)
            stored.append(row := replace(as_row(message.dump), id=id if is_free else None))
            # A reply whose id is taken is another version of one that is stored.
            if row.role == "assistant" and (self.is_billed(id) or self._is_elsewhere(message) or (id and not is_free)):
                is_billed = True
            elif row.role == "assistant":
                unbilled.append(row)
        rows = self.log.append(stored, at, is_billed=is_billed)
        for reply in unbilled if is_billed else ():
            self.log.run.chat.bill(Attempt().end(reply))
        return rows

    def _is_elsewhere(self, message: StateMessage) -> bool:
        return message.pointer is not None and message.pointer.log != self.log.name

    def _new(self, rows: list[MessageRow | None]) -> tuple[list[int], int]:
        """Which messages to append, and at which position. One that stands before older rows cannot be a row."""
        log, tip = self.log, self._tip_position()
        start = len(rows) if self.is_whole else 0
        while start and not ((row := rows[start - 1]) and (tip < 0 or row.position <= tip)):
            start -= 1
        new = [
            number
            for number, message in enumerate(self.messages[start:], start)
            if rows[number] is None
            and message.dump.fields["type"] != "remove"
            and not (log.name and self._is_elsewhere(message))
            and not log.was_removed(message)
        ]
        rewritten = {number: row.position for number in new if (row := log.row_of(self.messages[number].dump.id))}
        at = log.end
        if new and new[0] in rewritten:
            kept = max((row.position for row in rows if row), default=-1) if self.is_whole else at - 2
            at = rewritten[new[0]] if rewritten[new[0]] > kept else at
        return [number for number in new if rewritten.get(number, at) >= at], at
