"""Adding up what was spent, and how the tools did."""

from collections import defaultdict
from typing import Any, get_args

from store.database import conversations, ledger, stats, windows
from store.database.dialect import Mode
from store.database.ledger import Period, Subtotal
from store.database.records import encoded
from store.database.session import Session
from store.errors import InvalidArgument, NotFound
from store.model.message import Message, Usage
from store.model.reports import Stats, ToolStats
from store.model.results import Grouping, Spend
from store.model.validation import checked
from store.repository import arguments
from store.repository.locating import position_on_the_path
from store.repository.prices import SLOT, PriceList, price_list
from store.repository.scope import Scope, Shared

_DECIMALS = 10  # Finer than any price, and coarse enough to hide the noise of adding floats.


def period_of(owner: Any, conversation: Any, since: Any = None, until: Any = None) -> Period:
    return Period(
        arguments.owner_of(owner),
        None if conversation is None else arguments.name(conversation, "The conversation id"),
        None if since is None else arguments.moment(since, "since"),
        None if until is None else arguments.moment(until, "until"),
    )


def _permit(shared: Shared, session: Session, period: Period) -> None:
    if period.conversation is not None:
        scope = Scope(shared, period.conversation, period.owner, True)
        scope.permitted(conversations.head(session, scope.id))


def spend(scope: Scope, model: str, usage: Usage | None, of: int | str | None) -> None:
    if usage is not None and not isinstance(usage, Usage):
        raise InvalidArgument(f"usage must be a Usage or None, not a value of type {type(usage).__name__}.")
    reply = encoded(scope.id, checked(Message("assistant", model=arguments.name(model, "model"), usage=usage), 0))
    with scope.shared.writing() as session:
        if of is None:
            head = scope.lock_or_create(session)
            ledger.add(session, ledger.spend_records([reply], head.owner, head.next_time()))
        else:
            head, position = position_on_the_path(scope, session, scope.lock(session), of)
            [record] = ledger.spend_records([reply], head.owner, head.next_time())
            if not ledger.correct(session, windows.nonce_at(session, scope.id, position), record):
                raise NotFound(f"The ledger of conversation {scope.id!r} has no request for this message to correct.")
        scope.touch(session, head)


def usage(shared: Shared, period: Period, by: Grouping | None) -> list[Spend]:
    if by is not None and by not in get_args(Grouping):
        raise InvalidArgument(f"by must be one of {', '.join(get_args(Grouping))}, or None; it is {by!r}.")
    prices = price_list()
    bands = prices.bands if prices else ()
    with shared.database.session(Mode.SNAPSHOT) as session:
        _permit(shared, session, period)
        found = ledger.subtotals(session, period, by, bands)
        repriced = {one.model for one in found if one.model and prices and prices.changes_during(one)}
        found = [one for one in found if one.model not in repriced]
        for model in repriced:
            found += ledger.subtotals_by_slot(session, period, by, bands, model, SLOT)
    groups: defaultdict[str | None, list[Subtotal]] = defaultdict(list)
    for one in found:
        groups[one.key].append(one)
    return [_total(key, groups[key], prices) for key in sorted(groups, key=lambda key: (key is None, key))]


def _total(key: str | None, group: list[Subtotal], prices: PriceList | None) -> Spend:
    # Replies that reported nothing add nothing, so their model needs no price.
    costs = [prices.cost(one) if prices else None for one in [one for one in group if one.metered] or group]
    cost = None if None in costs else round(sum(filter(None, costs), 0.0), _DECIMALS)
    requests = sum(one.requests for one in group)
    counts = {name: sum(getattr(one, name) for one in group) for name in Usage.__struct_fields__}
    return Spend(key, requests, requests - sum(one.metered for one in group), **counts, cost=cost)


def all_stats(shared: Shared, period: Period) -> Stats:
    with shared.database.session(Mode.SNAPSHOT) as session:
        _permit(shared, session, period)
        return stats.gather(session, period)


def tool_stats(shared: Shared, period: Period) -> list[ToolStats]:
    with shared.database.session() as session:
        _permit(shared, session, period)
        return stats.of_tools(session, period)
