"""One turn of the loop: make a window, call the model with it, and store the reply."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from store.errors import BudgetTooSmall, InvalidArgument
from store.formats.codec import Codec
from store.formats.overflow import Overflow, overflow_in
from store.loop import history
from store.loop.errands import Errands, InStore, Outside
from store.loop.summaries import summarised
from store.model.window import Window
from store.repository import appending
from store.repository.recording import recording_of, with_model
from store.repository.replying import carrying
from store.repository.scope import Scope
from store.window.fit import Known
from store.window.policy import Options, Policy, Summarizer, checked_policy

_log = logging.getLogger("store")
_MOST_BATCHES = _MOST_RETRIES = 3
_MARGIN = 0.95
_BELIEVABLE_COUNTS = 0.4, 4


def sent(policy: Policy, call: Callable[..., Any], arguments: dict[str, Any]) -> Errands[Any]:
    options, arguments = checked_call(policy, call, arguments)
    if arguments.get("stream") is True:
        raise InvalidArgument("send stores a whole response. Use stream, or leave out stream=True.")
    response, window = yield from answered(policy, options, call, arguments)
    with carrying(response):
        yield InStore(functools.partial(_save, response, window, options.format.codec), writes=True)
    return response


def answered(
    policy: Policy, options: Options, call: Callable[..., Any], arguments: dict[str, Any]
) -> Errands[tuple[Any, Window]]:
    """What the call returns, and the window that the provider took."""
    codec, known, is_our_count, retries = options.format.codec, None, False, 0
    window: Window = yield InStore(lambda scope: history.window(scope, options, to_summarise=bool(policy.summarizer)))
    while True:
        spelled = codec.call_arguments(window.request, arguments)  # A key given twice fails before any model is paid.
        if policy.summarizer and window._origin.gap:
            window = yield from _after_summaries(window, options, policy.summarizer, known)
            spelled = codec.call_arguments(window.request, arguments)
        try:
            response = yield Outside("The call", functools.partial(call, **spelled))
            record = replace(window._record, is_ceiling_estimated=is_our_count)
            return response, dataclasses.replace(window, _record=record)
        except Exception as error:
            if retries == _MOST_RETRIES or (overflow := overflow_in(error)) is None:
                raise
            if (smaller := (yield InStore(functools.partial(_shrunk, window, overflow, options)))) is None:
                raise
            window, known, is_our_count = smaller
            retries += 1


def prepared(policy: Policy) -> Errands[Window]:
    options = checked_policy(policy)._options
    window: Window = yield InStore(lambda scope: history.window(scope, options, to_summarise=bool(policy.summarizer)))
    if policy.summarizer and window._origin.gap:
        return (yield from _after_summaries(window, options, policy.summarizer, None))
    return window


def _after_summaries(window: Window, options: Options, summarizer: Summarizer, known: Known | None) -> Errands[Window]:
    try:
        yield from summarised(window, options, summarizer, known, _MOST_BATCHES)
    except Exception:
        _log.exception("The summarizer failed, so the window goes out with a gap.")
    after: Window = yield InStore(functools.partial(history.window, options=options, known=known, to_summarise=True))
    return after


def checked_call(policy: Policy, call: object, arguments: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    if not isinstance(policy, Policy) or not callable(call):
        raise InvalidArgument("Give a Policy, then the client's method itself, such as client.messages.create.")
    options, codec = policy._options, policy._options.format.codec
    if codec.model_key != "model" and {"model", codec.model_key} <= arguments.keys():
        raise InvalidArgument(f"The model is given twice, as model and as {codec.model_key}. Leave one out.")
    arguments = {codec.model_key if key == "model" else key: value for key, value in arguments.items()}
    if isinstance(model := arguments.get(codec.model_key), str):
        return options.for_model(model), arguments
    return options, arguments if policy.model is None else {**arguments, codec.model_key: policy.model}


def _shrunk(refused: Window, overflow: Overflow, options: Options, scope: Scope) -> tuple[Window, Known, bool] | None:
    """A smaller window, what it was made from, and whether its ceiling is by our count; ``None`` if there is none."""
    record = refused._record
    calibration, tokens, counted = record.calibration, refused.tokens, overflow.sent
    is_our_count = True
    if counted and not options.counter and _BELIEVABLE_COUNTS[0] < counted / max(1, tokens) < _BELIEVABLE_COUNTS[1]:
        calibration, tokens, is_our_count = calibration.after(record.estimate, counted), counted, False
    share = 0.75 if overflow.excess is None else _MARGIN * (1 - overflow.excess / (counted or tokens))
    ceiling = int(tokens * (share if share > 0 else 0.75))
    known = Known(record.plan, calibration, ceiling)
    try:
        smaller = history.window(scope, options, known, to_summarise=options.settings.summarizes)
    except BudgetTooSmall:
        return None
    return (smaller, known, is_our_count) if smaller._record.estimate < record.estimate else None


def _save(response: Any, window: Window, codec: Codec, scope: Scope) -> None:
    if messages := with_model(codec.read_reply(response), window._record):
        appending.append_reply(scope, messages, recording_of(window, scope.id))
