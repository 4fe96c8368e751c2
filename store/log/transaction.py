"""One conversation as one caller may use it, and the transaction in which every change to it is made."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NamedTuple, Self, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace
from sqlalchemy import Table, delete, update

from store.database import remains, schema
from store.database.encoding import Encoded, encode_text, encoded_messages, new_mark
from store.database.engine import Database
from store.database.schema import AppendRecord, SummaryRecord, conversations, position_in, summaries
from store.database.session import Mode, Session, in_conversation, on_path
from store.errors import Conflict, NotFound, NotOwner
from store.log import branches, calls, drafts, files, requests, writer
from store.log.attempts import Attempt
from store.log.branches import Parent
from store.log.conversations import Head, create_head, lock_head, read_head
from store.log.drafts import DraftSaver, StoredDraft
from store.log.messages import Location, Rewritten, amount, confirm, counted_back, refuse_taken_ids
from store.log.terms import add_terms
from store.log.writer import Batch, Derivation, End, Marks
from store.model import arguments
from store.model.arguments import END
from store.model.message import Message
from store.model.owners import EVERYONE, REMEDY, Access, Reach, name_in, reaches
from store.model.results import Appended, Entry
from store.model.steps import Placer, Summary
from store.model.window import ReplyRecord
from store.tokens import text_tokens

T = TypeVar("T")
Sessions: TypeAlias = Callable[[], AbstractContextManager[Session]]


_log = logging.getLogger("store")


class AppendKey(NamedTuple):
    key: str
    digest: str


class Change(NamedTuple):
    """A stored message, and what is to take its place."""

    at: Location
    old: Entry
    new: Message
    former_indexes: Sequence[int | None]
    """For each new part, the index of the old part that it continues."""


class Transaction:
    """A conversation under its lock. It keeps the counts, the version and the marks, and stores them on leaving.

    However much is changed, the version rises by one. Only ending another's draft counts as a change of its own.
    """

    def __init__(
        self, session: Session, head: Head, saver: DraftSaver, *, exists: bool = True, end: End | None = None
    ) -> None:
        self.session, self.id, self.exists = session, head.id, exists
        self.head = self._stored = head
        self._saver, self._end = saver, end
        self._version = head.version + 1
        self._is_changed = self._is_rewritten = False
        self._time: int | None = None
        self.is_new = False
        """Whether this transaction made the conversation."""
        self.deleted = 0
        """How many messages of the current path it has deleted."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None and self._is_changed:
            self._write(self._next_head(), Batch())

    def must_exist(self) -> None:
        if not self.exists:
            raise not_found(self.id)

    def must_be_at(self, version: int | None) -> None:
        if version is not None and arguments.number(version, "expect") != self.head.version:
            raise Conflict(
                f"Conversation {self.id!r} is at version {self.head.version}, not {version}, so nothing was changed. "
                "Read the new messages, then try again."
            )

    def touch(self, **fields: int | None) -> None:
        """Note a write that the version ignores, with the ``fields`` of the head that it changes."""
        self.head, self._is_changed = replace(self.head, **fields), True

    def raise_version(self, **fields: int | None) -> None:
        """Note a write that changes what a window holds."""
        self.touch(version=self._version, **fields)

    def overwrote(self, **fields: int | None) -> None:
        """`touch`, for a write that may have removed or replaced users' text."""
        if not self.is_new:
            remains.note(self.session, self.head.owner)
        self.touch(**fields)

    def date(self, updated_at: int) -> None:
        """Give the change a time other than now."""
        self._time = updated_at

    def describe(self, **columns: str | int | None) -> None:
        """Set columns that are no part of the head, such as the title, the metadata or the parent."""
        self.session.run(update(conversations).where(in_conversation(conversations, self.id)).values(columns))
        self.overwrote()

    def add(
        self,
        messages: list[Encoded],
        *,
        key: AppendKey | None = None,
        record: ReplyRecord | None = None,
        attempts: Sequence[Attempt] | None = None,
        marks: Marks | None = None,
    ) -> Appended:
        """Add to the current path. ``record`` is of the window that the reply among the messages answered."""
        if ids := [encoded.record.id for encoded in messages if encoded.record.id]:
            refuse_taken_ids(self.session, self.id, ids)
        start = self.head.next_position
        end = writer.end_for(self.session, self.id, messages, self._end) if self.head.message_count else End()
        self.raise_version(
            message_count=self.head.message_count + len(messages),
            tokens=self.head.tokens + sum([encoded.record.tokens for encoded in messages]),
            next_position=start + len(messages),
        )
        head = self._next_head()
        batch = writer.batch_of(
            head, self._held(messages), Location(0, start), end.placer(), marks, ready=end.has_all_calls, record=record
        )
        if key is not None:
            batch.records[schema.appends] = [AppendRecord(self.id, key.key, key.digest, head.version, start)]
        self._write_billed(head, batch, messages, record, attempts)
        return Appended(head.version, start)

    def new_branch(self, parent: Parent) -> Location:
        """Where to `add_aside` an alternative to what follows ``parent``."""
        start = parent.position + 1
        return Location(branches.hang(self.session, self.id, parent, start, self.head.version), start)

    def add_aside(
        self,
        messages: list[Encoded],
        at: Location,
        *,
        record: ReplyRecord | None = None,
        attempts: Sequence[Attempt] | None = None,
        marks: Marks | None = None,
        placer: Placer | None = None,
    ) -> None:
        """Add to the end of a branch. A ``placer`` that has seen the way there pairs outputs with earlier calls."""
        head = self._next_head()
        batch = writer.batch_of(
            head, self._held(messages), at, placer or End().placer(), marks, ready=True, record=record
        )
        self._write_billed(head, batch, messages, record, attempts)

    def _write_billed(
        self,
        head: Head,
        batch: Batch,
        messages: list[Encoded],
        record: ReplyRecord | None,
        attempts: Sequence[Attempt] | None,
    ) -> None:
        bill = batch.records[schema.requests] = requests.of_replies(head, messages, attempts, record)
        if bill:
            requests.note_removed_request(self.session, bill, record)
            requests.take_over(self.session, attempts or (), bill)
        self._write(head, batch)

    def _held(self, messages: list[Encoded]) -> list[Encoded]:
        """The messages, once they have their terms and their files are stored."""
        add_terms(self.session, self.head.owner, messages)
        for encoded in messages:
            if encoded.blobs:
                for part, new in encoded.files():
                    part.files = files.hold(self.session, self.id, self.head.owner, new)
        return messages

    def add_summary(self, summary: Summary) -> None:
        """It replaces those that reach as far, so the newest is always the one that reaches farthest."""
        self._delete(summaries, summary.through)
        self.overwrote()
        text, tokens = encode_text(summary.text), text_tokens(summary.text)
        self.session.insert(summaries, [SummaryRecord(self.id, summary.through, tokens, text)])

    def delete_from(self, stop: int) -> int:
        """Delete the messages from position ``stop`` on, with the branches below them. Returns how many."""
        branches.remove_below(self.session, self.id, branches.parents_in(self.session, self.id, stop, END))
        count = self._end_at(stop)
        self.deleted += count
        for table in reversed(branches.TRAVELLING):
            self._delete(table, stop)
        return count

    def set_aside(self, stop: int) -> int:
        """Keep the messages from position ``stop`` on as a branch. Returns how many."""
        session, id, version = self.session, self.id, self._version - 1
        count = self._end_at(stop)
        if (first := branches.position_after(session, id, stop - 1)) is not None:
            branch = branches.hang(session, id, branches.message_before(session, id, first), first, version)
            branches.move(session, id, source=0, target=branch, start=first)
        self._delete(summaries, stop)
        return count

    def _end_at(self, stop: int) -> int:
        calls.reopen(self.session, self.id, stop)
        count = self._uncount(stop, END)
        self.touch(next_position=stop)
        return count

    def delete_between(self, start: int, stop: int) -> int:
        """Leave a gap. Returns how many messages went. The alternatives to them go too, as no position leads there."""
        session, id = self.session, self.id
        first = branches.position_after(session, id, start - 1)
        if first is None or first >= stop:
            return 0
        parents = [branches.message_before(session, id, start), *branches.parents_in(session, id, start, stop)]
        branches.remove_below(session, id, parents)
        count = self._uncount(start, stop)
        self.deleted += count
        for table in reversed(branches.TRAVELLING):
            if table is not summaries:  # They go on standing for what was pruned.
                self._delete(table, start, stop)
        return count

    def _uncount(self, start: int, stop: int) -> int:
        count, tokens = amount(self.session, self.id, start, stop)
        self.rewritten(message_count=self.head.message_count - count, tokens=self.head.tokens - tokens)
        return count

    def _delete(self, table: Table, start: int, stop: int = END) -> None:
        position = position_in(table)
        self.session.run(delete(table).where(on_path(table, self.id), position >= start, position < stop))

    def count_from(self, start: int) -> None:
        """Take in the rows that were moved or copied to the current path from position ``start`` on."""
        count, tokens = amount(self.session, self.id, start, END)
        end = branches.message_before(self.session, self.id, END).position + 1
        self.rewritten(
            message_count=self.head.message_count + count, tokens=self.head.tokens + tokens, next_position=end
        )

    def rewrite(self, changes: Sequence[Change]) -> None:
        """Replace messages where they are, and pair the current path again from the first of them."""
        start = min((change.at.position for change in changes if not change.at.branch), default=None)
        if start is not None:
            calls.reopen(self.session, self.id, start)
        tokens = self.head.tokens
        for change in changes:
            [new] = self._held(encoded_messages(self.id, [change.new], first=change.at.position))
            writer.rewrite(self.session, self.id, change.at, change.old.message, new, change.former_indexes)
            tokens += 0 if change.at.branch else new.record.tokens - change.old.tokens
        self.rewritten(tokens=tokens)
        if start is not None:
            self.derive(start)

    def derive(self, start: int) -> None:
        """Work out anew what depends on earlier messages. The earlier calls that they answer must be open."""
        Derivation(self.session, self.head, start).write()

    def rewritten(self, **fields: int) -> None:
        """Note a write that removes or alters stored messages, so that nothing read before it is trusted."""
        self._is_rewritten, self._end = True, None
        self.overwrote(version=self._version, **fields)

    def repaired(self, head: Head) -> None:
        """The same, for a write that leaves the version as it is."""
        self.head, self._is_changed, self._is_rewritten = head, True, True

    def draft(self) -> StoredDraft | None:
        return self._saver.stored_draft(self.session, self.head)

    def end_draft(self, *, as_branch: bool = False) -> None:
        """Keep what has come of a draft, if there is one, as an interrupted reply."""
        if (draft := self.draft()) is None:
            return
        reply = draft.interrupted()
        self.drop_draft(bill=[] if reply else draft.attempts())
        if reply and as_branch:
            at = self.new_branch(branches.message_before(self.session, self.id, END))
            self.add_aside(reply, at, record=draft.record, attempts=draft.attempts())
        elif reply:
            self.add(reply, record=draft.record, attempts=draft.attempts())
            self._version += 1

    def drop_draft(self, *, bill: Sequence[Attempt]) -> None:
        """Remove the draft. ``bill`` has its request, unless its reply will be stored."""
        drafts.remove(self.session, self.id)
        self.overwrote(draft_id=None)
        for attempt in bill:
            requests.enter(self.session, self.head, attempt)

    def _next_head(self) -> Head:
        history_mark = new_mark() if self._is_rewritten else self.head.history_mark
        updated_at = self.head.next_time() if self._time is None else self._time
        return replace(self.head, updated_at=updated_at, write_mark=new_mark(), history_mark=history_mark)

    def _write(self, head: Head, batch: Batch) -> None:
        if not writer.write(self.session, self._stored, head, batch):
            raise Conflict(f"Conversation {self.id!r} was changed by a writer that ignored its lock. Try again.")
        if self._is_rewritten:
            self.session.outdated.append(self.id)
            files.update_holders(self.session, self.id)
        self.head = self._stored = head
        self._is_changed = self._is_rewritten = False
        self._end = None


