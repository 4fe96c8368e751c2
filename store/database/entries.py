"""Reading messages as entries, on any branch."""

from bisect import bisect_right
from operator import attrgetter

from msgspec.structs import replace

from store.database import branches
from store.database.conversations import Head
from store.database.locating import Location
from store.database.reading import Content, read_joined
from store.database.session import Session
from store.model.message import given_id
from store.model.results import Entry, as_time


class Rewritten(Exception):
    """The conversation was rewritten since its head was read."""


class _Stamped(Content):
    version: int
    created_at: int
    tokens: int
    nonce: int


def read_entries(session: Session, head: Head, start: int, stop: int) -> list[Entry]:
    """Those of the current path, each with its number of alternatives."""
    # The counts come first, since reading the messages finds none if the conversation was rewritten meanwhile.
    counts = branches.counts_on_the_path(session, head.id, start, stop)
    found = entries_on(session, head, 0, start, stop)
    for parent, count in counts:
        if (at := bisect_right(found, parent, key=attrgetter("position"))) < len(found):
            found[at] = replace(found[at], branches=count + 1)
    return found


def entries_on(session: Session, head: Head, branch: int, start: int, stop: int) -> list[Entry]:
    return [
        Entry(
            found.position,
            found.version,
            as_time(found.created_at),
            found.tokens,
            message,
            message.id or given_id(found.position, found.nonce),
        )
        for found, message, index in read_joined(session, _Stamped, head, start, stop, branch=branch)
        if not index
    ]


def entry_at(session: Session, head: Head, at: Location) -> Entry:
    if not (found := entries_on(session, head, at.branch, at.position, at.position + 1)):
        raise Rewritten
    return found[0]
