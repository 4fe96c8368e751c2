"""Finding the stored parts that hold a query's terms, newest first or best first.

The index only narrows down which parts are read. Every part is then checked in its text, so the hits are the same
with the index and without, and on both databases.
"""

import heapq
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, takewhile
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace
from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    GenerativeSelect,
    Integer,
    Select,
    Table,
    Text,
    and_,
    bindparam,
    exists,
    func,
    literal_column,
    null,
    or_,
    select,
    true,
    tuple_,
    union,
    union_all,
)

from store.database import search_index
from store.database.schema import conversations, messages, parts, tool_calls
from store.database.search_index import by_term, numbered
from store.database.session import CONVERSATION, ZERO, Session, has_text, is_current, on_path, prepared
from store.errors import InvalidArgument
from store.log.messages import Rewritten, in_range
from store.log.terms import key_of, owners_term, source_of
from store.model import arguments
from store.model.json import strict
from store.model.passages import (
    LARGEST_PART,
    MOST_MESSAGES,
    PASSAGE_TOKENS,
    SPEAKERS,
    Passage,
    Source,
    held_terms,
    oldest_searched,
    passages_of,
    ranked,
)
from store.model.results import SearchHit, SearchOrder, make_cursor
from store.model.steps import Place
from store.model.terms import Query

MOST_PARTS_A_TERM = 5_000
"""A ranking takes only the newest parts that hold a term, so that a common word costs the same in any store."""

_FIRST_PAGE, _LARGE_PAGE = 16, 1_024
_FEW_MESSAGES = 2_000
_MOST_NEEDS = 4
_SAMPLE, _COMMON = 64, 32
"""A word is common if about one message in `_COMMON` has it."""

_BEFORE, _AFTER = 60, 140
"""The characters of a snippet, around where the query is."""
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_KEYS = [f"key_{number}" for number in range(2 * (_MOST_NEEDS + 1))]
"""The parameters for the two terms that can meet each need. An owner's term is one more need."""
_BEFORE_PAGE = "before_time", "before_conversation", "before_position"

_c, _m, _p = conversations.c, messages.c, parts.c
_Query: TypeAlias = Select[*tuple[Any, ...]]
_Way: TypeAlias = Literal["all", "walk", "recent", "index"]
"""How a page finds its messages. It takes all, or those whose terms may match: by walking back through the scope, by
walking only so far, or by the index."""

MessagePlace: TypeAlias = tuple[int, str, int]
"""A message's time, conversation and position, which is the order of hits."""


class Searched(msgspec.Struct, frozen=True):
    """What is searched. ``None`` leaves nothing out."""

    owner: str | None = None
    conversation: str | None = None
    roles: frozenset[str] | None = None
    types: tuple[str, ...] | None = ("Text", "ToolCall", "ToolOutput")
    children: bool = True


class _Shape(msgspec.Struct, frozen=True):
    """Which conditions a statement has."""

    dialect: str
    has_owner: bool
    has_conversation: bool
    children: bool
    types: tuple[str, ...] | None
    needs: range = range(0)
    is_paged: bool = False
    is_sharded: bool = False
    """Citus can join a page only plainly, and refuses an offset in a subquery."""


def _order(source: FromClause) -> list[ColumnElement[Any]]:
    return [source.c[name] for name in ("created_at", "conversation_id", "position")]


def _is_at(table: Table, source: FromClause) -> list[ColumnElement[bool]]:
    """The rows of ``table`` that belong to the message in ``source``."""
    return [is_current(table), *(table.c[name] == source.c[name] for name in ("conversation_id", "position"))]


def _of_conversations(shape: _Shape) -> list[ColumnElement[bool]]:
    conditions = [_c.owner == bindparam("owner")] if shape.has_owner else []
    conditions += [_c.id == CONVERSATION] if shape.has_conversation else []
    return conditions if shape.children else [*conditions, _c.parent_id.is_(None)]


