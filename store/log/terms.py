"""The text that a search sees of a stored part, and the column of its terms that the index is made from."""

import base64
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

from sqlalchemy import and_, bindparam, select, tuple_, update

from store.database import search_index
from store.database.encoding import DECODING_ERRORS, Encoded, decode_message, decode_simple_part
from store.database.engine import Database
from store.database.schema import Record, columns_of, messages, parts
from store.database.session import CONVERSATION, Mode, Prepared, Session, constant, in_conversation
from store.log.conversations import lock_head, read_head
from store.log.messages import Rewritten, damaged, read_part
from store.model.json import as_text, loads
from store.model.message import Message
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
from store.model.passages import Source
from store.model.terms import terms_of

_PARTS_AT_ONCE = 200
_PARTS_BETWEEN_LOOKS = 100

_UNNAMED = Message("")

_m, _p = messages.c, parts.c


def text_of(part: Part) -> str:
    """As `readable`, but without the notes that stand for media and for a call."""
    if isinstance(part, ToolCall):
        return as_text(part.args)
    if isinstance(part, ToolOutput) and (held := output_parts(part)):
        return "\n".join(readable(inner) for inner in held if type(inner) is Text or is_text_file(inner))
    return readable(part)


def searched_text(type: str, body: str, whole: Callable[[], Part]) -> str:
    """The `text_of` a stored part. Only for a text file is the ``whole`` part read, so no search reads media."""
    if type == "Text":
        return cast(Text, decode_simple_part(body)).text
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


class StoredText(Record):
    """A part, with what a search needs of its message."""

    conversation_id: str
    position: int
    part_index: int
    envelope: str | None
    type: str
    body: str

    def read(self, session: Session, branch: int = 0) -> tuple[Message, str]:
        """Its message's name and timestamp, and the text."""

        def whole() -> Part:
            if (part := read_part(session, self.conversation_id, (self.position, self.part_index), branch)) is None:
                raise Rewritten
            return part

        try:
            is_needed = self.envelope and ('"name"' in self.envelope or '"timestamp"' in self.envelope)
            about = decode_message("", None, self.envelope, []) if is_needed else _UNNAMED
            return about, searched_text(self.type, self.body, whole)
        except DECODING_ERRORS as error:
            raise damaged(self.conversation_id, self.position, self.part_index) from error

    def source(self, session: Session, created_at: int, role: str) -> Source:
        about, text = self.read(session)
        place = self.conversation_id, self.position, self.part_index
        return Source(created_at, *place, role, about.name, text, self.type, about.timestamp)


def key_of(term: str) -> str:
    """24 bits, which many words share. So a key gives no word away, and a search checks every match in the text."""
    return base64.b64encode(zlib.crc32(term.encode()).to_bytes(4)[1:]).decode()


def _column(message: Message, text: str) -> str:
    return " ".join(sorted(set(map(key_of, terms_of(f"{message.name or ''} {text}"))))) if text else ""


def _are_kept(session: Session, count: int) -> bool:
    """Whether there is an index for ``count`` new parts. A store that has none looks again only now and then."""
    dialect = session.dialect
    dialect.parts_until_look -= count
    if not dialect.keeps_terms and dialect.parts_until_look < 0:
        dialect.keeps_terms, dialect.parts_until_look = search_index.is_begun(session), _PARTS_BETWEEN_LOOKS
    return dialect.keeps_terms


def add_terms(session: Session, new: Sequence[Encoded]) -> None:
    """Give the parts of messages that are about to be written their terms, if there is an index."""
    if _are_kept(session, len(new)):
        for encoded in new:
            message = encoded.message
            for index, record in enumerate(encoded.parts):
                whole = functools.partial(message.content.__getitem__, index)
                record.terms = _column(message, searched_text(record.type, record.body, whole))


_KEY = _p.branch, _p.position, _p.part_index
_AT = [bindparam(f"at_{column.name}", type_=column.type) for column in _KEY]
_FILL = Prepared(
    update(parts)
    .where(in_conversation(parts), *(column == at for column, at in zip(_KEY, _AT, strict=True)), _p.terms.is_(None))
    .values(terms=bindparam("new_terms"))
)
_ITS_MESSAGE = and_(in_conversation(messages), _m.branch == _p.branch, _m.position == _p.position)
_UNFILLED = Prepared(
    select(
        _p.branch,
        *columns_of(StoredText, parts, envelope=select(_m.envelope).where(_ITS_MESSAGE).scalar_subquery()),
    )
    .where(_p.conversation_id == CONVERSATION, tuple_(*_KEY) > tuple_(*_AT), _p.terms.is_(None))
    .order_by(*_KEY)
    .limit(constant(_PARTS_AT_ONCE))
)
_BEFORE_ALL = {at.key: -1 for at in _AT}


def _missing(session: Session, id: str, after: dict[str, Any]) -> list[dict[str, Any]]:
    """The values of `_FILL` for the next parts that have no terms."""
    values = []
    for branch, *columns in session.rows(_UNFILLED, **after | {"conversation": id}):
        stored = StoredText(*columns)
        at = {"at_branch": branch, "at_position": stored.position, "at_part_index": stored.part_index}
        values.append({"conversation": id, **at, "new_terms": _column(*stored.read(session, branch))})
    return values


def fill(session: Session, id: str) -> None:
    """If there is an index, store the terms that a conversation lacks. The caller holds its lock."""
    values = [_BEFORE_ALL]
    while _are_kept(session, _PARTS_AT_ONCE) and (values := _missing(session, id, values[-1])):
        session.each(_FILL, values)


def _fill_beside_writers(database: Database, id: str) -> None:
    """The terms are made with no lock, and stored only if no message was rewritten meanwhile."""
    after = _BEFORE_ALL
    while True:
        with database.session(Mode.SNAPSHOT) as session:
            if (seen := read_head(session, id)) is None or not (values := _missing(session, id, after)):
                return
        with database.session(Mode.WRITE) as session:
            if (head := lock_head(session, id)) and head.history_mark == seen.history_mark:
                session.each(_FILL, values)
                after = values[-1]


def _next_unfilled(session: Session, after: str) -> str | None:
    query = select(_p.conversation_id).where(_p.conversation_id > after, _p.terms.is_(None))
    id: str | None = session.value(query.order_by(_p.conversation_id).limit(1))
    return id


def build_index(database: Database) -> None:
    """In many short steps, so that writers go on. If it is interrupted, the next call takes it up."""
    concurrently = not (database.is_sqlite or database.is_hosted)
    mode = Mode.STATEMENT if concurrently else Mode.WRITE
    with database.session(mode) as session:
        search_index.begin(session, concurrently=concurrently)
        if database.is_hosted:  # PostgreSQL uses no index in the transaction that built it over updated rows.
            search_index.finish(session, concurrently=False)
    database.dialect.keeps_terms = True
    id: str | None = ""
    while True:
        with database.session() as session:
            if (id := _next_unfilled(session, id or "")) is None:
                break
        _fill_beside_writers(database, id)
    with database.session(mode) as session:
        search_index.finish(session, concurrently=concurrently)


def rebuild_index(session: Session) -> None:
    """Within the one write of an upgrade."""
    search_index.begin(session, concurrently=False)
    session.dialect.keeps_terms = True
    id: str | None = ""
    while id := _next_unfilled(session, id or ""):
        fill(session, id)
    search_index.finish(session, concurrently=False)
