"""Reading messages by ranges of their key, and finding where one is stored."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import replace
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Table,
    and_,
    bindparam,
    case,
    exists,
    func,
    select,
    union_all,
)

from store.database.encoding import DECODING_ERRORS, decode_message, decode_part, decode_simple_part
from store.database.schema import Record, columns_of, conversations, messages, parts
from store.database.session import (
    CONVERSATION,
    ONE,
    ZERO,
    Prepared,
    Session,
    constant,
    in_conversation,
    on_path,
    prepared,
)
from store.errors import Conflict, DatabaseError, InvalidArgument, NotFound
from store.log import branches
from store.log.branches import ROOT, Parent, on_branch
from store.log.conversations import Head, read_head
from store.log.files import FileLost, FileReader, with_files
from store.model import arguments
from store.model.arguments import END
from store.model.message import Message, given_id, parse_given_id
from store.model.parts import Part
from store.model.results import Entry, as_time
from store.model.steps import Place, Row

SPARE_ROWS = 8
_IDS_AT_ONCE = 32

_m, _p = messages.c, parts.c
_START: ColumnElement[int] = bindparam("start")
_STOP: ColumnElement[int] = bindparam("stop")
_ONLY_IN_PARTS = set(_p.keys()) - set(_m.keys())


class Rewritten(Exception):
    """The conversation was rewritten since its head was read, so the reading must begin again."""


def confirm(session: Session, head: Head) -> None:
    """Raises `Rewritten` unless all that was read since ``head`` belongs to it."""
    now = read_head(session, head.id)
    if now is None or now.history_mark != head.history_mark:
        raise Rewritten


def is_intact() -> ColumnElement[bool]:
    """`confirm` as a condition, so that a statement finds no rows of a later history."""
    return exists().where(in_conversation(conversations), conversations.c.history_mark == bindparam("history_mark"))


def in_range(table: Table, id: Any = CONVERSATION, start: Any = _START, stop: Any = _STOP) -> ColumnElement[bool]:
    """The rows of the current path from position ``start`` up to ``stop``."""
    return and_(on_path(table, id), table.c.position >= start, table.c.position < stop)


def damaged(conversation: str, position: int, index: int | None = None) -> DatabaseError:
    what = "The envelope" if index is None else f"Part {index}"
    return DatabaseError(
        f"{what} of message {position} in conversation {conversation!r} cannot be decoded. Restore it from a backup."
    )


class _Joined(Record):
    """A message joined to one of its parts. A message with no parts has one such row, with no ``body``."""

    position: int
    role: str
    origin: str | None
    envelope: str | None
    body: str | None
    exact_json: str | None
    data: bytes | None
    files: str | None


class _JoinedEntry(_Joined):
    version: int
    created_at: int
    tokens: int
    nonce: int


class _JoinedRow(_Joined):
    tokens: int
    running_tokens: int
    turn_position: int | None
    reply_position: int | None
    compaction_position: int | None
    ready_for: int | None
    ready_from: int | None
    call_position: int | None
    call_index: int | None
    version: int
    created_at: int


J = TypeVar("J", bound=_Joined)


def page_start() -> ColumnElement[Any]:
    """Where the last ``tokens`` of the range begin. The running totals tell that without reading any part.

    A few rows more are taken, back to where the turn opened, since a window that is cut there needs them.
    """
    earliest = _m.position - constant(SPARE_ROWS)
    spare = case((_m.turn_position > earliest, _m.turn_position), else_=earliest)
    backwards = select().where(in_range(messages)).order_by(_m.position.desc()).limit(ONE).correlate(None)
    total = backwards.add_columns(_m.running_tokens).scalar_subquery()
    reached = backwards.add_columns(spare).where(_m.running_tokens <= total - bindparam("tokens"))
    return func.coalesce(reached.scalar_subquery(), bindparam("start"))


@prepared
def _range(record: type[_Joined], dialect: str, *, is_paged: bool, is_aside: bool) -> ClauseElement:
    def is_ours(table: Table) -> ColumnElement[bool]:
        return on_branch(table, CONVERSATION, bindparam("branch")) if is_aside else on_path(table)

    def is_wanted(table: Table) -> ColumnElement[bool]:
        start = page_start() if is_paged else bindparam("start")
        return and_(is_ours(table), table.c.position >= start, table.c.position < bindparam("stop"))

    outer: FromClause = messages
    inner: FromClause = parts
    conditions = [is_intact()]
    if dialect == "sqlite":
        joined = messages.outerjoin(parts, and_(is_ours(parts), _p.position == _m.position))
        conditions.append(is_wanted(messages))
    else:
        # PostgreSQL cannot run a full join as a nested loop, which it would choose, at a quadratic cost, for a long
        # conversation that its statistics take for a short one.
        outer, inner = (select(table).where(is_wanted(table)).subquery() for table in (messages, parts))
        joined = outer.join(inner, inner.c.position == outer.c.position, full=True)
    columns = columns_of(record, outer, **{name: inner.c[name] for name in _ONLY_IN_PARTS})
    return select(*columns).select_from(joined).where(*conditions).order_by(outer.c.position, inner.c.part_index)


def _read(
    session: Session,
    record: type[J],
    head: Head,
    start: int,
    stop: int,
    *,
    tokens: int | None = None,
    branch: int = 0,
    files: FileReader | None = None,
) -> Iterator[tuple[J, Message, int]]:
    """Each row with its message and its part's index. A message has all its parts once the rows have run out."""
    query = _range(record, session.dialect.name, is_paged=tokens is not None, is_aside=branch != 0)
    values = {"start": start, "stop": stop, "tokens": tokens, "branch": branch, "history_mark": head.history_mark}
    position = None
    rows = list(starmap(record, session.rows(query, conversation=head.id, **values)))
    files = files or FileReader(session)
    if columns := [joined.files for joined in rows if joined.files]:
        files.fetch(columns)
    for joined in rows:
        index = None
        try:
            if joined.position != position:
                position = joined.position
                content: list[Part] = []
                message = decode_message(joined.role, joined.origin, joined.envelope, content)
            index = len(content)
            if (body := joined.body) is not None and joined.data is None:
                content.append(decode_simple_part(body))
            elif body is not None:
                content.append(files.part(body, joined.exact_json, joined.data, joined.files))
        except FileLost:
            confirm(session, head)
            raise
        except DECODING_ERRORS as error:
            raise damaged(head.id, joined.position, index) from error
        yield joined, message, index


