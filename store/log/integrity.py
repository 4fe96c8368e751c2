"""Checking all that is derived against the parts that it was derived from, and mending it."""

from collections import defaultdict

from msgspec.structs import replace
from sqlalchemy import exists, func, select, update

from store.database.engine import Database
from store.database.schema import declared, requests
from store.database.session import Mode, Session, in_conversation
from store.errors import DatabaseError, InvalidArgument
from store.log import branches, drafts, state
from store.log.conversations import ids_after, lock_head, read_head, stored_info
from store.log.drafts import DraftSaver
from store.log.messages import location_of, read_messages
from store.log.transaction import Transaction
from store.log.writer import Derivation
from store.model.arguments import END
from store.model.steps import Row

_PAGE = 500


def check(database: Database, saver: DraftSaver, *, repair: bool) -> list[str]:
    with database.session() as session:
        faults = _faults_of_the_whole(session)
        for owner in state.owners(session):
            faults += state.Values(session, owner, of_owner=True).faults()
    ids = [""]
    while ids:
        with database.session() as session:
            ids = ids_after(session, ids[-1], _PAGE)
        for id in ids:
            with database.session(Mode.WRITE if repair else Mode.SNAPSHOT) as session:
                if head := (lock_head if repair else read_head)(session, id):
                    with Transaction(session, head, saver) as log:
                        faults += _faults_of(log, repair)
    return faults


def _faults_of_the_whole(session: Session) -> list[str]:
    """Damage to the file, and rows that belong to nothing."""
    faults = []
    if session.dialect.name == "sqlite":
        lines = session.sql("PRAGMA quick_check")
        faults += [f"The file is damaged, and must be restored: {line}" for (line,) in lines if line != "ok"]
    for table in declared:
        for key in table.foreign_key_constraints:
            has_parent = exists().where(*(link.parent == link.column for link in key.elements))
            for id in session.column(select(table.c.conversation_id).where(~has_parent).distinct()):
                faults.append(f"Conversation {id!r}: rows of {table.name} belong to a row that is missing.")
    return faults


def _faults_of(log: Transaction, repair: bool) -> list[str]:
    of_draft = _draft_faults(log, repair)
    try:
        faults = _parent_faults(log) + _branch_faults(log, repair) + _path_faults(log, repair)
    except DatabaseError as error:
        return [str(error)]
    faults += _ledger_faults(log, repair)
    named = [f"Conversation {log.id!r}: {fault}." for fault in faults]
    return named + of_draft + state.Values(log.session, log.id).faults()


def _path_faults(log: Transaction, repair: bool) -> list[str]:
    head, faults = log.head, []
    derivation = Derivation(log.session, head)
    rows = derivation.rows
    end = max(head.next_position, rows[-1].position + 1 if rows else 0)
    right = replace(head, message_count=len(rows), tokens=sum(row.tokens for row in rows), next_position=end)
    if head != right:
        faults.append(
            f"it counts {head.message_count} messages and {head.tokens} tokens before position "
            f"{head.next_position}, and has {right.message_count} and {right.tokens} before {right.next_position}"
        )
    if misplaced := [stored for stored, row in derivation.outdated if _is_misplaced(stored, row)]:
        faults.append(
            f"the tokens, running total or pairing of {len(misplaced)} message(s) differ from what the "
            f"parts give, first at position {misplaced[0].position}"
        )
    if derivation.calls != derivation.stored_calls:
        faults.append("its call index differs from its parts")
    if repair and (faults or derivation.outdated):
        derivation.write()
        log.repaired(right)
    return faults


def _is_misplaced(stored: Row, right: Row) -> bool:
    """A message that is not marked as ready, as after an upgrade, only takes the slow path. That is no fault."""
    if stored != replace(right, ready_for=stored.ready_for, ready_from=stored.ready_from):
        return True
    if not stored.ready_for:
        return False
    return bool(stored.ready_for & ~(right.ready_for or 0)) or stored.ready_from != right.ready_from


def _branch_faults(log: Transaction, repair: bool) -> list[str]:
    """Whether the branches form one tree. Their totals and pairing are not checked, as `switch` works those out.

    ``repair`` mends the branches' numbers and first positions. It deletes no message.
    """
    session, id, faults = log.session, log.id, []
    firsts = branches.first_positions(session, id)
    siblings, hanging = defaultdict(list), set()
    for record in branches.records(session, id):
        parent = branches.parent_of(record)
        siblings[parent].append(record)
        if location_of(session, id, parent) and parent.position < firsts.get(record.branch, END):
            hanging.add(record.branch)
    for number in sorted(firsts):
        read_messages(session, log.head, 0, END, branch=number)  # Damage raises an error.
        if number not in hanging:
            faults.append(f"branch {number} hangs from no message, and must be restored from a backup")
    for parent, records in siblings.items():
        is_numbered = sorted(record.sibling_number for record in records) == list(range(1, len(records) + 1))
        if is_numbered and all(record.first_position == firsts.get(record.branch) for record in records):
            continue
        faults.append(f"the list of branches after position {parent.position} differs from their messages")
        if repair:
            for record in records:
                branches.unhang(session, record)
            for record in records:
                if record.branch in firsts:
                    branches.hang(session, id, parent, firsts[record.branch], record.version, branch=record.branch)
    return faults


def _parent_faults(log: Transaction) -> list[str]:
    info = stored_info(log.session, log.id)
    if info is None or info.parent is None:
        return []
    if (parent := read_head(log.session, info.parent)) is None:
        return [f"its parent {info.parent!r} is missing"]
    return [] if parent.owner == info.owner else [f"its parent {info.parent!r} has another owner"]


def _ledger_faults(log: Transaction, repair: bool) -> list[str]:
    is_wrong = (
        in_conversation(requests, log.id),
        ~requests.c.is_orphan,
        requests.c.owner.is_distinct_from(log.head.owner),
    )
    if not (count := log.session.value(select(func.count()).where(*is_wrong))):
        return []
    if repair:
        log.session.run(update(requests).where(*is_wrong).values(owner=log.head.owner))
    return [f"{count} row(s) of its ledger name another owner"]


def _draft_faults(log: Transaction, repair: bool) -> list[str]:
    """``repair`` discards a damaged draft, which would refuse every append."""
    try:
        if log.draft() is None and drafts.read_record(log.session, log.id):
            raise DatabaseError(f"Conversation {log.id!r}: it has the rows of a draft that has ended.")
    except InvalidArgument:  # Its format is registered in the host's processes alone.
        return []
    except DatabaseError as error:
        if repair:
            log.drop_draft(bill=[])
        return [str(error)]
    return []
