"""A streamed reply, blocking and awaited: a draft while it arrives, and one append when it ends."""

import asyncio
import functools
import inspect
import threading
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any, Self, TypeAlias

import msgspec

from store.database import schema
from store.database.encoding import encoded_messages
from store.errors import (
    Conflict,
    DatabaseError,
    InvalidArgument,
    InvalidMessage,
    LimitExceeded,
    NotFound,
    NotOwner,
    StoreError,
)
from store.formats.registry import FormatName, reader
from store.log import records
from store.log.append import append_reply
from store.log.attempts import Attempt, checked_attempts, note_stream
from store.log.bills import AppendBill, bill
from store.log.drafts import SAVE_SECONDS, LiveDraft
from store.log.records import to_record, with_model
from store.log.transaction import Scope, Shared
from store.loop import errands
from store.loop.errands import Errands, InStore
from store.loop.events import opened, opened_awaited
from store.loop.follow import Follower, News
from store.loop.send import answered, carrying
from store.model.json import MAX_DEPTH, MAX_PART_BYTES, dumps, plain, too_large, utf8_size
from store.model.message import Message
from store.model.results import Appended
from store.model.window import Window
from store.window.policy import Policy

_encode = msgspec.json.Encoder().encode


class DraftWriter:
    """What `Reply` and its awaited twin do. Only `begin`, `save` and `end` use the database."""

    def __init__(self, id: str, format: FormatName, window: Window | None, attempt: Attempt | None = None) -> None:
        self._codec = reader(format)
        self._fold = self._codec.fold()
        self._window = None if window is None else to_record(window, id)
        self._live = LiveDraft(id)
        self._attempt = None if attempt is None else checked_attempts([attempt])[0]
        self._is_known_request = attempt is not None or window is not None
        self._has_events = False
        self._room = MAX_PART_BYTES
        self._is_open = self._has_ended = self._is_late = self._was_told = False
        self._next_save: float | None = None
        # After a cancel, `end` can start on one thread while `begin` has yet to finish on another.
        self._lock = threading.Lock()
        self.is_discarded = False
        self.appended: Appended | None = None

    def begin(self, scope: Scope) -> None:
        with self._lock:
            if self._is_open or self._has_ended:
                raise InvalidArgument("A reply is written once. Call replying() again for the next.")
            attempt = self._attempt or Attempt(self._window)
            with AppendBill(scope, [self._attempt] if self._attempt else []):
                self._is_late = not self._began_draft(scope, attempt)
            self._attempt = attempt
            if not self._is_late:
                scope.saver.watch(self._live)
                self._next_save = None if scope.saver.has_thread else time.monotonic() + SAVE_SECONDS
            self._is_open = True

    def _began_draft(self, scope: Scope, attempt: Attempt) -> bool:
        """False if the conversation has moved on since the window was made. The reply will then become a branch."""
        window = self._window
        with scope.transaction(create=not (window and window._write_mark)) as log:
            if not log.exists:
                raise records.deleted_since(log.id)
            if window and not records.is_newest(window, log.session, log.head):
                return False
            if window:
                records.add_prompts(log.session, log.id, window._prompts)
            log.end_draft(as_branch=True)
            body = _encode(window._record).decode() if window else None
            draft = schema.DraftRecord(log.id, self._codec.name, body, attempt._nonce, attempt._at)
            log.session.insert(schema.drafts, [draft])
            attempt._made_for = log.head
            log.touch(draft_id=self._live.mark)
        return True

    def add(self, received: Any) -> None:
        if not self._is_open:
            raise InvalidArgument("Events can be added only inside the `with` block of replying().")
        if self._live.is_over:
            self._was_told = True
            raise self._ended_by_another()
        if (event := self._codec.event_of(received)) is None:
            return
        event, text = _as_stored(event)
        if (size := utf8_size(text)) > self._room:
            # Most of an event is wrapping, so the reply itself is measured before anything is refused.
            self._room = MAX_PART_BYTES - plain(self._fold.messages(), "The reply")[1]
            if size > self._room:
                raise too_large("The reply")
        self._fold.add(event)
        self._room -= size
        self._has_events = True
        self._live.add(text)

    @property
    def is_save_due(self) -> bool:
        """Only on a host's connection, where the saver's thread may not go."""
        return self._next_save is not None and time.monotonic() >= self._next_save

    def save(self, scope: Scope) -> None:
        self._next_save = time.monotonic() + SAVE_SECONDS
        scope.saver.save([self._live])

    def messages(self) -> list[Message]:
        return with_model(self._fold.messages(), self._window._record if self._window else None)

    def end(self, scope: Scope, *, error: BaseException | None) -> None:
        """``error`` is the exception that is on its way out, which news of a change must not replace."""
        with self._lock:
            was_open, self._is_open, self._has_ended = self._is_open, False, True
            if not was_open:
                return
            attempts = self._ended_attempts(error)
            try:
                with AppendBill(scope, attempts), carrying(messages := [] if self.is_discarded else self.messages()):
                    self._store(scope, messages, attempts)
                scope.last_streamed = self.appended
                if scope.turn and error is None and not self.is_discarded:
                    scope.turn = None if self.appended else scope.turn._replace(is_passed=True)
            except (Conflict, NotFound, NotOwner):
                if error is None and not self._was_told:
                    raise
            except (InvalidMessage, LimitExceeded):
                interrupt(scope, self._live.mark)  # That keeps the parts which can be stored.
                raise
            finally:
                scope.saver.forget(self._live)

    def _ended_attempts(self, error: BaseException | None) -> list[Attempt]:
        """Its request, unless nothing shows that one was made. Whoever discards a reply will bill it."""
        # Neither leaving a stream nor being told to is a failure of its request.
        is_failure = isinstance(error, Exception) and not self._was_told
        if not self._attempt or self.is_discarded or not (self._is_known_request or self._has_events or is_failure):
            return []
        self._attempt._may_have_row = True
        return [note_stream(self._attempt.end(error=error if is_failure else None), self._fold)]

    def abandon(self, scope: Scope) -> None:
        """`end`, for the garbage collector. That can run inside any lock or transaction, so this takes none."""
        self._live.ending = functools.partial(self.end, scope, error=GeneratorExit())

    def _store(self, scope: Scope, messages: list[Message], attempts: list[Attempt]) -> None:
        if self._is_late and self._window:
            for attempt in attempts:
                if messages:
                    self.appended = append_reply(scope, messages, self._window, attempt)
                else:
                    bill(attempt, scope)
            return
        if self._live.is_over:
            raise self._ended_by_another()
        reply, record = encoded_messages(scope.id, messages), self._window._record if self._window else None
        # The draft's mark shows whose it is, so a deletion is the same news through any kind of handle.
        with Scope(scope.shared, scope.id).transaction() as log:
            if log.head.draft_id != self._live.mark:
                raise self._ended_by_another()
            log.drop_draft(bill=[] if reply else attempts)
            appended = log.add(reply, record=record, attempts=attempts) if reply else None
        self.appended = appended
        scope.turn = None if appended else scope.turn

    def _ended_by_another(self) -> Conflict:
        return Conflict(
            f"The reply in conversation {self._live.conversation_id!r} was interrupted, or the conversation has "
            "changed under it. Close the stream, and read the new messages."
        )


