"""The full-text index. The database keeps it up itself, so it also follows writers that opened before it was made."""

import functools

from sqlalchemy import Column, MetaData, Table

from store.database.session import Session

INDEXED_CHARACTERS = 200_000
"""Of one part, on PostgreSQL, whose tsvector holds 1 MB."""

_PUNCTUATION = "[\\x01-/:-@[-`{-\\x7f]+"
SEARCHED_TYPES = "('Text', 'ToolCall', 'ToolOutput')"
_FIELD = "CASE type WHEN 'Text' THEN 'text' WHEN 'ToolCall' THEN 'args' ELSE 'output' END"

# A JSON escape or a colour code would glue its letter to the next word, so those are blanked. "\\name" is either a
# path, or a line break in JSON that a tool gave as text, and so is indexed both ways. Punctuation is blanked because
# the parser would keep paths and addresses in one piece, and leave out whatever looks like a tag.
VECTOR = (
    "to_tsvector('simple', regexp_replace(regexp_replace(regexp_replace("
    f"left((body::json -> {_FIELD})::text, {INDEXED_CHARACTERS}), "
    r"'\\\\([nrt])([A-Za-z0-9]*)|\\+u001b\[[0-9;]*m|\\(?:u[0-9a-f]{4}|.)', ' \1\2 \2', 'g'), "
    f"'{_PUNCTUATION}', ' ', 'g'), "
    r"'[\u00a0-\u00a9\u00ab\u00bb\u00bf\u2000-\u206f\u3000-\u3002\uff01\uff0c\uff1a\uff1b\uff1f\ufffd]', ' ', 'g'))"
)
_ON_POSTGRESQL = [
    f"""CREATE INDEX store_search_words ON store_parts USING gin ({VECTOR})
        WHERE branch = 0 AND type IN {SEARCHED_TYPES}""",
    "CREATE INDEX store_search_newest ON store_messages (created_at, conversation_id, position) WHERE branch = 0",
]

_SAME_PART = "conversation_id = {0}.conversation_id AND position = {0}.position AND part_index = {0}.part_index"
# A colour code ends in a digit and "m", which would be glued to the next word.
_UNCOLOURED = functools.reduce(lambda text, digit: f"replace({text}, '{digit}m', '{digit}m ')", range(10), "words")
_WORDS = f"""
    SELECT id, iif(instr(words, char(27)), {_UNCOLOURED}, words),
        (SELECT hex(owner) FROM store_conversations WHERE id = conversation_id)
    FROM (
        SELECT id, conversation_id, CASE WHEN json_valid(value) AND substr(ltrim(value), 1, 1) IN ('{{{{', '[') THEN (
            SELECT group_concat(iif(typeof(node.key) = 'text', node.key, '') || ' ' || coalesce(node.atom, ''), ' ')
            FROM json_tree(found.value) AS node
        ) ELSE value END AS words
        FROM (
            SELECT id, conversation_id, json_extract(body, '$.' || {_FIELD}) AS value
            FROM store_search_rows CROSS JOIN store_parts USING (conversation_id, position, part_index)
            WHERE branch = 0 AND {{}}
        ) AS found
    )
"""
# The parts' own rowids can change in a VACUUM or a restore, so the index numbers them itself. No message with a lower
# number is newer than a row's newest_so_far, which tells a search where it can stop. The owner is indexed as one word.
_ON_SQLITE = [
    """CREATE TABLE store_search_rows (
        id INTEGER PRIMARY KEY, conversation_id TEXT, position INTEGER, part_index INTEGER,
        created_at INTEGER, newest_so_far INTEGER, UNIQUE (conversation_id, position, part_index)
    )""",
    """CREATE VIRTUAL TABLE store_search_words
        USING fts5(words, owner, tokenize = "unicode61 remove_diacritics 0 categories 'L* N* M* Co'")""",
    f"""INSERT INTO store_search_rows
        SELECT NULL, conversation_id, position, part_index, created_at, created_at
        FROM store_parts JOIN store_messages USING (conversation_id, branch, position)
        WHERE branch = 0 AND type IN {SEARCHED_TYPES} ORDER BY created_at, conversation_id, position, part_index""",
    f"INSERT INTO store_search_words (rowid, words, owner) {_WORDS.format('true')}",
    f"""CREATE TRIGGER store_search_insert AFTER INSERT ON store_parts
    WHEN new.branch = 0 AND new.type IN {SEARCHED_TYPES} BEGIN
        INSERT INTO store_search_rows
        SELECT NULL, conversation_id, position, new.part_index, created_at,
            max(created_at, coalesce((SELECT newest_so_far FROM store_search_rows ORDER BY id DESC LIMIT 1), 0))
        FROM store_messages WHERE conversation_id = new.conversation_id AND branch = 0 AND position = new.position;
        INSERT INTO store_search_words (rowid, words, owner) {_WORDS.format(_SAME_PART.format("new"))};
    END""",
    f"""CREATE TRIGGER store_search_delete AFTER DELETE ON store_parts
    WHEN old.branch = 0 AND old.type IN {SEARCHED_TYPES} BEGIN
        DELETE FROM store_search_words
        WHERE rowid = (SELECT id FROM store_search_rows WHERE {_SAME_PART.format("old")});
        DELETE FROM store_search_rows WHERE {_SAME_PART.format("old")};
    END""",
]
search_rows = Table(
    "store_search_rows",
    MetaData(),
    *map(Column, ("id", "conversation_id", "position", "part_index", "created_at", "newest_so_far")),
)
search_words = Table("store_search_words", MetaData(), Column("rowid"), Column("store_search_words"))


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
