"""The one writer of messages. It works out every derived column, for a new message and for one whose past changed."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import asdict, replace
from sqlalchemy import (
    JSON,
    ClauseElement,
    ColumnElement,
    Insert,
    LargeBinary,
    Table,
    Text,
    Update,
    bindparam,
    cast,
    column,
    delete,
    exists,
    func,
    literal_column,
    select,
    true,
    update,
)

from store.database import schema
from store.database.encoding import Encoded, is_simple, label
from store.database.schema import SPENT, CallRecord, columns_of, conversations, parts, tool_calls
from store.database.session import (
    CONVERSATION,
    ONE,
    Prepared,
    Session,
    conflicting_insert,
    constant,
    filled_columns,
    in_conversation,
    on_path,
    prepared,
)
from store.errors import DatabaseError
from store.formats.registry import void_calls
from store.log import calls, files, requests
from store.log.branches import on_branch
from store.log.conversations import HEAD, Head, advance_values, advancing
from store.log.messages import BARE_COLUMNS, Location, bare_row, in_range, read_rows
from store.log.records import window_records
from store.model.arguments import END
from store.model.json import dumps
from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import Part, ToolCall, ToolOutput, is_interim, reads_as_failure
from store.model.results import OPEN_STATUSES, Status
from store.model.steps import OpenCall, Place, Placer, Row, reply_of
from store.model.window import ReplyRecord
from store.window.ready import placed

Marks: TypeAlias = Mapping[Place, Status]
"""The statuses that an imported file gives its calls, as if by `Conversation.mark`."""

_MOST_OPEN_CALLS = 64
_MOST_ROWS_AT_ONCE = 64
_MOST_BYTES_AT_ONCE = 2**18
_PLACE_COLUMNS = {
    "tokens": "tokens",
    "running_tokens": "total",
    "turn_position": "turn",
    "reply_position": "reply",
    "compaction_position": "compaction",
    "ready_for": "ready_for",
    "ready_from": "ready_from",
}
"""The columns of a message that depend on the messages before it, each with its field of `Row`."""
_CONTENT_COLUMNS = (
    "role", "pinned", "tokens", "origin", "envelope", "model",
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens",
)  # fmt: skip

_m, _c = schema.messages.c, tool_calls.c
_encode = msgspec.json.Encoder().encode


class End(msgspec.Struct, frozen=True, gc=False):
    """What placing the next message takes."""

    last: Row | None = None
    """Without its message's content."""
    open_calls: Sequence[OpenCall] = ()
    has_all_calls: bool = True

    def placer(self) -> Placer:
        return Placer(self.last, self.open_calls, label)


@prepared
def _end(dialect: str, limit: int) -> ClauseElement:
    before = select(*(_m[name] for name in BARE_COLUMNS)).where(
        on_path(schema.messages), _m.position < bindparam("stop")
    )
    last = before.order_by(_m.position.desc()).limit(ONE).subquery()
    # With the limit spelled out, PostgreSQL keeps its plan.
    open_calls = calls.select_open(dialect).order_by(_c.name).limit(constant(limit)).subquery()
    joined = conversations.outerjoin(last, true()).outerjoin(open_calls, true())
    return select(*HEAD, *open_calls.c, *last.c).select_from(joined).where(in_conversation(conversations))


def read_end(
    session: Session, id: str, stop: int = END, *, most_calls: int = _MOST_OPEN_CALLS
) -> tuple[Head, End] | None:
    """The head, and the end of the path before ``stop``. It is one statement, which sees one moment with no lock."""
    if not (rows := session.rows(_end(session.dialect.name, most_calls + 1), conversation=id, stop=stop)):
        return None
    call, last = slice(len(HEAD), -len(BARE_COLUMNS)), rows[0][-len(BARE_COLUMNS) :]
    open_calls = calls.oldest_first({OpenCall(*row[call]) for row in rows if row[call.start] is not None})
    end = End(
        None if last[0] is None else bare_row(id, last),
        [call for call in open_calls if call.position < stop],
        has_all_calls=len(rows) <= most_calls,
    )
    return Head(*rows[0][: len(HEAD)]), end


