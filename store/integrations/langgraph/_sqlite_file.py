"""Reading the file of LangGraph's ``SqliteSaver``, without building the classes that it names."""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ormsgpack
from langchain_core import messages
from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Overwrite, Send

from store import DatabaseError, Imported, InvalidArgument, StoreError
from store.integrations.langgraph._copying import Saved, copy
from store.integrations.langgraph._memory import Memories
from store.integrations.langgraph._reading import config_of
from store.integrations.langgraph._threads import Threads

_KINDS = ("HumanMessage", "AIMessage", "SystemMessage", "ToolMessage", "ChatMessage", "FunctionMessage")
_MESSAGES = [getattr(messages, name + chunk) for name in _KINDS for chunk in ("", "Chunk")]
_BUILT = {(kind.__module__, kind.__name__): kind for kind in (*_MESSAGES, messages.RemoveMessage, Overwrite, Send)}
_BY_KEYWORDS = (jsonplus.EXT_PYDANTIC_V1, jsonplus.EXT_PYDANTIC_V2, jsonplus.EXT_CONSTRUCTOR_KW_ARGS)


def _unpacked(data: bytes) -> Any:
    return ormsgpack.unpackb(data, ext_hook=_built, option=ormsgpack.OPT_NON_STR_KEYS)


def _built(code: int, data: bytes) -> Any:
    """Only messages and what LangGraph wraps them in. Any other object stays bytes, and is stored again as those."""
    if code == jsonplus.EXT_DELTA_SNAPSHOT:
        return _DeltaSnapshot(_unpacked(data))
    if code in (*_BY_KEYWORDS, jsonplus.EXT_CONSTRUCTOR_POS_ARGS):
        with suppress(KeyError, TypeError, ValueError):
            module, name, arguments, *_ = _unpacked(data)
            kind = _BUILT[module, name]
            return kind(**arguments) if code in _BY_KEYWORDS else kind(*arguments)
    return ormsgpack.Ext(code, data)


_SERDE = jsonplus.JsonPlusSerializer(allowed_msgpack_modules=None, __unpack_ext_hook__=_built)


class _File:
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
def _opened(path: Path) -> Iterator[_File]:
    """A ``SqliteSaver`` upgrades the file that it opens, so it is given a copy."""
    with TemporaryDirectory() as folder:
        spare = Path(folder, "checkpoints")
        try:
            shutil.copyfile(path, spare)
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path.resolve()}-wal", f"{spare}-wal")
        except OSError as error:
            raise InvalidArgument(f"{path} cannot be read: {error.strerror}.") from error
        with SqliteSaver.from_conn_string(str(spare)) as saver:
            saver.serde = _SERDE
            yield _File(saver, path)


def import_sqlite(threads: Threads, path: Path) -> Imported:
    threads = dataclasses.replace(threads, serde=_SERDE, memories=Memories())
    conversations = messages = unchanged = 0
    failures: list[str] = []
    with _opened(path) as file:
        for id in file.threads():
            try:
                before = threads.chat(id).info().messages
                copied = copy(threads, id, file.checkpoints(id))
            except DatabaseError:
                raise
            except StoreError as error:
                failures.append(f"{path}, thread {id!r}: {error}")
                continue
            conversations, unchanged = conversations + bool(copied), unchanged + (not copied)
            messages += max(0, threads.chat(id).info().messages - before)
    return Imported(conversations, messages, unchanged, failures, [], {})
