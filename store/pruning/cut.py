"""Choosing where a window starts. This stage sees only numbers."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec


class Cut(msgspec.Struct, frozen=True, gc=False):
    """A place where the tail could begin."""

    position: int
    total: int
    """The log's running total of tokens before it."""
    turn: int | None
    """The position of the user message that opened its turn."""
    cost: int
    """The cost of the tail that begins here."""


def best_first(cuts: list[Cut], room: float, grid: float) -> Iterator[Cut]:
    """Those of ``cuts``, given newest first, that fit in ``room`` and leave something out.

    A tail should begin where the running total crosses a multiple of ``grid``, since such a place stays the same as
    the log grows, and so does the prompt cache. If none of those will do, the grid is halved.
    """
    untried = [(cut, older) for older, cut in pairwise(reversed(cuts)) if cut.cost <= room]
    while untried and grid >= 1:
        yield from (cut for cut, older in untried if cut.total // grid > older.total // grid)
        untried, grid = [(cut, older) for cut, older in untried if cut.total // grid == older.total // grid], grid / 2
    yield from (cut for cut, _ in untried)


def moved_by_slack(cuts: list[Cut], room: float, goal: float) -> Iterator[Cut]:
    """The shortest tail that costs at least ``goal``, and then shorter ones.

    This needs no grid, because the reply's record will keep the cut in place.
    """
    fitting = [cut for cut in cuts[:-1] if cut.cost <= room]
    return reversed(fitting[: sum(cut.cost < goal for cut in fitting) + 1])


def masked_through(total: int, grid: float) -> float:
    """The running total up to which outputs are masked, if those from ``total`` on must be spared.

    Masks move in batches twice as long as the cut's, so that the two often move together.
    """
    return total // (2 * grid) * (2 * grid) if grid else total
