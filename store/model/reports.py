"""The larger results: statistics, the overview of a conversation, and the preview of a redaction."""

import msgspec

from store.model.message import Message
from store.model.results import CacheMiss, ConversationInfo, Decision, Entry, Request, Spend, Status
from store.model.steps import Place, Summary


class RoleStats(msgspec.Struct, frozen=True):
    """The messages of one role. One that begins with a tool's output counts as the tool's."""

    role: str
    messages: int
    tokens: int


class ToolStats(msgspec.Struct, frozen=True):
    """How the calls of one tool ended, and what they took."""

    name: str
    calls: int
    errors: int
    pending: int
    failure_rate: float | None
    """Of the calls that were answered."""
    call_tokens: int
    output_tokens: int
    mean_seconds: float | None
    """To the output from the claim, or else from the call if that came in another append."""
    longest_seconds: float | None
    waiting: int
    void: int
    running: int = 0


class LargeOutput(msgspec.Struct, frozen=True):
    """One of the tools' outputs with the most tokens."""

    conversation_id: str
    position: int
    name: str | None
    tokens: int


class ModelStats(msgspec.Struct, frozen=True):
    """The usage that the stored replies of one model reported."""

    model: str | None
    responses: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


class WindowStats(msgspec.Struct, frozen=True):
    """Of the replies that have both a record of their window and a reported usage."""

    model: str | None
    """As it was asked for."""
    requests: int
    cache_hit_rate: float
    """The share of the input tokens that was read from the provider's cache."""
    median_error: float
    """Of a window's ``tokens``, as a share of the provider's count."""
    worst_error: float


class CacheMissStats(msgspec.Struct, frozen=True):
    """The requests that did not extend the one before, for one cause."""

    cause: CacheMiss
    requests: int
    uncached_tokens: int
    """Their input tokens that were not read from the cache."""
    cost: float | None
    extra_cost: float | None
    """How much of ``cost`` would have been saved if all their input had been read from the cache."""
    is_complete: bool


class Stats(msgspec.Struct, frozen=True):
    """The result of `Store.stats`. Each list has the largest first."""

    roles: list[RoleStats]
    tools: list[ToolStats]
    largest_outputs: list[LargeOutput]
    models: list[ModelStats]
    windows: list[WindowStats]
    cache_misses: list[CacheMissStats]
    spend: list[Spend]
    """By model."""


class CallLink(msgspec.Struct, frozen=True):
    """A call's status, and where its output is."""

    status: Status
    output: Place | None
    decision: Decision | None = None
    seconds: float | None = None
    """How long the tool took, as in `ToolStats`."""


class Branch(msgspec.Struct, frozen=True):
    """The current path, whose number is 0, or a tail that was set aside."""

    number: int
    entries: list[Entry] = []
    parent_branch: int = 0
    parent_position: int = -1
    """With ``parent_branch``, the message that it follows; -1 if it begins the conversation."""
    calls: dict[Place, CallLink] = {}
    marked: dict[Place, bool] = {}
    """For each output with no flag that was judged by `Conversation.mark` or by its text, whether it failed."""
    costs: dict[int, float] = {}
    """In dollars, by position, for each reply that has a usage and a price."""


class SentWindow(msgspec.Struct, frozen=True):
    """The outline of the window that a reply answered. `Conversation.seen` gives all of it."""

    cut: int | None
    """The position where the unbroken tail starts; ``None`` if there was no tail."""
    tokens: int
    budget: int | None
    cache_miss: CacheMiss | None = None


class Overview(msgspec.Struct, frozen=True):
    """A range of a conversation. ``info``, ``children``, ``spend`` and ``failed_requests`` are of the whole."""

    info: ConversationInfo
    path: Branch
    set_aside: list[Branch] = []
    summaries: list[Summary] = []
    windows: dict[int, SentWindow] = {}
    """By the position of the reply, on the current path."""
    children: list[ConversationInfo] = []
    spend: list[Spend] = []
    """By model."""
    draft: list[Message] = []
    failed_requests: list[Request] = []
    """Oldest first."""
    earlier: Entry | None = None
    """The nearest message before the range that was asked for. ``later`` is the nearest after it."""
    later: Entry | None = None


class RedactionPreview(msgspec.Struct, frozen=True):
    """What a redaction would change in one conversation. It holds none of the text that matched."""

    conversation_id: str
    version: int
    places: dict[str, int]
    """How often each kind of place holds the text, the commonest first."""
    unsealed: int
    """How many messages would lose signed or encrypted content."""
