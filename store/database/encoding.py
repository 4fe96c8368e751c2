"""Messages, parts and names as the values of columns, and back."""

import hashlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from store.database.schema import MessageRecord, PartRecord
from store.formats.registry import outlasts_a_cut
from store.model.json import (
    LONG_ESCAPES,
    MAX_PART_BYTES,
    dumps,
    escaped_size,
    is_storable,
    is_strict,
    loads,
    strict,
    too_large,
    utf8_size,
)
from store.model.message import MESSAGE_OVERHEAD, TOTALS, Envelope, Message, Usage
from store.model.parts import (
    BYTES_KEYS,
    FIELDS,
    HOLDS_PARTS,
    PART_TYPES,
    Action,
    InlineData,
    LazyBytes,
    Part,
    ToolOutput,
    facts_of,
    is_text_file,
    output_parts,
    part_tokens,
    set_facts,
)
from store.model.validation import checked
from store.tokens.media import FileFacts

_LONGEST_LABEL = 128
_DIGEST_PREFIX = "sha256:"
_TEXTS_IN_DATA = "textsInData"
_LONG_TEXT = 2**20
_BLANKED = bytes.maketrans(LONG_ESCAPES, b" " * len(LONG_ESCAPES))
_encode = msgspec.json.Encoder().encode
decode_simple_part = msgspec.json.Decoder(Part).decode
"""For a part that has neither ``exact_json`` nor ``data``."""


def encode_text(text: str) -> str:
    """``text`` itself, or as a JSON string where a text column could not hold it."""
    return text if text.isidentifier() or (text[:1] != '"' and is_storable(text)) else dumps(within_limit(text))


def within_limit(value: Any) -> Any:
    """Refuses text that would pass the limit once it is written as JSON."""
    if type(value) is str and len(value) > _LONG_TEXT and escaped_size(value) > MAX_PART_BYTES:
        raise too_large("A title, a summary or a field of a message, with its control characters escaped,")
    return value


def decode_text(column: str) -> str:
    return loads(column) if column[:1] == '"' else column


def label(text: str) -> str:
    """A call id or a tool's name as it is indexed: itself, or its digest where an index could not hold it."""
    if len(text) <= _LONGEST_LABEL and is_storable(text) and not text.startswith(_DIGEST_PREFIX):
        return text
    return _DIGEST_PREFIX + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def encode_part(part: Part) -> tuple[str, str | None, list[bytes | InlineData] | None]:
    """``body``, which any SQL JSON function takes; ``exact_json``, if that changed something; its bytes and files."""
    held = output_parts(part) if type(part) is ToolOutput else None
    swells = _swells([part, *held] if held else [part])
    if not (swells or held or type(part) is InlineData or type(part) is Action) and (body := _simple_body(part)):
        return body, None, None
    blobs: list[bytes | InlineData] = []
    value = _to_json(part, blobs, texts_in_data=swells)
    exact = dumps(value)
    if swells:
        body = dumps(strict(_to_json(_blanked(part), [])))
    else:
        body = exact if is_strict(value) else dumps(strict(value))
    if "\\u0000" in body:
        body = body.replace("\\\\", "\0").replace("\\u0000", "\ufffd").replace("\0", "\\\\")
    return body, None if body == exact else exact, blobs


def _simple_body(part: Part) -> str | None:
    try:
        body = _encode(part).decode()
    except ValueError:
        return None
    # msgspec writes NaN as null, and PostgreSQL's JSON refuses NUL.
    return body if "\\u0000" not in body and ("null" not in body or is_strict(part)) else None


def _swells(parts: list[Part]) -> bool:
    """Whether their text is long, and escapes would make it half as large again, as they do to a binary file."""
    texts, length = [], 0
    for part in parts:
        for field in msgspec.structs.astuple(part):
            if type(field) is str:
                texts.append(field)
                length += len(field)
    return length > _LONG_TEXT and 2 * sum(map(escaped_size, texts)) > 3 * sum(map(utf8_size, texts))


def _blanked(part: Part) -> Part:
    """A stand-in whose text needs no long escapes, and still has its words for the search index."""
    changes: dict[str, Any] = {
        name: field.encode("utf-8", "replace").translate(_BLANKED).decode()
        for name, field in msgspec.structs.asdict(part).items()
        if type(field) is str
    }
    if type(part) is ToolOutput and (held := output_parts(part)):
        changes["output"] = list(map(_blanked, held))
    return msgspec.structs.replace(part, **changes)


