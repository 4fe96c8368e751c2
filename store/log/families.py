"""The list of conversations, with the failures and the cost of each family: a conversation and all below it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias, get_args

import msgspec
from msgspec.structs import replace
from sqlalchemy import (
    ColumnElement,
    Select,
    Text,
    any_,
    case,
    func,
    literal,
    literal_column,
    or_,
    select,
    tuple_,
    union_all,
)
from sqlalchemy.types import ARRAY

from store.database.encoding import label
from store.database.schema import conversations, requests, tool_calls
from store.database.session import ZERO, Session, is_current
from store.errors import InvalidArgument
from store.log.calls import has_status
from store.log.conversations import as_info
from store.log.prices import price_list, row_cost
from store.model import arguments
from store.model.json import dumps, plain
from store.model.results import COST_UNITS, ConversationInfo, ListOrder

_DEEP = 8
"""Below this many levels, it is less work to read all children at once than to ask for each level."""

_Query: TypeAlias = Select[*tuple[Any, ...]]
_c, _t, _r = conversations.c, tool_calls.c, requests.c
_IS_FAILED_CALL = is_current(tool_calls), _t.status != literal_column("'ok'"), has_status("error")
_IS_FAILED_REQUEST = _r.error_type.is_not(None), _r.item == ZERO, ~_r.is_orphan


class ListFilter(msgspec.Struct):
    """Which conversations to list. ``None`` matches everything."""

    order: ListOrder
    metadata: dict[str, Any]
    since: int | None = None
    until: int | None = None
    failed: bool | str | None = None
    owner: str | None = None


def list_filter(*, order: Any, metadata: Any, since: Any, until: Any, failed: Any) -> ListFilter:
    if order not in get_args(ListOrder):
        raise InvalidArgument(f"order must be one of {', '.join(get_args(ListOrder))}; it is {order!r}.")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgument(f"metadata must be a dict, not a value of type {type(metadata).__name__}.")
    if failed is not None and not isinstance(failed, (bool, str)):
        raise InvalidArgument(f"failed must be True, False or a tool's name, not of type {type(failed).__name__}.")
    return ListFilter(
        order=order,
        metadata=plain(metadata, "metadata")[0] or {},
        since=None if since is None else arguments.moment(since, "since"),
        until=None if until is None else arguments.moment(until, "until"),
        failed=failed,
    )


def list_conversations(
    session: Session, wanted: ListFilter, after: tuple[Any, ...] | None, limit: int | None
) -> list[ConversationInfo]:
    """Those that are no children. ``after`` is what a cursor holds."""
    conditions, start = _conditions(session, wanted), None
    if after is not None:
        updated_at, id, *sizes = after
        ranks = dict(zip(("newest", "tokens", "cost"), (updated_at, *sizes), strict=False))
        if wanted.order not in ranks:
            raise InvalidArgument("after is a cursor of a list in another order. Begin again at the first page.")
        start = ranks[wanted.order], id
    infos: list[ConversationInfo] = []
    count = limit
    while limit is None or len(infos) < limit:
        if wanted.order == "cost":
            keys = _dearest(session, wanted, conditions, start, count)
            rows = session.rows(select(conversations).where(_among(session, _c.id, [id for _, id in keys])))
            by_id = {row.id: row for row in rows}
            rows = [by_id[id] for _, id in keys if id in by_id]
        else:
            rank = _c.updated_at if wanted.order == "newest" else _c.tokens
            rows = session.rows(_highest(select(conversations).where(*conditions), (rank, _c.id), start, count))
            keys = [(getattr(row, rank.name), row.id) for row in rows]
        infos += [info for info in map(as_info, rows) if _has_metadata(info, wanted.metadata)]
        if count is None or len(keys) < count:
            break
        start, count = keys[-1], min(8 * count, arguments.END)
    return infos[:limit]


def _among(session: Session, column: ColumnElement[str], ids: Collection[str]) -> ColumnElement[bool]:
    """The ids go as one value, since there can be more than a statement has room for."""
    if session.dialect.name == "sqlite":
        return column.in_(select(func.json_each(dumps(list(ids))).table_valued("value")))
    return column == any_(literal(list(ids), ARRAY(Text)))


def _of_owner(table: Any, owner: str | None) -> list[ColumnElement[bool]]:
    return [] if owner is None else [table.owner == owner]


def _conditions(session: Session, wanted: ListFilter) -> list[ColumnElement[bool]]:
    conditions = [_c.parent_id.is_(None), *_of_owner(_c, wanted.owner)]
    if wanted.since is not None:
        conditions.append(_c.updated_at >= wanted.since)
    if wanted.until is not None:
        conditions.append(_c.updated_at < wanted.until)
    conditions += [_may_hold(session, key, value) for key, value in wanted.metadata.items()]
    if wanted.failed is not None:
        has_failed = _among(session, _c.id, _tops(session, _failing(session, wanted)))
        conditions.append(~has_failed if wanted.failed is False else has_failed)
    return conditions


def _may_hold(session: Session, key: str, value: Any) -> ColumnElement[bool]:
    """Whether the stored JSON has this member somewhere. It narrows down the rows, and `_has_metadata` decides."""

    def has(text: str) -> ColumnElement[bool]:
        return (func.instr if session.dialect.name == "sqlite" else func.strpos)(_c.metadata, text) > ZERO

    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, (dict, list)) or (type(value) is int and not 0 < abs(value) < 2**53):  # It has many spellings.
        return has(f"{dumps(key)}:")
    member = f"{dumps(key)}:{dumps(value)}"
    return has(member) & or_(*(has(member + end) for end in (",", "}", ".0"))) if type(value) is int else has(member)


def _has_metadata(info: ConversationInfo, wanted: dict[str, Any]) -> bool:
    stored = info.metadata or {}
    return all(
        key in stored and stored[key] == value and isinstance(stored[key], bool) == isinstance(value, bool)
        for key, value in wanted.items()
    )


def _failing(session: Session, wanted: ListFilter) -> set[str]:
    """The conversations that have a failure of their own."""
    calls = select(_t.conversation_id).where(*_IS_FAILED_CALL, *_of_owner(_t, wanted.owner))
    if isinstance(wanted.failed, str):  # Joining text to the name hides its index, which has the calls that went well.
        return set(session.column(calls.where(_t.name + literal_column("''") == label(wanted.failed))))
    failed_requests = select(_r.conversation_id).where(*_IS_FAILED_REQUEST, *_of_owner(_r, wanted.owner))
    return set(session.column(union_all(calls, failed_requests)))


def _tops(session: Session, ids: Collection[str]) -> set[str]:
    """The tops of their families. It takes a statement for each level, since Citus has no recursive queries."""
    parents: dict[str, str] = {}
    level = ids
    while level:
        query = select(_c.id, _c.parent_id).where(_among(session, _c.id, level), _c.parent_id.is_not(None))
        parents.update(rows := session.rows(query))
        level = {parent for _, parent in rows} - parents.keys()
    return {_top(id, parents) for id in ids}


def _top(id: str, parents: dict[str, str]) -> str:
    """It ends even if a damaged store has a circle."""
    passed = set()
    while id in parents and id not in passed:
        passed.add(id)
        id = parents[id]
    return id


def _highest(query: _Query, key: Iterable[Any], start: tuple[int, str] | None, count: int | None) -> _Query:
    """A page of ``query``, by a rank and an id."""
    query = query if start is None else query.where(tuple_(*key) < start)
    return query.order_by(*(column.desc() for column in key)).limit(count)


def _cost(session: Session, *conditions: ColumnElement[bool]) -> ColumnElement[Any]:
    """The cost of any row of the ledger that meets ``conditions``."""
    models = session.column(select(_r.model).where(*conditions).distinct())
    return row_cost(price_list() if any(models) else None, models, session.dialect.name)


def _dearest(
    session: Session,
    wanted: ListFilter,
    conditions: list[ColumnElement[bool]],
    start: tuple[int, str] | None,
    count: int | None,
) -> list[tuple[int, str]]:
    """Prices are not stored, so this prices every request in reach, in one pass over the ledger."""
    if session.dialect.name == "postgresql" and session.cursor is not None:  # A host's transaction keeps its settings.
        # By default the sums spill to disk, and compiling the prices takes longer than it saves.
        session.sql("SELECT set_config('work_mem', '64MB', true), set_config('jit', 'off', true)")
    in_reach = [~_r.is_orphan, *_of_owner(_r, wanted.owner)]
    spent = func.sum(_cost(session, *in_reach))
    its_own = func.coalesce(select(spent).where(_r.conversation_id == _c.id, ~_r.is_orphan).scalar_subquery(), ZERO)

    is_child = _c.parent_id.is_not(None), *_of_owner(_c, wanted.owner)
    children = session.rows(select(its_own, _c.id, _c.parent_id).where(*is_child))
    parents, below = {id: parent for _, id, parent in children}, Counter[str]()
    for cost, id, _ in children:
        below[_top(id, parents)] += int(cost)
    has_children = _among(session, _c.id, below)
    tops = session.rows(select(its_own, _c.id).where(*conditions, has_children))
    keys = [(int(cost) + below[id], id) for cost, id in tops]
    keys = [key for key in keys if start is None or key < start]

    if is_filtered := replace(wanted, owner=None) != ListFilter("cost", metadata={}):
        in_reach.append(_r.conversation_id.in_(select(_c.id).where(*conditions)))
    sums = select(spent.label("spent"), _r.conversation_id).where(*in_reach).group_by(_r.conversation_id).subquery()
    # As one condition, this is tested for each sum, and not for each request.
    is_ranked = case((_among(session, sums.c.conversation_id, [*parents, *below]), ZERO), else_=sums.c.spent) > ZERO
    rows = session.rows(_highest(select(sums).where(is_ranked), sums.c, start, count))
    paid = [(int(cost), id) for cost, id in rows]
    if count is None or len(paid) < count:
        is_later = [_c.id < start[1]] if start and not start[0] else []
        free = select(_c.id).where(*conditions, *is_later, ~has_children, its_own == ZERO)
        by_id = _c.id + "" if is_filtered else _c.id  # A filter may pass few, and then walking the index is slow.
        keys += [(0, id) for id in session.column(free.order_by(by_id.desc()).limit(count))]
    return sorted(keys + paid, reverse=True)[:count]


def _descendants(session: Session, infos: list[ConversationInfo]) -> dict[str, str]:
    """The parent of each, with parents before their children. ``infos`` must be in that order too."""
    owners, parents = {info.id: info.owner for info in infos}, dict[str, str]()
    children: defaultdict[str, list[Any]] = defaultdict(list)
    level, depth = list(owners), 0
    while level:
        if depth <= _DEEP:
            is_wanted = _among(session, _c.parent_id, level) if depth < _DEEP else _c.parent_id.is_not(None)
            for id, parent, owner in session.rows(select(_c.id, _c.parent_id, _c.owner).where(is_wanted)):
                children[parent].append((id, owner))
        found = {id: parent for parent in level for id, owner in children.pop(parent, ()) if owner == owners[parent]}
        level, depth = [id for id in found if id not in owners], depth + 1
        parents |= found
        owners |= {id: owners[parent] for id, parent in found.items()}
    return parents


def with_totals(session: Session, infos: list[ConversationInfo]) -> list[ConversationInfo]:
    """The same, each with the failures and the cost of its family."""
    if not infos:
        return []
    parents = _descendants(session, infos)
    members = {*parents, *(info.id for info in infos)}
    failures, costs, unpriced = Counter[str](), Counter[str](), Counter[str]()
    tools: defaultdict[str, set[str]] = defaultdict(set)
    # The status is hidden from its index, which has the failures of all conversations.
    is_failed = _among(session, _t.conversation_id, members), is_current(tool_calls), _t.status + "" == "error"
    calls = select(_t.conversation_id, _t.name, func.count()).where(*is_failed).group_by(_t.conversation_id, _t.name)
    for id, name, count in session.rows(calls):
        failures[id] += count
        tools[id].add(name)

    is_theirs = _among(session, _r.conversation_id, members), ~_r.is_orphan
    cost = _cost(session, *is_theirs)
    is_paid = (_r.error_type.is_(None) & (_r.item == ZERO)) | _r.input_tokens.is_not(None)
    sums = select(
        _r.conversation_id,
        func.count().filter(*_IS_FAILED_REQUEST),
        func.sum(cost),
        func.count().filter(is_paid, cost.is_(None) | _r.is_interrupted),
    )
    for id, failed, spent, unknown in session.rows(sums.where(*is_theirs).group_by(_r.conversation_id)):
        failures[id] += failed
        unpriced[id] += unknown
        if spent is not None:
            costs[id] += int(spent)

    for id, parent in reversed(parents.items()):
        tools[parent] |= tools[id]
        for counts in (failures, costs, unpriced):
            if id in counts:
                counts[parent] += counts[id]
    return [
        replace(
            info,
            failures=failures[info.id],
            failed_tools=tuple(sorted(tools[info.id])),
            cost=costs[info.id] / COST_UNITS if info.id in costs else None,
            is_cost_partial=info.id in costs and unpriced[info.id] > 0,
        )
        for info in infos
    ]
