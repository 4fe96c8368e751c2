"""Deleting some of a thread's checkpoints. Its messages stay, since they are the conversation."""

from collections.abc import Collection

from store import Conversation
from store.integrations.langgraph._layout import (
    CHECKPOINTS,
    VALUES,
    WRITES,
    CheckpointRecord,
    TaskRecord,
    decoded,
    task_key,
)
from store.integrations.langgraph._placing import Placing
from store.integrations.langgraph._reading import Reader, records_of, tasks_of


def keep_latest(chat: Conversation) -> None:
    """A `DeltaChannel` is rebuilt from its ancestors' writes, so those stay too, back to its last snapshot."""
    records = {(record.ns, record.id): record for record in records_of(chat)}
    newest = {record.ns: record for record in reversed(records.values())}
    going = dict(records)
    for record in newest.values():
        del going[record.ns, record.id]
        rebuilt = record.metadata.get("counters_since_delta_snapshot", {}).keys() - record.values.keys()
        while rebuilt and (parent := going.pop((record.ns, record.parent or ""), None)):
            record, rebuilt = parent, rebuilt - parent.values.keys()
    _delete(chat, going.values())


def delete_runs(reader: Reader, run_ids: Collection[str]) -> None:
    """What the runs said at the end of the conversation is set aside as a branch."""
    records = list(records_of(reader.chat))
    going = {record.key: record for record in records if reader.metadata(record).get("run_id") in run_ids}
    _delete(reader.chat, going.values())
    own = [record for record in records if not record.ns]
    if own and own[0].key in going:
        tip = next((record.tip for record in own if record.key not in going), None)
        Placing(reader.memory.root, [], tip, is_rewound=True).place(reader.memory.catalog, {})


def _delete(chat: Conversation, records: Collection[CheckpointRecord]) -> None:
    if not records:
        return
    for record in records:
        chat.state.delete(CHECKPOINTS, record.key)
        for task in tasks_of(chat, record.ns, record.id):
            chat.state.delete(WRITES, task_key(record.ns, record.id, task.id))
    # The values are listed first, so that those of a checkpoint that is stored meanwhile are not among them.
    unused = {key for key, _ in chat.state.list(VALUES)}
    for record in records_of(chat):
        unused.difference_update(slot.key for slot in (record.rest, *record.values.values()))
    for _, data in chat.state.list(WRITES):
        unused.difference_update(slot.key for _, slot in decoded(data, TaskRecord).writes.values())
    for key in unused:
        chat.state.delete(VALUES, key)
