"""Writing the messages that a file adds to a conversation, on any branch and under the file's own times."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from store.database import branches, calls, importing, reading, tables
from store.database.appending import answer_call
from store.database.branches import ROOT, Parent
from store.database.codec import label
from store.database.conversations import Head
from store.database.ledger import spend_records
from store.database.records import Encoded, call_records, encoded
from store.database.scanning import PAGE_BYTES
from store.database.session import Session
from store.errors import Conflict
from store.formats.extras import is_compaction
from store.model.message import Message
from store.model.parts import ToolOutput
from store.model.results import OPEN_STATUSES, Status, as_microseconds
from store.model.steps import Place, Placer, Row, parse_ref
from store.model.validation import checked
from store.repository.arguments import LAST_POSITION
from store.repository.branching import branch_of
from store.repository.locating import refuse_taken_ids
from store.transfer.match import Match, Stored, nonce_of
from store.transfer.transcript import Transcript
from store.window.ready import placed

Statuses = dict[Place | None, Status]

_LAST_TIME = as_microseconds(datetime(9999, 1, 1, tzinfo=UTC))


def times_of(transcript: Transcript) -> list[int]:
    """In microseconds. A message with no time has that of the one before, or the file's first, or else the present."""
    given = [node.time and 1000 * node.time for node in transcript.nodes]
    known = [one if one and 0 < one < _LAST_TIME else None for one in given]
    first = next(filter(None, known), time.time_ns() // 1000)
    times: list[int] = []
    newest_after: dict[int | None, int] = {}
    for node, own in zip(transcript.nodes, known, strict=True):
        at = own or (first if node.parent is None else times[node.parent])
        # Alternatives are listed by their times, so they must not have the same one.
        if node.parent in newest_after and (own is None or own // 1000 == newest_after[node.parent] // 1000):
            at = max(at, newest_after[node.parent] + 1)
        newest_after[node.parent] = at
        times.append(at)
    return times


class Grafter:
    """The caller holds the conversation's lock, and stores the head that `at_the_end` returns."""

    def __init__(self, session: Session, transcript: Transcript, match: Match) -> None:
        self._session, self._transcript, self._match = session, transcript, match
        self.times = times_of(transcript)

    def at_the_end(self, head: Head, run: list[int]) -> Head:
        """``run`` are nodes, each the parent of the next, that go after the last message of the current path."""
        session, id = self._session, head.id
        last = reading.last_row(session, id, head.next_position) if head.message_count else None
        placer = Placer(last, calls.open_calls(session, id, LAST_POSITION) if last else (), label)
        tokens = self._write(head, 0, head.next_position, run, placer)
        count = len(run)
        return replace(
            head,
            message_count=head.message_count + count,
            tokens=head.tokens + tokens,
            next_position=head.next_position + count,
        )

    def aside(self, head: Head, run: list[int]) -> None:
        """A run that is not on the current path continues its parent's branch if that ends there, or begins one."""
        session, nodes = self._session, self._transcript.nodes
        above = nodes[run[0]].parent
        before = [] if above is None else self._transcript.path(above)
        _refuse_repeated_ids([nodes[at].message for at in (*before, *run)])
        parent = ROOT if above is None else self._match.stored[above].as_parent
        branch = branch_of(session, head.id, parent)
        if not branch or branches.position_after(session, head.id, branch, parent.position) is not None:
            branch = branches.hang(session, head.id, parent, len(before), head.version)
        placer = Placer(spelled=label)
        for position, at in enumerate(before):
            placer.place(position, nodes[at].message, 0, is_compaction)
        self._write(head, branch, len(before), run, placer)

    def _write(self, head: Head, branch: int, start: int, run: list[int], placer: Placer) -> int:
        """Returns the tokens."""
        nodes, tokens = self._transcript.nodes, 0
        statuses = {parse_ref(ref): status for at in run for ref, status in nodes[at].statuses.items()}
        self._continue_reply(head, run[0])
        for batch in self._batches(head.id, start, run):
            given, rows = list(batch.values()), []
            if not branch:
                refuse_taken_ids(self._session, head.id, given)
            for position, (at, one) in enumerate(batch.items(), start):
                rows.append(self._placed(at, one, position, branch, head.version, placer))
                _mark_outputs(one, rows[-1], statuses)
            self._insert(head, branch, given, rows, statuses)
            start, tokens = start + len(rows), tokens + sum(row.tokens for row in rows)
        return tokens

    def _continue_reply(self, head: Head, first: int) -> None:
        """A reply that the last import found unfinished was entered as a request. It is now entered at its end."""
        nodes = self._transcript.nodes
        if (above := nodes[first].parent) is not None and nodes[first].message.role == "assistant":
            message, stored = nodes[above].message, self._match.stored[above]
            if message.role == "assistant" and message.usage is None and message.stop_reason is None:
                importing.unspend(self._session, head.id, [(stored.created_at, stored.nonce)])

    def _batches(self, id: str, start: int, run: list[int]) -> Iterator[dict[int, Encoded]]:
        """The ledger and the statuses of calls are worked out from whole replies, so no batch ends inside one."""
        batch: dict[int, Encoded] = {}
        size = 0
        for position, at in enumerate(run, start):
            message = self._transcript.nodes[at].message
            if size > PAGE_BYTES and message.role != "assistant":
                yield batch
                batch, size = {}, 0
            batch[at] = encoded(id, checked(message, position))
            size += 500 + batch[at].size
        yield batch

    def _placed(self, at: int, one: Encoded, position: int, branch: int, version: int, placer: Placer) -> Row:
        record, nonce = one.record, nonce_of(self._transcript.nodes[at])
        if nonce is not None and Parent(position, nonce) not in self._match.taken:
            record.nonce = nonce
        row = placed(placer, position, one.message, record.tokens, one.is_simple)
        row.version, row.created_at = version, self.times[at]
        record.branch, record.position, record.version, record.created_at = branch, position, version, row.created_at
        record.running_tokens, record.ready_for, record.ready_from = row.total, row.ready_for, row.ready_from
        record.turn_position, record.reply_position, record.compaction_position = row.turn, row.reply, row.compaction
        for part in one.parts:
            part.branch, part.position = branch, position
            part.call_position, part.call_index = (row.answers or {}).get(part.part_index, (None, None))
        self._match.stored[at] = Stored(branch, position, record.nonce, row.created_at)
        return row

    def _insert(self, head: Head, branch: int, given: list[Encoded], rows: list[Row], statuses: Statuses) -> None:
        session = self._session
        failed = {(part.position, part.part_index) for one in given for part in one.parts if part.marked_error}
        new_calls, answers = call_records(head.id, head.owner, rows)
        for call in new_calls:
            call.branch, status = branch, statuses.get((call.position, call.part_index))
            if status in OPEN_STATUSES:
                call.marked_status = status
            if call.output_position is None:
                call.status = call.marked_status or call.status
            elif (call.output_position, call.output_index) in failed:
                call.status = "error"
        times = {one.record.nonce: one.record.created_at for one in given}
        spent = [replace(one, spent_at=times[one.nonce]) for one in spend_records(given, head.owner, 0)]
        if head.version > 1:  # The ledger still has the replies that were imported before and removed since.
            importing.unspend(session, head.id, [(one.spent_at, one.nonce) for one in spent])
        session.dialect.insert(session, tables.messages, [one.record for one in given])
        session.dialect.insert(session, tables.parts, [part for one in given for part in one.parts])
        session.dialect.insert(session, tables.tool_calls, new_calls)
        session.dialect.insert(session, tables.spend, spent)
        for answer in () if branch else answers:  # On a branch, `switch` pairs them.
            answer.status = "error" if (answer.output_position, answer.output_index) in failed else answer.status
            answer_call(session, head.id, answer, rows[answer.output_position - rows[0].position].created_at)


def _mark_outputs(one: Encoded, row: Row, statuses: Statuses) -> None:
    for index, call in (row.answers or {}).items():
        output = one.message.content[index]
        if statuses.get(call) in ("ok", "error") and type(output) is ToolOutput and output.is_error is None:
            one.parts[index].marked_error = statuses[call] == "error"


def _refuse_repeated_ids(path: list[Message]) -> None:
    seen: set[str] = set()
    for id in filter(None, (message.id for message in path)):
        if id in seen:
            raise Conflict(f"two messages on one of its branches have the id {id!r}.")
        seen.add(id)
