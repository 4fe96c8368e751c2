"""Anda's JSON, which is also our own: it carries every field of every part."""

from contextlib import suppress
from typing import Any

import msgspec

from store.errors import InvalidMessage
from store.formats.codec import Codec, role_of
from store.formats.rules import Rules
from store.model.json import Json, copied
from store.model.message import Message
from store.model.parts import Part, part_from_json, part_to_json, principal

_ENVELOPE = {
    field.encode_name: field for field in msgspec.structs.fields(Message) if field.name not in ("role", "content")
}
# A message with one of these keys is in another format. Reading it as Anda's would silently drop its calls.
_NOT_ANDA = ("tool_calls", "tool_call_id", "function_call", "parts")


class AndaRules(Rules):
    takes_everything = True
    needs_ids = False
    sends_extra = False
    joins_replies = False


class AndaCodec(Codec):
    def read_message(self, data: Json) -> list[Message]:
        role, content = role_of(data), data.get("content")
        for key in _NOT_ANDA:
            if data.get(key) and (key != "tool_call_id" or role == "tool"):
                raise InvalidMessage(f"its key {key!r} belongs to a provider's format")
        if content is not None and not isinstance(content, (str, list)):
            raise InvalidMessage("its content must be text or a list of parts")
        envelope = {}
        for key, field in _ENVELOPE.items():
            if (value := data.get(key)) is not None:
                try:
                    envelope[field.name] = msgspec.convert(value, field.type)
                except msgspec.ValidationError:
                    raise InvalidMessage(f"its {key} is of the wrong type") from None
        if not 0 <= envelope.get("timestamp", 0) < 2**64:
            raise InvalidMessage("its timestamp must be Unix milliseconds")
        with suppress(KeyError, ValueError):  # Any text will do, but a principal is spelled as Anda spells it.
            envelope["user"] = principal(envelope["user"])
        parts = [content] if isinstance(content, str) else content or []
        return [Message(role, [part if isinstance(part, Part) else part_from_json(part) for part in parts], **envelope)]

    def write_message(self, message: Message) -> list[Any]:
        entry: Json = {"role": message.role, "content": [part_to_json(part) for part in message.content]}
        for key, field in _ENVELOPE.items():
            if (value := getattr(message, field.name)) != field.default:
                entry[key] = msgspec.to_builtins(value) if isinstance(value, msgspec.Struct) else copied(value)
        return [entry]
