"""The eleven kinds of content that a message can hold."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from store.model.values import as_text, dumps, plain
from store.tokens import media_tokens, text_tokens
from store.tokens.media import is_text_type

CALL_OVERHEAD = 8
"""What a provider adds around a call, with its id. An output costs half as much."""

INTERIM = "$interim"

CIPHERTEXT = re.compile(r'(?<=")[\w+/=-]{200,}+(?=")', re.ASCII)


class BasePart(
    msgspec.Struct, frozen=True, kw_only=True, tag=True, rename="camel", omit_defaults=True, repr_omit_defaults=True
):
    extra: dict[str, Any] | None = None
    """What a provider sent that the typed fields cannot hold. It goes back only to the message's origin."""

    def estimated_tokens(self) -> int:
        """About what the part costs in a request, in o200k tokens."""
        return part_tokens(self)


class Text(BasePart, frozen=True):
    """Visible text."""

    text: str


class Reasoning(BasePart, frozen=True):
    """A model's thinking, or the summary of it that the provider shows."""

    text: str


class FileData(BasePart, frozen=True):
    """A file that is kept elsewhere: at a URL, or under a provider's file id."""

    file_uri: str
    mime_type: str | None = None


class InlineData(BasePart, frozen=True):
    """A file's bytes."""

    mime_type: str
    data: bytes


class ToolCall(BasePart, frozen=True):
    """A model's request to run a tool, which the client must answer."""

    name: str
    args: Any
    call_id: str | None = None
    """Pairs the call with its output. Providers may omit it or use it twice."""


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


class Action(BasePart, frozen=True):
    """Something done on the user's behalf, with the Anda principals that it concerns."""

    name: str
    payload: Any
    recipients: list[str] | None = None
    signature: bytes | None = None


class AnyPart(BasePart, frozen=True):
    """Provider JSON of no known kind, kept verbatim."""

    value: Any


class Resource(BasePart, frozen=True):
    """A file that the host keeps and resolves."""

    resource_id: str
    media_type: str


class Data(BasePart, frozen=True):
    """A value for the host to show, with the renderer registered for ``slot``."""

    slot: str
    value: Any


class Citation(BasePart, frozen=True):
    """A source for the text before it."""

    resource_id: str
    label: str
    uri: str
    """Empty where the source has none."""
    excerpt: str | None = None


ContentPart: TypeAlias = Text | Reasoning | FileData | InlineData | ToolCall | ToolOutput | Action | AnyPart
AssistantBlock: TypeAlias = Text | Resource | Data | Citation
Part: TypeAlias = ContentPart | Resource | Data | Citation


def output_parts(output: ToolOutput) -> list[Part] | None:
    """The parts of an output that holds media; ``None`` for one that is JSON."""
    value = output.output
    return value if type(value) is list and value and isinstance(value[0], BasePart) else None


def is_interim(part: Part) -> bool:
    """Whether ``part`` is an output that reports progress, so that its call still waits for the last one."""
    return type(part) is ToolOutput and part.extra is not None and INTERIM in part.extra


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


def is_text_file(part: Part) -> bool:
    return type(part) is InlineData and is_text_type(part.mime_type)


def readable(part: Part) -> str:
    """As `describe`, but with the content of a text file."""
    if isinstance(part, InlineData) and is_text_file(part):
        return f"[{part.mime_type} file]\n{part.data.decode('utf-8', 'replace')}"
    return describe(part)


def output_text(output: ToolOutput) -> str:
    """All of an output as text, with its media described."""
    parts = output_parts(output)
    return "\n".join(map(readable, parts)) if parts else as_text(output.output)


def flattened(parts: list[Part]) -> Iterator[Part]:
    """``parts``, with each output that holds media followed by what it holds."""
    for part in parts:
        yield part
        if type(part) is ToolOutput:
            yield from output_parts(part) or ()


def part_tokens(part: BasePart, count: Callable[[str], int] = text_tokens) -> int:
    """The tokens of ``part``, with its text counted by ``count``."""
    if type(part) is Text:
        return count(part.text)
    if type(part) is ToolCall:
        return CALL_OVERHEAD + count(part.name) + count(_json_text(part.args))
    if type(part) is ToolOutput:
        parts = output_parts(part)
        held = sum(part_tokens(inner, count) for inner in parts) if parts else count(_json_text(part.output))
        return CALL_OVERHEAD // 2 + held
    match part:
        case Reasoning():
            # Its text may be only a summary of what is encrypted in ``extra``, and the provider counts the latter.
            sealed = (value for value in (part.extra or {}).values() if isinstance(value, str))
            return max([count(part.text), *map(_hidden_tokens, sealed)])
        case FileData():
            return media_tokens(part.mime_type, None)
        case InlineData():
            return media_tokens(part.mime_type, part.data)
        case Action():
            return count(part.name) + count(_json_text(part.payload))
        case Resource():
            return count(part.resource_id) + count(part.media_type)
        case Data():
            return count(part.slot) + count(_json_text(part.value))
        case Citation():
            return count(part.label) + count(part.uri)
        case AnyPart():
            text = _json_text(part.value)
            return count(CIPHERTEXT.sub("", text)) + sum(map(_hidden_tokens, CIPHERTEXT.findall(text)))
    raise TypeError(f"{type(part).__name__} is not one of the eleven parts")


def _hidden_tokens(ciphertext: str) -> int:
    """Estimate the tokens of encrypted text: drop a header, decode the base64, and count 4.5 bytes a token."""
    return max(0, len(ciphertext) - 400) // 6


def _json_text(value: Any) -> str:
    try:
        return as_text(value)
    except TypeError:  # Constructors do not validate, so the value may not be in its JSON form yet.
        return as_text(plain(value, "The part")[0])
