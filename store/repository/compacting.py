"""Summarising the messages that a window leaves behind."""

import functools
import math

import msgspec

from store.database import conversations, editing, reading
from store.database.conversations import Outline
from store.errors import InvalidArgument
from store.formats.overflow import is_overflow
from store.model.json import MAX_PART_BYTES, too_large, utf8_size
from store.model.message import Message
from store.model.steps import Summary
from store.model.window import Window
from store.pruning.ahead import SUMMARY_SHARE, within
from store.pruning.batches import PROMPT_TOKENS, first_batch
from store.pruning.fitting import Known
from store.pruning.options import Options
from store.pruning.policy import Policy, Summarizer, checked_policy
from store.repository import arguments, windowing
from store.repository.errands import Errands, InStore, Outside
from store.repository.reading import Sessions, confirm, consistently, outline
from store.repository.scope import Scope
from store.tokens import text_tokens

_HEADING_TOKENS = 12
_MOST_HALVINGS = 3
_REPLY_SHARE = 0.1  # A server whose context is the budget needs some of it for the summary that it writes.


class _Batch(msgspec.Struct, frozen=True):
    before: Outline
    messages: list[Message]
    through: int


def compacted(policy: Policy) -> Errands[Summary | None]:
    options = checked_policy(policy)._options
    if policy.summarizer is None:
        raise InvalidArgument("compact needs a Policy that has a summarizer.")
    window = yield InStore(lambda scope: windowing.window(scope, options, to_summarise=True))
    return (yield from summarised(window, options, policy.summarizer))


def summarised(
    window: Window, options: Options, summarizer: Summarizer, known: Known | None = None, most: float = math.inf
) -> Errands[Summary | None]:
    """Close the gap of ``window`` in up to ``most`` batches. Returns the last summary that this stored."""
    stored, gap, batches, halvings = None, window._origin.gap, 0, 0
    while gap and batches < most:
        room = window._record.plan.room or 0
        batch: _Batch | None = yield InStore(functools.partial(_next_batch, gap.stop, room, halvings, options))
        if batch is not None:
            previous = batch.before.summary.text if batch.before.summary else None
            try:
                text = yield Outside("The summarizer", functools.partial(summarizer, previous, batch.messages))
            except Exception as error:
                # Its model may count more than we do, or hold less. The same batch would be refused every time.
                if halvings == _MOST_HALVINGS or not is_overflow(error):
                    raise
                halvings += 1
                continue
            if not isinstance(text, str) or not text.strip():
                given = "empty text" if isinstance(text, str) else f"a value of type {type(text).__name__}"
                raise InvalidArgument(f"The summarizer must return the summary as text, and returned {given}.")
            summary = Summary(within(text, int(SUMMARY_SHARE * room) - _HEADING_TOKENS, options), batch.through)
            has_won = yield InStore(functools.partial(_commit, batch.before, summary), writes=True)
            stored, batches = summary if has_won else stored, batches + 1
            if has_won and summary.through + 1 < gap.stop:
                continue
        # The summary takes room too, and another worker may have written, so the window is looked at again.
        window = yield InStore(lambda scope: windowing.window(scope, options, known, to_summarise=True))
        gap = range(0) if batch is None and window._origin.gap == gap else window._origin.gap
    return stored


def _next_batch(stop: int, room: int, halvings: int, options: Options, scope: Scope) -> _Batch | None:
    def read(sessions: Sessions) -> _Batch | None:
        with sessions() as session:
            if (found := outline(scope, session)) is None or found.first is None:
                return None
            start = max(found.first, found.summary.through + 1 if found.summary else 0)
            end = reading.reached_by(session, scope.id, start, stop, room)
            rows = reading.read_rows(session, found.head, start, end)
            confirm(session, found.head)
        taken = PROMPT_TOKENS + (options.cost(Message("user", found.summary.text)) if found.summary else 0)
        left = max(room // 4, int(room * (1 - _REPLY_SHARE)) - taken) // 2**halvings
        if not rows:
            return None
        messages, through = first_batch(rows, left, options)
        return _Batch(found, messages, stop - 1 if end == stop and len(messages) == len(rows) else through)

    return consistently(scope, read)


def _commit(before: Outline, summary: Summary, scope: Scope) -> bool:
    """Nothing is stored if another worker's summary came first, or if the messages were changed meanwhile."""
    with scope.shared.writing() as session:
        now = scope.lock(session) and conversations.outline(session, scope.id)
        if not now or (now.head.history_mark, now.summary) != (before.head.history_mark, before.summary):
            return False
        editing.add_summary(session, scope.id, summary, text_tokens(summary.text))
    return True


def summarize(scope: Scope, text: str, through: int, expect: int | None) -> Summary:
    """Store a summary that the host has made."""
    summary = Summary(arguments.text(text, "The summary"), arguments.number(through, "through"))
    if utf8_size(text) > MAX_PART_BYTES:
        raise too_large("The summary")
    if not text.strip():
        raise InvalidArgument("The summary is empty, and would hide the messages behind nothing. Give it text.")
    tokens = text_tokens(text)
    with scope.shared.writing() as session:
        if (head := scope.lock(session, expect)) is None:
            raise scope.not_found()
        if through >= head.next_position:
            raise InvalidArgument(
                f"Conversation {scope.id!r} has no message at position {through}. "
                f"Give a position below {head.next_position}."
            )
        editing.add_summary(session, scope.id, summary, tokens)
        conversations.advance(session, head, head.changed(version=head.version + 1))
    return summary
