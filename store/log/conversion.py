"""Rows that an earlier format stored, brought up to date after a migration or the restore of an archive.

A migration cannot do this itself, since it takes today's code to read a message. No step holds more than one reply in
memory, and each does nothing to rows that are up to date.
"""

from collections import Counter
from itertools import accumulate, pairwise

from sqlalchemy import ColumnElement, and_, exists, func, select, union, update

from store.database.encoding import encoded
from store.database.schema import conversations, messages, parts, state, tool_calls
from store.database.session import Session, in_conversation, is_current, on_path
from store.formats.registry import void_calls
from store.log import calls, files, pieces
from store.log.branches import on_branch
from store.log.conversations import Head, ids_after, read_head
from store.log.messages import PART_COLUMNS, in_range, read_rows, stored_part
from store.model.arguments import END
from store.model.message import Message
from store.window.ready import taking_it_unchanged

_PAGE = 1_000

_m, _p, _c, _s = messages.c, parts.c, tool_calls.c, state.c
_MAY_HOLD_BYTES = and_(_p.data.is_not(None), _p.files.is_(None), _p.type.in_(["InlineData", "ToolOutput"]))
_IS_LARGE = and_(_s.files.is_(None), func.coalesce(func.length(_s.body), func.length(_s.data)) >= pieces.LARGE)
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


def convert_all(session: Session) -> None:
    ids = [""]
    while ids := ids_after(session, ids[-1], _PAGE):
        due = union(
            *(
                select(id).where(is_due, id >= ids[0], id <= ids[-1])
                for id, is_due in (
                    (_p.conversation_id, _MAY_HOLD_BYTES),
                    (_s.conversation_id, _IS_LARGE),
                    (_c.conversation_id, _IS_UNMARKED),
                    (_m.conversation_id, _MAY_NOT_BE_READY),
                )
            )
        )
        for id in session.column(due):
            convert(session, id)


def convert(session: Session, id: str) -> None:
    """The version and the times stay as they are, since no message changes."""
    if head := read_head(session, id):
        with files.spooled(session):
            _move_files(session, head)
            _move_values(session, id)
        _void_broken_calls(session, head)
        _unmark_unready(session, head)


def _move_values(session: Session, id: str) -> None:
    """Formats 1.0 and 2.0 kept a large value of state in its row."""
    for namespace, key in session.rows(select(_s.namespace, _s.key).where(in_conversation(state, id), _IS_LARGE)):
        is_the_value = in_conversation(state, id), _s.namespace == namespace, _s.key == key
        columns = pieces.stored(session, id, *session.row(select(_s.body, _s.data).where(*is_the_value)))
        session.run(update(state).where(*is_the_value).values(columns._asdict()))


def _move_files(session: Session, head: Head) -> None:
    """Formats 1.0 and 2.0 kept a file in its part's row. The first counted it by its label, so it is counted again."""
    id, growth = head.id, Counter[int]()
    places = select(_p.branch, _p.position, _p.part_index).where(in_conversation(parts, id), _MAY_HOLD_BYTES)
    for branch, position, index in session.rows(places):
        is_the_part = on_branch(parts, id, branch), _p.position == position, _p.part_index == index
        counted, *columns = session.row(select(_p.tokens, *_p[PART_COLUMNS]).where(*is_the_part))
        part = stored_part(session, id, (position, index), *columns)
        moved = encoded(id, Message("user", [part]))
        if not moved.blobs:
            continue
        [(record, new)] = moved.files()
        record.files, tokens = files.hold(session, id, head.owner, new), record.tokens
        session.run(
            update(parts).where(*is_the_part).values({n: getattr(record, n) for n in ("tokens", *PART_COLUMNS)})
        )
        if more := tokens - counted:
            is_its_message = on_branch(messages, id, branch), _m.position == position
            session.run(update(messages).where(*is_its_message).values(tokens=_m.tokens + more))
            if not branch:  # On a branch, `switch` works the totals out.
                growth[position] += more
    positions = sorted(growth)
    for (start, stop), more in zip(
        pairwise([*positions, END]), accumulate(map(growth.__getitem__, positions)), strict=True
    ):
        session.run(
            update(messages).where(in_range(messages, id, start, stop)).values(running_tokens=_m.running_tokens + more)
        )
    if growth:
        total: ColumnElement[int] = conversations.c.tokens + growth.total()
        session.run(update(conversations).where(in_conversation(conversations, id)).values(tokens=total))


def _unmark_unready(session: Session, head: Head) -> None:
    """Format 2.0 marked a message as ready to send with the host's own keys, or with a string that is too long."""
    for position in session.column(select(_m.position).where(in_conversation(messages, head.id), _MAY_NOT_BE_READY)):
        for row in read_rows(session, head, position, position + 1):
            if (formats := (row.ready_for or 0) & taking_it_unchanged(row.message)) != row.ready_for:
                is_the_row = in_range(messages, head.id, position, position + 1)
                session.run(update(messages).where(is_the_row).values(ready_for=formats))


def _void_broken_calls(session: Session, head: Head) -> None:
    """Format 1.0 left a call pending even if its reply was cut off or refused."""
    unmarked: dict[int, set[tuple[int, int]]] = {}
    query = select(_c.reply_position, _c.position, _c.part_index).where(
        in_conversation(tool_calls, head.id), _IS_UNMARKED
    )
    for reply, position, index in session.rows(query):
        unmarked.setdefault(reply, set()).add((position, index))
    for reply, places in unmarked.items():
        following = select(_m.position).where(on_path(messages, head.id), _m.position > max(places)[0])
        is_another = (_m.role != "assistant") | _m.reply_position.is_distinct_from(reply)
        stop = session.value(following.where(is_another).order_by(_m.position).limit(1)) or END
        for place in places & void_calls(read_rows(session, head, reply, stop, files=files.unread(session))):
            calls.set_mark(session, head.id, place, "void")
