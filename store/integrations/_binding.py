"""What the integrations share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from msgspec import UnsetType

from store.errors import BudgetTooSmall, InvalidArgument
from store.formats import write
from store.model.window import Window
from store.pruning.options import Counter, System, options_of
from store.repository import arguments
from store.repository.asynchronous import AsyncConversation, AsyncStore
from store.repository.conversation import Conversation
from store.repository.store import Store

Name = str | Callable[[Any], str] | None
"""Text, or a function that finds it in the framework's context of a run."""
Owner = str | Callable[[Any], str] | UnsetType
"""As `Name`. Only leaving it out means everyone: ``None`` is refused, since that is how a missing user id looks."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"This integration needs transcript-store's {extra} extra. Install that.") from error


class Binding:
    """A store of either kind, whose conversations may be used, and how its windows are cut."""

    def __init__(
        self,
        db: Store | AsyncStore,
        format: str,
        owner: Owner,
        budget: int | None,
        keep_outputs: int | None,
        counter: Counter | None,
    ) -> None:
        if not isinstance(db, (Store, AsyncStore)):
            raise InvalidArgument(f"db must be a Store or an AsyncStore, not a value of type {type(db).__name__}.")
        self._db = db if isinstance(db, AsyncStore) else AsyncStore._around(db)
        if not callable(owner):
            arguments.owner_of(owner)
        self._owner = owner
        self.budget = budget
        self.options: dict[str, Any] = {"format": format, "keep_outputs": keep_outputs, "counter": counter}
        options_of(budget, **self.options)

    def handle(self, id: Name, context: Any = None) -> AsyncConversation:
        whose = arguments.name(self._owner(context), "The run's owner") if callable(self._owner) else self._owner
        return self._db.conversation(id(context) if callable(id) else id or "", owner=whose)

    def window(self, chat: Conversation, beside: list[Any], system: System | None = None) -> Window:
        """``beside`` is what the framework itself adds to the request, and the budget must also hold."""
        return chat.window(self.budget, system=system, tools=list(filter(None, beside)), **self.options)

    def history(self, chat: Conversation) -> dict[str, Any]:
        """The request that a run's new input will follow."""
        try:
            return self.window(chat, []).request
        except BudgetTooSmall as error:  # The new input will push out what is too large.
            messages = chat.window(error.needed, **self.options).messages
            return write(self.options["format"], takewhile(lambda message: message.role == "system", messages))


def not_stored(value: Any) -> str:
    """Stands for an object that a tool attached for the application, so that saving cannot fail after it has acted."""
    return f"[{type(value).__name__}, not stored]"
