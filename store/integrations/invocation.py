"""One invocation of a LangGraph graph. LangChain's agents are such graphs, so the middleware and the saver share it.

Both write the log, and LangGraph calls the saver in the background. So the middleware waits for the checkpoint that its
step began from, and the saver always comes first. Where it cannot wait, it leads for the rest of the invocation.
"""

import asyncio
import concurrent.futures
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from store import AsyncStore, InvalidArgument
from store.integrations.run import FixedOwner, Run

NOTE = "store_prompts"
"""The middleware's own channel in an agent's state."""
_PATIENCE = 10
"""The seconds for which blocking code waits on an event loop, which it may itself be holding up."""


class LogBackedSaver:
    """A checkpointer that reads its messages from the log, so that a redaction changes both alike."""

    def _give_way(self, config: Any) -> None:
        """Take the log back to the checkpoint that the invocation began from, and set `Invocation.is_led`."""
        raise NotImplementedError


class Invocation:
    """It has a `Run` for each conversation, and lasts for as long as the graph runs, with the graphs inside it."""

    def __init__(self) -> None:
        self.billed: set[str | None] = set()
        """The ids of the replies whose requests are in the ledger."""
        self.histories: dict[object, Any] = {}
        """The middleware's own."""
        self.is_led = False
        """Whether the middleware is ahead of the saver, which must then leave the choice of a branch to it."""
        self.start: Any = None
        """The saver's record of the checkpoint that this began from, until it stores another."""
        self.missed: list[str] = []
        """The ids of the rows that followed that checkpoint. A run that was killed can leave some."""
        self._runs: dict[object, Run] = {}

    @classmethod
    def of(cls, config: Any, *, is_nested: bool) -> "Invocation":
        """A call from outside a running graph, as by ``get_state``, is an invocation of its own."""
        settings = config.get("configurable", {})
        runtime = settings.get("__pregel_runtime")
        # LangGraph makes this function anew for each invocation, and keeps nothing else to which we could tie one.
        holder = getattr(runtime, "stream_writer", None)
        if "<locals>" not in getattr(holder, "__qualname__", ""):
            return cls()
        if (invocation := vars(holder).get("store_invocation")) is None:
            key = id(runtime.control), settings.get("thread_id")  # A nested graph inherits both.
            invocation = vars(holder).setdefault("store_invocation", (is_nested and _outermost.get(key)) or cls())
            _outermost[key] = invocation
        assert isinstance(invocation, cls)
        return invocation

    def hand_on(self, run: Run) -> Run:
        """A run for one more request, which may overlap with others. It stores the conversation's next reply."""
        self._runs[run.db.blocking(), run.id, run.owner] = later = run.beside()
        return later

    def run(self, db: AsyncStore, id: str, owner: FixedOwner, *, create: bool = True) -> Run:
        key = db.blocking(), id, owner
        return self._runs.get(key) or self._runs.setdefault(key, Run(db, id, "langchain", owner=owner, create=create))


_outermost: WeakValueDictionary[object, Invocation] = WeakValueDictionary()


def _loops(config: Any, *, any_saver: bool) -> Iterator[tuple[Any, Any]]:
    """The running graphs around a task, innermost first, each with the future of its newest checkpoint if it has one.

    LangGraph waits for that future itself under ``durability="sync"``, and gives a task no public way to do so.
    """
    while call := config.get("configurable", {}).get("__pregel_call"):
        loop = call.keywords["schedule_task"].__self__
        if isinstance(loop.checkpointer, LogBackedSaver) or any_saver:
            yield loop, getattr(loop, "_put_checkpoint_fut", None)
        config = loop.config


def wait_for_checkpoints(config: Any, *, any_saver: bool = False) -> None:
    """Until `StoreSaver`, or ``any_saver``, has stored all that led to the running task. It raises what that raised."""
    own_loop = config.get("configurable", {}).get("__pregel_call")
    for loop, future in _loops(config, any_saver=any_saver):
        # An awaited graph runs its own blocking nodes on other threads. One further out may be held up by this call.
        is_own = own_loop.keywords["schedule_task"].__self__ is loop and asyncio._get_running_loop() is None
        if asyncio.isfuture(future) and not future.done() and is_own:
            waiter = asyncio.run_coroutine_threadsafe(asyncio.wait([future]), future.get_loop())
            concurrent.futures.wait([waiter], _PATIENCE)
        if future and (future.done() or not asyncio.isfuture(future)):
            future.result()


async def await_checkpoints(config: Any, *, any_saver: bool = False) -> None:
    for _, future in _loops(config, any_saver=any_saver):
        if future and (not asyncio.isfuture(future) or future.get_loop() is asyncio.get_running_loop()):
            await asyncio.shield(asyncio.wrap_future(future))


def take_turn(config: Any) -> None:
    """Before the middleware uses the log."""
    wait_for_checkpoints(config)
    for loop, future in _loops(config, any_saver=False):
        if loop.durability == "exit" or (future and not future.done()):
            loop.checkpointer._give_way(config)


def thread_in(config: Any) -> Any:
    if (thread := config.get("configurable", {}).get("thread_id")) is None:
        raise InvalidArgument('No conversation is named. Invoke with {"configurable": {"thread_id": ...}}.')
    return thread


def tasks_in(namespace: str) -> list[str]:
    """A number follows a task that starts a second graph. It is kept for a tool, whose graphs are sub-agents."""
    tasks: list[str] = []
    for task in namespace.split("|"):
        if not task.isdigit():
            tasks.append(task)
        elif tasks and tasks[-1].startswith("tools:"):
            tasks[-1] += f":{task}"
    return tasks
