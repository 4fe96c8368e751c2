"""Checks on what callers pass, before any of it reaches the database."""

from datetime import datetime
from typing import Any, cast, get_args

from store.errors import InvalidArgument, LimitExceeded
from store.model.json import is_storable
from store.model.results import (
    ConversationInfo,
    ListName,
    Request,
    SearchHit,
    Status,
    ToolExchange,
    as_microseconds,
    read_cursor,
)

LONGEST_NAME = 256
END = 2**31 - 1
"""A position after every message, and the largest count that both databases take."""


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be text, not a value of type {type(value).__name__}.")
    return str.__str__(value)


def name(value: Any, what: str) -> str:
    """A conversation's id, an owner or a key."""
    checked = text(value, what)
    if len(checked) > LONGEST_NAME:
        raise LimitExceeded(f"{what} has {len(checked):,} characters, and the limit is {LONGEST_NAME}. Use its hash.")
    if not checked or not is_storable(checked):
        raise InvalidArgument(f"{what} must not be empty, nor hold NUL or half a character.")
    return checked


def number(value: Any, what: str) -> int:
    if type(value) is not int or value < 0:
        shown = value if type(value) is int and value > -(2**63) else f"of type {type(value).__name__}"
        raise InvalidArgument(f"{what} must be a whole number, not negative; it is {shown}.")
    return value


def flag(value: Any, what: str) -> bool:
    if type(value) is not bool:
        raise InvalidArgument(f"{what} must be True or False, not a value of type {type(value).__name__}.")
    return value


def count(value: Any, what: str) -> int | None:
    """A position or a limit that may be left out, no larger than both databases take."""
    return None if value is None else min(number(value, what), END)


def moment(value: Any, what: str) -> int:
    if not isinstance(value, datetime):
        raise InvalidArgument(f"{what} must be a datetime, not a value of type {type(value).__name__}.")
    return as_microseconds(value)


def page_start(
    after: Any,
    kind: type[ConversationInfo | ToolExchange | SearchHit | Request],
    list_name: ListName,
    owner: str | None,
) -> Any:
    """Where the page before ended, from its last item or that item's cursor; ``None`` for the first page."""
    if after is None:
        return None
    if isinstance(after, str):
        return read_cursor(after, list_name, owner)
    if not isinstance(after, kind) or (isinstance(after, ConversationInfo) and after.updated_at is None):
        raise InvalidArgument(f"after must be the last {kind.__name__} of the page before, or its cursor.")
    return read_cursor(after.cursor, list_name, None)


def status(value: Any) -> Status:
    for known in get_args(Status):
        if known == value:
            return cast(Status, known)
    raise InvalidArgument(f"status must be one of {', '.join(get_args(Status))}; it is {value!r}.")
