"""Work that waits for a model is written once, as a generator of errands, and run either blocking or awaited."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from store.errors import InvalidArgument
from store.formats.codec import Codec
from store.log.attempts import Attempt, note_response
from store.log.bills import bill_quietly
from store.log.transaction import Scope

T = TypeVar("T")


class InStore(NamedTuple):
    """Work on the database."""

    work: Callable[[Scope], Any]
    writes: bool = False


class Outside(NamedTuple):
    """A call of the host's, to a model. No lock or connection is held while it runs."""

    name: str
    call: Callable[[], Any]


Errands: TypeAlias = Generator[InStore | Outside, Any, T]
"""Each errand's result is sent back, and its error is thrown in. So is a cancel, which a request must outlast."""


def tried(request: Outside, attempt: Attempt, codec: Codec) -> Errands[Any]:
    """Make one request to a model. If it fails, it is billed here."""
    try:
        return (yield request)
    except GeneratorExit:
        raise
    except BaseException as error:
        if isinstance(error, InvalidArgument) and not hasattr(error, "response"):  # The call was never awaited.
            raise
        # An SDK that parses a reply raises with the whole response, if that is cut off or does not fit its schema.
        response = getattr(error, "completion", None) or getattr(error, "response", None)
        yield InStore(
            functools.partial(bill_quietly, note_response(attempt.end(error=error), response, codec)), writes=True
        )
        raise


def run(errands: Errands[T], scope: Scope) -> T:
    resume: Callable[[Any], InStore | Outside] = errands.send
    outcome: Any = None
    while True:
        try:
            errand = resume(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, outcome = errands.send, errand.work(scope) if isinstance(errand, InStore) else _blocking(errand)
        except BaseException as error:
            resume, outcome = errands.throw, error


def _blocking(errand: Outside) -> Any:
    if inspect.isawaitable(result := errand.call()):
        getattr(result, "close", lambda: None)()
        raise InvalidArgument(f"{errand.name} must be awaited, so use it with an AsyncStore.")
    return result


async def run_awaited(errands: Errands[T], in_store: Callable[[InStore], Awaitable[Any]]) -> T:
    resume: Callable[[Any], InStore | Outside] = errands.send
    outcome: Any = None
    while True:
        try:
            errand = resume(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, outcome = (
                errands.send,
                await (in_store(errand) if isinstance(errand, InStore) else _awaited(errand)),
            )
        except BaseException as error:
            resume, outcome = errands.throw, error


async def _awaited(errand: Outside) -> Any:
    """Often only the result tells an async client from a blocking one, since SDKs wrap their methods."""
    if inspect.iscoroutinefunction(errand.call):
        return await errand.call()
    result = await asyncio.wrap_future(on_a_thread(errand.call))
    return await result if inspect.isawaitable(result) else result


# The host's functions, run side by side: on threads, or from an event loop.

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