def _on_page(order: Sequence[ColumnElement[Any]], shape: _Shape) -> list[ColumnElement[bool]]:
    before = [bindparam(name, type_=column.type) for name, column in zip(_BEFORE_PAGE, _order(messages), strict=True)]
    return [order[0] <= before[0], tuple_(*order) < tuple_(*before)] if shape.is_paged else []


def _newest(query: _Query, shape: _Shape, order: Sequence[ColumnElement[Any]], limit: str = "count") -> _Query:
    """The first messages of ``query`` that are in reach and on the page."""
    query = query.add_columns(*_order(messages)).where(is_current(messages), *_on_page(order, shape))
    if conditions := _of_conversations(shape):
        query = query.where(_c.id == _m.conversation_id, *conditions)
    if shape.has_conversation:
        query = query.where(_m.conversation_id == CONVERSATION)
    return query.order_by(*(column.desc() for column in order)).limit(bindparam(limit))


def _keys(need: int) -> list[ColumnElement[str]]:
    return [bindparam(name, type_=Text) for name in _KEYS[2 * need : 2 * need + 2]]


def _has_keys(shape: _Shape) -> ColumnElement[bool]:
    each = (or_(*(has_text(_p.terms, key, shape.dialect) for key in _keys(need))) for need in shape.needs)
    return and_(true(), *each)


def _may_match(source: FromClause, shape: _Shape) -> list[ColumnElement[bool]]:
    """The parts of the message in ``source`` that have to be read."""
    conditions = _is_at(parts, source)
    if shape.types:
        conditions.append(_p.type.in_([literal_column(f"'{name}'") for name in shape.types]))
    return [*conditions, or_(_p.terms.is_(None), _has_keys(shape))] if shape.needs else conditions


def _has_match(source: FromClause, shape: _Shape) -> ColumnElement[bool]:
    # The offset keeps PostgreSQL from turning this into one pass over all parts.
    matches = select(ZERO).where(*_may_match(source, shape)).correlate(source)
    return exists(matches if shape.is_sharded else matches.offset(ZERO))


def _messages(way: _Way, shape: _Shape) -> _Query:
    of_message, order = select(_m.role, _m.envelope), _order(messages)
    # The sum hides the index of times, which the planner would walk in the hope of meeting the limit early.
    unordered = [_m.created_at + ZERO, *order[1:]]
    is_narrow = shape.has_owner or shape.has_conversation
    if way == "all":
        return _newest(of_message, shape, unordered if is_narrow else order)
    if way == "walk":
        return _newest(of_message.where(_has_match(messages, shape)), shape, unordered)
    if way == "recent":
        recent = _newest(of_message, shape, order, "reach").subquery()
        newest_first = (column.desc() for column in _order(recent))
        return select(recent).where(_has_match(recent, shape)).order_by(*newest_first).limit(bindparam("count"))
    places = _places_in_index(shape)
    places = places.order_by(*(column.desc() for column in places.selected_columns)).limit(bindparam("count"))
    page = places.subquery()
    return of_message.add_columns(page).where(*_is_at(messages, page))


def _places_in_index(shape: _Shape) -> GenerativeSelect:
    """The times and places of the messages that the index gives, and of those that it does not have yet."""

    def places(source: FromClause, *conditions: ColumnElement[bool]) -> _Query:
        if in_reach := _of_conversations(shape):
            conditions += (exists().where(_c.id == source.c.conversation_id, *in_reach),)
        return select(*_order(source)).where(*conditions, *_on_page(_order(source), shape)).correlate(None)

    def of_parts(is_wanted: ColumnElement[bool]) -> _Query:
        # A planner expects many matches of any word, and for a join with them it would read all messages.
        time = select(_m.created_at).where(*_is_at(messages, parts)).scalar_subquery()
        dated = select(time.label("created_at"), _p.conversation_id, _p.position)
        return places(dated.where(is_current(parts), is_wanted).subquery())

    if shape.dialect == "postgresql":
        held = func.string_to_array(_p.terms, literal_column("' '"))
        wanted = (func.string_to_array(a + " " + b, literal_column("' '")) for a, b in map(_keys, shape.needs))
        return of_parts(or_(_p.terms.is_(None), and_(*map(held.bool_op("&&"), wanted)))).distinct()
    # The matches with the highest numbers tell how far back the newest can lie. The sum makes the terms come first.
    matches = places(numbered, by_term.c.query.match(bindparam("match")), numbered.c.number == by_term.c.rowid + ZERO)
    highest = matches.distinct().order_by(by_term.c.rowid.desc()).limit(bindparam("count")).subquery()
    least = select(literal_column(search_index.least_number("min(created_at)"), Integer)).select_from(highest)
    return union(matches.where(by_term.c.rowid >= least.scalar_subquery()), of_parts(_p.terms.is_(None)))


