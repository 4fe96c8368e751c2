"""Operations on whole threads: listing, deleting, pruning, copying, and importing a ``SqliteSaver``'s file."""

import builtins
import dataclasses
import heapq
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ormsgpack
from langchain_core import messages as message_types
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Overwrite, Send

from store import (
    AsyncStore,
    Conflict,
    Conversation,
    DatabaseError,
    Imported,
    InvalidArgument,
    Message,
    NotFound,
    StoreError,
)
from store.integrations.invocation import Invocation
from store.integrations.langgraph.catalog import dump_in
from store.integrations.langgraph.checkpoints import (
    CheckpointReader,
    CheckpointWriter,
    ThreadCaches,
    config_of,
    record_of,
    records_of,
    tasks_of,
)
from store.integrations.langgraph.messages import as_row
from store.integrations.langgraph.placement import Placement, was_removed
from store.integrations.langgraph.records import (
    CHECKPOINTS,
    VALUES,
    WRITES,
    CheckpointRecord,
    TaskRecord,
    decoded,
    task_key,
)
from store.integrations.run import FixedOwner, Run

T = TypeVar("T")
Saved = tuple[CheckpointTuple, dict[str, str]]
"""A checkpoint, and the path of each task that wrote after it."""
_KINDS = ("HumanMessage", "AIMessage", "SystemMessage", "ToolMessage", "ChatMessage", "FunctionMessage")
_MESSAGES = [getattr(message_types, name + chunk) for name in _KINDS for chunk in ("", "Chunk")]
_ALLOWED_CLASSES = {
    (kind.__module__, kind.__name__): kind for kind in (*_MESSAGES, message_types.RemoveMessage, Overwrite, Send)
}
_BY_KEYWORDS = (jsonplus.EXT_PYDANTIC_V1, jsonplus.EXT_PYDANTIC_V2, jsonplus.EXT_CONSTRUCTOR_KW_ARGS)


@dataclass(frozen=True)
class Threads:
    """The threads that one owner may use, in one invocation. The methods block."""

    db: AsyncStore
    owner: FixedOwner
    caches: ThreadCaches
    serde: SerializerProtocol
    channel: str
    invocation: Invocation

    def run(self, id: str) -> Run:
        return self.invocation.run(self.db, id, self.owner)

    def chat(self, id: str) -> Conversation:
        return self.run(id).chat

    def ids(self) -> builtins.list[str]:
        return [info.id for info in self.db.blocking().conversations(totals=False, owner=self.owner)]

    def use(self, id: str, work: Callable[[CheckpointWriter], T]) -> T:
        cache, refused_at = self.caches.of(id, self.run), None
        while True:
            try:
                with cache.in_use(self.run):
                    return work(CheckpointWriter(cache, self.serde))
            except Conflict:  # Middleware or another process may have appended first.
                if (versions := cache.versions) == refused_at:
                    raise
                refused_at = versions

    def get(self, id: str, ns: str, checkpoint_id: str | None) -> CheckpointTuple | None:
        # The record is read before the rows are checked, so that they are at least as new as it is.
        record = record_of(self.chat(id), ns, checkpoint_id)

        def read(reader: CheckpointReader) -> CheckpointTuple | None:
            assert record
            if not ns and self.invocation.start is None:
                later = takewhile(lambda row: row.id != record.tip, reversed(reader.cache.root.path))
                is_on_path = record.tip in reader.cache.root.on_path
                self.invocation.start = record
                self.invocation.missed = [row.id for row in later][::-1] if is_on_path else []
            return reader.whole(record)

        return self.use(id, read) if record else None

    def give_way(self, id: str) -> None:
        def rewind(reader: CheckpointReader) -> None:
            start, newest = self.invocation.start, record_of(reader.chat, "")
            if start and newest and start.id != newest.id:
                Placement(reader.cache.root, [], start.tip, is_rewound=True).place(reader.cache.catalog, {})
            self.invocation.is_led = True

        if not self.invocation.is_led:
            self.use(id, rewind)

    def whole(self, id: str, record: CheckpointRecord, filter: dict[str, Any] | None = None) -> CheckpointTuple | None:
        return self.use(id, lambda reader: reader.whole(record, filter))

    def list(
        self,
        id: str | None,
        *,
        ns: str | None,
        checkpoint_id: str | None,
        filter: dict[str, Any] | None,
        before: str | None,
    ) -> Iterator[CheckpointTuple]:
        def records(id: str) -> Iterator[tuple[str, CheckpointRecord]]:
            return ((id, record) for record in records_of(self.chat(id), ns, before))

        ids = self.ids() if id is None else [id]
        for thread, record in heapq.merge(*map(records, ids), key=lambda pair: pair[1].id, reverse=True):
            if checkpoint_id in (None, record.id) and (saved := self.whole(thread, record, filter)):
                yield saved

    def delete(self, id: str) -> None:
        self.chat(id).delete()
        self.caches.forget(id)

    def delete_runs(self, id: str, run_ids: set[str]) -> None:
        if self.chat(id).state.list(CHECKPOINTS, limit=1):
            self.use(id, lambda reader: delete_runs(reader, run_ids))

    def unless_logged(self, id: str, messages: builtins.list[BaseMessage]) -> builtins.list[Message] | None:
        """The messages; or ``None`` if they are the thread's current path, once those still on their way are on it."""

        def unlogged(writer: CheckpointWriter) -> builtins.list[Message] | None:
            root, identified = writer.cache.root, writer.cache.catalog.identify(messages, self.serde)
            kept = [message for message in identified if not was_removed(message, root)]
            placement = Placement(root, kept, None, is_shared=True, is_billed=self.invocation.billed.__contains__)
            return None if placement.becomes_the_path() else [as_row(dump_in(message)) for message in kept]

        return self.use(id, unlogged)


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
    _delete(chat, doomed.values())


