"""Making a window from a log, or from messages that are in no database."""

from collections.abc import Iterable, Sequence
from typing import Any

from store.formats.converting import request_of
from store.formats.registry import FormatName
from store.model.checking import checked_messages
from store.model.log import Log, ReadyMessages
from store.model.message import Message
from store.model.window import Window
from store.pruning.options import Counter, Options, Pending, Resolve, System, options_of
from store.pruning.pipeline import history_of
from store.pruning.steps import ListedLog


def make_window(log: Log, ready: ReadyMessages, options: Options, version: int) -> Window:
    history = history_of(log, ready, options)
    request = request_of([one.message for one in history.messages], options.format.codec)
    request |= {"tools": options.tools} if options.tools else {}
    return Window(request, history.tokens, history.cut, history.edits, version, history.messages)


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