@prepared
def _page(way: _Way, shape: _Shape) -> ClauseElement:
    """The parts of the next messages. A message with none to read still has a row, since the next page follows it."""
    of_messages = _messages(way, shape)
    page = of_messages.cte() if shape.is_sharded else of_messages.subquery()
    of_message, of_part = select(*_order(page), page.c.role, page.c.envelope), (_p.part_index, _p.type, _p.body)
    is_read = and_(*_may_match(page, shape))
    if shape.is_sharded:
        return union_all(
            of_message.add_columns(*of_part).where(is_read), of_message.add_columns(null(), null(), null())
        )
    if shape.dialect == "sqlite":
        return of_message.add_columns(*of_part).outerjoin_from(page, parts, is_read)
    its_parts = select(*of_part).where(is_read).correlate(page).offset(ZERO).lateral()
    return of_message.add_columns(its_parts).outerjoin_from(page, its_parts, true())


@prepared
def _size(shape: _Shape) -> ClauseElement:
    return select(func.sum(_c.message_count), func.sum(_c.tokens)).where(*_of_conversations(shape))


@prepared
def _matches_among_newest(shape: _Shape) -> ClauseElement:
    """For the need that the fewest meet."""
    newest = _newest(select(), shape, _order(messages)).subquery()
    each = (_has_match(newest, replace(shape, needs=range(need, need + 1))) for need in shape.needs)
    return select(func.least(*map(func.count().filter, each))).select_from(newest)


def _place(row: Sequence[Any]) -> tuple[int, str, int, int]:
    """Descending, this gives the newest message first, and its parts in their order."""
    return row[0], row[1], row[2], -(row[5] or 0)


def _merged(streams: Iterable[Iterator[Any]]) -> Iterator[Any]:
    return (next(same) for _, same in groupby(heapq.merge(*streams, key=_place, reverse=True), _place))