def end_before(session: Session, id: str, stop: int) -> End:
    """With all its open calls, however many they are."""
    stored = read_end(session, id, stop, most_calls=END - 1)
    return stored[1] if stored else End()


def end_for(session: Session, id: str, messages: list[Encoded], end: End | None) -> End:
    """The end, with at least the open calls that ``messages`` might answer. ``end`` is it, if it was read already."""
    if end is None:
        stored = read_end(session, id)
        end = stored[1] if stored else End()
    if end.has_all_calls:
        return end
    outputs = [part for encoded in messages for part in encoded.message.content if type(part) is ToolOutput]
    if len(outputs) > _MOST_OPEN_CALLS:  # One statement is then cheaper than a lookup for each.
        return end_before(session, id, END)
    return replace(end, open_calls=calls.answerable_by(session, id, outputs))


class Answer(msgspec.Struct, gc=False):
    """The output for a call that was written earlier."""

    position: int
    part_index: int
    output_position: int
    output_index: int
    answered_at: int
    status: str


class Batch(msgspec.Struct, gc=False):
    """What is written together with a conversation's head."""

    records: dict[Table, Sequence[msgspec.Struct]] = {}
    """Each table comes after the one that it hangs from."""
    answers: list[Answer] = []
    is_small: bool = True


def is_small(messages: list[Encoded]) -> bool:
    """Whether PostgreSQL can take them in one statement."""
    rows = sum([1 + len(encoded.parts) for encoded in messages])
    is_short = rows <= _MOST_ROWS_AT_ONCE and sum([encoded.size for encoded in messages]) <= _MOST_BYTES_AT_ONCE
    return is_short and not any(encoded.blobs for encoded in messages)


def batch_of(
    head: Head,
    messages: list[Encoded],
    at: Location,
    placer: Placer,
    marks: Marks | None,
    *,
    ready: bool,
    record: ReplyRecord | None = None,
) -> Batch:
    """The rows of ``messages`` from ``at`` on, with the version and the time of ``head``.

    They can be ``ready`` to be sent as they are stored only if the placer knows all the open calls. Only an import
    has ``marks``. ``record`` is of the window that the reply answered, and names the tools that need approval.
    """
    rows, failed = [], set()
    for position, encoded in enumerate(messages, at.position):
        stored = encoded.record
        row = placed(placer, position, encoded.message, stored.tokens, ready and encoded.is_simple)
        stored.branch, stored.position = at.branch, position
        stored.version = row.version = head.version
        stored.created_at = row.created_at = encoded.time or head.updated_at
        for name, field in _PLACE_COLUMNS.items():
            setattr(stored, name, getattr(row, field))
        for part in encoded.parts:
            call = row.answers.get(part.part_index) if row.answers else None
            part.branch, part.position = at.branch, position
            part.call_position, part.call_index = call or (None, None)
            if output := _unflagged(encoded.message, part.part_index):
                mark = marks.get(call) if marks and call else None
                part.marked_error = mark == "error" if mark in ("ok", "error") else reads_as_failure(output) or None
                failed |= {(position, part.part_index)} if part.marked_error else set()
        rows.append(row)
    new_calls, answers = _indexed(head, at.branch, rows, marks or {}, failed)
    for entry in new_calls:
        if marks is not None:
            calls.as_copied(entry)
        elif record and entry.name in record.ask and entry.status == "pending":
            entry.status = entry.marked_status = "waiting"
    records: dict[Table, Sequence[msgspec.Struct]] = {
        schema.messages: [encoded.record for encoded in messages],
        parts: [part for encoded in messages for part in encoded.parts],
        tool_calls: new_calls,
        schema.windows: window_records(record, messages),
    }
    # On a branch, an output does not answer a call of the current path until `switch` pairs them.
    return Batch(records, [] if at.branch else answers, is_small(messages))


def _unflagged(message: Message, index: int) -> ToolOutput | None:
    output = message.content[index]
    return output if type(output) is ToolOutput and output.is_error is None else None


