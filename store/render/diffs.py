"""Changes to text as the lines of a diff, in HTML."""

import difflib
import re
from collections.abc import Sequence

from store.render.terminal import literal

_MOST_PAIRS = 250_000
"""Matching lines takes quadratic time, so above this many pairs the changed middle shows as removed and then added."""

_PATCH = re.compile(r"^(?:@@ -\d+(?:,\d+)? \+\d|@@(?: .*)?\n[-+ ]|\*\*\* (?:Add|Update|Delete) File: )", re.MULTILINE)
_PATCH_HEADING = re.compile(r"@@|\*\*\* |diff --git |index \w+\.\.")
_SEARCH = re.compile(r"^[<-]{5,9} SEARCH\r?$", re.MULTILINE)
_DIVIDER = re.compile(r"^={5,9}\r?\n", re.MULTILINE)
_REPLACE = re.compile(r"^[>+]{5,9} REPLACE\r?$", re.MULTILINE)


def changed(old: str, new: str) -> list[str]:
    before, after = _lines(old), _lines(new)
    head = _common(before, after)
    tail = _common(before[head:][::-1], after[head:][::-1])
    removed, added = before[head : len(before) - tail], after[head : len(after) - tail]
    rows = _rows("span", " ", before[:head])
    if len(removed) * len(added) > _MOST_PAIRS:
        rows += _replaced(removed, added)
    else:
        for kind, start, stop, new_start, new_stop in difflib.SequenceMatcher(None, removed, added).get_opcodes():
            was = removed[start:stop]
            rows += _rows("span", " ", was) if kind == "equal" else _replaced(was, added[new_start:new_stop])
    rows += _rows("span", " ", before[len(before) - tail :])
    if old != new and before == after:
        rows.append(_row("b", "Only the line endings differ."))
    return rows


def patch(text: str) -> list[str] | None:
    """A unified diff, an apply_patch envelope or SEARCH and REPLACE blocks; ``None`` for any other text."""
    if _SEARCH.search(text):
        return _blocks(text)
    if not _PATCH.search(text):
        return None
    lines, rows, has_begun = _lines(text), [], False
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        names_file = (line[:4], after[:4]) == ("--- ", "+++ ") or (before[:4], line[:4]) == ("--- ", "+++ ")
        if names_file or _PATCH_HEADING.match(line):
            tag, has_begun = "b", line != "*** End Patch"
        else:
            tag = {"+": "ins", "-": "del"}.get(line[:1], "span") if has_begun else "span"
        rows.append(_row(tag, literal(line)))
    return rows


def _blocks(text: str) -> list[str] | None:
    opening, *blocks = _SEARCH.split(text)
    rows = _rows("b", "", _lines(opening))
    for block in blocks:
        body, *rest = _REPLACE.split(block[1:], maxsplit=1)
        sides = _DIVIDER.split(body, maxsplit=1)
        if not rest or len(sides) < 2:
            return None
        rows += [_row("b", "@@"), *changed(*sides), *_rows("b", "", _lines(rest[0].strip()))]
    return rows


def _lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _common(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (at for at, (mine, theirs) in enumerate(zip(one, other, strict=False)) if mine != theirs)
    return next(differing, min(len(one), len(other)))


def _replaced(removed: list[str], added: list[str]) -> list[str]:
    if len(removed) != len(added):
        return _rows("del", "-", removed) + _rows("ins", "+", added)
    pairs = list(zip(removed, added, strict=True))
    return [_marked("del", "-", old, new) for old, new in pairs] + [_marked("ins", "+", new, old) for old, new in pairs]


def _marked(tag: str, sign: str, line: str, other: str) -> str:
    """A diff line with its changed part highlighted, if most of the line is unchanged."""
    start = _common(line, other)
    stop = len(line) - _common(line[start:][::-1], other[start:][::-1])
    if not 0 < stop - start <= len(line.strip()) * 0.6:
        return _row(tag, sign + literal(line))
    return _row(tag, f"{sign}{literal(line[:start])}<mark>{literal(line[start:stop])}</mark>{literal(line[stop:])}")


def _rows(tag: str, sign: str, lines: list[str]) -> list[str]:
    return [_row(tag, sign + literal(line)) for line in lines]


def _row(tag: str, html: str) -> str:
    return f"<{tag}>{html}\n</{tag}>"
