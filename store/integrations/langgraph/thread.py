"""One thread's checkpoints and writes, with a cache so that a step costs only what is new in it.

A checkpoint's new messages are appended first, and all else follows in one transaction. After a crash between the two,
the rows are found again as if middleware had stored them.
"""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import takewhile
from operator import attrgetter
from typing import Any, Concatenate, NamedTuple, cast

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    PendingWrite,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import UNSET

from store import AsyncStore, Conflict, Conversation, ConversationInfo, Message
from store.integrations.langgraph.invocation import NOTE, Invocation, tasks_in
from store.integrations.langgraph.log import Placement, ThreadLog
from store.integrations.langgraph.messages import Catalog, MessageDump, Spans, StateMessage, as_row
from store.integrations.langgraph.records import (
    CHECKPOINTS,
    WRITES,
    CheckpointRecord,
    RowPointer,
    TaskRecord,
    ValueSlot,
    decoded,
    delete_records,
    encoded,
    record_of,
    records_of,
    task_key,
    tasks_of,
)
from store.integrations.langgraph.values import GONE, ChannelValues, messages_in
from store.integrations.run import LONGEST_NAME, FixedOwner, P, Run, T

_MOST_THREADS = 1024
_MOST_CHARACTERS = 32_000_000
_CHECKPOINT_KEYS = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
_METADATA_KEYS = {"source", "step", "parents", "counters_since_delta_snapshot"}
_FIELDS, _EXTRA_FIELDS = attrgetter("__dict__"), attrgetter("__pydantic_extra__")


class _LastMessages(NamedTuple):
    """The messages of the checkpoint that was stored last. The next one mostly begins with them."""

    place: object
    """Their log, its number of reloads, and their tip."""
    fields: list[dict[str, Any]]
    last: list[StateMessage]
    spans: Spans

    def begin(self, messages: list[BaseMessage], place: object) -> bool:
        """A node can change any message in place, so all their fields must be compared."""
        same = messages[: len(self.fields)]
        return place == self.place and list(map(_FIELDS, same)) == self.fields and not any(map(_EXTRA_FIELDS, same))


_NO_MESSAGES = _LastMessages(None, [], [], [])


class ThreadCache:
    """One thread's rows and names. Every use begins by checking them against the conversation's version."""

    def __init__(self) -> None:
        self.lock, self.characters = threading.Lock(), 0
        self.clear()

    def clear(self) -> None:
        self.logs: dict[str, ThreadLog] = {}
        self.catalog, self.last_messages, self.reloads = Catalog(), _NO_MESSAGES, 0
        self.read_namespaces: set[str] = set()
        """Those of which a checkpoint has been read, so that the catalog knows their messages."""
        self.created_at: datetime | None = None


class ThreadCaches:
    """The threads that were used last."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._threads: OrderedDict[str, ThreadCache] = OrderedDict()
        self._characters, self._lock, self._pid = 0, threading.Lock(), os.getpid()

    def of(self, id: str) -> ThreadCache:
        if self._pid != os.getpid():  # A fork can copy a lock that is held.
            self._start()
        with self._lock:
            self._threads[id] = cache = self._threads.pop(id, None) or ThreadCache()
            counted, cache.characters = cache.characters, sum(log.characters for log in [*cache.logs.values()])
            self._characters += cache.characters - counted
            while len(self._threads) > (1 if self._characters > _MOST_CHARACTERS else _MOST_THREADS):
                self._characters -= self._threads.popitem(last=False)[1].characters
            return cache


def _cached(method: Callable[Concatenate["Thread", P], T]) -> Callable[Concatenate["Thread", P], T]:
    """The method has the thread's cache to itself, and is tried again if another writer came first."""

    @functools.wraps(method)
    def call(self: "Thread", /, *args: P.args, **kwargs: P.kwargs) -> T:
        cache, refused_at = self.caches.of(self.id), None
        while True:
            with cache.lock:
                info = self.chat.info(totals=False)  # This refuses another owner, before the cache is touched.
                if info.created_at is None or info.created_at != cache.created_at:
                    cache.clear()
                cache.created_at = info.created_at
                try:
                    self._begin(cache, info)
                    result = method(self, *args, **kwargs)
                    cache.created_at = info.created_at or self.chat.info(totals=False).created_at
                    self.caches.of(self.id)  # It counts what the cache holds now.
                    return result
                except Conflict:  # It comes before any name is given, so the names still hold.
                    if (versions := [log.version for log in self._checked.values() if log]) == refused_at:
                        raise
                    refused_at = versions
                except BaseException:
                    cache.clear()  # The catalog may have names that were never stored.
                    raise

    return call


