"""Changes to text: cutting it to its head and tail, and replacing a secret however JSON has escaped it."""

import codecs
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from store.errors import InvalidArgument
from store.model.json import dumps

T = TypeVar("T")


def head_and_tail(text: str, keep: int, remark: str = "") -> str:
    """``keep`` characters of ``text`` around a marker. In ``remark``, ``{offset}`` becomes where the gap begins."""
    if keep >= len(text):
        return text
    head, tail = keep - keep // 3, keep // 3
    marker = f"[… {len(text) - keep:,} characters left out{remark.format(offset=head)} …]"
    return text[:head] + marker + text[len(text) - tail :]


def with_short_strings(value: Any, keep: int, remark: str) -> Any:
    """A JSON value with its shape and its short strings intact."""
    if isinstance(value, dict):
        return {key: with_short_strings(item, keep, remark) for key, item in value.items()}
    if isinstance(value, list):
        return [with_short_strings(item, keep, remark) for item in value]
    return min(value, head_and_tail(value, keep, remark), key=len) if isinstance(value, str) else value


def largest_that_fits(make: Callable[[int], T], fits: Callable[[T], bool], too_large: int) -> T:
    """``make(n)`` for about the largest ``n`` that fits, or for 0."""
    best, low, high = make(0), 0, too_large
    while high - low > max(1, high // 64):
        middle = (low + high) // 2
        if fits(tried := make(middle)):
            best, low = tried, middle
        else:
            high = middle
    return best


_Span = tuple[int, int]

_ESCAPE = re.compile(
    r"""\\(?:u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|(["'\\/bfnrt]))"""
)
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_MOST_LAYERS = 8
_MOST_ROUNDS = 8
_SHORT_WORD = re.compile(r"[a-z_]{1,9}|.{1,3}")
_ID_PREFIX = re.compile(r"[a-z]{1,10}_")


REPLACEMENT = "[redacted]"


class FreeNames:
    """Keeps keys apart that a redaction would make the same."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._repeats = set(taken), dict[str, int]()

    def instead_of(self, old: str | None, new: str) -> str:
        free = new
        while new != old and free in self._taken:
            repeats = self._repeats[new] = self._repeats.get(new, 0) + 1
            free = f"{new}_{repeats}" if repeats > 1 else f"{new}_"
        self._taken.add(free)
        return free


class Redactor:
    """Each method gives its argument without the secret, and adds the places that had it to ``count``."""

    def __init__(self, what: str | re.Pattern[str], replacement: str) -> None:
        if not isinstance(what.pattern if isinstance(what, re.Pattern) else what, str):
            raise InvalidArgument("redact takes text, or a pattern that was compiled from text.")
        self._pattern = re.compile(re.escape(what)) if isinstance(what, str) else what
        if self._pattern.search(""):
            raise _matches_nothing()
        self._finds_replacement = bool(self._pattern.search(replacement))
        if isinstance(what, str) and self._finds_replacement:
            raise InvalidArgument("The replacement holds the text that is to be removed. Give another replacement.")
        self.is_broad = not isinstance(what, str) or bool(_SHORT_WORD.fullmatch(what))
        """Whether it could match by accident in a keyword of a provider's JSON."""
        self.replacement, self.count = replacement, 0
        self._new_ids: dict[str, str] = {}

    def text(self, text: str) -> str:
        # A replacement can join with its surroundings into a new match, so the result is searched again.
        for _ in range(_MOST_ROUNDS):
            if not (spans := self._spans(text)):
                return text
            self.count += len(spans)
            starts, stops = [0, *(stop for _, stop in spans)], [*(start for start, _ in spans), len(text)]
            text = self.replacement.join(text[start:stop] for start, stop in zip(starts, stops, strict=True))
            if self._finds_replacement:
                return text
        return self.replacement

    def _spans(self, text: str, layers: int = _MOST_LAYERS) -> list[_Span]:
        """Where the secret is, as it is spelled or under layers of escapes. The spans are in order, and apart."""
        spans = [found.span() for found in self._pattern.finditer(text)]
        if any(start == stop for start, stop in spans):
            raise _matches_nothing()
        if not layers or "\\" not in text:
            return spans
        unescaped, ends, shifts = _unescaped(text)
        for span in self._spans(unescaped, layers - 1) if ends else ():
            start, stop = (at + shifts[bisect_right(ends, at)] for at in span)
            spans.append((start, stop))
        merged: list[_Span] = []
        for start, stop in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            else:
                merged.append((start, stop))
        return merged

    def identifier(self, id: str) -> str:
        """Replace an id that holds the secret with a new, legal one, which is the same wherever the id occurs."""
        if self.text(id) == id:
            return id
        prefix = found[0] if (found := _ID_PREFIX.match(id)) and not self._spans(found[0]) else ""
        return self._new_ids.setdefault(id, prefix + "".join(secrets.choice("bcdfghjklmnp") for _ in range(9)))

    def value(self, value: Any) -> Any:
        """Any plain JSON. Keys are searched too, and a number that holds the secret becomes text."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            names = FreeNames(value)
            return {names.instead_of(key, self.text(key)): self.value(item) for key, item in value.items()}
        if value is None or isinstance(value, bool):
            return value
        spelled = dumps(value)
        return value if (new := self.text(spelled)) == spelled else new

    def text_file(self, data: bytes) -> bytes:
        """Bytes that do not decode stay as they are."""
        encoding, errors = "utf-8", "surrogateescape"
        if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) and len(data) % 2 == 0:
            encoding, errors = "utf-16-le" if data[:2] == codecs.BOM_UTF16_LE else "utf-16-be", "surrogatepass"
        return self.text(data.decode(encoding, errors)).encode(encoding, errors)

    def is_in(self, data: bytes) -> bool:
        """Whether the bytes hold the secret.

        This is for files that an edit would break, which the caller removes whole.
        """
        return self.text_file(data) != data


def _matches_nothing() -> InvalidArgument:
    return InvalidArgument("What is to be redacted is empty, or matches empty text. Make it match a character or more.")


def _unescaped(text: str) -> tuple[str, list[int], list[int]]:
    """``text`` with one layer of escapes removed, and two lists that map a place in the result back to ``text``.

    The first has where each escaped character ends in the result. The second has how much longer ``text`` is after each
    number of escapes.
    """
    ends: list[int] = []
    shifts = [0]

    def character(escape: re.Match[str]) -> str:
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        ends.append(escape.end() - shifts[-1])
        high, low, code, letter = escape.groups()
        if high:
            return bytes.fromhex(high + low).decode("utf-16-be")
        return chr(int(code, 16)) if code else _CONTROLS.get(letter) or letter

    return _ESCAPE.sub(character, text), ends, shifts
