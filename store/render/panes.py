"""A message's parts, a call's arguments and its output, laid out for reading.

Only their shape decides, never the tool's name.
"""

import difflib
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from markupsafe import Markup
from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text as Styled

from store.model.json import as_text, dumps, loads, strict
from store.model.message import as_resource
from store.model.parts import Citation, Data, FileData, InlineData, Part, Resource, Text, describe
from store.render.slots import Slots, embedded, escape, is_safe_link, link, markdown

_DEEPEST = 4
_LONGEST_VALUE = 100
_LINE_WIDTH = 120
"""No pane is wider than this, so dividing a text's length by it gives the fewest lines that the text can take."""
_CLIPPED_ABOVE = {"text": 12, "diff": 28}

_NOT_A_LETTER = re.compile("[^a-z]")
_FILE_KEY = re.compile(r"\w*(path|filename)|(target)?file|(start|insert)?line(number)?")
_CODE_KEY = re.compile(r"command|commands|commandline|cmd|code|script|sql")
_CONTENT_KEY = re.compile(r"(?P<written>new|file|code|insert|replacement)?(text|contents?|str|string|source)")
_KEY_ENDINGS = ("", "string", "str", "text", "content", "contents", "code", "source", "lines", "block")
_EDIT_WORDS = [
    ("old", "new"),
    ("search", "replace"),
    ("find", "replace"),
    ("target", "replacement"),
    ("original", "new"),
]
_EDIT_KEYS = [(old + ending, new + ending) for old, new in _EDIT_WORDS for ending in _KEY_ENDINGS]


class Pane(msgspec.Struct, frozen=True):
    kind: Literal["value", "text", "diff"]
    """A ``value`` is short, and stands on one line with its label."""
    label: str
    html: Markup
    lines: int = 1
    is_clipped: bool = False


def of_arguments(args: Any) -> list[Pane]:
    args = _parsed(args)
    return [] if args in ({}, None) else list(_argument_panes("", args, 0))


def of_output(output: Any) -> list[Pane]:
    return list(_output_panes("", _parsed(output), 0))


def of_metadata(metadata: dict[str, Any]) -> list[Pane]:
    return [pane for key, value in metadata.items() for pane in _output_panes(key, value, 1)]


def of_text(text: str, label: str = "") -> Pane:
    return _pane("text", label, coloured(text.rstrip("\n")), text)


def block_of(part: Part) -> Markup | None:
    """The HTML of a part that people see; ``None`` for thinking, calls and the like."""
    if isinstance(part, Text):
        return Markup(markdown(uncoloured(part.text)))
    if isinstance(part, InlineData):
        return Markup(embedded(part))
    if isinstance(part, FileData):  # A link, even for an image: the page fetches nothing.
        if is_safe_link(part.file_uri):
            return Markup(f"<p>{link(part.file_uri, describe(part))}</p>")
        part = as_resource(part)
    return Markup(Slots().render(part)) if isinstance(part, (Resource, Data, Citation)) else None


def main_text(output: Any) -> str:
    """What the tool said, without the object that some agents wrap it in."""
    value = _parsed(output, always=True)
    for _ in range(_DEEPEST):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = value[0]
        elif isinstance(value, dict):
            value = next((value[key] for key in ("output", "result", "content", "text") if key in value), None)
    return value if isinstance(value, str) else as_text(output)


def _parsed(value: Any, *, always: bool = False) -> Any:
    """Parse JSON that is inside a string, if it would otherwise show its line breaks as escapes."""
    if isinstance(value, str) and value.startswith(("{", "[")) and (always or "\\n" in value):
        with suppress(ValueError, RecursionError):
            return loads(value)
    return value


