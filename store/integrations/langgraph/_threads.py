"""The operations of a checkpointer, on a blocking store."""

import builtins
import heapq
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import UnsetType

from store import Conflict, Conversation, Message, Store, Window
from store.integrations.langgraph._forms import as_row, form_of
from store.integrations.langgraph._layout import CHECKPOINTS, CheckpointRecord
from store.integrations.langgraph._memory import Memories
from store.integrations.langgraph._placing import Placing
from store.integrations.langgraph._reading import record_of, records_of, tasks_of
from store.integrations.langgraph._upkeep import delete_runs
from store.integrations.langgraph._writing import Writer

_RETRIES = 100

T = TypeVar("T")
Saved = tuple[CheckpointTuple, dict[str, str]]
"""A checkpoint, and the path of each task that wrote after it."""


@dataclass(frozen=True)
class Threads:
    """Those that one owner may use."""

    db: Store
    owner: str | UnsetType
    memories: Memories
    serde: SerializerProtocol
    channel: str

    def chat(self, id: str) -> Conversation:
        return self.db.conversation(id, owner=self.owner)

    def ids(self) -> builtins.list[str]:
        return [info.id for info in self.db.conversations(owner=self.owner)]

    def use(self, id: str, work: Callable[[Writer], T]) -> T:
        memory = self.memories.of(id, self.chat)
        for _ in range(_RETRIES):
            with suppress(Conflict), memory.in_use(self.chat):  # Middleware or another process appended first.
                return work(Writer(memory, self.serde))
        with memory.in_use(self.chat):
            return work(Writer(memory, self.serde))

    def get(self, id: str, ns: str, checkpoint_id: str | None) -> CheckpointTuple | None:
        # The record is read before the rows are checked, so that they are at least as new as it is.
        record = record_of(self.chat(id), ns, checkpoint_id)
        return record and self._whole(id, record, None)

    def _whole(self, id: str, record: CheckpointRecord, filter: dict[str, Any] | None) -> CheckpointTuple | None:
        return self.use(id, lambda reader: reader.whole(record, filter))

    def list(
        self, id: str | None, ns: str | None, checkpoint_id: str | None, filter: dict[str, Any] | None, before: str | None
    ) -> Iterator[CheckpointTuple]:
        def records(id: str) -> Iterator[tuple[str, CheckpointRecord]]:
            return ((id, record) for record in records_of(self.chat(id), ns, before))

        ids = self.ids() if id is None else [id]
        for thread, record in heapq.merge(*map(records, ids), key=lambda found: found[1].id, reverse=True):
            if checkpoint_id in (None, record.id) and (saved := self._whole(thread, record, filter)):
                yield saved

    def delete(self, id: str) -> None:
        self.chat(id).delete()
        self.memories.forget(id)

    def delete_runs(self, id: str, run_ids: set[str]) -> None:
        if self.chat(id).state.list(CHECKPOINTS, limit=1):
            self.use(id, lambda reader: delete_runs(reader, run_ids))

    def oldest_first(self, id: str) -> Iterator[Saved]:
        chat = self.chat(id)
        for record in reversed([*records_of(chat)]):
            if saved := self._whole(id, record, None):
                yield saved, {task.id: task.path for task in tasks_of(chat, record.ns, record.id)}

    def fill(self, id: str, checkpoints: Iterable[Saved], *, is_paid: bool = False) -> None:
        """Make a new thread of these checkpoints, which come oldest first. If that fails, none of it stays."""
        if self.chat(id).info().created_at is not None:
            raise Conflict(f"There is already a conversation {id!r}, so nothing was copied into it. Delete it first.")
        try:
            for saved, paths in checkpoints:
                self._put_again(id, saved, paths, is_paid)
        except BaseException:
            self.delete(id)
            raise
        self.memories.forget(id)

    def _put_again(self, id: str, saved: CheckpointTuple, paths: dict[str, str], is_paid: bool) -> None:
        ns, checkpoint = saved.config["configurable"].get("checkpoint_ns", ""), saved.checkpoint
        parent = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
        self.use(id, lambda writer: writer.put(ns, parent, checkpoint, saved.metadata, {}, self.channel, is_paid))
        for number, (task, writes) in enumerate(groupby(saved.pending_writes or (), lambda write: write[0])):
            # Where the paths are not known, the writes at least keep their order.
            self._write_again(id, saved, [write[1:] for write in writes], task, paths.get(task, f"{number:06}"))

    def _write_again(
        self, id: str, saved: CheckpointTuple, writes: builtins.list[tuple[str, Any]], task: str, path: str
    ) -> None:
        ns = saved.config["configurable"].get("checkpoint_ns", "")
        writes.sort(key=lambda write: write[0] in WRITES_IDX_MAP)  # The others are numbered from 0.
        self.use(id, lambda writer: writer.put_writes(ns, saved.checkpoint["id"], writes, task, path))

    def has(self, id: str, ns: str, checkpoint_id: str) -> bool:
        return record_of(self.chat(id), ns, checkpoint_id) is not None

    def unless_logged(self, id: str, messages: builtins.list[BaseMessage]) -> builtins.list[Message] | None:
        """The messages; or ``None`` if they are the thread's current path, once those still on their way are on it."""

        def are_the_path(writer: Writer) -> bool:
            root, catalog = writer.memory.root, writer.memory.catalog
            found = catalog.identify(messages, self.serde)
            return Placing(root, found, None, is_guest=True).becomes_the_path()

        return None if self.use(id, are_the_path) else [as_row(form_of(one, self.serde)) for one in messages]

    def expect_reply(self, id: str, window: Window) -> None:
        self.use(id, lambda writer: setattr(writer.memory.root, "window", window))
