"""Forking a conversation."""

from msgspec.structs import replace

from store.database import conversations, editing
from store.errors import Conflict
from store.repository import arguments
from store.repository.scope import Scope


def fork(scope: Scope, new_id: str, stop: int | None, expect: int | None) -> Scope:
    stop = arguments.count(stop, "stop")
    copy = replace(scope, id=arguments.name(new_id, "The conversation id"))
    with scope.shared.writing() as session:
        if (source := scope.lock(session, expect)) is None:
            raise scope.not_found()
        if (empty := conversations.create(session, copy.id, source.owner)) is None:
            copy.permitted(conversations.head(session, copy.id))
            raise Conflict(f"There is already a conversation {copy.id!r}, so nothing was forked. Use a new id.")
        stop = source.next_position if stop is None else min(stop, source.next_position)
        editing.copy(session, source, copy.id, stop)
        count, tokens = editing.amount(session, copy.id, 0, stop)
        head = empty.changed(version=1, message_count=count, tokens=tokens, next_position=stop)
        conversations.advance(session, empty, head)
    return copy
