"""All of one conversation, in a few statements for each branch."""

from contextlib import suppress

from msgspec.structs import asdict, replace

from store.database import branches, conversations, overview, windows
from store.database.branches import END
from store.database.conversations import Head
from store.database.entries import entries_on
from store.database.ledger import Period, Subtotal
from store.database.session import Session
from store.errors import InvalidArgument
from store.model.reports import Branch, Overview, SentWindow
from store.model.results import ConversationInfo, Entry, as_microseconds
from store.repository.branching import branch_of
from store.repository.children import children, with_call
from store.repository.drafts import draft
from store.repository.locating import in_one_state
from store.repository.prices import PriceList, price_list
from store.repository.scope import Scope
from store.repository.usage import usage


def overview_of(scope: Scope) -> Overview:
    stored = in_one_state(scope, _read)
    if stored is None:
        stored = Overview(ConversationInfo(scope.id, scope.owner, None, None, 0, 0, 0, None, None), Branch(0))
    streamed = []
    with suppress(InvalidArgument):  # A draft can be in a format that only the host's processes have registered.
        streamed = draft(scope)
    spend = usage(scope.shared, Period(scope.owner, scope.id), "model")
    return replace(stored, children=children(scope), spend=spend, draft=streamed)


def _read(session: Session, head: Head | None) -> Overview | None:
    if head is None or (info := conversations.info(session, head.id)) is None:
        return None
    calls, marked = overview.call_links(session, head.id), overview.marked_outputs(session, head.id)
    prices = price_list()

    def branch(number: int, parent_branch: int = 0, parent_position: int = -1) -> Branch:
        entries = entries_on(session, head, number, 0, END)
        costs = _costs(entries, prices) if prices else {}
        return Branch(number, entries, parent_branch, parent_position, calls[number], marked[number], costs)

    set_aside = [
        branch(tail.branch, branch_of(session, head.id, branches.parent_of(tail)) or 0, tail.parent_position)
        for tail in branches.records(session, head.id)
    ]
    return Overview(
        info=with_call(session, info),
        path=branch(0),
        set_aside=[tail for tail in set_aside if tail.entries],
        summaries=overview.all_summaries(session, head.id),
        windows={
            position: SentWindow(record.plan.cut, record.tokens, record.settings.budget)
            for position, record in windows.records(session, head.id, 0, END, END)
        },
    )


def _costs(entries: list[Entry], prices: PriceList) -> dict[int, float]:
    """What each reply cost, at the prices of its time."""
    costs = {}
    for entry in entries:
        if used := entry.message.usage:
            at = as_microseconds(entry.created_at)
            cost = prices.cost(Subtotal(None, entry.message.model, 1, 1, at, at, used.input_tokens, **asdict(used)))
            if cost is not None:
                costs[entry.position] = cost
    return costs