class Finder:
    """One search. It reads in pages, and only as far as its results are taken."""

    def __init__(self, session: Session, reach: Searched) -> None:
        self._session, self._reach = session, reach
        is_named = reach.owner is not None, reach.conversation is not None
        self._shape = _Shape(
            session.dialect.name,
            *is_named,
            reach.children,
            reach.types,
            is_sharded=session.dialect.may_be_sharded(session),
        )
        self._values: dict[str, Any] = {"owner": reach.owner, "conversation": reach.conversation}
        self._is_indexed = search_index.is_built(session)
        self._known_size: tuple[int, int] | None = None

    def _size(self) -> tuple[int, int]:
        """The messages in reach, and their tokens."""
        if self._known_size is None:
            count, tokens = self._session.row(_size(self._shape), **self._values)
            self._known_size = int(count or 0), int(tokens or 0)
        return self._known_size

    def _is_small(self) -> bool:
        return (self._shape.has_owner or self._shape.has_conversation) and self._size()[0] <= _FEW_MESSAGES

    def newest(self, query: Query, before: MessagePlace | None, expected: int | None) -> Iterator[Source]:
        """For each message that has a part with every word, the first such part."""
        count = min(expected or _LARGE_PAGE, _LARGE_PAGE)
        if self._is_indexed:
            rows = self._candidates(query.needs, before, count)
        else:
            rows = self._rows("all", {}, before, max(count, _LARGE_PAGE // 4))
        last = None
        for source in self._sources(rows):
            if (message := (source.conversation_id, source.position)) != last and query.is_all_in(source.text):
                last = message
                yield source

    def best(self, query: Query, is_wanted: Callable[[Source], bool] | None = None) -> list[Passage]:
        """The passages that hold a term, best first."""
        room = dict.fromkeys(query.terms, MOST_PARTS_A_TERM)  # A term that has had its parts drops out.

        def of_term(term: str) -> Iterator[Any]:
            return takewhile(lambda _: term in room, self._candidates([(term,)], None, _LARGE_PAGE))

        if self._is_indexed and not self._is_small() and query.terms:
            rows = _merged(map(of_term, query.terms))
        else:
            rows = self._rows("all", {}, None, _LARGE_PAGE)
        matching = []
        for passages in passages_of(filter(is_wanted, self._sources(rows)), query):
            held = room.keys() & held_terms(passages)
            if held or (not query.terms and any(passage.is_exact for passage in passages)):
                matching.append(passages)
            for term in held:
                room[term] -= 1
                if not room[term]:
                    del room[term]
            if held and not room:
                break
        count, tokens = self._size()
        passages = ranked(matching, count + tokens // PASSAGE_TOKENS)
        return [passage for passage in passages if passage.terms or passage.is_exact]

    def _sources(self, rows: Iterator[Any]) -> Iterator[Source]:
        roles = self._reach.roles
        for row in rows:
            try:
                source = source_of(self._session, row)
            except Rewritten:  # It went while we were reading.
                continue
            if roles is None or source.role in roles:
                yield source

    def _candidates(self, needs: list[tuple[str, ...]], before: MessagePlace | None, count: int) -> Iterator[Any]:
        """The parts that may meet all ``needs``. The longest terms are likely to rule out the most."""
        if len(needs) > _MOST_NEEDS:
            needs = heapq.nlargest(_MOST_NEEDS, needs, key=lambda need: len(need[-1]))
        pairs = [(key_of(need[0]), key_of(need[-1])) for need in needs]
        if self._reach.owner is not None:
            pairs.append((key := key_of(owners_term(self._reach.owner)), key))
        keys = dict(zip(_KEYS, chain(*pairs), strict=False))
        if self._shape.has_conversation and self._is_small():
            return self._rows("walk", keys, before, count)
        if self._shape.dialect == "sqlite":
            keys["match"] = " AND ".join([a if a == b else f"({a} OR {b})" for a, b in pairs])
        elif not self._shape.is_sharded:
            # PostgreSQL's index gives all matches or none. For common words, it is less work to read the messages.
            everyone = replace(
                self._shape, has_owner=False, has_conversation=False, children=True, needs=range(len(needs))
            )
            if self._session.value(_matches_among_newest(everyone), count=_SAMPLE, **keys) * _COMMON >= _SAMPLE:
                if self._is_small():
                    return self._rows("walk", keys, before, count)
                # The word may be common only of late, which a short first page soon shows.
                return self._rows("recent", keys, before, min(count, 2 * _FIRST_PAGE))
        return self._rows("index", keys, before, count)

    def _rows(self, way: _Way, keys: dict[str, str], before: MessagePlace | None, count: int) -> Iterator[Any]:
        read, values = 0, self._values | keys
        while True:
            shape = replace(self._shape, needs=range(len(keys) // 2), is_paged=before is not None)
            if before:
                values.update(zip(_BEFORE_PAGE, before, strict=True))
            rows = self._session.rows(_page(way, shape), count=count, reach=2 * _COMMON * count, **values)
            rows.sort(key=_place, reverse=True)
            yield from [row for row in rows if row[5] is not None]
            if len({row[1:3] for row in rows}) < count:
                if way != "recent":
                    return
                way = "index"
            before, read = rows[-1][:3] if rows else before, read + count
            # Without the index each page sorts the whole scope, so the pages go on growing with what was read.
            count = max(min(4 * count, _LARGE_PAGE), _FIRST_PAGE, read // 4)


def said(session: Session, id: str, stop: int, only: Collection[int] | None) -> list[Source]:
    """As `Log.said`. The messages and the parts are read apart, since a planner can make their join quadratic."""
    start = max(0, stop - MOST_MESSAGES)
    is_text = _p.type == "Text", _p.tokens <= LARGEST_PART
    if only is None:
        sizes = select(_p.position, _p.tokens).where(in_range(parts, id, start, stop), *is_text)
        start = max(start, oldest_searched(session.rows(sizes.order_by(_p.position.desc()))))

    def wanted(table: Table) -> ColumnElement[bool]:
        return in_range(table, id, start, stop) if only is None else on_path(table, id) & table.c.position.in_(only)

    spoken = select(*_order(messages), _m.role, _m.envelope).where(wanted(messages), _m.role.in_(SPEAKERS))
    by_position = {message.position: message for message in session.rows(spoken)}
    texts = session.rows(select(_p.position, _p.part_index, _p.type, _p.body).where(wanted(parts), *is_text))
    return [source_of(session, (*by_position[position], *part)) for position, *part in texts if position in by_position]


def places_of_tools(session: Session, id: str, names: list[str]) -> set[Place]:
    """Where the calls of some tools are, and their outputs."""
    c = tool_calls.c
    query = select(c.position, c.part_index, c.output_position, c.output_index).where(on_path(tool_calls, id))
    return {(row[at], row[at + 1]) for row in session.rows(query.where(c.name.in_(names))) for at in (0, 2)}


def call_of(session: Session, output: Source) -> Place:
    """The place of an output's call, or its own if it has none."""
    query = select(func.coalesce(_p.call_position, _p.position), func.coalesce(_p.call_index, _p.part_index))
    is_it = on_path(parts, output.conversation_id), _p.position == output.position, _p.part_index == output.index
    position, index = session.row(query.where(*is_it)) or (output.position, output.index)
    return position, index


def roles_of(roles: Any) -> frozenset[str] | None:
    if roles is None:
        return None
    if isinstance(roles, str) or not isinstance(roles, Iterable):
        raise InvalidArgument('roles must be a list of roles, such as ["user", "assistant"].')
    return frozenset(arguments.text(role, "A role") for role in roles)


def search(
    session: Session,
    text: str,
    reach: Searched,
    *,
    order: SearchOrder,
    limit: int | None,
    after: SearchHit | str | None,
) -> list[SearchHit]:
    """A hit for each message. A page of the best begins at a rank, and a page of the newest after a message."""
    if order not in ("newest", "best"):
        raise InvalidArgument(f'order must be "newest" or "best"; it is {order!r}.')
    query, owner = Query(arguments.text(text, "The search text")), reach.owner
    start = arguments.page_start(after, SearchHit, "search" if order == "newest" else "best", owner)
    if not query.needs or limit == 0:
        return []
    finder = Finder(session, reach)
    if order == "newest":
        return [
            _hit(source, query.first_in(source.text), make_cursor("search", owner, *_message_of(source)))
            for source in islice(finder.newest(query, start, limit), limit)
        ]
    ranks = enumerate(_first_of_each_message(finder.best(query)), 1)
    return [
        _hit(passage.source, passage.start + query.first_in(passage.text), make_cursor("best", owner, rank, ""))
        for rank, passage in islice(islice(ranks, max(0, start[0]) if start else 0, None), limit)
    ]


_message_of: Callable[[Source], MessagePlace] = attrgetter("created_at", "conversation_id", "position")


def _first_of_each_message(passages: list[Passage]) -> Iterator[Passage]:
    seen = set()
    for passage in passages:
        if (message := _message_of(passage.source)) not in seen:
            seen.add(message)
            yield passage


def _hit(source: Source, at: int, cursor: str) -> SearchHit:
    text, start, stop = source.text, at - _BEFORE if at > _BEFORE else 0, at + _AFTER
    shown = text[start:stop]
    if "\\" in shown and text[:_BEFORE].lstrip()[:1] in ("{", "["):
        shown = _ESCAPED_SPACE.sub(" ", shown)
    snippet = f"{'…' if start else ''}{' '.join(shown.split())}{'…' if stop < len(text) else ''}"
    return SearchHit(source.conversation_id, source.position, strict(snippet), cursor, source.role)
