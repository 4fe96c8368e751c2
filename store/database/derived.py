"""The columns that are worked out from the parts: reading them to check them, and writing them anew."""

import msgspec
from sqlalchemy import ClauseElement, ColumnElement, Table, and_, delete, exists, func, select, update

from store.database.declaring import columns_of
from store.database.session import Session, given, own, statement
from store.database.tables import CallRecord, messages, metadata, parts, tool_calls
from store.model.steps import Row


def _from_start(table: Table) -> list[ColumnElement[bool]]:
    return [own(table), table.c.position >= given("start")]


@statement
def _part_totals() -> ClauseElement:
    whole = func.count() == func.max(parts.c.part_index) + 1
    return (
        select(parts.c.position, func.sum(parts.c.tokens), whole).where(*_from_start(parts)).group_by(parts.c.position)
    )


def part_totals(session: Session, id: str, start: int) -> dict[int, tuple[int, bool]]:
    """For each position: the tokens of its parts, and whether their indexes have no gap."""
    found = session.rows(_part_totals(), conversation=id, start=start)
    return {at: (int(tokens), bool(whole)) for at, tokens, whole in found}


@statement
def _calls() -> ClauseElement:
    columns = columns_of(CallRecord, tool_calls)
    return select(*columns).where(*_from_start(tool_calls)).order_by(tool_calls.c.position, tool_calls.c.part_index)


def call_index(session: Session, id: str, start: int) -> list[CallRecord]:
    return [CallRecord(*found) for found in session.rows(_calls(), conversation=id, start=start)]


def _at(table: Table) -> list[ColumnElement[bool]]:
    """One row of the current path."""
    return [
        own(table),
        *(table.c[name] == given(f"at_{name}") for name in ("position", "part_index") if name in table.c),
    ]


@statement
def _set(table: Table, *names: str) -> ClauseElement:
    return update(table).where(*_at(table)).values({name: given(name) for name in names})


@statement
def _drop_call() -> ClauseElement:
    return delete(tool_calls).where(*_at(tool_calls))


def mend_call_index(session: Session, id: str, stored: list[CallRecord], right: list[CallRecord]) -> None:
    """Only the columns that differ are written, so a call keeps its mark and whatever a later revision added."""
    missing = {(call.position, call.part_index): call for call in right}
    for old in stored:
        at = {"conversation": id, "at_position": old.position, "at_part_index": old.part_index}
        new = missing.pop((old.position, old.part_index), None)
        if new is None:
            session.run(_drop_call(), **at)
        elif new != old:
            changes = {
                name: value for name, value in msgspec.structs.asdict(new).items() if value != getattr(old, name)
            }
            session.run(_set(tool_calls, *changes), **at, **changes)
    session.dialect.insert(session, tool_calls, list(missing.values()))


def replace_places(session: Session, id: str, changes: list[tuple[Row, Row]]) -> None:
    """Each change is a row as it is stored, and as it should be."""
    places = ({"conversation": id, "at_position": row.position, **_place(row)} for _, row in changes)
    if changes:
        session.each(_set(messages, *_place(changes[0][1])), places)
    for stored, row in changes:
        old, new = stored.answers or {}, row.answers or {}
        for index in {index for index, _ in old.items() ^ new.items()}:
            call_position, call_index = new.get(index, (None, None))
            link = {"call_position": call_position, "call_index": call_index}
            session.run(_set(parts, *link), conversation=id, at_position=row.position, at_part_index=index, **link)


def _place(row: Row) -> dict[str, int | None]:
    return {
        "tokens": row.tokens,
        "running_tokens": row.total,
        "turn_position": row.turn,
        "reply_position": row.reply,
        "compaction_position": row.compaction,
        "ready_for": row.ready_for,
        "ready_from": row.ready_from,
    }


@statement
def _strays(table: Table) -> ClauseElement:
    [key] = table.foreign_key_constraints
    has_parent = exists().where(and_(*(link.parent == link.column for link in key.elements)))
    return select(table.c.conversation_id).where(~has_parent).distinct()


def faults_of_the_whole(session: Session) -> list[str]:
    """Damage to the file, and rows that belong to nothing."""
    faults = []
    if session.dialect.name == "sqlite":
        found = session.sql("PRAGMA quick_check")
        faults += [f"The file is damaged, and must be restored: {line}" for (line,) in found if line != "ok"]
    for table in metadata.sorted_tables:
        for (id,) in session.rows(_strays(table)) if table.foreign_keys else ():
            faults.append(f"Conversation {id!r}: rows of {table.name} belong to a row that is missing.")
    return faults