def read_messages(
    session: Session, head: Head, start: int, stop: int, *, branch: int = 0, files: FileReader | None = None
) -> list[Message]:
    rows = _read(session, _Joined, head, start, stop, branch=branch, files=files)
    return [message for _, message, index in rows if not index]


def entries_on(
    session: Session, head: Head, start: int, stop: int, *, branch: int = 0, files: FileReader | None = None
) -> list[Entry]:
    """They lack their number of alternatives."""
    return [
        Entry(
            joined.position,
            joined.version,
            as_time(joined.created_at),
            joined.tokens,
            message,
            message.id or given_id(joined.position, joined.nonce),
        )
        for joined, message, index in _read(session, _JoinedEntry, head, start, stop, branch=branch, files=files)
        if not index
    ]


def read_entries(session: Session, head: Head, start: int, stop: int) -> list[Entry]:
    """Those of the current path, each with its number of alternatives."""
    # The counts come first, since reading the messages finds none if the conversation was rewritten meanwhile.
    counts = branches.counts_on_path(session, head.id, start, stop)
    entries = entries_on(session, head, start, stop)
    for parent, count in counts:
        if (at := bisect_right(entries, parent, key=attrgetter("position"))) < len(entries):
            entries[at] = replace(entries[at], branches=count + 1)
    return entries


def read_rows(
    session: Session, head: Head, start: int, stop: int, *, tokens: int | None = None, files: FileReader | None = None
) -> list[Row]:
    """With ``tokens``, only as much of the range's end as holds that many."""
    rows: list[Row] = []
    for joined, message, index in _read(session, _JoinedRow, head, start, stop, tokens=tokens, files=files):
        if not index:
            rows.append(row := _as_row(joined, message))
        if joined.call_position is not None and joined.call_index is not None:
            row.answers = row.answers or {}
            row.answers[index] = joined.call_position, joined.call_index
    return rows


def _as_row(joined: _JoinedRow, message: Message) -> Row:
    return Row(
        joined.position,
        message,
        joined.tokens,
        joined.running_tokens,
        joined.turn_position,
        joined.reply_position,
        joined.compaction_position,
        joined.ready_for,
        joined.ready_from,
        joined.version,
        joined.created_at,
    )


