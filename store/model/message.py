"""A message: a role, its parts, and what is known about how it was made."""

import hashlib
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import msgspec

from store.model.parts import (
    Action,
    AssistantBlock,
    BasePart,
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    part_tokens,
)

MESSAGE_OVERHEAD = 4
ROLES = ("system", "user", "assistant", "tool")


class Usage(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    """What the provider reported for a response. Every later count of tokens is included in one of the first two."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    """Those of ``cache_write_tokens`` that are kept for an hour."""
    input_audio_tokens: int = 0
    input_image_tokens: int = 0
    input_video_tokens: int = 0
    cache_audio_read_tokens: int = 0
    """Those that are in both ``input_audio_tokens`` and ``cache_read_tokens``. The same holds for images."""
    cache_image_read_tokens: int = 0
    output_audio_tokens: int = 0
    output_image_tokens: int = 0
    output_video_tokens: int = 0
    web_searches: int = 0
    """How many searches the provider ran, and charges for."""


TOTALS = Usage.__struct_fields__[:4]
"""The counts that every usage has. The others only say what has a price of its own."""


class Envelope(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    """A message's keyword fields. Checking, storing and the anda format all follow this one list."""

    id: str | None = msgspec.field(default=None, name="messageId")
    """The host's own id, which is never sent. Its JSON key is not ``id``, so a provider's id is not mistaken for it."""
    name: str | None = None
    user: str | None = None
    timestamp: int | None = None
    """Unix milliseconds, as the host gave them. The order of messages never depends on it."""
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None
    """Why the reply stopped, as the provider spelled it. A message that has this is the last of its reply."""
    metadata: dict[str, Any] | None = None
    """The host's own; never sent to a provider."""
    pinned: bool = False
    """Whether every window holds the message's step, whole."""
    origin: str | None = None
    """The format that the message was read from."""
    extra: dict[str, Any] | None = None
    """What the provider sent that the typed fields cannot hold. It goes back only to ``origin``."""
    response_id: str | None = None
    """The provider's id for the response, by which the ledger knows a reply that comes again. Equality ignores it."""
    other_usage: dict[str, Any] | None = None
    """What the request used beyond ``usage``, as for a compaction or an advisor: by model, the fields of a `Usage`."""


if TYPE_CHECKING:

    class _TextOrParts:
        """Tells a type checker that content may be given as text, and is always read as a list."""

        def __get__(self, message: object, kind: object) -> list[Part]: ...

        def __set__(self, message: object, value: str | Sequence[Part]) -> None: ...

else:
    _TextOrParts = list[Part]


class Message(Envelope, frozen=True):
    """One entry of a conversation."""

    role: str
    """``system``, ``user``, ``assistant`` or ``tool``. Any other is stored, and providers get it as ``user``."""
    content: _TextOrParts = msgspec.field(default_factory=cast(Any, list))

    def __post_init__(self) -> None:
        content: Any = self.content
        if type(content) is not list:
            if isinstance(content, (str, BasePart)):
                msgspec.structs.force_setattr(self, "content", [Text(content) if isinstance(content, str) else content])
            elif isinstance(content, tuple):
                msgspec.structs.force_setattr(self, "content", list(content))

    def __eq__(self, other: object) -> bool:
        return _compared(self) == _compared(other) if isinstance(other, Message) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def text(self) -> str | None:
        """The `Text` parts, joined by blank lines; ``None`` if there are none."""
        return _joined([part.text for part in self.content if isinstance(part, Text)])

    def thoughts(self) -> str | None:
        """The `Reasoning` parts, joined by blank lines; ``None`` if there are none."""
        return _joined([part.text for part in self.content if isinstance(part, Reasoning)])

    def tool_calls(self) -> list[ToolCall]:
        """The `ToolCall` parts."""
        return [part for part in self.content if isinstance(part, ToolCall)]

    def prune_content(self) -> int:
        """Remove, in place, all parts but text, reasoning and actions. Leaves a note, and returns how many went."""
        kept: list[Part] = [part for part in self.content if isinstance(part, (Text, Reasoning, Action))]
        removed = len(self.content) - len(kept)
        if removed:
            self.content[:] = [*kept, Text(f"[{removed} items (tool calls or files) pruned due to limits]")]
        return removed

    def estimated_tokens(self) -> int:
        """About what the message costs in a request, in o200k tokens."""
        return MESSAGE_OVERHEAD + sum(map(part_tokens, self.content))

    def blocks(self) -> list[AssistantBlock]:
        """The visible content in reading order. A file's id is its URI; inline data's is ``sha256:`` and its hash."""
        blocks: list[AssistantBlock] = []
        for part in self.content:
            if isinstance(part, (FileData, InlineData)):
                blocks.append(as_resource(part))
            elif isinstance(part, (Text, Resource, Data, Citation)):
                blocks.append(msgspec.structs.replace(part, extra=None))
        return blocks


_compared = attrgetter(*(name for name in Message.__struct_fields__ if name != "response_id"))


def as_resource(part: FileData | InlineData) -> Resource:
    if isinstance(part, FileData):
        return Resource(part.file_uri, part.mime_type or "application/octet-stream")
    return Resource(f"sha256:{hashlib.sha256(part.data).hexdigest()}", part.mime_type)


def _joined(texts: list[str]) -> str | None:
    return "\n\n".join(texts) if texts else None


LONGEST_ID = 256

_GIVEN_ID = re.compile(r"m(0|[1-9][0-9]{0,8})-([0-9a-f]{12})")


def given_id(position: int, nonce: int) -> str:
    """The id of a message that the host gave none. Neither number changes when the message moves to a branch."""
    return f"m{position}-{nonce:012x}"


def parse_given_id(id: str) -> tuple[int, int] | None:
    """The position and the nonce; ``None`` if the store cannot have given this id."""
    numbers = _GIVEN_ID.fullmatch(id)
    return (int(numbers[1]), int(numbers[2], 16)) if numbers else None
