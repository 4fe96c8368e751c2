"""The piece of a part that shows why a search found it."""

import re

from store.model.json import as_text, strict
from store.model.parts import Part, ToolCall, describe

_BEFORE, _AFTER = 60, 120
_ESCAPED_SPACE = re.compile(r"\\[nrt]")


def snippet(part: Part, words: list[str]) -> str:
    text = as_text(part.args) if isinstance(part, ToolCall) else describe(part)
    if text.lstrip()[:1] in ("{", "["):
        text = _ESCAPED_SPACE.sub(" ", text)
    sought = "|".join(map(re.escape, words))
    found = re.search(rf"(?<![^\W_])({sought})(?![^\W_])", text, re.IGNORECASE)
    at, end = found.span() if found else (0, 0)
    start, stop = max(0, at - _BEFORE), end + _AFTER
    shown: str = strict(" ".join(text[start:stop].split()))
    return f"{'…' if start else ''}{shown}{'…' if stop < len(text) else ''}"
