"""The eleven kinds of content that a message can hold."""

from typing import Any, TypeAlias

import msgspec

from store.model.values import as_text, dumps, plain
from store.tokens import media_tokens, text_tokens


class BasePart(
    msgspec.Struct, frozen=True, kw_only=True, tag=True, rename="camel", omit_defaults=True, repr_omit_defaults=True
):
    extra: dict[str, Any] | None = None
    """What a provider sent that the typed fields cannot hold. It goes back only to the message's origin."""

    def estimated_tokens(self) -> int:
        """About what the part costs in a request, in o200k tokens."""
        raise NotImplementedError


def _value_tokens(value: Any) -> int:
    if type(value) is str:
        return text_tokens(value)
    try:
        return text_tokens(dumps(value))
    except TypeError:  # Constructors do not validate, so the value may not be in its JSON form yet.
        return text_tokens(dumps(plain(value, "The part")[0]))


class Text(BasePart, frozen=True):
    """Visible text."""

    text: str

    def estimated_tokens(self) -> int:
        return text_tokens(self.text)


class Reasoning(BasePart, frozen=True):
    """A model's thinking, or the summary of it that the provider shows."""

    text: str

    def estimated_tokens(self) -> int:
        return text_tokens(self.text)


class FileData(BasePart, frozen=True):
    """A file that is kept elsewhere: at a URL, or under a provider's file id."""

    file_uri: str
    mime_type: str | None = None

    def estimated_tokens(self) -> int:
        return media_tokens(self.mime_type, None)


class InlineData(BasePart, frozen=True):
    """A file's bytes."""

    mime_type: str
    data: bytes

    def estimated_tokens(self) -> int:
        return media_tokens(self.mime_type, self.data)


class ToolCall(BasePart, frozen=True):
    """A model's request to run a tool, which the client must answer."""

    name: str
    args: Any
    call_id: str | None = None
    """Pairs the call with its output. Providers may omit it or use it twice."""

    def estimated_tokens(self) -> int:
        return text_tokens(self.name) + _value_tokens(self.args)


class ToolOutput(BasePart, frozen=True):
    """The answer to a `ToolCall`."""

    name: str
    """Empty where the provider's format does not repeat the tool's name."""
    output: Any
    """JSON, or a list of parts when the tool returned media."""
    is_error: bool | None = None
    call_id: str | None = None
    remote_id: str | None = None
    """An Anda principal."""

    def estimated_tokens(self) -> int:
        parts = output_parts(self)
        return sum(part.estimated_tokens() for part in parts) if parts else _value_tokens(self.output)


class Action(BasePart, frozen=True):
    """Something done on the user's behalf, with the Anda principals that it concerns."""

    name: str
    payload: Any
    recipients: list[str] | None = None
    signature: bytes | None = None

    def estimated_tokens(self) -> int:
        return text_tokens(self.name) + _value_tokens(self.payload)


class AnyPart(BasePart, frozen=True):
    """Provider JSON of no known kind, kept verbatim."""

    value: Any

    def estimated_tokens(self) -> int:
        return _value_tokens(self.value)


class Resource(BasePart, frozen=True):
    """A file that the host keeps and resolves."""

    resource_id: str
    media_type: str

    def estimated_tokens(self) -> int:
        return text_tokens(self.resource_id) + text_tokens(self.media_type)


class Data(BasePart, frozen=True):
    """A value for the host to show, with the renderer registered for ``slot``."""

    slot: str
    value: Any

    def estimated_tokens(self) -> int:
        return text_tokens(self.slot) + _value_tokens(self.value)


class Citation(BasePart, frozen=True):
    """A source for the text before it."""

    resource_id: str
    label: str
    uri: str
    """Empty where the source has none."""
    excerpt: str | None = None

    def estimated_tokens(self) -> int:
        return text_tokens(self.label) + text_tokens(self.uri)


ContentPart: TypeAlias = Text | Reasoning | FileData | InlineData | ToolCall | ToolOutput | Action | AnyPart
AssistantBlock: TypeAlias = Text | Resource | Data | Citation
Part: TypeAlias = ContentPart | Resource | Data | Citation


def output_parts(output: ToolOutput) -> list[Part] | None:
    """The parts of an output that holds media; ``None`` for one that is JSON."""
    value = output.output
    return value if type(value) is list and value and isinstance(value[0], BasePart) else None


def any_type(part: Part) -> str:
    """The provider's tag of an `AnyPart`; empty for an untagged one and for other parts."""
    tag = part.value.get("type") if type(part) is AnyPart and type(part.value) is dict else None
    return tag if isinstance(tag, str) else ""


def describe(part: Part) -> str:
    """Text that stands for ``part`` wherever the part itself cannot go."""
    match part:
        case Text() | Reasoning():
            return part.text
        case FileData():
            return f"[{part.mime_type or 'file'} at {part.file_uri}]"
        case InlineData():
            return f"[{part.mime_type}, {len(part.data):,} bytes, not shown]"
        case ToolCall():
            return f"[call of {part.name}: {as_text(part.args)}]"
        case ToolOutput():
            return output_text(part)
        case Action():
            return f"[action {part.name}: {dumps(part.payload)}]"
        case Resource():
            return f"[{part.media_type} resource {part.resource_id}]"
        case Data():
            return f"[{part.slot}: {dumps(part.value)}]"
        case Citation():
            return f"[source: {' '.join(dict.fromkeys(filter(None, (part.label, part.uri)))) or part.resource_id}]"
    return dumps(part.value)


def output_text(output: ToolOutput) -> str:
    """All of an output as text, with its media described."""
    parts = output_parts(output)
    return "\n".join(map(describe, parts)) if parts else as_text(output.output)
