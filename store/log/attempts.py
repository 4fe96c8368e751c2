"""One request to a model while it is made: its clock, and what its reply or its error says of it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Self

from store.database.encoding import new_mark
from store.errors import InvalidArgument, InvalidMessage, LimitExceeded
from store.formats.codec import Codec, Fold
from store.formats.refusals import failure_in, failure_of
from store.log.conversations import Head
from store.model import arguments
from store.model.message import Message
from store.model.results import RequestFailure
from store.model.validation import checked
from store.model.window import ReplyRecord, Window
from store.window.cache_misses import with_cache_miss

_NO_REPLY = Message("assistant")


class Attempt:
    """One request to a model that you make yourself. Making this starts its clock, and touches no database.

    Give it to `Conversation.append` with its reply, or to `Conversation.bill`. It is always one row.
    """

    def __init__(
        self, window: Window | None = None, *, model: str | None = None, started_at: datetime | None = None
    ) -> None:
        if window is not None and not isinstance(window, Window):
            raise InvalidArgument(f"window must be a Window or None, not a value of type {type(window).__name__}.")
        self.window = window
        self._model = None if model is None else arguments.name(model, "model")
        self._record = with_cache_miss(window) if window else None
        self._nonce = new_mark()
        self._at = time.time_ns() // 1000 if started_at is None else arguments.moment(started_at, "started_at")
        self._microseconds: int | None = None
        self._reply = _NO_REPLY
        self._failure: RequestFailure | None = None
        self._made_for: Head | None = None
        """The id, the owner and the incarnation of its conversation, if those are known."""
        if window and window._conversation_id and window._incarnation is not None:
            self._made_for = Head(window._conversation_id, window._owner, incarnation=window._incarnation)
        self._is_timed = True
        """False if it only stands for a reply that was appended, which may have been billed before."""
        self._may_have_row = False

    def end(self, reply: Message | Sequence[Message] = (), *, error: BaseException | None = None) -> Self:
        """Stop the clock, if it runs. Of the ``reply``, only what it says of its model, usage and id is kept."""
        messages = [reply] if isinstance(reply, Message) else reply
        if not isinstance(messages, (list, tuple)) or not all(isinstance(message, Message) for message in messages):
            raise InvalidArgument("reply must be a Message or a list of them. formats.read() makes those.")
        if error is not None and not isinstance(error, BaseException):
            raise InvalidArgument(f"error must be an exception or None, not a value of type {type(error).__name__}.")
        if messages:
            self._reply = checked(bill_in([self._reply, *messages]), 0)
        if error is not None:
            self._failure = failure_of(error)
        if self._microseconds is None:
            self._microseconds = max(0, time.time_ns() // 1000 - self._at)
        return self


def resumed(nonce: int, started_at: int, record: ReplyRecord | None) -> Attempt:
    """The request behind a draft, for another than its writer. Both then enter the same row."""
    attempt = Attempt()
    attempt._nonce, attempt._at, attempt._record, attempt._may_have_row = nonce, started_at, record, True
    return attempt


def presumed(window: Window | None, reply: Sequence[Message]) -> Attempt:
    """The request behind a reply that came with no `Attempt`, and was not stored."""
    attempt = note_reply(Attempt(window), reply)
    attempt._is_timed = False
    return attempt


def note_reply(attempt: Attempt, reply: Sequence[Message]) -> Attempt:
    """``attempt``, with what it did not know yet and the reply says."""
    with suppress(InvalidMessage, LimitExceeded):
        attempt._reply = checked(bill_in([*reply, attempt._reply]), 0)
    return attempt


def note_stream(attempt: Attempt, fold: Fold) -> Attempt:
    """``attempt``, with what its stream has reported so far."""
    with suppress(InvalidMessage, RecursionError):
        note_reply(attempt, [fold.bill()])
    if fold.error is not None and attempt._failure is None:
        attempt._failure = failure_in(fold.error)
    return attempt


def note_response(attempt: Attempt, response: Any, codec: Codec) -> Attempt:
    """``attempt``, with what ``response`` reports, if that is one. It need not hold a reply."""
    with suppress(InvalidMessage, LimitExceeded, NotImplementedError):
        if isinstance(data := codec.as_json(response), dict):
            if data.get("error") and attempt._failure is None:
                attempt._failure = failure_in(data)
            if codec.is_response(data):
                note_reply(attempt, [codec.read_bill(data)])
    return attempt


def is_of(attempt: Attempt, messages: Sequence[Message]) -> bool:
    """Whether the one reply among ``messages`` says of its request what ``attempt`` does."""
    bills = [(bill, bill.response_id) for bill in map(bill_in, replies_in(messages))]
    return bills == [(attempt._reply, attempt._reply.response_id)]


def checked_attempts(value: Any) -> list[Attempt]:
    if not isinstance(value, (list, tuple)) or not all(isinstance(attempt, Attempt) for attempt in value):
        raise InvalidArgument("A request must be an Attempt, and requests a list of them.")
    return list(value)


def bill_in(reply: Sequence[Message]) -> Message:
    """The newest that the messages say of their request, as a message with no content."""
    names = "model", "usage", "other_usage", "response_id", "stop_reason"
    said = {name: value for message in reply for name in names if (value := getattr(message, name)) is not None}
    return Message("assistant", **said)


def replies_in(messages: Sequence[Message]) -> list[Sequence[Message]]:
    return [messages[span] for span in reply_spans(messages)]


def reply_spans(messages: Sequence[Message]) -> Iterator[slice]:
    """A reply is a run of the assistant's messages, which a usage or a stop reason ends."""
    start = 0
    for stop, message in enumerate(messages, 1):
        if message.usage is None and message.role != "assistant":
            if start < stop - 1:
                yield slice(start, stop - 1)
            start = stop
        elif message.usage is not None or message.stop_reason is not None or stop == len(messages):
            yield slice(start, stop)
            start = stop
