"""`StoreSaver` against LangGraph's own savers: the size of a thread, and the time of a step.

python -m benchmarks.graph_saver
"""

import itertools
import json
import os
import random
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

from benchmarks.arena import BACKENDS, NewTarget, databases, in_turns, print_table
from store import Store
from store.integrations.langgraph import StoreSaver

SAVERS = ("StoreSaver", "LangGraph's own")
THREAD: Any = {"configurable": {"thread_id": "run"}, "recursion_limit": 10_000}
STEPS_IN_A_RUN = 20

_chance = random.Random(0)
_WORDS = ["".join(_chance.choices("etaoinshrdlucmfw", k=_chance.randint(2, 9))) for _ in range(5000)]


def following(last: Any) -> Any:
    """A call and its output of 1 KB, by turns."""
    if last.type == "ai":
        output = " ".join(_chance.choices(_WORDS, k=250))[:1024]
        return ToolMessage(output, tool_call_id=last.tool_calls[0]["id"], name="find", id=str(uuid.uuid4()))
    call = {"name": "find", "args": {"tag": _chance.choice(_WORDS)}, "id": f"call_{uuid.uuid4().hex[:24]}"}
    return AIMessage("", tool_calls=[call], id=str(uuid.uuid4()))


def history(count: int) -> list[Any]:
    task = HumanMessage("Where is my bag?")
    return list(itertools.accumulate(range(count - 1), lambda last, _: following(last), initial=task))


def graph_on(saver: Any, steps: int) -> Any:
    """Each invocation takes so many steps, and each step adds a message."""
    taken = itertools.count(1)
    builder = StateGraph(MessagesState).add_node("step", lambda state: {"messages": [following(state["messages"][-1])]})
    builder.add_edge(START, "step").add_conditional_edges("step", lambda state: "step" if next(taken) % steps else END)
    return builder.compile(checkpointer=saver)


@contextmanager
def savers(name: str, target: str) -> Iterator[Callable[[], Any]]:
    """Makes savers on one open database. A new `StoreSaver` remembers nothing, and LangGraph's own never do."""
    if name == "StoreSaver":
        with Store(target) as db:
            yield lambda: StoreSaver(db)
    else:
        with (PostgresSaver if "://" in target else SqliteSaver).from_conn_string(target) as saver:
            saver.setup()
            yield lambda: saver


def size_row(name: str, path: str) -> list[str]:
    with savers(name, path) as new:
        messages = graph_on(new(), 200).invoke({"messages": history(1)}, THREAD)["messages"]
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    size, payload = os.path.getsize(path), len(json.dumps(messages_to_dict(messages), separators=(",", ":")))
    return [name, f"{payload / 1000:,.0f} kB", f"{size / 1000:,.0f} kB", f"{size / payload:.1f}"]


def seconds_for_a_step(new_target: NewTarget, steps: int, durability: str, is_cold: bool) -> dict[str, float]:
    def work(new: Callable[[], Any]) -> Callable[[], Any]:
        graph = graph_on(new(), steps)
        graph.invoke({"messages": history(1000 - steps)}, THREAD)
        return lambda: (graph.copy({"checkpointer": new()}) if is_cold else graph).invoke(
            {"messages": []}, THREAD, durability=durability
        )

    with ExitStack() as stack:
        works = {name: work(stack.enter_context(savers(name, new_target()))) for name in SAVERS}
        return {name: seconds / steps for name, seconds in in_turns(works, rounds=9, times=3).items()}


def main() -> None:
    with databases("SQLite") as new_target:
        rows = [size_row(name, new_target()) for name in SAVERS]
    print_table("A SQLite file after 200 steps", ["Saver", "Messages as JSON", "File", "Times the JSON"], rows)
    cases = {
        f"A step in a run of {STEPS_IN_A_RUN}": (STEPS_IN_A_RUN, "async", False),
        'The same, with durability="sync"': (STEPS_IN_A_RUN, "sync", False),
        "An invocation of one step": (1, "async", False),
        "The same, on a new saver": (1, "async", True),
    }
    rows = []
    for backend in BACKENDS:
        with databases(backend) as new_target:
            for case, options in cases.items():
                ours, theirs = seconds_for_a_step(new_target, *options).values()
                rows.append([backend, case, f"{ours * 1000:.1f} ms", f"{theirs * 1000:.1f} ms", f"{theirs / ours:.1f}"])
    print_table("From 1,000 messages on", ["Database", "Work", *SAVERS, "Times as fast"], rows)
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