def interrupt(scope: Scope, mark: int | None = None) -> bool:
    """End a draft that its writer has not finished; with a ``mark``, only that one. Returns whether there was one."""
    with scope.transaction() as log:
        if (ended := log.head.draft_id) is None or mark not in (None, ended):
            return False
        log.end_draft()
    if live := scope.saver.find(ended):
        scope.saver.forget(live)
    return True


def interrupt_all(shared: Shared) -> None:
    """Before a store is closed. If this fails, the draft stays as after a crash, and the next append ends it."""
    for live in shared.saver.all():
        with suppress(StoreError):
            live.context.copy().run(interrupt, Scope(shared, live.conversation_id), live.mark)
        shared.saver.forget(live)


def _as_stored(event: Any) -> tuple[Any, str]:
    """An event and its JSON. One that is out of the ordinary is checked as any value in a part would be."""
    try:
        text = _encode(event).decode()
        if len(text) < 2 * MAX_DEPTH or text.count("[") + text.count("{") < MAX_DEPTH:
            return event, text
    except (TypeError, ValueError, RecursionError):
        pass
    event = plain(event, "The event")[0]
    return event, dumps(event)


class _Streamed:
    _writer: DraftWriter

    def discard(self) -> None:
        """Have the block end with nothing appended, as when a framework goes on to store the whole reply itself."""
        self._writer.is_discarded = True

    def messages(self) -> list[Message]:
        """The reply as far as it has come. Its stop reason is ``interrupted`` unless the stream has finished."""
        return self._writer.messages()

    @property
    def appended(self) -> Appended | None:
        """After the block, where the reply went; ``None`` if this writer appended nothing."""
        return self._writer.appended


