"""What the command and the viewer show: the list of conversations, and all of one.

Failures and costs are those of a family, which is a conversation and all below it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeAlias, get_args

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Select, case, func, literal_column, or_, select, tuple_, union_all

from store.database.encoding import decode_text, label
from store.database.schema import conversations, messages, parts, requests, summaries, tool_calls
from store.database.session import ZERO, Session, among, has_text, in_conversation, is_current, on_path
from store.errors import InvalidArgument
from store.log import branches, records
from store.log.calls import has_status, read_decision
from store.log.conversations import Head, as_info, children_of, descendants, read_info
from store.log.messages import Location, entries_on, entry_at, in_range, location_of
from store.log.prices import PriceList, price_list
from store.log.transaction import Scope
from store.log.usage import Period, Pricing, expect_many_rows, list_requests, totals
from store.model import arguments
from store.model.arguments import END
from store.model.json import dumps, plain
from store.model.owners import name_in
from store.model.reports import Branch, CallLink, Overview, SentWindow
from store.model.results import COST_UNITS, ConversationInfo, Entry, ListOrder, as_microseconds
from store.model.steps import Place, Summary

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
            rows = session.rows(select(conversations).where(among(session, _c.id, [id for _, id in keys])))
            by_id = {row.id: row for row in rows}
            rows = [by_id[id] for _, id in keys if id in by_id]
        else:
            rank = _c.updated_at if wanted.order == "newest" else _c.tokens
            rows = session.rows(_highest(select(conversations).where(*conditions), (rank, _c.id), start, count))
            keys = [(getattr(row, rank.name), row.id) for row in rows]
        infos += [info for info in map(as_info, rows) if _has_metadata(info, wanted.metadata)]
        if count is None or len(keys) < count:
            break
        start, count = keys[-1], min(8 * count, END)
    return infos[:limit]


def _conditions(session: Session, wanted: ListFilter) -> list[ColumnElement[bool]]:
    period = Period(wanted.owner, since=wanted.since, until=wanted.until)
    conditions = [_c.parent_id.is_(None), *period.conditions(_c.updated_at)]
    conditions += [_may_hold(session, key, value) for key, value in wanted.metadata.items()]
    if wanted.failed is not None:
        has_failed = among(session, _c.id, _with_ancestors(session, _failing(session, wanted)))
        conditions.append(~has_failed if wanted.failed is False else has_failed)
    return conditions


def _may_hold(session: Session, key: str, value: Any) -> ColumnElement[bool]:
    """Whether the stored JSON has this member somewhere. It narrows down the rows, and `_has_metadata` decides."""

    def has(text: str) -> ColumnElement[bool]:
        return has_text(_c.metadata, text, session.dialect.name)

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
    calls = select(_t.conversation_id).where(*_IS_FAILED_CALL, *Period(wanted.owner).conditions(_t.called_at))
    if isinstance(wanted.failed, str):  # Joining text to the name hides its index, which has the calls that went well.
        return set(session.column(calls.where(_t.name + literal_column("''") == label(wanted.failed))))
    failed_requests = select(_r.conversation_id).where(*_IS_FAILED_REQUEST, *Period(wanted.owner).of_requests())
    return set(session.column(union_all(calls, failed_requests)))


def _with_ancestors(session: Session, ids: set[str]) -> set[str]:
    """It takes a statement for each level, since Citus has no recursive queries."""
    ids, level = set(ids), ids
    while level:
        parents = select(_c.parent_id).where(among(session, _c.id, level), _c.parent_id.is_not(None))
        level = set(session.column(parents)) - ids
        ids |= level
    return ids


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


def _dearest(
    session: Session,
    wanted: ListFilter,
    conditions: list[ColumnElement[bool]],
    start: tuple[int, str] | None,
    count: int | None,
) -> list[tuple[int, str]]:
    """Prices are not stored, so this prices every request in reach, in one pass over the ledger."""
    expect_many_rows(session)
    in_reach = Period(wanted.owner, with_orphans=False).of_requests()
    spent = func.sum(Pricing(session, *in_reach).cost())
    its_own = func.coalesce(select(spent).where(_r.conversation_id == _c.id, ~_r.is_orphan).scalar_subquery(), ZERO)

    is_child = _c.parent_id.is_not(None), *Period(wanted.owner).conditions(_c.updated_at)
    children = session.rows(select(its_own, _c.id, _c.parent_id).where(*is_child))
    parents, below = {id: parent for _, id, parent in children}, Counter[str]()
    for cost, id, _ in children:
        below[_top(id, parents)] += int(cost)
    has_children = among(session, _c.id, below)
    tops = session.rows(select(its_own, _c.id).where(*conditions, has_children))
    keys = [(int(cost) + below[id], id) for cost, id in tops]
    keys = [key for key in keys if start is None or key < start]

    if is_filtered := replace(wanted, owner=None) != ListFilter("cost", metadata={}):
        in_reach.append(_r.conversation_id.in_(select(_c.id).where(*conditions)))
    sums = select(spent.label("spent"), _r.conversation_id).where(*in_reach).group_by(_r.conversation_id).subquery()
    # As one condition, this is tested for each sum, and not for each request.
    is_ranked = case((among(session, sums.c.conversation_id, [*parents, *below]), ZERO), else_=sums.c.spent) > ZERO
    rows = session.rows(_highest(select(sums).where(is_ranked), sums.c, start, count))
    paid = [(int(cost), id) for cost, id in rows]
    if count is None or len(paid) < count:
        is_later = [_c.id < start[1]] if start and not start[0] else []
        free = select(_c.id).where(*conditions, *is_later, ~has_children, its_own == ZERO)
        by_id = _c.id + "" if is_filtered else _c.id  # A filter may pass few, and then walking the index is slow.
        keys += [(0, id) for id in session.column(free.order_by(by_id.desc()).limit(count))]
    return sorted(keys + paid, reverse=True)[:count]


def with_totals(session: Session, infos: list[ConversationInfo]) -> list[ConversationInfo]:
    """The same, each with the failures and the cost of its family."""
    if not infos:
        return []
    members = {info.id for info in infos}
    parents = dict(descendants(session, {info.id: info.owner for info in infos if info.parent not in members}))
    members |= parents.keys()
    failures, costs, unpriced = Counter[str](), Counter[str](), Counter[str]()
    tools: defaultdict[str, set[str]] = defaultdict(set)
    # The status is hidden from its index, which has the failures of all conversations.
    is_failed = among(session, _t.conversation_id, members), is_current(tool_calls), _t.status + "" == "error"
    calls = select(_t.conversation_id, _t.name, func.count()).where(*is_failed).group_by(_t.conversation_id, _t.name)
    for id, name, count in session.rows(calls):
        failures[id] += count
        tools[id].add(name)

    is_theirs = among(session, _r.conversation_id, members), ~_r.is_orphan
    cost = Pricing(session, *is_theirs).cost()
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


def missing_info(scope: Scope) -> ConversationInfo:
    """That of a conversation which does not exist."""
    return ConversationInfo(
        id=scope.id,
        owner=name_in(scope.owner),
        title=None,
        metadata=None,
        version=0,
        messages=0,
        tokens=0,
        created_at=None,
        updated_at=None,
    )


def overview(scope: Scope, start: int, stop: int, session: Session, head: Head | None, *, has_totals: bool) -> Overview:
    """A range of one conversation with what hangs from it, in a few statements for each branch."""
    if head is None or (info := read_info(session, head.id)) is None:
        return Overview(missing_info(scope), Branch(0))
    id, prices = head.id, price_list()

    def branch(number: int, first: int, end: int) -> Branch:
        entries = entries_on(session, head, first, end, branch=number)
        calls, marked = call_links(session, id, number, first, end), _marked_outputs(session, id, number, first, end)
        return Branch(number, entries, calls=calls, marked=marked, costs=_costs(entries, prices) if prices else {})

    def neighbour(position: int | None) -> Entry | None:
        return None if position is None or position < 0 else entry_at(session, head, Location(0, position))

    path = branch(0, start, stop)
    earlier = neighbour(branches.message_before(session, id, start).position)
    later = neighbour(branches.position_after(session, id, max(start, stop) - 1))
    # What follows a message belongs with the next one, so that it is in exactly one range.
    followed = range(earlier.position if earlier else -1, END)
    if later:
        followed = range(followed.start, path.entries[-1].position if path.entries else -1)
    set_aside: dict[int, Branch] = {}
    for tail in sorted(branches.records(session, id), key=attrgetter("parent_position")):
        if tail.parent_position in followed or (set_aside and tail.parent_position >= followed.start):
            parent = location_of(session, id, branches.parent_of(tail))
            leaves = parent.branch if parent else 0
            if leaves in set_aside if leaves else tail.parent_position in followed:
                whole = branch(tail.branch, 0, END)
                set_aside[tail.branch] = replace(whole, parent_branch=leaves, parent_position=tail.parent_position)
    draft = None
    with suppress(InvalidArgument):  # A draft can be in a format that only the host's processes have registered.
        draft = None if later else scope.saver.stored_draft(session, head)
    its_own = Period(head.owner, head.id, with_orphans=False)
    summarised = select(summaries.c.text, summaries.c.through).where(on_path(summaries, head.id))
    infos = [info, *children_of(session, head)]
    info, *children = with_totals(session, infos) if has_totals else infos
    return Overview(
        info=info,
        path=path,
        set_aside=[tail for _, tail in sorted(set_aside.items()) if tail.entries],
        summaries=[
            Summary(decode_text(text), through)
            for text, through in session.rows(summarised.order_by(summaries.c.through))
            if through in followed
        ],
        windows=_sent_windows(session, id, start, stop),
        children=children,
        spend=totals(session, its_own, "model"),
        failed_requests=list_requests(session, its_own, failed=True)[::-1],
        draft=draft.messages() if draft else [],
        earlier=earlier,
        later=later,
    )


def _sent_windows(session: Session, id: str, start: int, stop: int) -> dict[int, SentWindow]:
    """The ledger knows of one more cause of a miss than the records: a request whose reply has been removed."""
    nonces = select(messages.c.nonce).where(in_range(messages, id, start, stop))
    is_missed = in_conversation(requests, id), ~_r.is_orphan, _r.cache_miss.is_not(None), _r.reply_nonce.in_(nonces)
    causes = dict(session.rows(select(_r.position, _r.cache_miss).where(*is_missed)))
    return {
        at: SentWindow(record.plan.cut, record.tokens, record.settings.budget, causes.get(at, record.cache_miss))
        for at, record in records.newest(session, id, start, stop, END)
    }


def call_links(session: Session, id: str, branch: int, start: int, stop: int) -> dict[Place, CallLink]:
    links = {}
    for call in session.rows(select(tool_calls).where(branches.in_span(tool_calls, id, branch, start, stop))):
        output = None if call.output_position is None else (call.output_position, call.output_index)
        seconds = (call.answered_at and (call.answered_at - (call.started_at or call.called_at)) / 10**6) or None
        links[call.position, call.part_index] = CallLink(call.status, output, read_decision(call.decision), seconds)
    return links


def _marked_outputs(session: Session, id: str, branch: int, start: int, stop: int) -> dict[Place, bool]:
    """Whether each output that has a verdict has failed."""
    is_marked = branches.in_span(parts, id, branch, start, stop), parts.c.marked_error.is_not(None)
    query = select(*parts.c["position", "part_index", "marked_error"]).where(*is_marked)
    return {(position, index): failed for position, index, failed in session.rows(query)}


def _costs(entries: list[Entry], prices: PriceList) -> dict[int, float]:
    """What each reply cost, at the prices of its time."""
    costs = {
        entry.position: prices.cost(entry.message.model, entry.message.usage, as_microseconds(entry.created_at))
        for entry in entries
        if entry.message.usage
    }
    return {position: cost for position, cost in costs.items() if cost is not None}
