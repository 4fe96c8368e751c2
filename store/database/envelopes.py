"""A message's fields, but for its content, as column values and back. They follow the fields of `Envelope`."""

from operator import attrgetter
from typing import Any, get_args

import msgspec

from store.database.codec import decode_text, within_limit
from store.model.json import dumps, loads
from store.model.message import Envelope, Message
from store.model.parts import Part

_IN_COLUMNS = ("origin",)
_FIELDS = {field.name: field for field in msgspec.structs.fields(Envelope) if field.name not in _IN_COLUMNS}
_STRUCTS = {
    name: kind
    for name, field in _FIELDS.items()
    for kind in get_args(field.type)
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct)
}
_values = attrgetter(*_FIELDS)
_DEFAULTS = _values(Envelope())


def encode_envelope(message: Message) -> str | None:
    """Fields at their defaults are left out, so a new field leaves the digests of older messages as they were."""
    if (values := _values(message)) == _DEFAULTS:
        return None
    return dumps(
        {
            name: msgspec.structs.asdict(value) if name in _STRUCTS else within_limit(value)
            for name, value, default in zip(_FIELDS, values, _DEFAULTS, strict=True)
            if value != default
        }
    )


def decode_message(role: str, origin: str | None, envelope: str | None, content: list[Part]) -> Message:
    """Fields that a later release has added are passed over."""
    if role[:1] == '"' or (origin and origin[0] == '"'):
        role, origin = decode_text(role), origin and decode_text(origin)
    if envelope is None:
        return Message(role, content, origin=origin)
    fields: dict[str, Any] = {name: value for name, value in loads(envelope).items() if name in _FIELDS}
    for name in _STRUCTS.keys() & fields.keys():
        fields[name] = _STRUCTS[name](*(fields[name][inner] for inner in _STRUCTS[name].__struct_fields__))
    return Message(role, content, origin=origin, **fields)
