"""Checking that a part is what it claims to be. A provider refuses the whole request over one that is not."""

from typing import Any

from msgspec.structs import replace

from store.formats.extras import Json
from store.formats.files import IMAGE_TYPES, PDF
from store.formats.rules import Rules
from store.model.parts import AnyPart, Citation, InlineData, Part, Text, ToolCall, ToolOutput, is_text_file
from store.tokens.media import inspected

_ALWAYS_RECOGNISED = (*IMAGE_TYPES, "image/jpg", PDF)
_SOUND_LABELS = {"audio/x-wav": "audio/wav", "audio/mpeg": "audio/mpeg"}
_SOUND_ALIASES = {"audio/x-wav": "audio/wav", "audio/wave": "audio/wav", "audio/mp3": "audio/mpeg"}


def vetted_file(file: InlineData, rules: Rules) -> Part:
    """``file`` under the type that its bytes have, or a text that says why it cannot be sent."""
    if is_text_file(file):
        return file
    facts, label = inspected(file.data), file.mime_type
    real, fault = facts.mime_type or "", facts.fault
    if real in _SOUND_LABELS and _SOUND_ALIASES.get(label, label) in _SOUND_LABELS.values():
        real = _SOUND_LABELS[real]
        return file if real == _SOUND_ALIASES.get(label, label) else replace(file, mime_type=real)
    if label not in _ALWAYS_RECOGNISED and real not in _ALWAYS_RECOGNISED:
        return file
    if not fault and real == label:
        return file
    if not fault and real:
        # The notes on how it was spelled hold only for a file of the same family.
        relabelled = InlineData(real, file.data, extra=file.extra if _family(real) == _family(label) else None)
        if rules.takes_file(relabelled):
            return relabelled
        fault = f"is really {real}"
    return Text(f"[{label}, {len(file.data):,} bytes, not shown: the file {fault or 'is damaged'}]")


def _family(mime_type: str) -> str:
    return "pdf" if mime_type == PDF else mime_type.partition("/")[0].lower()


def with_short_name(part: ToolCall | ToolOutput, rules: Rules) -> Part:
    """A model can invent a name of any length."""
    return part if len(part.name) <= rules.longest_name else replace(part, name=part.name[: rules.longest_name])


def without_leftovers(part: Part, rules: Rules) -> Part:
    if type(part) is AnyPart and type(part.value) is dict:
        value = less_leftovers(part.value, rules)
        return part if value is part.value else replace(part, value=value)
    # A citation's ``index`` is its place in the text. It was not left by a stream, so it stays.
    if part.extra is None or type(part) is Citation or not (rules.leftovers or rules.never_null):
        return part
    extra = less_leftovers(part.extra, rules, nested=True)
    return part if extra is part.extra else replace(part, extra=extra or None)


def less_leftovers(keys: Json, rules: Rules, *, nested: bool = False) -> Json:
    """``keys`` without the leftovers, or the same object if it has none. ``nested`` also cleans the objects in it."""
    kept: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in rules.leftovers and not (value is None and key in rules.never_null):
            kept[key] = less_leftovers(value, rules) if nested and type(value) is dict else value
    return keys if kept == keys else kept
