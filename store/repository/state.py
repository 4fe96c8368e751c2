"""What a framework or a host keeps beside the messages."""

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from store.database import conversations
from store.database.dialect import Mode
from store.database.session import Session
from store.database.state import Stored, Values
from store.errors import InvalidArgument, InvalidMessage, LimitExceeded
from store.model.json import MAX_PART_BYTES, dumps, escaped_size, plain, too_large, utf8_size
from store.repository import arguments
from store.repository.scope import Scope, Shared

StateChanges: TypeAlias = Mapping[str, Mapping[str, Any]]
"""For each namespace, the values to put under its keys."""
Change: TypeAlias = tuple[str, str, Stored]

_MOST_NAME_BYTES = 1_500  # With the longest id, that is what an entry of a PostgreSQL index can hold.


def _text(value: Any, what: str) -> str:
    """Like a name, but it may be empty."""
    return arguments.text(value, what) and arguments.name(value, what)


def _place(namespace: Any, key: Any) -> tuple[str, str]:
    place = _text(namespace, "namespace"), _text(key, "key")
    if sum(map(utf8_size, place)) > _MOST_NAME_BYTES:
        raise LimitExceeded(f"A namespace and its key may have {_MOST_NAME_BYTES:,} bytes together. Use their hashes.")
    return place


def _stored(value: Any) -> Stored:
    what = "The state's value"
    if isinstance(value, (bytes, bytearray, memoryview)):
        if len(data := bytes(value)) > MAX_PART_BYTES:
            raise too_large(what)
        return None, data
    try:
        form = plain(value, what)[0]
    except InvalidMessage as error:
        raise InvalidArgument(str(error)) from error
    if isinstance(form, str) and escaped_size(form) > MAX_PART_BYTES:
        raise too_large(what)
    return dumps(form), None


def changes_of(state: StateChanges | None) -> list[Change]:
    """What ``append(state=...)`` was given, checked and encoded."""
    if state is None:
        return []
    if not isinstance(state, Mapping) or not all(isinstance(values, Mapping) for values in state.values()):
        raise InvalidArgument("state must be a dict of dicts: {namespace: {key: value}}.")
    return [
        (*_place(namespace, key), _stored(value))
        for namespace, values in state.items()
        for key, value in values.items()
    ]


def write(scope: Scope, session: Session, changes: list[Change], *, alone: bool) -> None:
    """Within an append. ``alone`` says that it wrote no messages, so the conversation may not exist yet."""
    if alone:
        scope.touch(session, scope.lock_or_create(session))
    Values(session, scope.id).put_all(changes)


class State:
    """JSON values or bytes, each under a namespace and a key. They belong to a conversation or to an owner."""

    def __init__(self, shared: Shared, holder: Scope | str) -> None:
        self._shared, self._holder = shared, holder

    def get(self, namespace: str, key: str, default: Any = None) -> Any:
        """The value, or ``default`` if there is none."""
        place = _place(namespace, key)
        with self._reading() as values:
            return values.get(*place, default) if values else default

    def put(self, namespace: str, key: str, value: Any, *, if_absent: bool = False) -> bool:
        """Set the value, and say whether that was done. With ``if_absent``, a value that is there stays."""
        change = *_place(namespace, key), _stored(value)
        with self._shared.writing() as session:
            if isinstance(scope := self._holder, str):
                return Values(session, scope, of_owner=True).put(*change, bool(if_absent))
            head = scope.lock_or_create(session)
            if written := Values(session, scope.id).put(*change, bool(if_absent)):
                scope.touch(session, head)
            return written

    def list(
        self,
        namespace: str,
        *,
        prefix: str = "",
        after: str | None = None,
        limit: int | None = None,
        reverse: bool = False,
    ) -> builtins.list[tuple[str, Any]]:
        """The keys that begin with ``prefix``, in order, each with its value. ``after`` is the last page's last key."""
        bounds = _text(prefix, "prefix"), None if after is None else _text(after, "after")
        namespace, limit = _text(namespace, "namespace"), arguments.count(limit, "limit")
        with self._reading() as values:
            return values.items(namespace, *bounds, limit, bool(reverse)) if values else []

    def namespaces(self) -> builtins.list[str]:
        """Those that hold a value, in order."""
        with self._reading() as values:
            return values.namespaces() if values else []

    def delete(self, namespace: str, key: str) -> bool:
        """Remove the value, and say whether there was one."""
        place = _place(namespace, key)
        with self._shared.writing() as session:
            if isinstance(scope := self._holder, str):
                return Values(session, scope, of_owner=True).delete(*place)
            if (head := scope.lock(session)) is None or not Values(session, scope.id).delete(*place):
                return False
            scope.touch(session, head)
            return True

    @contextmanager
    def _reading(self) -> Iterator[Values | None]:
        if isinstance(scope := self._holder, str):
            with self._shared.database.session() as session:
                yield Values(session, scope, of_owner=True)
            return
        # In one snapshot, so that the id cannot pass to another owner between the check and the read.
        with self._shared.database.session(Mode.SNAPSHOT) as session:
            yield Values(session, scope.id) if scope.permitted(conversations.head(session, scope.id)) else None