def _pane(kind: Literal["text", "diff"], label: str, html: str, text: str) -> Pane:
    lines = html.count("\n") + (kind == "text")
    return Pane(kind, label, Markup(html), lines, max(lines, len(text) // _LINE_WIDTH) > _CLIPPED_ABOVE[kind])


def _code(label: str, text: str) -> Pane:
    if rows := _patch_rows(text):
        return _pane("diff", label, "".join(rows), text)
    return _pane("text", label, _literal(text.replace("\r\n", "\n").rstrip("\n")), text)


def _is_short(text: str) -> bool:
    return len(text) <= _LONGEST_VALUE and text.isprintable()


def _json(label: str, value: Any) -> Pane:
    text = dumps(value) if value == "" or not isinstance(value, str) else value
    if label and _is_short(text):
        return Pane("value", label, Markup(_literal(text)))
    return _code(label, text if _is_short(text) else msgspec.json.format(dumps(strict(value)), indent=2))


def _members(label: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{label}.{key}" if label else key, item) for key, item in value.items()]
    return [(f"{label}[{at}]", item) for at, item in enumerate(value)] if isinstance(value, list) else []


def _reads_badly_as_json(value: Any, depth: int) -> bool:
    """Whether it holds several lines, terminal codes, an edit or a command."""
    if isinstance(value, str):
        return "\n" in value or "\x1b" in value
    if isinstance(value, dict) and (_edit_keys(value) or any(_is_argv(*item) for item in value.items())):
        return True
    return depth < _DEEPEST and any(_reads_badly_as_json(item, depth + 1) for _, item in _members("", value))


def _bare_key(key: str) -> str:
    """The same for ``old_string``, ``oldString`` and ``edits[0].OldString``."""
    return _NOT_A_LETTER.sub("", key.rpartition(".")[2].lower())


def _edit_keys(value: dict[str, Any]) -> tuple[str | None, str] | None:
    """The keys of the old and the new text. Where a file is written or added to, there is no old text."""
    keys = {_bare_key(key): key for key, item in value.items() if isinstance(item, str)}
    for old, new in _EDIT_KEYS:
        if old in keys and new in keys:
            return keys[old], keys[new]
    if any(_FILE_KEY.fullmatch(_bare_key(key)) for key in value):
        for name, key in keys.items():
            # One line under a plain name such as `text` may as well be what a search looks for.
            if (content := _CONTENT_KEY.fullmatch(name)) and value[key] and (content["written"] or "\n" in value[key]):
                return None, key
    return None


def _is_argv(key: str, value: Any) -> bool:
    are_words = isinstance(value, list) and all(isinstance(word, str) for word in value)
    return bool(are_words and value and _CODE_KEY.fullmatch(_bare_key(key)))


def _argument_panes(label: str, value: Any, depth: int) -> Iterator[Pane]:
    is_code = _CODE_KEY.fullmatch(_bare_key(label))
    if _is_argv(label, value):
        yield _command(label, value)
    elif isinstance(value, str) and value and (not label or not _is_short(value) or (is_code and " " in value)):
        yield _code(label, value)
    elif isinstance(value, dict) and (edit := _edit_keys(value)):
        for name, item in _members(label, {key: item for key, item in value.items() if key not in edit}):
            yield from _argument_panes(name, item, depth + 1)
        old, new = value.get(edit[0], ""), value[edit[1]]
        keys = " → ".join(filter(None, edit))
        yield _pane("diff", f"{label}.{keys}" if label else keys, "".join(diff_rows(old, new)), max(old, new, key=len))
    elif isinstance(value, (dict, list)) and (
        (not depth and isinstance(value, dict)) or _reads_badly_as_json(value, depth)
    ):
        for name, item in _members(label, value):
            yield from _argument_panes(name, item, depth + 1)
    else:
        yield _json(label, value)


def _command(label: str, words: list[str]) -> Pane:
    """A script that is handed to a program shows without quotes, under that program's name."""
    *program, last = words
    if _bare_key(label) == "commands":
        return _code(label, "\n".join(words))
    if program and ("\n" in last or program[-1] in ("-c", "-lc", "-Command")):
        return _code(f"{label}: {shlex.join(program)}", last)
    return _code(label, shlex.join(words))


def _output_panes(label: str, value: Any, depth: int) -> Iterator[Pane]:
    if isinstance(value, str) and value and not (label and _is_short(value)):
        rows = None if "\x1b" in value else _patch_rows(value)
        yield _pane("diff", label, "".join(rows), value) if rows else of_text(value, label)
    elif isinstance(value, (dict, list)) and _reads_badly_as_json(value, depth):
        for name, item in _members(label, value):
            yield from _output_panes(name, item, depth + 1)
    elif label or value != "":
        yield _json(label, value)


# Diffs

_MOST_PAIRS = 250_000
"""Matching lines takes quadratic time, so above this many pairs the changed middle shows as removed and then added."""

_PATCH = re.compile(r"^(?:@@ -\d+(?:,\d+)? \+\d|@@(?: .*)?\n[-+ ]|\*\*\* (?:Add|Update|Delete) File: )", re.MULTILINE)
_PATCH_HEADING = re.compile(r"@@|\*\*\* |diff --git |index \w+\.\.")
_SEARCH = re.compile(r"^[<-]{5,9} SEARCH\r?$", re.MULTILINE)
_DIVIDER = re.compile(r"^={5,9}\r?\n", re.MULTILINE)
_REPLACE = re.compile(r"^[>+]{5,9} REPLACE\r?$", re.MULTILINE)


def diff_rows(old: str, new: str) -> list[str]:
    """The HTML for each line of a diff."""
    before, after = _split_lines(old), _split_lines(new)
    head = _shared_start(before, after)
    tail = _shared_start(before[head:][::-1], after[head:][::-1])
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


def _patch_rows(text: str) -> list[str] | None:
    """A unified diff, an apply_patch envelope or SEARCH and REPLACE blocks; ``None`` for any other text."""
    if _SEARCH.search(text):
        return _search_and_replace_rows(text)
    if not _PATCH.search(text):
        return None
    lines, rows, has_begun = _split_lines(text), [], False
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        names_file = (line[:4], after[:4]) == ("--- ", "+++ ") or (before[:4], line[:4]) == ("--- ", "+++ ")
        if names_file or _PATCH_HEADING.match(line):
            tag, has_begun = "b", line != "*** End Patch"
        else:
            tag = {"+": "ins", "-": "del"}.get(line[:1], "span") if has_begun else "span"
        rows.append(_row(tag, _literal(line)))
    return rows


def _search_and_replace_rows(text: str) -> list[str] | None:
    opening, *blocks = _SEARCH.split(text)
    rows = _rows("b", "", _split_lines(opening))
    for block in blocks:
        body, *rest = _REPLACE.split(block[1:], maxsplit=1)
        sides = _DIVIDER.split(body, maxsplit=1)
        if not rest or len(sides) < 2:
            return None
        rows += [_row("b", "@@"), *diff_rows(*sides), *_rows("b", "", _split_lines(rest[0].strip()))]
    return rows


def _split_lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def _shared_start(old: Sequence[str], new: Sequence[str]) -> int:
    """How many lines or characters are the same before the first difference."""
    differing = (at for at, (before, after) in enumerate(zip(old, new, strict=False)) if before != after)
    return next(differing, min(len(old), len(new)))


def _replaced(removed: list[str], added: list[str]) -> list[str]:
    if len(removed) != len(added):
        return _rows("del", "-", removed) + _rows("ins", "+", added)
    pairs = list(zip(removed, added, strict=True))
    deletions = [_highlighted("del", "-", old, new) for old, new in pairs]
    return deletions + [_highlighted("ins", "+", new, old) for old, new in pairs]


def _highlighted(tag: str, sign: str, line: str, other: str) -> str:
    """A diff line with its changed part highlighted, if most of the line is unchanged."""
    start = _shared_start(line, other)
    stop = len(line) - _shared_start(line[start:][::-1], other[start:][::-1])
    if not 0 < stop - start <= len(line.strip()) * 0.6:
        return _row(tag, sign + _literal(line))
    return _row(tag, f"{sign}{_literal(line[:start])}<mark>{_literal(line[start:stop])}</mark>{_literal(line[stop:])}")


def _rows(tag: str, sign: str, lines: list[str]) -> list[str]:
    return [_row(tag, sign + _literal(line)) for line in lines]


def _row(tag: str, html: str) -> str:
    return f"<{tag}>{html}\n</{tag}>"


# Text that was written for a terminal

# Rich does not remove these: titles and links, the choice of a character set, and codes too long to be read as numbers.
_UNKNOWN_CODES = re.compile(r"\x1b(?:\](?:[^\x07\x1b\n]*(?:\x07|\x1b\\))?|[()][0-9A-Z]|\[[0-?]{200,}[@-~]?)")
_LINE_END = re.compile(r"\r*\n|\r+")
_CONTROL_SYMBOLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"} | {0x7F: 0x2421}
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f]")
_COLOURS = {1: "red", 2: "green", 3: "yellow", 4: "blue", 5: "magenta", 6: "cyan"}


def _literal(text: str) -> str:
    """HTML in which a control character shows as its symbol, as it should in code."""
    return escape(text.translate(_CONTROL_SYMBOLS) if _CONTROL.search(text) else text)


def uncoloured(text: str) -> str:
    return "\n".join(line.plain for line in _decoded(text)) if "\x1b" in text else text


def coloured(text: str) -> str:
    """HTML with the colours as classes, so that they suit light and dark. No line overwrites another."""
    if "\x1b" not in text:
        return _literal(_LINE_END.sub("\n", text) if "\r" in text else text)
    return "\n".join(map(_coloured_line, _decoded(text)))


def _decoded(text: str) -> list[Styled]:
    decoder = AnsiDecoder()
    return [decoder.decode_line(line) for line in _LINE_END.split(_UNKNOWN_CODES.sub("", text))]


def _coloured_line(line: Styled) -> str:
    pieces, done, text = [], 0, line.plain
    for start, end, style in line.spans:
        if isinstance(style, Style) and (classes := _classes(style)):
            pieces += [_literal(text[done:start]), f'<span class="{classes}">{_literal(text[start:end])}</span>']
            done = end
    return "".join([*pieces, _literal(text[done:])])


def _classes(style: Style) -> str:
    """Black, white and backgrounds are left out, since they could make text invisible."""
    number = style.color.downgrade(ColorSystem.STANDARD).number if style.color else None
    names = [_COLOURS.get((number or 0) % 8), style.bold and "bold", style.dim and "dim"]
    return " ".join(name for name in names if name)
