"""Copying a thread, by storing its checkpoints again, oldest first."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple

from store import Conflict, NotFound
from store.integrations.langgraph._reading import record_of, records_of, tasks_of
from store.integrations.langgraph._threads import Threads
from store.integrations.langgraph._writing import Writer

Saved = tuple[CheckpointTuple, dict[str, str]]
"""A checkpoint, and the path of each task that wrote after it."""


def own_checkpoints(threads: Threads, id: str) -> Iterator[Saved]:
    chat = threads.chat(id)
    for record in reversed([*records_of(chat)]):
        if saved := threads.whole(id, record, None):
            yield saved, {task.id: task.path for task in tasks_of(chat, record.ns, record.id)}


def others_checkpoints(source: BaseCheckpointSaver[Any], id: str) -> Iterator[Saved]:
    """Each is read twice, since a long thread's checkpoints do not fit in memory together."""
    places = [saved.config for saved in source.list({"configurable": {"thread_id": id}})]
    if not places:
        raise NotFound(f"That checkpointer has no thread {id!r}. Check the id.")
    found = map(source.get_tuple, sorted(places, key=lambda config: config["configurable"]["checkpoint_id"]))
    return ((saved, {}) for saved in found if saved)


def copy(threads: Threads, id: str, checkpoints: Iterable[Saved], *, is_paid: bool = False) -> int:
    """Store those that the thread lacks, and return how many. If the thread is new and this fails, none of it stays."""
    chat, copied = threads.chat(id), 0
    is_new = chat.info().created_at is None
    before: CheckpointTuple | None = None
    try:
        for saved, paths in checkpoints:
            if is_new or record_of(chat, _ns(saved), saved.checkpoint["id"]) is None:
                if not is_new and before is None:
                    raise Conflict(f"There is already another conversation {id!r}, so nothing was copied into it.")
                threads.use(id, partial(_put, saved, _changed(threads, saved, before), threads.channel, is_paid))
                copied += 1
            for number, (task, writes) in enumerate(groupby(saved.pending_writes or (), lambda write: write[0])):
                # Only the ordinary writes are numbered. Where the paths are not known, the tasks keep their order.
                ordered = sorted((write[1:] for write in writes), key=lambda write: write[0] in WRITES_IDX_MAP)
                threads.use(id, partial(_put_writes, saved, ordered, task, paths.get(task, f"{number:06}")))
            before = saved
    except BaseException:
        if is_new:
            threads.delete(id)
        raise
    return copied


def _ns(saved: CheckpointTuple) -> str:
    return str(saved.config["configurable"].get("checkpoint_ns", ""))


def _parent(saved: CheckpointTuple) -> str | None:
    return saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None


def _changed(threads: Threads, saved: CheckpointTuple, before: CheckpointTuple | None) -> dict[str, Any]:
    """Stands for the ``new_versions`` that the checkpoint was first stored with."""
    is_parent = before is not None and (_ns(before), before.checkpoint["id"]) == (_ns(saved), _parent(saved))
    old, dumps = before.checkpoint["channel_values"] if before and is_parent else {}, threads.serde.dumps_typed
    return {
        name: saved.checkpoint["channel_versions"].get(name)
        for name, value in saved.checkpoint["channel_values"].items()
        if name == threads.channel or name not in old or dumps(value) != dumps(old[name])
    }


def _put(saved: CheckpointTuple, changed: dict[str, Any], channel: str, is_paid: bool, writer: Writer) -> None:
    writer.put(_ns(saved), _parent(saved), saved.checkpoint, saved.metadata, changed, channel, is_paid)


def _put_writes(saved: CheckpointTuple, writes: list[tuple[str, Any]], task: str, path: str, writer: Writer) -> None:
    writer.put_writes(_ns(saved), saved.checkpoint["id"], writes, task, path)
