"""The text that a search sees of a stored part, and the column of its terms that the index is made from."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from sqlalchemy import bindparam, select, tuple_, update

from store.database import search_index
from store.database.encoding import DECODING_ERRORS, Encoded, decode_simple_part, decode_text
from store.database.engine import Database
from store.database.schema import messages, parts
from store.database.session import Mode, Prepared, Session, constant, in_conversation
from store.log.conversations import Head, lock_head, read_head
from store.log.messages import Rewritten, damaged, read_part
from store.model.json import as_text, loads
from store.model.parts import (
    CIPHERTEXT,
    HOLDS_PARTS,
    InlineData,
    Part,
    Text,
    ToolCall,
    ToolOutput,
    is_text_file,
    output_parts,
    readable,
)
from store.model.passages import Source, indexed_terms
from store.model.steps import Place

_PARTS_AT_ONCE = 200
_PARTS_BETWEEN_LOOKS = 100
_BATCH_CHARACTERS = 250_000

_m, _p = messages.c, parts.c


def text_of(part: Part) -> str:
    """As `readable`, but without the notes that stand for media and for a call."""
    if isinstance(part, ToolCall):
        return as_text(part.args)
    if isinstance(part, ToolOutput) and (held := output_parts(part)):
        return "\n".join(readable(inner) for inner in held if type(inner) is Text or is_text_file(inner))
    return readable(part)


def _searched_text(type: str, body: str, whole: Callable[[], Part]) -> str:
    """The `text_of` a stored part. Only for a text file is the ``whole`` part read, so no search reads media."""
    if type == "Reasoning":
        return ""
    if type == "InlineData" or (type == "ToolOutput" and HOLDS_PARTS in body):
        value = loads(body)
        if held := [value] if type == "InlineData" else value.get(HOLDS_PARTS) and value["output"]:
            if any(item["type"] == "InlineData" and is_text_file(InlineData(item["mimeType"], b"")) for item in held):
                return text_of(whole())
            return "\n".join(item["text"] for item in held if item["type"] == "Text")
    text = text_of(whole() if type == "Action" else decode_simple_part(body))
    return CIPHERTEXT.sub(lambda sealed: " " * len(sealed[0]), text) if type == "AnyPart" else text


def source_of(session: Session, row: Sequence[Any], branch: int = 0) -> Source:
    """``row`` has a message's time, conversation, position, role and envelope, and a part's index, type and body."""
    created_at, id, position, role, envelope, index, type, body = row
    role = "tool" if type == "ToolOutput" else decode_text(role)
    try:
        if type == "Text":
            text = cast(Text, decode_simple_part(body)).text
        else:
            text = _searched_text(type, body, partial(_whole_part, session, id, (position, index), branch))
        if envelope and ('"name"' in envelope or '"timestamp"' in envelope):
            fields = loads(envelope)
            return Source(
                created_at, id, position, index, role, text, type, fields.get("name"), fields.get("timestamp")
            )
    except DECODING_ERRORS as error:
        raise damaged(id, position, index) from error
    return Source(created_at, id, position, index, role, text, type)


def _whole_part(session: Session, id: str, place: Place, branch: int) -> Part:
    if (part := read_part(session, id, place, branch)) is None:
        raise Rewritten
    return part


def key_of(term: str) -> str:
    """24 bits, which many words share. So a key gives no word away, and a search checks every match in the text."""
    return zlib.crc32(term.encode()).to_bytes(4)[1:].hex()


def owners_term(owner: str) -> str:
    """Every part of an owner's has this term, which is no word. So the index can pass over the parts of all others."""
    return f" {owner}"


def _column(owner: str | None, name: str | None, text: str) -> str:
    terms = indexed_terms(name, text) if text else set()
    if terms and owner is not None:
        terms.add(owners_term(owner))
    return " ".join(sorted(set(map(key_of, terms))))


def _are_kept(session: Session, count: int) -> bool:
    """Whether there is an index for ``count`` new parts. A store that has none looks again only now and then."""
    dialect = session.dialect
    dialect.parts_until_look -= count
    if not dialect.keeps_terms and dialect.parts_until_look < 0:
        dialect.keeps_terms, dialect.parts_until_look = search_index.is_begun(session), _PARTS_BETWEEN_LOOKS
    return dialect.keeps_terms


def add_terms(session: Session, owner: str | None, new: Sequence[Encoded]) -> None:
    """Give the parts of messages that are about to be written their terms, if there is an index."""
    if _are_kept(session, len(new)):
        for encoded in new:
            for index, record in enumerate(encoded.parts):
                text = _searched_text(record.type, record.body, partial(encoded.message.content.__getitem__, index))
                record.terms = _column(owner, encoded.message.name, text)


