"""Folding LangChain's chunks and pydantic-ai's events into the message that each framework makes of them."""

from typing import Any

from store.formats.arguments import read_arguments
from store.formats.extras import Json, field, objects
from store.formats.folding import Fold, Reader, built, grow, index_in, update

_GROWING = ("text", "thinking", "reasoning", "signature", "name", "args")
_CALL_BLOCKS = ("tool_use", "input_json_delta", "function_call", "tool_call", "tool_call_chunk")
"""These repeat what ``tool_call_chunks`` has."""


class LangChainFold(Fold):
    """An event is the dump of an ``AIMessageChunk``. The last chunk is marked as the last."""

    def __init__(self, codec: Reader) -> None:
        super().__init__(codec)
        self._said: Json = {"content": ""}
        self._blocks: dict[object, Json] = {}
        self._calls: dict[object, Json] = {}
        self._report: Json = {}
        self._usage: Json = {}

    def take(self, event: Json) -> None:
        grow(self._said, "content", event.get("content"))
        for block in objects(event.get("content")):
            if block.get("type") not in _CALL_BLOCKS:
                _merge(self._blocks, block)
        for call in objects(event.get("tool_call_chunks")):
            _merge(self._calls, call)
        update(self._report, field(event, "response_metadata"))
        _add_up(self._usage, field(event, "usage_metadata"))
        self.has_ended = self.has_ended or event.get("chunk_position") == "last"

    def response(self) -> Json:
        text, blocks = built(self._said["content"]), built(list(self._blocks.values()))
        content = [*([{"type": "text", "text": text}] if text else []), *blocks] if blocks else text
        body: Json = {"type": "ai", "content": content, "response_metadata": built(self._report)}
        for call in built(list(self._calls.values())):
            args = read_arguments(call.get("args") or "{}")[0]
            key, args = ("tool_calls", args) if isinstance(args, dict) else ("invalid_tool_calls", call.get("args"))
            body.setdefault(key, []).append({"name": call.get("name") or "", "args": args, "id": call.get("id")})
        return {**body, "usage_metadata": built(self._usage)} if self._usage else body


def _merge(known: dict[object, Json], piece: Json) -> None:
    """Pieces with the same index are one block, and a piece with none stands alone."""
    index = piece.get("index")
    whole = known.setdefault(index if isinstance(index, int | str) else (len(known),), {})
    for key, value in piece.items():
        if key in _GROWING and type(value) is str:
            grow(whole, key, value)
        elif not whole.get(key):
            update(whole, {key: value})


def _add_up(total: Json, counts: Json) -> None:
    for key, count in counts.items():
        if type(count) is dict and type(total.setdefault(key, {})) is dict:
            _add_up(total[key], count)
        elif type(count) is int and type(total.setdefault(key, 0)) is int:
            total[key] += count


class PydanticAIFold(Fold):
    """The events have no end mark of their own, so the whole ``ModelResponse`` serves as one."""

    def __init__(self, codec: Reader) -> None:
        super().__init__(codec)
        self._parts: dict[int | None, Json] = {}
        self._whole: Json | None = None

    def take(self, event: Json) -> None:
        kind, index = event.get("event_kind"), index_in(event, "index")
        if event.get("kind") == "response":
            self._whole, self.has_ended = built(event), True
        elif kind == "part_start" and field(event, "part"):
            self._parts[index] = built(event["part"])
        elif kind == "part_delta" and index in self._parts:
            _apply(field(event, "delta"), self._parts[index])

    def response(self) -> Any:
        return built(self._whole or {"parts": list(self._parts.values()), "state": "interrupted", "kind": "response"})


def _apply(delta: Json, part: Json) -> None:
    grow(part, "content", delta.get("content_delta"))
    grow(part, "tool_name", delta.get("tool_name_delta"))
    grow(part, "args", delta.get("args_delta"))
    if more := field(delta, "args_delta"):
        part["args"] = field(part, "args") | built(more)
    update(part, {"signature": delta.get("signature_delta"), "tool_call_id": delta.get("tool_call_id")})
