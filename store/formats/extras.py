"""How a part keeps what its typed fields cannot hold.

``extra`` has the provider's own keys that the writer would not produce, and our notes on spelling, whose keys begin
with ``$``. Neither can override a typed field, so a changed part is always written from its fields.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from store.model.json import Json, copied, text_or_none
from store.model.message import Message
from store.model.parts import AnyPart, BasePart, Citation, Part, any_type, replace_part

Holder = TypeVar("Holder", bound=BasePart | Message)

_OMIT = "$omit"
RESPONSE_ONLY = "$response"
"""Marks a part that a response had, and that its provider does not take back as input."""
UNSIGNED = "$unsigned"
"""Marks a part that is never sent again, as a redaction or an interruption left it with no signature or no result."""
JOINS_PREVIOUS = "$joins"
"""Marks a message of a window that is written as one with the message before it."""
RETAINS = "$retains"
"""On a compaction: how many of the messages just before it the provider kept, to be sent with it."""
_SIGNATURE_KEYS = ("signature", "encrypted_content", "thoughtSignature", "data")


def note(holder: BasePart | Message, key: str) -> Any:
    return holder.extra.get(key) if holder.extra else None


def noted(holder: Holder, notes: Json) -> Holder:
    """``holder`` with ``notes`` added to its ``extra``."""
    return replace_part(holder, extra={**(holder.extra or {}), **notes}) if notes else holder


def unnoted(holder: Holder, *keys: str) -> Holder:
    """``holder`` without those keys in its ``extra``."""
    return replace_part(holder, extra=without(holder.extra, *keys))


def with_content(message: Message, content: list[Part]) -> Message:
    """The same object if it has that content already."""
    return message if content == message.content else replace_part(message, content=content)


def untyped_keys(part: Part) -> Json:
    """The provider's keys that no typed field holds: all of an `AnyPart`'s, or another part's ``extra``."""
    return part.value if type(part) is AnyPart and type(part.value) is dict else part.extra or {}


def without(extra: Json | None, *keys: str) -> Json | None:
    return {key: value for key, value in (extra or {}).items() if key not in keys} or None


def rest(native: Json, taken: Collection[str]) -> Json:
    """The keys of ``native`` that no typed field has ``taken``."""
    return {"$" + key if str(key)[:1] == "$" else key: value for key, value in native.items() if key not in taken}


def restored(written: Json, extra: Json | None) -> Json:
    """``written``, which the caller owns, with the provider's keys put back."""
    if not extra:
        return written
    omitted = extra.get(_OMIT)
    for key in omitted if isinstance(omitted, list) else ():
        if isinstance(key, str) and not written.get(key):
            written.pop(key, None)
    for key, value in extra.items():
        if key[:1] == "$":
            if key[:2] != "$$":
                continue
            key = key[1:]
        if key not in written:
            written[key] = value if type(value) is str else copied(value)
        elif type(value) is dict and type(written[key]) is dict:
            written[key] = restored(dict(written[key]), value)
    return written


def leftover(native: Json, written: Json) -> Json:
    """The ``extra`` with which `restored` makes ``native`` of ``written``."""
    extra = rest(native, written)
    for key, value in written.items():
        if key in native and (native[key] is value or native[key] == value):
            continue
        if type(value) is dict and type(native.get(key)) is dict:
            extra[key] = leftover(native[key], value)
        elif not value:
            extra.setdefault(_OMIT, []).append(key)
            if key in native:
                extra[key] = native[key]
    return extra


def lossless(part: Part | None, native: Any, write: Callable[[Any], Json]) -> Part:
    """Add to ``part`` the notes that make ``as_read(part, write)`` equal ``native``.

    If no notes can do that, return ``native`` as an `AnyPart`. ``write`` must not depend on the notes that are added.
    """
    if part is not None:
        written = write(part)
        if written == native:
            return part
        part = noted(part, leftover(native, written))
        if restored(written, part.extra) == native:
            return part
    return AnyPart(native)


def as_read(part: Part, write: Callable[[Any], Json]) -> Any:
    """The provider's JSON for a part that came from `lossless`."""
    return copied(part.value) if type(part) is AnyPart else restored(write(part), part.extra)


def is_signed(part: Part) -> bool:
    """Whether ``part`` has a provider's signature, or its encrypted reasoning."""
    return any(text_or_none(note(part, key)) for key in _SIGNATURE_KEYS)


def says_something(content: list[Part]) -> bool:
    """Whether a message with this content would be written as more than an empty one."""
    return any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in content)


def is_compaction(part: Part) -> bool:
    """Whether ``part`` is a provider's summary of all that came before it. One with no content is a failed one."""
    block = part.value if type(part) is AnyPart and any_type(part) == "compaction" else {}
    return bool(block.get("content") or block.get("encrypted_content"))
