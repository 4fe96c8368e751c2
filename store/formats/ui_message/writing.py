"""Messages as ``UIMessage``s: all that the assistant does in a turn is one, and each output joins its call."""

import hashlib
import re
from collections.abc import Mapping

from msgspec.structs import replace

from store.formats.arguments import as_object
from store.formats.crossing import compaction_as_text
from store.formats.extras import Json, note, noted, restored
from store.formats.ui_message.parts import write_part
from store.formats.ui_message.tools import write_tool
from store.model.json import copied, dumps
from store.model.message import Message
from store.model.parts import ToolCall, ToolOutput, describe, is_interim
from store.model.steps import OpenCall, Pairing

NO_STEP = "$no_step"
MADE_UP_ID = re.compile(r"unnamed-[0-9a-f]{16}")
_NOT_RUN = "This call was not run."


class Writer:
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
                parts.append(self._call(part, index, is_own, (statuses or {}).get(index)))
            elif type(part) is ToolOutput:
                (parts if is_reply else orphans).extend(self._answer(part))
            else:
                parts += write_part(part, message.role, is_own)
        if orphans:
            self._join(Message("assistant", message.content), id, orphans, True)
            id = None
        if is_reply and (parts or is_own):
            self._join(message, id, parts, not note(message, NO_STEP) if is_own else not continues)
        elif parts or (is_own and not message.content):
            self._begin(message, id, parts)

    def taken(self) -> list[Json]:
        """Hand over the messages written so far.

        Later outputs will not find their calls, but a later reply may still be joined to the last message.
        """
        written, self._pairing, self._open = self._written, Pairing(), {}
        self._written = written[-1:]
        return written

    def _join(self, message: Message, id: str | None, parts: list[Json], begins_step: bool) -> None:
        is_named = message.id is not None or (message.origin == self._origin and _notes_its_id(message))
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
        if message.id or not (extra and _notes_its_id(message)):
            gist = [message.role, *map(describe, message.content)]
            whole = {"id": message.id or id or self._made_up("unnamed-", dumps(gist)), **whole}
        self._written.append(restored(whole, extra))

    def _call(self, call: ToolCall, index: int, is_own: bool, status: str | None) -> Json:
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
        part = write_tool(call, ToolOutput(call.name, _NOT_RUN, True) if status == "void" else None)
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


def _notes_its_id(message: Message) -> bool:
    """Whether it began a ``UIMessage`` whose id is missing or cannot be a message's."""
    return "id" in (message.extra or {}) or note(message, "$omit") == ["id"]
