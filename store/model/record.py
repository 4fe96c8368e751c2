"""The record that a reply keeps of the window that it answered.

Records are stored as JSON arrays, to keep them small. So a new field goes last, and has a default.
"""

import base64
import hashlib

import msgspec

from store.model.calibration import Calibration


class _Stored(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    pass


class Settings(_Stored, frozen=True):
    """What was asked for, but for the system prompt, the tools and the callbacks."""

    budget: int | None
    format: str
    model: str | None
    slack: float
    keep_outputs: int | None
    has_counter: bool
    keep_user: float | None = None
    """``None`` for a window that was asked for without a `Policy`."""
    cache: bool = False
    names_recall: bool = True
    summarizes: bool = False
    provider: str | None = None
    """The format whose provider counts the request, where ``format`` is a framework's."""


class Plan(_Stored, frozen=True):
    """The choices that made a window. The same plan on a longer log gives a request that extends the first."""

    cut: int | None
    """Where the tail starts; ``None`` if there is no tail."""
    room: int | None
    """The budget in estimated tokens when the cut was chosen. Caps and shares follow from it."""
    is_uncapped: bool = False
    """Whether the whole history fitted with nothing shortened."""
    squeeze: int | None = None
    """The cap on every part, if even the messages that must be kept did not fit."""
    extras: float = 1.0
    """How much of their usual room the summary and the user's earlier words were given."""


class ReplyRecord(_Stored, frozen=True):
    settings: Settings
    plan: Plan
    end: int
    """The length of the log when the window was made."""
    tokens: int
    estimate: int
    """``tokens`` before any correction."""
    calibration: Calibration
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


def digest_of(hashed: "bytes | hashlib._Hash") -> str:
    hashed = hashlib.sha256(hashed) if isinstance(hashed, bytes) else hashed
    return base64.urlsafe_b64encode(hashed.digest()[:12]).decode()
