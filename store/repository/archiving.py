"""Writing a store's conversations to an archive, and restoring them from one."""

from collections.abc import Iterator
from contextlib import closing

from store.database import archiving, conversations, migrating, state
from store.database.dialect import Mode
from store.database.session import Session
from store.database.tables import ConversationRecord
from store.errors import Conflict, DatabaseError, InvalidArgument, NotOwner
from store.files.archive import ArchiveWriter, Section
from store.files.writing.output import Write
from store.repository import arguments
from store.repository.children import child_id
from store.repository.choosing import Choice, chosen
from store.repository.scope import Shared
from store.repository.state import changes_of
from store.repository.tally import Tally


def write_archive(shared: Shared, choice: Choice, out: Write) -> int:
    with shared.database.session() as session:
        if migrating.is_ahead(session):
            raise DatabaseError(
                f"A newer release has added to {shared.database.name}, and an archive from this one would lack that. "
                "Upgrade transcript-store."
            )
        owners = state.owners(session) if choice.owner is None else [choice.owner]
    archive, count = ArchiveWriter(out), 0
    with closing(chosen(shared, choice)) as families:
        for session, family in families:
            for info in family:
                count += _write_conversation(session, info.id, archive)
    for owner in owners if choice.is_everything() else ():
        with shared.database.session(Mode.SNAPSHOT) as session:
            if state.has_any(session, owner):
                archive.section("owner", {"owner": owner}, archiving.rows_of_owner(session, owner))
    archive.end()
    return count


def _write_conversation(session: Session, id: str, archive: ArchiveWriter) -> int:
    head = conversations.head(session, id)
    if (about := archiving.conversation(session, id)) is None:
        return 0

    def rows() -> Iterator[archiving.ArchivedRow]:
        yield from archiving.rows_of_conversation(session, id)
        if conversations.head(session, id) != head:  # A host's transaction need not be a snapshot.
            raise Conflict(f"Conversation {id!r} changed while it was being exported. Try again.")

    archive.section("conversation", about, rows())
    return 1


class Restorer:
    """Takes the sections of one archive in order. Each is restored whole or not at all."""

    def __init__(self, shared: Shared, id: str | None, owner: str | None) -> None:
        self._shared, self._id, self._owner = shared, id, owner
        self._renamed: dict[str, str] = {}
        self._failed: set[str] = set()

    def restore(self, section: Section) -> Tally:
        if section.kind == "owner":
            return self._owners_state(section)
        record = archiving.conversation_record(section.about)
        old_id, is_orphan = record.id, record.parent_id in self._failed
        self._failed.add(old_id)
        if is_orphan:
            raise InvalidArgument("its parent could not be imported.")
        self._name(record)
        with self._shared.writing() as session:
            tally = self._conversation(session, record, section)
        self._shared.forget(record.id)
        self._failed.remove(old_id)
        return tally

    def _name(self, record: ConversationRecord) -> None:
        owner = self._owner or record.owner
        record.owner = None if owner is None else arguments.name(owner, "Its owner")
        if record.parent_id is not None and record.id != child_id(record.parent_id, record.child_name or ""):
            raise InvalidArgument("its id is not that of its parent's child. Export it again.")
        if self._id is not None:
            if self._renamed and record.parent_id not in self._renamed:
                raise InvalidArgument("id names one conversation, and the archive holds several.")
            record.parent_id = self._renamed.get(record.parent_id or "")
            new = self._id if record.parent_id is None else child_id(record.parent_id, record.child_name or "")
            self._renamed[record.id], record.id = new, new
        arguments.name(record.id, "Its id")

    def _conversation(self, session: Session, record: ConversationRecord, section: Section) -> Tally:
        tally = Tally()
        parent = None if record.parent_id is None else conversations.lock(session, record.parent_id)
        if parent is None:
            tally.passed_over["links to a parent that is not here"] += record.parent_id is not None
            record.parent_id = record.child_name = record.parent_call = None
        stored = conversations.lock(session, record.id)
        for head in filter(None, (parent, stored)):
            if head.owner != record.owner:
                whose = "no owner" if record.owner is None else f"the owner {record.owner!r}"
                raise NotOwner(f"it has {whose}, and the stored conversation {head.id!r} has not. Give it another id.")
        if stored is None:
            tally.conversations, tally.messages = 1, archiving.restore(session, record, section.rows)
        elif archiving.is_stored(session, record, section.rows):
            tally.unchanged = 1
        else:
            raise Conflict("it exists, and differs from the archive's. Delete it first, or import under another id.")
        return tally

    def _owners_state(self, section: Section) -> Tally:
        owner, tally = arguments.name(self._owner or section.about.get("owner"), "The owner"), Tally()
        with self._shared.writing() as session:
            values = state.Values(session, owner, of_owner=True)
            for row in section.rows:
                one = archiving.owners_value(*row)
                changes_of({one.namespace: {one.key: None}})  # It refuses names that no index could hold.
                if not values.put(one.namespace, one.key, (one.body, one.data), if_absent=True):
                    differs = not archiving.has_owners_value(session, owner, one)
                    tally.passed_over["values of an owner's state that differ from the stored ones"] += differs
        return tally
