"""Checking that a conversation's branches form one tree.

Their running totals and pairing are not checked, since `switch` works those out again.
"""

from collections import defaultdict

from store.database import branches, locating, reading
from store.database.branches import END, ROOT
from store.database.conversations import Head
from store.database.session import Session


def branch_faults(session: Session, head: Head, repair: bool) -> list[str]:
    """``repair`` mends the branches' numbers and first positions. It deletes no message."""
    id, faults = head.id, []
    records, firsts = branches.records(session, id), branches.first_positions(session, id)
    siblings, hanging = defaultdict(list), set()
    for record in records:
        parent = branches.parent_of(record)
        siblings[parent].append(record)
        has_parent = parent == ROOT or locating.with_nonce(session, id, *parent)
        if has_parent and parent.position < firsts.get(record.branch, END):
            hanging.add(record.branch)
    for number in sorted(firsts):
        list(reading.read_joined(session, reading.Content, head, 0, END, branch=number))  # Damage raises an error.
        if number not in hanging:
            faults.append(f"branch {number} hangs from no message, and must be restored from a backup")
    for parent, some in siblings.items():
        is_numbered = sorted(record.sibling_number for record in some) == list(range(1, len(some) + 1))
        if is_numbered and all(record.first_position == firsts.get(record.branch) for record in some):
            continue
        faults.append(f"the list of branches after position {parent.position} differs from their messages")
        if repair:
            for record in some:
                branches.unhang(session, record)
            for record in some:
                if record.branch in firsts:
                    branches.hang(session, id, parent, firsts[record.branch], record.version, record.branch)
    return [f"Conversation {id!r}: {fault}." for fault in faults]
