"""Reading messages as entries, on any branch."""

from store.database.conversations import Head
from store.database.locating import Location
from store.database.reading import Content, read_joined
from store.database.session import Session
from store.model.ids import given_id
from store.model.results import Entry, as_time


class Rewritten(Exception):
    """The conversation was rewritten since its head was read."""


class _Stamped(Content):
    version: int
    created_at: int
    tokens: int
    nonce: int


def read_entries(session: Session, head: Head, start: int, stop: int, branch: int = 0) -> list[Entry]:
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
    if not (found := read_entries(session, head, at.position, at.position + 1, at.branch)):
        raise Rewritten
    return found[0]
