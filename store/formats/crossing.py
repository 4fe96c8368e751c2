"""One message's content as a format can take it: its own parts as they are, and those from elsewhere translated."""

import operator
from collections.abc import Iterator

from msgspec.structs import replace

from store.formats.arguments import as_object
from store.formats.citations import is_attached
from store.formats.extras import RESPONSE_ONLY, UNSIGNED, field, is_compaction, note, objects
from store.formats.rules import Rules, plain_name
from store.formats.vetting import less_leftovers, vetted_file, with_short_name, without_leftovers
from store.model.message import ROLES, Message
from store.model.parts import (
    Action,
    AnyPart,
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Resource,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    is_text_file,
    output_parts,
    readable,
)
from store.model.window import Edit, SentMessage

_HOST_PARTS = (Data, Action, Resource)


def adapted_parts(message: Message, rules: Rules, repair: bool) -> list[Part | None]:
    """For each part: the part itself, its replacement, or ``None`` to leave it out.

    Parts that were read from this format are changed only with ``repair``.
    """
    if rules.takes_everything:
        return list(message.content)
    is_own = message.origin == rules.name
    role = message.role if message.role in ROLES else "user"
    parts = [_adapted(part, role, rules, is_own, repair) for part in message.content]
    if is_own:
        # A citation is written inside the text block before it. If there is no such block, it becomes text.
        for at, part in enumerate(parts):
            if type(part) is Citation and is_attached(part) and not (at and type(parts[at - 1]) in (Text, Citation)):
                parts[at] = Text(describe(part)) if repair else part
    if is_own and repair and rules.keeps_reasoning_apart and len(parts) > 2:
        return with_reasoning_apart(parts)
    return parts


def with_reasoning_apart(parts: list[Part | None]) -> list[Part | None]:
    """Where leaving out a part would join two runs of reasoning, the later run is left out too."""
    kept: list[Part | None] = []
    follows_reasoning = follows_gap = False
    for part in parts:
        if part is None or (follows_gap and follows_reasoning and type(part) is Reasoning):
            kept.append(None)
            follows_gap = True
        else:
            kept.append(part)
            follows_reasoning, follows_gap = type(part) is Reasoning, False
    return kept


def _adapted(part: Part, role: str, rules: Rules, is_own: bool, repair: bool) -> Part | None:
    if part.extra and UNSIGNED in part.extra:
        return None
    kept: Part | None = None
    if repair and type(part) is InlineData and role != "assistant":
        part = vetted_file(part, rules)
    if is_own and not _is_hosts(part):
        kept = _mended(without_leftovers(part, rules), role, rules) if repair else part
    if kept is None:
        kept, is_own = _crossed(part, role, rules), False
    if (repair or not is_own) and (type(kept) is ToolCall or (type(kept) is ToolOutput and rules.needs_output_names)):
        kept = with_short_name(kept, rules)
    if type(kept) is ToolOutput and (held := output_parts(kept)):
        inner = [_held(one, rules, is_own, repair) for one in held]
        if any(new is not old for new, old in zip(inner, held, strict=True)):
            return replace(kept, output=[one for one in inner if one is not None] or "")
    return kept


def _mended(part: Part, role: str, rules: Rules) -> Part | None:
    if type(part) is not ToolCall:
        return rules.mend_part(part, role)
    if role != "assistant":
        return None
    if (sound := rules.mend_part(part, role)) is not None:
        return sound
    # The call is spelled anew. The provider's own keys stay, since they can hold its signature or its links.
    kept = {key: value for key, value in (part.extra or {}).items() if not key.startswith("$")}
    return ToolCall(plain_name(part.name), as_object(part.args), part.call_id, extra=kept or None)


def _held(part: Part, rules: Rules, is_own: bool, repair: bool) -> Part | None:
    if isinstance(part, (ToolCall, Reasoning)) and (repair or not is_own):
        return Text(describe(part)) if rules.takes_text(describe(part)) else None
    return _adapted(part, "tool", rules, is_own, repair)


def _is_hosts(part: Part) -> bool:
    """Whether ``part`` can only have been added by the host, whatever its message's origin."""
    if type(part) is Citation:
        return not is_attached(part) and not note(part, RESPONSE_ONLY)
    return type(part) in _HOST_PARTS


