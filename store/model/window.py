"""What a caller gets for a budget, and the record that a reply keeps of it."""

import base64
import functools
import hashlib
import math
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import msgspec

from store.model.json import copied
from store.model.message import Message
from store.model.parts import Part, with_bytes
from store.model.results import CacheMiss
from store.model.steps import Place

EditKind: TypeAlias = Literal[
    "stand-in", "late", "orphan", "id", "moved", "joined", "mended", "dropped", "described", "encoding", "masked",
    "shortened", "unbound", "over-limit", "cache-mark", "opened", "bridged", "earlier-words", "ceiling", "gap",
    "brought-back", "refused", "scaled",
]  # fmt: skip


class Edit(msgspec.Struct, frozen=True, gc=False):
    """One way in which a window differs from the log."""

    kind: EditKind
    position: int | None
    """The stored message that it concerns; ``None`` for one that the window added."""
    call_id: str | None = None
    """The id as stored."""


class SentMessage(msgspec.Struct, frozen=True, gc=False):
    """A message as it is sent."""

    position: int | None
    """The stored message that it comes from; ``None`` for one that the window added."""
    message: Message
    answers: dict[int, Place] | None = None
    """Maps the index of each output to the place of its call, if it has one."""
    tokens: int | None = None
    """``message.estimated_tokens()``, for as long as the message is as it was stored."""
    cost: int | None = None
    """Its share of the budget, once that has been counted."""

    def holding(self, content: list[Part]) -> "SentMessage":
        """The same message with other content, which is yet to be counted."""
        return SentMessage(self.position, msgspec.structs.replace(self.message, content=content), self.answers)

    def with_bytes(self) -> "SentMessage":
        """The same message, with its files read."""
        content = list(map(with_bytes, self.message.content))
        return msgspec.structs.replace(self, message=msgspec.structs.replace(self.message, content=content))


class Carried:
    """What a request carries from one step to the next."""

    def copy(self) -> Self:
        """One that can go on without changing this one. Every attribute is looked at, so none can be forgotten."""
        other = object.__new__(type(self))
        vars(other).update({name: held.copy() if hasattr(held, "copy") else held for name, held in vars(self).items()})
        return other


OPENING_WORDS = "[The conversation begins here.]"


def opener(edits: list[Edit]) -> SentMessage:
    """A user message to put first, for a provider that refuses to begin with the next message."""
    edits.append(Edit("opened", None))
    return SentMessage(None, Message("user", OPENING_WORDS))


_PRIOR_WEIGHT, _MOST_WEIGHT = 300, 20_000
_LONG_REQUEST = 1_500
_BELIEVABLE_RATES = 0.4, 3.5


