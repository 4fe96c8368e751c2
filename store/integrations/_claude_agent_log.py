"""One transcript of Claude Code, in a conversation.

A batch of entries is first put in state whole, under the next number that is free. That one write makes it durable, and
puts the batches of all processes in one order. It is then indexed: one append stores its messages as rows, and takes
their content out of the batch. If a writer dies in between, the next one indexes the batch.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec.structs import replace

from store import Conflict, Conversation, InvalidMessage, LimitExceeded, Message, NotFound
from store.integrations._binding import needs_extra
from store.integrations._claude_agent_lines import (
    MARK,
    Json,
    Line,
    as_letters,
    digest,
    message_in,
    with_content,
    without_content,
)

with needs_extra("claude-agent"):
    from claude_agent_sdk import fold_session_summary

if TYPE_CHECKING:
    from claude_agent_sdk import SessionKey

_BATCHES, _UUIDS = f"{MARK}/batches", f"{MARK}/uuids"


class _Batch(TypedDict):
    lines: list[Line]
    is_indexed: bool


class _Head(TypedDict):
    """A slow writer can put back an older one, so whoever reads it also reads the batches after it."""

    batches: int
    summary: Json
    """The SDK's own fold of that many batches."""


class SessionLog:
    def __init__(self, chat: Conversation, key: "SessionKey") -> None:
        self._chat, self._key = chat, key

    def append(self, entries: Sequence[Any]) -> None:
        while True:
            number = self._index_all()
            if not (new := self._unseen(entries)):
                return
            batch: _Batch = {"lines": [{"entry": entry} for entry in new], "is_indexed": False}
            if self._chat.state.put(_BATCHES, _name(number), batch, if_absent=True):
                self._index_all()
                return

    def entries(self) -> list[Json] | None:
        batches = self._batches_from(0)
        if not batches:
            return None
        # A batch is never indexed before its rows are there, so they are read second.
        rows = {message.id: message for message in self._chat.messages()}
        return [entry for batch in batches for entry in _entries(batch, rows)]

    def summary(self) -> Json:
        head = self._head()
        for batch in self._batches_from(head["batches"]):
            head = self._after(head, batch)
        return head["summary"]

    def _head(self) -> _Head:
        head: _Head = self._chat.state.get(MARK, "head", {"batches": 0, "summary": {}})
        return head

    def _batches_from(self, number: int) -> list[_Batch]:
        return [batch for _, batch in self._chat.state.list(_BATCHES, after=_name(number - 1) if number else None)]

    def _after(self, head: _Head, batch: _Batch) -> _Head:
        summary = head["summary"]
        if self._key.get("subpath") is None:
            rows = {line["row"]: self._row(line["row"]) for line in batch["lines"] if "row" in line}
            previous: Any = {"session_id": self._key["session_id"], "mtime": 0, "data": summary}
            entries: Any = _entries(batch, rows)
            summary = fold_session_summary(previous, self._key, entries)["data"]
        return {"batches": head["batches"] + 1, "summary": summary}

    def _unseen(self, entries: Sequence[Json]) -> list[Json]:
        """The SDK sends a batch again after a failure, and a resumed session repeats lines."""
        new, seen = [], set()
        for entry in entries:
            name = _uuid_name(entry)
            if name is None or not (name in seen or self._chat.state.get(_UUIDS, name)):
                new.append(entry)
                seen.add(name)
        return new

    def _index_all(self) -> int:
        """Returns how many batches there are."""
        head = self._head()
        while True:
            version = self._chat.info().version
            batch = self._chat.state.get(_BATCHES, _name(head["batches"]))
            if batch is None:
                return head["batches"]
            after = self._after(head, batch)
            try:
                if not batch["is_indexed"]:
                    self._index(_name(head["batches"]), batch, after, version)
            except Conflict:
                if self._chat.info().version == version:
                    raise
            else:
                head = after

    def _index(self, name: str, batch: _Batch, head: _Head, version: int) -> None:
        uuids = dict.fromkeys(filter(None, (_uuid_name(line["entry"]) for line in batch["lines"])), True)

        def write(messages: list[Message], lines: list[Line], expect: int | None) -> None:
            state = {_BATCHES: {name: {"lines": lines, "is_indexed": True}}, _UUIDS: uuids, MARK: {"head": head}}
            self._chat.append(messages, expect=expect, state=state)  # type: ignore[arg-type]

        lines, rows, stored = self._split(name, batch)
        try:
            for id, before in stored.items():
                if (row := rows.pop(id)) != before:
                    self._extend(id, before, row, version)
                    version += 1
            write(list(rows.values()), lines, version)
        except (InvalidMessage, LimitExceeded):
            # These entries stay whole. Otherwise one that makes no row would stop the session for good.
            write([], batch["lines"], None)

    def _split(self, name: str, batch: _Batch) -> tuple[list[Line], dict[str, Message], dict[str, Message]]:
        """The lines without their content, the rows that have it, and those of the rows that are stored already."""
        lines: list[Line] = []
        rows: dict[str, Message] = {}
        stored: dict[str, Message] = {}
        for index, line in enumerate(batch["lines"]):
            place = f"{name}.{index}"
            message = message_in(line["entry"], place)
            if message is None or (id := message.id) is None:
                lines.append(line)
                continue
            if message.role != "assistant":
                rows[id], start = message, 0
            else:
                if id not in rows and (before := self._row(id)):
                    rows[id] = stored[id] = before
                rows[id], start = _joined(rows.get(id), message, place)
            lines.append(without_content(line["entry"], message, start))
        return lines, rows, stored

    def _extend(self, id: str, before: Message, row: Message, version: int) -> None:
        """An earlier batch had the first lines of this reply. A later line can report more tokens than they did."""
        if row.usage != before.usage and row.model:
            with suppress(NotFound):
                self._chat.spend(row.model, row.usage, of=id)
        self._chat.replace(id, row, expect=version)

    def _row(self, id: str) -> Message | None:
        try:
            return self._chat.entry(id).message
        except NotFound:
            return None


def _joined(row: Message | None, line: Message, place: str) -> tuple[Message, int]:
    """The reply with one more line, and where that line's parts start. Joining a line again changes nothing."""
    if row is None:
        return replace(line, metadata={MARK: {place: 0}}), 0
    metadata = row.metadata or {}
    starts = metadata.get(MARK, {})
    if place in starts:
        return row, starts[place]
    joined = replace(
        row,
        content=[*row.content, *line.content],
        usage=line.usage or row.usage,
        stop_reason=line.stop_reason or row.stop_reason,
        metadata={**metadata, MARK: {**starts, place: len(row.content)}},
        extra=None,
    )
    return joined, len(row.content)


def _entries(batch: _Batch, rows: dict[Any, Any]) -> list[Json]:
    """A line whose message has been pruned or truncated goes with it."""
    lines = (line for line in batch["lines"] if "row" not in line or rows.get(line["row"]))
    return [with_content(line, rows[line["row"]]) if "row" in line else line["entry"] for line in lines]


def _name(number: int) -> str:
    return as_letters(f"{number:08x}")


def _uuid_name(entry: Json) -> str | None:
    return digest(uuid) if isinstance(uuid := entry.get("uuid"), str) and uuid else None
