"""Tails that were set aside. Whoever writes here holds the conversation's lock.

A branch is a run of messages that hangs from one message, its parent. The parent is named by its position and nonce,
so moving it between branches changes nothing in those that hang from it.
"""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, and_, bindparam, delete, func, insert, literal, select, union_all, update

from store.database.schema import BranchRecord, Travels, branches, messages, position_in, travelling
from store.database.session import CONVERSATION, ONE, ZERO, Prepared, Session, constant, in_conversation, on_path
from store.model.arguments import END

_b, _m = branches.c, messages.c
TRAVELLING = travelling(Travels.BRANCHES)


class Parent(NamedTuple):
    position: int
    nonce: int


ROOT = Parent(-1, 0)
"""The parent of a conversation's first message."""


def parent_of(branch: BranchRecord) -> Parent:
    return Parent(branch.parent_position, branch.parent_nonce)


def on_branch(table: Table, id: Any, branch: Any) -> ColumnElement[bool]:
    return and_(in_conversation(table, id), table.c.branch == branch)


def in_span(table: Table, id: str, branch: int, start: int, stop: int) -> ColumnElement[bool]:
    """The rows of one branch from position ``start`` up to ``stop``."""
    return and_(on_branch(table, id, branch), position_in(table) >= start, position_in(table) < stop)


def _hangs_from(id: Any, position: Any, nonce: Any) -> ColumnElement[bool]:
    return and_(in_conversation(branches, id), _b.parent_position == position, _b.parent_nonce == nonce)


def _count_below(id: Any, position: Any, nonce: Any) -> ColumnElement[Any]:
    """How many branches hang from a message; null for none. They are numbered, so this reads one index entry."""
    highest = select(_b.sibling_number).where(_hangs_from(id, position, nonce)).order_by(_b.sibling_number.desc())
    return highest.limit(ONE).scalar_subquery()


def count_below(session: Session, id: str, parent: Parent) -> int:
    return session.value(select(_count_below(id, *parent))) or 0


def _counts_on_path() -> Prepared:
    before = select(_m.position).where(on_path(messages), _m.position < bindparam("start"))
    root_position, root_nonce = map(constant, ROOT)
    first = func.coalesce(
        before.order_by(_m.position.desc()).limit(ONE).correlate(None).scalar_subquery(), root_position
    )
    of_message = _count_below(CONVERSATION, _m.position, _m.nonce).label("branches")
    of_root = _count_below(CONVERSATION, root_position, root_nonce)
    in_page = on_path(messages), _m.position >= first, _m.position < bindparam("stop")
    # Without the limit, the planner would merge the two queries and look each count up twice.
    page = select(_m.position, of_message).where(*in_page).limit(constant(END)).subquery()
    return Prepared(
        union_all(
            select(page).where(page.c.branches.is_not(None)),
            select(root_position, of_root).where(of_root.is_not(None), first == root_position),
        )
    )


_COUNTS_ON_PATH = _counts_on_path()


def counts_on_path(session: Session, id: str, start: int, stop: int) -> list[tuple[int, int]]:
    """Of the messages in a range and the one before it, those that have branches: the position, and how many."""
    return session.rows(_COUNTS_ON_PATH, conversation=id, start=start, stop=stop)


def hanging_from(session: Session, id: str, parent: Parent) -> list[BranchRecord]:
    return records(session, id, _b.parent_position == parent.position, _b.parent_nonce == parent.nonce)


def record(session: Session, id: str, branch: int) -> BranchRecord | None:
    return next(iter(records(session, id, _b.branch == branch)), None)


def records(session: Session, id: str, *conditions: ColumnElement[bool]) -> list[BranchRecord]:
    query = select(branches).where(in_conversation(branches, id), *conditions)
    return [BranchRecord(*row) for row in session.rows(query)]


