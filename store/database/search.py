"""The full-text index. The database keeps it up itself, so it also follows writers that opened before it was made."""

import functools
import json
import re
from typing import Any

from sqlalchemy import ClauseElement, Column, MetaData, Table, and_, func, literal_column, select

from store.database.codec import DECODING_ERRORS, decode_part
from store.database.reading import damaged
from store.database.session import Session, current, given, statement
from store.database.tables import conversations, messages, parts
from store.model.parts import Part

INDEXED_CHARACTERS = 200_000
"""Of one part, on PostgreSQL, whose tsvector holds 1 MB."""

_PUNCTUATION = "[\\x01-/:-@[-`{-\\x7f]+"
_KINDS = "('Text', 'ToolCall', 'ToolOutput')"
_FIELD = "CASE type WHEN 'Text' THEN 'text' WHEN 'ToolCall' THEN 'args' ELSE 'output' END"

# A JSON escape or a colour code would glue its letter to the next word, so those are blanked. "\\name" is either a
# path, or a line break in JSON that a tool gave as text, and so is indexed both ways. Punctuation is blanked because
# the parser would keep paths and addresses in one piece, and leave out whatever looks like a tag.
_VECTOR = (
    "to_tsvector('simple', regexp_replace(regexp_replace(regexp_replace("
    f"left((body::json -> {_FIELD})::text, {INDEXED_CHARACTERS}), "
    r"'\\\\([nrt])([A-Za-z0-9]*)|\\+u001b\[[0-9;]*m|\\(?:u[0-9a-f]{4}|.)', ' \1\2 \2', 'g'), "
    f"'{_PUNCTUATION}', ' ', 'g'), "
    r"'[\u00a0-\u00a9\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u3002\uff01\uff0c\uff1a\uff1b\uff1f\ufffd]', ' ', 'g'))"
)
_ON_POSTGRESQL = [
    f"CREATE INDEX store_search_words ON store_parts USING gin ({_VECTOR}) WHERE branch = 0 AND type IN {_KINDS}"
]

_SAME_PART = "conversation_id = {0}.conversation_id AND position = {0}.position AND part_index = {0}.part_index"
# A colour code ends in a digit and "m", which would be glued to the next word.
_UNCOLOURED = functools.reduce(lambda text, digit: f"replace({text}, '{digit}m', '{digit}m ')", range(10), "words")
_WORDS = f"""
    SELECT id, iif(instr(words, char(27)), {_UNCOLOURED}, words)
    FROM (
        SELECT id, CASE WHEN json_valid(value) AND substr(ltrim(value), 1, 1) IN ('{{{{', '[') THEN (
            SELECT group_concat(iif(typeof(node.key) = 'text', node.key, '') || ' ' || coalesce(node.atom, ''), ' ')
            FROM json_tree(found.value) AS node
        ) ELSE value END AS words
        FROM (
            SELECT id, json_extract(body, '$.' || {_FIELD}) AS value
            FROM store_search_rows JOIN store_parts USING (conversation_id, position, part_index)
            WHERE branch = 0 AND {{}}
        ) AS found
    )
"""
# The parts' own rowids can change in a VACUUM or a restore, so the index numbers them itself.
_ON_SQLITE = [
    """CREATE TABLE store_search_rows (
        id INTEGER PRIMARY KEY, conversation_id TEXT, position INTEGER, part_index INTEGER,
        UNIQUE (conversation_id, position, part_index)
    )""",
    """CREATE VIRTUAL TABLE store_search_words
        USING fts5(words, tokenize = "unicode61 remove_diacritics 0 categories 'L* N* M* Co'")""",
    f"""INSERT INTO store_search_rows
        SELECT NULL, conversation_id, position, part_index FROM store_parts
        WHERE branch = 0 AND type IN {_KINDS}""",
    f"INSERT INTO store_search_words (rowid, words) {_WORDS.format('true')}",
    f"""CREATE TRIGGER store_search_insert AFTER INSERT ON store_parts
    WHEN new.branch = 0 AND new.type IN {_KINDS} BEGIN
        INSERT INTO store_search_rows VALUES (NULL, new.conversation_id, new.position, new.part_index);
        INSERT INTO store_search_words (rowid, words) {_WORDS.format(_SAME_PART.format("new"))};
    END""",
    f"""CREATE TRIGGER store_search_delete AFTER DELETE ON store_parts
    WHEN old.branch = 0 AND old.type IN {_KINDS} BEGIN
        DELETE FROM store_search_words
        WHERE rowid = (SELECT id FROM store_search_rows WHERE {_SAME_PART.format("old")});
        DELETE FROM store_search_rows WHERE {_SAME_PART.format("old")};
    END""",
]
_rows = Table("store_search_rows", MetaData(), *map(Column, ("id", "conversation_id", "position", "part_index")))
_words = Table("store_search_words", MetaData(), Column("rowid"), Column("words"))