def _indexed(
    head: Head, branch: int, rows: list[Row], marks: Mapping[Place, str | None], failed: set[Place]
) -> tuple[list[CallRecord], list[Answer]]:
    """The index entries for the calls in ``rows``, and the answers that ``rows`` give to earlier calls.

    A call's mark is its status until an output comes. ``failed`` are the outputs that were marked as errors.
    """
    index: dict[Place, CallRecord] = {}
    answers: list[Answer] = []
    for row in rows:
        for number, part in enumerate(row.message.content):
            if type(part) is ToolCall:
                index[row.position, number] = CallRecord(
                    conversation_id=head.id,
                    branch=branch,
                    position=row.position,
                    part_index=number,
                    reply_position=reply_of(row),
                    called_at=row.created_at,
                    call_id=label(part.call_id) if part.call_id else None,
                    name=label(part.name),
                    owner=head.owner,
                )
            elif type(part) is ToolOutput and row.answers and number in row.answers and not is_interim(part):
                status = "error" if part.is_error or (row.position, number) in failed else "ok"
                if (call := index.get(row.answers[number])) is None:
                    answers.append(Answer(*row.answers[number], row.position, number, row.created_at, status))
                else:
                    call.status, call.answered_at = status, row.created_at
                    call.output_position, call.output_index = row.position, number
    for place in void_calls(rows) if index else ():
        index[place].marked_status = "void"
    for place, call in index.items():
        if place in marks and marks[place] in (None, *OPEN_STATUSES):
            call.marked_status = marks[place]
        if call.output_position is None:
            call.status = call.marked_status or "pending"
    return list(index.values()), answers


def _answering(number: int) -> Update:
    answer: dict[str, Any] = {name: bindparam(f"answer_{number}_{name}") for name in Answer.__struct_fields__}
    is_the_call = _c.position == answer.pop("position"), _c.part_index == answer.pop("part_index")
    return update(tool_calls).where(on_path(tool_calls), *is_the_call).values(answer)


def _answer_values(number: int, answer: Answer) -> dict[str, Any]:
    return {f"answer_{number}_{name}": value for name, value in asdict(answer).items()}


_ADVANCE, _ANSWER = Prepared(advancing()), Prepared(_answering(0))


def _write_answers(session: Session, id: str, answers: list[Answer]) -> None:
    session.each(_ANSWER, ({"conversation": id, **_answer_values(0, answer)} for answer in answers))


def write(session: Session, seen: Head, new: Head, batch: Batch) -> bool:
    """Store the head and the batch. Writes nothing, and says so, if the conversation is not as it was ``seen``."""
    values = advance_values(seen, new)
    records = {table: rows for table, rows in batch.records.items() if rows}
    if session.dialect.name == "postgresql" and records and batch.is_small:
        values |= {table.name: _encode(rows).decode() for table, rows in records.items()}
        for number, answer in enumerate(batch.answers):
            values |= _answer_values(number, answer)
        billed = filled_columns(records[schema.requests]) if schema.requests in records else ()
        return bool(session.rows(_at_once(tuple(records), len(batch.answers), billed), **values))
    if not session.run(_ADVANCE, **values):
        return False
    for table, rows in records.items():
        if table is schema.requests:
            requests.insert(session, rows)
        else:
            session.insert(table, rows)
    if batch.answers:
        _write_answers(session, new.id, batch.answers)
    return True


def _inserting_json(table: Table, condition: ColumnElement[bool], billed: tuple[bool, ...]) -> Insert:
    """The rows come as one JSON value, so that one prepared statement serves for any number of them.

    Each column is named as seldom as can be, since psycopg parses a statement of over 4 KiB anew at every run.
    """
    columns = [
        column(stored.name, Text if isinstance(stored.type, (Text, LargeBinary)) else stored.type)
        for stored in (compress(table.columns, billed) if table is schema.requests else table.columns)
        if stored.name != "conversation_id"
    ]
    rows = func.json_to_recordset(cast(bindparam(table.name), JSON)).table_valued(*columns)
    rows = rows.render_derived("given", with_types=True)
    values: list[ColumnElement[Any]] = [literal_column("given.*")]
    if table is parts:
        decoded = func.decode(column("data"), literal_column("'base64'"))
        values = [decoded if name == "data" else column(name) for name in rows.c.keys()]  # noqa: SIM118
    source = select(CONVERSATION, *values).select_from(rows).where(condition)
    statement = conflicting_insert(table, "postgresql").from_select(["conversation_id", *rows.c.keys()], source)
    return statement.on_conflict_do_nothing() if table is schema.requests else statement


