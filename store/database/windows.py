"""What a window reads beside its tail, and the records that replies keep of their windows."""

from itertools import starmap

import msgspec
from sqlalchemy import ClauseElement, Integer, and_, literal_column, or_, select, true, union_all, update

from store.database.codec import DECODING_ERRORS, decode_part, decode_text
from store.database.conversations import IS_PINNED, Head
from store.database.declaring import columns_of
from store.database.reading import damaged, in_range, is_intact
from store.database.session import Session, given, own, statement
from store.database.tables import PromptRecord, messages, parts, prompts, summaries, windows
from store.errors import DatabaseError
from store.model.parts import describe
from store.model.steps import Summary, UserText
from store.model.window import ReplyRecord

_m, _p, _w = messages.c, parts.c, windows.c
_ONE = literal_column("1", Integer)
_decode = msgspec.json.Decoder(ReplyRecord).decode


@statement
def _pins() -> ClauseElement:
    return select(_m.position).where(own(messages), IS_PINNED).order_by(_m.position)


def pins(session: Session, id: str) -> list[int]:
    return [position for (position,) in session.rows(_pins(), conversation=id)]


@statement
def _pin() -> ClauseElement:
    changes = {name: given(f"new_{name}") for name in ("pinned", "envelope")}
    return update(messages).where(own(messages), _m.position == given("at")).values(changes)


def pin(session: Session, id: str, position: int, pinned: bool, envelope: str | None) -> None:
    session.run(_pin(), conversation=id, at=position, new_pinned=pinned, new_envelope=envelope)


class _Said(msgspec.Struct, frozen=True, order=True):
    position: int
    part_index: int
    tokens: int
    body: str
    exact_json: str | None
    data: bytes | None


@statement
def _user_texts(dialect: str) -> ClauseElement:
    turn = _m.turn_position
    turns = select(turn.label("position")).where(own(messages), turn == _m.position, turn < given("stop"))
    first = turns.add_columns(literal_column("1").label("is_first")).order_by(turn).limit(_ONE).subquery()
    newest = (
        turns.add_columns(literal_column("0").label("is_first")).order_by(turn.desc()).limit(given("count")).subquery()
    )
    said = union_all(select(first), select(newest)).subquery()
    # Only the first message is ever shortened, so no other that is too large is fetched.
    wanted = or_(_p.tokens <= given("largest"), said.c.is_first == _ONE), _p.type == literal_column("'Text'")
    texts = select(*columns_of(_Said, parts)).where(own(parts), _p.position == said.c.position, *wanted)
    if dialect == "postgresql":  # The offset keeps the planner from reading all of the conversation's parts.
        found = texts.offset(literal_column("0", Integer)).lateral()
        return select(found).select_from(said.join(found, true())).where(is_intact())
    joined = said.outerjoin(parts, and_(own(parts), _p.position == said.c.position, *wanted))
    return select(*columns_of(_Said, parts)).select_from(joined).where(is_intact())


def user_texts(session: Session, head: Head, stop: int, count: int, largest: int) -> list[UserText]:
    """The text of the first user message, and of the last ``count`` before ``stop``, in order."""
    values = {"stop": stop, "count": count, "largest": min(largest, 2**31 - 1), "history_mark": head.history_mark}
    rows = session.rows(_user_texts(session.dialect.name), conversation=head.id, **values)
    said: dict[int, UserText] = {}
    for found in sorted({one for one in starmap(_Said, rows) if one.body is not None}):
        try:
            text = describe(decode_part(found.body, found.exact_json, found.data))
        except DECODING_ERRORS as error:
            raise damaged(head.id, found.position, found.part_index) from error
        before = said.get(found.position)
        tokens = found.tokens + (before.tokens + 1 if before else 0)
        said[found.position] = UserText(found.position, f"{before.text}\n\n{text}" if before else text, tokens)
    return list(said.values())


def decode_record(body: str, id: str) -> ReplyRecord:
    try:
        return _decode(body)
    except DECODING_ERRORS as error:
        remedy = "If a newer release wrote it, upgrade transcript-store; otherwise restore the row from a backup."
        raise DatabaseError(f"The record of a window in conversation {id!r} cannot be decoded. {remedy}") from error


@statement
def _records() -> ClauseElement:
    return select(_w.position, _w.body).where(in_range(windows)).order_by(_w.position.desc()).limit(given("count"))


def records(session: Session, id: str, start: int, stop: int, count: int) -> list[tuple[int, ReplyRecord]]:
    """The last ``count`` in a range, newest first, each with the position of its reply."""
    rows = session.rows(_records(), conversation=id, start=start, stop=stop, count=count)
    return [(position, decode_record(body, id)) for position, body in rows]


@statement
def _prompt(column: str) -> ClauseElement:
    return select(prompts.c[column]).where(own(prompts), prompts.c.digest == given("digest"))


def prompt(session: Session, id: str, digest: str) -> str | None:
    found = session.row(_prompt("body"), conversation=id, digest=digest)
    return found[0] if found else None


def add_prompts(session: Session, id: str, bodies: dict[str, str]) -> None:
    """Those that are not stored yet. The caller holds the conversation's lock."""
    new = [digest for digest in bodies if not session.row(_prompt("digest"), conversation=id, digest=digest)]
    session.dialect.insert(session, prompts, [PromptRecord(id, digest, bodies[digest]) for digest in new])


@statement
def _summary() -> ClauseElement:
    return select(summaries.c.text).where(own(summaries), summaries.c.through == given("through"))


def summary_through(session: Session, id: str, through: int) -> Summary | None:
    found = session.row(_summary(), conversation=id, through=through)
    return Summary(decode_text(found[0]), through) if found else None


@statement
def _nonce() -> ClauseElement:
    return select(_m.nonce).where(own(messages), _m.position == given("position"))


def nonce_at(session: Session, id: str, position: int) -> int | None:
    found = session.row(_nonce(), conversation=id, position=position)
    return found[0] if found else None
