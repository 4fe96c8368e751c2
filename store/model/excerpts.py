"""Cutting text to its head and tail."""

from collections.abc import Callable
from typing import Any, TypeVar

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
