"""Which conversations an export holds."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from store.database import conversations, families, scanning
from store.database.dialect import Mode
from store.database.session import Session
from store.errors import InvalidArgument
from store.model.json import plain
from store.model.results import ConversationInfo, as_microseconds
from store.repository import arguments
from store.repository.children import with_call
from store.repository.scope import Scope, Shared

_PAGE = 500


class Choice(msgspec.Struct, frozen=True):
    """``None`` matches everything. A child goes where its parent goes, unless ``ids`` names it."""

    owner: str | None
    ids: list[str] | None
    since: int | None
    until: int | None
    metadata: dict[str, Any] | None
    children: bool

    def is_everything(self) -> bool:
        """Of its owner, if it has one."""
        return self.ids is None and self.since is None and self.until is None and not self.metadata


def choice_of(owner: Any, ids: Any, since: Any, until: Any, metadata: Any, children: Any) -> Choice:
    if ids is not None and (isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable)):
        raise InvalidArgument(f"ids must be a list of conversations' ids, not a value of type {type(ids).__name__}.")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
    return Choice(
        arguments.owner_of(owner),
        None if ids is None else list(dict.fromkeys(arguments.name(id, "The conversation id") for id in ids)),
        None if since is None else arguments.moment(since, "since"),
        None if until is None else arguments.moment(until, "until"),
        plain(metadata, "metadata")[0],
        arguments.flag(children, "children"),
    )


def chosen(shared: Shared, choice: Choice) -> Generator[tuple[Session, list[ConversationInfo]], None, None]:
    """Each family, parents first, with the snapshot in which it was chosen. Close this to end the last snapshot."""
    for id in _candidates(shared, choice):
        with shared.database.session(Mode.SNAPSHOT) as session:
            if family := _family(session, id, choice):
                yield session, family


def _candidates(shared: Shared, choice: Choice) -> Iterator[str]:
    database = shared.database
    if choice.ids is not None:
        # All are checked before the first is written, since a stream cannot be taken back.
        with database.session() as session:
            for id in choice.ids:
                Scope(shared, id, choice.owner, False).permitted(conversations.head(session, id))
            named = set(choice.ids)
            ids = [id for id in choice.ids if not (choice.children and named.intersection(_ancestors(session, id)))]
        yield from ids
    elif choice.owner is not None:
        with database.session() as session:
            ids = scanning.owned_ids(session, choice.owner)
        yield from ids
    else:
        ids = [""]
        while ids:
            with database.session() as session:
                ids = conversations.ids(session, ids[-1], _PAGE)
            yield from ids


def _ancestors(session: Session, id: str) -> list[str]:
    line = [id]
    while (info := conversations.info(session, line[-1])) and info.parent and info.parent not in line:
        line.append(info.parent)
    return line[1:]


def _family(session: Session, id: str, choice: Choice) -> list[ConversationInfo]:
    head, info = conversations.head(session, id), conversations.info(session, id)
    if head is None or info is None or choice.owner not in (None, info.owner):
        return []
    if choice.ids is None and info.parent is not None:
        parent = conversations.head(session, info.parent)
        if parent is not None and parent.owner == info.owner:
            return []
    has = info.metadata or {}
    if any(key not in has or has[key] != value for key, value in (choice.metadata or {}).items()):
        return []
    below = (conversations.info(session, one.id) for one in families.family_of(session, head)[1:])
    family = [with_call(session, one) for one in (info, *below) if one and one.owner == info.owner]
    changed = max(as_microseconds(one.updated_at) for one in family if one.updated_at)
    if (choice.since is not None and changed < choice.since) or (choice.until is not None and changed >= choice.until):
        return []
    return family if choice.children else family[:1]
