"""One invocation of a LangGraph graph. LangChain's agents are such graphs, so the middleware and the saver share it."""

from typing import Any
from weakref import WeakValueDictionary

from store import AsyncStore, InvalidArgument
from store.integrations.run import FixedOwner, Run

NOTE = "store_prompts"
"""The middleware's own channel in an agent's state."""


def middlewares_stamp(id: str | None) -> str:
    """Says that the middleware has stored a message, and so as other middleware left it. The saver sees it earlier."""
    return f"{NOTE} {id}"


class LogBackedSaver:
    """A checkpointer that reads its messages from the log, so that a redaction changes both alike."""


class Invocation:
    """It has a `Run` for each conversation, and lasts for as long as the graph runs, with the graphs inside it."""

    def __init__(self) -> None:
        self.billed: set[str | None] = set()
        """The ids of the replies whose requests are in the ledger."""
        self.histories: dict[object, Any] = {}
        """The middleware's own."""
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
