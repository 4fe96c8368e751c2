"""Running the open calls of the newest reply, each of them once."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from store.database.schema import CallRecord
from store.database.session import Mode, Session
from store.errors import DatabaseError, InvalidArgument, InvalidMessage, LimitExceeded, StoreError, ToolError
from store.formats.registry import void_calls
from store.log import claims
from store.log.claims import Claim, Latest
from store.log.conversations import Head
from store.log.messages import read_rows
from store.log.transaction import Scope, Transaction, Turn
from store.loop import recall
from store.loop.errands import Errands, InStore, Job, Jobs, Outside, on_a_thread
from store.model.functions import Function
from store.model.message import Message
from store.model.parts import BasePart, ToolCall, ToolOutput
from store.model.results import Next
from store.model.validation import checked
from store.window.policy import Policy, checked_policy

_log = logging.getLogger("store")
_MOST_AT_ONCE = 64
_LONGEST_RENEWAL_SECONDS = 2.5
"""Another worker may have less patience than this one."""
_HAND_RENEWAL_SECONDS = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_PAUSED = ("pause_turn", "compaction")
"""After these stop reasons, the model goes on when it is asked again."""


class _Started(NamedTuple):
    claim: Claim
    call: ToolCall


class _Survey(msgspec.Struct):
    """What is to be done about a conversation's open calls."""

    overtaken: list[CallRecord] = []
    to_ask: list[CallRecord] = []
    to_start: list[CallRecord] = []
    next: Next | None = None
    """``None`` while a call has yet to end."""
    turn: Turn | None = None


