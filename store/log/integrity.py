"""Checking all that is derived against the parts that it was derived from, and mending it."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Table, delete, exists, func, select, update

from store.database import schema
from store.database.engine import Database
from store.database.schema import declared, requests
from store.database.session import Mode, Session, among, in_conversation
from store.errors import DatabaseError, InvalidArgument
from store.log import branches, drafts, files, state
from store.log.conversations import lock_head, read_head, stored_info
from store.log.drafts import DraftSaver
from store.log.messages import Location, entries_on, location_of, read_messages
from store.log.transaction import Change, Transaction
from store.log.writer import Derivation
from store.model.arguments import END
from store.model.parts import InlineData, Part, Text
from store.model.steps import Row

_PAGE = 500

_f = schema.files.c


def check(database: Database, saver: DraftSaver, *, repair: bool) -> list[str]:
    with database.session() as session:
        faults = _faults_of_the_whole(session)
        for owner in state.owners(session):
            faults += state.Values(session, owner, of_owner=True).faults()
    mode = Mode.WRITE if repair else Mode.SNAPSHOT
    for digests in _pages(database, _f.digest):
        with database.session(mode) as session:
            faults += _damaged_files(session, digests, repair)
    for id in chain.from_iterable(_pages(database, schema.conversations.c.id)):
        with database.session(mode) as session:
            if head := (lock_head if repair else read_head)(session, id):
                with Transaction(session, head, saver) as log:
                    faults += _faults_of(log, repair)
    # This comes last, since a file has no holder until its conversation's list has been mended.
    for digests in _pages(database, _f.digest):
        with database.session(mode) as session:
            faults += _orphaned_files(session, digests, repair)
    return faults


def _pages(database: Database, key: ColumnElement[str]) -> Iterator[list[str]]:
    keys = [""]
    while True:
        with database.session() as session:
            if not (keys := session.column(select(key).where(key > keys[-1]).order_by(key).limit(_PAGE))):
                return
        yield keys


def _damaged_files(session: Session, digests: list[str], repair: bool) -> list[str]:
    """``repair`` deletes them, and they then count as lost."""
    faults = []
    for digest in digests:
        row = session.row(select(_f.owner, _f.data).where(_f.digest == digest))
        if row and files.digest_of(row.owner, hashlib.sha256(row.data).digest()) != digest:
            faults.append(f"The bytes of the file {digest!r} differ from its digest.")
            if repair:
                session.run(delete(schema.files).where(_f.digest == digest))
    return faults


def _orphaned_files(session: Session, digests: list[str], repair: bool) -> list[str]:
    orphans = _missing(session, schema.file_holders, digests)
    if repair:
        files.release(session, orphans)
    return [f"The file {digest!r} belongs to no conversation." for digest in sorted(orphans)]


def _missing(session: Session, table: Table, digests: Collection[str]) -> set[str]:
    """Those that ``table`` has no row for."""
    stored = select(table.c.digest).where(among(session, table.c.digest, digests)).distinct()
    return set(digests).difference(session.column(stored) if digests else ())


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
    faults: list[str] = []
    try:
        faults += _file_faults(log, repair)
        faults += _parent_faults(log) + _branch_faults(log, repair) + _path_faults(log, repair)
        faults += _ledger_faults(log, repair)
        others = of_draft + state.Values(log.session, log.id).faults()
    except DatabaseError as error:
        others = [str(error)]
    return [f"Conversation {log.id!r}: {fault}." for fault in faults] + others


def _file_faults(log: Transaction, repair: bool) -> list[str]:
    held, named = files.holding(log.session, log.id)
    faults = ["its list of files differs from the files that its rows name"] if held != named else []
    if repair and faults:
        files.update_holders(log.session, log.id)
    if lost := _missing(log.session, schema.files, named):
        faults.append(f"{len(lost)} of its files are lost")
        if repair:
            _give_up(log, lost)
    return faults


class _WithNotes(files.FileReader):
    """Reads a note in place of each file that is lost."""

    def filled(self, empty: InlineData, ref: files.FileRef) -> Part:
        try:
            return super().filled(empty, ref)
        except files.FileLost:
            return Text(f"[{empty.mime_type} file lost]")


def _give_up(log: Transaction, lost: set[str]) -> None:
    """A message gets a note in place of such a file, and a value of state that needs one is deleted."""
    session, id, changes, reader = log.session, log.id, [], _WithNotes(log.session)

    def naming_any(table: Table, *key: str) -> set[tuple[Any, ...]]:
        query = select(table.c.files, *table.c[key]).where(files.names_files(table, session.dialect.name))
        rows = session.rows(query, conversation=id)
        return {tuple(values) for column, *values in rows if any(ref.digest in lost for ref in files.refs_in(column))}

    for namespace, key in naming_any(schema.state, "namespace", "key"):
        state.Values(session, id).delete(namespace, key)
    for branch, position in naming_any(schema.parts, "branch", "position"):
        [entry] = entries_on(session, log.head, position, position + 1, branch=branch, files=reader)
        changes.append(Change(Location(branch, position), entry, entry.message, range(len(entry.message.content))))
    log.rewrite(changes)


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
        read_messages(session, log.head, 0, END, branch=number, files=files.unread(session))  # Damage raises an error.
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
    r = requests.c
    is_wrong = in_conversation(requests, log.id), ~r.is_orphan, r.owner.is_distinct_from(log.head.owner)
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
