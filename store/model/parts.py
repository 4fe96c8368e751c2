"""The eleven kinds of content that a message can hold, and their JSON."""

import base64
import dataclasses
import operator
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, get_args

import msgspec

from store.model.json import as_text, copied, dumps, plain
from store.tokens import text_tokens
from store.tokens.media import FileFacts, MediaRates, inspect_file, media_tokens

CALL_OVERHEAD = 8
"""What a provider adds around a call, with its id. An output costs half as much."""

INTERIM = "$interim"
"""The note on an output that only reports progress."""
SKIPS = "$skips"
"""How many of the open calls that an output could answer come before its own."""
_FAILURE = re.compile(r"(?:\s|\x1b\[[0-9;]*m)*(Error(?!-?\w)|Traceback(?! \w))")  # Colour codes can come first.

CIPHERTEXT = re.compile(r'(?<=")[\w+/=-]{200,}+(?=")', re.ASCII)
"""In JSON text, a string that is long enough to be encrypted content."""
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")
_USUAL_RATES = MediaRates()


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


class InlineData(BasePart, frozen=True, dict=True):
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
File: TypeAlias = FileData | InlineData
S = TypeVar("S", bound=msgspec.Struct)


@dataclasses.dataclass(frozen=True, slots=True)
class LazyBytes:
    """Stands for a stored file's bytes inside the store, until ``bytes()`` reads them. No caller ever gets one."""

    digest: str
    length: int
    read: Callable[[str], bytes] = dataclasses.field(compare=False)
    """From the digest."""

    def __len__(self) -> int:
        return self.length

    def __bytes__(self) -> bytes:
        return self.read(self.digest)


class _SharedFacts:
    """Holds the facts of a file's bytes, for a part and for the copies that `replace_part` makes of it."""

    facts: FileFacts | None = None


def _shared_facts(file: InlineData) -> _SharedFacts:
    """It is no field of the part, so encoding, comparing and printing the part pass over it."""
    shared: _SharedFacts = vars(file).setdefault("_shared_facts", _SharedFacts())
    return shared


def facts_of(file: File) -> FileFacts:
    """What the file's bytes are. They are parsed on first use, unless `set_facts` has given the stored answer."""
    if isinstance(file, FileData):
        return FileFacts()
    shared = _shared_facts(file)
    if shared.facts is None:
        shared.facts = inspect_file(bytes(file.data))
    return shared.facts


def set_facts(file: InlineData, facts: FileFacts) -> None:
    _shared_facts(file).facts = facts


def replace_part(part: S, **changes: Any) -> S:
    """msgspec's ``replace`` for a part that may be a file, which keeps its facts if it keeps its bytes."""
    new = msgspec.structs.replace(part, **changes)
    if isinstance(part, InlineData) and "data" not in changes:
        vars(new)["_shared_facts"] = _shared_facts(part)
    return new


def with_bytes(part: Part) -> Part:
    """``part``, with each `LazyBytes` in it read."""
    if type(part) is ToolOutput and (held := output_parts(part)):
        return msgspec.structs.replace(part, output=list(map(with_bytes, held)))
    if type(part) is not InlineData or type(part.data) is bytes:
        return part
    file = msgspec.structs.replace(part, data=bytes(part.data))
    vars(file)["_shared_facts"] = _shared_facts(part)
    return file


def output_parts(output: ToolOutput) -> list[Part] | None:
    """The parts of an output that holds media; ``None`` for one that is JSON."""
    value = output.output
    return value if type(value) is list and value and isinstance(value[0], BasePart) else None


def is_interim(part: Part) -> bool:
    """Whether ``part`` is an output that reports progress, so that its call still waits for the last one."""
    return type(part) is ToolOutput and part.extra is not None and INTERIM in part.extra


def skips_of(output: ToolOutput) -> int:
    skips = output.extra.get(SKIPS) if output.extra else None
    return skips if type(skips) is int and 0 < skips < 2**31 else 0


def judged_text(output: ToolOutput) -> str:
    """The text that may show a failure. Where a provider wants an object, a tool's text is wrapped in one."""
    value = output.output
    if type(value) is dict and len(value) == 1:
        [value] = value.values()
    elif (parts := output_parts(output)) and type(parts[0]) is Text:
        value = parts[0].text
    return value if type(value) is str else ""


def reads_as_failure(output: ToolOutput) -> bool:
    """The verdict on an output that has no flag and no mark."""
    return _FAILURE.match(judged_text(output), 0, 1000) is not None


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
    return type(part) is InlineData and (part.mime_type or "").lower().startswith(_TEXT_TYPES)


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


