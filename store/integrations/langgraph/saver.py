"""The checkpointer as LangGraph calls it."""

import builtins
import copy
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

from store import AsyncStore, Imported, InvalidArgument, Policy, Store, Window
from store.integrations.invocation import (
    NOTE,
    Invocation,
    LogBackedSaver,
    await_checkpoints,
    thread_in,
    wait_for_checkpoints,
)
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
from store.integrations.run import Owner, Run, as_async, checked_policy, owner_in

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


class _OwnersThread(str):
    """A thread's id as the saver hands it back to its owner.

    LangGraph makes some configs from a checkpoint's, and copies only this. A caller cannot send one as text.
    """

    owner: str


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
        self._db = as_async(db, owner)
        self._owner, self._channel, self._caches = owner, channel, ThreadCaches()

    def for_owner(self, owner: str) -> Self:
        """This saver, for one owner's threads alone."""
        self._db.state(owner=owner)  # It refuses all that is no owner.
        saver = copy.copy(self)
        saver._owner = owner
        return saver

    def _threads(self, config: RunnableConfig | None = None) -> Threads:
        settings = (config or {}).get("configurable", {})
        if callable(self._owner) and config is None:
            raise InvalidArgument("This call has no config to find the owner in. Use saver.for_owner(owner).")
        try:
            owner = owner_in(config, self._owner)
        except (LookupError, AttributeError, TypeError, InvalidArgument):
            if not isinstance(thread := settings.get("thread_id"), _OwnersThread):
                raise
            owner = thread.owner
        invocation = Invocation.of(config or {}, is_nested=bool(settings.get("checkpoint_ns")))
        return Threads(self._db, owner, self._caches, self.serde, self._channel, invocation)

    def _for_its_owner(self, config: RunnableConfig | None, threads: Threads) -> None:
        if config and callable(self._owner) and isinstance(threads.owner, str):
            thread = config["configurable"]["thread_id"] = _OwnersThread(config["configurable"]["thread_id"])
            thread.owner = threads.owner

    def _handed_back(self, saved: CheckpointTuple, threads: Threads) -> CheckpointTuple:
        for config in (saved.config, saved.parent_config):
            self._for_its_owner(config, threads)
        return saved

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        threads = self._threads(config)
        saved = threads.get(*_thread_and_namespace(config), get_checkpoint_id(config))
        return saved and self._handed_back(saved, threads)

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
        checkpoints = (threads := self._threads(config)).list(
            id,
            ns=settings.get("checkpoint_ns"),
            checkpoint_id=settings.get("checkpoint_id") or None,
            filter=filter,
            before=get_checkpoint_id(before) if before else None,
        )
        yield from (self._handed_back(saved, threads) for saved in islice(checkpoints, limit))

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
        (id, ns), threads = _thread_and_namespace(config), self._threads(config)
        arguments = ns, get_checkpoint_id(config), checkpoint, get_checkpoint_metadata(config, metadata), new_versions

        def is_billed(id: str | None) -> bool:
            """The middleware bills each reply as it comes, which may have been in an earlier run."""
            return NOTE in checkpoint["channel_values"] or id in threads.invocation.billed

        def put(writer: CheckpointWriter) -> None:
            writer.put(*arguments, channel=self._channel, is_billed=is_billed, is_led=threads.invocation.is_led)
            if not ns:
                threads.invocation.start = None

        threads.use(id, put)
        self._for_its_owner(stored := config_of(id, ns, checkpoint["id"]), threads)
        return stored

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        (id, ns), checkpoint_id = _thread_and_namespace(config), config["configurable"]["checkpoint_id"]
        self._threads(config).use(id, lambda writer: writer.put_writes(ns, checkpoint_id, writes, task_id, task_path))

    def _give_way(self, config: RunnableConfig) -> None:
        self._threads(config).give_way(str(thread_in(config)))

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
        run, arguments = self._request(messages, config, policy, tools)
        return _sent(run.window(**arguments))

    async def awindow(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, *, tools: Sequence[Any] = ()
    ) -> builtins.list[AnyMessage]:
        """`window`, with an async summarizer or a blocking one."""
        await await_checkpoints(config)
        run, arguments = await self._db.run(lambda _: self._request(messages, config, policy, tools))
        return _sent(await run.awindow(**arguments))

    def _request(
        self, messages: Sequence[Any], config: RunnableConfig, policy: Policy, tools: Sequence[Any]
    ) -> tuple[Run, dict[str, Any]]:
        """The run, and the arguments for its window."""
        if policy is None:
            raise InvalidArgument("policy must be a Policy, not None.")
        (id, _), threads, policy = _thread_and_namespace(config), self._threads(config), checked_policy(policy, FORMAT)
        wait_for_checkpoints(config)
        changed = threads.unless_logged(id, convert_to_messages(messages))
        run = threads.invocation.hand_on(threads.run(id))
        run.policy, bound = policy, [tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in tools]
        # The node's own recall tool reads the log, and the refs of a changed history would name other rows.
        recall = changed is None and policy.recall
        return run, {
            "changed": changed,
            "system": policy.system,
            "tools": [*(policy.tools or ()), *bound],
            "recall": recall,
        }

    aget_tuple = _awaited(get_tuple, writes=False)
    aget_delta_channel_history = _awaited(get_delta_channel_history, writes=False)
    aput = _awaited(put)
    aput_writes = _awaited(put_writes)
    adelete_thread = _awaited(delete_thread)
    adelete_for_runs = _awaited(delete_for_runs)
    aprune = _awaited(prune)
    acopy_thread = _awaited(copy_thread)


def _thread_and_namespace(config: RunnableConfig) -> tuple[str, str]:
    return str(thread_in(config)), config["configurable"].get("checkpoint_ns") or ""


def _sent(window: Window) -> list[Any]:
    return messages_from_dict(window.request["messages"])
