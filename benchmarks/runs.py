"""A step in a run: ``send`` to a model that answers at once, and the append of an output.

python -m benchmarks.runs [SQLite | PostgreSQL]
"""

import asyncio
import statistics
import sys
from itertools import islice
from typing import Any, NamedTuple

from benchmarks.against_peers import Timings, Work, opened
from benchmarks.arena import BACKENDS, NewTarget, databases, finished, mean_in_turns, print_table, settled
from benchmarks.contenders import POLICIES, Contender, Ours, OursAsync, response
from benchmarks.peers import AgentsSQLAlchemy, AgentsSQLite, LangChainSQL, PydanticAITrimmed
from benchmarks.workload import FORMAT, conversation, reasoned_steps
from store import Store

_ITEMS = conversation(994, reasoned=True)
_STEPS = 160
"""Enough for the cut of the larger budget to move twice."""


class Cold(OursAsync):
    name = "AsyncStore, cold"

    async def ask(self, id: str, reply: Any, budget: int, limit: int) -> None:
        self.forget(id)
        await super().ask(id, reply, budget, limit)


class Load(NamedTuple):
    budget: int
    conversations: int = 1


LOADS = {
    "a step at 100,000 tokens": Load(100_000),
    "the same, 64 conversations at once": Load(100_000, 64),
    "a step at 8,000 tokens": Load(8_000),
}
PEERS: list[type[Contender]] = [AgentsSQLite, AgentsSQLAlchemy, PydanticAITrimmed, LangChainSQL]


def limit_for(budget: int) -> int:
    """How many items our requests hold, on average over the run."""
    counts = []
    with Store(":memory:") as db:
        chat = db.conversation("c")
        chat.append(_ITEMS, format=FORMAT)
        for *reply, output in islice(reasoned_steps(1), _STEPS):

            def model(reply: list[Any] = reply, **request: Any) -> Any:
                counts.append(len(request["input"]))
                return response(reply, **request)

            chat.send(POLICIES[budget], model)
            chat.append([output], format=FORMAT)
    return round(statistics.mean(counts))


def _stepping(one: Contender, id: str, budget: int, limit: int, count: int) -> Work:
    work = iter([(one.prepare(step[:-1]), one.prepare(step[-1:])) for step in islice(reasoned_steps(1), count)])

    async def step() -> None:
        reply, output = next(work)
        await one.ask(id, reply, budget, limit)
        await settled(one.append(id, output))

    return step


def _one_conversation(contenders: list[Contender], budget: int, limit: int) -> dict[str, float]:
    for one in contenders:
        finished(one.append("c", one.prepare(_ITEMS)))
    return _in_turns({one: _stepping(one, "c", budget, limit, _STEPS) for one in contenders}, _STEPS // 10 - 1, 10)


def _in_turns(works: dict[Contender, Work], rounds: int, times: int) -> dict[str, float]:
    """The peers that trim read all of the history at each step. One round spares them its growth, and us the wait."""
    quick = {one.name: work for one, work in works.items() if not one.holds_a_budget}
    slow = {one.name: work for one, work in works.items() if one.holds_a_budget}
    return mean_in_turns(quick, rounds, times) | mean_in_turns(slow, 1, times)


def _many_conversations(contenders: list[Contender], load: Load, limit: int) -> dict[str, float]:
    """They have other lengths, as on a server, so that their cuts do not all move at once."""
    rounds, ids, works = 4, list(map(str, range(load.conversations))), {}
    for one in contenders:
        for id in ids:
            finished(one.append(id, one.prepare(_ITEMS[: len(_ITEMS) - 14 * (int(id) % 16)])))
        steps = [_stepping(one, id, load.budget, limit, rounds + 2) for id in ids]

        async def together(steps: list[Work] = steps) -> None:
            await asyncio.gather(*(step() for step in steps))

        if not one.holds_a_budget:
            finished(together())  # The first window is cold, and the second writes what the first kept.
        works[one] = together
    return {name: seconds / len(ids) for name, seconds in _in_turns(works, rounds, 1).items()}


def measure(new_target: NewTarget) -> Timings:
    timings = {}
    for name, load in LOADS.items():
        limit = limit_for(load.budget)
        with opened(new_target, [Ours, OursAsync, Cold, *PEERS]) as contenders:
            if load.conversations == 1:
                timings[name] = _one_conversation(contenders, load.budget, limit)
            else:
                timings[name] = _many_conversations([one for one in contenders if one.name != Ours.name], load, limit)
    return timings


def against(seconds: dict[str, float], ours: type[Contender], *, holds_a_budget: bool) -> float:
    """Our speed over that of the best peer that holds a token budget, or that only stores rows."""
    peers = [peer.name for peer in PEERS if peer.holds_a_budget == holds_a_budget and peer.name in seconds]
    return min(seconds[name] for name in peers) / seconds[ours.name]


def report(backend: str, timings: Timings) -> None:
    names = list(next(iter(timings.values())))
    rows = [
        [
            work,
            *(f"{seconds[name] * 1e3:.2f}" if name in seconds else "" for name in names),
            f"{against(seconds, OursAsync, holds_a_budget=False):.2f}×",
            f"{against(seconds, Cold, holds_a_budget=False):.2f}×",
            f"{against(seconds, OursAsync, holds_a_budget=True):.1f}×",
        ]
        for work, seconds in timings.items()
    ]
    print_table(f"{backend}: milliseconds", ["", *names, "against rows", "cold", "against trimming"], rows)


if __name__ == "__main__":
    for backend in sys.argv[1:] or BACKENDS:
        with databases(backend) as new_target:
            report(backend, measure(new_target))
