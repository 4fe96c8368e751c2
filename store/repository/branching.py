"""Looking at the alternatives to a message, and making another of them current."""

from operator import attrgetter

from msgspec.structs import replace

from store.database import branches, conversations, editing, entries, locating
from store.database.branches import END, ROOT, Parent
from store.database.conversations import Head
from store.database.locating import Location
from store.database.session import Session
from store.database.tables import BranchRecord
from store.errors import DatabaseError, InvalidArgument
from store.model.results import Entry
from store.repository.integrity import place_again
from store.repository.interrupting import lock_and_interrupt
from store.repository.locating import in_one_state, locate
from store.repository.removing import cut_off
from store.repository.scope import Scope


def entry(scope: Scope, where: int | str) -> Entry:
    def read(session: Session, head: Head | None) -> Entry:
        head, at = locate(scope, session, head, where)
        parent = branches.message_before(session, head.id, at.branch, at.position)
        count = branches.count(session, head.id, parent) + len(_following(session, head.id, parent))
        return replace(entries.entry_at(session, head, at), branches=count)

    return in_one_state(scope, read)


def alternatives(scope: Scope, where: int | str) -> list[Entry]:
    def read(session: Session, head: Head | None) -> list[Entry]:
        if head and type(where) is int and where == head.next_position:
            at = Location(0, where)  # After truncate(keep=True), there are alternatives where no message is.
        else:
            head, at = locate(scope, session, head, where)
        parent = branches.message_before(session, head.id, at.branch, at.position)
        firsts = [Location(one.branch, one.first_position) for one in branches.hanging_from(session, head.id, parent)]
        firsts += _following(session, head.id, parent)
        found = [replace(entries.entry_at(session, head, first), branches=len(firsts)) for first in firsts]
        return sorted(found, key=attrgetter("created_at"))

    return in_one_state(scope, read)


def branch_of(session: Session, id: str, parent: Parent) -> int | None:
    """``None`` if that message is gone."""
    found = Location(0, parent.position) if parent == ROOT else locating.with_nonce(session, id, *parent)
    return found.branch if found else None


def _following(session: Session, id: str, parent: Parent) -> list[Location]:
    """The message after ``parent`` on that one's own branch, if there is one."""
    branch = branch_of(session, id, parent)
    position = None if branch is None else branches.position_after(session, id, branch, parent.position)
    return [] if branch is None or position is None else [Location(branch, position)]


def switch(scope: Scope, id: str, expect: int | None) -> None:
    if not isinstance(id, str):
        raise InvalidArgument("switch takes a message's id, since a position is on every branch. See branches().")
    with scope.shared.writing() as session:
        head, at = locate(scope, session, lock_and_interrupt(scope, session, expect), id)
        if not at.branch:
            return
        way = _way_to(session, scope.id, at.branch)
        leaving = branches.position_after(session, scope.id, 0, way[0].parent_position)
        start = min(way[0].first_position, END if leaving is None else leaving)
        base = cut_off(session, head, start, keep=True)
        for branch, below in zip(way, [*way[1:], None], strict=True):
            _bring_back(session, branch, below)
        count, tokens = editing.amount(session, scope.id, start, END)
        end = branches.message_before(session, scope.id, 0, END).position + 1
        editing.drop_summaries(session, scope.id, end)
        new = replace(base, message_count=base.message_count + count, tokens=base.tokens + tokens, next_position=end)
        conversations.advance(session, head, new)
        # What comes before the branch may have been replaced or pruned since it was set aside.
        place_again(session, new, start)
    scope.shared.forget(scope.id)


def _way_to(session: Session, id: str, branch: int | None) -> list[BranchRecord]:
    """The branches that lead from the current path down to this one."""
    way = []
    while branch != 0:
        if branch is None or (found := branches.record(session, id, branch)) is None:
            raise DatabaseError(f"A branch of conversation {id!r} hangs from nothing. Run `transcript-store db check`.")
        way.append(found)
        branch = branch_of(session, id, branches.parent_of(found))
    return way[::-1]


def _bring_back(session: Session, branch: BranchRecord, below: BranchRecord | None) -> None:
    """Move ``branch`` to the current path, as far as the message that ``below`` hangs from. The rest stays aside."""
    id, number = branch.conversation_id, branch.branch
    rest = branches.position_after(session, id, number, below.parent_position) if below else None
    stop = min(below.first_position, END if rest is None else rest) if below else END
    branches.move(session, id, number, 0, branch.first_position, stop)
    branches.unhang(session, branch)
    if below and rest is not None:
        branches.hang(session, id, branches.parent_of(below), rest, branch.version, number)
    else:
        branches.remove_rows(session, id, [number])
