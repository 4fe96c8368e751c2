"""The checkpointer as LangGraph calls it."""

import builtins
import copy
import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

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

from store import AsyncStore, Imported, InvalidArgument, Message, Policy, Store, Window, fit
from store.integrations.langgraph.checkpoints import CheckpointWriter, ThreadCaches, config_of
from store.integrations.langgraph.messages import FORMAT
from store.integrations.langgraph.threads import (
    Threads,
    copy_checkpoints,
    foreign_checkpoints,
    import_sqlite,
    keep_latest,
    stored_checkpoints,
)
from store.integrations.run import Binding, LogBackedSaver, Owner, tasks_in

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(
    method: Callable[Concatenate[Any, P], T], *, writes: bool = True
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "StoreSaver", /, *args: P.args, **kwargs: P.kwargs) -> T:
        blocking: Callable[..., T] = getattr(self, method.__name__)  # A subclass's, if it has its own.
        return await self._db.run(lambda _: blocking(*args, **kwargs), writes=writes)

    return call


class StoreSaver(BaseCheckpointSaver[Any], LogBackedSaver):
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
        self._db = Binding(db, FORMAT, owner).db
        self._owner, self._channel, self._caches = owner, channel, ThreadCaches()

    def for_owner(self, owner: str) -> Self:
        """This saver, for one owner's threads alone."""
        self._db.state(owner=owner)  # It refuses all that is no owner.
        saver = copy.copy(self)
        saver._owner = owner
        return saver

    def _threads(self, config: RunnableConfig | None = None) -> Threads:
        owner = self._owner
        if callable(owner):
            if config is None:
                raise InvalidArgument("This call has no config to find the owner in. Use saver.for_owner(owner).")
            if not isinstance(owner := owner(config), str):
                raise InvalidArgument(f"The run's owner must be text, not a value of type {type(owner).__name__}.")
        return Threads(self._db.blocking(), owner, self._caches, self.serde, self._channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._threads(config).get(*_thread_and_namespace(config), get_checkpoint_id(config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        settings = (config or {}).get("configurable", {})
        id = None if settings.get("thread_id") is None else str(settings["thread_id"])
        checkpoints = self._threads(config).list(
            id,
            ns=settings.get("checkpoint_ns"),
            checkpoint_id=settings.get("checkpoint_id") or None,
            filter=filter,
            before=get_checkpoint_id(before) if before else None,
        )
        yield from islice(checkpoints, limit)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        checkpoints = self.list(config, filter=filter, before=before, limit=limit)
        while saved := await self._db.run(lambda _: next(checkpoints, None), writes=False):
            yield saved

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (id, ns), parent, all_metadata = (
            _thread_and_namespace(config),
            get_checkpoint_id(config),
            get_checkpoint_metadata(config, metadata),
        )
        self._threads(config).use(
            id, lambda writer: writer.put(ns, parent, checkpoint, all_metadata, new_versions, channel=self._channel)
        )
        return config_of(id, ns, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        (id, ns), checkpoint_id = _thread_and_namespace(config), config["configurable"]["checkpoint_id"]
        self._threads(config).use(id, lambda writer: writer.put_writes(ns, checkpoint_id, writes, task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        id, ns = _thread_and_namespace(config)
        threads = self._threads(config)
        return threads.use(id, lambda reader: reader.delta_history(ns, get_checkpoint_id(config), channels))

    def get_next_version(self, current: Any, channel: None) -> Any:
        """It is spelled as by LangGraph's own savers, so that a thread from one of them can go on."""
        return current + 1 if isinstance(current, int | float) else f"{int((current or '0').split('.')[0]) + 1:032}"

    def delete_thread(self, thread_id: str) -> None:
        """Delete the conversation, with all that it holds."""
        self._threads().delete(str(thread_id))

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        threads, wanted = self._threads(), {str(id) for id in run_ids}
        for id in threads.ids() if wanted else ():
            threads.delete_runs(id, wanted)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise InvalidArgument(f"strategy must be 'keep_latest' or 'delete'; it is {strategy!r}.")
        threads = self._threads()
        for id in map(str, thread_ids):
            if strategy == "delete":
                threads.delete(id)
            else:
                keep_latest(threads.chat(id))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        threads = self._threads()
        checkpoints = stored_checkpoints(threads, str(source_thread_id))
        copy_checkpoints(threads, str(target_thread_id), checkpoints, is_billed=True)

    def copy_from(self, source: BaseCheckpointSaver[Any], thread_id: str) -> None:
        """Copy a thread, with its whole history, from any other checkpointer."""
        copy_checkpoints(self._threads(), str(thread_id), foreign_checkpoints(source, str(thread_id)))

    def import_sqlite(self, path: str | os.PathLike[str]) -> Imported:
        """Copy what is new in a ``SqliteSaver``'s file. A thread that cannot be copied is among the ``failures``."""
        return import_sqlite(self._threads(), Path(path).expanduser())

    def window(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, *, tools: Sequence[Any] = ()
    ) -> builtins.list[AnyMessage]:
        """What a node may send its model of the state's ``messages``. ``tools`` are those that the model has."""
        (id, _), threads, policy = _thread_and_namespace(config), self._threads(config), self._policy(policy, tools)
        if (unlogged := threads.unless_logged(id, convert_to_messages(messages))) is not None:
            return _sent(_fitted(unlogged, policy))
        window = threads.chat(id).prepare(policy)
        threads.expect_reply(id, window)
        return _sent(window)

    async def awindow(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, *, tools: Sequence[Any] = ()
    ) -> builtins.list[AnyMessage]:
        """`window`, with an async summarizer or a blocking one."""
        (id, _), policy = _thread_and_namespace(config), self._policy(policy, tools)
        threads = await self._db.run(lambda _: self._threads(config), writes=False)
        unlogged = await self._db.run(lambda _: threads.unless_logged(id, convert_to_messages(messages)))
        if unlogged is not None:
            return _sent(await self._db.run(lambda _: _fitted(unlogged, policy), writes=False))
        window = await self._db.conversation(id, owner=threads.owner).prepare(policy)
        await self._db.run(lambda _: threads.expect_reply(id, window), writes=False)
        return _sent(window)

    def _expect_reply(self, config: RunnableConfig, db: Store, conversation: str, window: Window) -> None:
        if db is not self._db.blocking():
            return
        id, ns = _thread_and_namespace(config)
        name = "|".join(task for task in tasks_in(ns) if task.startswith("tools:"))

        def expect(writer: CheckpointWriter) -> None:
            if (log := writer.cache.log(name)) and log.chat.id == conversation:
                log.window = window

        self._threads(config).use(id, expect)

    def _policy(self, policy: Policy, tools: Sequence[Any]) -> Policy:
        if not isinstance(policy, Policy):
            raise InvalidArgument(f"policy must be a Policy, not a value of type {type(policy).__name__}.")
        bound = [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in tools]
        binding = Binding(self._db, FORMAT, UNSET, policy)
        system = [policy.system] if isinstance(policy.system, Message) else policy.system
        return binding.policy_for(system, [*(policy.tools or ()), *bound])

    aget_tuple = _awaited(get_tuple, writes=False)
    aget_delta_channel_history = _awaited(get_delta_channel_history, writes=False)
    aput = _awaited(put)
    aput_writes = _awaited(put_writes)
    adelete_thread = _awaited(delete_thread)
    adelete_for_runs = _awaited(delete_for_runs)
    aprune = _awaited(prune)
    acopy_thread = _awaited(copy_thread)


def _thread_and_namespace(config: RunnableConfig) -> tuple[str, str]:
    settings = config.get("configurable", {})
    if settings.get("thread_id") is None:
        raise InvalidArgument('No thread is named. Invoke with {"configurable": {"thread_id": ...}}.')
    return str(settings["thread_id"]), settings.get("checkpoint_ns") or ""


def _fitted(messages: list[Message], policy: Policy) -> Window:
    """Refs would name other rows than these, and a summary has nowhere to be kept."""
    return fit(messages, dataclasses.replace(policy, recall=False, summarizer=None))


def _sent(window: Window) -> list[Any]:
    return messages_from_dict(window.request["messages"])
