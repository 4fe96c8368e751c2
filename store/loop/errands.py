"""Work that waits for a model is written once, as a generator of errands, and run either blocking or awaited."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from store.errors import InvalidArgument
from store.formats.codec import Codec
from store.log.attempts import Attempt, note_response
from store.log.bills import bill_quietly
from store.log.transaction import Scope
from store.loop.jobs import on_a_thread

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
