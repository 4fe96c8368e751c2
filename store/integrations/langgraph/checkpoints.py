"""Reads and stores one thread's checkpoints and writes, with a cache so that a step costs only what is new in it.

A checkpoint's new messages are appended first, and all else follows in one transaction. After a crash between the two,
the rows are found again as if middleware had stored them.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, cast

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite

from store import Conflict, Conversation
from store.integrations.invocation import tasks_in
from store.integrations.langgraph.catalog import GONE, Catalog, ChannelValues, NamedMessage, is_messages
from store.integrations.langgraph.messages import MessageDump, ThreadLog
from store.integrations.langgraph.placement import LastMessages, Placement
from store.integrations.langgraph.records import (
    CHECKPOINTS,
    WRITES,
    CheckpointRecord,
    TaskRecord,
    checkpoint_key,
    decoded,
    encoded,
    task_key,
)
from store.integrations.run import Run

_MOST_THREADS = 1024
_MOST_CHARACTERS = 32_000_000
Opener = Callable[[str], Run]
"""Gives the run on a conversation, for the invocation that is under way."""
_PAGE = 100
_CHECKPOINT_KEYS = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
_METADATA_KEYS = {"source", "step", "parents", "counters_since_delta_snapshot"}
_LONGEST_NAME = 256


class ThreadCache:
    """One thread's rows and names. Every use begins by checking them against the conversation's version."""

    def __init__(self, id: str, opener: Opener) -> None:
        self._id, self._opener = id, opener
        self._lock = threading.Lock()
        self.characters = 0
        self.clear()

    def clear(self) -> None:
        self.root = ThreadLog("", self._opener(self._id))
        self.catalog = Catalog(lambda: self.chat, self.log)
        self.read_namespaces: set[str] = set()
        """Those of which a checkpoint has been read, so that the catalog knows their messages."""
        self.last_messages: tuple[ThreadLog, int, LastMessages] | None = None
        """The messages of the checkpoint that was stored last, after their log and its number of reloads then."""
        self._children: dict[str, ThreadLog] = {}
        self._checked: dict[str, ThreadLog | None] = {}
        self._created_at: datetime | None = None
        self._reloads = 0

    @property
    def chat(self) -> Conversation:
        return self.root.chat

    @property
    def versions(self) -> list[int]:
        """Those at which the logs were last read."""
        return [log.version for log in [self.root, *self._children.values()]]

    @contextmanager
    def in_use(self, opener: Opener) -> Iterator[None]:
        with self._lock:
            info = opener(self._id).chat.info(
                totals=False
            )  # This refuses another owner, before anything remembered is touched.
            self._opener = opener
            if info.created_at is None or info.created_at != self._created_at:
                self.clear()
            self.root.run, self._checked = opener(self._id), {"": self.root}
            try:
                self.root.sync(info)
                if self._reloads != self.root.reloads:
                    self._reloads = self.root.reloads
                    self.catalog.copies.forget()
                yield
                self.characters = sum(log.characters for log in (self.root, *self._children.values()))
                self._created_at = info.created_at or self.chat.info(totals=False).created_at
            except Conflict:
                self._created_at = info.created_at  # It comes before any name is given, so the names still hold.
                raise
            except BaseException:
                self.clear()  # The catalog may have names that were never stored.
                raise

    def log(self, name: str, *, create: bool = False) -> ThreadLog | None:
        """The thread's own for ``""``, or a child's for its ancestors' names and its own, with ``|`` between them."""
        if name not in self._checked or (create and self._checked[name] is None):
            parent_name, _, child_name = name.rpartition("|")
            parent, log = self.log(parent_name, create=create), None
            siblings = parent.chat.children(totals=False) if parent else []
            info = next((info for info in siblings if info.child_name == child_name), None)
            if parent and (info or create):
                run = self._opener((info or parent.chat.child(child_name)).id)
                log = self._children[name] = (info and self._children.get(name)) or ThreadLog(name, run)
                log.run = run
                log.sync(info)
            self._checked[name] = log
        return self._checked[name]


