"""Where a request's cache marks go, for a provider that caches only up to the blocks that are marked."""

import msgspec

MOST_MARKS = 4
_LOOK_BACK = 18
"""A mark finds an earlier request's entry within about 20 blocks."""
LONG_LIFE = "1h"


class Layout(msgspec.Struct, frozen=True):
    """A request as a row of blocks, numbered in the order in which the provider reads them."""

    marks: dict[int, bool]
    """The blocks that have a mark already, and whether that is one for an hour."""
    history_start: int
    """The first block after the tools and the system prompt."""
    prompt_end: int | None
    """The last block before that which can take a mark."""
    end: int | None
    previous_end: int | None
    """The last block of the previous request, which is the one that the newest reply answered."""


def marks_for(layout: Layout) -> tuple[dict[int, bool], list[int]]:
    """The marks to add, each with whether it must last an hour, and the old marks to take off to make room."""
    needed = [] if layout.end is None else [layout.end]
    if needed and layout.previous_end is not None and needed[0] - layout.previous_end > _LOOK_BACK:
        needed.append(layout.previous_end)
    new = [block for block in needed if block not in layout.marks]
    # Without the newest marks nothing new is cached, so the oldest ones in the history make way for them.
    spare = sorted(block for block in layout.marks if block >= layout.history_start and block not in needed)
    removed = spare[: max(0, len(layout.marks) + len(new) - MOST_MARKS)]
    kept = {block: is_long for block, is_long in layout.marks.items() if block not in removed}
    new += [] if layout.prompt_end is None or layout.prompt_end in kept else [layout.prompt_end]
    # A mark for an hour may not follow a shorter one.
    last_long = max((block for block, is_long in kept.items() if is_long), default=None)
    return {
        block: last_long is not None and block < last_long for block in new[: max(0, MOST_MARKS - len(kept))]
    }, removed