def each_part(change: Callable[[Part], Part], parts: list[Part]) -> list[Part]:
    """Each passed through ``change``, or for an output with media each that it holds. The same list if none changes."""
    changed: list[Part] = []
    for part in parts:
        if type(part) is ToolOutput and (held := output_parts(part)):
            changed.append(part if (new := each_part(change, held)) is held else replace_part(part, output=new))
        else:
            changed.append(change(part))
    return parts if all(map(operator.is_, changed, parts)) else changed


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
        case InlineData() if is_text_file(part):
            return text_tokens(part.data.decode("utf-8", "replace"))
        case FileData() | InlineData():
            return media_tokens(part.mime_type, facts_of(part), _USUAL_RATES)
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


# A part's JSON is Anda's own for the kinds that Anda has, with added keys that Anda passes over.

PART_TYPES: dict[str, type[Part]] = {kind.__name__: kind for kind in get_args(Part)}
FIELDS = {
    kind: [
        (field.name, field.encode_name, field.required)
        for field in sorted(msgspec.structs.fields(kind), key=lambda field: field.name == "extra")
    ]
    for kind in PART_TYPES.values()
}
BYTES_KEYS = {"InlineData": "data", "Action": "signature"}
# Tells a list of parts from a tool's JSON that happens to look like one.
HOLDS_PARTS = "outputIsParts"


def part_to_json(part: Part) -> Any:
    # Write an AnyPart as its bare value, unless that would lose its ``extra`` or be read back as a typed part.
    if isinstance(part, AnyPart) and part.extra is None and _typed(part.value) is None:
        return copied(part.value)
    data: dict[str, Any] = {"type": type(part).__name__}
    for name, key, required in FIELDS[type(part)]:
        value = getattr(part, name)
        if required or value is not None:
            data[key] = "b64:" + base64.urlsafe_b64encode(value).decode() if type(value) is bytes else copied(value)
    if isinstance(part, ToolOutput) and (parts := output_parts(part)):
        data["output"] = [part_to_json(inner) for inner in parts]
        data[HOLDS_PARTS] = True
    return data


def part_from_json(value: Any) -> Part:
    """Never fails: what is no valid typed part is an `AnyPart`."""
    part = _typed(value)
    return AnyPart(value) if part is None else part


def _typed(value: Any) -> Part | None:
    if isinstance(value, str):
        return Text(value)
    tag = value.get("type") if isinstance(value, dict) else None
    if not isinstance(tag, str) or tag not in PART_TYPES:
        return None
    kind = PART_TYPES[tag]
    fields = {key: value[key] for _, key, _ in FIELDS[kind] if key in value}
    if not isinstance(fields.get("extra"), dict):
        fields.pop("extra", None)
    try:
        if (key := BYTES_KEYS.get(tag)) and fields.get(key) is not None:
            fields[key] = read_bytes(fields[key])
        part = msgspec.convert(fields, kind)
        if isinstance(part, ToolOutput):
            if value.get(HOLDS_PARTS) is True and isinstance(part.output, list):
                part = msgspec.structs.replace(part, output=[part_from_json(inner) for inner in part.output])
            if part.remote_id is not None:
                part = msgspec.structs.replace(part, remote_id=principal(part.remote_id))
        elif isinstance(part, Action) and part.recipients:
            part = msgspec.structs.replace(part, recipients=[principal(text) for text in part.recipients])
        elif isinstance(part, InlineData):
            part = msgspec.structs.replace(part, data=bytes(part.data))
    except ValueError:
        return None
    return part


def from_base64(letters: str) -> bytes:
    """In either alphabet, padded or not. Given ``altchars``, later Pythons would drop the letters of the other."""
    return base64.b64decode(letters.replace("-", "+").replace("_", "/") + "=" * (-len(letters) % 4))


def read_bytes(value: Any) -> bytes:
    """Bytes in any spelling that Anda accepts. Raises ``ValueError`` for the rest."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list) and all(type(item) is int for item in value):
        return bytes(value)
    if not isinstance(value, str):
        raise ValueError("not bytes")
    letters = value.removeprefix("b64:").rstrip("=")
    alphabet = b"-_" if "-" in letters or "_" in letters else b"+/"
    data = from_base64(letters)
    # Decoders forgive mixed alphabets, white space and spare bits, and Anda does not.
    if base64.b64encode(data, alphabet).decode().rstrip("=") != letters:
        raise ValueError("not base64")
    return data


def principal(text: object) -> str:
    """Return ``text`` in lower case. Raises ``ValueError`` if it is no principal."""
    if not isinstance(text, str) or not text.isascii() or len(text) > 63:
        raise ValueError("not a principal")
    letters = text.replace("-", "").upper()
    body = base64.b32decode(letters + "=" * (-len(letters) % 8))[4:]
    written = base64.b32encode(zlib.crc32(body).to_bytes(4) + body).decode().rstrip("=").lower()
    if "-".join(written[at : at + 5] for at in range(0, len(written), 5)) != text.lower():
        raise ValueError("not a principal")
    return text.lower()
