"""Runs replayed step by step, to see how well their windows keep the prompt cache and fill the budget."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import mean
from typing import Any, NamedTuple

from harness.shared import lines, shared_path
from harness.vocabulary import o200k
from store import Message, Store, formats
from store.counters import tiktoken_counter

BUDGET = 8_000
FORMAT = "openai-chat"

Request = list[dict[str, Any]]
Replay = Callable[[list[Message]], Iterator[Request]]
"""Gives the requests of a run from the first one that is cut."""


class Result(NamedTuple):
    steps: int
    cached: float
    """The share of requests that begin with the whole of the one before."""
    full: float
    refused: float
    """The share that the provider's rules refuse, or that have lost all but the system prompt."""
    over: float
    """The share that o200k counts over the budget."""
    largest: float


def in_tens(records: list[dict[str, Any]]) -> list[list[Message]]:
    """Ten runs end to end, under the system prompt of the first."""
    runs = [formats.read(FORMAT, record["messages"]) for record in records]
    return [runs[at][:1] + [one for run in runs[at : at + 10] for one in run[1:]] for at in range(0, len(runs), 10)]


def tau_bench() -> list[list[Message]]:
    return in_tens(lines("corpus/runs/tau-bench.jsonl"))


def claude_code() -> list[list[Message]]:
    paths = sorted(shared_path("corpus/runs/claude-code").glob("*.jsonl"))
    return [formats.read("claude-code", lines(f"corpus/runs/claude-code/{path.name}")) for path in paths]


def replies(run: list[Message]) -> list[int]:
    """The positions at which a model was asked."""
    return [at for at in range(1, len(run)) if run[at].role == "assistant" != run[at - 1].role]


def ours(**options: Any) -> Replay:
    def replay(run: list[Message]) -> Iterator[Request]:
        with Store(":memory:") as db:
            chat, is_cut = db.conversation("run"), False
            for start, stop in pairwise([0, *replies(run)]):
                chat.append(run[start:stop])
                window = chat.window(BUDGET, format=FORMAT, **options)
                if is_cut := is_cut or window.cut > 0:
                    yield window.request["messages"]

    return replay


def measure(replay: Replay, runs: list[list[Message]], violations: Callable[[str, Any], list[Any]]) -> Result:
    count = tiktoken_counter(o200k())
    by_run = [list(replay(run)) for run in runs]
    requests = [request for some in by_run for request in some]
    shares = [sum(map(count, formats.read(FORMAT, request))) / BUDGET for request in requests]
    return Result(
        len(requests),
        mean(bool(old[1:]) and new[: len(old)] == old for some in by_run for old, new in pairwise(some)),
        mean(shares),
        mean(bool(violations(FORMAT, {"messages": one})) or one[-1]["role"] == "system" for one in requests),
        mean(share > 1 for share in shares),
        max(shares),
    )
