"""The Vercel AI SDK's ``UIMessage``, which is what a chat page holds.

An assistant's holds a whole turn. Each of its steps is a message here, followed by one with that step's outputs.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.codec import Codec, role_of
from store.formats.content import as_object, read_url, write_url
from store.formats.extras import as_read, is_compaction, leftover, lossless, note, noted, rest, restored, without
from store.formats.rules import Rules
from store.formats.translation import compaction_as_text, words_in
from store.model.json import Json, copied, dumps, field, is_strict, objects, text_or_none
from store.model.message import LONGEST_ID, Message
from store.model.parts import (
    INTERIM,
    AnyPart,
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolOutput,
    describe,
    is_interim,
    output_parts,
    output_text,
)
from store.model.steps import OpenCall, Pairing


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

    def copied_entries(self, entries: list[Any]) -> list[Any]:
        return list(entries)

    def write_request(self, apart: list[Message], entries: list[Any]) -> Json:
        writer = UIMessageWriter(self.name)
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
        parts, outputs = steps[-1]
        if exchange := read_tool(native):
            parts.append(exchange[0])
            outputs += [exchange[1]] if exchange[1] else []
        elif not begins_step:
            parts.append(read_part(native))
    messages = []
    for parts, outputs in steps or [([], [])]:
        messages.append(Message("assistant", parts))
        messages += [Message("tool", outputs)] if outputs else []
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


NO_STEP = "$no_step"
MADE_UP_ID = re.compile(r"unnamed-[0-9a-f]{16}")
_NOT_RUN = "This call was not run."


class UIMessageWriter:
    """Takes a conversation's messages in order."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._written: list[Json] = []
        self._pairing = Pairing()
        self._open: dict[OpenCall, tuple[ToolCall, Json, str | None]] = {}
        self._uses: dict[str, int] = {}
        self._last: Message | None = None
        self._count = self._reply = 0
        self._has_begun = False

    def add(self, message: Message, id: str | None = None, statuses: Mapping[int, str] | None = None) -> None:
        """``id`` serves if the message has none. ``statuses`` are those of its calls, by their index."""
        if not self._has_begun and message.role != "system":
            self._has_begun = True
            if summary := compaction_as_text(message):  # The messages that it stands for are not here.
                self.add(summary)
        is_own, is_reply = message.origin == self._origin, message.role == "assistant"
        last, self._last, self._count = self._last, message, self._count + 1
        # Some formats make several messages of one reply, and only the last of those says why it stopped.
        continues = last is not None and last.role == "assistant" and last.stop_reason is None
        if is_reply and not continues:
            self._reply = self._count
        parts: list[Json] = []
        orphans: list[Json] = []
        for index, part in enumerate(message.content):
            if type(part) is ToolCall and is_reply:
                parts.append(self._call(part, index, (statuses or {}).get(index), is_own=is_own))
            elif type(part) is ToolOutput:
                (parts if is_reply else orphans).extend(self._answer(part))
            else:
                parts += write_part(part, message.role, is_own=is_own)
        if orphans:
            self._join(Message("assistant", message.content), id, orphans, begins_step=True)
            id = None
        if is_reply and (parts or is_own):
            self._join(message, id, parts, begins_step=not note(message, NO_STEP) if is_own else not continues)
        elif parts or (is_own and not message.content):
            self._begin(message, id, parts)

    def taken(self) -> list[Json]:
        """Hand over the messages written so far.

        Later outputs will not find their calls, but a later reply may still be joined to the last message.
        """
        written, self._pairing, self._open = self._written, Pairing(), {}
        self._written = written[-1:]
        return written

    def _join(self, message: Message, id: str | None, parts: list[Json], *, begins_step: bool) -> None:
        is_named = message.id is not None or (message.origin == self._origin and _has_id_in_extra(message))
        if is_named or not self._written or self._written[-1]["role"] != "assistant":
            begins_step = begins_step or message.origin != self._origin
            self._begin(message, id, [{"type": "step-start"}] * begins_step + parts)
            return
        whole = self._written[-1]
        whole["parts"] += [{"type": "step-start"}] * begins_step + parts
        if message.metadata and isinstance(whole.setdefault("metadata", {}), dict):
            whole["metadata"] |= copied(message.metadata)

    def _begin(self, message: Message, id: str | None, parts: list[Json]) -> None:
        extra = message.extra if message.origin == self._origin else None
        whole: Json = {"role": message.role if message.role in ("system", "assistant") else "user", "parts": parts}
        if message.metadata is not None:
            whole["metadata"] = copied(message.metadata)
        if message.id or not (extra and _has_id_in_extra(message)):
            gist = [message.role, *map(describe, message.content)]
            whole = {"id": message.id or id or self._made_up("unnamed-", dumps(gist)), **whole}
        self._written.append(restored(whole, extra))

    def _call(self, call: ToolCall, index: int, status: str | None, *, is_own: bool) -> Json:
        place = OpenCall(self._count, index, self._reply, call.call_id, call.name)
        self._pairing.open(place)
        if not is_own or call.call_id is None:
            id = call.call_id
            if not id or id in self._uses:  # A page finds a call by its id.
                id = self._made_up("call_", dumps([id, call.name, call.args]))
            call = ToolCall(call.name or "unknown", as_object(call.args), id)
        self._uses.setdefault(call.call_id or "", 0)
        if status == "waiting" and not note(call, "approval"):
            call = noted(call, {"approval": {"id": call.call_id}})
        part = write_tool(call, ToolOutput(call.name, _NOT_RUN, is_error=True) if status == "void" else None)
        self._open[place] = call, part, status
        return part

    def _answer(self, output: ToolOutput) -> list[Json]:
        """Puts ``output`` into the part of its call. One that has no call gets a part of its own, which is returned."""
        place = self._pairing.answer(output.call_id, output.name, not is_interim(output))
        if place is None:
            id = self._made_up("call_", dumps([output.call_id, output.name]))
            return [write_tool(ToolCall(output.name or "unknown", {}, id), replace(output, extra=None))]
        call, part, status = self._open[place]
        part.clear()
        part |= write_tool(call, replace(output, is_error=True) if status == "error" else output)
        return []

    def _made_up(self, prefix: str, seed: str) -> str:
        """Make up an id that stays the same as the conversation grows, so that a page need not redraw the message."""
        id = prefix + hashlib.sha256(seed.encode()).hexdigest()[:16]
        self._uses[id] = uses = self._uses.get(id, 0) + 1
        return id if uses == 1 else self._made_up(prefix, f"{id}:{uses}")