class ToolRun:
    """One call of `Conversation.run_tools`."""

    def __init__(
        self, policy: Policy, functions: Mapping[str, Callable[..., Any]] | None, lost_after: float, jobs: Jobs
    ) -> None:
        self._policy, self._jobs = checked_policy(policy), jobs
        if isinstance(lost_after, bool) or not isinstance(lost_after, (int, float)) or not 0 <= lost_after < math.inf:
            raise InvalidArgument(f"lost_after must be a number of seconds, not negative; it is {lost_after!r}.")
        if not isinstance(given := functions or {}, Mapping) or not all(map(callable, given.values())):
            raise InvalidArgument("functions must be a dict from each tool's name to its function.")
        self._functions = policy.functions | {name: Function(function, name) for name, function in given.items()}
        self._lost_after = lost_after
        self._renewal_seconds = min(max(lost_after / 4, _FIRST_PAUSE), _LONGEST_RENEWAL_SECONDS)
        self._running: dict[Job, _Started] = {}
        self._errors: list[BaseException] = []
        """After one, nothing more is started. What has started is seen to its end, and then the first is raised."""
        self._unstored: list[ToolOutput] = []

    def stop(self, cause: BaseException) -> None:
        self._errors.append(cause)
        self._jobs.cancel()

    def errands(self) -> Errands[Next]:
        pause = _FIRST_PAUSE
        while not self._errors:
            started, next = yield InStore(self._advance, writes=True)
            if next is not None:
                found: Next = next
                return found
            for one in started:
                yield from self._start(one)
            yield from self._see_to_the_end()
            if not started:  # Another worker is running a call.
                yield Outside("A pause", functools.partial(self._jobs.wait, [], pause))
                pause = min(2 * pause, _LONGEST_PAUSE)
        if isinstance(error := self._errors[0], StoreError) and self._unstored:
            error.response, error.outputs = self._unstored[0], self._unstored
        raise error

    def _advance(self, scope: Scope) -> tuple[list[_Started], Next | None]:
        """Those who only wait take no lock."""
        started, survey = [], scope.read(self._survey)
        if survey.overtaken or survey.to_ask or survey.to_start:
            with scope.transaction() as log:
                survey = self._survey(log.session, log.head if log.exists else None)
                started = self._carry_out(log, survey)
        if survey.turn and scope.turn == survey.turn._replace(is_passed=True):  # Or the loop would ask for ever.
            survey.next, survey.turn = "done", None
        scope.turn = survey.turn
        return started, survey.next

    def _survey(self, session: Session, head: Head | None) -> _Survey:
        if head is None:
            return _Survey(next="done")
        survey, latest, policy = _Survey(), claims.latest_of(session, head.id), self._policy
        is_busy = is_waiting = False
        for call, silence in claims.open_calls(session, head.id):
            is_lost = call.claim is not None and call.status != "waiting"
            if latest.has_overtaken(call):
                if not is_lost:
                    survey.overtaken.append(call)
                # Its output would otherwise come just after the model has heard that the outcome is unknown.
                is_busy |= call.status == "running" and silence <= self._lost_after
            elif call.status == "waiting":
                is_waiting = True
            elif call.status == "running" and silence <= self._lost_after:
                is_busy = True
            elif is_lost and call.name not in policy.repeatable and not self._is_recall(call.name):
                continue
            elif call.name in policy.ask and not claims.is_approved(call) and not claims.is_claimed(call):
                survey.to_ask.append(call)
            elif call.name not in policy.ask or claims.is_approved(call):
                survey.to_start.append(call)
        if not (is_busy or survey.to_start):
            survey.next = "waiting" if is_waiting or survey.to_ask else _next_after(latest, session, head)
            survey.turn = claims.turn_at(head, latest) if survey.next == "ready" else None
        return survey

    def _carry_out(self, log: Transaction, survey: _Survey) -> list[_Started]:
        for call in survey.overtaken:
            claims.set_status(log, call, "void")
        for call in survey.to_ask:
            claims.set_status(log, call, "waiting")
        due = [(call, claims.call_part(log.session, call)) for call in survey.to_start[:_MOST_AT_ONCE]]
        for _, part in due:
            self._must_be_runnable(part.name)
        return [_Started(claims.take(log, call), part) for call, part in due]

    def _must_be_runnable(self, name: str) -> None:
        """A mistake of the host's must not use up a call's one claim."""
        if (function := self._functions.get(name)) is None:
            if name in self._policy.tool_names and not self._is_recall(name):
                raise InvalidArgument(f"The tool {name!r} has no function, so nothing was run. Give it in functions=.")
        elif function.is_async and not self._jobs.can_await:
            raise InvalidArgument(f"The tool {name!r} must be awaited, so use it with an AsyncStore.")
        elif function is not self._policy.functions.get(name):
            function.schema()

    def _is_recall(self, name: str) -> bool:
        return name in self._policy.recall_tools and name not in self._functions

    def _start(self, started: _Started) -> Errands[None]:
        call = started.call
        if self._is_recall(call.name):
            output: ToolOutput = yield InStore(functools.partial(_recalled, call))
            yield from self._store(started, output)
        else:
            self._running[self._jobs.start(functools.partial(self._called, call))] = started

    def _called(self, call: ToolCall) -> Any:
        if (function := self._functions.get(call.name)) is None:
            known = ", ".join(sorted({*self._functions, *self._policy.tool_names})) or "none"
            raise ToolError(f"There is no tool named {call.name[:64]!r}. The tools are: {known}.")
        return function.bound_to(call.args)()

    def _see_to_the_end(self) -> Errands[None]:
        renewed = time.monotonic()
        while self._running:
            try:
                patience = max(0, renewed + self._renewal_seconds - time.monotonic())
                yield Outside("A tool", functools.partial(self._jobs.wait, list(self._running), patience))
            except KeyboardInterrupt as error:
                if self._errors:  # The second one does not wait.
                    raise
                self.stop(error)
            for job in [job for job in self._running if job.done()]:
                started = self._running.pop(job)
                yield from self._store(started, self._output_of(job, started.call))
                renewed = yield from self._renew_if_due(renewed)
            renewed = yield from self._renew_if_due(renewed)

    def _renew_if_due(self, renewed: float) -> Errands[float]:
        if not self._running or (now := time.monotonic()) < renewed + self._renewal_seconds:
            return renewed
        yield InStore(functools.partial(_renew, [one.claim for one in self._running.values()]), writes=True)
        return now

    def _output_of(self, job: Job, call: ToolCall) -> ToolOutput | None:
        """``None`` if the function was stopped halfway, so that nobody knows what it did."""
        if job.cancelled():  # A function that cancels itself has failed. As a loss, it could be repeated for ever.
            return None if self._errors else _failure(call, "The tool failed with CancelledError.")
        error = job.exception()
        if isinstance(error, ToolError):
            return _failure(call, str(error) or "The tool failed.")
        if isinstance(error, Exception):
            _log.error("The tool %r raised an exception.", call.name, exc_info=error)
            return _failure(call, f"The tool failed with {type(error).__name__}.")
        if error is not None:
            self.stop(error)
            return None
        return _output(call, job.result())

    def _store(self, started: _Started, output: ToolOutput | None) -> Errands[None]:
        if output is not None:
            try:
                yield InStore(functools.partial(_answer, started.claim, output), writes=True)
                return
            except Exception as error:
                self._errors.append(error)
                self._unstored.append(output)
        yield InStore(functools.partial(_renew, [started.claim], gives_up=True), writes=True)


