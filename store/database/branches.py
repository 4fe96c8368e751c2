"""Tails that were set aside. Whoever writes here holds the conversation's lock.

A branch is a run of messages that hangs from one message, its parent. The parent is named by its position and nonce,
so moving it between branches changes nothing in those that hang from it.
"""

from typing import Any, NamedTuple

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    Integer,
    Table,
    and_,
    delete,
    func,
    insert,
    literal_column,
    select,
    union_all,
    update,
)

from store.database.declaring import columns_of
from store.database.layout import layout
from store.database.session import Session, given, on_any_branch, on_branch, own, statement
from store.database.tables import BranchRecord, branches, messages, summaries

END = 2**31 - 1
"""A position after every message."""

_b, _m = branches.c, messages.c
_ONE = literal_column("1", Integer)


class Parent(NamedTuple):
    position: int
    nonce: int


ROOT = Parent(-1, 0)
"""The parent of a conversation's first message."""


def parent_of(branch: BranchRecord) -> Parent:
    return Parent(branch.parent_position, branch.parent_nonce)


def _hangs_from(position: Any, nonce: Any) -> ColumnElement[bool]:
    return and_(on_any_branch(branches), _b.parent_position == position, _b.parent_nonce == nonce)


def _counted(position: Any, nonce: Any) -> ColumnElement[Any]:
    """How many branches hang from a message; null for none. They are numbered, so this reads one index entry."""
    highest = select(_b.sibling_number).where(_hangs_from(position, nonce)).order_by(_b.sibling_number.desc())
    return highest.limit(_ONE).scalar_subquery()


@statement
def _count() -> ClauseElement:
    return select(_counted(given("position"), given("nonce")))


def count(session: Session, id: str, parent: Parent) -> int:
    return session.row(_count(), conversation=id, **parent._asdict())[0] or 0


@statement
def _counts_on_the_path() -> ClauseElement:
    before = select(_m.position).where(own(messages), _m.position < given("start")).order_by(_m.position.desc())
    root_position, root_nonce = (literal_column(str(number), Integer) for number in ROOT)
    first = func.coalesce(before.limit(_ONE).correlate(None).scalar_subquery(), root_position)
    of_message, of_root = _counted(_m.position, _m.nonce), _counted(root_position, root_nonce)
    in_page = own(messages), _m.position >= first, _m.position < given("stop")
    # Without the limit, the planner would merge the two queries and look each count up twice.
    page = select(_m.position, of_message.label("branches")).where(*in_page).limit(literal_column(str(END))).subquery()
    return union_all(
        select(page).where(page.c.branches.is_not(None)),
        select(root_position, of_root).where(of_root.is_not(None), first == root_position),
    )


def counts_on_the_path(session: Session, id: str, start: int, stop: int) -> list[tuple[int, int]]:
    """Of the messages in a range and the one before it, those that have branches: the position, and how many."""
    return session.rows(_counts_on_the_path(), conversation=id, start=start, stop=stop)


@statement
def _hanging_from() -> ClauseElement:
    return select(*columns_of(BranchRecord, branches)).where(_hangs_from(given("position"), given("nonce")))


def hanging_from(session: Session, id: str, parent: Parent) -> list[BranchRecord]:
    return [BranchRecord(*row) for row in session.rows(_hanging_from(), conversation=id, **parent._asdict())]


@statement
def _records(one: bool) -> ClauseElement:
    return select(*columns_of(BranchRecord, branches)).where((on_branch if one else on_any_branch)(branches))


def record(session: Session, id: str, branch: int) -> BranchRecord | None:
    found = session.row(_records(True), conversation=id, branch=branch)
    return BranchRecord(*found) if found else None


def records(session: Session, id: str) -> list[BranchRecord]:
    return [BranchRecord(*row) for row in session.rows(_records(False), conversation=id)]


@statement
def _neighbour(is_later: bool) -> ClauseElement:
    query = select(_m.position, _m.nonce).where(on_branch(messages)).limit(_ONE)
    if is_later:
        return query.where(_m.position > given("position")).order_by(_m.position)
    return query.where(_m.position < given("position")).order_by(_m.position.desc())


def message_before(session: Session, id: str, branch: int, position: int) -> Parent:
    """The message that comes before ``position`` on the path through ``branch``. A prune can leave a gap between."""
    if found := session.row(_neighbour(False), conversation=id, branch=branch, position=position):
        return Parent(*found)
    own_record = record(session, id, branch) if branch else None
    return parent_of(own_record) if own_record else ROOT


