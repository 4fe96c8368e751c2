"""A history that the caller has changed, as by masking a secret, in the place of the stored one.

Where it must be summarised or searched, it is put in a store in memory, so that those work on it as on any other.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing

from msgspec.structs import replace

from store.database.encoding import encoded_messages
from store.database.engine import Database
from store.formats.registry import RECALL
from store.log.state import State
from store.log.transaction import Scope, Shared
from store.loop import recall, send
from store.loop.errands import Errands, InStore
from store.loop.history import summary_of
from store.model.message import Message
from store.model.parts import Part
from store.model.steps import Summary
from store.model.validation import checked_messages
from store.model.window import Window
from store.window.fit import fit
from store.window.policy import Policy, checked_policy

_SUMMARIES = "summaries-of-views"


class _InMemory:
    """Its summary is kept in the state of the stored conversation, and holds while the history begins as it did."""

    def __init__(self, messages: Sequence[Message], stored: Scope) -> None:
        self._messages, self._state = messages, State(stored.database, stored)
        valid = (kept for _, kept in self._state.list(_SUMMARIES) if kept["digest"] == self._digest(kept["through"]))
        newest = max(valid, key=lambda kept: kept["through"], default=None)
        self._had = Summary(newest["text"], newest["through"]) if newest else None
        self.scope = Scope(Shared(Database(":memory:")), stored.id, stored.its_owner or stored.owner)
        self.scope.database.open(migrate=True)
        with self.scope.transaction(create=True) as log:
            log.add(encoded_messages(log.id, [replace(message, id=None) for message in messages]), attempts=[])
            if self._had:
                log.add_summary(self._had)

    def _digest(self, through: int) -> str:
        said = [(message.role, message.content) for message in self._messages[: through + 1]]
        return hashlib.sha256(ascii(said).encode()).hexdigest()

    def close(self) -> None:
        with closing(self.scope.database):
            summary = summary_of(self.scope)
        if summary and summary != self._had:
            digest = self._digest(summary.through)
            self._state.put(_SUMMARIES, digest, {"text": summary.text, "through": summary.through, "digest": digest})
            if self._had:
                self._state.delete(_SUMMARIES, self._digest(self._had.through))


def prepared(policy: Policy, changed: Iterable[Message] | None) -> Errands[Window]:
    """The window of a ``changed`` history has no record, since the stored one could not make it again."""
    if changed is None:
        return (yield from send.prepared(policy))
    messages = list(changed)
    window: Window = yield InStore(lambda _: fit(messages, checked_policy(policy)))
    if not (policy.summarizer and window.cut):
        return window
    memory: _InMemory = yield InStore(lambda stored: _InMemory(checked_messages(messages), stored))
    closed = InStore(lambda _: memory.close(), writes=True)
    try:
        window = yield from send.prepared(policy, memory.scope)
    except GeneratorExit:
        raise
    except BaseException:
        yield closed  # The summaries that were paid for are kept.
        raise
    yield closed
    return window._with(version=0, _conversation_id=None, _previous=None)


def recalled(scope: Scope, name: str, arguments: object, changed: Iterable[Message] | None) -> str | list[Part]:
    if changed is None or name != RECALL:
        return recall.answer(scope, name, arguments)
    with closing(_InMemory(checked_messages(changed), scope)) as memory:
        return recall.answer(memory.scope, name, arguments)
