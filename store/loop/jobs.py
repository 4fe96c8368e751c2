"""The host's functions, run side by side: on threads, or from an event loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Job: TypeAlias = concurrent.futures.Future[Any] | asyncio.Future[Any]


def for_a_future(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # A future of asyncio refuses this one, and would never be done.
        raise RuntimeError("A callback raised StopIteration.") from error


def on_a_thread(work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """A thread of its own, since work that queued for one of a pool's would wait for other users' models and tools."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(for_a_future(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name="transcript-store-call", daemon=True
    ).start()
    return future


class Jobs:
    can_await = False

    def start(self, work: Callable[[], Any]) -> Job:
        def blocking() -> Any:
            if inspect.isawaitable(result := work()):
                getattr(result, "close", lambda: None)()
                raise TypeError("The function must be awaited, so use it with an AsyncStore.")
            return result

        return on_a_thread(blocking)

    def wait(self, jobs: list[Any], seconds: float) -> Any:
        """Until one of ``jobs`` has ended, or the time is up."""
        if jobs:
            concurrent.futures.wait(jobs, seconds, concurrent.futures.FIRST_COMPLETED)
        else:
            time.sleep(seconds)

    def cancel(self) -> None:
        """Stop those that can be stopped. A thread cannot."""


class AwaitedJobs(Jobs):
    can_await = True

    def __init__(self) -> None:
        self._awaiting: set[asyncio.Future[Any]] = set()
        self._is_cancelled = False

    def start(self, work: Callable[[], Any]) -> Job:
        async def awaited() -> Any:
            if not inspect.isawaitable(result := await asyncio.wrap_future(on_a_thread(work))):
                return result
            self._awaiting.add(job)
            if self._is_cancelled:  # It came while the function was being called.
                job.cancel()
            return await result

        job = asyncio.ensure_future(awaited())
        return job

    async def wait(self, jobs: list[Any], seconds: float) -> None:
        if jobs:
            await asyncio.wait(jobs, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(seconds)

    def cancel(self) -> None:
        self._is_cancelled = True
        for job in self._awaiting:
            job.cancel()
