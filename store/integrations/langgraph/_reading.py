"""Reading a thread's checkpoints and writes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from store import Conversation
from store.integrations.langgraph._layout import (
    CHECKPOINTS,
    WRITES,
    CheckpointRecord,
    TaskRecord,
    checkpoint_key,
    decoded,
    task_key,
)
from store.integrations.langgraph._memory import Memory
from store.integrations.langgraph._values import GONE, Values

_PAGE = 100


def config_of(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def record_of(chat: Conversation, ns: str, id: str | None) -> CheckpointRecord | None:
    """Without ``id``, the newest."""
    if id:
        data = chat.state.get(CHECKPOINTS, checkpoint_key(ns, id))
    else:
        [(_, data)] = chat.state.list(CHECKPOINTS, prefix=checkpoint_key(ns), reverse=True, limit=1) or [("", None)]
    return None if data is None else decoded(data, CheckpointRecord)


def records_of(chat: Conversation, ns: str | None = None, before: str | None = None) -> Iterator[CheckpointRecord]:
    """Newest first. Without ``ns``, those of all namespaces."""
    if ns is None:
        found = [decoded(data, CheckpointRecord) for _, data in chat.state.list(CHECKPOINTS)]
        yield from sorted((one for one in found if not before or one.id < before), key=lambda one: one.id)[::-1]
        return
    after = checkpoint_key(ns, before) if before else None
    while page := chat.state.list(CHECKPOINTS, prefix=checkpoint_key(ns), after=after, limit=_PAGE, reverse=True):
        yield from (decoded(data, CheckpointRecord) for _, data in page)
        after = page[-1][0]


def tasks_of(chat: Conversation, ns: str, id: str) -> list[TaskRecord]:
    return [decoded(data, TaskRecord) for _, data in chat.state.list(WRITES, prefix=task_key(ns, id))]


class Reader:
    """For one use of a `Memory`."""

    def __init__(self, memory: Memory, serde: SerializerProtocol) -> None:
        self.memory, self.chat, self.serde = memory, memory.chat, serde
        self.values = Values(memory.chat, memory.catalog, serde)

    def _rest(self, record: CheckpointRecord) -> list[dict[str, Any]]:
        rest = self.values.load(record.rest)
        return rest if isinstance(rest, list) else [{}, {}]

    def metadata(self, record: CheckpointRecord) -> dict[str, Any]:
        return {**record.metadata, **self._rest(record)[1]}

    def whole(self, record: CheckpointRecord, filter: dict[str, Any] | None = None) -> CheckpointTuple | None:
        """It is ``None`` unless the metadata has all that ``filter`` has."""
        checkpoint, metadata = self._rest(record)
        metadata = {**record.metadata, **metadata}
        if any(metadata.get(key) != value for key, value in (filter or {}).items()):
            return None
        values = {name: value for name, slot in record.values.items() if (value := self.values.load(slot)) is not GONE}
        self.memory.read_namespaces.add(record.ns)
        return CheckpointTuple(
            config_of(self.chat.id, record.ns, record.id),
            cast(Checkpoint, {**record.checkpoint, **checkpoint, "channel_values": values}),
            cast(CheckpointMetadata, metadata),
            config_of(self.chat.id, record.ns, record.parent) if record.parent else None,
            self.writes(record.ns, record.id),
        )

    def writes(self, ns: str, id: str, channels: Collection[str] | None = None) -> list[PendingWrite]:
        found = [
            (writes_sort_key(task.path, task.id, index), task.id, channel, value)
            for task in tasks_of(self.chat, ns, id)
            for index, (channel, slot) in task.writes.items()
            if (channels is None or channel in channels) and (value := self.values.load(slot)) is not GONE
        ]
        return [write[1:] for write in sorted(found, key=lambda write: write[0])]

    def delta_history(self, ns: str, id: str | None, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        """For each channel, its last stored value among the checkpoint's ancestors, and the writes since."""
        found: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        remaining, record = set(channels), record_of(self.chat, ns, id)
        while remaining and record and record.parent and (record := record_of(self.chat, ns, record.parent)):
            for write in reversed(self.writes(ns, record.id, remaining)):
                found[write[1]]["writes"].append(write)
            for channel in remaining & record.values.keys():
                remaining.remove(channel)
                if (seed := self.values.load(record.values[channel])) is not GONE:
                    found[channel]["seed"] = seed
        for history in found.values():
            history["writes"].reverse()
        return found
