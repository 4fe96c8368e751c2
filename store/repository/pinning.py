"""Pinning a message, so that every window holds it."""

from msgspec.structs import replace

from store.database import conversations, reading, windows
from store.database.envelopes import encode_envelope
from store.formats.registry import outlasts_a_cut
from store.repository.locating import position_on_the_path
from store.repository.scope import Scope


def set_pinned(scope: Scope, where: int | str, pinned: bool, expect: int | None) -> None:
    with scope.shared.writing() as session:
        head, position = position_on_the_path(scope, session, scope.lock(session, expect), where)
        found = reading.read_messages(session, head, position, position + 1)
        message = replace(found[0], pinned=pinned)
        windows.pin(session, scope.id, position, outlasts_a_cut(message), encode_envelope(message))
        conversations.advance(session, head, head.changed(version=head.version + 1))
