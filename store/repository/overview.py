"""All of one conversation, for the page.

The public methods would take a statement for each message of a branch, and `seen` a whole window for each reply.
"""

from collections import defaultdict
from contextlib import suppress

import msgspec
from msgspec.structs import asdict, replace

from store.database import branches, conversations, overview, windows
from store.database.branches import END
from store.database.conversations import Head
from store.database.entries import entries_on
from store.database.ledger import Period, Subtotal
from store.database.overview import CallLink as CallLink
from store.database.session import Session
from store.errors import InvalidArgument
from store.model.message import Message
from store.model.results import ConversationInfo, Entry, Spend, as_microseconds
from store.model.steps import Place, Summary
from store.model.window import ReplyRecord
from store.repository.branching import branch_of
from store.repository.children import with_call
from store.repository.conversation import Conversation
from store.repository.locating import in_one_state
from store.repository.prices import PriceList
from store.repository.usage import usage


class Branch(msgspec.Struct):
    """The current path, whose number is 0, or a tail that was set aside."""

    number: int
    entries: list[Entry] = []
    parent_branch: int = 0
    parent_position: int = -1
    calls: dict[Place, CallLink] = {}
    marked: dict[Place, bool] = {}
    """For each output that the host marked, whether it failed."""


class Overview(msgspec.Struct):
    info: ConversationInfo
    path: Branch
    set_aside: list[Branch] = []
    summaries: list[Summary] = []
    records: dict[int, ReplyRecord] = {}
    """By the position of the reply."""
    children: list[ConversationInfo] = []
    spend: list[Spend] = []
    """By model."""
    draft: list[Message] = []


def overview_of(chat: Conversation) -> Overview:
    scope = chat._scope
    found = in_one_state(scope, _read) or Overview(chat.info(), Branch(0))
    found.children = chat.children()
    found.spend = usage(scope.shared, Period(scope.owner, scope.id), "model")
    with suppress(InvalidArgument):  # A draft can be in a format that only the host's processes have registered.
        found.draft = chat.draft()
    return found


def _read(session: Session, head: Head | None) -> Overview | None:
    if head is None or (info := conversations.info(session, head.id)) is None:
        return None
    calls: defaultdict[int, dict[Place, CallLink]] = defaultdict(dict)
    for link in overview.call_links(session, head.id):
        calls[link.branch][link.position, link.part_index] = link
    marked: defaultdict[int, dict[Place, bool]] = defaultdict(dict)
    for number, position, index, failed in overview.marked_outputs(session, head.id):
        marked[number][position, index] = bool(failed)

    def branch(number: int, parent_branch: int = 0, parent_position: int = -1) -> Branch:
        entries = entries_on(session, head, number, 0, END)
        return Branch(number, entries, parent_branch, parent_position, calls[number], marked[number])

    set_aside = [
        branch(one.branch, branch_of(session, head.id, branches.parent_of(one)) or 0, one.parent_position)
        for one in branches.records(session, head.id)
    ]
    set_aside = [one for one in set_aside if one.entries]
    records = dict(windows.records(session, head.id, 0, END, END))
    return Overview(with_call(session, info), branch(0), set_aside, overview.all_summaries(session, head.id), records)


def cost_of(entry: Entry, prices: PriceList | None) -> float | None:
    """What one reply cost, at the prices of its time."""
    message, at = entry.message, as_microseconds(entry.created_at)
    if prices is None or message.usage is None:
        return None
    return prices.cost(Subtotal(None, message.model, 1, 1, at, at, message.usage.input_tokens, **asdict(message.usage)))


def relative(chat: Conversation, id: str) -> Conversation:
    """A handle on another conversation of the same store, with the same owner's rights."""
    return Conversation(replace(chat._scope, id=id, create=True))
