"""Billing a request whose reply is not stored: it failed, it was refused, or its conversation is gone."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self

from store.database.session import Mode
from store.errors import Conflict, InvalidArgument, NotFound, NotOwner, StoreError
from store.log import requests
from store.log.attempts import Attempt, is_of, note_reply, presumed, replies_in
from store.log.conversations import Head
from store.log.messages import nonce_at, position_on_path
from store.log.transaction import Scope, Transaction
from store.model import arguments
from store.model.message import Message, Usage
from store.model.validation import checked
from store.model.window import Window

_log = logging.getLogger("store")
_MOST_REFUSED = 256


def bill(attempt: Attempt, scope: Scope) -> None:
    """Enter a request under the conversation that it was made for, even if that is gone."""
    made_for = attempt._made_for
    if made_for is None and scope.incarnation is not None and scope.incarnation not in scope.database.rolled_back:
        made_for = Head(scope.id, scope.its_owner, incarnation=scope.incarnation)
    if made_for is not None:
        if made_for.id != scope.id:
            raise InvalidArgument(f"This request was made for {made_for.id!r}, not for conversation {scope.id!r}.")
        scope.permit(made_for.owner)
    with scope.database.session(Mode.WRITE) as session:
        if made_for is not None:
            requests.enter_for(session, made_for, attempt)
            return
        with scope.lock(session, create=True) as log:
            requests.enter(session, log.head, attempt)


def bill_quietly(attempt: Attempt, scope: Scope) -> None:
    """`bill`, while an error is on its way to the caller, which no other may replace."""
    try:
        bill(attempt, scope)
    except (NotFound, NotOwner):  # Nothing shows that the caller ever had this conversation.
        pass
    except StoreError as error:
        _log.error("A request for conversation %r could not be entered in the ledger: %s", scope.id, error)


class AppendBill:
    """The requests behind one append. If its block raises, they are entered on their own."""

    def __init__(self, scope: Scope, attempts: list[Attempt] | None) -> None:
        self._scope, self.attempts = scope, attempts
        self._messages: Sequence[Message] = ()
        self._window: Window | None = None

    def note(self, messages: Sequence[Message], window: Window | None) -> None:
        """Say what is being appended. If it is a reply that was refused before, it has its row already."""
        self._messages, self._window = messages, window
        refused = self._scope.shared.refused
        if self.attempts is None and (earlier := refused.get(self._scope.id)) and is_of(earlier, messages):
            is_its_window = window is None or earlier._record in (None, window._record)
            if is_its_window and refused.pop(self._scope.id, None) is earlier:
                self.attempts = [earlier]

    def enter(self) -> None:
        """For an append that stored nothing."""
        for attempt in self._unstored():
            bill(attempt, self._scope)

    def _unstored(self) -> list[Attempt]:
        replies = replies_in(self._messages)
        if self.attempts is not None:
            for attempt, reply in zip(reversed(self.attempts), reversed(replies), strict=False):
                note_reply(attempt, reply)
            return self.attempts
        # A reply is known to be a new one by its window, or else it can be told from an old one by its id.
        paid = replies[:1] if self._window else [reply for reply in replies if reply[-1].response_id]
        return [presumed(self._window, reply) for reply in paid]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            for attempt in self.attempts or ():
                attempt._may_have_row = True
        elif self.attempts or self._window or isinstance(error, (Conflict, NotFound, NotOwner)):
            refused = self._scope.shared.refused
            for attempt in self._unstored():
                bill_quietly(attempt, self._scope)
                if not attempt._is_timed:
                    refused[self._scope.id], attempt.window = attempt, None  # No content may outlast an erasure.
            if len(refused) > _MOST_REFUSED:
                with suppress(KeyError, RuntimeError):  # Another thread may be doing the same.
                    del refused[next(iter(refused))]


def spend(log: Transaction, model: str, usage: Usage | None, *, of: int | str | None) -> None:
    """Enter a request that left no message, or correct the row ``of`` a reply."""
    if usage is not None and not isinstance(usage, Usage):
        raise InvalidArgument(f"usage must be a Usage or None, not a value of type {type(usage).__name__}.")
    reply = checked(Message("assistant", model=arguments.name(model, "model"), usage=usage), 0)
    log.must_exist()
    if of is None:
        requests.enter(log.session, log.head, presumed(None, [reply]))
    else:
        nonce = nonce_at(log.session, log.id, position_on_path(log.session, log.id, of))
        if not requests.correct(log.session, log.id, nonce or 0, reply):
            raise NotFound(f"The ledger of conversation {log.id!r} has no request for this message to correct.")
    log.touch()