def position_after(session: Session, id: str, branch: int, position: int) -> int | None:
    found = session.row(_neighbour(True), conversation=id, branch=branch, position=position)
    return found[0] if found else None


@statement
def _highest() -> ClauseElement:
    return select(_b.branch).where(on_any_branch(branches)).order_by(_b.branch.desc()).limit(_ONE)


def hang(session: Session, id: str, parent: Parent, first_position: int, version: int, branch: int = 0) -> int:
    """Note that a branch hangs from ``parent``, and return its number. That is a new one unless it is given."""
    if not branch:
        highest = session.row(_highest(), conversation=id)
        branch = highest[0] + 1 if highest else 1
    made = BranchRecord(id, branch, first_position, *parent, count(session, id, parent) + 1, version)
    session.dialect.insert(session, branches, [made])
    return branch


@statement
def _renumber() -> ClauseElement:
    last = _hangs_from(given("position"), given("nonce")), _b.sibling_number == given("last")
    return update(branches).where(*last).values(sibling_number=given("freed"))


def unhang(session: Session, branch: BranchRecord) -> None:
    """The last of its siblings takes its number, so that the highest number is still their count."""
    id, parent = branch.conversation_id, parent_of(branch)
    last = count(session, id, parent)
    session.run(_delete(branches), conversation=id, branch=branch.branch)
    session.run(_renumber(), conversation=id, last=last, freed=branch.sibling_number, **parent._asdict())


def _travelling(session: Session) -> list[Table]:
    """The tables whose rows belong to a branch, each after those that it hangs from."""
    found = layout(session)
    return [*found.of_messages, *(table for table in found.tables if table.name == summaries.name)]


def _in_range(table: Table) -> ColumnElement[bool]:
    position = table.c.through if table.name == summaries.name else table.c.position
    return and_(on_branch(table), position >= given("start"), position < given("stop"))


@statement
def _copy(table: Table) -> ClauseElement:
    columns = (given("target") if column.name == "branch" else column for column in table.columns)
    return insert(table).from_select(table.columns.keys(), select(*columns).where(_in_range(table)))


@statement
def _delete(table: Table, ranged: bool = False) -> ClauseElement:
    return delete(table).where(_in_range(table) if ranged else on_branch(table))


def move(session: Session, id: str, source: int, target: int, start: int, stop: int = END) -> None:
    """Rows are copied and then deleted. An update would break the foreign keys, and pass SQLite's search index by."""
    values = {"conversation": id, "branch": source, "target": target, "start": start, "stop": stop}
    tables = _travelling(session)
    filled = [table for table in tables if session.run(_copy(table), **values)]
    for table in reversed(filled):
        session.run(_delete(table, True), **values)


@statement
def _parents() -> ClauseElement:
    return select(_m.position, _m.nonce).where(_in_range(messages), _counted(_m.position, _m.nonce).is_not(None))


def parents_in(session: Session, id: str, branch: int, start: int, stop: int) -> list[Parent]:
    """The messages in a range that have branches."""
    return [Parent(*row) for row in session.rows(_parents(), conversation=id, branch=branch, start=start, stop=stop)]


def remove_below(session: Session, id: str, parents: list[Parent]) -> None:
    """Delete the branches that hang from ``parents``, and those that hang from them in turn."""
    going, waiting = [], list(parents)
    while waiting:
        for found in hanging_from(session, id, waiting.pop()):
            going.append(found.branch)
            waiting += parents_in(session, id, found.branch, 0, END)
    remove_rows(session, id, going)


def remove_rows(session: Session, id: str, numbers: list[int]) -> None:
    for table in reversed([branches, *_travelling(session)]) if numbers else ():
        session.each(_delete(table), ({"conversation": id, "branch": number} for number in numbers))


@statement
def _first_positions() -> ClauseElement:
    set_aside = on_any_branch(messages), _m.branch > literal_column("0")
    return select(_m.branch, func.min(_m.position)).where(*set_aside).group_by(_m.branch)


def first_positions(session: Session, id: str) -> dict[int, int]:
    """For each branch that has messages, where they begin."""
    return dict(session.rows(_first_positions(), conversation=id))
