"""Joining the steps that a provider's links hold together, such as a program and the calls that it made."""

from collections import deque
from collections.abc import Iterable, Iterator

from store.formats.registry import writable
from store.formats.rules import Links
from store.model.message import Message
from store.model.parts import AnyPart
from store.model.steps import Row, steps_backwards

FARTHEST_LINK = 1_000
"""In messages. Without a bound, one link to a missing part would make every window read the whole log."""


def links_in(message: Message) -> list[Links]:
    """The links of a message's parts. They depend only on its origin, so a log has the same steps in every format."""
    origin = writable.get(message.origin or "")
    parts = [part for part in message.content if part.extra is not None or type(part) is AnyPart]
    return list(map(origin.rules.links, parts)) if origin else []


def linked_steps(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """As `steps_backwards`, but a step reaches back to whatever its parts need."""
    steps, looked_at = steps_backwards(rows), deque[list[Row]]()

    def older() -> list[Row] | None:
        return looked_at.popleft() if looked_at else next(steps, None)

    while step := older():
        group, needed = [step], _needed(step, set())
        while needed and _may_reach_past(group) and (before := older()):
            group.append(before)
            # Stop at the step that has the last needed part, and ignore what that step needs in turn. Otherwise a run
            # of programs would become one huge step.
            if needed - {links.name for row in before for links in links_in(row.message)}:
                needed = _needed(before, needed)
            else:
                needed = set()
        if needed:  # The link is broken, and the format's rules will mend the request.
            looked_at.extendleft(reversed(group[1:]))
            group = [step]
        yield [row for one in reversed(group) for row in one]


def _needed(step: list[Row], by_later_steps: set[str]) -> set[str]:
    needed = set(by_later_steps)
    for row in reversed(step):
        for links in reversed(links_in(row.message)):
            needed.discard(links.name or "")
            needed.update(links.needs)
    return needed


def _may_reach_past(group: list[list[Row]]) -> bool:
    first = group[-1][0]
    return first.compaction != first.position and group[0][-1].position - first.position < FARTHEST_LINK