class ThreadCaches:
    """The threads that were used last."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._threads: OrderedDict[str, tuple[ThreadCache, int]] = OrderedDict()
        self._characters, self._lock, self._pid = 0, threading.Lock(), os.getpid()

    def of(self, id: str, opener: Opener) -> ThreadCache:
        if self._pid != os.getpid():  # A fork can copy a lock that is held.
            self._start()
        with self._lock:
            cache, counted = self._threads.pop(id) if id in self._threads else (ThreadCache(id, opener), 0)
            self._threads[id] = cache, (characters := cache.characters)
            self._characters += characters - counted
            while len(self._threads) > _MOST_THREADS or (
                self._characters > _MOST_CHARACTERS and len(self._threads) > 1
            ):
                self._characters -= self._threads.popitem(last=False)[1][1]
            return cache

    def forget(self, id: str) -> None:
        with self._lock:
            self._characters -= self._threads.pop(id, (None, 0))[1]


def config_of(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def record_of(chat: Conversation, ns: str, id: str | None = None) -> CheckpointRecord | None:
    """Without ``id``, the newest."""
    if id:
        data = chat.state.get(CHECKPOINTS, checkpoint_key(ns, id))
    else:
        [(_, data)] = chat.state.list(CHECKPOINTS, prefix=checkpoint_key(ns), reverse=True, limit=1) or [("", None)]
    return None if data is None else decoded(data, CheckpointRecord)


def records_of(chat: Conversation, ns: str | None = None, before: str | None = None) -> Iterator[CheckpointRecord]:
    """Newest first. Without ``ns``, those of all namespaces."""
    if ns is None:
        records = [decoded(data, CheckpointRecord) for _, data in chat.state.list(CHECKPOINTS)]
        yield from sorted(
            (record for record in records if not before or record.id < before), key=lambda record: record.id
        )[::-1]
        return
    after = checkpoint_key(ns, before) if before else None
    while page := chat.state.list(CHECKPOINTS, prefix=checkpoint_key(ns), after=after, limit=_PAGE, reverse=True):
        yield from (decoded(data, CheckpointRecord) for _, data in page)
        after = page[-1][0]


def tasks_of(chat: Conversation, ns: str, id: str) -> list[TaskRecord]:
    return [decoded(data, TaskRecord) for _, data in chat.state.list(WRITES, prefix=task_key(ns, id))]


class CheckpointReader:
    """It lasts for one use of a `ThreadCache`."""

    def __init__(self, cache: ThreadCache, serde: SerializerProtocol) -> None:
        self.cache, self.chat, self.serde = cache, cache.chat, serde
        self.values = ChannelValues(cache.chat, cache.catalog, serde)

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
        self.cache.read_namespaces.add(record.ns)
        return CheckpointTuple(
            config_of(self.chat.id, record.ns, record.id),
            cast(Checkpoint, {**record.checkpoint, **checkpoint, "channel_values": values}),
            cast(CheckpointMetadata, metadata),
            config_of(self.chat.id, record.ns, record.parent) if record.parent else None,
            self.writes(record.ns, record.id),
        )

    def writes(self, ns: str, id: str, channels: Collection[str] | None = None) -> list[PendingWrite]:
        writes = [
            (writes_sort_key(task.path, task.id, index), task.id, channel, value)
            for task in tasks_of(self.chat, ns, id)
            for index, (channel, slot) in task.writes.items()
            if (channels is None or channel in channels) and (value := self.values.load(slot)) is not GONE
        ]
        return [write[1:] for write in sorted(writes, key=lambda write: write[0])]

    def delta_history(self, ns: str, id: str | None, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        """For each channel, its last stored value among the checkpoint's ancestors, and the writes since."""
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        remaining, record = set(channels), record_of(self.chat, ns, id)
        while remaining and record and record.parent and (record := record_of(self.chat, ns, record.parent)):
            for write in reversed(self.writes(ns, record.id, remaining)):
                histories[write[1]]["writes"].append(write)
            for channel in remaining & record.values.keys():
                remaining.remove(channel)
                if (seed := self.values.load(record.values[channel])) is not GONE:
                    histories[channel]["seed"] = seed
        for history in histories.values():
            history["writes"].reverse()
        return histories


