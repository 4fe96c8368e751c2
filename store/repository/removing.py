"""Taking messages and conversations away."""

import warnings
from collections.abc import Callable

from msgspec.structs import replace

from store.database import branches, conversations, editing, families, reading, search_index, sqlite
from store.database.conversations import Head
from store.database.session import Session
from store.errors import ErasureWarning
from store.loop.history import spared
from store.model.message import Message
from store.repository.integrity import Inspection
from store.repository.interrupting import lock_and_interrupt
from store.repository.scope import Scope, Shared
from store.window.policy import Policy

_BATCH = 100


def _less(head: Head, count: int, tokens: int) -> Head:
    return head.rewritten(
        version=head.version + 1, message_count=head.message_count - count, tokens=head.tokens - tokens
    )


def cut_off(session: Session, head: Head, stop: int, keep: bool = False) -> Head:
    """Remove everything from ``stop`` on, or ``keep`` it as a branch. The caller stores the head that this returns."""
    editing.reopen_calls(session, head, stop, head.id)
    if keep:
        gone = _set_aside(session, head, stop)
    else:
        branches.remove_below(session, head.id, branches.parents_in(session, head.id, 0, stop, head.next_position))
        gone = editing.remove_range(session, head.id, stop, head.next_position)
    editing.drop_summaries(session, head.id, stop)
    return replace(_less(head, *gone), next_position=stop)


def _set_aside(session: Session, head: Head, start: int) -> tuple[int, int]:
    """Returns how many messages and tokens left the current path."""
    amount = editing.amount(session, head.id, start, head.next_position)
    if (first := branches.position_after(session, head.id, 0, start - 1)) is not None:
        parent = branches.message_before(session, head.id, 0, first)
        branches.move(session, head.id, 0, branches.hang(session, head.id, parent, first, head.version), first)
    return amount


def _prune_range(session: Session, id: str, start: int, stop: int) -> tuple[int, int]:
    """The alternatives to a pruned message go with it, since no position would lead to them any more."""
    first = branches.position_after(session, id, 0, start - 1)
    if first is not None and first < stop:
        before = branches.message_before(session, id, 0, start)
        branches.remove_below(session, id, [before, *branches.parents_in(session, id, 0, start, stop)])
    return editing.remove_range(session, id, start, stop)


def truncate(scope: Scope, stop: int, keep: bool, expect: int | None) -> int:
    with scope.shared.writing() as session:
        head = lock_and_interrupt(scope, session, expect)
        if head is None or stop >= head.next_position:
            return 0
        shorter = cut_off(session, head, stop, keep)
        conversations.advance(session, head, shorter)
    scope.shared.forget(scope.id)
    return head.message_count - shorter.message_count


def pop(scope: Scope, expect: int | None) -> Message | None:
    with scope.shared.writing() as session:
        head = lock_and_interrupt(scope, session, expect)
        position = reading.counted_back(session, scope.id, 0, head.next_position, 1) if head else None
        if head is None or position is None:
            return None
        [message] = reading.read_messages(session, head, position, position + 1)
        conversations.advance(session, head, cut_off(session, head, position))
    scope.shared.forget(scope.id)
    return message


def prune(scope: Scope, policy: Policy, expect: int | None) -> int:
    with scope.shared.writing() as session:
        if (head := scope.lock(session, expect)) is None:
            return 0
        ahead, cut = spared(session, scope, policy)
        stops = [*ahead, cut]
        starts = [0, *(stop + 1 for stop in stops[:-1])]
        gaps = [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
        removed = [_prune_range(session, scope.id, start, stop) for start, stop in gaps]
        count = sum(count for count, _ in removed)
        if count:
            shorter = _less(head, count, sum(tokens for _, tokens in removed))
            conversations.advance(session, head, shorter)
            # What is left is paired afresh: an output that came late may have lost its call.
            Inspection(session, shorter).rebuild()
            search_index.forget_deleted(session)
    scope.shared.forget(scope.id)
    return count


def delete(scope: Scope, expect: int | None) -> None:
    with scope.shared.writing() as session:
        if head := scope.lock(session, expect):
            _remove_families(scope.shared, session, [families.locked_family(session, head)])
            search_index.forget_deleted(session)
    scope.shared.forget(scope.id)


def _remove_families(shared: Shared, session: Session, going: list[list[Head]]) -> None:
    ids = [head.id for family in going for head in reversed(family)]
    editing.remove_conversations(session, ids)
    for id in ids:
        shared.forget(id)


def _delete_all(
    shared: Shared, by: str, value: str | int, is_due: Callable[[list[Head]], bool], *, children: bool = False
) -> int:
    """Whole families, in batches, so that no writer waits long. Returns how many families."""
    count, after = 0, (-1, "")
    while True:
        with shared.writing() as session:
            # Children go one at a time, since the order of their ids could put one before its parent.
            found = families.oldest(session, by, value, children, after, 1 if children else _BATCH)
            if not found:
                return count
            # Two who lock in one order cannot deadlock.
            heads = [conversations.lock(session, id) for id in sorted(id for _, id in found)]
            due = list(filter(is_due, (families.locked_family(session, head) for head in heads if head)))
            _remove_families(shared, session, due)
        count, after = count + len(due), found[-1]


def expire(shared: Shared, before: int) -> int:
    count = _delete_all(shared, "before", before, lambda family: all(head.updated_at < before for head in family))
    with shared.writing() as session:
        search_index.forget_deleted(session)
    return count


def erase(shared: Shared, owner: str) -> int:
    # The second pass finds the children whose parent was deleted behind the store's back.
    count = sum(
        _delete_all(shared, "owner", owner, lambda family: family[0].owner == owner, children=children)
        for children in (False, True)
    )
    with shared.writing() as session:
        editing.remove_owner_state(session, owner)
        search_index.forget_deleted(session)
    scrub(shared, "The conversations are deleted", "erase this owner again")
    return count


def scrub(shared: Shared, done: str, remedy: str) -> None:
    """On SQLite, rewrite the file without the bytes of what was deleted, or warn that they are still there."""
    database = shared.database
    if database.dialect.name != "sqlite":
        return
    with database.session() as session:
        scrubbed = sqlite.scrub(session)
    if not scrubbed:
        obstacle = "the host's transaction" if database.is_hosted else "a reader on another connection"
        warnings.warn(
            f"{done}, but {obstacle} kept the old bytes from being removed from {database.name}. "
            f"When that has ended, {remedy} on a store with connections of its own.",
            ErasureWarning,
            stacklevel=4,
        )
