"""Searching the full-text index.

Hits come newest first, and neither database's index has that order. So a search first looks among the newest messages
or matches, and reads all matches only if that does not settle it.
"""

import json
import re
from typing import Any, NamedTuple

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Select,
    Subquery,
    and_,
    bindparam,
    func,
    literal_column,
    select,
    tuple_,
)

from store.database.schema import Record, columns_of, conversations, messages, parts
from store.database.search_index import SEARCHED_TYPES, VECTOR, is_enabled, search_rows, search_words
from store.database.session import Prepared, Session, is_current, prepared
from store.errors import InvalidArgument, StoreError
from store.log.messages import stored_part
from store.model.arguments import END
from store.model.json import as_text, strict
from store.model.parts import Part, ToolCall, describe
from store.model.results import SearchHit, make_cursor

_Query = Select[*tuple[Any, ...]]

_MOST_WORDS = 256
_FIRST_LOOK = 64
_WIDENING = 4
_MOST_MESSAGES_READ = 4096
_FEW_MESSAGES = 1024
_COMMON = 32
"""A word is common if about one message in this many has it."""

_p, _m = parts.c, messages.c


HitPlace = tuple[int, str, int]
"""A message's time, conversation and position, which is the order of hits."""


class _Filters(NamedTuple):
    """Which conditions a statement has."""

    owned: bool
    paged: bool


class _Hit(Record):
    conversation_id: str
    position: int
    part_index: int
    created_at: int
    body: str
    exact_json: str | None
    data: bytes | None


def _words_of(text: str) -> list[str]:
    """What is searched for. No character that means something in a query is left."""
    return re.sub("[\\x00-/:-@[-`{-\\x7f\ud800-\udfff]", " ", text).split()


def search(
    session: Session, text: str, *, owner: str | None, limit: int | None, after: HitPlace | None
) -> list[SearchHit]:
    """For each message that has a part with every word of ``text``, the first such part."""
    words = list(dict.fromkeys(_words_of(text)))
    if len(words) > _MOST_WORDS:
        raise InvalidArgument(f"A search takes up to {_MOST_WORDS} different words. Search for fewer.")
    if not is_enabled(session):
        raise StoreError("Search is off. Call enable_search(), or run `transcript-store db enable-search`.")
    if not words or limit == 0:
        return []
    find = _find_on_sqlite if session.dialect.name == "sqlite" else _find_on_postgresql
    values = {"owner": owner, "limit": limit or END} | {f"before_{at}": value for at, value in enumerate(after or ())}
    hits = []
    for hit in find(session, words, _Filters(owned=owner is not None, paged=after is not None), values):
        id, position = hit.conversation_id, hit.position
        part = stored_part(id, (position, hit.part_index), hit.body, hit.exact_json, hit.data)
        hits.append(
            SearchHit(id, position, _snippet(part, words), make_cursor("search", owner, hit.created_at, id, position))
        )
    return hits


def _hits(session: Session, query: Prepared, /, **values: Any) -> list[_Hit]:
    return [_Hit(*row) for row in session.rows(query, **values)]


def _order(source: FromClause) -> list[ColumnElement[Any]]:
    return [source.c[name] for name in ("created_at", "conversation_id", "position")]


def _newest(query: _Query, source: FromClause, limit: str) -> _Query:
    return query.order_by(*(column.desc() for column in _order(source))).limit(bindparam(limit))


def _on_page(query: _Query, source: FromClause, paged: bool) -> _Query:
    return (
        query.where(tuple_(*_order(source)) < tuple_(*(bindparam(f"before_{at}") for at in range(3))))
        if paged
        else query
    )


def _filtered(query: _Query, source: FromClause, filters: _Filters) -> _Query:
    query = _on_page(query, source, filters.paged)
    if not filters.owned:
        return query
    is_its_own = conversations.c.id == source.c.conversation_id
    return query.join(conversations, is_its_own).where(conversations.c.owner == bindparam("owner"))


def _in_message(source: FromClause) -> ColumnElement[bool]:
    return and_(is_current(parts), _p.conversation_id == source.c.conversation_id, _p.position == source.c.position)


def _with_parts(places: Subquery) -> ClauseElement:
    query = select(*columns_of(_Hit, parts, created_at=places.c.created_at))
    query = query.join_from(places, parts, and_(_in_message(places), _p.part_index == places.c.part_index))
    return _newest(query, places, "limit")


# SQLite's index gives its matches in the order in which they were written.


def _fts_matches(filters: _Filters) -> _Query:
    query: ColumnElement[str] = bindparam("query")
    if filters.owned:
        query = query.concat(literal_column("' AND owner : '")).concat(func.hex(bindparam("owner")))
    joined = search_words.join(search_rows, search_rows.c.id == search_words.c.rowid)
    found = select().select_from(joined).where(search_words.c.store_search_words.match(query))
    return _on_page(found, search_rows, filters.paged)


@prepared
def _match_counted_back(filters: _Filters) -> ClauseElement:
    query = _fts_matches(filters).add_columns(search_rows.c.id, search_rows.c.newest_so_far)
    return query.order_by(search_words.c.rowid.desc()).limit(literal_column("1")).offset(bindparam("count"))


@prepared
def _hits_written_after(filters: _Filters) -> ClauseElement:
    first_part = func.min(search_rows.c.part_index).label("part_index")
    found = _fts_matches(filters).add_columns(*_order(search_rows), first_part).group_by(*_order(search_rows))
    return _with_parts(_newest(found.where(search_words.c.rowid > bindparam("after")), search_rows, "limit").subquery())