class Reply(_Streamed):
    """A reply that is being streamed, from `Conversation.replying`. Leaving its ``with`` block appends it."""

    def __init__(self, writer: DraftWriter, scope: Scope) -> None:
        self._writer, self._scope = writer, scope

    def __enter__(self) -> Self:
        self._writer.begin(self._scope)
        # The collector calls this before it closes a generator that was left inside the block.
        self._when_collected = weakref.finalize(self, self._writer.abandon, self._scope)
        self._when_collected.atexit = False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._when_collected.detach():
            self._writer.end(self._scope, error=error)

    def add(self, event: Any) -> None:
        """Take one event, as JSON or as the SDK's object. Raises `Conflict` once another has ended the draft."""
        self._writer.add(event)
        if self._writer.is_save_due:
            self._writer.save(self._scope)


OnWorker: TypeAlias = Callable[[InStore], Awaitable[Any]]
"""Runs an errand on one of the store's threads. One that writes is finished even if its caller is cancelled."""


def _writer(policy: Policy, window: Window, attempt: Attempt) -> DraftWriter:
    return DraftWriter(window._conversation_id or "", policy.format, window, attempt)


def _metered(
    policy: Policy, call: Callable[..., Any], opening: Callable[..., Any], arguments: dict[str, Any]
) -> Errands[tuple[tuple[Any, Window, Attempt], bool]]:
    """`answered`, and whether it asked for the usage. It does unless the caller, the client or the server says no."""
    asking = {key: value for key, value in policy.codec.usage_arguments().items() if key not in arguments}
    if asking and _takes(call, asking):
        try:
            return (yield from answered(policy, opening, arguments | asking)), True
        except Exception as error:
            if not any(key in str(error) for key in asking):
                raise
    return (yield from answered(policy, opening, arguments)), False


def _takes(call: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    if isinstance(call, functools.partial) and not arguments.keys().isdisjoint(call.keywords):
        return False
    try:
        inspect.signature(call).bind_partial(**arguments)
    except (TypeError, ValueError):
        return False
    return True


def streamed(
    scope: Scope, policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]
) -> Generator[Any, None, None]:
    policy.codec.fold()  # A format that has no streams is refused before any model is paid.
    with ExitStack() as closing:
        opening = functools.partial(opened, call, policy.codec, closing)
        (events, window, attempt), has_asked = errands.run(_metered(policy, call, opening, arguments), scope)
        with Reply(_writer(policy, window, attempt), scope) as reply:
            for event in events:
                reply.add(event)
                if not (has_asked and policy.codec.is_only_usage(event)):
                    yield event


async def streamed_awaited(
    on_worker: OnWorker, policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]
) -> AsyncGenerator[Any, None]:
    policy.codec.fold()
    async with AsyncExitStack() as closing:
        opening = functools.partial(opened_awaited, call, policy.codec, closing)
        (events, window, attempt), has_asked = await errands.run_awaited(
            _metered(policy, call, opening, arguments), on_worker
        )
        async with AsyncReply(_writer(policy, window, attempt), on_worker) as reply:
            async for event in events:
                await reply.add(event)
                if not (has_asked and policy.codec.is_only_usage(event)):
                    yield event


async def followed_awaited(follower: Follower, on_worker: OnWorker) -> AsyncIterator[News]:
    while True:
        for news in await on_worker(InStore(follower.poll)):
            yield news
        if (seconds := follower.pause()) is None:
            return
        await asyncio.sleep(seconds)


class _Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


_DONE = _Done()


class AsyncReply(_Streamed):
    """`Reply`, for ``async with``. A cancelled task still appends what had come."""

    def __init__(self, writer: DraftWriter, on_worker: OnWorker) -> None:
        self._writer, self._on_worker = writer, on_worker

    async def __aenter__(self) -> Self:
        try:
            await self._on_worker(InStore(self._writer.begin, writes=True))
        except asyncio.CancelledError as cancel:
            await self._end(error=cancel)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, error: Any = None, traceback: object = None) -> None:
        await self._end(error=error or (None if kind is None else GeneratorExit()))

    async def _end(self, *, error: BaseException | None) -> None:
        try:
            ending = self._on_worker(InStore(functools.partial(self._writer.end, error=error), writes=True))
        except DatabaseError:
            # A loop that is left with `break` is cleaned up later, perhaps after the store. Closing that ends drafts.
            if error is not None:
                return
            raise
        await ending

    def add(self, event: Any) -> Awaitable[None]:
        """`Reply.add`. The event is taken at once, and awaiting the result lets no other task run."""
        self._writer.add(event)
        return self._on_worker(InStore(self._writer.save, writes=True)) if self._writer.is_save_due else _DONE
