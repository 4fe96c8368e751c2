"""The checkpointer as LangGraph calls it."""

import builtins
import copy
import functools
import heapq
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, Self

from langchain_core.messages import AnyMessage, convert_to_messages, messages_from_dict
from langchain_core.runnables import RunnableConfig
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from msgspec import UNSET

from store import AsyncStore, Imported, InvalidArgument, NotFound, Policy, Store
from store.integrations.langgraph.invocation import (
    Invocation,
    await_checkpoints,
    graphs_around,
    namespace_in,
    setting,
    thread_in,
    wait_for_checkpoints,
)
from store.integrations.langgraph.messages import FORMAT
from store.integrations.langgraph.records import (
    CHECKPOINTS,
    CheckpointRecord,
    keep_latest,
    record_of,
    records_of,
    tasks_of,
)
from store.integrations.langgraph.thread import Thread, ThreadCaches
from store.integrations.langgraph.transfer import copy_into, import_sqlite
from store.integrations.run import FixedOwner, Owner, P, Run, T, as_async, checked_policy, conversations_of, owner_in


def _awaited(
    method: Callable[Concatenate[Any, P], T], *, writes: bool = True
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "StoreSaver", /, *args: P.args, **kwargs: P.kwargs) -> T:
        blocking: Callable[..., T] = getattr(self, method.__name__)  # A subclass's, if it has its own.
        return await self._db.run(lambda _: blocking(*args, **kwargs), writes=writes)

    return call


class _OwnersThread(str):
    """A thread's id as the saver hands it back to its owner.

    LangGraph makes some configs from a checkpoint's, and copies only this. A caller cannot send one as text.
    """

    owner: FixedOwner


