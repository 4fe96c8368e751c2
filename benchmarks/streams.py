"""What streaming costs, whether many streams keep up, and what a kill loses.

python -m benchmarks.streams
"""

import asyncio
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from anthropic._models import construct_type as anthropic_object
from anthropic.types import RawMessageStreamEvent
from google.genai.types import GenerateContentResponse
from openai._models import construct_type as openai_object
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from benchmarks.arena import BACKENDS, databases, print_table
from harness.killed_streams import kill_in_mid_stream
from harness.scripted_streams import STREAMED, events
from store import AsyncStore, Draft, Entry, Message, Store

_AS_OBJECT = {
    "openai-chat": lambda event: openai_object(type_=ChatCompletionChunk, value=event),
    "openai-responses": lambda event: openai_object(type_=ResponseStreamEvent, value=event),
    "anthropic": lambda event: anthropic_object(type_=RawMessageStreamEvent, value=event),
    "gemini": GenerateContentResponse.model_validate,
}
_STREAMS, _EVENTS_A_SECOND, _SECONDS, _KILLS = 200, 40, 10, 100
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["store", "benchmarks.arena", "anthropic", "openai", "google.genai"])


def _seconds(db: Store, format: Any, given: list[Any]) -> tuple[float, float]:
    """The time that the thread spends in `add`, and the time of the whole reply, saves and append included."""
    start = time.perf_counter()
    with db.conversation(str(random.random())).replying(format) as reply:
        adding = time.thread_time()
        for event in given:
            reply.add(event)
        adding = time.thread_time() - adding
    return adding, time.perf_counter() - start


def _medians(db: Store, format: str, given: list[Any]) -> list[float]:
    return [statistics.median(taken) for taken in zip(*(_seconds(db, format, given) for _ in range(5)), strict=True)]


def cost(db: Store) -> list[list[str]]:
    rows = []
    for format in STREAMED:
        short, long = (list(events(format, [" word"] * count)) for count in (10_000, 100_000))
        (adding, whole), (_, whole_long) = _medians(db, format, short), _medians(db, format, long)
        objects = _medians(db, format, list(map(_AS_OBJECT[format], short)))[0] if format in _AS_OBJECT else None
        each = ("" if taken is None else f"{taken / len(short) * 1e6:.1f}" for taken in (adding, objects))
        rows.append([format, *each, f"{whole_long / whole:.1f}"])
    return rows


async def _write(db: AsyncStore, id: str, first: float, lags: list[float]) -> None:
    """Each word is the time when it is due."""
    due = [first + number / _EVENTS_A_SECOND for number in range(_EVENTS_A_SECOND * _SECONDS)]
    given = events("openai-chat", (f"{at:.3f} " for at in due))
    await asyncio.sleep(first - time.monotonic())
    async with db.conversation(id).replying("openai-chat") as reply:
        for at, event in zip([first, *due, due[-1], due[-1]], given, strict=True):
            await asyncio.sleep(at - time.monotonic())
            await reply.add(event)
            lags.append(time.monotonic() - at)


async def _read(db: AsyncStore, id: str, delays: list[float]) -> int:
    count = length = 0
    async for news in db.conversation(id).follow(1):
        assert isinstance(news, Draft | Entry)
        text = (news.message if isinstance(news, Entry) else news.messages[0]).text() or ""
        now, words = time.monotonic(), text[length:].split()
        delays.extend(now - float(word) for word in words)
        count, length = count + len(words), len(text)
        if isinstance(news, Entry):
            break
    return count


def _readers(target: str, ids: list[str]) -> tuple[list[int], list[float]]:
    async def read() -> list[int]:
        async with AsyncStore(target) as db:
            return await asyncio.gather(*(_read(db, id, delays) for id in ids))

    delays: list[float] = []
    return asyncio.run(read()), delays


def crowd(target: str) -> list[str]:
    """One process writes all the streams, which begin within two seconds, and another follows them all."""

    async def write() -> None:
        async with AsyncStore(target) as db:
            first = time.monotonic() + 1
            await asyncio.gather(*(_write(db, id, first + 2 * at / _STREAMS, lags) for at, id in enumerate(ids)))

    ids, lags = [f"stream-{number}" for number in range(_STREAMS)], list[float]()
    with Store(target) as db:
        for id in ids:
            db.conversation(id).append(Message("user", "Go."))
    with ProcessPoolExecutor(1, _context) as other:
        other.submit(int).result()
        reading = other.submit(_readers, target, ids)
        asyncio.run(write())
        counts, delays = reading.result()
    whole = counts.count(_EVENTS_A_SECOND * _SECONDS)
    seconds = statistics.median(delays), statistics.quantiles(delays, n=100)[-1], statistics.quantiles(lags, n=100)[-1]
    return [f"{whole} of {_STREAMS}", *(f"{taken:.2f} s" for taken in seconds)]


def kills(db: Store, target: str) -> list[str]:
    def kill(number: int) -> Any:
        return kill_in_mid_stream(_context, db, target, number, random.Random(number).uniform(0.3, 1.3))

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(kill, range(_KILLS)))
    lost = [one.lost_seconds for one in found]
    sound = sum(one.is_sound for one in found) if not db.check() else 0
    return [f"{sound} of {_KILLS}", f"{statistics.median(lost):.2f} s", f"{max(lost):.2f} s"]


def main() -> None:
    for backend in BACKENDS:
        with databases(backend) as new_target:
            with Store(new_target()) as db:
                print_table(f"{backend}: add", ["", "µs, JSON", "µs, SDK's objects", "100,000 / 10,000"], cost(db))
            headings = ["read whole", "a word reaches its reader, median", "p99", "a writer is late, p99"]
            print_table(f"{backend}: {_STREAMS} streams", headings, [crowd(new_target())])
            with Store(target := new_target()) as db:
                print_table(f"{backend}: kill -9", ["carried on", "lost, median", "most"], [kills(db, target)])


if __name__ == "__main__":
    main()
