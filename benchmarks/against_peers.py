"""Everyday work on a conversation of 1,000 messages, with the peers taking turns."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

from benchmarks.arena import NewTarget, finished, in_turns, settled
from benchmarks.contenders import OURS, Contender, Floor, is_postgres
from benchmarks.peers import PEERS, AgentsSQLAlchemy, AgentsSQLite
from benchmarks.workload import FORMAT, conversation, steps
from store import fit, formats

Work = Callable[[], Any]
Timings = dict[str, dict[str, float]]
"""Seconds, by work and by contender."""

LENGTH = 1_000
_ITEMS = conversation(LENGTH)


@contextmanager
def opened(new_target: NewTarget, kinds: list[type[Contender]]) -> Iterator[list[Contender]]:
    targets = {kind: new_target() for kind in kinds}
    contenders = [
        kind(target) for kind, target in targets.items() if kind is not AgentsSQLite or not is_postgres(target)
    ]
    try:
        yield contenders
    finally:
        for contender in contenders:
            finished(contender.close())


def limit_for(budget: int) -> int:
    """How many messages our windows hold, on average over the conversation's last 100 positions."""
    messages = formats.read(FORMAT, _ITEMS)
    ends = range(LENGTH - 100, LENGTH + 1, 10)
    return round(statistics.mean(len(fit(messages[:end], budget, format=FORMAT).messages) for end in ends))


def stepping(one: Contender, id: str, limit: int) -> Work:
    work = iter([one.prepare(step) for step in islice(steps(1), 400)])

    async def step() -> None:
        await settled(one.append(id, next(work)))
        one.forget(id)
        await settled(one.window(id, 8_000, limit))

    return step


def _windowing(one: Contender, id: str, budget: int, limit: int) -> Work:
    def window() -> Any:
        one.forget(id)
        return one.window(id, budget, limit)

    assert 0.6 * limit < len(finished(window())) < 1.7 * limit, one.name
    return window


def _appending(one: Contender, id: str) -> Work:
    work = iter([one.prepare([item]) for item in conversation(400, seed=2)])

    def append() -> Any:
        return one.append(id, next(work))

    return append


def _loading(one: Contender, id: str, *, converted: bool = True) -> Work:
    load = partial(one.load if converted else one.load_unconverted, id)
    assert len(finished(load())) == LENGTH, one.name
    return load


def _importing(one: Contender, id: str) -> Work:
    items, numbers = one.prepare(_ITEMS), count()
    return lambda: one.append(f"{id}-{next(numbers)}", items)


def everyday_works() -> dict[str, Callable[[Contender, str], Work]]:
    small, large = limit_for(8_000), limit_for(100_000)
    return {
        "cold agent step": partial(stepping, limit=small),
        "cold window of 8,000": partial(_windowing, budget=8_000, limit=small),
        "cold window of 100,000": partial(_windowing, budget=100_000, limit=large),
        "append": _appending,
        "load everything": _loading,
        "load everything, unconverted": partial(_loading, converted=False),
        "bulk import": _importing,
    }


def everyday(new_target: NewTarget) -> Timings:
    timings = {}
    for name, make in everyday_works().items():
        # LangChain's history has no index, so each work gets databases that hold its conversation alone.
        with opened(new_target, [*OURS, *PEERS, Floor]) as contenders:
            for one in contenders:
                finished(one.append("c", one.prepare(_ITEMS)))
            timings[name] = in_turns({one.name: make(one, "c") for one in contenders}, rounds=15)
    return timings


_STARTS = {
    "Store": "from store import Store; Store(T).conversation('c').messages(last=1)",
    "SQLiteSession": "from agents import SQLiteSession; SQLiteSession('c', T)",
    "SQLAlchemySession": "from agents.extensions.memory import SQLAlchemySession",
    "pydantic-ai store": "from pydantic_ai_harness.conversation_store import SqliteConversationStore",
    "SQLChatMessageHistory": (
        "from langchain_community.chat_message_histories import SQLChatMessageHistory as H\n"
        "H('c', connection=T.replace('postgresql', 'postgresql+psycopg') if '://' in T else 'sqlite:///' + T)"
    ),
    "LangGraph checkpointer": (
        "if '://' in T: from langgraph.checkpoint.postgres import PostgresSaver as S\n"
        "else: from langgraph.checkpoint.sqlite import SqliteSaver as S\n"
        "with S.from_conn_string(T) as saver: saver.setup()"
    ),
}


def starting(new_target: NewTarget) -> dict[str, float]:
    """A new Python that imports the contender and opens a database, which the round to warm up has made."""
    works: dict[str, Work] = {}
    for name, code in _STARTS.items():
        # The two sessions take the same time, which goes on importing their SDK.
        if name != (AgentsSQLite if is_postgres(target := new_target()) else AgentsSQLAlchemy).name:
            command = [sys.executable, "-W", "ignore", "-c", f"T = {target!r}\n{code}"]
            works[name] = partial(subprocess.run, command, check=True, stderr=subprocess.DEVNULL)
    return in_turns(works, rounds=2, times=1)