class StoreSaver(BaseCheckpointSaver[Any]):
    """A checkpointer whose threads are conversations. The messages in ``channel`` are their rows.

    ``owner`` is text, or a function of the config.
    """

    def __init__(
        self,
        db: Store | AsyncStore,
        *,
        owner: Owner = UNSET,
        channel: str = "messages",
        serde: SerializerProtocol | None = None,
    ) -> None:
        if isinstance(serde, EncryptedSerializer):
            raise InvalidArgument(
                "StoreSaver keeps messages and JSON readable, so an EncryptedSerializer would not protect them. "
                "Leave it out, and encrypt the database."
            )
        super().__init__(serde=serde)
        self._db = as_async(db, owner)
        self._owner, self._channel, self._caches = owner, channel, ThreadCaches()

    def for_owner(self, owner: str) -> Self:
        """This saver, for one owner's threads alone."""
        self._db.state(owner=owner)  # It refuses all that is no owner.
        saver = copy.copy(self)
        saver._owner = owner
        return saver

    def _owner_in(self, config: RunnableConfig | None) -> FixedOwner:
        if callable(self._owner) and config is None:
            raise InvalidArgument("This call has no config to find the owner in. Use saver.for_owner(owner).")
        try:
            return owner_in(config, self._owner)
        except (LookupError, AttributeError, TypeError, InvalidArgument):
            if not isinstance(id := setting(config, "thread_id"), _OwnersThread):
                raise
            return id.owner

    def _thread(self, config: RunnableConfig | None = None, id: str | None = None) -> Thread:
        id, owner = thread_in(config) if id is None else str(id), self._owner_in(config)
        if callable(self._owner):
            id = _OwnersThread(id)
            id.owner = owner
        return Thread(id, self._db, owner, Invocation.of(config), self._caches, self.serde, self._channel)

    def _threads(self, config: RunnableConfig | None = None) -> builtins.list[Thread]:
        ids = {info.id for info in conversations_of(self._db.blocking(), self._owner_in(config))}
        return [self._thread(config, id) for id in ids]

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        wait_for_checkpoints(config, StoreSaver)  # A subgraph begins with this call, and must follow its parents.
        thread = self._thread(config)
        record = record_of(thread.chat, namespace_in(config), get_checkpoint_id(config))
        return thread.read(record) if record else None

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        await await_checkpoints(config, StoreSaver)
        return await self._db.run(lambda _: self.get_tuple(config), writes=False)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        def records(thread: Thread) -> Iterator[tuple[Thread, CheckpointRecord]]:
            for record in records_of(thread.chat, setting(config, "checkpoint_ns"), setting(before, "checkpoint_id")):
                if record.id == (setting(config, "checkpoint_id") or record.id):
                    yield thread, record

        threads = self._threads(config) if setting(config, "thread_id") is None else [self._thread(config)]
        newest_first = heapq.merge(*map(records, threads), key=lambda pair: pair[1].id, reverse=True)
        yield from islice((saved for thread, record in newest_first if (saved := thread.read(record, filter))), limit)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        checkpoints = self.list(config, **options)
        while saved := await self._db.run(lambda _: next(checkpoints, None), writes=False):
            yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, ns = self._thread(config), namespace_in(config)
        thread.put(ns, get_checkpoint_id(config), checkpoint, get_checkpoint_metadata(config, metadata), new_versions)
        return thread.config(ns, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        checkpoint_id = config["configurable"]["checkpoint_id"]
        self._thread(config).put_writes(namespace_in(config), checkpoint_id, writes, task_id, task_path)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._thread(config).delta_history(namespace_in(config), get_checkpoint_id(config), channels)

    def get_next_version(self, current: Any, channel: None) -> Any:
        """It is spelled as by LangGraph's own savers, so that a thread from one of them can go on."""
        return current + 1 if isinstance(current, int | float) else f"{int((current or '0').split('.')[0]) + 1:032}"

    def delete_thread(self, thread_id: str) -> None:
        """Delete the conversation, with all that it holds."""
        self._thread(id=thread_id).delete()

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        for thread in self._threads():
            if run_ids and thread.chat.state.list(CHECKPOINTS, limit=1):
                thread.delete_runs(set(map(str, run_ids)))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgument(f"strategy must be 'keep_latest' or 'delete'; it is {strategy!r}.")
        for thread in (self._thread(id=id) for id in thread_ids):
            if strategy == "delete":
                thread.delete()
            else:
                keep_latest(thread.chat)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source = self._thread(id=source_thread_id)
        records = [*records_of(source.chat)][::-1]
        paths = {task.id: task.path for record in records for task in tasks_of(source.chat, record)}
        copy_into(self._thread(id=target_thread_id), map(source.read, records), paths, is_billed=True)

    def copy_from(self, source: BaseCheckpointSaver[Any], thread_id: str) -> None:
        """Copy a thread, with its whole history, from any other checkpointer."""
        # Each checkpoint is read twice, since those of a long thread do not fit in memory together.
        configs = [saved.config for saved in source.list({"configurable": {"thread_id": str(thread_id)}})]
        if not configs:
            raise NotFound(f"That checkpointer has no thread {str(thread_id)!r}. Check the id.")
        configs.sort(key=lambda config: config["configurable"]["checkpoint_id"])
        copy_into(self._thread(id=thread_id), map(source.get_tuple, configs), {})

    def import_sqlite(self, path: str | os.PathLike[str]) -> Imported:
        """Copy what is new in a ``SqliteSaver``'s file. A thread that cannot be copied is among the ``failures``."""
        self._owner_in(None)
        return import_sqlite(Path(path).expanduser(), lambda id: self._thread(id=id))

    def window(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, *, tools: Sequence[Any] = ()
    ) -> builtins.list[AnyMessage]:
        """What a node may send its model of the state's ``messages``. ``tools`` are those that the model has."""
        run, arguments = self._request(messages, config, policy, tools)
        return messages_from_dict(run.window(**arguments).request["messages"])  # type: ignore[return-value]

    async def awindow(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, *, tools: Sequence[Any] = ()
    ) -> builtins.list[AnyMessage]:
        """`window`, with an async summarizer or a blocking one."""
        await await_checkpoints(config, StoreSaver)
        run, arguments = await self._db.run(lambda _: self._request(messages, config, policy, tools))
        return messages_from_dict((await run.awindow(**arguments)).request["messages"])  # type: ignore[return-value]

    def _request(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, tools: Sequence[Any]
    ) -> tuple[Run, dict[str, Any]]:
        """The run, and the arguments for its window."""
        if policy is None:
            raise InvalidArgument("policy must be a Policy, not None.")
        thread, policy = self._thread(config), checked_policy(policy, FORMAT)
        wait_for_checkpoints(config, StoreSaver)
        changed = thread.unless_logged(convert_to_messages(messages))
        run = thread.invocation.hand_on(thread.run)
        run.policy, tools = policy, [*(policy.tools or ()), *tool_definitions(tools)]
        # The node's own recall tool reads the log, and the refs of a changed history would name other rows.
        recall = changed is None and policy.recall
        return run, {"changed": changed, "system": policy.system, "tools": tools, "recall": recall}

    aget_delta_channel_history = _awaited(get_delta_channel_history, writes=False)
    aput = _awaited(put)
    aput_writes = _awaited(put_writes)
    adelete_thread = _awaited(delete_thread)
    adelete_for_runs = _awaited(delete_for_runs)
    aprune = _awaited(prune)
    acopy_thread = _awaited(copy_thread)


def tool_definitions(tools: Sequence[Any]) -> list[dict[str, Any]]:
    return [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in tools]


def take_turn(config: RunnableConfig) -> None:
    """Before the middleware uses the log. It waits for the saver, or if it cannot, has that give way."""
    wait_for_checkpoints(config, StoreSaver)
    for graph, future in graphs_around(config):
        is_behind = graph.durability == "exit" or (future and not future.done())
        if is_behind and isinstance(graph.checkpointer, StoreSaver) and not Invocation.of(config).is_led:
            graph.checkpointer._thread(config).give_way()