def _find_on_sqlite(session: Session, words: list[str], filters: _Filters, values: dict[str, Any]) -> list[_Hit]:
    phrases = " ".join(f'"{word}"' for word in words)
    values, limit = values | {"query": f"words : ({phrases})"}, values["limit"]
    count = max(_FIRST_LOOK, 2 * limit)
    while left_out := session.row(_match_counted_back(filters), count=count, **values):
        after, newest_left_out = left_out
        hits = _hits(session, _hits_written_after(filters), after=after, **values)
        # A fork writes old messages anew, so what was written earlier can still be newer.
        if len(hits) == limit and hits[-1].created_at > newest_left_out:
            return hits
        count *= _WIDENING
    return _hits(session, _hits_written_after(filters), after=0, **values)


# PostgreSQL's index gives all matches or none. For a common word, it is less work to read the newest messages.


def _has_words(type: ColumnElement[str]) -> ColumnElement[bool]:
    typed, escaped = (func.plainto_tsquery(literal_column("'simple'"), bindparam(one)) for one in ("query", "escaped"))
    has_them = literal_column(VECTOR).op("@@")(typed.op("||")(escaped).self_group())
    return and_(type.op("IN")(literal_column(SEARCHED_TYPES)), has_them)


def _newest_messages(filters: _Filters, *columns: ColumnElement[Any]) -> Subquery:
    query = select(*_order(messages), *columns).select_from(messages).where(is_current(messages))
    return _newest(_filtered(query, messages, filters), messages, "count").subquery()


@prepared
def _count_spelled_in_newest() -> ClauseElement:
    """A rough count, many times cheaper than splitting the text into words."""
    text = func.lower(func.left(_p.body, literal_column("20000")))
    # The planner could turn an EXISTS into one pass over all parts.
    has_words = text.op("LIKE")(func.all(bindparam("patterns")))
    spelled = select(func.bool_or(has_words)).where(_in_message(messages)).scalar_subquery()
    newest = _newest_messages(_Filters(owned=False, paged=False), spelled.label("spelled"))
    return select(func.count()).where(newest.c.spelled)


@prepared
def _count_messages() -> ClauseElement:
    return select(func.sum(conversations.c.message_count)).where(conversations.c.owner == bindparam("owner"))


@prepared
def _hits_among_newest(filters: _Filters) -> ClauseElement:
    # Wrapped, the type no longer meets the index's condition, so the index is not read again for each message.
    has_words = _has_words(func.coalesce(_p.type, literal_column("''")))
    first_part = select(func.min(_p.part_index)).where(_in_message(messages), has_words).scalar_subquery()
    return _with_parts(_newest_messages(filters, first_part.label("part_index")))


@prepared
def _hits_in_index(filters: _Filters) -> ClauseElement:
    # Adding 0 hides the index of times. With it, the planner would read the messages newest first, in the hope of
    # meeting the limit early, and for a rare word it would read them all.
    found = select(_p.conversation_id, _p.position, func.min(_p.part_index).label("part_index"))
    matched = found.where(is_current(parts), _has_words(_p.type)).group_by(_p.conversation_id, _p.position).subquery()
    is_its_own = and_(
        is_current(messages), _m.conversation_id == matched.c.conversation_id, _m.position == matched.c.position
    )
    created_at = (_m.created_at + literal_column("0")).label("created_at")
    dated = select(matched, created_at).join_from(matched, messages, is_its_own).subquery()
    return _with_parts(_newest(_filtered(select(dated), dated, filters), dated, "limit").subquery())


def _is_common(session: Session, words: list[str]) -> bool:
    patterns, count = [f"%{word.lower()}%" for word in words], 2 * _FIRST_LOOK
    [found] = session.row(_count_spelled_in_newest(), patterns=patterns, count=count)
    return bool(found * _COMMON >= count)


def _find_on_postgresql(session: Session, words: list[str], filters: _Filters, values: dict[str, Any]) -> list[_Hit]:
    query, owner, limit = " ".join(words), values["owner"], values["limit"]
    # In JSON that a tool gave as text, letters outside ASCII are often escapes, and PostgreSQL indexes them so.
    values = values | {"query": query, "escaped": " ".join(_words_of(json.dumps(query)))}
    if (filters.owned or limit <= _FEW_MESSAGES) and _is_common(session, words):
        total = session.row(_count_messages(), owner=owner)[0] or 0 if filters.owned else float("inf")
        count = _FIRST_LOOK
        while count <= _MOST_MESSAGES_READ:
            hits = _hits(session, _hits_among_newest(filters), count=count, **values)
            if len(hits) == limit or count >= total:
                return hits
            if len(hits) * _COMMON < count and total > _FEW_MESSAGES:
                break
            count *= _WIDENING
    return _hits(session, _hits_in_index(filters), **values)


_BEFORE, _AFTER = 60, 120
_ESCAPED_SPACE = re.compile(r"\\[nrt]")


def _snippet(part: Part, words: list[str]) -> str:
    text = as_text(part.args) if isinstance(part, ToolCall) else describe(part)
    if text.lstrip()[:1] in ("{", "["):
        text = _ESCAPED_SPACE.sub(" ", text)
    sought = "|".join(map(re.escape, words))
    found = re.search(rf"(?<![^\W_])({sought})(?![^\W_])", text, re.IGNORECASE)
    at, end = found.span() if found else (0, 0)
    start, stop = max(0, at - _BEFORE), end + _AFTER
    shown: str = strict(" ".join(text[start:stop].split()))
    return f"{'…' if start else ''}{shown}{'…' if stop < len(text) else ''}"
