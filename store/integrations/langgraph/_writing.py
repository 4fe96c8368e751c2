"""Storing a thread's checkpoints and writes.

A checkpoint's new messages are appended first, and all else follows in one transaction. After a crash between the two,
the rows are found again as if middleware had stored them.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.base import WRITES_IDX_MAP, ChannelVersions, Checkpoint
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite

from store.integrations._calls import tasks_in
from store.integrations.langgraph._catalog import Known
from store.integrations.langgraph._forms import Form
from store.integrations.langgraph._layout import (
    CHECKPOINTS,
    WRITES,
    CheckpointRecord,
    TaskRecord,
    decoded,
    encoded,
    task_key,
)
from store.integrations.langgraph._listed import Listed
from store.integrations.langgraph._placing import Placing
from store.integrations.langgraph._reading import Reader, record_of
from store.integrations.langgraph._values import is_messages

_OF_CHECKPOINT = {"v", "id", "ts", "channel_versions", "versions_seen", "updated_channels"}
_OF_METADATA = {"source", "step", "parents", "counters_since_delta_snapshot"}
_LONGEST_NAME = 256


class Writer(Reader):
    def put_writes(self, ns: str, id: str, writes: Sequence[tuple[str, Any]], task_id: str, path: str) -> None:
        if ns not in self.memory.read_namespaces:
            self._recall(record_of(self.chat, ns, None))
        key = task_key(ns, id, task_id)
        data = self.chat.state.get(WRITES, key)
        task = TaskRecord(task_id, path, {}) if data is None else decoded(data, TaskRecord)
        for number, (channel, value) in enumerate(writes):
            if channel in WRITES_IDX_MAP or number not in task.writes:
                task.writes[WRITES_IDX_MAP.get(channel, number)] = channel, self.values.store(value)
        task.path = task.path or path
        self._commit(WRITES, key, task)

    def _commit(self, namespace: str, key: str, record: TaskRecord | CheckpointRecord) -> None:
        self.chat.append([], format="anda", state={**self.values.changes, namespace: {key: encoded(record)}})
        self.memory.catalog.copies.finish(self.chat)

    def _recall(self, record: CheckpointRecord | None) -> None:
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
        channel: str,
        is_paid: bool = False,
    ) -> None:
        newest = record_of(self.chat, ns, None)
        is_newest = newest is not None and newest.id == parent_id
        parent = newest if is_newest else record_of(self.chat, ns, parent_id) if parent_id else None
        if ns not in self.memory.read_namespaces:
            self._recall(parent)
            self.memory.read_namespaces.add(ns)
        own = {key: value for key, value in checkpoint.items() if key in _OF_CHECKPOINT}
        rest = [_without(checkpoint, {*_OF_CHECKPOINT, "channel_values"}), _without(metadata, _OF_METADATA)]
        versions, before = checkpoint["channel_versions"], parent.checkpoint["channel_versions"] if parent else {}
        unchanged = {name for name in versions if name not in new_versions and versions[name] == before.get(name)}

        messages, is_whole = self._messages(checkpoint, channel, None if channel in unchanged else parent)
        is_rewound = bool(parent and newest and not is_newest and newest.id != checkpoint["id"])
        old_end = None
        if is_rewound and parent and newest and parent.log == newest.log == "":
            # Checkpoints are stored in the background, so middleware may have begun the new future already.
            is_rewound, old_end = not self.memory.root.has_branched(parent.tip, newest.tip), newest.tip
        made_at = str(own.get("ts"))
        log, tip = self._place(ns, parent, messages, made_at, metadata, is_whole, is_rewound, is_paid, old_end)

        slots = {
            name: parent.values[name]
            if parent and name in unchanged and name in parent.values and name != channel
            else self.values.store(value)
            for name, value in checkpoint["channel_values"].items()
        }
        known = {key: value for key, value in metadata.items() if key in _OF_METADATA}
        record = CheckpointRecord(ns, parent_id, own, known, self.values.store(any(rest) and rest), slots, log, tip)
        self._commit(CHECKPOINTS, record.key, record)

    def _place(
        self,
        ns: str,
        parent: CheckpointRecord | None,
        messages: list[BaseMessage],
        made_at: str,
        metadata: Mapping[str, Any],
        is_whole: bool,
        is_rewound: bool,
        is_paid: bool,
        old_end: str | None,
    ) -> tuple[str | None, str | None]:
        """Make the new messages rows. Returns the checkpoint's log and tip."""
        memory, changes = self.memory, self.values.changes
        name, tip = (parent.log, parent.tip) if parent else (None if ns else "", None)
        # Of the messages that the checkpoint before had too, only the last needs to be looked at.
        listed = self._listed(name, tip) if is_whole and not is_rewound else Listed()
        listed = listed if listed.last and listed.begins(messages, made_at) else Listed()
        before = [listed.last] if listed.last else []
        found = [*before, *memory.catalog.identify(messages[len(listed.messages) :], self.serde)]
        if name is None and found:
            name = self._log_for(ns, found, metadata)
        if name is None or not (found or is_rewound) or (log := memory.log(name, create=True)) is None:
            return name, tip
        placing = Placing(log, found, tip, is_whole, is_rewound, name != _child_name(ns), is_paid, old_end)
        tip = placing.place(memory.catalog, changes)
        if is_whole and found:
            added = found[len(before) :]
            self.values.named = messages, (runs := memory.catalog.runs(added, changes, listed.runs))
            listed.extend(messages, added, runs, made_at)
            memory.listed = log, log.reloads, listed
        return name, tip

    def _listed(self, name: str | None, tip: str | None) -> Listed:
        """The one that is remembered, if it ends at ``tip`` and its rows still hold. Otherwise an empty one."""
        if self.memory.listed and name is not None:
            log, reloads, listed = self.memory.listed
            pointer = listed.last.pointer if listed.last else None
            if self.memory.log(name) is log and log.reloads == reloads and pointer and pointer.id == tip:
                return listed
        return Listed()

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
        messages = [one for value in written for one in _messages_in(value)]
        return list({(one.id or number, one.type): one for number, one in enumerate(messages)}.values()), False

    def _log_for(self, ns: str, found: list[Known | Form], metadata: Mapping[str, Any]) -> str | None:
        """A subgraph goes on with the log whose messages it was given. Otherwise, or in a tool, it has its own."""
        is_in_tool = any(task.startswith("tools:") for task in ns.split("|"))
        given = next((one.pointer.log for one in found if isinstance(one, Known) and one.pointer), None)
        if given or (given is not None and not is_in_tool):
            return given
        # Checkpoints are stored in the background. Until its parents' are, their messages cannot be told from its own.
        parents = metadata.get("parents", {}).items()
        is_sure = is_in_tool or all(record_of(self.chat, *parent) for parent in parents)
        return _child_name(ns) if is_sure else None


def _child_name(ns: str) -> str:
    """A sub-agent's is that of its tool's task, which is also the name that `StoreMiddleware` gives it."""
    *outer, own = tasks_in(ns) or [ns]
    return "|".join(task[-_LONGEST_NAME:] for task in [*(task for task in outer if task.startswith("tools:")), own])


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
