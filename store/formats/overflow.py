"""Telling that a provider refused a request for its length, and by how much."""

import re
from typing import Any

import msgspec

_SAYS_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size_error|too_many_prompt_tokens|(prompt|input) (is )?too long"
    r"|maximum (context|prompt) length|input token count.*exceed|input tokens exceed|too many input tokens"
    r"|exceeds? (the )?(available |model's )?(maximum )?context (window|size|limit|length)"
    r"|reduce the length of the messages|too large for model with \d+",
    re.IGNORECASE,
)
_FIGURES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<sent>\d+) tokens > (?P<limit>\d+)",
        r"(?P<sent>\d+) \+ (?P<reply>\d+) > (?P<limit>\d+)",
        r"\((?P<sent>\d+)(?: tokens)?\) exceeds[^(]*\((?P<limit>\d+)",
        r"length is (?P<limit>\d+).*?\((?P<sent>\d+) (?:in|of) [^,)]*"
        r"(?:, (?P<reply>\d+) in the (?:completion|output))?\)",
        r"length is (?P<limit>\d+).*?(?:resulted in|requested|has|contains)(?: about)? (?P<sent>\d+)",
        r"limit of (?P<limit>\d+) tokens.*?resulted in (?P<sent>\d+)",
        r"length by (?P<excess>\d+)",
    )
]
_REFUSED_REQUEST = (None, 400, 413, 422, 500)  # Some servers that copy OpenAI answer with 500.


class Overflow(msgspec.Struct, frozen=True):
    """The error's figures, in the provider's tokens, where it has them."""

    sent: int | None = None
    excess: int | None = None


def is_overflow(error: object) -> bool:
    """Whether an SDK's exception, or an error's body, says that the request was too long for the model."""
    return overflow_in(error) is not None


def overflow_in(error: object) -> Overflow | None:
    text = _text_of(error)
    if not _SAYS_TOO_LONG.search(text) or _status_of(error) not in _REFUSED_REQUEST:
        return None
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    match = next(filter(None, (pattern.search(text) for pattern in _FIGURES)), None)
    figures = {name: int(value) for name, value in (match.groupdict() if match else {}).items() if value}
    if "limit" in figures:
        figures["excess"] = figures["sent"] + figures.get("reply", 0) - figures["limit"]
    return Overflow(figures.get("sent"), figures["excess"]) if figures.get("excess", 0) > 0 else Overflow()


def _text_of(error: object) -> str:
    """Only the error in a body is read, so that a reply about context windows is not mistaken for an overflow."""
    if isinstance(error, BaseException):
        return f"{error} {getattr(error, 'body', None) or ''}"
    if isinstance(error, bytes):
        return error.decode("utf-8", "replace")
    if isinstance(error, list):  # Vertex AI can wrap its error in a list.
        return " ".join(map(_text_of, error))
    if isinstance(error, dict):
        return " ".join(str(error.get(key) or "") for key in ("error", "Error", "message", "code", "type", "detail"))
    return error if isinstance(error, str) else ""


def _status_of(error: Any) -> int | None:
    statuses = (getattr(error, name, None) for name in ("status_code", "code"))
    return next((status for status in statuses if type(status) is int), None)
