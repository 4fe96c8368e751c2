"""The threads that run a store's calls for an event loop."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from store.database.postgresql import POOL_SIZE

T = TypeVar("T")


class Workers:
    """Writers can wait long for a lock. They have threads of their own, so they hold up neither reads nor the host."""

    def __init__(self, *, are_shared: bool = False) -> None:
        self.are_shared = are_shared
        """Whether several stores use these threads, so that none may end them."""
        self._start()

    def _start(self) -> None:
        self._readers = ThreadPoolExecutor(POOL_SIZE, "transcript-store-read")
        self._writers = ThreadPoolExecutor(POOL_SIZE, "transcript-store-write")
        # Calls that come one after another all go to one thread. A pool would pass them round, which is a tenth slower.
        self._first, self._first_is_busy = ThreadPoolExecutor(1, "transcript-store"), threading.Lock()
        self._under_way: set[Future[None]] = set()
        self._pid = os.getpid()

    def run(self, work: Callable[[], T], *, writes: bool) -> "asyncio.Future[T]":
        """If the future is cancelled, work that has not begun is dropped, and work that has is finished."""
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._start()
        # run_in_executor would chain two futures, which makes the hop a third slower.
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._first_is_busy.acquire(blocking=False):
            job = self._first.submit(_work_for, future, contextvars.copy_context(), work, self._first_is_busy.release)
        else:
            threads = self._writers if writes else self._readers
            job = threads.submit(_work_for, future, contextvars.copy_context(), work, _nothing)
        if self.are_shared:
            self._under_way.add(job)
            job.add_done_callback(self._under_way.discard)
        return future

    def finish(self) -> None:
        """Wait for all the work that was handed over."""
        if self._pid != os.getpid():
            return
        if self.are_shared:
            wait(self._under_way.copy())
        else:
            for threads in (self._first, self._readers, self._writers):
                threads.shutdown()


def _nothing() -> None:
    pass


def _work_for(
    future: "asyncio.Future[Any]", context: contextvars.Context, work: Callable[[], Any], leave: Callable[[], None]
) -> None:
    """``leave`` is called before the caller is woken, who may have the next call ready at once."""
    if future.cancelled():
        leave()
        return
    settle: Callable[[Any], None]
    try:
        settle, outcome = future.set_result, context.run(work)
    except StopIteration as error:  # A future refuses this one, and would never be done.
        settle, outcome = future.set_exception, RuntimeError("A callback raised StopIteration.")
        outcome.__cause__ = error
    except BaseException as error:
        settle, outcome = future.set_exception, error
    leave()
    with suppress(RuntimeError):  # The loop has closed, so nobody waits.
        future.get_loop().call_soon_threadsafe(_unless_cancelled, future, settle, outcome)


def _unless_cancelled(future: "asyncio.Future[Any]", settle: Callable[[Any], None], outcome: Any) -> None:
    if not future.cancelled():
        settle(outcome)
