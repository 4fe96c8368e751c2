"""What the command and the page show: where the tokens went, how the tools did, and all of one conversation."""

from collections import Counter, defaultdict
from contextlib import suppress
from operator import attrgetter
from statistics import median
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Table, and_, case, exists, func, literal_column, select

from store.database.encoding import decode_text
from store.database.schema import conversations, messages, parts, requests, summaries, tool_calls, windows
from store.database.session import ZERO, Session, in_conversation, is_current, looking_up, on_path
from store.errors import InvalidArgument
from store.log import branches, records
from store.log.calls import has_status, read_decision, with_parts
from store.log.conversations import Head, children_of, read_info
from store.log.families import with_totals
from store.log.messages import Location, entries_on, entry_at, in_range, location_of
from store.log.prices import PriceList, price_list
from store.log.transaction import Scope
from store.log.usage import Period, cache_misses, list_requests, totals
from store.model.arguments import END
from store.model.owners import name_in
from store.model.reports import (
    Branch,
    CallLink,
    LargeOutput,
    ModelStats,
    Overview,
    RoleStats,
    SentWindow,
    Stats,
    ToolStats,
    WindowStats,
)
from store.model.results import ConversationInfo, Entry, as_microseconds
from store.model.steps import Place, Summary

_LARGEST = 10

_m, _p, _c = messages.c, parts.c, tool_calls.c


def stats(session: Session, period: Period) -> Stats:
    return Stats(
        _role_stats(session, period),
        tool_stats(session, period),
        _largest_outputs(session, period),
        _model_stats(session, period),
        _window_stats(session, period),
        cache_misses(session, period),
        totals(session, period, "model"),
    )


def _is_counted(table: Table, period: Period) -> ColumnElement[bool]:
    """A row of a message, a part or a window counts by the time of its message."""
    is_in_scope = _is_in_scope(table, period)
    its = messages if table is messages else messages.alias()
    if not (is_in_time := Period(since=period.since, until=period.until).conditions(its.c, its.c.created_at)):
        return is_in_scope
    if table is messages:
        return and_(is_in_scope, *is_in_time)
    is_its_message = (its.c[name] == table.c[name] for name in ("conversation_id", "branch", "position"))
    return is_in_scope & exists().where(*is_its_message, *is_in_time)


def _is_in_scope(table: Table, period: Period) -> ColumnElement[bool]:
    is_in_scope, owned = is_current(table), select(conversations.c.id).where(conversations.c.owner == period.owner)
    if (id := period.conversation) is not None:
        is_in_scope, owned = on_path(table, id), owned.where(in_conversation(conversations, id))
    # Beside an outer join, Citus refuses a condition that names no column of the query.
    return is_in_scope if period.owner is None else is_in_scope & table.c.conversation_id.in_(owned)


def _role_stats(session: Session, period: Period) -> list[RoleStats]:
    # Anthropic and Gemini carry tool results in the user's messages.
    joined, first = looking_up(messages, parts, session.dialect.name, _m.conversation_id, ZERO, _m.position, ZERO)
    role = case((first.c.type == literal_column("'ToolOutput'"), literal_column("'tool'")), else_=_m.role)
    tokens = func.sum(_m.tokens)
    query = select(role, func.count(), tokens).select_from(joined).where(_is_counted(messages, period))
    rows = session.rows(query.group_by(role).order_by(tokens.desc(), role))
    return [RoleStats(decode_text(name), count, int(total)) for name, count, total in rows]


def tool_stats(session: Session, period: Period) -> list[ToolStats]:
    joined, call, output = with_parts(session.dialect.name, period.conversation)
    wait = func.nullif(_c.answered_at - func.coalesce(_c.started_at, _c.called_at), ZERO)
    call_tokens, output_tokens = func.sum(call.c.tokens), func.coalesce(func.sum(output.c.tokens), ZERO)
    query = select(
        _c.name,
        func.count().label("calls"),
        *(
            func.count(case((has_status(status), ZERO))).label(status)
            for status in ("ok", "error", "pending", "waiting", "void", "running")
        ),
        call_tokens.label("call_tokens"),
        output_tokens.label("output_tokens"),
        func.avg(wait).label("mean_wait"),
        func.max(wait).label("longest_wait"),
    )
    query = query.select_from(joined).where(is_current(tool_calls), *period.conditions(_c, _c.called_at))
    return [
        ToolStats(
            name=row.name,
            calls=row.calls,
            errors=row.error,
            pending=row.pending,
            failure_rate=row.error / (row.ok + row.error) if row.ok + row.error else None,
            call_tokens=int(row.call_tokens),
            output_tokens=int(row.output_tokens),
            mean_seconds=_seconds(row.mean_wait),
            longest_seconds=_seconds(row.longest_wait),
            waiting=row.waiting,
            void=row.void,
            running=row.running,
        )
        for row in session.rows(query.group_by(_c.name).order_by((call_tokens + output_tokens).desc(), _c.name))
    ]


