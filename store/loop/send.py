"""One turn of the loop: make a window, call the model with it, and store the reply."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from store.database.session import Session
from store.errors import (
    BudgetTooSmall,
    Conflict,
    StoreError,
)
from store.formats.codec import Codec
from store.formats.refusals import Overflow, overflow_in, remedies
from store.log.append import append_reply
from store.log.attempts import Attempt, note_response
from store.log.bills import bill, bill_quietly
from store.log.claims import is_taken
from store.log.conversations import Head
from store.log.records import to_record, with_model
from store.log.transaction import Scope, Turn
from store.loop import history
from store.loop.arguments import checked_call, spelled
from store.loop.errands import Errands, InStore, Outside, tried
from store.loop.summaries import summarised
from store.model.window import ReplyRecord, Window
from store.window.cache_misses import with_cache_miss
from store.window.policy import Policy, Summarizer, checked_policy

_log = logging.getLogger("store")
_MOST_BATCHES = _MOST_RETRIES = 3
_MARGIN = 0.95
_BELIEVABLE_COUNTS = 0.4, 4


def sent(policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]) -> Errands[Any]:
    policy, arguments = checked_call(policy, call, arguments, is_stream=False)
    response, window, attempt = yield from answered(policy, call, arguments)
    with carrying(response):
        yield InStore(functools.partial(_save, response, window, attempt.end(), policy.codec), writes=True)
    return response


def answered(
    policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]
) -> Errands[tuple[Any, Window, Attempt]]:
    """What the call returns, the window that the provider took, and that request, which is yet to be billed."""
    refusal, retries = None, 0
    window: Window = yield InStore(functools.partial(_window_to_send, policy, refusal))
    while True:
        # A key that is given twice fails before any model is paid.
        keywords = spelled(window, policy, arguments)
        if policy.summarizer and window._gap:
            window = yield from _after_summaries(window, policy, policy.summarizer, refusal)
            keywords = spelled(window, policy, arguments)
        try:
            errand, attempt = Outside("The call", functools.partial(call, **keywords)), Attempt(window)
            return (yield from tried(errand, attempt, policy.codec)), window, attempt
        except Exception as error:
            if (retries := retries + 1) > _MOST_RETRIES:
                raise
            if (overflow := overflow_in(error)) is None:
                if (mended := (yield from _after_refusal(error, window, policy, refusal))) is None:
                    raise
                policy, window = mended
                continue
            refusal = _after_overflow(window._record, overflow)
            with suppress(BudgetTooSmall):
                window = yield InStore(functools.partial(_window_to_send, policy, refusal))
            if window._record.estimate >= refusal.estimate:
                raise


def prepared(policy: Policy, source: Scope | None = None) -> Errands[Window]:
    """The history can be that of another ``source`` than the conversation which is billed."""
    window: Window = yield InStore(lambda scope: _window_to_send(checked_policy(policy), None, source or scope))
    if policy.summarizer and window._gap:
        return (yield from _after_summaries(window, policy, policy.summarizer, None, source))
    return window


def _window_to_send(policy: Policy, refusal: ReplyRecord | None, scope: Scope) -> Window:
    for _ in range(_MOST_RETRIES):
        window, turn = history.window(scope, policy, refusal, to_send=True), scope.turn
        if turn is None or window.version == turn.version:
            break
        # The check speaks for this window only if nothing was written between the two reads.
        if window.version == scope.read_existing(functools.partial(_version_in_turn, turn, policy)):
            break
    return window._with(_record=with_cache_miss(window))  # Once, for the ledger and for the record.


def _version_in_turn(turn: Turn, policy: Policy, session: Session, head: Head) -> int:
    if is_taken(turn, policy.repeatable, session, head):
        raise Conflict(
            f"Conversation {head.id!r} has gained a reply or lost an output since run_tools said that it was ready, "
            "so no request was made. Call run_tools again."
        )
    return head.version


def _after_summaries(
    window: Window, policy: Policy, summarizer: Summarizer, refusal: ReplyRecord | None, source: Scope | None = None
) -> Errands[Window]:
    try:
        yield from summarised(window, policy, summarizer, refusal, most=_MOST_BATCHES, source=source)
    except Exception:
        _log.exception("The summarizer failed, so the window goes out with a gap.")
    after: Window = yield InStore(lambda scope: _window_to_send(policy, refusal, source or scope))
    return after


def _after_refusal(
    error: Exception, refused: Window, policy: Policy, too_long: ReplyRecord | None
) -> Errands[tuple[Policy, Window] | None]:
    """The policy and the window without what ``error`` is about. ``None`` if no remedy would change the request."""
    for remedy in remedies(error, refused, policy.codec):
        without = policy.refusing([remedy])
        with suppress(BudgetTooSmall):
            window: Window = yield InStore(functools.partial(_window_to_send, without, too_long))
            if window._record.digest != refused._record.digest:
                _log.warning(
                    "The provider refused something in conversation %r (%s), so the request is sent again without it.",
                    refused._conversation_id,
                    remedy.what,
                )
                return without, window
    return None


def _after_overflow(refused: ReplyRecord, overflow: Overflow) -> ReplyRecord:
    """The record of a window that was too long, with a ceiling below it and what the refusal says of its count."""
    calibration, tokens, counted = refused.calibration, refused.tokens, overflow.sent or 0
    least, most = _BELIEVABLE_COUNTS
    is_counted = not refused.settings.has_counter and least < counted / max(1, tokens) < most
    if is_counted:
        calibration, tokens = calibration.after(refused.estimate, counted), counted
    share = 0.75 if overflow.excess is None else _MARGIN * (1 - overflow.excess / (counted or tokens))
    ceiling = int(tokens * (share if share > 0 else 0.75))
    return replace(refused, calibration=calibration, ceiling=ceiling, is_ceiling_estimated=not is_counted)


def _save(response: Any, window: Window, attempt: Attempt, codec: Codec, scope: Scope) -> None:
    try:
        messages = with_model(codec.read_reply(response), window._record)
    except StoreError as error:
        bill_quietly(note_response(attempt.end(error=error), response, codec), scope)
        raise
    if not messages or (type(response) is dict and response.get("error")) or getattr(response, "error", None):
        note_response(attempt, response, codec)
    if messages:
        append_reply(scope, messages, to_record(window, scope.id), attempt)
    else:
        bill(attempt, scope)
        scope.turn = scope.turn and scope.turn._replace(is_passed=True)


@contextmanager
def carrying(response: Any) -> Iterator[None]:
    """An error in the block gets ``response``, so that what was paid for is not lost with it."""
    try:
        yield
    except Exception as error:
        error.response = response  # type: ignore[attr-defined]
        raise
