"""A stored message within its provider's caps on one part, and without what that provider has refused.

Every call and output keeps its index.
"""

from collections.abc import Callable

from msgspec.structs import replace

from store.formats.content import ImageLimit, scaled, write_arguments
from store.formats.extras import RESPONSE_ONLY, UNSIGNED, note, unnoted, without
from store.formats.openai import REASONING_LISTS, REASONING_TEXTS
from store.formats.refusals import kind_of_file
from store.formats.rules import Limits, Rules
from store.formats.secrets import unsealed
from store.model.json import as_text, dumps
from store.model.message import Message
from store.model.parts import (
    Citation,
    File,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    any_type,
    describe,
    each_part,
    is_text_file,
    readable,
)
from store.model.text import head_and_tail, largest_that_fits, with_short_strings
from store.model.window import Edit, EditKind, SentMessage

_AFTER_A_REFUSAL = {"large image": ImageLimit(3_000_000, 2_000), "medium image": ImageLimit(750_000, 1_024)}
_MARKER = 100
"""In characters: room for the marker of a gap, and for the word before an error."""


def acceptable(outgoing: SentMessage, rules: Rules, edits: list[Edit]) -> SentMessage:
    if rules.takes_everything and not rules.refused:
        return outgoing
    message, limits, refused = outgoing.message, rules.limits, rules.refused_at(outgoing.position)

    def changed(kind: EditKind, new: Message) -> Message:
        edits.extend([] if new is message else [Edit(kind, outgoing.position)])
        return new

    if refused:
        message = changed("refused", _without(refused, message, rules))
    for image_limit in [*(limit for what, limit in _AFTER_A_REFUSAL.items() if what in refused), rules.image_limit]:
        message = changed("scaled", with_images_within(image_limit, message))
    if limits and limits.text:
        message = changed("shortened", with_strings_within(limits, message))
    return outgoing if message is outgoing.message else SentMessage(outgoing.position, message, outgoing.answers)


def _with_each(change: Callable[[Part], Part], message: Message) -> Message:
    """The same object if no part changes."""
    content = each_part(change, message.content)
    return message if content is message.content else replace(message, content=content)


def with_images_within(limit: ImageLimit, message: Message) -> Message:
    def small_enough(part: Part) -> Part:
        if type(part) is InlineData and not is_text_file(part) and not note(part, RESPONSE_ONLY):
            return scaled(part, limit)
        return part

    return _with_each(small_enough, message)


def with_strings_within(limits: Limits, message: Message) -> Message:
    def short_enough(part: Part) -> Part:
        if limits.text and type(part) is Text and len(part.text) > limits.text:
            return replace(part, text=head_and_tail(part.text, limits.text - _MARKER))
        if limits.text and type(part) is ToolOutput and len(text := as_text(part.output)) > limits.text - _MARKER:
            extra = without(part.extra, "$value")
            return replace(part, output=head_and_tail(text, limits.text - 2 * _MARKER), extra=extra)
        if limits.arguments and type(part) is ToolCall and len(as_text(write_arguments(part))) > limits.arguments:
            return _with_short_arguments(unnoted(part, "$spelling", "$tail", "$style"), limits.arguments - _MARKER)
        return part

    return _with_each(short_enough, message)


def _with_short_arguments(call: ToolCall, most: int) -> ToolCall:
    """They keep their shape, unless it is not their strings that are long."""

    def fits(args: object) -> bool:
        return len(dumps(args)) <= most

    def trimmed(keep: int) -> object:
        return with_short_strings(call.args, keep, "")

    def as_one_string(keep: int) -> object:
        return {"input": head_and_tail(text, keep)}

    if len(text := dumps(call.args)) <= most:
        return call
    return replace(call, args=largest_that_fits(trimmed if fits(trimmed(0)) else as_one_string, fits, most))


def _without(refused: set[str], message: Message, rules: Rules) -> Message:
    def kept(part: Part) -> Part:
        if not isinstance(part, File) or note(part, RESPONSE_ONLY):
            return part
        if refused.isdisjoint(["file", kind_of_file(part), part.mime_type, type(part) is FileData and "link"]):
            return part
        return Text(readable(part)) if is_text_file(part) else rules.file_given_up(part)

    new = _with_each(kept, message)
    if new is not message and all(type(part) is Text for part in new.content):
        # A server that takes no files may take no list of parts either.
        new = replace(unnoted(new, "$list"), content=[Text("\n\n".join(map(describe, new.content)))])
    if message.origin == rules.name and not refused.isdisjoint(["signatures", "seals", "reasoning"]):
        plain = _unsigned(new, refused)
        new = new if plain == new else plain
    return new


def _unsigned(message: Message, refused: set[str]) -> Message:
    """A sealed item that is not reasoning, such as a compaction or what a search found, goes only with ``seals``."""
    plain = unsealed(message)
    content = [
        old if "seals" not in refused and (any_type(old) or type(old) is Citation) else new
        for old, new in zip(message.content, plain.content, strict=True)
    ]
    if "reasoning" in refused:
        plain = unnoted(plain, *REASONING_TEXTS, *REASONING_LISTS)
        content = [Reasoning("", extra={UNSIGNED: True}) if type(part) is Reasoning else part for part in content]
    return replace(plain, content=content)
