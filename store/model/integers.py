"""Integers of any size as decimal digits, and back.

Python's own conversions take quadratic time, and refuse more than 4,300 digits. These split a number into halves, and
leave the long multiplications to ``decimal``, which does them in nearly linear time.
"""

import functools
from collections.abc import Callable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, ROUND_FLOOR, Context, Decimal

_EXACT = Context(prec=MAX_PREC, rounding=ROUND_FLOOR, Emin=MIN_EMIN, Emax=MAX_EMAX, clamp=0, traps=[])
_FEW_BITS = 2048
_FEW_DIGITS = 600


def _powers_of(base: int) -> Callable[[int], Decimal]:
    """One conversion needs the same few powers many times, and they are too large to keep after it."""
    return functools.cache(lambda exponent: _EXACT.power(base, exponent))


def to_digits(number: int) -> str:
    if number.bit_length() <= _FEW_BITS:
        return str(number)
    return "-" * (number < 0) + str(_as_decimal(abs(number), number.bit_length(), _powers_of(2)))


def _as_decimal(number: int, bits: int, two_to: Callable[[int], Decimal]) -> Decimal:
    if bits <= _FEW_BITS:
        return Decimal(number)
    half = bits // 2
    high = _as_decimal(number >> half, bits - half, two_to)
    low = _as_decimal(number & ((1 << half) - 1), half, two_to)
    return _EXACT.fma(high, two_to(half), low)


def from_digits(digits: str) -> int:
    if len(digits) <= _FEW_DIGITS:
        return int(digits)
    bits = len(digits) * 3322 // 1000 + 1  # A digit holds a little under 3.322 bits.
    number = _as_int(Decimal(digits).copy_abs(), bits, _powers_of(2), _powers_of(5))
    return -number if digits[0] == "-" else number


def _as_int(number: Decimal, bits: int, two_to: Callable[[int], Decimal], five_to: Callable[[int], Decimal]) -> int:
    if bits <= _FEW_BITS:
        return int(number)
    half = bits // 2
    # To divide by a power of two, multiply by that power of five and move the decimal point.
    high = _EXACT.to_integral_value(_EXACT.scaleb(_EXACT.multiply(number, five_to(half)), -half))
    low = _EXACT.subtract(number, _EXACT.multiply(high, two_to(half)))
    return _as_int(high, bits - half, two_to, five_to) << half | _as_int(low, half, two_to, five_to)
