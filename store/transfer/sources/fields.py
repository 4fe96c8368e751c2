"""What the readers of all kinds share."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from store.formats.content import parse_arguments
from store.formats.extras import Json, objects
from store.transfer.transcript import Transcript, Unreadable

_FIRST_SECOND, _LAST_SECOND = 10**8, 10**10
"""From 1973 to 2286. A smaller number is a duration, and a larger one counts a smaller unit."""


def time_of(value: Any) -> int | None:
    """Unix milliseconds, from ISO 8601 or from Unix time in any unit. A time with no zone is taken as UTC."""
    try:
        if isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            moment = datetime.fromisoformat(value)
            value = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    units = (seconds / unit for unit in (1, 1e3, 1e6, 1e9))
    return next((round(one * 1000) for one in units if _FIRST_SECOND < one < _LAST_SECOND), None)


def other_keys(record: Json, *taken: str) -> Json:
    """The keys to keep as metadata: those that have a value and are not stored elsewhere."""
    return {key: value for key, value in record.items() if key not in taken and value not in (None, "", [], {})}


def listed(value: Any, what: str) -> list[Json]:
    """A list of objects, which may be missing, or be given as JSON text."""
    value = parse_arguments(value) if isinstance(value, str) and value else value or []
    if not isinstance(value, list) or len(objects(value)) < len(value):
        raise Unreadable(f"its {what} must be a list of objects.")
    return value


def text_of(value: Any, what: str) -> str:
    """Text, which may be missing."""
    if value is not None and not isinstance(value, str):
        raise Unreadable(f"its {what} must be text.")
    return value or ""


def grow(into: Transcript, parents: dict[str, str | None], current: str | None, add: Callable[[str], object]) -> None:
    """Fill a tree from a file's records, given oldest first with their parents' keys.

    ``add`` is called for each, with the leaf at its parent, and adds any number of messages.
    """
    children: dict[str | None, list[str]] = defaultdict(list)
    for key, parent in parents.items():
        children[parent if parent in parents else None].append(key)
    ends: dict[str | None, int | None] = {}
    waiting = children[None][::-1]
    while waiting:
        key = waiting.pop()
        into.leaf = ends.get(parents[key])
        add(key)
        ends[key] = into.leaf
        waiting += children[key][::-1]
    if len(ends) < len(parents):
        raise Unreadable("its messages name each other as parents in a circle.")
    into.leaf = ends.get(current)
