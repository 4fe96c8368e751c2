"""Rows that an earlier format stored, brought up to date after a migration or the restore of an archive.

A migration cannot do this itself, since it takes today's code to read a message. No step holds more than one reply in
memory, and each does nothing to rows that are up to date.
"""

from collections import Counter
from itertools import accumulate, pairwise

from sqlalchemy import ColumnElement, and_, select, union, update

from store.database.encoding import encode_facts
from store.database.schema import conversations, messages, parts, tool_calls
from store.database.session import Session, in_conversation, is_current, on_path
from store.formats.registry import void_calls
from store.log import calls
from store.log.branches import on_branch
from store.log.conversations import Head, ids_after, read_head
from store.log.messages import in_range, read_rows, stored_part
from store.model.arguments import END
from store.model.parts import part_tokens

_PAGE = 1_000

_m, _p, _c = messages.c, parts.c, tool_calls.c
_IS_UNINSPECTED = and_(_p.data.is_not(None), _p.file_facts.is_(None), _p.type.in_(["InlineData", "ToolOutput"]))
_IS_UNMARKED = and_(is_current(tool_calls), _c.output_position.is_(None), _c.marked_status.is_(None))


def convert_all(session: Session) -> None:
    ids = [""]
    while ids := ids_after(session, ids[-1], _PAGE):
        due = union(
            *(
                select(id).where(is_due, id >= ids[0], id <= ids[-1])
                for id, is_due in ((_p.conversation_id, _IS_UNINSPECTED), (_c.conversation_id, _IS_UNMARKED))
            )
        )
        for id in session.column(due):
            convert(session, id)


def convert(session: Session, id: str) -> None:
    """The version and the times stay as they are, since no message changes."""
    if head := read_head(session, id):
        _count_files(session, id)
        _void_broken_calls(session, head)


def _count_files(session: Session, id: str) -> None:
    """Format 1.0 counted a file by its label, and gave all sound and video one size."""
    growth: Counter[int] = Counter()
    places = select(_p.branch, _p.position, _p.part_index).where(in_conversation(parts, id), _IS_UNINSPECTED)
    for branch, position, index in session.rows(places):
        is_the_part = on_branch(parts, id, branch), _p.position == position, _p.part_index == index
        counted, *columns = session.row(select(_p.tokens, _p.body, _p.exact_json, _p.data).where(*is_the_part))
        part = stored_part(id, (position, index), *columns)
        if (facts := encode_facts(part)) is None:
            continue
        tokens = part_tokens(part)
        session.run(update(parts).where(*is_the_part).values(tokens=tokens, file_facts=facts))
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
        for place in places & void_calls(read_rows(session, head, reply, stop)):
            calls.set_mark(session, head.id, place, "void")
