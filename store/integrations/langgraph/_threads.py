"""The operations of a checkpointer, on a blocking store."""

import builtins
import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import UnsetType

from store import Conflict, Conversation, Message, Store, Window
from store.integrations.langgraph._forms import as_row, form_of
from store.integrations.langgraph._layout import CHECKPOINTS, CheckpointRecord
from store.integrations.langgraph._memory import Memories
from store.integrations.langgraph._placing import Placing
from store.integrations.langgraph._reading import record_of, records_of
from store.integrations.langgraph._upkeep import delete_runs
from store.integrations.langgraph._writing import Writer

_RETRIES = 100

T = TypeVar("T")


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
        return self.whole(id, record, None) if record else None

    def whole(self, id: str, record: CheckpointRecord, filter: dict[str, Any] | None) -> CheckpointTuple | None:
        return self.use(id, lambda reader: reader.whole(record, filter))

    def list(
        self,
        id: str | None,
        ns: str | None,
        checkpoint_id: str | None,
        filter: dict[str, Any] | None,
        before: str | None,
    ) -> Iterator[CheckpointTuple]:
        def records(id: str) -> Iterator[tuple[str, CheckpointRecord]]:
            return ((id, record) for record in records_of(self.chat(id), ns, before))

        ids = self.ids() if id is None else [id]
        for thread, record in heapq.merge(*map(records, ids), key=lambda found: found[1].id, reverse=True):
            if checkpoint_id in (None, record.id) and (saved := self.whole(thread, record, filter)):
                yield saved

    def delete(self, id: str) -> None:
        self.chat(id).delete()
        self.memories.forget(id)

    def delete_runs(self, id: str, run_ids: set[str]) -> None:
        if self.chat(id).state.list(CHECKPOINTS, limit=1):
            self.use(id, lambda reader: delete_runs(reader, run_ids))

    def unless_logged(self, id: str, messages: builtins.list[BaseMessage]) -> builtins.list[Message] | None:
        """The messages; or ``None`` if they are the thread's current path, once those still on their way are on it."""

        def are_the_path(writer: Writer) -> bool:
            root, catalog = writer.memory.root, writer.memory.catalog
            found = catalog.identify(messages, self.serde)
            return Placing(root, found, None, is_guest=True).becomes_the_path()

        return None if self.use(id, are_the_path) else [as_row(form_of(one, self.serde)) for one in messages]

    def expect_reply(self, id: str, window: Window) -> None:
        self.use(id, lambda writer: setattr(writer.memory.root, "window", window))
