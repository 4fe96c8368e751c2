"""The tokens in a text, estimated from its bytes.

Each byte is priced by the kinds of the bytes up to it, and each character outside ASCII has a price of its own. No
price is negative, so a text never counts less than its prefix. ``benchmarks/fit_tokens.py`` fits the prices.
"""

import functools
import json
import string
import sys
import zlib
from binascii import unhexlify
from pathlib import Path
from typing import NamedTuple

PRICES_FILE = Path(__file__).with_name("prices.json")
UNITS_PER_TOKEN = 60
"""A price is one byte, and the dearest character takes four tokens."""

ASCII = bytes(range(128))
_SAMPLES, _SAMPLE_LENGTH = 256, 4096
_LARGEST_SUM = 65_520


class View(NamedTuple):
    """A way to see a text: as overlapping runs of ``span`` bytes, in which only each byte's kind matters."""

    kinds: bytes
    span: int
    multiplier: int
    digits: bytes | None
    """The kinds as hexadecimal digits, where a run's number is just two of those."""

    @classmethod
    def of(cls, span: int, *groups: str) -> "View":
        """Each group of bytes is a kind, and all other bytes are one more. A run's kinds must fit in one byte."""
        kinds = bytearray(256)
        for kind, group in enumerate(groups, 1):
            for byte in group.encode("latin-1"):
                kinds[byte] = kind
        base = len(groups) + 1
        digits = bytes(b"0123456789abcdef"[kind] for kind in kinds) if (base, span) == (16, 2) else None
        return cls(bytes(kinds), span, sum((base * 256) ** back for back in range(span)), digits)

    def runs(self, data: bytes) -> bytes:
        """For each byte, the number of the run that ends there. They come in no particular order."""
        if self.digits:
            # These are the pairs that end at an even byte, and then those that end at an odd one.
            digits = data.translate(self.digits)
            return unhexlify(b"0" + digits + digits[:-1] if len(data) % 2 else b"0" + digits[:-1] + digits)
        # One long multiplication adds the shifted copies at the speed of C, and no digit carries.
        number = int.from_bytes(data.translate(self.kinds), "little") * self.multiplier
        return number.to_bytes(len(data) + self.span, "little")[: len(data)]


def _either_case(singles: str, *groups: str) -> list[str]:
    return [group + group.upper() for group in (*singles, *groups)]


_LOWER, _UPPER, _DIGITS = string.ascii_lowercase, string.ascii_uppercase, string.digits
_WIDE = bytes(range(128, 256)).decode("latin-1")
_ACCENTED = "\xc3\xc4\xc5\xc8"  # The first byte of a Latin letter with an accent.

VIEWS = {
    # Where words, numbers and punctuation meet.
    "marks": View.of(
        2,
        "\n\r",
        " \t",
        _LOWER,
        _UPPER,
        _DIGITS,
        _WIDE,
        _ACCENTED,
        "\"'`",
        ",;",
        ".",
        ":",
        "_",
        "-=*#~",
        "([{<",
        ")]}>",
    ),
    # Tells camelCase from base64, and short numbers from long ones.
    "shape": View.of(3, " ", _LOWER + _WIDE, _UPPER, _DIGITS, "\n\r"),
    # Tells English, whose words are mostly one token, from other languages and from random letters.
    "spelling": View.of(2, *_either_case("aeiouthnsr", "ld", "cp", "fwy", "bgmv", "jkqxz")),
    # Long words and words that cannot be pronounced are split.
    "syllables": View.of(5, "aeiouy", "bcdfghjklmnpqrstvwxz"),
}


@functools.cache
def _prices() -> tuple[list[tuple[View, bytes]], int, bytearray]:
    """The prices by view, the dearest of those, and the prices by character."""
    fitted = json.loads(PRICES_FILE.read_bytes())
    by_character = bytearray(sys.maxunicode + 1)
    for start, stop, price in fitted["ranges"]:
        by_character[start:stop] = bytes([price]) * (stop - start)
    for price, characters in fitted["characters"].items():
        for character in characters:
            by_character[ord(character)] = int(price)
    by_view = [(view, bytes(fitted["views"][name]).ljust(256, b"\0")) for name, view in VIEWS.items()]
    return by_view, max(max(table) for _, table in by_view), by_character


def utf8(text: str) -> bytes:
    """The bytes to price. A line break goes first, so that a text is priced like the start of a line."""
    return b"\n" + text.encode("utf-8", "surrogatepass")


def _sum(prices: bytes, dearest: int) -> int:
    """Add up the bytes with Adler-32, whose low half is their sum until it overflows. That is faster than sum()."""
    units, step = 0, _LARGEST_SUM // dearest
    for at in range(0, len(prices), step):
        units += zlib.adler32(prices[at : at + step], 0) & 0xFFFF
    return units


def _units(text: str) -> int:
    by_view, dearest, by_character = _prices()
    data, prices = utf8(text), b""
    for view, table in by_view:
        prices += view.runs(data).translate(table)
    if text.isascii():
        return _sum(prices, dearest)
    wide = data.translate(None, ASCII).decode("utf-8", "surrogatepass")
    return _sum(prices, dearest) + _sum(wide.translate(by_character).encode("latin-1"), 255)


def text_tokens(text: str) -> int:
    """About how many tokens OpenAI's o200k makes of ``text``.

    Over a million characters, it is sampled at even steps.
    """
    length = len(text)
    if length <= _SAMPLES * _SAMPLE_LENGTH:
        return max(1, round(_units(text) / UNITS_PER_TOKEN)) if length else 0
    starts = (length * sample // _SAMPLES for sample in range(_SAMPLES))
    units = sum(_units(text[start : start + _SAMPLE_LENGTH]) for start in starts)
    return round(units / UNITS_PER_TOKEN * length / (_SAMPLES * _SAMPLE_LENGTH))
