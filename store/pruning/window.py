"""A window, and making one from a log or from messages."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from msgspec.json import decode

from store.formats.base import Edit, Piece
from store.formats.registry import as_messages, count_apart
from store.model.checking import checked
from store.model.log import Log, Row, Summary, placed
from store.model.message import Message
from store.model.values import copied
from store.pruning.cut import Cutter
from store.pruning.history import History, Memo
from store.pruning.limits import packed
from store.pruning.options import Counter, Options, Pending, Resolve, System

NO_MEMO = Memo()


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
    _pieces: list[Piece] = field(repr=False, compare=False)

    @functools.cached_property
    def messages(self) -> list[Message]:
        """What ``request`` was written from."""
        return [copied(piece.message) for piece in self._pieces]

    @property
    def positions(self) -> list[int | None]:
        """For each of ``messages``, the stored message that it comes from; ``None`` for one that the window added."""
        return [piece.position for piece in self._pieces]

    @property
    def costs(self) -> list[int]:
        """For each of ``messages``, its share of ``tokens``."""
        return [piece.cost or 0 for piece in self._pieces]


def make_window(log: Log, options: Options, memo: Memo = NO_MEMO) -> tuple[Window, Memo]:
    # A system prompt given as messages can be changed in place, so it cannot be told from the last one.
    asked = (options, log.summary) if isinstance(options.system, str | None) else object()
    chosen, format = memo.chosen, options.format
    if chosen is None or memo.end != log.end or memo.asked != asked:
        history = History(log, options, memo)
        chosen = Cutter(history, options).select()
        memo = history.memo(asked, chosen)
    apart = count_apart((piece.message for piece in chosen.pieces), format)
    # Decoding is the quickest way to a request that shares nothing with the pieces.
    entries = decode(
        b"[%b]" % b",".join(filter(None, [piece.packed or packed(piece, format) for piece in chosen.pieces[apart:]]))
    )
    request = format.write_request([copied(piece.message) for piece in chosen.pieces[:apart]], entries)
    if options.tools:
        request["tools"] = decode(options.tools)
    return Window(request, chosen.tokens, chosen.cut, list(chosen.edits), log.version, chosen.pieces), memo


def kept(log: Log, budget: int) -> tuple[list[int], int]:
    """What a prune spares: some positions before the cut, and the cut."""
    options = Options.of(budget, "anda", slack=0)
    chosen = Cutter(History(log, options, NO_MEMO), options).select()
    return chosen.ahead, chosen.cut


def fit(
    messages: Iterable[Message],
    budget: int | None,
    *,
    format: str = "anda",
    system: System | None = None,
    tools: Sequence[Any] | None = None,
    slack: float = 0.25,
    keep_outputs: int | None = None,
    counter: Counter | None = None,
    pending: Pending | None = None,
    resolve: Resolve | None = None,
) -> Window:
    """The window that a conversation of ``messages`` would give, with no database."""
    options = Options.of(budget, format, system, tools, slack, keep_outputs, counter, pending, resolve)
    rows = placed(checked(message, number) for number, message in enumerate(as_messages(messages)))
    for row in rows:
        row.strict = False
    return make_window(_Listed(rows), options)[0]


class _Listed:
    version = 0
    summary: Summary | None = None

    def __init__(self, rows: list[Row]) -> None:
        self._rows, self.end = rows, len(rows)

    def opening(self) -> list[Row]:
        return self._rows[: len(list(takewhile(lambda row: row.message.role == "system", self._rows))) + 1]

    def backwards(self, start: int = 0, stop: int | None = None) -> Iterator[Row]:
        return reversed(self._rows[start:stop])

    def row(self, position: int) -> Row | None:
        return self._rows[position]
