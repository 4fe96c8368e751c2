"""A place in a list, as text for a URL.

A cursor is no secret and grants nothing, since each page is filtered by its own ``owner``. Its checksum only tells an
altered cursor from a good one.
"""

import base64
import hashlib
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import msgspec

from store.errors import InvalidArgument

ListName: TypeAlias = Literal["conversations", "tool_calls", "search"]

_CHECKSUM_BYTES = 6
_LONGEST = 4_096
_INDEXES: dict[ListName, int] = {"conversations": 0, "tool_calls": 2, "search": 1}


class _Cursor(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    list_name: ListName
    owner_digest: bytes
    time: int
    conversation: str
    indexes: list[int]

    def is_in_range(self) -> bool:
        fits = abs(self.time) < 2**63 and all(0 <= index < 2**31 for index in self.indexes)
        return fits and len(self.indexes) == _INDEXES[self.list_name] and "\0" not in self.conversation

    def text(self) -> str:
        data = msgspec.msgpack.encode(self)
        return base64.urlsafe_b64encode(data + _digest(data)).decode().rstrip("=")


def _digest(data: bytes) -> bytes:
    return hashlib.blake2s(data, digest_size=_CHECKSUM_BYTES).digest()


def _owner_digest(owner: str | None) -> bytes:
    return b"" if owner is None else _digest(owner.encode())


def make_cursor(list_name: ListName, owner: str | None, time: int, conversation: str, *indexes: int) -> str:
    return _Cursor(list_name, _owner_digest(owner), time, conversation, list(indexes)).text()


def _decoded(text: str) -> _Cursor:
    with suppress(ValueError):
        data = base64.urlsafe_b64decode(text[:_LONGEST] + "==")
        cursor = msgspec.msgpack.decode(data[:-_CHECKSUM_BYTES], type=_Cursor)
        if cursor.text() == text and cursor.is_in_range():
            return cursor
    raise InvalidArgument("after is not a cursor, or it was altered. Pass the cursor of the last page's last item.")


def read_cursor(text: str, list_name: ListName, owner: str | None) -> tuple[Any, ...]:
    """The time, the conversation and the indexes that `make_cursor` was given. ``owner`` is whose list it is for."""
    cursor = _decoded(text)
    if cursor.list_name != list_name:
        raise InvalidArgument(f"after is a cursor of {cursor.list_name}(), so it cannot page {list_name}().")
    if owner is not None and cursor.owner_digest != _owner_digest(owner):
        raise InvalidArgument("after is a cursor from another owner's list. Begin again at the first page.")
    return cursor.time, cursor.conversation, *cursor.indexes
