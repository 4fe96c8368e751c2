"""What the store's methods hand back, with the cursors that page through them. Times are in UTC."""

import base64
import hashlib
import re
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR, UTC, datetime, timedelta
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import msgspec

from store.errors import InvalidArgument
from store.model.json import dumps
from store.model.message import Message, Usage
from store.model.parts import ToolCall, ToolOutput, from_base64
from store.model.steps import Place, parse_ref

ListName: TypeAlias = Literal["conversations", "tool_calls", "search", "best", "requests"]

_CHECKSUM_BYTES = 6
_LONGEST = 4_096
_INDEXES: dict[ListName, int] = {"conversations": 2, "tool_calls": 2, "search": 1, "best": 0, "requests": 3}


class _Cursor(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A place in a list. It is no secret and grants nothing, since each page is filtered by its own ``owner``.

    Its checksum only tells an altered cursor from a good one.
    """

    list_name: ListName
    owner_digest: bytes
    time: int
    conversation: str
    indexes: list[int]

    def is_in_range(self) -> bool:
        are_sizes = self.list_name == "conversations"  # The second release's cursors have none.
        fits = abs(self.time) < 2**63 and all(0 <= index < 2 ** (63 if are_sizes else 31) for index in self.indexes)
        is_whole = len(self.indexes) == _INDEXES[self.list_name] or (are_sizes and not self.indexes)
        return fits and is_whole and "\0" not in self.conversation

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
        data = from_base64(text[:_LONGEST])
        cursor = msgspec.msgpack.decode(data[:-_CHECKSUM_BYTES], type=_Cursor)
        if cursor.text() == text and cursor.is_in_range():
            return cursor
    raise InvalidArgument("after is not a cursor, or it was altered. Pass the cursor of the last page's last item.")


def read_cursor(text: str, list_name: ListName, owner: str | None) -> tuple[Any, ...]:
    """The time, the conversation and the indexes that `make_cursor` was given. ``owner`` is whose list it is for."""
    cursor = _decoded(text)
    if {cursor.list_name, list_name} == {"search", "best"}:
        raise InvalidArgument("after is a cursor of a search in the other order. Begin again at the first page.")
    if cursor.list_name != list_name:
        raise InvalidArgument(f"after is a cursor of {cursor.list_name}(), so it cannot page {list_name}().")
    if owner is not None and cursor.owner_digest != _owner_digest(owner):
        raise InvalidArgument("after is a cursor from another owner's list. Begin again at the first page.")
    return cursor.time, cursor.conversation, *cursor.indexes


Status: TypeAlias = Literal["pending", "ok", "error", "void", "waiting", "running"]
OPEN_STATUSES: tuple[Status, ...] = ("pending", "waiting", "void", "running")
"""The statuses of a call that has no output."""
Next: TypeAlias = Literal["ready", "waiting", "done"]
"""What comes after `Conversation.run_tools`: a call of the model, a person's decision, or nothing."""
ListOrder: TypeAlias = Literal["newest", "cost", "tokens"]
SearchOrder: TypeAlias = Literal["newest", "best"]
Grouping: TypeAlias = Literal["model", "owner", "conversation", "day"]
CacheMiss: TypeAlias = Literal["first", "model", "tools", "system", "cut", "summary", "mask", "recall", "edit"]
"""Why a request did not extend the one before. Where there are several causes, the first of these is given."""

COST_UNITS = 10**12
"""Conversations are ranked by their cost in these parts of a dollar."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def as_time(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def as_microseconds(time: datetime) -> int:
    """A time without a zone is local, as everywhere in Python."""
    if time.tzinfo is None:  # No zone can be looked up for datetime.min or datetime.max.
        time = time.astimezone() if MINYEAR < time.year < MAXYEAR else time.replace(tzinfo=UTC)
    return (time - _EPOCH) // _MICROSECOND


class Appended(msgspec.Struct, frozen=True):
    """The result of an append."""

    version: int
    position: int
    """The position of the first message appended."""
    replayed: bool = False
    """Whether the key had been used, so that nothing was written this time."""


class Entry(msgspec.Struct, frozen=True):
    """A message with its place in the conversation. Entries are compared by their fields down to ``message``."""

    position: int
    version: int
    """The version that wrote it."""
    created_at: datetime
    tokens: int
    message: Message
    id: str = ""
    """The message's own id, or else one that the store gave it."""
    branches: int = 1
    """How many alternatives there are at its position, itself included."""

    def __eq__(self, other: object) -> bool:
        return _compared(self) == _compared(other) if isinstance(other, Entry) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other


_compared = attrgetter("position", "version", "created_at", "tokens", "message")


class Draft(msgspec.Struct, frozen=True):
    """From `Conversation.follow`: a reply as far as it has been streamed. The next item replaces it."""

    position: int
    """Where the reply will be, unless something is appended before it."""
    messages: list[Message]


class Reset(msgspec.Struct, frozen=True):
    """From `Conversation.follow`: discard the entries from ``position`` on. Their replacements come next."""

    position: int


class ConversationInfo(msgspec.Struct, frozen=True):
    """A conversation without its messages. One that does not exist has version 0 and no times."""

    id: str
    owner: str | None
    title: str | None
    metadata: dict[str, Any] | None
    version: int
    messages: int
    tokens: int
    created_at: datetime | None
    updated_at: datetime | None
    parent: str | None = None
    """The id of the conversation that this one is a child of."""
    child_name: str | None = None
    parent_call: str | None = None
    """The ref of the parent's call that it works for, while that call is on the parent's current path."""
    failures: int = 0
    """The failed calls on its current path and its failed requests. This and the rest include its children's."""
    failed_tools: tuple[str, ...] = ()
    cost: float | None = None
    """In dollars, of the requests that have a usage and a price; ``None`` if none has."""
    is_cost_partial: bool = False
    """Whether a request lacks one of those or broke off, so that the real bill can be higher."""

    @property
    def cursor(self) -> str:
        """Text for a URL, which ``after`` takes in place of this item, in any order."""
        sizes = self.tokens, min(round((self.cost or 0) * COST_UNITS), 2**63 - 1)
        return make_cursor("conversations", self.owner, as_microseconds(self.updated_at or _EPOCH), self.id, *sizes)


class Decision(msgspec.Struct, frozen=True):
    """Whether a call may run."""

    approved: bool
    by: str | None
    reason: str | None
    at: datetime


_TOKEN = re.compile(r"(m[0-9]+p[0-9]+)-[0-9a-f]{24}")


def place_in_token(token: object) -> Place | None:
    found = _TOKEN.fullmatch(token) if isinstance(token, str) else None
    return parse_ref(found[1]) if found else None


class ToolExchange(msgspec.Struct, frozen=True):
    """A call, with its output once that has come."""

    conversation_id: str
    owner: str | None
    ref: str
    """Names this call uniquely in its conversation. A call id can be missing or repeated."""
    call: ToolCall
    output: ToolOutput | None
    status: Status
    position: int
    output_position: int | None
    called_at: datetime
    answered_at: datetime | None
    started_at: datetime | None = None
    """When it was claimed."""
    decision: Decision | None = None

    @property
    def seconds(self) -> float | None:
        """From its claim, or else from the call, to its output. ``None`` if that is not known."""
        return (self.answered_at and (self.answered_at - (self.started_at or self.called_at)).total_seconds()) or None

    @property
    def token(self) -> str:
        """Text for a form or a URL, which names this very call with these arguments. It is no secret."""
        call = self.call
        named = [self.conversation_id, as_microseconds(self.called_at), call.call_id, call.name, call.args]
        return f"{self.ref}-{hashlib.blake2s(dumps(named).encode(), digest_size=12).hexdigest()}"

    @property
    def cursor(self) -> str:
        """Text for a URL, which ``after`` takes in place of this item."""
        place = parse_ref(self.ref) or ()
        return make_cursor("tool_calls", self.owner, as_microseconds(self.called_at), self.conversation_id, *place)


class RequestFailure(msgspec.Struct, frozen=True):
    """How a request failed. The error's message is never kept, since it may quote content."""

    type: str
    """The name of the exception's class; ``ErrorEvent`` if a stream or a response reported the error itself."""
    status: int | None = None
    """The HTTP status."""
    code: str | None = None
    """The provider's, such as ``overloaded_error``."""

    def __str__(self) -> str:
        return " ".join(str(fact) for fact in msgspec.structs.astuple(self) if fact is not None)


class Request(msgspec.Struct, frozen=True):
    """One request to a model. A field is ``None`` where the store was not told."""

    conversation_id: str | None
    owner: str | None
    model: str | None
    made_at: datetime
    """The time that it is listed and billed under: ``started_at``, or else when its reply was appended."""
    started_at: datetime | None
    seconds: float | None
    response_id: str | None
    position: int | None
    """Where its reply was stored; ``None`` if it left none."""
    usage: Usage | None
    cost: float | None
    error: RequestFailure | None
    interrupted: bool
    """Whether its stream broke off, so that the provider may have charged for more than it reported."""
    cache_miss: CacheMiss | None
    """``None`` if it extended the request before, or came with no window."""
    cursor: str
    """Text for a URL, which ``after`` takes in place of this item."""


class Spend(msgspec.Struct, frozen=True):
    """A sum of requests to models."""

    key: str | None
    """The model, owner, conversation or day that they share."""
    requests: int
    """Without those that ``failed``."""
    unmetered: int
    """How many of them reported no usage."""
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost: float | None
    """In dollars, or ``None`` where a price is not known."""
    failed: int = 0
    """How many more failed with no usage."""
    interrupted: int = 0
    """How many of the ``requests`` broke off with a usage that may be too low."""

    @property
    def is_complete(self) -> bool:
        """Whether every request has its whole usage and a price. Otherwise the real bill can be higher."""
        return self.cost is not None and not (self.unmetered or self.interrupted)


class SearchHit(msgspec.Struct, frozen=True, eq=False):
    """A message that a search found."""

    conversation_id: str
    position: int
    snippet: str
    cursor: str = ""
    """Text for a URL, which ``after`` takes in place of this item. Equality ignores it."""
    role: str = ""
    """Who said it; ``tool`` for an output, in whatever message it is. Equality ignores it too."""

    def _compared(self) -> tuple[str, int, str]:
        return self.conversation_id, self.position, self.snippet

    def __eq__(self, other: object) -> bool:
        return self._compared() == other._compared() if isinstance(other, SearchHit) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._compared())