def _has_id_in_extra(message: Message) -> bool:
    """Whether it began a ``UIMessage`` whose id is missing or cannot be a message's."""
    return "id" in (message.extra or {}) or note(message, "$omit") == ["id"]


# The parts that are not a tool's.


def read_part(native: Json) -> Part:
    part: Part | None = None
    match native:
        case {"type": "text", "text": str(text)}:
            part = Text(text)
        case {"type": "reasoning", "text": str(text)}:
            part = Reasoning(text)
        case {"type": "file", "url": str(url), "mediaType": str(mime_type)}:
            part = read_url(url) if url.startswith("data:") else FileData(url, mime_type)
        case {"type": "source-url", "sourceId": str(id), "url": str(url)}:
            part = Citation(id, text_or_none(native.get("title")) or url, url)
        case {"type": "source-document", "sourceId": str(id), "title": str(title)}:
            part = Citation(id, title, "", extra={"mediaType": native.get("mediaType")})
        case {"type": str(kind)} if kind.startswith("data-"):
            part = Data(kind.removeprefix("data-"), native.get("data"))
    return lossless(part, native, _spelled)


def write_part(part: Part, role: str, *, is_own: bool) -> list[Json]:
    """Return one UI part, or none. Reasoning and sources are kept from any format, since a page can show them."""
    if is_own:
        return [as_read(part, _spelled)]
    if type(part) is AnyPart:
        # In a reply, such a block belongs to a server tool, and the reply's text already gives the outcome.
        part = Text("" if role == "assistant" or is_compaction(part) else words_in(part.value))
    if isinstance(part, (Text, Reasoning)) and not part.text.strip():
        return []
    if type(part) is FileData and "://" not in part.file_uri:  # A provider's file id, which no browser can load.
        part = Text(describe(part))
    return [_spelled(part)]


