"""Every error that the package raises. No message quotes conversation content or a password."""

from collections.abc import Sequence
from typing import Any


class StoreError(Exception):
    """The base of all our errors."""

    response: Any = None
    """The model's response, if `Conversation.send` got one and could not store it. From `run_tools`, an output."""
    outputs: Sequence[Any] = ()
    """Every `ToolOutput` that `Conversation.run_tools` got and could not store."""

    def __init__(self, reason: str, *, argument: str | None = None, advice: str | None = None) -> None:
        super().__init__(f"{reason} {advice}" if advice else reason)
        self.argument = argument
        """The name of the argument that would put things right, for a caller who words its own advice."""
        self.advice = advice
        """What to do about that argument, in the words of the Python API."""

    @property
    def reason(self) -> str:
        """The message without its `advice`."""
        return str(self).removesuffix(f" {self.advice}") if self.advice else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling passes the message to __init__, which in a subclass may take other arguments.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class NotFound(StoreError):
    """The conversation, or what was asked of it, does not exist."""


class NotOwner(StoreError):
    """The conversation belongs to someone else."""


class Conflict(StoreError):
    """Another writer came first, or a key was used again with other messages."""


class InvalidArgument(StoreError, ValueError):
    """An argument has a value that is not allowed."""


class InvalidMessage(StoreError, ValueError):
    """A message cannot be read or stored."""

    def __init__(self, reason: str, *, index: int | None = None) -> None:
        super().__init__(reason)
        self.index = index
        """Which item of a list could not be read in its format, counted from 0."""


class LimitExceeded(StoreError, ValueError):
    """A value is larger or deeper than the store takes."""


class DatabaseError(StoreError):
    """The database cannot be reached, written or understood. The driver's error is the cause."""


class SchemaMissing(DatabaseError):
    """There is no store here yet, and ``migrate=False`` forbids making one."""


class ToolError(StoreError):
    """Raise it in a tool's function, and its text becomes the error that the model reads."""


class ErasureWarning(UserWarning):
    """`erase` or `redact` changed the rows, but could not remove the old bytes from the SQLite file."""


class BudgetTooSmall(StoreError):
    """What a window must keep does not fit, even when shortened."""

    def __init__(self, budget: int, needed: int, has_pins: bool = False) -> None:
        pins = "the pinned messages, " if has_pins else ""
        super().__init__(
            f"A budget of {budget} tokens cannot hold the system prompt, the tools, {pins}the user's message and the "
            f"newest step, even when shortened. Use a budget of {needed} or more."
        )
        self.budget = budget
        self.needed = needed