def _to_json(part: Part, blobs: list[bytes | InlineData], *, texts_in_data: bool = False) -> dict[str, Any]:
    """Bytes go to ``blobs``, and their length stands in their place. With ``texts_in_data``, text goes there too."""
    value: dict[str, Any] = {"type": type(part).__name__}
    for name, key, required in FIELDS[type(part)]:
        field = getattr(part, name)
        if texts_in_data and type(field) is str:
            value.setdefault(_TEXTS_IN_DATA, []).append(key)
            field = field.encode("utf-8", "surrogatepass")
        if type(part) is InlineData and name == "data":
            blobs.append(part)
            field = len(part.data)
        elif type(field) is bytes:
            blobs.append(field)
            field = len(field)
        if required or field is not None:
            value[key] = field
    if type(part) is ToolOutput and (held := output_parts(part)):
        value["output"] = [_to_json(inner, blobs, texts_in_data=texts_in_data) for inner in held]
        value[HOLDS_PARTS] = True
    return value


_Fill = Callable[[InlineData], Part]


def decode_part(body: str, exact_json: str | None, data: bytes | None, fill: _Fill | None = None) -> Part:
    """Raises one of `DECODING_ERRORS` for a damaged row.

    ``fill`` gives each file its bytes. Without it they are in ``data``, as formats 1.0 and 2.0 stored them.
    """
    if data is None and exact_json is None:
        part: Part = decode_simple_part(body)
        return part
    return _from_json(loads(exact_json or body), io.BytesIO(data or b""), fill)


DECODING_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def _from_json(value: dict[str, Any], blobs: io.BytesIO, fill: _Fill | None) -> Part:
    kind = PART_TYPES[value["type"]]
    texts, bytes_key = value.get(_TEXTS_IN_DATA, ()), BYTES_KEYS.get(value["type"])
    fields: dict[str, Any] = {}
    for name, key, _ in FIELDS[kind]:
        if key in texts:
            fields[name] = _read(blobs, value[key]).decode("utf-8", "surrogatepass")
        elif key == bytes_key and kind is InlineData and fill:
            fields[name] = b""
        elif key in value:
            fields[name] = _read(blobs, value[key]) if key == bytes_key else value[key]
    if value.get(HOLDS_PARTS):
        fields["output"] = [_from_json(inner, blobs, fill) for inner in value["output"]]
    part = kind(**fields)
    return fill(part) if fill and type(part) is InlineData else part


def _read(blobs: io.BytesIO, length: int) -> bytes:
    data = blobs.read(length)
    if len(data) != length:
        raise ValueError("the bytes are cut short")
    return data


_IN_COLUMNS = ("origin",)
_ENVELOPE_FIELDS = {field.name: field for field in msgspec.structs.fields(Envelope) if field.name not in _IN_COLUMNS}
_values = attrgetter(*_ENVELOPE_FIELDS)
_DEFAULTS = _values(Envelope())
_totals = attrgetter(*TOTALS)


def encode_envelope(message: Message) -> str | None:
    """Fields at their defaults are left out, so a new field leaves the digests of older messages as they were."""
    if (values := _values(message)) == _DEFAULTS:
        return None
    return dumps(
        {
            name: _counts(value) if name == "usage" else within_limit(value)
            for name, value, default in zip(_ENVELOPE_FIELDS, values, _DEFAULTS, strict=True)
            if value != default
        }
    )


def _counts(usage: Usage) -> dict[str, int]:
    return {name: count for name, count in msgspec.structs.asdict(usage).items() if count or name in TOTALS}


def decode_message(role: str, origin: str | None, envelope: str | None, content: list[Part]) -> Message:
    if role[:1] == '"' or (origin and origin[0] == '"'):
        role, origin = decode_text(role), origin and decode_text(origin)
    if envelope is None:
        return Message(role, content, origin=origin)
    fields: dict[str, Any] = loads(envelope)
    if "usage" in fields:
        fields["usage"] = Usage(**fields["usage"])
    return Message(role, content, origin=origin, **fields)


class NewFile(NamedTuple):
    """Bytes on their way to the table of files."""

    data: bytes | LazyBytes
    sha256: bytes
    facts: str | None = None
    """What they are. That is found once, on append, so that no reader has to open them again."""

    @classmethod
    def of(cls, data: bytes, facts: str | None = None) -> "NewFile":
        return cls(data, hashlib.sha256(data).digest(), facts)


def file_of(part: InlineData) -> NewFile:
    return NewFile.of(bytes(part.data), None if is_text_file(part) else msgspec.json.encode(facts_of(part)).decode())


_decode_facts = msgspec.json.Decoder(FileFacts).decode


