"""One invocation of a graph. LangChain's agents are graphs too, so the middleware and the saver share it.

Both write the log, and LangGraph calls the saver in the background. So the middleware waits for the checkpoint that its
step began from, and the saver always comes first. Where it cannot wait, it leads for the rest of the invocation.
"""

import asyncio
import concurrent.futures
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from store import AsyncStore, InvalidArgument
from store.integrations.run import FixedOwner, Run

NOTE = "store_prompts"
"""The middleware's own channel in an agent's state."""
_PATIENCE = 10
"""The seconds for which blocking code waits on an event loop, which it may itself be holding up."""


class Invocation:
    """It has a `Run` for each conversation, and lasts for as long as the graph runs, with the graphs inside it."""

    def __init__(self) -> None:
        self.billed: set[str | None] = set()
        """The ids of the replies whose requests are in the ledger."""
        self.histories: dict[object, Any] = {}
        """The middleware's own."""
        self.is_led = False
        """Whether the middleware is ahead of the saver, which must then leave the choice of a branch to it."""
        self.start: Any = UNSET
        """The saver's record of the checkpoint that this began from; ``None`` once it has stored another."""
        self.missed: set[str] = set()
        """The ids of the rows that followed that checkpoint. A run that was killed can leave some."""
        self._runs: dict[object, Run] = {}

    @classmethod
    def of(cls, config: Any) -> "Invocation":
        """A call from outside a running graph, as by ``get_state``, is an invocation of its own."""
        *_, outermost = config, *(graph.config for graph, _ in graphs_around(config))
        # LangGraph makes this function anew for each invocation, and keeps nothing else to which we could tie one.
        holder = getattr(setting(outermost, "__pregel_runtime"), "stream_writer", None)
        kept: dict[str, Invocation] = vars(holder) if "<locals>" in getattr(holder, "__qualname__", "") else {}
        return kept.get("store_invocation") or kept.setdefault("store_invocation", cls())

    def hand_on(self, run: Run) -> Run:
        """A run for one more request, which may overlap with others. It stores the conversation's next reply."""
        self._runs[run.db.blocking(), run.id, run.owner] = later = run.beside()
        return later

    def run(self, db: AsyncStore, id: str, owner: FixedOwner, *, create: bool = True) -> Run:
        key = db.blocking(), id, owner
        return self._runs.get(key) or self._runs.setdefault(key, Run(db, id, "langchain", owner=owner, create=create))


def setting(config: Any, key: str) -> Any:
    return (config or {}).get("configurable", {}).get(key)


def thread_in(config: Any) -> str:
    if (thread := setting(config, "thread_id")) is None:
        raise InvalidArgument('No conversation is named. Invoke with {"configurable": {"thread_id": ...}}.')
    return str(thread)


def namespace_in(config: Any) -> str:
    return setting(config, "checkpoint_ns") or ""


def tasks_in(namespace: str) -> list[str]:
    """A number follows a task that starts a second graph. It is kept for a tool, whose graphs are sub-agents."""
    tasks: list[str] = []
    for task in namespace.split("|"):
        if not task.isdigit():
            tasks.append(task)
        elif tasks and tasks[-1].startswith("tools:"):
            tasks[-1] += f":{task}"
    return tasks


def graphs_around(config: Any) -> Iterator[tuple[Any, Any]]:
    """The running graphs around a task, innermost first, each with the future of its newest checkpoint if it has one.

    LangGraph waits for that future itself under ``durability="sync"``, and gives a task no public way to do so.
    """
    while call := setting(config, "__pregel_call"):
        graph = call.keywords["schedule_task"].__self__
        yield graph, getattr(graph, "_put_checkpoint_fut", None)
        config = graph.config


def wait_for_checkpoints(config: Any, saver: type) -> None:
    """Until any ``saver`` of that class has stored all that led to the running task. It raises what that raised."""
    for depth, (graph, future) in enumerate(graphs_around(config)):
        if future and isinstance(graph.checkpointer, saver):
            # An awaited graph runs its own blocking nodes on other threads. One further out may be held up by this.
            if asyncio.isfuture(future) and not (future.done() or depth or asyncio._get_running_loop()):
                waiter = asyncio.run_coroutine_threadsafe(asyncio.wait([future]), future.get_loop())
                concurrent.futures.wait([waiter], _PATIENCE)
            if future.done() or not asyncio.isfuture(future):
                future.result()


async def await_checkpoints(config: Any, saver: type) -> None:
    for graph, future in graphs_around(config):
        is_elsewhere = asyncio.isfuture(future) and future.get_loop() is not asyncio.get_running_loop()
        if future and isinstance(graph.checkpointer, saver) and not is_elsewhere:
            await asyncio.shield(asyncio.wrap_future(future))
