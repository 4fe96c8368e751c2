"""Bedrock's rules on the files of a request: their number in a message, and the names of documents."""

import re
from itertools import count, groupby

from msgspec.structs import replace

from store.formats.bedrock.media import kind_of
from store.formats.extras import note, noted
from store.model.parts import FileData, InlineData, Part, Text, ToolOutput, output_parts, readable
from store.model.window import Edit, SentMessage

_MOST_IN_A_MESSAGE = {"image": 20, "document": 5}
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_()\[\]-]+")
_LONGEST_NAME = 200
_BESIDE_A_DOCUMENT = "[A document is attached.]"


def with_files_in_order(body: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """Neighbouring user and tool messages are counted together, since they are written as one message."""
    names: set[str] = set()
    turns = [list(turn) for _, turn in groupby(body, lambda one: one.message.role in ("user", "tool"))]
    return [_named(one, names, edits) for turn in turns for one in _with_text(_within_caps(turn, edits), edits)]


def _kind(part: Part) -> str | None:
    return kind_of(part) if isinstance(part, (FileData, InlineData)) else None


def _within_caps(turn: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """The oldest files of a kind are given up. A text file is still sent, as text."""
    kinds = [_kind(part) for one in turn for part in one.message.content]
    excess = {kind: kinds.count(kind) - most for kind, most in _MOST_IN_A_MESSAGE.items()}

    def kept(part: Part) -> Part:
        if (kind := _kind(part)) is None or excess.get(kind, 0) <= 0:
            return part
        excess[kind] -= 1
        return Text(readable(part))

    result = []
    for one in turn:
        if (content := list(map(kept, one.message.content))) != one.message.content:
            edits.append(Edit("over-limit", one.position))
            one = one.holding(content)
        result.append(one)
    return result


def _with_text(turn: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """A document needs a text block in its message. Each message gets its own, in case the two are kept apart."""
    result = []
    for one in turn:
        content = one.message.content
        has_text = any(type(part) is Text and not note(part, "$kind") for part in content)
        if not has_text and "document" in map(_kind, content):
            edits.append(Edit("mended", one.position))
            one = one.holding([*content, Text(_BESIDE_A_DOCUMENT)])
        result.append(one)
    return result


def _named(one: SentMessage, taken: set[str], edits: list[Edit]) -> SentMessage:
    """Give each document a legal, unique name.

    It depends only on earlier ones, so a new one does not spoil the cache.
    """

    def named(part: Part) -> Part:
        if type(part) is ToolOutput and (held := output_parts(part)):
            return replace(part, output=list(map(named, held)))
        if _kind(part) != "document":
            return part
        given = note(part, "name")
        name = _NOT_IN_NAMES.sub(" ", given if isinstance(given, str) else "")[:_LONGEST_NAME].strip() or "Document"
        if name in taken:
            numbered = (f"{name[: _LONGEST_NAME - 10].strip()} ({number})" for number in count(2))
            name = next(other for other in numbered if other not in taken)
        taken.add(name)
        if given not in (None, name):
            edits.append(Edit("mended", one.position))
        return noted(part, {"name": name})

    content = list(map(named, one.message.content))
    return one if content == one.message.content else one.holding(content)
