"""Where the time of everyday work goes, by timing the functions at the edge of each part.

python -m benchmarks.shares
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from benchmarks.against_peers import LENGTH, Work, everyday_works, opened
from benchmarks.arena import BACKENDS, NewTarget, databases, finished, in_turns, print_table
from benchmarks.contenders import Contender, Ours
from benchmarks.workload import conversation

_EDGES = {
    "database": [
        *(f"database.session.Session.{name}" for name in ("rows", "run", "each")),
        "database.sqlite.SQLite.begin",
        "database.postgresql.PostgreSQL.begin",
        "database.session.Dialect.end",
        "database.sqlite.SQLite.insert",
        "database.postgresql.PostgreSQL.insert",
    ],
    "counting tokens": ["database.encoding.part_tokens"],
    "the provider's format": [
        "log.append.read",
        "window.passes.Digest.value",
        "window.request.RequestBuilder.write",
        "formats.write",
    ],
    "choosing the window": ["loop.history.history_of"],
}
_ROWS = (
    "cold agent step",
    "cold window of 8,000",
    "cold window of 100,000",
    "append",
    "load everything",
    "bulk import",
)


class _Clock:
    """Each moment counts for the innermost part that is running."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._running, self._since = ["nothing"], time.perf_counter()

    def _tick(self) -> None:
        now = time.perf_counter()
        self.seconds[self._running[-1]] += now - self._since
        self._since = now

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._tick()
            self._running.append(part)
            try:
                return function(*arguments, **keywords)
            finally:
                self._tick()
                self._running.pop()

        return call


def shares(new_target: NewTarget, name: str, make: Callable[[Contender, str], Work]) -> list[str]:
    with opened(new_target, [Ours]) as [ours], ExitStack() as patches:
        ours.append("c", conversation(LENGTH))
        clock = _Clock()
        for part, edges in _EDGES.items():
            for edge in edges:
                patches.enter_context(patch(f"store.{edge}", clock.timed(part, resolve_name(f"store.{edge}"))))
        for method in ("append", "window", "load"):
            patches.enter_context(patch.object(Ours, method, clock.timed("the rest", getattr(Ours, method))))
        work = make(ours, "c")
        for _ in range(10):  # The first runs compile and prepare the statements.
            finished(work())
        clock.seconds.clear()
        in_turns({name: work}, rounds=15)
    parts = [clock.seconds[part] for part in (*_EDGES, "the rest")]
    return [name, *(f"{part / sum(parts):.0%}" for part in parts)]


if __name__ == "__main__":
    works = everyday_works()
    for backend in BACKENDS:
        with databases(backend) as new_target:
            print_table(backend, ["", *_EDGES, "the rest"], [shares(new_target, name, works[name]) for name in _ROWS])
