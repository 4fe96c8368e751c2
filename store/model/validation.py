"""The gate for messages: msgspec's constructors check nothing, so everything is checked here."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, get_args, get_origin

import msgspec

from store.errors import InvalidMessage
from store.model.json import MAX_PART_BYTES, as_text, flat_copy, is_strict, plain, too_large, utf8_size
from store.model.message import LONGEST_ID, Envelope, Message, Usage
from store.model.parts import BasePart, Part, Text, ToolCall, ToolOutput, principal, replace_part

_Check = Callable[[Any, str], tuple[Any, int]]
# Most messages have only a role and an origin, and are checked in one comparison.
_other_fields = attrgetter(*(name for name in Envelope.__struct_fields__ if name != "origin"))
_NO_OTHER_FIELDS = _other_fields(Envelope())
_SURELY_SMALL = MAX_PART_BYTES // 64


def checked(message: Message, number: int) -> Message:
    """Return ``message`` with every value in its JSON form. Errors call it message ``number``."""
    try:
        if type(message.content) is not list:
            raise _wrong("content", message.content, "text or a list of parts")
        content: list[Any] = list(map(_usual, message.content))
        if not all(content):
            content = [_part(part, "content", index) for index, part in enumerate(message.content)]
        if _other_fields(message) == _NO_OTHER_FIELDS and _are_texts(message.role, message.origin):
            return msgspec.structs.replace(message, content=content)
        return msgspec.structs.replace(message, content=content, **_changes(message, ""))
    except ValueError as error:
        error.args = (f"Message {number}: {error}",)
        raise


def checked_messages(messages: Iterable[Message] | Message) -> list[Message]:
    given: list[Any] = [messages] if isinstance(messages, (Message, str, dict)) else list(messages)
    for number, message in enumerate(given):
        if not isinstance(message, Message):
            raise InvalidMessage(
                f"Message {number} is of type {type(message).__name__}, not a Message. formats.read() makes those."
            )
    return [checked(message, number) for number, message in enumerate(given)]


def _are_texts(text: Any, optional: Any = None) -> bool:
    return (
        type(text) is str
        and len(text) < _SURELY_SMALL
        and (optional is None or (type(optional) is str and len(optional) < _SURELY_SMALL))
    )


def _usual(part: Any) -> Part | None:
    """A short cut for the commonest parts. ``None`` sends a part the long way, which also finds what is wrong."""
    kind = type(part)
    if kind is Text:
        return part if part.extra is None and _are_texts(part.text) else None
    if (kind is not ToolCall and kind is not ToolOutput) or not _are_texts(part.name, part.call_id):
        return None
    extra = part.extra
    if extra is not None and (extra := flat_copy(extra)) is None:
        return None
    if kind is ToolCall:
        args = flat_copy(part.args)
        return None if args is None else ToolCall(part.name, args, part.call_id, extra=extra)
    if part.is_error is None and part.remote_id is None and _are_texts(part.output):
        return part if extra is None else ToolOutput(part.name, part.output, None, part.call_id, extra=extra)
    return None


def _part(part: Any, holder: str, index: int) -> Part:
    if (usual := _usual(part)) is not None:
        return usual
    where = f"{holder}[{index}]"
    if isinstance(part, str):
        part = Text(part)
    if type(part) not in _CHECKS or not isinstance(part, Part):
        raise _wrong(where, part, "a part; to_part() makes one")
    changes = _changes(part, where + ".")
    return replace_part(part, **changes) if changes else part


def _changes(struct: msgspec.Struct, prefix: str) -> dict[str, Any]:
    changes, total = {}, 0
    for name, optional, check in _CHECKS[type(struct)]:
        value = getattr(struct, name)
        if value is None and optional:
            continue
        form, size = check(value, prefix + name)
        total += size
        if total > MAX_PART_BYTES:
            raise too_large(prefix + name)
        if form is not value:
            changes[name] = form
    return changes


def _wrong(where: str, value: Any, wanted: str) -> InvalidMessage:
    return InvalidMessage(f"{where} is of type {type(value).__name__}, and must be {wanted}.")


def _text(value: Any, where: str) -> tuple[str, int]:
    if not isinstance(value, str):
        raise _wrong(where, value, "text")
    return str.__str__(value), utf8_size(value)


def _id(value: Any, where: str) -> tuple[str, int]:
    id, size = _text(value, where)
    if not 0 < len(id) <= LONGEST_ID or "\0" in id or not is_strict(id):
        raise InvalidMessage(f"{where} must have 1 to {LONGEST_ID} characters, and neither NUL nor half a character.")
    return id, size


def _bytes(value: Any, where: str) -> tuple[bytes, int]:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise _wrong(where, value, "bytes")
    if len(value) > MAX_PART_BYTES:
        raise too_large(where)
    return bytes(value), len(value)


def _flag(value: Any, where: str) -> tuple[bool, int]:
    if type(value) is not bool:
        raise _wrong(where, value, "True or False")
    return value, 0


def _count(value: Any, where: str) -> tuple[int, int]:
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidMessage(f"{where} must be a whole number, not negative, that fits in 64 bits.")
    return value, 0


def _object(value: Any, where: str) -> tuple[dict[str, Any], int]:
    form, size = plain(value, where)
    if type(form) is not dict:
        raise _wrong(where, value, "a dict")
    return form, size


def _usage(value: Any, where: str) -> tuple[Usage, int]:
    if type(value) is not Usage:
        raise _wrong(where, value, "a Usage")
    if not all(type(count) is int and 0 <= count < 2**64 for count in msgspec.structs.astuple(value)):
        _changes(value, where + ".")  # It names the count that is wrong.
    return value, 0


def _principal(value: Any, where: str) -> tuple[str, int]:
    try:
        return principal(value), 0
    except ValueError:
        raise InvalidMessage(f"{where} must be an Anda principal, such as '2vxsx-fae'.") from None


def _principals(value: Any, where: str) -> tuple[list[str], int]:
    if not isinstance(value, (list, tuple)):
        raise _wrong(where, value, "a list of principals")
    return [_principal(item, f"{where}[{index}]")[0] for index, item in enumerate(value)], 64 * len(value)


def _output(value: Any, where: str) -> tuple[Any, int]:
    items = [value] if isinstance(value, BasePart) else value
    if not isinstance(items, (list, tuple)) or len(items) > MAX_PART_BYTES // 2:
        return plain(value, where)
    if not any(isinstance(item, BasePart) for item in items):
        return plain(value, where)
    parts, total = [], 0
    for index, item in enumerate(items):
        if isinstance(item, ToolOutput):
            raise InvalidMessage(f"{where}[{index}] is an output inside an output. Give its content instead.")
        part = _part(item if isinstance(item, BasePart) else as_text(plain(item, where)[0]), where, index)
        parts.append(part)
        total += sum(
            len(field) if type(field) is bytes else plain(field, where)[1] for field in msgspec.structs.astuple(part)
        )
        if total > MAX_PART_BYTES:
            raise too_large(where)
    return parts, total


_BY_NAME: dict[str, _Check] = {"id": _id, "output": _output, "remote_id": _principal, "recipients": _principals}
_BY_TYPE: dict[Any, _Check] = {
    str: _text, bytes: _bytes, bool: _flag, int: _count, dict: _object, Usage: _usage, Any: plain,
}  # fmt: skip


def _check_for(field: msgspec.structs.FieldInfo) -> tuple[str, bool, _Check]:
    optional = type(None) in get_args(field.type)
    kind = get_args(field.type)[0] if optional else field.type
    return field.name, optional, _BY_NAME.get(field.name) or _BY_TYPE[get_origin(kind) or kind]


_CHECKS: dict[type, list[tuple[str, bool, _Check]]] = {
    kind: [_check_for(field) for field in msgspec.structs.fields(kind) if field.name != "content"]
    for kind in (*get_args(Part), Message, Usage)
}
