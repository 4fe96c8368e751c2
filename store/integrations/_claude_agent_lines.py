"""Taking the message out of a line of Claude Code's log, and putting it back."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

from msgspec.structs import replace

from store import InvalidMessage, Message, Part, Reasoning, Text, Usage, formats

MARK = "claude_agent"
"""The key of our notes in metadata, and the namespace of our state."""

Json = dict[str, Any]
Path = list[str | int]

_AS_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")
_WORTH_A_LINK = 100


class Line(TypedDict):
    """An entry as it is kept in state."""

    entry: Json
    row: NotRequired[str]
    """The id of the message that has the entry's content. Without it, the entry is whole."""
    parts: NotRequired[list[int]]
    """Where that content starts and stops among the message's parts, since a reply is spread over lines."""
    was_text: NotRequired[bool]
    copies: NotRequired[list[list[Path]]]
    """The places where the entry repeats a long text of its content, each with the place that has the text."""


def as_letters(digits: str) -> str:
    """Our keys have no digits, so that redacting card or phone numbers cannot change them."""
    return digits.translate(_AS_LETTERS)


def digest(text: str) -> str:
    return as_letters(hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32])


def message_in(entry: Json, place: str) -> Message | None:
    """The lines of one reply give messages with one id. Any other line is named by its ``place`` in the log."""
    if entry.get("type") not in ("user", "assistant", "attachment"):
        return None
    try:
        found = formats.read("claude-code", [entry])
    except InvalidMessage:
        return None
    if not found:
        return None
    reply_id = entry["message"].get("id") if entry["type"] == "assistant" else None
    message = replace(found[0], id=digest(reply_id if reply_id and isinstance(reply_id, str) else place))
    if message.model == "<synthetic>":  # Claude Code wrote this one by itself, and no price list knows that model.
        return replace(message, model=None, usage=None)
    # The session that this one was forked from has paid for it.
    return replace(message, usage=Usage()) if message.usage and "forkedFrom" in entry else message


def without_content(entry: Json, message: Message, start: int) -> Line:
    """``message`` was read from ``entry``, and its parts are stored from ``start`` on."""
    holder, key = _place_of_content(entry)
    content = entry[holder].get(key)
    if not message.id or _content(message, isinstance(content, str)) != content:
        return {"entry": entry}
    texts = {text: path for path, text in _long_texts(content, [])}
    rest = _with(entry, [holder, key], None)
    copies = [[path, texts[text]] for path, text in _long_texts(rest, []) if text in texts]
    for path, _ in copies:
        rest = _with(rest, path, "")
    line: Line = {"entry": rest, "row": message.id, "parts": [start, start + len(message.content)]}
    if isinstance(content, str):
        line["was_text"] = True
    if copies:
        line["copies"] = copies
    return line


def with_content(line: Line, row: Message) -> Json:
    start, stop = line["parts"]
    parts = list(map(_sendable, row.content[start:stop]))
    content = _content(replace(row, content=parts), line.get("was_text", False))
    entry: Json = _with(line["entry"], list(_place_of_content(line["entry"])), content)
    for path, source in line.get("copies", ()):
        with suppress(LookupError, TypeError):  # A redaction can put a line of text in the place of a file.
            entry = _with(entry, path, _at(content, source))
    return entry


def _sendable(part: Part) -> Part:
    """Anthropic refuses thinking whose signature a redaction has taken. Its line stays, as the next one's parent."""
    return Text("[Thinking removed.]") if type(part) is Reasoning and (part.extra or {}).get("$unsigned") else part


def _place_of_content(entry: Json) -> tuple[str, str]:
    return ("attachment", "prompt") if entry["type"] == "attachment" else ("message", "content")


def _content(message: Message, as_text: bool) -> Any:
    bare = Message(message.role, message.content, origin="anthropic")
    content = formats.write("anthropic", [bare])["messages"][0]["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) and not as_text else content


def _long_texts(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, str) and len(value) >= _WORTH_A_LINK:
        yield path, value
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _long_texts(item, [*path, step])


def _at(value: Any, path: Path) -> Any:
    return _at(value[path[0]], path[1:]) if path else value


def _with(value: Any, path: Path, new: Any) -> Any:
    """A copy of ``value`` that has ``new`` at ``path``."""
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = _with(value[path[0]], path[1:], new)
    return changed