@dataclass
class Thread:
    """A thread as one owner may use it, for one call of the saver. The methods block."""

    id: str
    db: AsyncStore
    owner: FixedOwner
    invocation: Invocation
    caches: ThreadCaches
    serde: SerializerProtocol
    channel: str

    @property
    def run(self) -> Run:
        return self.invocation.run(self.db, str(self.id), self.owner)

    @property
    def chat(self) -> Conversation:
        return self.run.chat

    def _begin(self, cache: ThreadCache, info: ConversationInfo) -> None:
        self._cache, self._catalog = cache, cache.catalog
        self._checked: dict[str, ThreadLog | None] = {}
        self._root = self._check("", self.run, info)
        if cache.reloads != self._root.reloads:
            cache.reloads, cache.catalog.copies = self._root.reloads, {}
        cache.catalog.begin(self.chat, self.serde, self._row_of)
        self._values = ChannelValues(cache.catalog)

    def _check(self, name: str, run: Run, info: ConversationInfo | None) -> ThreadLog:
        log = (info and self._cache.logs.get(name)) or ThreadLog(name, run)
        log.run, self._checked[name], self._cache.logs[name] = run, log, log
        log.sync(info)
        return log

    def _log(self, name: str, *, create: bool = False) -> ThreadLog | None:
        """The thread's own for ``""``, or a child's for its ancestors' names and its own, with ``|`` between them."""
        if name not in self._checked or (create and self._checked[name] is None):
            parent_name, _, child_name = name.rpartition("|")
            parent, self._checked[name] = self._log(parent_name, create=create), None
            siblings = parent.run.chat.children(totals=False) if parent else []
            info = next((info for info in siblings if info.child_name == child_name), None)
            if parent and (info or create):
                id = (info or parent.run.chat.child(child_name)).id
                self._check(name, self.invocation.run(self.db, id, self.owner), info)
        return self._checked[name]

    def _row_of(self, pointer: RowPointer) -> MessageDump | None:
        log = self._log(pointer.log)
        return row.dump if log and (row := log.named_row(pointer) or log.row_aside(pointer)) else None

    # Reading. A record is read before the rows are checked, so that they are at least as new as it is.

    @_cached
    def read(self, record: CheckpointRecord, filter: dict[str, Any] | None = None) -> CheckpointTuple | None:
        """It is ``None`` unless the metadata has all that ``filter`` has."""
        checkpoint, metadata = self._rest(record)
        if any(metadata.get(key) != value for key, value in (filter or {}).items()):
            return None
        if not record.ns and self.invocation.start is UNSET:
            later = takewhile(lambda row: row.id != record.tip, reversed(self._root.path))
            self.invocation.start = record
            self.invocation.missed = {row.id for row in later} if record.tip in self._root.on_path else set()
        return CheckpointTuple(
            self.config(record.ns, record.id),
            cast(Checkpoint, {**checkpoint, "channel_values": self._channels(record)}),
            cast(CheckpointMetadata, metadata),
            self.config(record.ns, record.parent) if record.parent else None,
            self._writes(record),
        )

    def config(self, ns: str, checkpoint_id: str) -> RunnableConfig:
        return {"configurable": {"thread_id": self.id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}

    def _rest(self, record: CheckpointRecord) -> tuple[dict[str, Any], dict[str, Any]]:
        """The checkpoint without its values, and its metadata."""
        checkpoint, metadata = rest if isinstance(rest := self._values.load(record.rest), list) else ({}, {})
        return record.checkpoint | checkpoint, record.metadata | metadata

    def _channels(self, record: CheckpointRecord) -> dict[str, Any]:
        self._cache.read_namespaces.add(record.ns)
        return {name: value for name, slot in record.values.items() if (value := self._values.load(slot)) is not GONE}

    def _writes(self, record: CheckpointRecord, channels: Collection[str] | None = None) -> list[PendingWrite]:
        writes = [
            (writes_sort_key(task.path, task.id, index), task.id, channel, value)
            for task in tasks_of(self.chat, record)
            for index, (channel, slot) in task.writes.items()
            if (channels is None or channel in channels) and (value := self._values.load(slot)) is not GONE
        ]
        return [write[1:] for write in sorted(writes, key=lambda write: write[0])]

    @_cached
    def delta_history(self, ns: str, id: str | None, channels: Sequence[str]) -> dict[str, DeltaChannelHistory]:
        """For each channel, its last stored value among the checkpoint's ancestors, and the writes since."""
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        remaining, record = set(channels), record_of(self.chat, ns, id)
        while remaining and record and record.parent and (record := record_of(self.chat, ns, record.parent)):
            for write in reversed(self._writes(record, remaining)):
                histories[write[1]]["writes"].append(write)
            for channel in remaining & record.values.keys():
                remaining.remove(channel)
                if (seed := self._values.load(record.values[channel])) is not GONE:
                    histories[channel]["seed"] = seed
        for history in histories.values():
            history["writes"].reverse()
        return histories

    # Writing

    def _load_names(self, ns: str, id: str | None = None) -> None:
        """Have the catalog know the messages that are already stored."""
        if ns not in self._cache.read_namespaces and (record := record_of(self.chat, ns, id)):
            self._channels(record)
            self._writes(record)

    def _commit(self, namespace: str, key: str, record: TaskRecord | CheckpointRecord) -> None:
        try:
            self.run.add([], state={**self._catalog.changes, namespace: {key: encoded(record)}})
        except Conflict:  # A redaction has ended the run, and the catalog has names that were never stored.
            self._cache.clear()
            raise
        self._catalog.finish()

    @_cached
    def put_writes(self, ns: str, id: str, writes: Sequence[tuple[str, Any]], task_id: str, path: str) -> None:
        self._load_names(ns)
        data = self.chat.state.get(WRITES, key := task_key(ns, id, task_id))
        task = TaskRecord(task_id, path, {}) if data is None else decoded(data, TaskRecord)
        for number, (channel, value) in enumerate(writes):
            if channel in WRITES_IDX_MAP or number not in task.writes:
                task.writes[WRITES_IDX_MAP.get(channel, number)] = channel, self._values.store(value)
        task.path = task.path or path
        self._commit(WRITES, key, task)

    @_cached
    def put(
        self,
        ns: str,
        parent_id: str | None,
        checkpoint: Checkpoint,
        metadata: Mapping[str, Any],
        changed: Collection[str],
        *,
        is_billed: bool = False,
    ) -> None:
        """``changed`` names the channels that have a new value, even if their version is the parent's."""
        self._load_names(ns, parent_id)
        self._cache.read_namespaces.add(ns)
        newest = parent = record_of(self.chat, ns)
        if newest and newest.id != parent_id:
            parent = record_of(self.chat, ns, parent_id) if parent_id else None
        old_versions = parent.checkpoint["channel_versions"] if parent else {}
        versions, values = checkpoint["channel_versions"], checkpoint["channel_values"]
        unchanged = {name for name in versions if name not in changed and versions[name] == old_versions.get(name)}

        bookkeeping, other_keys = _split(checkpoint, _CHECKPOINT_KEYS)
        kept_metadata, other_metadata = _split(metadata, _METADATA_KEYS)
        del other_keys["channel_values"]
        log, tip = (parent.log, parent.tip) if parent else (None if ns else "", None)
        record = CheckpointRecord(ns, parent_id, bookkeeping, kept_metadata, ValueSlot(), {}, log, tip)

        messages = messages_in(values.get(self.channel))
        if parent and self.channel in versions.keys() - values.keys() - unchanged:  # It is a `DeltaChannel`.
            messages = self._written(parent)
        is_rewound = bool(parent and newest and newest.id not in (parent.id, record.id) and not self.invocation.is_led)
        # The middleware bills each reply as it comes, which may have been in an earlier run.
        is_billed = is_billed or NOTE in values
        self._place(record, messages, is_whole=self.channel in values, is_rewound=is_rewound, is_billed=is_billed)

        same = {name: parent.values[name] for name in unchanged & parent.values.keys()} if parent else {}
        same.pop(self.channel, None)
        record.values = {name: same.get(name) or self._values.store(value) for name, value in values.items()}
        record.rest = self._values.store(bool(other_keys or other_metadata) and [other_keys, other_metadata])
        self._commit(CHECKPOINTS, record.key, record)
        if not ns:
            self.invocation.start = None

    def _written(self, parent: CheckpointRecord) -> list[BaseMessage]:
        """A subgraph writes back the messages that it was given, and one checkpoint can cover both writes."""
        messages = [message for _, _, value in self._writes(parent, [self.channel]) for message in messages_in(value)]
        return [*{(message.id or number, message.type): message for number, message in enumerate(messages)}.values()]

    def _place(
        self,
        record: CheckpointRecord,
        messages: list[BaseMessage],
        *,
        is_whole: bool,
        is_rewound: bool,
        is_billed: bool,
    ) -> None:
        """Make the new messages rows, and give the record, which has its parent's log and tip, its own."""
        log = None if record.log is None else self._log(record.log)
        # Of the messages that the checkpoint before had too, only the last needs to be looked at.
        before = self._cache.last_messages
        if not (log and is_whole and not is_rewound and before.begin(messages, (log, log.reloads, record.tip))):
            before = _NO_MESSAGES
        identified = [*before.last, *self._catalog.identify(messages[len(before.fields) :])]
        if record.log is None and identified:
            record.log = self._log_for(record, identified)
        if record.log is None or not (identified or is_rewound) or not (log := self._log(record.log, create=True)):
            return
        record.tip = Placement(
            log,
            identified,
            record.tip,
            is_whole=is_whole,
            is_rewound=is_rewound,
            is_shared=record.log != _child_name(record.ns),
            is_billed=lambda id: is_billed or id in self.invocation.billed,
            is_led=self.invocation.is_led,
        ).place(self._catalog)
        if is_whole and identified:
            added, pointer = identified[len(before.last) :], identified[-1].pointer
            self._values.placed = messages, (spans := self._catalog.spans(added, before.spans))
            place = (log, log.reloads, pointer.id) if pointer else None
            fields = before.fields + [message.dump.fields for message in added]
            self._cache.last_messages = _LastMessages(place, fields, identified[-1:], spans)

    def _log_for(self, record: CheckpointRecord, messages: list[StateMessage]) -> str | None:
        """A subgraph goes on with the log whose messages it was given. Otherwise, or in a tool, it has its own."""
        is_in_tool = any(task.startswith("tools:") for task in record.ns.split("|"))
        source_log = next((message.pointer.log for message in messages if message.pointer), None)
        if source_log or (source_log is not None and not is_in_tool):
            return source_log
        # Until its parents' checkpoints are stored, their messages cannot be told from its own.
        parents = record.metadata.get("parents", {}).items()
        is_sure = is_in_tool or all(record_of(self.chat, *parent) for parent in parents)
        return _child_name(record.ns) if is_sure else None

    def _go_back(self, tip: str | None) -> None:
        Placement(self._root, [], tip, is_rewound=True).place(self._catalog)

    @_cached
    def give_way(self) -> None:
        """Take the log back to the checkpoint that the invocation began from, and let the middleware lead."""
        start, newest = self.invocation.start, record_of(self.chat, "")
        if start and newest and start.id != newest.id and not self.invocation.is_led:
            self._go_back(start.tip)
        self.invocation.is_led = True

    @_cached
    def unless_logged(self, messages: list[BaseMessage]) -> list[Message] | None:
        """The messages; or ``None`` if they are the thread's current path, once those that it lacks are on it."""
        kept = [message for message in self._catalog.identify(messages) if not self._root.was_removed(message)]
        placement = Placement(self._root, kept, None, is_shared=True, is_billed=self.invocation.billed.__contains__)
        return None if placement.becomes_the_path() else [as_row(message.dump) for message in kept]

    @_cached
    def delete_runs(self, run_ids: Collection[str]) -> None:
        """What the runs said at the end of the conversation is set aside as a branch."""
        records = list(records_of(self.chat))
        doomed = {record.key: record for record in records if self._rest(record)[1].get("run_id") in run_ids}
        delete_records(self.chat, doomed.values())
        top_level = [record for record in records if not record.ns]
        if top_level and top_level[0].key in doomed:
            self._go_back(next((record.tip for record in top_level if record.key not in doomed), None))

    def delete(self) -> None:
        self.chat.delete()
        with (cache := self.caches.of(self.id)).lock:
            cache.clear()


def _child_name(ns: str) -> str:
    """A sub-agent's is that of its tool's task, which is also the name that `StoreMiddleware` gives it."""
    *outer, innermost = tasks_in(ns) or [ns]
    tasks = [*(task for task in outer if task.startswith("tools:")), innermost]
    return "|".join(task[-LONGEST_NAME:] for task in tasks)


def _split(holder: Mapping[str, Any], keys: set[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its items with those keys, and the others."""
    return {key: holder[key] for key in holder if key in keys}, {key: holder[key] for key in holder if key not in keys}
