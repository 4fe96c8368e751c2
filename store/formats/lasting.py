"""Messages that change the tools or a setting from their place on. They outlast a cut, as pinned ones do."""

from collections.abc import Set as AbstractSet

from store.formats.registry import writable
from store.model.message import Message
from store.model.parts import AnyPart


def settings_of(message: Message) -> AbstractSet[str]:
    """A name for each thing that the message sets."""
    may_set = message.role == "system" or (message.content and type(message.content[0]) is AnyPart)
    origin = writable.get(message.origin or "") if may_set else None
    return origin.rules.lasting(message) if origin else frozenset()


def outlasts_a_cut(message: Message) -> bool:
    return message.pinned or bool(settings_of(message))