def _crossed(part: Part, role: str, rules: Rules) -> Part | None:
    if part.extra is not None:
        part = replace(part, extra=None)
    match part:
        case Text():
            return part if rules.takes_text(part.text) else None
        case ToolCall() if role == "assistant":
            name, args = plain_name(part.name), as_object(part.args)
            return part if name is part.name and args is part.args else replace(part, name=name, args=args)
        case ToolOutput():
            return part
        case Reasoning():
            return None
        case AnyPart(value={"type": "text" | "input_text" | "output_text", "text": str(text)}):
            return Text(text) if rules.takes_text(text) else None  # A provider's block that was read as anda.
        case AnyPart():
            # In a reply, such a block belongs to a server tool, and the reply's text already gives the outcome.
            if role == "assistant" or is_compaction(part):
                return None
            # In a system message, a block with no words changes a setting that only its own provider has.
            words = words_in(part.value)
            return (
                None if role == "system" and not words else Text(words or "[content that this model cannot be shown]")
            )
        case InlineData() if is_text_file(part):
            return Text(readable(part))
        case FileData() | InlineData() if role in ("user", "tool") and rules.takes_file(part):
            return part
    return Text(describe(part))


def losses(one: SentMessage, adapted: list[Part | None], rules: Rules) -> Iterator[Edit]:
    """An edit for each part that lost more than another provider's bookkeeping."""
    is_own = one.message.origin == rules.name
    for old, new in zip(one.message.content, adapted, strict=True):
        if new is old or (not is_own and (isinstance(old, Reasoning) or note(old, RESPONSE_ONLY))):
            continue
        if new is None:
            if is_own or not isinstance(old, Text):
                yield Edit("dropped", one.position)
        elif type(new) is not type(old):
            yield Edit("described", one.position)
        elif is_own or _differs(old, new):
            yield Edit("mended", one.position, getattr(old, "call_id", None))


def _differs(old: Part, new: Part) -> bool:
    if isinstance(old, ToolOutput) and isinstance(new, ToolOutput):
        held = isinstance(old.output, list) and old.output is not new.output
        return held and list(map(type, old.output)) != list(map(type, new.output))
    return replace(old, extra=None) != new


def words_in(block: object) -> str:
    """The text of a block that wraps text blocks, such as a search result or a document, under its title."""
    if not isinstance(block, dict):
        return ""
    if len(block) == 1:  # Bedrock names a block's kind by its only key.
        block = field(block, next(iter(block))) or block
    content = block.get("content") or field(block, "source").get("content")
    texts = [content] if isinstance(content, str) else [inner.get("text") for inner in objects(content)]
    headings = [block.get(key) for key in ("title", "source", "context")] if any(texts) else []
    return "\n".join(text for text in [*headings, *texts] if isinstance(text, str)).strip()


def adapted_message(message: Message, content: list[Part], rules: Rules, repair: bool, leading: bool) -> Message | None:
    """``message`` with the new ``content``. ``leading`` says that only system messages come before it."""
    if len(content) != len(message.content) or not all(map(operator.is_, content, message.content)):
        message = replace(message, content=content)
    if rules.takes_everything:
        return message
    is_own = message.origin == rules.name
    if is_own and not repair:
        return message
    if not is_own and message.extra is not None:
        message = replace(message, extra=None)
    elif message.extra is not None and (extra := less_leftovers(message.extra, rules)) is not message.extra:
        message = replace(message, extra=extra or None)
    role = message.role
    if (
        role not in ROLES
        or (role == "tool" and not any(type(part) in (ToolOutput, AnyPart) for part in content))
        or (role == "system" and not (leading or rules.system_in_history or (is_own and note(message, "$role"))))
    ):
        message = replace(message, role="user", extra=None)
    return rules.mend_message(message)


def summary_message(text: str) -> Message:
    return Message("user", f"[Summary of the conversation so far]\n{text}")


def compaction_as_text(message: Message) -> Message | None:
    """What another provider gets for a compaction, where the messages that it stands for are gone."""
    for part in message.content:
        if isinstance(part, AnyPart) and is_compaction(part):
            text = part.value.get("content")
            readable = isinstance(text, str) and text.strip()
            return summary_message(text if readable else "[Another provider summarised it in a form only it can read.]")
    return None
