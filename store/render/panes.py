"""A call's arguments and its output, laid out for reading. Only their shape decides, never the tool's name."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from markupsafe import Markup

from store.model.json import as_text, dumps, loads, strict
from store.render import diffs
from store.render.terminal import coloured, literal

_DEEPEST = 4
_LONGEST_VALUE = 100
_LINE_WIDTH = 120
"""No pane is wider than this, so dividing a text's length by it gives the fewest lines that the text can take."""
_CLIPPED_ABOVE = {"text": 12, "diff": 28}

_NOT_A_LETTER = re.compile("[^a-z]")
_PLACE = re.compile(r"\w*(path|filename)|(target)?file|(start|insert)?line(number)?")
_CODE = re.compile(r"command|commands|commandline|cmd|code|script|sql")
_CONTENT = re.compile(r"(new|file|code|insert|replacement)?(text|contents?|str|string|source)")
_ENDINGS = ("", "string", "str", "text", "content", "contents", "code", "source", "lines", "block")
_SIDES = [("old", "new"), ("search", "replace"), ("find", "replace"), ("target", "replacement"), ("original", "new")]
_NEW_FOR_OLD = [(old + ending, new + ending) for old, new in _SIDES for ending in _ENDINGS]


class Pane(msgspec.Struct, frozen=True):
    kind: Literal["value", "text", "diff"]
    """A ``value`` is short, and stands on one line with its label."""
    label: str
    html: Markup
    lines: int = 1
    is_clipped: bool = False


def of_arguments(args: Any) -> list[Pane]:
    args = _opened(args)
    return [] if args in ({}, None) else list(_argument("", args, 0))


def of_output(output: Any) -> list[Pane]:
    return list(_result("", _opened(output), 0))


def of_metadata(metadata: dict[str, Any]) -> list[Pane]:
    return [pane for key, value in metadata.items() for pane in _result(key, value, 1)]


def of_text(text: str, label: str = "") -> Pane:
    return _pane("text", label, coloured(text.rstrip("\n")), text)


def main_text(output: Any) -> str:
    """What the tool said, without the object that some agents wrap it in."""
    value = _opened(output, always=True)
    for _ in range(_DEEPEST):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = value[0]
        elif isinstance(value, dict):
            value = next((value[key] for key in ("output", "result", "content", "text") if key in value), None)
    return value if isinstance(value, str) else as_text(output)


def _opened(value: Any, *, always: bool = False) -> Any:
    """Parse JSON that is inside a string, if it would otherwise show its line breaks as escapes."""
    if isinstance(value, str) and value.startswith(("{", "[")) and (always or "\\n" in value):
        with suppress(ValueError, RecursionError):
            return loads(value)
    return value


def _pane(kind: Literal["text", "diff"], label: str, html: str, text: str) -> Pane:
    lines = html.count("\n") + (kind == "text")
    return Pane(kind, label, Markup(html), lines, max(lines, len(text) // _LINE_WIDTH) > _CLIPPED_ABOVE[kind])


def _diff(label: str, rows: list[str], text: str) -> Pane:
    return _pane("diff", label, "".join(rows), text)


def _code(label: str, text: str) -> Pane:
    if rows := diffs.patch(text):
        return _diff(label, rows, text)
    return _pane("text", label, literal(text.replace("\r\n", "\n").rstrip("\n")), text)


def _is_short(text: str) -> bool:
    return len(text) <= _LONGEST_VALUE and text.isprintable()


def _json(label: str, value: Any) -> Pane:
    text = dumps(value) if value == "" or not isinstance(value, str) else value
    if label and _is_short(text):
        return Pane("value", label, Markup(literal(text)))
    return _code(label, text if _is_short(text) else msgspec.json.format(dumps(strict(value)), indent=2))


def _items(label: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{label}.{key}" if label else key, item) for key, item in value.items()]
    return [(f"{label}[{at}]", item) for at, item in enumerate(value)] if isinstance(value, list) else []


def _has_text(value: Any, depth: int) -> bool:
    """Whether it holds something that JSON would make hard to read."""
    if isinstance(value, str):
        return "\n" in value or "\x1b" in value
    if isinstance(value, dict) and (_edit_in(value) or any(_is_argv(*item) for item in value.items())):
        return True
    return depth < _DEEPEST and any(_has_text(item, depth + 1) for _, item in _items("", value))


def _plain_key(key: str) -> str:
    """The same for ``old_string``, ``oldString`` and ``edits[0].OldString``."""
    return _NOT_A_LETTER.sub("", key.rpartition(".")[2].lower())


def _edit_in(value: dict[str, Any]) -> tuple[str | None, str] | None:
    """The keys of the old and the new text. Where a file is written or added to, there is no old text."""
    keys = {_plain_key(key): key for key, item in value.items() if isinstance(item, str)}
    for old, new in _NEW_FOR_OLD:
        if old in keys and new in keys:
            return keys[old], keys[new]
    if any(_PLACE.fullmatch(_plain_key(key)) for key in value):
        return next(((None, key) for name, key in keys.items() if _CONTENT.fullmatch(name) and value[key]), None)
    return None


def _is_argv(key: str, value: Any) -> bool:
    are_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    return bool(are_words and value and _CODE.fullmatch(_plain_key(key)))


def _argument(label: str, value: Any, depth: int) -> Iterator[Pane]:
    is_code = _CODE.fullmatch(_plain_key(label))
    if _is_argv(label, value):
        yield _command(label, value)
    elif isinstance(value, str) and value and (not label or not _is_short(value) or (is_code and " " in value)):
        yield _code(label, value)
    elif isinstance(value, dict) and (edit := _edit_in(value)):
        for name, item in _items(label, {key: item for key, item in value.items() if key not in edit}):
            yield from _argument(name, item, depth + 1)
        old, new = value.get(edit[0], ""), value[edit[1]]
        keys = " → ".join(filter(None, edit))
        yield _diff(f"{label}.{keys}" if label else keys, diffs.changed(old, new), max(old, new, key=len))
    elif isinstance(value, (dict, list)) and ((not depth and isinstance(value, dict)) or _has_text(value, depth)):
        for name, item in _items(label, value):
            yield from _argument(name, item, depth + 1)
    else:
        yield _json(label, value)


def _command(label: str, words: list[str]) -> Pane:
    """A script that is handed to a program shows without quotes, under that program's name."""
    *program, last = words
    if _plain_key(label) == "commands":
        return _code(label, "\n".join(words))
    if program and ("\n" in last or program[-1] in ("-c", "-lc", "-Command")):
        return _code(f"{label}: {shlex.join(program)}", last)
    return _code(label, shlex.join(words))


def _result(label: str, value: Any, depth: int) -> Iterator[Pane]:
    if isinstance(value, str) and value and not (label and _is_short(value)):
        rows = None if "\x1b" in value else diffs.patch(value)
        yield _diff(label, rows, value) if rows else of_text(value, label)
    elif isinstance(value, (dict, list)) and _has_text(value, depth):
        for name, item in _items(label, value):
            yield from _result(name, item, depth + 1)
    elif label or value != "":
        yield _json(label, value)
