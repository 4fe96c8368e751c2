"""Arguments that a provider sends as JSON text. The value is typed, and only the way it was spelled is noted."""

import json
import re
from typing import Any

import msgspec

from store.formats.extras import Json, note
from store.model.json import MAX_DEPTH, copied, dumps, loads, plain
from store.model.parts import ToolCall

_STYLES: dict[str, dict[str, Any]] = {
    "ascii": {},
    "compact-ascii": {"separators": (",", ":")},
    "indented": {"ensure_ascii": False, "indent": 2},
}
_TOKEN = re.compile(r'\s*+(?:"(?:[^"\\]++|\\.)*+"|[\w.+-]++|\S)', re.DOTALL)


def parse_arguments(text: str) -> Any:
    """The value in ``text``. Text that is not JSON, or is JSON for a string, stays as it is."""
    try:
        value = loads(text)
        if text.count("[") + text.count("{") >= MAX_DEPTH:
            plain(value, "The arguments")
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) else value


def read_arguments(given: Any) -> tuple[Any, Json | None]:
    """The value, and the notes from which `write_arguments` spells it as given."""
    if not isinstance(given, str):
        return given, {"$style": "value"}
    value = parse_arguments(given)
    if value is given or (compact := dumps(value)) == given:
        return value, None
    if _spaced(compact) == given:
        return value, {"$style": "spaced"}
    for style in _STYLES:
        if _styled(value, style) == given:
            return value, {"$style": style}
    ours, theirs = _TOKEN.findall(compact), _TOKEN.findall(given.rstrip())
    if len(ours) != len(theirs):  # The text repeats a key, and the parsed value keeps only its last occurrence.
        return value, {"$spelling": given}
    # A token that differs only by the space before it is noted as that space.
    changes = {
        str(at): spelled.removesuffix(token) if spelled.lstrip() == token else spelled
        for at, (token, spelled) in enumerate(zip(ours, theirs, strict=True))
        if token != spelled
    }
    return value, {"$spelling": changes, "$tail": given[len(given.rstrip()) :]}


def write_arguments(call: ToolCall) -> Any:
    style = call.extra.get("$style") if call.extra else None
    if style == "value" or type(call.args) is str:
        return copied(call.args)
    compact = dumps(call.args)
    if style == "spaced":
        return _spaced(compact)
    if not call.extra:
        return compact
    if type(style) is str and style in _STYLES:
        return _styled(call.args, style)
    spelling = note(call, "$spelling")
    if isinstance(spelling, dict):
        tokens = _TOKEN.findall(compact)
        changes = (str(spelling.get(str(at), "")) for at in range(len(tokens)))
        spelling = "".join(new if new.strip() else new + old for old, new in zip(tokens, changes, strict=True))
        spelling += str(note(call, "$tail") or "")
    # Use the noted spelling only if it still parses to the call's current arguments.
    return spelling if isinstance(spelling, str) and dumps(parse_arguments(spelling)) == compact else compact


def _spaced(compact: str) -> str:
    try:
        return msgspec.json.format(compact, indent=0)
    except ValueError:  # NaN, or half a character.
        return compact


def _styled(value: Any, style: str) -> str:
    try:
        return json.dumps(value, **_STYLES[style])
    except ValueError:  # An integer of thousands of digits.
        return dumps(value)


def as_object(args: Any) -> Json:
    """Arguments as the JSON object that every provider wants. Any other value goes under the key ``input``."""
    value = parse_arguments(args) if isinstance(args, str) else args
    if isinstance(value, dict):
        return value
    return {} if value is None or value == "" else {"input": args}