def delete_runs(reader: CheckpointReader, run_ids: Collection[str]) -> None:
    """What the runs said at the end of the conversation is set aside as a branch."""
    records = list(records_of(reader.chat))
    doomed = {record.key: record for record in records if reader.metadata(record).get("run_id") in run_ids}
    _delete(reader.chat, doomed.values())
    top_level = [record for record in records if not record.ns]
    if top_level and top_level[0].key in doomed:
        tip = next((record.tip for record in top_level if record.key not in doomed), None)
        Placement(reader.cache.root, [], tip, is_rewound=True).place(reader.cache.catalog, {})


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


def stored_checkpoints(threads: Threads, id: str) -> Iterator[Saved]:
    chat = threads.chat(id)
    for record in reversed([*records_of(chat)]):
        if saved := threads.whole(id, record):
            yield saved, {task.id: task.path for task in tasks_of(chat, record.ns, record.id)}


def foreign_checkpoints(source: BaseCheckpointSaver[Any], id: str) -> Iterator[Saved]:
    """Each is read twice, since a long thread's checkpoints do not fit in memory together."""
    configs = [saved.config for saved in source.list({"configurable": {"thread_id": id}})]
    if not configs:
        raise NotFound(f"That checkpointer has no thread {id!r}. Check the id.")
    checkpoints = map(source.get_tuple, sorted(configs, key=lambda config: config["configurable"]["checkpoint_id"]))
    return ((saved, {}) for saved in checkpoints if saved)


def copy_checkpoints(threads: Threads, id: str, checkpoints: Iterable[Saved], *, is_billed: bool = False) -> int:
    """Store those that the thread lacks, and return how many. If the thread is new and this fails, none of it stays."""
    chat, copied = threads.chat(id), 0
    is_new = chat.info(totals=False).created_at is None
    before: CheckpointTuple | None = None
    try:
        for saved, paths in checkpoints:
            if is_new or record_of(chat, _ns(saved), saved.checkpoint["id"]) is None:
                if not is_new and before is None:
                    raise Conflict(f"There is already another conversation {id!r}, so nothing was copied into it.")
                threads.use(
                    id,
                    partial(
                        _put, saved, _changed(threads, saved, before), channel=threads.channel, is_billed=is_billed
                    ),
                )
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
    old_values, serialize = (
        before.checkpoint["channel_values"] if before and is_parent else {},
        threads.serde.dumps_typed,
    )
    return {
        name: saved.checkpoint["channel_versions"].get(name)
        for name, value in saved.checkpoint["channel_values"].items()
        if name == threads.channel or name not in old_values or serialize(value) != serialize(old_values[name])
    }


