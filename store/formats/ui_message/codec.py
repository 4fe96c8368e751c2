"""Reading and writing a list of ``UIMessage``s.

An assistant's holds a whole turn. Each of its steps is a message here, followed by one with that step's outputs.
"""

from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, role_of
from store.formats.extras import Json, objects, rest
from store.formats.rules import Rules
from store.formats.ui_message.parts import read_part
from store.formats.ui_message.tools import read_tool
from store.formats.ui_message.writing import MADE_UP_ID, NO_STEP, Writer
from store.model.json import is_strict
from store.model.message import LONGEST_ID, Message
from store.model.parts import Part


class UIMessageRules(Rules):
    takes_everything = True
    """The reader is a web page, so it also gets the reasoning, files and data that a provider would refuse."""
    sends_extra = False
    joins_replies = False


class UIMessageCodec(Codec):
    def read_message(self, data: Json) -> list[Message]:
        role, natives = role_of(data), objects(data.get("parts"))
        if role not in ("system", "user", "assistant"):
            raise InvalidMessage(f"its role is {role[:40]!r}, and must be system, user or assistant")
        if natives != data.get("parts") or not all(isinstance(native.get("type"), str) for native in natives):
            raise InvalidMessage("it must have a list of parts, each with a type")
        if any("toolInvocation" in native for native in natives):
            raise InvalidMessage("its tool parts are those of AI SDK 4, and only those of version 5 and later are read")
        first, *others = _steps(natives) if role == "assistant" else [Message(role, list(map(read_part, natives)))]
        return [replace(message, origin=self.name) for message in (_with_envelope(first, data), *others)]

    def write_message(self, message: Message) -> list[Any]:
        """A message cannot be spelled alone, so `write_request` does it."""
        return [message]

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        writer = Writer(self.name)
        for message in entries:
            writer.add(message)
        return {"messages": writer.taken()}

    def write_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "inputSchema": schema}


def _steps(natives: list[Json]) -> list[Message]:
    steps: list[tuple[list[Part], list[Part]]] = []
    for native in natives:
        begins_step = native == {"type": "step-start"}
        if begins_step or not steps:
            steps.append(([], []))
        said, outputs = steps[-1]
        if exchange := read_tool(native):
            said.append(exchange[0])
            outputs += [exchange[1]] if exchange[1] else []
        elif not begins_step:
            said.append(read_part(native))
    messages = []
    for said, outputs in steps or [([], [])]:
        messages += [Message("assistant", said), Message("tool", outputs)] if outputs else [Message("assistant", said)]
    if natives[:1] != [{"type": "step-start"}]:
        messages[0] = replace(messages[0], extra={NO_STEP: True})
    return messages


def _with_envelope(message: Message, data: Json) -> Message:
    """Copy the ``UIMessage``'s id and metadata to the message. By default, the SDK leaves a reply's id empty."""
    id, metadata = data.get("id"), data.get("metadata")
    typed: Json = {"metadata": metadata} if isinstance(metadata, dict) else {}
    is_fit = isinstance(id, str) and 0 < len(id) <= LONGEST_ID and "\0" not in id and is_strict(id)
    if is_fit and not MADE_UP_ID.fullmatch(str(id)):
        typed["id"] = id
    extra = (message.extra or {}) | rest(data, ("role", "parts", *typed)) | ({} if "id" in data else {"$omit": ["id"]})
    return replace(message, extra=extra or None, **typed)
