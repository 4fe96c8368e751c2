"""What a caller asks of a window, checked once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from store.errors import InvalidArgument
from store.formats.base import Format, Piece
from store.formats.registry import writer
from store.model.estimate import message_tokens
from store.model.message import Message
from store.model.parts import Part, Resource, ToolCall
from store.model.values import dumps, is_strict, loads, plain, strict

System = str | Message | Sequence[Message]
Counter = Callable[[Message], int]
Pending = Callable[[ToolCall], str | None]
Resolve = Callable[[Resource], Part | str | None]


class Options(msgspec.Struct, frozen=True):
    budget: int | None
    format: Format
    system: System | None = None
    tools: str | None = None
    """Their definitions, as JSON."""
    slack: float = 0.25
    keep_outputs: int | None = None
    counter: Counter | None = None
    pending: Pending | None = None
    resolve: Resolve | None = None

    @classmethod
    def of(
        cls, budget: int | None, format: str, system: Any = None, tools: Any = None, *others: Any, **named: Any
    ) -> "Options":
        if tools is not None and not isinstance(tools, (list, tuple)):
            raise InvalidArgument("tools must be a list of tool definitions.")
        target = writer(format)
        options = cls(budget, target, system, _tools_json(tools, target) if tools else None, *others, **named)
        for name in ("budget", "keep_outputs"):
            value = getattr(options, name)
            if value is not None and (type(value) is not int or value < 0):
                raise InvalidArgument(f"{name} must be a whole number, not negative, or None; it is {value!r}.")
        if not isinstance(options.slack, (int, float)) or not 0 <= options.slack <= 1:
            raise InvalidArgument(f"slack is a share of the budget, from 0 to 1; it is {options.slack!r}.")
        for name in ("counter", "pending", "resolve"):
            if getattr(options, name) is not None and not callable(getattr(options, name)):
                raise InvalidArgument(f"{name} must be a function, or None.")
        return options

    @property
    def repeatable(self) -> bool:
        """Whether the same rows always give the same result, which a caller's function need not."""
        return self.counter is None and self.pending is None and self.resolve is None

    def cost(self, message: Message, neutral: int | None = None) -> int:
        if self.counter is None:
            return message_tokens(message, self.format.name, neutral)
        count = self.counter(message)
        if not isinstance(count, (int, float)) or not 0 <= count < math.inf:
            raise InvalidArgument("counter must return a number of tokens, not negative, for each message.")
        return math.ceil(count)

    def total(self, pieces: list[Piece]) -> int:
        total = 0
        for piece in pieces:
            if piece.cost is None:
                piece.cost = self.cost(piece.message, piece.neutral)
            total += piece.cost
        return total


def _tools_json(tools: Sequence[Any], format: Format) -> str:
    given = [format.as_json(tool) for tool in tools]
    try:
        return _strict_json(dumps(given))
    except TypeError:
        return _strict_json(dumps(plain(given, "tools")[0]))


@functools.lru_cache(32)
def _strict_json(text: str) -> str:
    return text if is_strict(value := loads(text)) else dumps(strict(value))