def _put(
    saved: CheckpointTuple, changed: dict[str, Any], writer: CheckpointWriter, *, channel: str, is_billed: bool
) -> None:
    writer.put(
        _ns(saved),
        _parent(saved),
        saved.checkpoint,
        saved.metadata,
        changed,
        channel=channel,
        is_billed=lambda id: is_billed,
    )


def _put_writes(
    saved: CheckpointTuple, writes: list[tuple[str, Any]], task: str, path: str, writer: CheckpointWriter
) -> None:
    writer.put_writes(_ns(saved), saved.checkpoint["id"], writes, task, path)


def _unpacked(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=_built, option=ormsgpack.OPT_NON_STR_KEYS)


def _built(code: int, data: bytes) -> Any:
    """Only messages and what LangGraph wraps them in. Any other object stays bytes, and is stored again as those."""
    if code == jsonplus.EXT_DELTA_SNAPSHOT:
        return _DeltaSnapshot(_unpacked(data))
    if code in (*_BY_KEYWORDS, jsonplus.EXT_CONSTRUCTOR_POS_ARGS):
        with suppress(KeyError, TypeError, ValueError):
            module, name, arguments, *_ = _unpacked(data)
            kind = _ALLOWED_CLASSES[module, name]
            return kind(**arguments) if code in _BY_KEYWORDS else kind(*arguments)
    return ormsgpack.Ext(code, data)


_SERDE = jsonplus.JsonPlusSerializer(allowed_msgpack_modules=None, __unpack_ext_hook__=_built)


class _SaverFile:
    """The file of a ``SqliteSaver``, read without building the classes that it names."""

    def __init__(self, saver: SqliteSaver, path: Path) -> None:
        self._saver, self._path = saver, path

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            raise InvalidArgument(
                f"it has a value that is pickled or encrypted ({error}), and is not read. "
                "Open it with a SqliteSaver that can, and give that to StoreSaver.copy_from."
            ) from error
        except (self._saver.conn.Error, ValueError) as error:
            raise InvalidArgument(f"{self._path} cannot be read as a SqliteSaver's file: {error}.") from error

    def _rows(self, query: str, *values: str) -> list[Any]:
        with self._reading():
            return self._saver.conn.execute(query, values).fetchall()

    def threads(self) -> list[str]:
        return [str(id) for (id,) in self._rows("SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id")]

    def checkpoints(self, thread: str) -> Iterator[Saved]:
        """Oldest first."""
        query = "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? ORDER BY checkpoint_id"
        paths = "SELECT task_id, task_path FROM writes WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
        for ns, id in self._rows(query, thread):
            with self._reading():
                saved = self._saver.get_tuple(config_of(thread, ns, id))
            if saved:
                yield saved, dict(self._rows(paths, thread, ns, id))


@contextmanager
def _opened(path: Path) -> Iterator[_SaverFile]:
    """A ``SqliteSaver`` upgrades the file that it opens, so it is given a copy."""
    with TemporaryDirectory() as folder:
        duplicate = Path(folder, "checkpoints")
        try:
            shutil.copyfile(path, duplicate)
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path.resolve()}-wal", f"{duplicate}-wal")
        except OSError as error:
            raise InvalidArgument(f"{path} cannot be read: {error.strerror}.") from error
        with SqliteSaver.from_conn_string(str(duplicate)) as saver:
            saver.serde = _SERDE
            yield _SaverFile(saver, path)


def import_sqlite(threads: Threads, path: Path) -> Imported:
    threads = dataclasses.replace(threads, serde=_SERDE, caches=ThreadCaches())
    conversations = messages = unchanged = 0
    failures: list[str] = []
    with _opened(path) as file:
        for id in file.threads():
            try:
                before = threads.chat(id).info(totals=False).messages
                copied = copy_checkpoints(threads, id, file.checkpoints(id))
            except DatabaseError:
                raise
            except StoreError as error:
                failures.append(f"{path}, thread {id!r}: {error}")
                continue
            conversations, unchanged = conversations + bool(copied), unchanged + (not copied)
            messages += max(0, threads.chat(id).info(totals=False).messages - before)
    return Imported(conversations, messages, unchanged, failures, skipped=[], passed_over={})