@prepared
def _at_once(tables: tuple[Table, ...], answers: int, billed: tuple[bool, ...]) -> ClauseElement:
    """All of a write as one statement, which on PostgreSQL can be its own transaction.

    ``billed`` says which columns its rows of the ledger fill.
    """
    head = advancing().returning(ONE.label("advanced")).cte("head")
    has_advanced = exists(select(head.c.advanced))
    query = select(head.c.advanced)
    for table in tables:
        query = query.add_cte(_inserting_json(table, has_advanced, billed).cte(f"new_{table.name}"))
    # Each names its whole key. Joined to a list of answers, the planner could read all calls of the conversation.
    for number in range(answers):
        query = query.add_cte(_answering(number).where(has_advanced).cte(f"answered_{number}"))
    return query


def _of_message(table: Table, id: str, at: Location) -> tuple[ColumnElement[bool], ...]:
    return on_branch(table, id, at.branch), table.c.position == at.position


def rewrite_fields(session: Session, id: str, at: Location, new: Encoded) -> None:
    """Give a stored message all that ``new`` has but its parts."""
    columns = {name: getattr(new.record, name) for name in _CONTENT_COLUMNS if name != "tokens"}
    session.run(update(schema.messages).where(*_of_message(schema.messages, id, at)).values(columns))


def rewrite(
    session: Session, id: str, at: Location, old: Message, new: Encoded, former_indexes: Sequence[int | None]
) -> None:
    """Replace a stored message, on any branch. What depends on other messages is left to `Derivation`.

    For each new part, ``former_indexes`` says which old part it continues. Calls and outputs keep the marks of those.
    """
    rows = session.rows(select(*columns_of(CallRecord, tool_calls)).where(*_of_message(tool_calls, id, at)))
    old_calls = {row.part_index: CallRecord(*row) for row in rows}
    verdicts = dict(session.rows(select(parts.c.part_index, parts.c.marked_error).where(*_of_message(parts, id, at))))
    for table in (tool_calls, parts):
        session.run(delete(table).where(*_of_message(table, id, at)))
    columns = {name: getattr(new.record, name) for name in _CONTENT_COLUMNS}
    session.run(update(schema.messages).where(*_of_message(schema.messages, id, at)).values(columns))
    kept_calls = []
    for index, (record, part, former) in enumerate(zip(new.parts, new.message.content, former_indexes, strict=True)):
        record.branch, record.position = at.branch, at.position
        if output := _unflagged(new.message, index):
            before = None if former is None else _unflagged(old, former)
            record.marked_error = _verdict_after(output, before, verdicts.get(former))
        if type(part) is ToolCall and former is not None and former in old_calls:
            call_id = label(part.call_id) if part.call_id else None
            call = replace(old_calls[former], part_index=index, call_id=call_id, name=label(part.name))
            kept_calls.append(call if _asks_the_same(old.content[former], part) else _without_approval(call))
    session.insert(parts, new.parts)
    session.insert(tool_calls, kept_calls)


def _verdict_after(new: ToolOutput, old: ToolOutput | None, stored: bool | None) -> bool | None:
    """A verdict that the old text explains is made anew. Any other was the host's, and stays."""
    return stored if old is not None and bool(stored) != reads_as_failure(old) else reads_as_failure(new) or None


def _asks_the_same(old: Part, new: ToolCall) -> bool:
    return type(old) is ToolCall and old.name == new.name and dumps(old.args) == dumps(new.args)


def _without_approval(call: CallRecord) -> CallRecord:
    """An approval was for other arguments. That of a call which has ended stays, as a record of why it ran."""
    if call.status not in ("pending", "running") or not (decision := calls.read_decision(call.decision)):
        return call
    status = "waiting" if call.status == "pending" else call.status
    return replace(call, decision=None, status=status, marked_status=status) if decision.approved else call