def recall_facts(file: InlineData, stored: str | None) -> None:
    if stored is not None:
        with suppress(ValueError):  # Without them, the file is only opened again.
            set_facts(file, _decode_facts(stored))


_NONCE_BYTES = 6


def new_mark() -> int:
    """Any number that a 64-bit column holds. It comes from the OS, so neither a fork nor a seed can repeat it."""
    return int.from_bytes(os.urandom(8), signed=True)


def new_nonce() -> int:
    return int.from_bytes(os.urandom(_NONCE_BYTES))


MOST_USAGE = 2**40  # So that a sum in SQL cannot overflow. The envelope keeps the number as it was given.


class Encoded(msgspec.Struct, gc=False):
    """A checked message, encoded and counted before any lock is taken. Its records still lack their place."""

    message: Message
    record: MessageRecord
    parts: list[PartRecord]
    size: int
    is_simple: bool
    """Whether any JSON parser takes the message, and the ``body`` of each part is all of that part."""
    time: int | None = None
    """When it was written, if that was not now."""
    blobs: dict[int, list[bytes | NewFile]] | None = None
    """By the index of each part that has files: those, among the bytes of its ``data``."""

    def files(self) -> Iterator[tuple[PartRecord, list[NewFile]]]:
        for index, blobs in (self.blobs or {}).items():
            yield self.parts[index], [blob for blob in blobs if isinstance(blob, NewFile)]


def is_simple(message: Message) -> bool:
    """`Encoded.is_simple`, for a message that is not encoded."""
    return is_strict(message) and all(encode_part(part)[2] is None for part in message.content)


def encoded_messages(conversation_id: str, messages: Iterable[Message], *, first: int = 0) -> list[Encoded]:
    """Check and encode them. Errors number them from ``first``."""
    return [encoded(conversation_id, checked(message, number)) for number, message in enumerate(messages, first)]


def encoded(conversation_id: str, message: Message) -> Encoded:
    envelope = encode_envelope(message)
    parts, tokens, size = [], MESSAGE_OVERHEAD, len(envelope or "")
    role, origin = encode_text(message.role), message.origin and encode_text(message.origin)
    is_simple = role is message.role and origin is message.origin
    is_simple = is_simple and (envelope is None or is_strict(msgspec.structs.replace(message, content=[])))
    with_files: dict[int, list[bytes | NewFile]] = {}
    for index, part in enumerate(message.content):
        body, exact, blobs = encode_part(part)
        cost = part_tokens(part)
        parts.append(
            PartRecord(
                conversation_id=conversation_id,
                part_index=index,
                tokens=cost,
                type=type(part).__name__,
                body=body,
                exact_json=exact,
                data=None if blobs is None else b"".join([blob for blob in blobs if isinstance(blob, bytes)]),
            )
        )
        tokens += cost
        size += len(body)
        if blobs is not None:
            size += sum(len(blob if isinstance(blob, bytes) else blob.data) for blob in blobs) + len(exact or "")
            is_simple = False
            if InlineData in map(type, blobs):
                with_files[index] = [blob if isinstance(blob, bytes) else file_of(blob) for blob in blobs]
    record = MessageRecord(
        conversation_id=conversation_id, role=role, tokens=tokens, nonce=new_nonce(), origin=origin, envelope=envelope
    )
    record.pinned = outlasts_a_cut(message)
    if envelope is not None:
        record.id = message.id
        record.model = message.model and encode_text(message.model)
        if message.usage is not None:
            counts = (min(count, MOST_USAGE) for count in _totals(message.usage))
            record.input_tokens, record.output_tokens, record.cache_read_tokens, record.cache_write_tokens = counts
    return Encoded(message, record, parts, size, is_simple, blobs=with_files or None)


def _digested_envelope(encoded: Encoded) -> str | None:
    """Without what only the bill needs. Format 2.0 did not read that from a response, and its keys must still match."""
    message = encoded.message
    if not (message.usage or message.response_id or message.other_usage):
        return encoded.record.envelope
    usage = message.usage and Usage(*_totals(message.usage))
    return encode_envelope(msgspec.structs.replace(message, usage=usage, response_id=None, other_usage=None))


def digest(messages: list[Encoded]) -> str:
    """Tells whether an append under a used key has the same messages."""
    hashed = hashlib.sha256()
    for message in messages:
        hashed.update(msgspec.json.encode([message.record.role, message.record.origin, _digested_envelope(message)]))
        for part in message.parts:
            hashed.update((part.exact_json or part.body).encode())
            for blob in (message.blobs or {}).get(part.part_index) or [part.data or b""]:
                hashed.update(bytes(blob.data) if isinstance(blob, NewFile) else blob)
    return hashed.hexdigest()
