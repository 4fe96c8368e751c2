"""Folding a stream of Anthropic's Messages API."""

from typing import Any

from store.formats.arguments import parse_arguments
from store.formats.events import as_event, fields_of
from store.formats.extras import Json, field, objects, present, text_or_none
from store.formats.folding import Fold, Reader, built, extend, grow, index_in, update, withheld
from store.model.json import copied
from store.model.message import Message
from store.model.parts import AnyPart, Part, any_type

# A ping is empty. The SDK's helper adds the other events, each of which repeats the raw event before it.
_SAYS_NOTHING = ("ping", "text", "citation", "thinking", "signature", "input_json", "compaction")
_SNAPSHOTS = {"content_block_stop": {"content_block": True}, "message_stop": {"message": True}}
_GROWING = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_READABLE_IN_PART = ("text", "thinking", "tool_use")
_OPEN = "(open)"
"""Marks a block that has not stopped, until the response is built."""


def event_of(given: Any) -> Json | None:
    kind = str(fields_of(given).get("type"))
    return None if kind in _SAYS_NOTHING else as_event(given, _SNAPSHOTS.get(kind))


class AnthropicFold(Fold):
    def __init__(self, codec: Reader) -> None:
        super().__init__(codec)
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: list[Json] = []
        self._by_index: dict[int | None, Json] = {}

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._take_delta(index_in(event, "index"), field(event, "delta"))
            case "content_block_start" if block := field(event, "content_block"):
                self._start(index_in(event, "index"), block)
            case "content_block_stop" if block := self._by_index.get(index_in(event, "index"), {}):
                block.pop(_OPEN, None)
                if event.get("incomplete"):  # The unstreamed response leaves such a block out.
                    block.clear()
            case "message_start":
                message = field(event, "message")
                update(self._message, present(message, "content", "usage"))
                update(self._usage, field(message, "usage"))
                self._blocks += copied(objects(message.get("content")))
            case "message_delta":
                update(self._message, field(event, "delta"))
                update(self._usage, field(event, "usage"))
            case "message_stop":
                self.has_ended = True

    def _start(self, index: int | None, given: Json) -> Json:
        block = self._by_index[index] = {**copied(given), _OPEN: True}
        self._blocks.append(block)
        if block.get("type") == "fallback":
            update(self._message, {"model": field(block, "to").get("model")})
        return block

    def _take_delta(self, index: int | None, delta: Json) -> None:
        kind, block = text_or_none(delta.get("type")) or "", self._by_index.get(index)
        if not block:
            if kind not in ("text_delta", "thinking_delta"):
                return
            block = self._start(index, {"type": _GROWING[kind]})
        if key := _GROWING.get(kind):
            grow(block, key, delta.get(key))
        elif kind == "citations_delta":
            extend(block, "citations", objects([delta.get("citation")]))
        elif kind in ("signature_delta", "compaction_delta"):
            update(block, present(delta, "type"))

    def response(self) -> Json:
        content = []
        for block in map(built, filter(None, self._blocks)):
            if block.pop(_OPEN, False) and not self.is_finished:
                if block.get("type") not in _READABLE_IN_PART or block.get("text") == "":
                    continue
                block.pop("signature", None)
            if arguments := text_or_none(block.pop("partial_json", None)):
                block["input"] = parse_arguments(arguments)
            # A server tool whose input was cut off never ran, and could not be sent back.
            if block.get("type") == "tool_use" or type(block.get("input")) is not str:
                content.append(block)
        return {**copied(self._message), "content": content, "usage": copied(self._usage)}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """Withhold the use of a server tool that has no result, since sending it back would make Anthropic run it."""
        answered = {str(block.get("tool_use_id")) for block in self._blocks}

        def is_unanswered(part: Part) -> bool:
            use = part.value if type(part) is AnyPart and any_type(part).endswith("_tool_use") else None
            return use is not None and str(use.get("id")) not in answered

        return withheld(super().broken_off(messages), is_unanswered)
