"""One turn of the loop: make a window, call the model with it, and store the reply."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from store.errors import (
    BudgetTooSmall,
    InvalidArgument,
    StoreError,
)
from store.formats.codec import Codec
from store.formats.overflow import Overflow, overflow_in
from store.log.append import append_reply
from store.log.bills import bill, bill_quietly
from store.log.records import to_record, with_model
from store.log.requests import Attempt, told_of
from store.log.transaction import Scope
from store.loop import history
from store.loop.errands import Errands, InStore, Outside, tried
from store.loop.summaries import summarised
from store.model.window import ReplyRecord, Window
from store.window.policy import Policy, Summarizer, checked_policy

_log = logging.getLogger("store")
_MOST_BATCHES = _MOST_RETRIES = 3
_MARGIN = 0.95
_BELIEVABLE_COUNTS = 0.4, 4


def sent(policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]) -> Errands[Any]:
    policy, arguments = checked_call(policy, call, arguments)
    if arguments.get("stream") is True:
        raise InvalidArgument("send stores a whole response. Use stream, or leave out stream=True.")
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
        spelled = policy.codec.call_arguments(window.request, arguments)
        if policy.summarizer and window._gap:
            window = yield from _after_summaries(window, policy, policy.summarizer, refusal)
            spelled = policy.codec.call_arguments(window.request, arguments)
        try:
            errand, attempt = Outside("The call", functools.partial(call, **spelled)), Attempt(window)
            return (yield from tried(errand, attempt, policy.codec)), window, attempt
        except Exception as error:
            if retries == _MOST_RETRIES or (overflow := overflow_in(error)) is None:
                raise
            refusal, retries = _after_overflow(window._record, overflow), retries + 1
            with suppress(BudgetTooSmall):
                window = yield InStore(functools.partial(_window_to_send, policy, refusal))
            if window._record.estimate >= refusal.estimate:
                raise


def prepared(policy: Policy) -> Errands[Window]:
    window: Window = yield InStore(functools.partial(_window_to_send, checked_policy(policy), None))
    if policy.summarizer and window._gap:
        return (yield from _after_summaries(window, policy, policy.summarizer, None))
    return window


def _window_to_send(policy: Policy, refusal: ReplyRecord | None, scope: Scope) -> Window:
    return history.window(scope, policy, refusal, to_send=True)


def _after_summaries(
    window: Window, policy: Policy, summarizer: Summarizer, refusal: ReplyRecord | None
) -> Errands[Window]:
    try:
        yield from summarised(window, policy, summarizer, refusal, most=_MOST_BATCHES)
    except Exception:
        _log.exception("The summarizer failed, so the window goes out with a gap.")
    after: Window = yield InStore(functools.partial(_window_to_send, policy, refusal))
    return after


def checked_call(policy: Policy, call: object, arguments: dict[str, Any]) -> tuple[Policy, dict[str, Any]]:
    """The policy for the model that is asked, and the arguments with that model under the SDK's own key."""
    if not isinstance(policy, Policy) or not callable(call):
        raise InvalidArgument("Give a Policy, then the client's method itself, such as client.messages.create.")
    model_key = policy.codec.model_key
    if model_key != "model" and {"model", model_key} <= arguments.keys():
        raise InvalidArgument(f"The model is given twice, as model and as {model_key}. Leave one out.")
    arguments = {model_key if key == "model" else key: value for key, value in arguments.items()}
    if isinstance(model := arguments.get(model_key), str):
        return policy.for_model(model), arguments
    return policy, arguments if policy.model is None else {**arguments, model_key: policy.model}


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
        bill_quietly(told_of(attempt.end(error=error), response, codec), scope)
        raise
    if not messages or (type(response) is dict and response.get("error")) or getattr(response, "error", None):
        told_of(attempt, response, codec)
    if messages:
        append_reply(scope, messages, to_record(window, scope.id), attempt)
    else:
        bill(attempt, scope)


@contextmanager
def carrying(response: Any) -> Iterator[None]:
    """An error in the block gets ``response``, so that what was paid for is not lost with it."""
    try:
        yield
    except Exception as error:
        error.response = response  # type: ignore[attr-defined]
        raise