def is_enabled(session: Session) -> bool:
    return session.dialect.has(session, "store_search_words")


def enable(session: Session) -> None:
    with session.dialect.changing_schema(session):
        if not is_enabled(session):
            for sql in _ON_SQLITE if session.dialect.name == "sqlite" else _ON_POSTGRESQL:
                session.sql(sql)


def forget_deleted(session: Session) -> None:
    """FTS5 keeps the words of deleted rows in its tables until it merges them."""
    if session.dialect.name == "sqlite" and is_enabled(session):
        session.sql("INSERT INTO store_search_words (store_search_words) VALUES ('optimize')")


def words_of(text: str) -> list[str]:
    """What is searched for. No character that means something in a query is left."""
    return re.sub("[\\x00-/:-@[-`{-\\x7f\ud800-\udfff]", " ", text).split()


@statement
def _matches(dialect: str, owned: bool) -> ClauseElement:
    p, m = parts.c, messages.c
    place = p.conversation_id, p.position, p.part_index
    found = select(p.conversation_id, p.position, func.min(p.part_index).label("part_index"))
    if dialect == "sqlite":
        same = and_(*(_rows.c[column.name] == column for column in place))
        found = found.select_from(_words.join(_rows, _rows.c.id == _words.c.rowid).join(parts, same))
        found = found.where(_words.c.words.match(given("query")))
    else:
        typed, escaped = (func.plainto_tsquery(literal_column("'simple'"), given(one)) for one in ("query", "escaped"))
        query = typed.op("||")(escaped).self_group()
        found = found.where(literal_column(_VECTOR).op("@@")(query), p.type.op("IN")(literal_column(_KINDS)))
    if owned:
        found = found.join(conversations, conversations.c.id == p.conversation_id)
        found = found.where(conversations.c.owner == given("owner"))
    found = found.join(messages, and_(m.conversation_id == p.conversation_id, m.position == p.position))
    found = found.where(current(parts), current(messages))
    order = m.created_at, p.conversation_id, p.position
    newest = found.add_columns(m.created_at).group_by(*order).order_by(*(column.desc() for column in order))
    hits = newest.limit(given("limit")).subquery()
    return (
        select(*place, p.body, p.exact_json, p.data)
        .join_from(hits, parts, and_(current(parts), *(hits.c[column.name] == column for column in place)))
        .order_by(*(hits.c[column.name].desc() for column in order))
    )


def matches(session: Session, words: list[str], owner: str | None, limit: int) -> list[tuple[str, int, Part]]:
    """For each message, newest first: its conversation, its position, and its first part that has all ``words``."""
    dialect = session.dialect.name
    query = " ".join(f'"{word}"' if dialect == "sqlite" else word for word in words)
    # In JSON that a tool gave as text, letters outside ASCII are often escapes, and PostgreSQL indexes them so.
    values = {"query": query, "escaped": " ".join(words_of(json.dumps(query))), "owner": owner, "limit": limit}
    return list(map(_match, session.rows(_matches(dialect, owner is not None), **values)))


def _match(row: Any) -> tuple[str, int, Part]:
    try:
        return row[0], row[1], decode_part(*row[3:])
    except DECODING_ERRORS as error:
        raise damaged(*row[:3]) from error