def _spelled(part: Part) -> Json:
    match part:
        case Reasoning():
            return {"type": "reasoning", "text": part.text}
        case FileData() | InlineData():
            return {"type": "file", "mediaType": part.mime_type or "application/octet-stream", "url": write_url(part)}
        case Citation() if part.uri:
            title = {} if part.label == part.uri else {"title": part.label}
            return {"type": "source-url", "sourceId": part.resource_id, "url": part.uri, **title}
        case Citation():
            kind = text_or_none(note(part, "mediaType")) or "text/plain"
            return {"type": "source-document", "sourceId": part.resource_id, "mediaType": kind, "title": part.label}
        case Data():
            return {"type": f"data-{part.slot}", "data": copied(part.value)}
    return {"type": "text", "text": describe(part)}


# A tool part holds a call together with its output, and its ``state`` says how far the call has come.

_DYNAMIC = "$dynamic"
_DENIED = "Tool call execution denied."
"""What the SDK tells the model of a denial that gives no reason."""


def read_tool(native: Json) -> tuple[ToolCall, ToolOutput | None] | None:
    """The call and its output. ``None`` if this is no tool part, or if the call is a server tool's or half written."""
    kind, call_id, state = native["type"], native.get("toolCallId"), native.get("state")
    is_dynamic = kind == "dynamic-tool"
    name = native.get("toolName") if is_dynamic else kind[5:] if kind.startswith("tool-") else None
    if not isinstance(name, str) or not isinstance(call_id, str) or native.get("providerExecuted"):
        return None
    notes: Json = {_DYNAMIC: True} if is_dynamic else {}
    if approval := field(native, "approval"):
        notes["approval"] = approval
    call, output = ToolCall(name, native.get("input"), call_id, extra=notes or None), None
    if state == "output-available":
        interim = {INTERIM: True} if native.get("preliminary") is True else None
        output = ToolOutput(name, native.get("output"), call_id=call_id, extra=interim)
    elif state == "output-error":
        output = ToolOutput(name, text_or_none(native.get("errorText")) or "", is_error=True, call_id=call_id)
    elif state == "output-denied":
        output = ToolOutput(name, text_or_none(approval.get("reason")) or _DENIED, is_error=True, call_id=call_id)
    call = noted(call, leftover(native, write_tool(call, output)))
    return (call, output) if write_tool(call, output) == native else None


def write_tool(call: ToolCall, output: ToolOutput | None) -> Json:
    """The state follows from the output and the approval, so it is right too when the host has appended the output."""
    part: Json = {"type": f"tool-{call.name}"}
    if note(call, _DYNAMIC):
        part = {"type": "dynamic-tool", "toolName": call.name}
    approval = field(call.extra, "approval")
    approved = approval.get("approved")
    part |= {"toolCallId": call.call_id, "state": "input-available", "input": copied(call.args)}
    if output is None:
        if approval:
            part["state"] = "approval-requested" if approved is None else "approval-responded"
    elif output.is_error and approved is False:
        part["state"] = "output-denied"
    else:
        part |= _outcome(output)
        approval = approval if approved else {}  # Beside an output, the SDK takes only an approval that was given.
    if approval:
        part["approval"] = copied(approval)
    return restored(part, without(call.extra, "approval"))


def _outcome(output: ToolOutput) -> Json:
    if output.is_error:
        return {"state": "output-error", "errorText": output_text(output)}
    if not (held := output_parts(output)):
        value = copied(output.output)
    elif all(type(part) is Text for part in held):
        value = output_text(output)
    else:
        value = [written for part in held for written in write_part(part, "tool", is_own=False)]
    return {"state": "output-available", "output": value, **({"preliminary": True} if is_interim(output) else {})}
