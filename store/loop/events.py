"""Getting events out of whatever an SDK's method returns, and closing that afterwards."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from itertools import chain
from typing import Any, TypeVar

from store.errors import InvalidArgument, InvalidMessage, LimitExceeded
from store.formats.codec import Codec
from store.formats.refusals import is_overflow, is_refusal
from store.formats.streams import fields_of
from store.loop.send import carrying
from store.model.json import dumps, field

T = TypeVar("T")
_END: Any = object()


def opened(call: Callable[..., Any], codec: Codec, closing: ExitStack, /, **arguments: Any) -> Iterator[Any]:
    """The events of a blocking client. The first are read already, since only they show that the request was taken."""
    result = call(**arguments)
    if _is_asynchronous(result):
        if inspect.iscoroutine(result):
            result.close()
        raise InvalidArgument("The call must be awaited, so use it with an AsyncStore.")
    return _begun(result, codec, closing)


def _is_asynchronous(result: Any) -> bool:
    if hasattr(result, "__enter__") or hasattr(result, "__next__"):
        return False
    return inspect.isawaitable(result) or hasattr(result, "__aenter__") or hasattr(result, "__aiter__")


def _begun(result: Any, codec: Codec, closing: ExitStack) -> Iterator[Any]:
    """If the first event does not come, the result is closed at once. Otherwise ``closing`` will close it."""
    with ExitStack() as attempt:
        result = _unwrapped(result)
        if hasattr(result, "__enter__"):
            result = attempt.enter_context(result)
        elif hasattr(result, "close"):
            attempt.callback(result.close)
        events = iter(_stream(result, "__iter__"))
        first = []
        for event in events:
            first.append(event)
            if _shows_it_was_taken(event, codec):
                break
        closing.enter_context(attempt.pop_all())
    return chain(first, events)


def _shows_it_was_taken(event: Any, codec: Codec) -> bool:
    """An SDK can yield a refusal as an event. That is raised, so that the request is mended as for any."""
    if codec.is_prelude(event):
        return False
    if (fields := fields_of(event)).get("error") or fields.get("type") in ("error", "response.failed"):
        error = field(data := codec.event_of(event) or {}, "response").get("error") or data.get("error") or data
        if (is_too_long := is_overflow(text := dumps(error))) or is_refusal(text):
            raise (LimitExceeded if is_too_long else InvalidMessage)(f"The provider refused the request: {text}")
    return True


def _unwrapped(result: Any) -> Any:
    """boto3 gives the stream under a key."""
    return result.get("stream", result) if isinstance(result, Mapping) else result


def _stream(result: Any, protocol: str) -> Any:
    if isinstance(result, (Mapping, str, bytes)) or hasattr(result, "model_dump") or not hasattr(result, protocol):
        with carrying(result):
            raise InvalidArgument(
                f"The call returned a value of type {type(result).__name__} and no stream, so nothing was stored. "
                "Pass stream=True, or use send. This error has the value as .response."
            )
    return result


async def opened_awaited(
    call: Callable[..., Any], codec: Codec, closing: AsyncExitStack, /, **arguments: Any
) -> AsyncIterator[Any]:
    """`opened`, for a client of either kind. Only the result tells which it is, since SDKs wrap their methods."""
    async with AsyncExitStack() as attempt:
        thread = attempt.enter_context(_StreamThread())
        result = await thread.run(lambda: _begun_if_blocking(call(**arguments), codec, thread.closing))
        if _is_asynchronous(result) and inspect.isawaitable(result):
            result = _unwrapped(await result)
            if not _is_asynchronous(result):
                result = await thread.run(functools.partial(_begun, result, codec, thread.closing))
        if _is_asynchronous(result):
            thread.finish()
            events = await _entered(result, attempt)
        else:
            events = thread.each(result)
            attempt.push_async_callback(thread.close_if_idle)
        first = []
        async for event in events:
            first.append(event)
            if _shows_it_was_taken(event, codec):
                break
        closing.push_async_exit(attempt.pop_all())
    return _Prefixed(first, events)


def _begun_if_blocking(result: Any, codec: Codec, closing: ExitStack) -> Any:
    result = _unwrapped(result)
    return result if _is_asynchronous(result) else _begun(result, codec, closing)


async def _entered(result: Any, closing: AsyncExitStack) -> AsyncIterator[Any]:
    if hasattr(result, "__aenter__"):
        result = await closing.enter_async_context(result)
    elif hasattr(result, "aclose"):
        closing.push_async_callback(result.aclose)
    events: AsyncIterator[Any] = aiter(_stream(result, "__aiter__"))
    return events


class _Prefixed(AsyncIterator[Any]):
    """The events that were read ahead, and then the rest."""

    def __init__(self, first: list[Any], rest: AsyncIterator[Any]) -> None:
        self._ahead, self._rest = first[::-1], rest

    async def __anext__(self) -> Any:
        return self._ahead.pop() if self._ahead else await anext(self._rest)


class _StreamThread:
    """A blocking stream waits most of the time, so it has a thread to itself, and takes none of the host's."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "transcript-store-stream")
        self._is_finished = False
        self._context = contextvars.copy_context()
        self._work: Future[Any] | None = None
        self.closing = ExitStack()

    def __enter__(self) -> "_StreamThread":
        return self

    def __exit__(self, *error: object) -> None:
        self.finish()

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        self._work = self._executor.submit(self._context.run, work)
        return asyncio.wrap_future(self._work)

    async def each(self, events: Iterator[Any]) -> AsyncIterator[Any]:
        while (event := await self.run(lambda: next(events, _END))) is not _END:
            yield event

    async def close_if_idle(self) -> None:
        if self._work is None or self._work.done():
            await asyncio.shield(self.run(self.closing.close))

    def finish(self) -> None:
        """After a cancel the thread may still be reading. It closes the stream when that is done, and nobody waits."""
        if not self._is_finished:
            self._is_finished = True
            self._executor.submit(self._context.run, self.closing.close)
            self._executor.shutdown(wait=False)
