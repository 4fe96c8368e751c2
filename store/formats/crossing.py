"""One message's content as a format can take it: its own parts as they are, and those from elsewhere translated."""

from msgspec.structs import replace

from store.formats.arguments import as_object
from store.formats.base import ROLES, Format, plain_name
from store.formats.citations import is_attached
from store.formats.extras import RESPONSE_ONLY, field, note, objects
from store.model.log import is_compaction
from store.model.message import Message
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

_HOST_PARTS = (Data, Action, Resource)


def adapted_parts(message: Message, format: Format, repair: bool) -> list[Part | None]:
    """For each part: itself, what goes in its place, or ``None``. Only ``repair`` touches the format's own."""
    if format.takes_everything:
        return list(message.content)
    native = message.origin == format.name
    role = message.role if message.role in ROLES else "user"
    parts = [_adapted(part, role, format, native, repair) for part in message.content]
    if native:
        # A citation is written into the text before it, and has no place without that.
        for at, part in enumerate(parts):
            if type(part) is Citation and is_attached(part) and not (at and type(parts[at - 1]) in (Text, Citation)):
                parts[at] = Text(describe(part)) if repair else part
    return parts


def _adapted(part: Part, role: str, format: Format, native: bool, repair: bool) -> Part | None:
    kept: Part | None = None
    if native and not _is_hosts(part):
        misplaced = type(part) is ToolCall and role != "assistant"
        kept = part if not repair else None if misplaced else format.mend_part(part, role)
    if kept is None:
        kept, native = _crossed(part, role, format), False
    if type(kept) is ToolOutput and (held := output_parts(kept)):
        inner = [_held(one, format, native, repair) for one in held]
        if any(new is not old for new, old in zip(inner, held, strict=True)):
            return replace(kept, output=[one for one in inner if one is not None] or "")
    return kept


def _held(part: Part, format: Format, native: bool, repair: bool) -> Part | None:
    if isinstance(part, (ToolCall, Reasoning)) and (repair or not native):
        return Text(describe(part)) if format.takes_text(describe(part)) else None
    return _adapted(part, "tool", format, native, repair)


def _is_hosts(part: Part) -> bool:
    """Whether ``part`` can only have been added by the host, whatever its message's origin."""
    if type(part) is Citation:
        return not is_attached(part) and not note(part, RESPONSE_ONLY)
    return type(part) in _HOST_PARTS


def _crossed(part: Part, role: str, format: Format) -> Part | None:
    if part.extra is not None:
        part = replace(part, extra=None)
    match part:
        case Text():
            return part if format.takes_text(part.text) else None
        case ToolCall() if role == "assistant":
            name, args = plain_name(part.name), as_object(part.args)
            return part if name is part.name and args is part.args else replace(part, name=name, args=args)
        case ToolOutput():
            return part
        case Reasoning():
            return None
        case AnyPart(value={"type": "text" | "input_text" | "output_text", "text": str(text)}):
            return Text(text) if format.takes_text(text) else None  # A provider's block that was read as anda.
        case AnyPart():
            # The assistant's are the workings of tools that its provider ran, and its text says what came of them.
            hidden = role == "assistant" or is_compaction(part)
            return None if hidden else Text(_words_in(part.value) or "[content that this model cannot be shown]")
        case InlineData() if is_text_file(part):
            return Text(readable(part))
        case FileData() | InlineData() if role in ("user", "tool") and format.takes_file(part):
            return part
    return Text(describe(part))


def _words_in(block: object) -> str:
    """The text of a block that wraps text blocks, such as a search result or a document, under its title."""
    if not isinstance(block, dict):
        return ""
    content = block.get("content") or field(block, "source").get("content")
    texts = [content] if isinstance(content, str) else [inner.get("text") for inner in objects(content)]
    headings = [block.get(key) for key in ("title", "source", "context")] if any(texts) else []
    return "\n".join(text for text in [*headings, *texts] if isinstance(text, str)).strip()


def adapted_message(
    message: Message, content: list[Part], format: Format, repair: bool, leading: bool
) -> Message | None:
    """``message`` around ``content``. ``leading`` says that only system messages come before it."""
    same = len(content) == len(message.content) and all(
        new is old for new, old in zip(content, message.content, strict=True)
    )
    if not same:
        message = replace(message, content=content)
    if format.takes_everything:
        return message
    native = message.origin == format.name
    if native and not repair:
        return message
    if not native and message.extra is not None:
        message = replace(message, extra=None)
    role = message.role
    if (
        role not in ROLES
        or (role == "tool" and not any(type(part) in (ToolOutput, AnyPart) for part in content))
        or (role == "system" and not (leading or format.system_in_history or (native and note(message, "$role"))))
    ):
        message = replace(message, role="user", extra=None)
    return format.mend_message(message, repair)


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
