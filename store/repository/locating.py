"""What a caller's ``where`` names: a position on the current path, or the id of a message on any branch."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from store.database import conversations, locating
from store.database.conversations import Head
from store.database.dialect import Mode
from store.database.entries import Rewritten
from store.database.locating import Location
from store.database.records import Encoded
from store.database.session import Session
from store.errors import Conflict, InvalidArgument, NotFound
from store.repository import arguments
from store.repository.scope import Scope

T = TypeVar("T")


def locate(scope: Scope, session: Session, head: Head | None, where: int | str) -> tuple[Head, Location]:
    """Raises `NotFound` unless there is such a message, so the ``head`` that it hands back is never ``None``."""
    if isinstance(where, str):
        found = locating.with_id(session, scope.id, arguments.name(where, "The message's id"))
        named = f"with the id {where!r}"
    elif type(where) is int:
        position = min(arguments.number(where, "The position"), arguments.LAST_POSITION)
        found, named = locating.at_position(session, scope.id, position), f"at position {position}"
    else:
        raise InvalidArgument(f"Name a message by its position or its id, not by a {type(where).__name__}.")
    if head is None:
        raise scope.not_found()
    if found is None:
        raise NotFound(f"Conversation {scope.id!r} has no message {named}. Take one from entries().")
    return head, found


def position_on_the_path(scope: Scope, session: Session, head: Head | None, where: int | str) -> tuple[Head, int]:
    head, found = locate(scope, session, head, where)
    if found.branch:
        raise NotFound(f"The message {where!r} is on a branch that was set aside. Switch to it first.")
    return head, found.position


def in_one_state(scope: Scope, read: Callable[[Session, Head | None], T]) -> T:
    """What ``read`` gives, all from one state of the conversation."""
    while True:
        with scope.shared.database.session(Mode.SNAPSHOT) as session:
            head = scope.permitted(conversations.head(session, scope.id))
            # A host's transaction need not be a snapshot, so a message can go between two statements.
            with suppress(Rewritten):
                return read(session, head)


def taken_id(session: Session, conversation: str, given: list[Encoded]) -> str | None:
    """An id that ``given`` cannot have on the current path."""
    ids: dict[str, None] = {}
    for one in given:
        if (id := one.record.id) is not None:
            if id in ids:
                return id
            ids[id] = None
    return locating.first_taken(session, conversation, list(ids))


def refuse_taken_ids(session: Session, conversation: str, given: list[Encoded]) -> None:
    if (id := taken_id(session, conversation, given)) is not None:
        raise Conflict(
            f"Two messages of conversation {conversation!r} would have the id {id!r}, so nothing was changed. "
            "Give each message an id of its own."
        )