class Calibration(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Corrects our estimates by what the provider counted.

    The provider counted ``reported`` tokens for a request that we estimated at ``estimate``. For another request, each
    estimated token more or fewer changes the count by ``rate``.
    """

    estimate: int = 0
    reported: int = 0
    rate: float = 1.0
    weight: int = _PRIOR_WEIGHT
    """How many tokens of evidence the rate rests on."""

    def count(self, estimate: int) -> int:
        """What the provider will probably count for a request of this ``estimate``."""
        (counted, per), rate = self._least_rate(), round(self.rate * 1000)
        # Whole numbers, rounded up, so that `room` and this never disagree by a token.
        return max(self.reported - rate * (self.estimate - estimate) // 1000, -(-estimate * counted // per))

    def room(self, budget: int) -> int:
        """The largest estimate whose `count` is within ``budget``. It is negative if there is none."""
        (counted, per), rate = self._least_rate(), round(self.rate * 1000)
        return min(self.estimate + (budget - self.reported) * 1000 // rate, budget * per // counted)

    def _least_rate(self) -> tuple[int, int]:
        """The lowest rate to apply, as a fraction.

        If we overestimated badly, as for a file, the correction must not bring a smaller request down to nearly
        nothing.
        """
        is_lower = self.reported < self.rate * self.estimate
        return (self.reported, self.estimate) if is_lower else (round(self.rate * 1000), 1000)

    def after(self, estimate: int, reported: int) -> "Calibration":
        """Learn from one more request.

        The rate comes from how two requests differ, since their shared costs cancel out.
        """
        change, counted = estimate - self.estimate, reported - self.reported
        weight: float = abs(change)
        if not self.estimate:  # Trust a short first request less, since its surplus is mostly a fixed cost.
            weight *= estimate**2 / (estimate**2 + _LONG_REQUEST**2)
        # An implausible rate comes from a file that we could not measure, and says nothing about text.
        if not change or not _BELIEVABLE_RATES[0] <= counted / change <= _BELIEVABLE_RATES[1]:
            return Calibration(estimate, reported, self.rate, self.weight)
        rate = (self.rate * self.weight + counted / change * weight) / (self.weight + weight)
        return Calibration(estimate, reported, round(rate, 3), min(_MOST_WEIGHT, round(self.weight + weight)))


class _Stored(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """Stored as a JSON array, to keep it small. So a new field goes last, and has a default."""


class Refusal(_Stored, frozen=True):
    """Something that a provider refused, and that its windows therefore do without."""

    what: str
    """A kind of file, a MIME type, or one of the other names in ``formats/refusals.py``."""
    start: int = 0
    stop: int | None = None
    """The positions that it concerns. With no ``stop``, it holds for later messages too."""

    def covers(self, other: "Refusal") -> bool:
        reaches = self.stop is None or (other.stop is not None and other.stop <= self.stop)
        return self.what == other.what and self.start <= other.start and reaches


class Settings(_Stored, frozen=True):
    """The part of a record that says what the policy was, but for its system prompt, tools and functions."""

    budget: int | None
    format: str
    model: str | None
    slack: float
    keep_outputs: int | None
    has_counter: bool
    keep_user: float | None = None
    """``None`` in the second release's records of plain budgets, which kept no words and counted no hidden costs."""
    cache: bool = False
    names_recall: bool = True
    summarizes: bool = False
    provider: str | None = None
    """The format whose provider counts the request, where ``format`` is a framework's."""
    bring_back: float = 0
    refused: tuple[Refusal, ...] = ()
    """What this model has refused in this conversation."""
    reserved: int = 0
    """The tokens of the call's other arguments, such as a schema for the reply."""
    adds_system: bool = False
    """Whether the system prompt was an argument of the call, and so takes the place of no stored one."""


class Quote(NamedTuple):
    """Where a quoted passage is stored. A record holds no text."""

    position: int
    part_index: int
    start: int
    stop: int


class Plan(_Stored, frozen=True):
    """The choices that made a window. The same plan on a longer log gives a request that extends the first."""

    cut: int | None = None
    """Where the tail starts; ``None`` if there is no tail."""
    room: int | None = None
    """The budget in estimated tokens when the cut was chosen. Caps and shares follow from it."""
    is_uncapped: bool = False
    """Whether the whole history fitted with nothing shortened."""
    squeeze: int | None = None
    """The cap on every part, if even the messages that must be kept did not fit."""
    extras: float = 1.0
    """How much of their usual room the summary and the user's earlier words were given."""
    first_cap: int | None = None
    """The cap on the tail's first step, if that is long and would otherwise have left the window half empty."""
    quoted_turn: int | None = None
    """The position of the user message for which ``quotes`` were chosen, even if there are none."""
    quotes: tuple[Quote, ...] = ()

    @property
    def cap(self) -> int | None:
        """The most that one part may take, once the history does not fit whole."""
        return None if self.room is None else self.room // 2

    @property
    def reach(self) -> float:
        """How many tokens to read. It exceeds the room, since repairs can make a history that nearly fits smaller."""
        return math.inf if self.room is None else self.room * 1.03 + 100


NO_PLAN = Plan()


class Sketch(_Stored, frozen=True):
    """Cheap signs of what a window held. While they and the plan stay the same, the next window extends it."""

    history: int
    """Some bits of the conversation's history mark."""
    system: int
    """A checksum of the system prompt."""
    added: int
    """A checksum of what the window put after that, such as a summary."""
    edits: dict[str, int]


class ReplyRecord(_Stored, frozen=True):
    """How a window was made, and what its reply showed. The next window starts from the last record."""

    settings: Settings
    plan: Plan = NO_PLAN
    end: int = 0
    """The length of the log when the window was made."""
    tokens: int = 0
    estimate: int = 0
    """``tokens`` before any correction."""
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    """Once the reply is stored, this includes what its usage has shown."""
    ceiling: int | None = None
    """A lower budget, after the provider refused a request as too long."""
    summary: int | None = None
    """The ``through`` of the newest summary."""
    system: str | None = None
    """The digest under which the system prompt is stored. ``tools`` and ``pins`` are such digests too."""
    tools: str | None = None
    pins: str | None = None
    digest: str = ""
    """The digest of the request, without its cache marks."""
    messages: int = 1
    """How many messages the reply has."""
    answered_by: str | None = None
    """The digest of the model's name in the reply."""
    reported: int | None = None
    """The input tokens that the provider reported, unless its server tools inflated them."""
    cached: int | None = None
    is_ceiling_estimated: bool = False
    """Whether ``ceiling`` is in our estimated tokens, as the refusal gave no figures and no usage has come since."""
    cache_miss: CacheMiss | None = None
    sketch: Sketch | None = None
    sent: int | None = None
    """How many messages the window had."""
    follows_rewrite: bool = False
    """Whether messages may have been removed since the record before, so that a later request has lost its own."""
    ask: tuple[str, ...] = ()
    """The tools whose calls must wait for approval. It is needed only until the reply is stored."""

    @property
    def room(self) -> int | None:
        """How many estimated tokens the next window may take."""
        limits = [limit for limit in (self.settings.budget, self.ceiling) if limit is not None]
        return max(-1, self.calibration.room(min(limits))) if limits else None


def digest_of(hashed: "bytes | hashlib._Hash") -> str:
    hashed = hashlib.sha256(hashed) if isinstance(hashed, bytes) else hashed
    return base64.urlsafe_b64encode(hashed.digest()[:12]).decode()


@dataclass(frozen=True)
class Window:
    """History that fits a budget. The caller may change any of it, since it shares nothing with the store."""

    request: dict[str, Any] = field(repr=False)
    """The history keys of a request, ready for ``**``."""
    tokens: int
    cut: int
    """The position where the unbroken tail starts; 0 when nothing is left out."""
    edits: list[Edit]
    version: int
    """The version of the conversation that was read: pass it to ``append(expect=...)``."""
    exact: bool = True
    """From `Conversation.seen`: whether this is the very request that was sent."""

    _: KW_ONLY
    _sent: list[SentMessage] = field(repr=False, compare=False)
    _gap: range = field(repr=False, compare=False)
    """The positions between the summary and the tail."""
    _record: ReplyRecord = field(repr=False, compare=False)
    """It still lacks what only the reply can tell."""
    _tools_json: str | None = field(repr=False, compare=False)

    # The rest is for storing the reply, so only a window of a stored conversation has it.
    _conversation_id: str | None = field(default=None, repr=False, compare=False)
    _owner: str | None = field(default=None, repr=False, compare=False)
    _incarnation: int | None = field(default=None, repr=False, compare=False)
    """Distinguishes the conversation from a later one with the same id."""
    _previous: ReplyRecord | None = field(default=None, repr=False, compare=False)
    """The record of the newest reply."""
    _history_mark: int | None = field(default=None, repr=False, compare=False)
    _write_mark: int | None = field(default=None, repr=False, compare=False)
    _last_nonce: int | None = field(default=None, repr=False, compare=False)
    """Identifies the newest message, so that an append can check that a reply follows the history that it answered."""
    _prompts: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """By digest, the texts that the record names and that may not be stored yet."""

    def _with(self, **changes: Any) -> "Window":
        """As ``dataclasses.replace``, which takes several times as long."""
        other = object.__new__(Window)
        vars(other).update(vars(self), **changes)
        return other

    @functools.cached_property
    def messages(self) -> list[Message]:
        """What ``request`` was written from."""
        return [copied(one.message) for one in self._sent]

    @property
    def budget(self) -> int | None:
        """The budget that was asked for."""
        return self._record.settings.budget

    @property
    def format(self) -> str:
        """The format that ``request`` is in."""
        return self._record.settings.format

    @property
    def positions(self) -> list[int | None]:
        """For each of ``messages``, the stored message that it comes from; ``None`` for one that the window added."""
        return [one.position for one in self._sent]

    @property
    def costs(self) -> list[int]:
        """For each of ``messages``, its share of ``tokens``, before any correction by reported usage."""
        return [one.cost or 0 for one in self._sent]
