"""Writing an append."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    JSON,
    ClauseElement,
    ColumnElement,
    Insert,
    LargeBinary,
    Table,
    TableValuedAlias,
    Text,
    Update,
    cast,
    column,
    exists,
    func,
    insert,
    literal_column,
    select,
    update,
)

from store.database.conversations import Head, advance_values, advancing
from store.database.declaring import columns_of
from store.database.postgresql import sqlstate
from store.database.records import Answer
from store.database.session import Session, given, own, statement
from store.database.tables import (
    AppendRecord,
    CallRecord,
    MessageRecord,
    PartRecord,
    SpendRecord,
    WindowRecord,
    appends,
    messages,
    parts,
    spend,
    tool_calls,
    windows,
)

_MOST_PARTS_AT_ONCE = 64
_MOST_BYTES_AT_ONCE = 2**18
_TABLES = (messages, parts, tool_calls, appends, spend, windows)
_encode = msgspec.json.Encoder().encode


class Batch(msgspec.Struct, gc=False):
    """All that one append writes."""

    seen: Head
    new: Head
    messages: list[MessageRecord]
    parts: list[PartRecord]
    calls: list[CallRecord]
    answers: list[Answer]
    keyed: list[AppendRecord]
    size: int
    spent: Sequence[SpendRecord] = ()
    windows: Sequence[WindowRecord] = ()

    def records(self) -> tuple[Sequence[msgspec.Struct], ...]:
        return self.messages, self.parts, self.calls, self.keyed, self.spent, self.windows


def _advancing(keyed: bool) -> Update:
    return advancing(~exists().where(own(appends), appends.c.key == given("key"))) if keyed else advancing()


def _answering(number: int) -> Update:
    answer = {name: given(f"answer_{number}_{name}") for name in Answer.__struct_fields__}
    call = tool_calls.c
    changes = {name: answer[name] for name in ("output_position", "output_index", "status")}
    return (
        update(tool_calls)
        .where(own(tool_calls), call.position == answer["position"], call.part_index == answer["part_index"])
        .values(**changes, answered_at=given("new_updated_at"))
    )


def _answer_values(number: int, answer: Answer) -> dict[str, Any]:
    return {f"answer_{number}_{name}": value for name, value in msgspec.structs.asdict(answer).items()}


_advance = statement(_advancing)
_answer = statement(_answering)


def write(session: Session, batch: Batch) -> bool:
    """In a transaction. Writes nothing, and says so, if the conversation has changed or the key has been used."""
    if session.dialect.name == "postgresql" and is_small(batch):
        return _write_at_once(session, batch)
    values = _values(batch)
    if not session.run(_advance(bool(batch.keyed)), **values):
        return False
    for table, records in zip(_TABLES, batch.records(), strict=True):
        if records:
            session.dialect.insert(session, table, records)
    if batch.answers:
        session.each(_answer(0), (values | _answer_values(0, answer) for answer in batch.answers))
    return True


def answer_call(session: Session, id: str, answer: Answer, time: int) -> None:
    session.run(_answer(0), conversation=id, new_updated_at=time, **_answer_values(0, answer))


def _values(batch: Batch) -> dict[str, Any]:
    values = advance_values(batch.seen, batch.new)
    if batch.keyed:
        values["key"] = batch.keyed[0].key
    return values


def is_small(batch: Batch) -> bool:
    return len(batch.parts) + len(batch.messages) <= _MOST_PARTS_AT_ONCE and batch.size <= _MOST_BYTES_AT_ONCE


def write_alone(session: Session, batch: Batch) -> bool:
    """`write` for a small batch on PostgreSQL, as one statement that is its own transaction: one trip in all."""
    try:
        return _write_at_once(session, batch)
    except session.dialect.driver_error as error:
        # On a server whose default isolation is stricter, losing the race is an error.
        if sqlstate(error) == "40001":
            return False
        raise


def _write_at_once(session: Session, batch: Batch) -> bool:
    values = _values(batch)
    for table, records in zip(_TABLES, batch.records(), strict=True):
        if records:
            values[table.name] = _encode(records).decode()
    for number, answer in enumerate(batch.answers):
        values |= _answer_values(number, answer)
    query = _at_once(tuple(map(bool, batch.records())), len(batch.answers))
    return bool(session.rows(query, **values))


def _recordset(table: Table) -> TableValuedAlias:
    """Rows that come as one JSON value, so that one prepared statement serves for any number of them."""
    columns = [
        column(one.name, Text if isinstance(one.type, (Text, LargeBinary)) else one.type)
        for one in table.columns
        if one.name != "conversation_id"
    ]
    rows = func.json_to_recordset(cast(given(table.name), JSON))
    return rows.table_valued(*columns).render_derived("given", with_types=True)


def _inserting(table: Table, condition: ColumnElement[bool]) -> Insert:
    """Each column is named as seldom as can be, since psycopg parses a statement of over 4 KiB anew at every run."""
    rows = _recordset(table)
    values: list[ColumnElement[Any]] = [literal_column("given.*")]
    if table is parts:
        decoded = func.decode(column("data"), literal_column("'base64'"))
        values = [decoded if one.name == "data" else column(one.name) for one in rows.c]
    source = select(given("conversation"), *values).select_from(rows).where(condition)
    return insert(table).from_select(["conversation_id", *rows.c.keys()], source)


@statement
def _at_once(has_records: tuple[bool, ...], answers: int) -> ClauseElement:
    head = _advancing(has_records[_TABLES.index(appends)]).returning(literal_column("1").label("advanced")).cte("head")
    advanced = exists(select(head.c.advanced))
    query = select(head.c.advanced)
    for table, wanted in zip(_TABLES, has_records, strict=True):
        if wanted:
            query = query.add_cte(_inserting(table, advanced).cte(f"new_{table.name}"))
    # Each names its whole key. Joined to a list of answers, the planner could read all calls of the conversation.
    for number in range(answers):
        query = query.add_cte(_answering(number).where(advanced).cte(f"answered_{number}"))
    return query


@statement
def _keyed() -> ClauseElement:
    return select(*columns_of(AppendRecord, appends)).where(own(appends), appends.c.key == given("key"))


def earlier_append(session: Session, id: str, key: str) -> AppendRecord | None:
    found = session.row(_keyed(), conversation=id, key=key)
    return AppendRecord(*found) if found else None