def first_positions(session: Session, id: str) -> dict[int, int]:
    """For each branch that has messages, where they begin."""
    query = select(_m.branch, func.min(_m.position)).where(in_conversation(messages, id), _m.branch > ZERO)
    return dict(session.rows(query.group_by(_m.branch)))


def message_before(session: Session, id: str, position: int, *, branch: int = 0) -> Parent:
    """The message that comes before ``position`` on the path through ``branch``. A prune can leave a gap between."""
    query = select(_m.position, _m.nonce).where(on_branch(messages, id, branch), _m.position < position)
    if row := session.row(query.order_by(_m.position.desc()).limit(ONE)):
        return Parent(*row)
    branch_record = record(session, id, branch) if branch else None
    return parent_of(branch_record) if branch_record else ROOT


def position_after(session: Session, id: str, position: int, *, branch: int = 0) -> int | None:
    query = select(_m.position).where(on_branch(messages, id, branch), _m.position > position)
    following: int | None = session.value(query.order_by(_m.position).limit(ONE))
    return following


def parents_in(session: Session, id: str, start: int, stop: int, *, branch: int = 0) -> list[Parent]:
    """The messages in a range that have branches."""
    has_branches = _count_below(id, _m.position, _m.nonce).is_not(None)
    query = select(_m.position, _m.nonce).where(in_span(messages, id, branch, start, stop), has_branches)
    return [Parent(*row) for row in session.rows(query)]


def hang(session: Session, id: str, parent: Parent, first_position: int, version: int, *, branch: int = 0) -> int:
    """Note that a branch hangs from ``parent``, and return its number. That is a new one unless it is given."""
    if not branch:
        highest = select(_b.branch).where(in_conversation(branches, id)).order_by(_b.branch.desc()).limit(ONE)
        branch = (session.value(highest) or 0) + 1
    sibling_number = count_below(session, id, parent) + 1
    session.insert(branches, [BranchRecord(id, branch, first_position, *parent, sibling_number, version)])
    return branch


def unhang(session: Session, branch: BranchRecord) -> None:
    """The last of its siblings takes its number, so that the highest number is still their count."""
    id, parent = branch.conversation_id, parent_of(branch)
    is_last = _hangs_from(id, *parent), _b.sibling_number == count_below(session, id, parent)
    session.run(delete(branches).where(on_branch(branches, id, branch.branch)))
    session.run(update(branches).where(*is_last).values(sibling_number=branch.sibling_number))


def copy_rows(session: Session, table: Table, which: ColumnElement[bool], **changed: str | int) -> int:
    """Each copy has the ``changed`` values, in those of the columns that the table has. Returns how many."""
    columns = (literal(changed[column.name]) if column.name in changed else column for column in table.c)
    return session.run(insert(table).from_select(table.c.keys(), select(*columns).where(which)))


def move(session: Session, id: str, *, source: int, target: int, start: int, stop: int = END) -> None:
    """Rows are copied and then deleted. An update would break the foreign keys, and pass SQLite's search index by."""
    spans = {table: in_span(table, id, source, start, stop) for table in TRAVELLING}
    moved = [table for table, span in spans.items() if copy_rows(session, table, span, branch=target)]
    for table in reversed(moved):
        session.run(delete(table).where(spans[table]))


def below(session: Session, id: str, parents: list[Parent]) -> list[int]:
    """The branches that hang from ``parents``, and those that hang from them in turn."""
    numbers, waiting = [], list(parents)
    while waiting:
        for branch in hanging_from(session, id, waiting.pop()):
            numbers.append(branch.branch)
            waiting += parents_in(session, id, 0, END, branch=branch.branch)
    return numbers


def remove_below(session: Session, id: str, parents: list[Parent]) -> None:
    remove(session, id, below(session, id, parents))


def remove(session: Session, id: str, numbers: list[int]) -> None:
    for table in reversed([branches, *TRAVELLING]) if numbers else ():
        session.each(delete(table).where(on_branch(table, id, bindparam("number"))), ({"number": n} for n in numbers))
