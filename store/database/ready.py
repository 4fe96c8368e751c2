"""Reading the messages that a window can send as they are stored, with as little work for each as can be."""

from collections.abc import Sequence
from itertools import pairwise

from sqlalchemy import ClauseElement, literal_column

from store.database.codec import DECODING_ERRORS, decode_simple_part
from store.database.conversations import Head
from store.database.declaring import Record
from store.database.envelopes import decode_message
from store.database.reading import joined_range
from store.database.session import Session, given, statement
from store.database.tables import messages
from store.model.log import ReadyMessages
from store.model.message import Message


class _Columns(Record):
    """A query's rows turned on their side, with an item for each part."""

    position: Sequence[int]
    role: Sequence[str]
    origin: Sequence[str | None]
    envelope: Sequence[str | None]
    tokens: Sequence[int]
    running_tokens: Sequence[int]
    turn_position: Sequence[int | None]
    ready_from: Sequence[int | None]
    body: Sequence[str]


@statement
def _ready(dialect: str) -> ClauseElement:
    is_ready = messages.c.ready_for.bitwise_and(given("bit")) != literal_column("0")
    return joined_range(_Columns, dialect, True, is_ready, messages.c.tokens <= given("tokens"))


def read_ready(session: Session, head: Head, start: int, tokens: int, bit: int) -> ReadyMessages:
    """Of the last ``tokens`` after ``start``, the messages that are ready for the format of ``bit``."""
    values = {"start": start, "stop": head.next_position, "tokens": tokens, "bit": bit}
    rows = session.rows(_ready(session.dialect.name), conversation=head.id, history_mark=head.history_mark, **values)
    if not rows:
        return ReadyMessages()
    found = _Columns(*zip(*rows, strict=True))
    try:
        parts = list(map(decode_simple_part, found.body))
        if len(set(found.position)) == len(parts):
            contents = [[part] for part in parts]
        else:  # Some messages have several parts, and so several rows.
            firsts = [at for at, (before, this) in enumerate(pairwise([None, *found.position])) if before != this]
            contents = [parts[first:following] for first, following in pairwise([*firsts, len(parts)])]
            found = _Columns(*zip(*(rows[first] for first in firsts), strict=True))
        decoded = [
            Message(role, content, origin=origin)
            if envelope is None
            else decode_message(role, origin, envelope, content)
            for role, origin, envelope, content in zip(found.role, found.origin, found.envelope, contents, strict=True)
        ]
    except DECODING_ERRORS:  # The slow path will meet the damaged row, and name it.
        return ReadyMessages()
    return ReadyMessages(
        found.position, decoded, found.tokens, found.running_tokens, found.turn_position, found.ready_from
    )
