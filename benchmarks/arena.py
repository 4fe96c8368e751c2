"""Databases to measure on, and timing in turns."""

import asyncio
import gc
import inspect
import math
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psycopg
from rich.console import Console
from rich.table import Table

from harness.servers import Postgres

Key = TypeVar("Key")
NewTarget = Callable[[], str]
BACKENDS = ("SQLite", "PostgreSQL")

_loop = asyncio.new_event_loop()


def finished(result: Any) -> Any:
    return _loop.run_until_complete(result) if inspect.isawaitable(result) else result


async def settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


@contextmanager
def databases(backend: str) -> Iterator[NewTarget]:
    """Makes empty databases. The server has PostgreSQL's default settings."""
    if backend == "SQLite":
        with TemporaryDirectory() as directory:
            yield lambda: str(Path(directory, f"{uuid.uuid4().hex}.db"))
        return

    def new() -> str:
        name = f"bench_{uuid.uuid4().hex}"
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server.url.rpartition('/')[0]}/{name}"

    with Postgres(max_connections=200) as server:
        yield new


async def _mean_seconds(work: Callable[[], Any], times: int, seconds: float) -> float:
    start, done = time.perf_counter(), 0
    while done < times and (not done or time.perf_counter() - start < seconds):
        if inspect.isawaitable(result := work()):
            await result
        done += 1
    return (time.perf_counter() - start) / done


def in_turns(works: dict[Key, Callable[[], Any]], rounds: int = 5, times: int = 20) -> dict[Key, float]:
    """Seconds for each work: the median of its rounds' means, after one round to warm up."""
    means: dict[Key, list[float]] = {key: [] for key in works}
    gc.collect()
    gc.freeze()  # The frameworks' modules would make every collection slow, and it would hit whoever's turn it was.
    for _ in range(rounds + 1):
        for key, work in works.items():
            means[key].append(finished(_mean_seconds(work, times, 0.06)))
    return {key: statistics.median(taken[1:]) for key, taken in means.items()}


def mean_in_turns(works: dict[Key, Callable[[], Any]], rounds: int, times: int) -> dict[Key, float]:
    """Seconds for each work: the mean, after one round to warm up. A median would hide the steps that cost more."""
    seconds = dict.fromkeys(works, 0.0)
    gc.collect()
    gc.freeze()
    for round in range(rounds + 1):
        for key, work in works.items():
            mean = finished(_mean_seconds(work, times, math.inf))
            seconds[key] += mean / rounds if round else 0
    return seconds


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    table = Table(*headings, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False).print(table, "")