def _seconds(microseconds: Any) -> float | None:
    return None if microseconds is None else float(microseconds) / 10**6


def _largest_outputs(session: Session, period: Period) -> list[LargeOutput]:
    key = _p.conversation_id, ZERO, _p.call_position, _p.call_index
    joined, call = looking_up(parts, tool_calls, session.dialect.name, *key)
    query = select(_p.conversation_id, _p.position, call.c.name, _p.tokens).select_from(joined)
    query = query.where(_is_counted(parts, period), _p.type == "ToolOutput")
    rows = session.rows(query.order_by(_p.tokens.desc(), _p.conversation_id, _p.position).limit(_LARGEST))
    return [LargeOutput(*row) for row in rows]


def _model_stats(session: Session, period: Period) -> list[ModelStats]:
    sums = [func.sum(_m[name]) for name in ModelStats.__struct_fields__[2:]]
    query = select(_m.model, func.count(), *sums).where(_is_counted(messages, period), _m.input_tokens.is_not(None))
    rows = session.rows(query.group_by(_m.model).order_by(sums[0].desc()))
    return [ModelStats(model and decode_text(model), *map(int, counts)) for model, *counts in rows]


def _window_stats(session: Session, period: Period) -> list[WindowStats]:
    errors: dict[str | None, list[float]] = defaultdict(list)
    cached, reported = Counter[str | None](), Counter[str | None]()
    for id, body in session.rows(select(windows.c.conversation_id, windows.c.body).where(_is_counted(windows, period))):
        record = records.decode_record(body, id)
        if record.reported:
            errors[model := record.settings.model].append(abs(record.tokens / record.reported - 1))
            cached[model] += record.cached or 0
            reported[model] += record.reported
    return [
        WindowStats(model, len(errors[model]), cached[model] / total, median(errors[model]), max(errors[model]))
        for model, total in reported.most_common()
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
    r, nonces = requests.c, select(_m.nonce).where(in_range(messages, id, start, stop))
    is_missed = in_conversation(requests, id), ~r.is_orphan, r.cache_miss.is_not(None), r.reply_nonce.in_(nonces)
    causes = dict(session.rows(select(r.position, r.cache_miss).where(*is_missed)))
    return {
        at: SentWindow(record.plan.cut, record.tokens, record.settings.budget, causes.get(at, record.cache_miss))
        for at, record in records.newest(session, id, start, stop, END)
    }


def call_links(session: Session, id: str, branch: int, start: int, stop: int) -> dict[Place, CallLink]:
    links = {}
    is_wanted = branches.on_branch(tool_calls, id, branch), _c.position >= start, _c.position < stop
    for call in session.rows(select(tool_calls).where(*is_wanted)):
        output = None if call.output_position is None else (call.output_position, call.output_index)
        seconds = _seconds(call.answered_at and (call.answered_at - (call.started_at or call.called_at) or None))
        links[call.position, call.part_index] = CallLink(call.status, output, read_decision(call.decision), seconds)
    return links


def _marked_outputs(session: Session, id: str, branch: int, start: int, stop: int) -> dict[Place, bool]:
    """Whether each output that has a verdict has failed."""
    is_wanted = branches.on_branch(parts, id, branch), _p.position >= start, _p.position < stop
    query = select(_p.position, _p.part_index, _p.marked_error).where(*is_wanted, _p.marked_error.is_not(None))
    return {(position, index): failed for position, index, failed in session.rows(query)}


def _costs(entries: list[Entry], prices: PriceList) -> dict[int, float]:
    """What each reply cost, at the prices of its time."""
    costs = {
        entry.position: prices.cost(entry.message.model, entry.message.usage, as_microseconds(entry.created_at))
        for entry in entries
        if entry.message.usage
    }
    return {position: cost for position, cost in costs.items() if cost is not None}