class Derivation:
    """The current path from ``start`` on as it is stored, beside what appending its messages now would store.

    The earlier calls that those messages answered must have been reopened.
    """

    def __init__(self, session: Session, head: Head, start: int = 0) -> None:
        self._session, self._id = session, head.id
        stored = read_rows(session, head, start, END, files=files.unread(session))
        placer = (end_before(session, head.id, start) if start else End()).placer()
        self.rows = list(self._placed_again(stored, placer, start))
        self.outdated = [(old, new) for old, new in zip(stored, self.rows, strict=True) if old != new]
        """Each as it is stored, and as it should be."""
        index = select(*columns_of(CallRecord, tool_calls)).where(in_range(tool_calls, head.id, start, END))
        self.stored_calls = [CallRecord(*row) for row in session.rows(index.order_by(_c.position, _c.part_index))]
        marks = {(call.position, call.part_index): call.marked_status for call in self.stored_calls}
        failed = select(parts.c.position, parts.c.part_index).where(in_range(parts, head.id, start, END))
        errors = {(position, index) for position, index in session.rows(failed.where(parts.c.marked_error))}
        self.calls, self._answers = _indexed(head, 0, self.rows, marks, errors)
        stored_at = {(call.position, call.part_index): call for call in self.stored_calls}
        for call in self.calls:
            if old := stored_at.get((call.position, call.part_index)):
                call.claim, call.started_at, call.decision = old.claim, old.started_at, old.decision
                if call.output_position is not None or old.output_position is None:
                    call.renewed_at = old.renewed_at
                elif call.claim is None:
                    call.claim = SPENT

    def _placed_again(self, stored: list[Row], placer: Placer, start: int) -> Iterable[Row]:
        p = parts.c
        totals = select(p.position, func.sum(p.tokens), func.count() == func.max(p.part_index) + 1)
        totals = totals.where(in_range(parts, self._id, start, END)).group_by(p.position)
        by_position = {position: (int(tokens), is_whole) for position, tokens, is_whole in self._session.rows(totals)}
        expected = placer.last.position + 1 if placer.last else 0
        for old in stored:
            tokens, is_whole = by_position.get(old.position, (0, True))
            if not is_whole:
                raise DatabaseError(
                    f"Message {old.position} in conversation {self._id!r} lacks a part. Restore it from a backup."
                )
            row = placed(placer, old.position, old.message, MESSAGE_OVERHEAD + tokens, is_simple(old.message))
            if old.position != expected:  # Pruned messages still count in the running total.
                row.total = max(row.total, old.total)
            row.version, row.created_at, expected = old.version, old.created_at, old.position + 1
            yield row

    def write(self) -> None:
        """Store what differs."""
        session, id = self._session, self._id
        places = (
            {"at": row.position, **{name: getattr(row, field) for name, field in _PLACE_COLUMNS.items()}}
            for _, row in self.outdated
        )
        session.each(
            update(schema.messages).where(on_path(schema.messages, id), _m.position == bindparam("at")), places
        )
        session.each(update(parts).where(*_is_part(parts, id)), self._changed_links())
        stored = {(call.position, call.part_index): call for call in self.stored_calls}
        changed = [call for call in self.calls if stored.get((call.position, call.part_index)) != call]
        wrong = stored.keys() - {(call.position, call.part_index) for call in self.calls}
        wrong |= {(call.position, call.part_index) for call in changed}
        session.each(delete(tool_calls).where(*_is_part(tool_calls, id)), ({"at": at, "index": n} for at, n in wrong))
        session.insert(tool_calls, changed)
        _write_answers(session, id, self._answers)

    def _changed_links(self) -> Iterable[dict[str, int | None]]:
        for stored, row in self.outdated:
            old, new = stored.answers or {}, row.answers or {}
            for index in {index for index, _ in old.items() ^ new.items()}:
                position, call_index = new.get(index, (None, None))
                yield {"at": row.position, "index": index, "call_position": position, "call_index": call_index}


def _is_part(table: Table, id: str) -> tuple[ColumnElement[bool], ...]:
    return on_path(table, id), table.c.position == bindparam("at"), table.c.part_index == bindparam("index")