BARE_COLUMNS = [name for name in _JoinedRow.__struct_fields__ if name not in _ONLY_IN_PARTS]
"""What `bare_row` takes. After the envelope, they are in the order of `Row`'s fields."""


def bare_row(id: str, values: Sequence[Any]) -> Row:
    """A message without its content, which is all that placing the next one takes."""
    position, role, origin, envelope, *place = values
    try:
        return Row(position, decode_message(role, origin, envelope, []), *place)
    except DECODING_ERRORS as error:
        raise damaged(id, position) from error


PART_COLUMNS = ("body", "exact_json", "data", "files")


def stored_part(
    session: Session, id: str, place: Place, body: str, exact_json: str | None, data: bytes | None, files: str | None
) -> Part:
    """From its `PART_COLUMNS`. Unless they were read in a snapshot, do both in `with_files`."""
    try:
        if files is None:
            return decode_part(body, exact_json, data)
        return FileReader(session).part(body, exact_json, data, files)
    except DECODING_ERRORS as error:
        raise damaged(id, *place) from error


def read_part(session: Session, id: str, place: Place, branch: int = 0) -> Part | None:
    query = select(*_p[PART_COLUMNS]).where(on_branch(parts, id, branch))

    def read() -> Part | None:
        row = session.row(query.where(_p.position == place[0], _p.part_index == place[1]))
        return None if row is None else stored_part(session, id, place, *row)

    return with_files(read)


def amount(session: Session, id: str, start: int, stop: int) -> tuple[int, int]:
    """The messages in a range, and their tokens."""
    count, tokens = session.row(select(func.count(), func.sum(_m.tokens)).where(in_range(messages, id, start, stop)))
    return count, int(tokens or 0)


def reached_by(session: Session, id: str, start: int, stop: int, tokens: int) -> int:
    """Where the part of a range ends that holds its first message and over ``tokens`` more."""
    onwards = select().where(in_range(messages, id, start, stop)).order_by(_m.position).limit(ONE).correlate(None)
    total = onwards.add_columns(_m.running_tokens).scalar_subquery()
    position: int | None = session.value(onwards.add_columns(_m.position).where(_m.running_tokens > total + tokens))
    return stop if position is None else position + 1


def counted_back(session: Session, id: str, start: int, stop: int, count: int) -> int | None:
    """Where the last ``count`` messages of a range begin. A prune leaves gaps, so that is no mere subtraction."""
    newest = select(_m.position).where(in_range(messages, id, start, stop)).order_by(_m.position.desc()).limit(count)
    position: int | None = session.value(select(func.min(newest.subquery().c.position)))
    return position


def nonce_at(session: Session, id: str, position: int) -> int | None:
    nonce: int | None = session.value(_NONCE, conversation=id, position=position)
    return nonce


_NONCE = Prepared(select(_m.nonce).where(on_path(messages), _m.position == bindparam("position")))


class Location(Record):
    """Every index has these two columns. If a query asked for more, SQLite would pass over the index of ids."""

    branch: int
    """0 for the current path."""
    position: int


_LOCATIONS = select(*columns_of(Location, messages))
_BRANCH = _m.branch + ZERO
"""The sum keeps the planner from choosing the primary key, and repeats the condition of the index of nonces."""
_SAME = _LOCATIONS.where(_m.position == bindparam("position"), _m.nonce == bindparam("nonce"))
_BY_NONCE = Prepared(union_all(_SAME.where(on_path(messages)), _SAME.where(in_conversation(messages), _BRANCH != ZERO)))
_NAMED = _LOCATIONS.where(in_conversation(messages), _m.id == bindparam("id"))
_BY_ID = Prepared(_NAMED.order_by(_BRANCH != ZERO, _BRANCH.desc()).limit(ONE))
"""Several branches can have a host's id. The current path comes first, then the one that was set aside last."""


def entry_at(session: Session, head: Head, at: Location) -> Entry:
    if not (entries := entries_on(session, head, at.position, at.position + 1, branch=at.branch)):
        raise Rewritten
    return entries[0]


