"""The records of checkpoints and writes, as they are kept in the conversation's state.

Records, names and keys are declared as bookkeeping, which a redaction passes over. They must hold no user's text.
"""

import hashlib
import secrets
import zlib
from collections.abc import Collection, Iterator
from typing import Any, Final, TypeVar

import msgspec

from store import Conversation, DatabaseError

T = TypeVar("T")
CHECKPOINTS: Final = "langgraph/checkpoints"
WRITES: Final = "langgraph/writes"
VALUES: Final = "langgraph/values"
NAMES: Final = "langgraph/names"
COPIES: Final = "langgraph/copies"
_PAGE = 100
# What most records hold, which halves their size. Stored records cannot be read without it, so it must never change.
_COMMON: Final = (
    b'"counters_since_delta_snapshot":{"messages":[{"@snapshot":{"@message":[["__interrupt__","__pregel_tasks",'
    b'"msgpack"]"~__pregel_push, "~__pregel_pull, ",{"0":["messages",[{"@messages":[[",1]]}]],"1":["branch:to:tools",'
    b'[]],"2":[[null,"{"v":4,"ts":"2027-01-01T00:00:00.000000+00:00","id":"1f","channel_versions":{"__start__":'
    b'"00000000000000000000000000000002","messages":"branch:to:model":"},"versions_seen":{"__input__":{},"__start__":'
    b'{"__start__":"00000000000000000000000000000001"},"model":{"}},"updated_channels":["branch:to:agent","messages"]},'
    b'{"source":"loop","step":1,"parents":{}},[false],{"messages":[{"@messages":[["]]},null,null],[null,null,null]},"","'
)


class RowPointer(msgspec.Struct, array_like=True, frozen=True):
    """The row that a name stands for."""

    log: str
    id: str
    version: int
    previous: str | None = None
    """The name of the message before. It never changes, since spans rely on it."""
    copy: str | None = None
    """The name of the message itself, where the row is not the whole of it."""


class ValueSlot(msgspec.Struct, array_like=True, omit_defaults=True):
    """A value, or where it is."""

    inline: Any = None
    key: str | None = None
    """Its key in `VALUES`."""
    tag: str | None = None
    """The serializer's name for its bytes; ``None`` for JSON."""


class CheckpointRecord(msgspec.Struct, array_like=True):
    ns: str
    parent: str | None
    checkpoint: dict[str, Any]
    metadata: dict[str, Any]
    rest: ValueSlot
    """The keys of the checkpoint and of its metadata that are not LangGraph's bookkeeping."""
    values: dict[str, ValueSlot]
    log: str | None
    """Whose rows its messages are: ``""`` for the thread's, or a child's name. ``None`` until that is known."""
    tip: str | None
    """The id of the newest row on the way to this checkpoint."""

    @property
    def id(self) -> str:
        return str(self.checkpoint["id"])

    @property
    def key(self) -> str:
        return checkpoint_key(self.ns, self.id)


class TaskRecord(msgspec.Struct, array_like=True):
    """What one task wrote after one checkpoint."""

    id: str
    path: str
    writes: dict[int, tuple[str, ValueSlot]]


def _spaced(text: str) -> str:
    """Stored keys are spelled so. It keeps the order of texts."""
    return "~".join(text[at : at + 2] for at in range(0, len(text), 2))


def digest(text: str) -> str:
    return _spaced(hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16])


def new_name() -> str:
    return secrets.token_urlsafe(9)


def checkpoint_key(ns: str, id: str = "") -> str:
    """Without ``id``, it is the prefix of a namespace's keys."""
    return f"{ns and digest(ns)}/{_spaced(id)}"


def task_key(ns: str, checkpoint_id: str, task_id: str | None = None) -> str:
    """Without ``task_id``, it is the prefix of a checkpoint's keys."""
    return f"{checkpoint_key(ns, checkpoint_id)} {'' if task_id is None else digest(task_id)}"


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
        records.sort(key=lambda record: record.id, reverse=True)
        yield from (record for record in records if not before or record.id < before)
        return
    after = checkpoint_key(ns, before) if before else None
    while page := chat.state.list(CHECKPOINTS, prefix=checkpoint_key(ns), after=after, limit=_PAGE, reverse=True):
        yield from (decoded(data, CheckpointRecord) for _, data in page)
        after = page[-1][0]


def tasks_of(chat: Conversation, record: CheckpointRecord) -> list[TaskRecord]:
    return [decoded(data, TaskRecord) for _, data in chat.state.list(WRITES, prefix=task_key(record.ns, record.id))]


def keep_latest(chat: Conversation) -> None:
    """A `DeltaChannel` is rebuilt from its ancestors' writes, so those stay too, back to its last snapshot."""
    records = {(record.ns, record.id): record for record in records_of(chat)}
    newest = {record.ns: record for record in reversed(records.values())}
    doomed = dict(records)
    for record in newest.values():
        del doomed[record.ns, record.id]
        rebuilt = record.metadata.get("counters_since_delta_snapshot", {}).keys() - record.values.keys()
        while rebuilt and (parent := doomed.pop((record.ns, record.parent or ""), None)):
            record, rebuilt = parent, rebuilt - parent.values.keys()
    delete_records(chat, doomed.values())


def delete_records(chat: Conversation, records: Collection[CheckpointRecord]) -> None:
    if not records:
        return
    for record in records:
        chat.state.delete(CHECKPOINTS, record.key)
        for task in tasks_of(chat, record):
            chat.state.delete(WRITES, task_key(record.ns, record.id, task.id))
    # The values are listed first, so that those of a checkpoint that is stored meanwhile are not among them.
    unused = {key for key, _ in chat.state.list(VALUES)}
    for record in records_of(chat):
        unused.difference_update(slot.key for slot in (record.rest, *record.values.values()))
    for _, data in chat.state.list(WRITES):
        unused.difference_update(slot.key for _, slot in decoded(data, TaskRecord).writes.values())
    for key in unused:
        chat.state.delete(VALUES, key)


def encoded(record: msgspec.Struct) -> bytes:
    compressor = zlib.compressobj(zdict=_COMMON, memLevel=4)
    return compressor.compress(msgspec.json.encode(record)) + compressor.flush()


def decoded(data: Any, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(zlib.decompressobj(zdict=_COMMON).decompress(data), type=kind)
    except (TypeError, zlib.error, msgspec.DecodeError) as error:
        raise damaged() from error


def damaged() -> DatabaseError:
    return DatabaseError(
        "A checkpoint cannot be read, since something else has changed the state under 'langgraph/'. "
        "Restore the conversation, or delete the thread."
    )
