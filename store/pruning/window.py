"""A window, and making one from a log or from messages."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from store.formats.registry import FormatName
from store.model.checking import checked_messages
from store.model.log import ReadyMessages
from store.model.message import Message
from store.model.sent import Edit, SentMessage
from store.model.values import copied
from store.pruning.options import Counter, Options, Pending, Resolve, System, options_of
from store.pruning.pipeline import history_of
from store.pruning.request import written
from store.pruning.steps import ListedLog, Log


@dataclass(frozen=True)
class Window:
    """History that fits a budget. All of it is the caller's to change."""

    request: dict[str, Any] = field(repr=False)
    """The history keys of a request, ready for ``**``."""
    tokens: int
    cut: int
    """The position where the unbroken tail starts; 0 when nothing is left out."""
    edits: list[Edit]
    version: int
    """The version of the conversation that was read: pass it to ``append(expect=...)``."""
    _sent: list[SentMessage] = field(repr=False, compare=False)

    @functools.cached_property
    def messages(self) -> list[Message]:
        """What ``request`` was written from."""
        return [copied(one.message) for one in self._sent]

    @property
    def positions(self) -> list[int | None]:
        """For each of ``messages``, the stored message that it comes from; ``None`` for one that the window added."""
        return [one.position for one in self._sent]

    @property
    def costs(self) -> list[int]:
        """For each of ``messages``, its share of ``tokens``."""
        return [one.cost or 0 for one in self._sent]


def make_window(log: Log, ready: ReadyMessages, options: Options, version: int) -> Window:
    history = history_of(log, ready, options)
    return Window(written(history, options), history.tokens, history.cut, history.edits, version, history.messages)


def spared_by_prune(log: Log, budget: int) -> tuple[list[int], int]:
    """The positions before the cut that a window holds all the same, and the cut."""
    history = history_of(log, ReadyMessages(), options_of(budget, "anda", slack=0))
    positions = chain((row.position for row in log.system), *(step.span for step in history.steps))
    return [position for position in positions if position < history.cut], history.cut


def fit(
    messages: Iterable[Message],
    budget: int | None,
    *,
    format: FormatName = "anda",
    system: System | None = None,
    tools: Sequence[Any] | None = None,
    slack: float = 0.25,
    keep_outputs: int | None = None,
    counter: Counter | None = None,
    pending: Pending | None = None,
    resolve: Resolve | None = None,
) -> Window:
    """The window that a conversation of ``messages`` would give, with no database."""
    options = options_of(budget, format, system, tools, slack, keep_outputs, counter, pending, resolve)
    return make_window(ListedLog(checked_messages(messages)), ReadyMessages(), options, 0)