def location_of(session: Session, id: str, message: Parent) -> Location | None:
    """``None`` if that message is gone."""
    if message == ROOT:
        return Location(0, ROOT.position)
    row = session.row(_BY_NONCE, conversation=id, position=message.position, nonce=message.nonce)
    return Location(*row) if row else None


def _with_given_id(session: Session, id: str, message_id: str) -> Location | None:
    numbers = parse_given_id(message_id)
    return location_of(session, id, Parent(*numbers)) if numbers else None


def locate(session: Session, id: str, where: int | str) -> Location:
    """What a caller's ``where`` names: a position on the current path, or the id of a message on any branch."""
    if isinstance(where, str):
        row = session.row(_BY_ID, conversation=id, id=arguments.name(where, "The message's id"))
        location, what = Location(*row) if row else _with_given_id(session, id, where), f"with the id {where!r}"
    elif type(where) is int:
        position = min(arguments.number(where, "The position"), END)
        location = None if nonce_at(session, id, position) is None else Location(0, position)
        what = f"at position {position}"
    else:
        raise InvalidArgument(f"Name a message by its position or its id, not by a {type(where).__name__}.")
    if location is None:
        raise NotFound(f"Conversation {id!r} has no message {what}. Take one from entries().")
    return location


def position_on_path(session: Session, id: str, where: int | str) -> int:
    location = locate(session, id, where)
    if location.branch:
        raise NotFound(f"The message {where!r} is on a branch that was set aside. Switch to it first.")
    return location.position


@prepared
def _ids_on_path(count: int) -> ClauseElement:
    is_named = _m.id.in_([bindparam(f"id_{number}") for number in range(count)])
    return select(_m.id).where(in_conversation(messages), is_named, _BRANCH == ZERO)


def _taken_ids(session: Session, id: str, message_ids: list[str]) -> Iterator[str]:
    seen = set()
    for message_id in message_ids:
        if message_id in seen or _with_given_id(session, id, message_id):
            yield message_id
        seen.add(message_id)
    count = 1 if len(message_ids) == 1 else _IDS_AT_ONCE
    for start in range(0, len(message_ids), count):
        values = {f"id_{n}": message_ids[min(start + n, len(message_ids) - 1)] for n in range(count)}
        yield from session.column(_ids_on_path(count), conversation=id, **values)


def refuse_taken_ids(session: Session, id: str, message_ids: list[str]) -> None:
    """An id may not be repeated, nor be on the current path, nor be one that the store gave on any branch."""
    for message_id in _taken_ids(session, id, message_ids):
        raise Conflict(
            f"Two messages of conversation {id!r} would have the id {message_id!r}, so nothing was changed. "
            "Give each message an id of its own."
        )


def entry(session: Session, head: Head, where: int | str) -> Entry:
    at = locate(session, head.id, where)
    parent = branches.message_before(session, head.id, at.position, branch=at.branch)
    count = branches.count_below(session, head.id, parent) + len(_following(session, head.id, parent))
    return replace(entry_at(session, head, at), branches=count)


def alternatives(session: Session, head: Head, where: int | str) -> list[Entry]:
    # After truncate(keep=True), there are alternatives where no message is.
    at = Location(0, where) if type(where) is int and where == head.next_position else locate(session, head.id, where)
    parent = branches.message_before(session, head.id, at.position, branch=at.branch)
    set_aside = branches.hanging_from(session, head.id, parent)
    firsts = [Location(branch.branch, branch.first_position) for branch in set_aside]
    firsts += _following(session, head.id, parent)
    entries = [replace(_reachable(session, head, first), branches=len(firsts)) for first in firsts]
    return sorted(entries, key=attrgetter("created_at"))


def _reachable(session: Session, head: Head, at: Location) -> Entry:
    """The entry, with an id that leads to it. The host's own does not if another version of the message has it too."""
    found = entry_at(session, head, at)
    if found.message.id is None or locate(session, head.id, found.id) == at:
        return found
    nonce = session.value(select(_m.nonce).where(on_branch(messages, head.id, at.branch), _m.position == at.position))
    return replace(found, id=given_id(at.position, nonce))


def _following(session: Session, id: str, parent: Parent) -> list[Location]:
    """The message after ``parent`` on that one's own branch, if there is one."""
    if (at := location_of(session, id, parent)) is None:
        return []
    position = branches.position_after(session, id, parent.position, branch=at.branch)
    return [] if position is None else [Location(at.branch, position)]