def not_found(id: str) -> NotFound:
    return NotFound(f"There is no conversation {id!r}. Check the id, or append to it to begin one.")


class Shared:
    """What all handles of one store have in common."""

    def __init__(self, database: Database) -> None:
        self.database, self.saver = database, DraftSaver(database)
        self.refused: dict[str, Attempt] = {}
        """By conversation, the request of the last reply that an append refused. A retry takes it up again."""


class Turn(NamedTuple):
    """The version and the newest reply when a handle was told that it was the model's turn."""

    version: int
    reply_position: int
    reply_nonce: int | None
    is_passed: bool = False
    """The model was asked, and gave nothing to store."""


class Scope(msgspec.Struct):
    """One conversation as one handle may use it. Every read and write of that handle goes through here."""

    shared: Shared
    id: str
    owner: Reach = EVERYONE
    create: bool = True
    incarnation: int | None = None
    """That of the conversation which the handle first read or wrote. It writes to no other."""
    its_owner: str | None = None
    is_guarded: bool = False
    """Whether it refuses to write once the conversation has been redacted again."""
    redacted_version: int | None = None
    access: Access = Access()
    """That of the store which it came from. A view's handle may write no other owner's state."""
    turn: Turn | None = None
    """Set while the handle's last `run_tools` has said "ready", and it has not yet had the model reply."""
    last_streamed: Appended | None = None
    claims: set[int] = set()
    """The marks of those that it took by hand."""
    deleted: set[int] = set()
    """The incarnations that it deleted itself. Another thread that shares the handle may still have one in hand."""

    @property
    def database(self) -> Database:
        return self.shared.database

    @property
    def saver(self) -> DraftSaver:
        return self.shared.saver

    def beside(self, head: Head, *, create: bool) -> "Scope":
        """The same rights, on a conversation that was just made or found."""
        return Scope(
            self.shared,
            head.id,
            self.owner,
            create,
            head.incarnation,
            head.owner,
            self.is_guarded,
            head.redacted_version,
            self.access,
        )

    def permit(self, owner: str | None) -> None:
        """``owner`` is that of the conversation, which exists."""
        if reaches(self.owner, owner):
            return
        if self.owner is None:
            raise NotOwner(f"Conversation {self.id!r} has an owner, and none was named. {REMEDY}")
        raise NotOwner(f"Conversation {self.id!r} does not belong to {self.owner!r}. Use another id.")

    def _must_reach(self, head: Head | None) -> None:
        if head is not None:
            self.permit(head.owner)
        elif not self.create:
            raise not_found(self.id)

    def permitted(self, head: Head | None) -> Head | None:
        """For a head that was read."""
        self._must_reach(head)
        if head is not None:
            self.remember(head)
        return head

    def remember(self, head: Head) -> None:
        if not self._is_bound_to(self.incarnation):
            self.incarnation, self.its_owner = head.incarnation, head.owner
            self.redacted_version = head.redacted_version

    def _is_bound_to(self, incarnation: int | None) -> bool:
        return not (incarnation is None or incarnation in self.deleted or incarnation in self.database.rolled_back)

    def _must_write_to(self, known: int | None, head: Head | None) -> None:
        """``known`` is the incarnation from before ``head`` was read, as another thread may be creating it."""
        self._must_reach(head)
        if (head is None or head.incarnation != known) and self._is_bound_to(known):
            raise NotFound(
                f"Conversation {self.id!r} was deleted since this handle used it, so nothing was changed. "
                "To begin again under that id, take a new handle."
            )
        if self.is_guarded and head and head.incarnation == known and head.redacted_version != self.redacted_version:
            raise Conflict(
                f"Conversation {self.id!r} was redacted since this run began, and what the run holds may repeat the "
                "secret. Nothing was changed. Begin a new run."
            )

    def head(self, session: Session) -> Head | None:
        return self.permitted(read_head(session, self.id))

    @contextmanager
    def transaction(self, *, expect: int | None = None, create: bool = False) -> Iterator[Transaction]:
        """Take the lock, and check the owner and the version. Unless it is to ``create`` it, it may not exist."""
        with self.database.session(Mode.WRITE) as session, self.lock(session, create=create) as log:
            log.must_be_at(expect)
            yield log
        self.note_commit(log)

    def note_commit(self, log: Transaction) -> None:
        if log.exists:
            self.remember(log.head)
        if log.deleted:
            _log.info("Deleted %d message(s) of conversation %r.", log.deleted, self.id)

    def lock(self, session: Session, *, create: bool = False) -> Transaction:
        """The same, within a write that has begun."""
        while True:
            self._must_write_to(self.incarnation, head := lock_head(session, self.id))
            if head is not None:
                return Transaction(session, head, self.saver)
            if not create:
                return Transaction(session, Head(self.id, name_in(self.owner)), self.saver, exists=False)
            if head := self.create_head(session, name_in(self.owner)):
                log = Transaction(session, head, self.saver)
                log.is_new = True
                return log

    def create_head(self, session: Session, owner: str | None) -> Head | None:
        """``None`` if the id is taken."""
        if head := create_head(session, self.id, owner):
            self.database.note_created(head.incarnation)
        return head

    def at_end(self, session: Session) -> Transaction | None:
        """A transaction that takes no lock, and has read the end too. Its write fails if another came first."""
        known = self.incarnation
        if (stored := writer.read_end(session, self.id)) is None:
            return None
        head, end = stored
        self._must_write_to(known, head)
        return Transaction(session, head, self.saver, end=end)

    def read(self, read: Callable[[Session, Head | None], T]) -> T:
        """What ``read`` gives, all from one state of the conversation."""
        return self._in_snapshot(lambda session: read(session, self.head(session)))

    def read_existing(self, read: Callable[[Session, Head], T]) -> T:
        def checked(session: Session, head: Head | None) -> T:
            if head is None:
                raise not_found(self.id)
            return read(session, head)

        return self.read(checked)

    def read_lazily(self, read: Callable[[Sessions], T]) -> T:
        """For a reader that borrows a connection only now and then, and raises `Rewritten` if that went wrong.

        It then reads again in one snapshot, so that no stream of rewrites can starve it.
        """
        with suppress(Rewritten):
            return read(self.database.session)
        return self._in_snapshot(lambda session: read(within(session)))

    def _in_snapshot(self, read: Callable[[Session], T]) -> T:
        while True:
            # A host's transaction need not be a snapshot, so a message can still go between two statements.
            with self.database.session(Mode.SNAPSHOT) as session, suppress(Rewritten):
                return read(session)

    def read_range(
        self, fetch: Callable[[Session, Head, int, int], list[T]], start: int, stop: int | None, last: int | None
    ) -> list[T]:
        """What ``fetch`` gives for the positions from ``start`` up to ``stop``, or for only the ``last`` of those."""

        def read(sessions: Sessions) -> list[T]:
            with sessions() as session:
                if (head := self.head(session)) is None or last == 0:
                    return []
                first: int | None = start
                end = head.next_position if stop is None else min(stop, head.next_position)
                if last is not None and head.message_count == head.next_position:
                    first = max(start, end - last)
                elif last is not None:
                    first = counted_back(session, head.id, start, end, last)
                if not (fetched := [] if first is None else fetch(session, head, first, end)):
                    confirm(session, head)
                return fetched

        return self.read_lazily(read)


def within(session: Session) -> Sessions:
    return lambda: nullcontext(session)
