"""Rows that an earlier format stored, brought up to date after a migration or the restore of an archive.

A migration cannot do this itself, since it takes today's code to read a message. No step holds more than one reply in
memory, and each does nothing to rows that are up to date. The version and the times stay, since no message changes.
"""

from collections import Counter
from collections.abc import Callable
from itertools import groupby, pairwise, starmap
from operator import itemgetter
from typing import Any

from sqlalchemy import Column, ColumnElement, and_, bindparam, exists, func, select, update

from store.database.encoding import encoded
from store.database.schema import conversations, messages, parts, state, tool_calls
from store.database.session import CONVERSATION, ONE, Prepared, Session, in_conversation, is_current, on_path, with_key
from store.formats.registry import void_calls
from store.log import calls, files
from store.log.conversations import Head, ids_after, read_head
from store.log.messages import PART_COLUMNS, in_range, read_rows, stored_part
from store.log.state import LARGE, Values
from store.model.arguments import END
from store.model.message import Message
from store.window.ready import taking_it_unchanged

_PAGE = 1_000

_m, _p, _c, _s = messages.c, parts.c, tool_calls.c, state.c
_MAY_HOLD_BYTES = and_(_p.data.is_not(None), _p.files.is_(None), _p.type.in_(["InlineData", "ToolOutput"]))
_IS_LARGE = and_(_s.files.is_(None), func.coalesce(func.length(_s.body), func.length(_s.data)) >= LARGE)
_IS_UNMARKED = and_(is_current(tool_calls), _c.output_position.is_(None), _c.marked_status.is_(None))
_OF_ITS_MESSAGE = _p.conversation_id == _m.conversation_id, _p.branch == _m.branch, _p.position == _m.position
_LEAST_LONG = 2**20 // 6  # In characters. Escaping can make arguments six times as long.
_MAY_NOT_BE_READY = and_(
    is_current(messages),
    _m.ready_for.is_not(None),
    (_m.model.is_(None) & _m.envelope.contains('"extra"'))
    | exists().where(
        *_OF_ITS_MESSAGE, (_m.model.is_(None) & _p.body.contains('"extra"')) | (func.length(_p.body) > _LEAST_LONG)
    ),
)

_IS_THE_PART = with_key(parts, CONVERSATION, bindparam("on"), bindparam("at"), bindparam("index"))
_MOVED_COLUMNS = ("tokens", *PART_COLUMNS)
_PART = Prepared(select(*_p[_MOVED_COLUMNS]).where(_IS_THE_PART))
_SET_PART = Prepared(update(parts).where(_IS_THE_PART).values({name: bindparam(name) for name in _MOVED_COLUMNS}))
_MORE: ColumnElement[int] = bindparam("more")
_IS_THE_MESSAGE = with_key(messages, CONVERSATION, bindparam("on"), bindparam("at"))
_GROW_MESSAGE = Prepared(update(messages).where(_IS_THE_MESSAGE).values(tokens=_m.tokens + _MORE))
_GROW_TOTALS = Prepared(update(messages).where(in_range(messages)).values(running_tokens=_m.running_tokens + _MORE))
_GROW_HEAD = Prepared(
    update(conversations).where(in_conversation(conversations)).values(tokens=conversations.c.tokens + _MORE)
)
_END_OF_REPLY = Prepared(
    select(_m.position)
    .where(on_path(messages), _m.position > bindparam("at"))
    .where((_m.role != "assistant") | _m.reply_position.is_distinct_from(bindparam("reply")))
    .order_by(_m.position)
    .limit(ONE)
)


def convert_all(session: Session) -> None:
    ids = [""]
    while ids := ids_after(session, ids[-1], _PAGE):
        _convert(session, ids[0], ids[-1])


def convert(session: Session, id: str) -> None:
    _convert(session, id, id)


def _convert(session: Session, first: str, last: str) -> None:
    """The conversations from one id to another. Each step finds its rows in all of them at once."""

    def run(step: Callable[[Session, Head, list[Any]], None], is_due: ColumnElement[bool], *key: Column[Any]) -> None:
        id = key[0].table.c.conversation_id
        is_ours = id == first if first == last else and_(id >= first, id <= last)  # Citus then reads one shard.
        for its_id, rows in groupby(session.rows(select(id, *key).where(is_ours, is_due).order_by(id)), itemgetter(0)):
            if head := read_head(session, its_id):
                with files.spooled(session):
                    step(session, head, [row[1:] for row in rows])

    run(_move_files, _MAY_HOLD_BYTES, _p.branch, _p.position, _p.part_index)
    run(_move_values, _IS_LARGE, _s.namespace, _s.key)
    run(_void_broken_calls, _IS_UNMARKED, _c.reply_position, _c.position, _c.part_index)
    run(_unmark_unready, _MAY_NOT_BE_READY, _m.position)


def _move_values(session: Session, head: Head, keys: list[tuple[str, str]]) -> None:
    """Formats 1.0 and 2.0 kept a large value of state in its row."""
    values = Values(session, head.id)
    for value in filter(None, starmap(values.stored, keys)):
        values.put(value)


def _move_files(session: Session, head: Head, places: list[tuple[int, int, int]]) -> None:
    """Formats 1.0 and 2.0 kept a file in its part's row. The first counted it by its label, so it is counted again."""
    id, growth = head.id, Counter[int]()
    for branch, position, index in places:
        key = {"conversation": id, "on": branch, "at": position, "index": index}
        counted, *columns = session.row(_PART, **key)
        moved = encoded(id, Message("user", [stored_part(session, id, (position, index), *columns)]))
        if not moved.blobs:
            continue
        [(record, new)] = moved.files()
        record.files = files.hold(session, id, head.owner, new)
        session.run(_SET_PART, **key, **{name: getattr(record, name) for name in _MOVED_COLUMNS})
        if more := record.tokens - counted:
            session.run(_GROW_MESSAGE, **key, more=more)
            if not branch:  # On a branch, `switch` works the totals out.
                growth[position] += more
    total = 0
    for start, stop in pairwise([*sorted(growth), END]):
        total += growth[start]
        session.run(_GROW_TOTALS, conversation=id, start=start, stop=stop, more=total)
    if total:
        session.run(_GROW_HEAD, conversation=id, more=total)


def _unmark_unready(session: Session, head: Head, positions: list[tuple[int]]) -> None:
    """Format 2.0 marked a message as ready to send with the host's own keys, or with a string that is too long."""
    for (position,) in positions:
        for row in read_rows(session, head, position, position + 1):
            if (formats := (row.ready_for or 0) & taking_it_unchanged(row.message)) != row.ready_for:
                session.run(update(messages).where(with_key(messages, head.id, 0, position)).values(ready_for=formats))


def _void_broken_calls(session: Session, head: Head, unmarked: list[tuple[int, int, int]]) -> None:
    """Format 1.0 left a call pending even if its reply was cut off or refused."""
    for reply, its_calls in groupby(sorted(unmarked), itemgetter(0)):
        places = {(position, index) for _, position, index in its_calls}
        stop = session.value(_END_OF_REPLY, conversation=head.id, at=max(places)[0], reply=reply) or END
        for place in places & void_calls(read_rows(session, head, reply, stop, files=files.unread(session))):
            calls.set_mark(session, head.id, place, "void")