class CheckpointWriter(CheckpointReader):
    """It reads too, since a checkpoint is stored as what it adds to its parent."""

    def put_writes(self, ns: str, id: str, writes: Sequence[tuple[str, Any]], task_id: str, path: str) -> None:
        if ns not in self.cache.read_namespaces:
            self._load_names(record_of(self.chat, ns))
        key = task_key(ns, id, task_id)
        data = self.chat.state.get(WRITES, key)
        task = TaskRecord(task_id, path, {}) if data is None else decoded(data, TaskRecord)
        for number, (channel, value) in enumerate(writes):
            if channel in WRITES_IDX_MAP or number not in task.writes:
                task.writes[WRITES_IDX_MAP.get(channel, number)] = channel, self.values.store(value)
        task.path = task.path or path
        self._commit(WRITES, key, task)

    def _commit(self, namespace: str, key: str, record: TaskRecord | CheckpointRecord) -> None:
        try:
            self.cache.root.run.add([], state={**self.values.changes, namespace: {key: encoded(record)}})
        except Conflict:  # A redaction has ended the run, and the catalog has names that were never stored.
            self.cache.clear()
            raise
        self.cache.catalog.copies.finish(self.chat)

    def _load_names(self, record: CheckpointRecord | None) -> None:
        """Have the catalog know the messages that are already stored."""
        if record:
            self.whole(record)

    def put(
        self,
        ns: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: Mapping[str, Any],
        new_versions: ChannelVersions,
        *,
        channel: str,
        is_billed: Callable[[str | None], bool],
        is_led: bool = False,
    ) -> None:
        newest = record_of(self.chat, ns)
        is_newest = newest is not None and newest.id == parent_id
        parent = newest if is_newest else record_of(self.chat, ns, parent_id) if parent_id else None
        if ns not in self.cache.read_namespaces:
            self._load_names(parent)
            self.cache.read_namespaces.add(ns)
        bookkeeping = {key: value for key, value in checkpoint.items() if key in _CHECKPOINT_KEYS}
        rest = [_without(checkpoint, {*_CHECKPOINT_KEYS, "channel_values"}), _without(metadata, _METADATA_KEYS)]
        versions, old_versions = checkpoint["channel_versions"], parent.checkpoint["channel_versions"] if parent else {}
        unchanged = {name for name in versions if name not in new_versions and versions[name] == old_versions.get(name)}

        messages, is_whole = self._messages(checkpoint, channel, None if channel in unchanged else parent)
        is_rewound = bool(parent and newest and not is_newest and newest.id != checkpoint["id"] and not is_led)
        made_at = str(bookkeeping.get("ts"))
        log, tip = self._place(
            ns,
            parent,
            messages,
            metadata,
            made_at=made_at,
            is_whole=is_whole,
            is_rewound=is_rewound,
            is_billed=is_billed,
            is_led=is_led,
        )

        slots = {
            name: parent.values[name]
            if parent and name in unchanged and name in parent.values and name != channel
            else self.values.store(value)
            for name, value in checkpoint["channel_values"].items()
        }
        kept_metadata = {key: value for key, value in metadata.items() if key in _METADATA_KEYS}
        record = CheckpointRecord(
            ns=ns,
            parent=parent_id,
            checkpoint=bookkeeping,
            metadata=kept_metadata,
            rest=self.values.store(any(rest) and rest),
            values=slots,
            log=log,
            tip=tip,
        )
        self._commit(CHECKPOINTS, record.key, record)

    def _place(
        self,
        ns: str,
        parent: CheckpointRecord | None,
        messages: list[BaseMessage],
        metadata: Mapping[str, Any],
        *,
        made_at: str,
        is_whole: bool,
        is_rewound: bool,
        is_billed: Callable[[str | None], bool],
        is_led: bool,
    ) -> tuple[str | None, str | None]:
        """Make the new messages rows. Returns the checkpoint's log and tip."""
        cache, changes = self.cache, self.values.changes
        name, tip = (parent.log, parent.tip) if parent else (None if ns else "", None)
        # Of the messages that the checkpoint before had too, only the last needs to be looked at.
        last_messages = self._last_messages(name, tip) if is_whole and not is_rewound else LastMessages()
        last_messages = (
            last_messages if last_messages.last and last_messages.begins(messages, made_at) else LastMessages()
        )
        before = [last_messages.last] if last_messages.last else []
        identified = [*before, *cache.catalog.identify(messages[len(last_messages.messages) :], self.serde)]
        if name is None and identified:
            name = self._log_for(ns, identified, metadata)
        if name is None or not (identified or is_rewound) or (log := cache.log(name, create=True)) is None:
            return name, tip
        placement = Placement(
            log,
            identified,
            tip,
            is_whole=is_whole,
            is_rewound=is_rewound,
            is_shared=name != _child_name(ns),
            is_billed=is_billed,
            is_led=is_led,
        )
        tip = placement.place(cache.catalog, changes)
        if is_whole and identified:
            added = identified[len(before) :]
            self.values.placed = messages, (spans := cache.catalog.spans(added, changes, last_messages.spans))
            last_messages.extend(messages, added, spans, made_at)
            cache.last_messages = log, log.reloads, last_messages
        return name, tip

    def _last_messages(self, name: str | None, tip: str | None) -> LastMessages:
        """The one that is remembered, if it ends at ``tip`` and its rows still hold. Otherwise an empty one."""
        if self.cache.last_messages and name is not None:
            log, reloads, last_messages = self.cache.last_messages
            pointer = last_messages.last.pointer if last_messages.last else None
            if self.cache.log(name) is log and log.reloads == reloads and pointer and pointer.id == tip:
                return last_messages
        return LastMessages()

    def _messages(
        self, checkpoint: Checkpoint, channel: str, parent: CheckpointRecord | None
    ) -> tuple[list[BaseMessage], bool]:
        """The channel's messages, and whether those are all. A `DeltaChannel` shows only what was written to it."""
        if channel in checkpoint["channel_values"]:
            value = checkpoint["channel_values"][channel]
            value = value.value if isinstance(value, _DeltaSnapshot) else value
            return (value if is_messages(value) else _messages_in(value)), True
        if parent is None or channel not in checkpoint["channel_versions"]:
            return [], False
        written = [value for _, _, value in self.writes(parent.ns, parent.id, [channel])]
        # A subgraph writes back the messages that it was given, and one checkpoint can cover both writes.
        messages = [message for value in written for message in _messages_in(value)]
        return list(
            {(message.id or number, message.type): message for number, message in enumerate(messages)}.values()
        ), False

    def _log_for(self, ns: str, messages: list[NamedMessage | MessageDump], metadata: Mapping[str, Any]) -> str | None:
        """A subgraph goes on with the log whose messages it was given. Otherwise, or in a tool, it has its own."""
        is_in_tool = any(task.startswith("tools:") for task in ns.split("|"))
        source_log = next(
            (message.pointer.log for message in messages if isinstance(message, NamedMessage) and message.pointer), None
        )
        if source_log or (source_log is not None and not is_in_tool):
            return source_log
        # Checkpoints are stored in the background. Until its parents' are, their messages cannot be told from its own.
        parents = metadata.get("parents", {}).items()
        is_sure = is_in_tool or all(record_of(self.chat, *parent) for parent in parents)
        return _child_name(ns) if is_sure else None


def _child_name(ns: str) -> str:
    """A sub-agent's is that of its tool's task, which is also the name that `StoreMiddleware` gives it."""
    *outer, innermost = tasks_in(ns) or [ns]
    return "|".join(
        task[-_LONGEST_NAME:] for task in [*(task for task in outer if task.startswith("tools:")), innermost]
    )


def _without(holder: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in holder.items() if key not in keys}


def _messages_in(value: Any) -> list[BaseMessage]:
    """A channel can also hold messages as dicts, and things that are none."""
    value = value.value if isinstance(value, Overwrite) else value
    messages: list[BaseMessage] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, BaseMessage | dict):
            with suppress(KeyError, TypeError, ValueError, NotImplementedError):
                messages += convert_to_messages([item])
    return messages
