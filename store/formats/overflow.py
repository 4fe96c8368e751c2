"""Telling that a provider refused a request for its length, and by how much."""

import re

import msgspec

from store.formats.failures import failure_of

_WHAT_IS_SENT = r"(?:prompt|input|request|messages?|context|conversation|tokens?)"
_SAYS_TOO_LONG = re.compile(
    "|".join((
        r"context.(?:(?:length|window|size|limit).)?(?:has been |is |was )?(?:exceed|overflow)|exceed_context_size",
        r"(?:prompt|input|messages|conversation|context)(?:.length|.tokens?)?(?:.is|.was|.are)?.too.long",
        r"(?:prompt|input) (?:is )?too large|too large for (?:the |this )?model(?: with \d|'s context|.{0,30}context)",
        r"too.many.(?:prompt|input|total text).(?:tokens|bytes)|(?:contains|has) too many tokens|too many tokens:",
        r"max(?:imum)? (?:context|prompt) length|reduce the length of the (?:messages|prompt|input)",
        r"(?:exceed\w*|longer than|greater than|larger than|overflows?) (?:[\w']+ ){0,4}context\b",
        rf"\b{_WHAT_IS_SENT}\b[^.:]{{0,50}}(?:exceed\w*|more than|longer than) (?:[\w']+ ){{0,3}}?"
        r"(?:max\w* (?!output|completion)(?:\w+ ){0,2}(?:length|tokens)"
        r"|token limit|max_(?:model|seq|prompt)_len|max_num_tokens)",
        r"(?:input|prompt) token(?:s| count)[^.]{0,50}exceed|tokens_limit_reached|range of input length",
        r"configured context size|context length of only|max_new_tokens\W* must be <=|inputs\W* must have less than",
        r"(?:prompt|输入|上下文).{0,6}(?:超长|过长)|(?:超过|超出).{0,12}(?:上下文|最大长度)",
    )),
    re.IGNORECASE,
)  # fmt: skip
_SAYS_ANOTHER_LIMIT = re.compile(r"rate.?limit|throttl|per (?:min|day|hour)|quota|string too long", re.IGNORECASE)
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
        r"token limit: (?P<limit>\d+) \(requested: (?P<sent>\d+)",
        r"(?:length|count of|input) \(?(?P<sent>\d+)(?: tokens)?\)? (?:exceeds|is longer than)\D{0,60}(?P<limit>\d+)",
        r"(?:has|contains) (?P<sent>\d+) tokens\D{0,80}(?P<limit>\d+)",
    )
]
_LONGEST_ERROR = 16_000
_REFUSED_REQUEST = (None, 400, 413, 422, 500)  # Some servers that copy OpenAI answer with 500.


class Overflow(msgspec.Struct, frozen=True):
    """The error's figures, in the provider's tokens, where it has them."""

    sent: int | None = None
    excess: int | None = None


def is_overflow(error: object) -> bool:
    """Whether an SDK's exception, or an error's body, says that the request was too long for the model."""
    return overflow_in(error) is not None


def overflow_in(error: object) -> Overflow | None:
    text = text_of(error)
    if not _SAYS_TOO_LONG.search(text) or _SAYS_ANOTHER_LIMIT.search(text) or _status_of(error) not in _REFUSED_REQUEST:
        return None
    text = re.sub(r"\d{13,}", "", re.sub(r"(?<=\d),(?=\d{3})", "", text))  # A longer number is no count of tokens.
    match = next(filter(None, (pattern.search(text) for pattern in _FIGURES)), None)
    figures = {name: int(value) for name, value in (match.groupdict() if match else {}).items() if value}
    if "limit" in figures:
        figures["excess"] = figures["sent"] + figures.get("reply", 0) - figures["limit"]
    return Overflow(figures.get("sent"), figures["excess"]) if figures.get("excess", 0) > 0 else Overflow()


def _status_of(error: object) -> int | None:
    return failure_of(error).status if isinstance(error, BaseException) else None


def text_of(error: object) -> str:
    """The start of what an error says. Some go on to quote the whole request."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), _text_of(error)[:_LONGEST_ERROR])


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