_KEY = _p.branch, _p.position, _p.part_index
_AT = [bindparam(f"at_{column.name}", type_=column.type) for column in _KEY]
_FILL = Prepared(
    update(parts)
    .where(in_conversation(parts), *(column == at for column, at in zip(_KEY, _AT, strict=True)), _p.terms.is_(None))
    .values(terms=bindparam("new_terms"))
)
_ITS_ENVELOPE = select(_m.envelope).where(in_conversation(messages), _m.branch == _p.branch, _m.position == _p.position)
_UNFILLED = Prepared(
    select(*_KEY, _ITS_ENVELOPE.scalar_subquery(), _p.type, _p.body)
    .where(in_conversation(parts), tuple_(*_KEY) > tuple_(*_AT), _p.terms.is_(None))
    .order_by(*_KEY)
    .limit(constant(_PARTS_AT_ONCE))
)
_BEFORE_ALL = {at.key: -1 for at in _AT}


def _missing(session: Session, head: Head, after: dict[str, Any]) -> list[dict[str, Any]]:
    """The values of `_FILL` for the next parts that have no terms."""
    values = []
    for branch, position, index, envelope, type, body in session.rows(_UNFILLED, **after | {"conversation": head.id}):
        source = source_of(session, (0, head.id, position, "", envelope, index, type, body), branch)
        at = {"conversation": head.id, "at_branch": branch, "at_position": position, "at_part_index": index}
        values.append(at | {"new_terms": _column(head.owner, source.name, source.text)})
    return values


def fill(session: Session, id: str) -> None:
    """If there is an index, store the terms that a conversation lacks. The caller holds its lock."""
    if _are_kept(session, _PARTS_AT_ONCE) and (head := read_head(session, id)):
        values = [_BEFORE_ALL]
        while values := _missing(session, head, values[-1]):
            session.each(_FILL, values)


class _Filling(NamedTuple):
    """What `_missing` was given, and what it gave."""

    head: Head
    after: dict[str, Any]
    values: list[dict[str, Any]]


def _unfilled(database: Database) -> Iterator[_Filling]:
    """The terms that are missing, a few parts at a time. They are made with no lock."""
    id, after = "", _BEFORE_ALL
    while True:
        with database.session(Mode.SNAPSHOT) as session:
            if after is _BEFORE_ALL and not (id := _next_unfilled(session, id)):
                return
            values = _missing(session, head, after) if (head := read_head(session, id)) else []
        if head:
            yield _Filling(head, after, values)
        after = values[-1] if len(values) == _PARTS_AT_ONCE else _BEFORE_ALL


def _store(database: Database, fillings: list[_Filling]) -> None:
    """The terms of a conversation that was rewritten meanwhile are made again, under its lock."""
    with database.session(Mode.WRITE) as session:
        for seen, after, values in fillings:
            if head := lock_head(session, seen.id):
                session.each(
                    _FILL, values if head.history_mark == seen.history_mark else _missing(session, head, after)
                )


def _next_unfilled(session: Session, after: str) -> str:
    """Empty after the last."""
    query = select(_p.conversation_id).where(_p.conversation_id > after, _p.terms.is_(None))
    return session.value(query.order_by(_p.conversation_id).limit(1)) or ""


def build_index(database: Database) -> None:
    """In many short steps, so that writers go on. If it is interrupted, the next call takes it up."""
    concurrently = not (database.is_sqlite or database.is_hosted)
    mode = Mode.STATEMENT if concurrently else Mode.WRITE
    with database.session(mode) as session:
        search_index.begin(session, concurrently=concurrently)
        if database.is_hosted:  # PostgreSQL uses no index in the transaction that built it over updated rows.
            search_index.finish(session, concurrently=False)
    database.dialect.keeps_terms = True
    batch, size = [], 0
    for filling in _unfilled(database):
        batch.append(filling)
        size += sum(len(row["new_terms"]) + 1 for row in filling.values)
        # One that holds only one conversation's lock cannot deadlock. SQLite has one lock, and writes less in batches.
        if not database.is_sqlite or size > _BATCH_CHARACTERS:
            _store(database, batch)
            batch, size = [], 0
    _store(database, batch)
    with database.session(mode) as session:
        search_index.finish(session, concurrently=concurrently)


def rebuild_index(session: Session) -> None:
    """Within the one write of an upgrade. The terms come first, since SQLite indexes them quicker all at once."""
    session.dialect.keeps_terms = True
    id = ""
    while id := _next_unfilled(session, id):
        fill(session, id)
    search_index.begin(session, concurrently=False)
    search_index.finish(session, concurrently=False)