def _next_after(latest: Latest, session: Session, head: Head) -> Next:
    """When no call is left to run or to decide."""
    if (last := latest.last) is None or last.role != "assistant":
        return "done" if last is None else "ready"
    rows = read_rows(session, head, latest.start, last.position + 1)
    if rows and rows[-1].message.stop_reason in _PAUSED:
        return "ready"
    made = {(row.position, at) for row in rows for at, part in enumerate(row.message.content) if type(part) is ToolCall}
    # A reply that was refused or cut off would most likely end the same way again, and be paid for each time.
    return "ready" if made - void_calls(rows) else "done"


def _failure(call: ToolCall, text: str) -> ToolOutput:
    return ToolOutput(call.name, text, True, call.call_id)


def _output(call: ToolCall, result: Any) -> ToolOutput:
    try:
        output = ToolOutput(call.name, [result] if isinstance(result, BasePart) else result, None, call.call_id)
        [storable] = checked(Message("tool", [output]), 0).content
        assert isinstance(storable, ToolOutput)
        return storable
    except Exception as error:
        cause = error if isinstance(error, (InvalidMessage, LimitExceeded)) else type(error).__name__
        _log.error("The tool %r has run, but its result cannot be stored. %s", call.name, cause)
        flaw = "is too large" if isinstance(error, LimitExceeded) else "has no JSON form"
        return _failure(call, f"The tool has run, but its result {flaw} and could not be stored. Do not run it again.")


def _recalled(call: ToolCall, scope: Scope) -> ToolOutput:
    try:
        return _output(call, recall.answer(scope, call.name, call.args))
    except StoreError as error:
        return _failure(call, str(error))


def _answer(claim: Claim, output: ToolOutput, scope: Scope) -> None:
    with scope.transaction() as log:
        claims.answer(log, claim, output)


def _renew(held: list[Claim], scope: Scope, *, gives_up: bool = False) -> None:
    """If this fails, the functions go on, and their outputs are still stored."""
    with suppress(DatabaseError), scope.database.session(Mode.LONE_WRITE) as session:
        for claim in held:
            claims.renew(session, scope.id, claim, gives_up=gives_up)


@contextmanager
def renewing(scope: Scope) -> Iterator[None]:
    """Of the claims that the handle takes by hand. No thread of ours may use a connection that the host is using."""
    has_ended = threading.Event()

    def keep_renewing() -> None:
        while not has_ended.wait(_HAND_RENEWAL_SECONDS):
            with suppress(DatabaseError):
                calls = scope.read(lambda session, head: claims.open_calls(session, scope.id))
                held = [(call.position, call.claim) for call, _ in calls if call.claim and call.claim in scope.claims]
                _renew([Claim(position, mark, version=0) for position, mark in held], scope)

    if not scope.database.shares_connection:
        on_a_thread(keep_renewing)
    try:
        yield
    finally:
        has_ended.set()
