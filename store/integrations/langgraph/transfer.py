"""Copies of whole threads: within the store, from any other checkpointer, and from a ``SqliteSaver``'s file."""

import dataclasses
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ormsgpack
from langchain_core import messages as message_types
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple, get_checkpoint_id
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Overwrite, Send

from store import Conflict, DatabaseError, Imported, InvalidArgument, StoreError
from store.integrations.langgraph.invocation import namespace_in
from store.integrations.langgraph.records import record_of
from store.integrations.langgraph.thread import Thread, ThreadCaches

_KINDS = ("HumanMessage", "AIMessage", "SystemMessage", "ToolMessage", "ChatMessage", "FunctionMessage")
_MESSAGES = [getattr(message_types, name + chunk) for name in _KINDS for chunk in ("", "Chunk")]
_ALLOWED_CLASSES = {
    (kind.__module__, kind.__name__): kind for kind in (*_MESSAGES, message_types.RemoveMessage, Overwrite, Send)
}
_BY_KEYWORDS = (jsonplus.EXT_PYDANTIC_V1, jsonplus.EXT_PYDANTIC_V2, jsonplus.EXT_CONSTRUCTOR_KW_ARGS)


def copy_into(
    thread: Thread, checkpoints: Iterable[CheckpointTuple | None], paths: Mapping[str, str], *, is_billed: bool = False
) -> int:
    """Store those that the thread lacks, and return how many. If the thread is new and this fails, none of it stays.

    The oldest comes first. ``paths`` are those of the tasks, by their ids.
    """
    is_new, copied = thread.chat.info(totals=False).created_at is None, 0
    before: CheckpointTuple | None = None
    try:
        for saved in filter(None, checkpoints):
            ns, id = namespace_in(saved.config), saved.checkpoint["id"]
            if is_new or record_of(thread.chat, ns, id) is None:
                if not is_new and before is None:
                    raise Conflict(
                        f"There is already another conversation {thread.id!r}, so nothing was copied into it."
                    )
                parent_id = get_checkpoint_id(saved.parent_config) if saved.parent_config else None
                parent = before if before and before.checkpoint["id"] == parent_id else None
                changed = _changed(thread, saved, parent.checkpoint["channel_values"] if parent else {})
                thread.put(ns, parent_id, saved.checkpoint, saved.metadata, changed, is_billed=is_billed)
                copied += 1
            for number, (task, writes) in enumerate(groupby(saved.pending_writes or (), lambda write: write[0])):
                # Only the ordinary writes are numbered. Where the paths are not known, the tasks keep their order.
                ordered = sorted((write[1:] for write in writes), key=lambda write: write[0] in WRITES_IDX_MAP)
                thread.put_writes(ns, id, ordered, task, paths.get(task, f"{number:06}"))
            before = saved
    except BaseException:
        if is_new:
            thread.delete()
        raise
    return copied


def _changed(thread: Thread, saved: CheckpointTuple, old_values: dict[str, Any]) -> list[str]:
    serialize = thread.serde.dumps_typed
    return [
        name
        for name, value in saved.checkpoint["channel_values"].items()
        if name == thread.channel or name not in old_values or serialize(value) != serialize(old_values[name])
    ]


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


@contextmanager
def _opened(path: Path) -> Iterator[SqliteSaver]:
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
            yield saver


def import_sqlite(path: Path, thread_of: Callable[[str], Thread]) -> Imported:
    def read(work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except NotImplementedError as error:
            raise InvalidArgument(
                f"it has a value that is pickled or encrypted ({error}), and is not read. "
                "Open it with a SqliteSaver that can, and give that to StoreSaver.copy_from."
            ) from error
        except (saver.conn.Error, ValueError) as error:
            raise InvalidArgument(f"{path} cannot be read as a SqliteSaver's file: {error}.") from error

    def rows(query: str, *values: str) -> Any:
        return read(lambda: saver.conn.execute(query, values).fetchall())

    total = Imported()
    with _opened(path) as saver:
        ids = rows("SELECT DISTINCT thread_id FROM checkpoints ORDER BY thread_id")
        read(saver.setup)
        for (id,) in ids:
            thread = dataclasses.replace(thread_of(str(id)), serde=_SERDE, caches=ThreadCaches())
            try:
                keys = rows("SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? ORDER BY 2", id)
                paths = dict(rows("SELECT task_id, task_path FROM writes WHERE thread_id = ?", id))
                before = thread.chat.info(totals=False).messages
                copied = copy_into(thread, (read(saver.get_tuple, thread.config(*key)) for key in keys), paths)
            except DatabaseError:
                raise
            except StoreError as error:
                total += Imported(failures=[f"{path}, thread {id!r}: {error}"])
            else:
                added = max(0, thread.chat.info(totals=False).messages - before)
                total += Imported(conversations=int(copied > 0), messages=added, unchanged=int(not copied))
    return total
