"""Folding a stream of Bedrock's ConverseStream API."""

from typing import Any

from store.formats.arguments import parse_arguments
from store.formats.bedrock.media import as_bytes
from store.formats.extras import Json, field, objects, present
from store.formats.folding import Fold, Reader, built, extend, grow, index_in, update
from store.model.json import copied


class _Block:
    """One streamed block. No event starts text or reasoning, so a block's kind is known only from its deltas."""

    def __init__(self) -> None:
        self.bodies: dict[str, Json] = {}
        self.binary: list[bytes] = []
        self.is_stopped = False

    def take(self, kind: str, delta: Any) -> None:
        if kind in ("text", "citation"):
            body = self.bodies.setdefault("text", {})
            grow(body, "text", delta)
            if isinstance(delta, dict):
                extend(body, "citations", [delta])
        elif kind == "toolResult":
            extend(self.bodies.setdefault(kind, {}), "content", objects(delta))
        elif isinstance(delta, dict) and kind in ("toolUse", "reasoningContent", "image"):
            body = self.bodies.setdefault(kind, {})
            for key in ("input", "text", "signature"):
                grow(body, key, delta.get(key))
            source = field(delta, "source")
            if (binary := delta.get("redactedContent") or source.get("bytes")) and (data := as_bytes(binary)):
                self.binary.append(data)
            elif source:
                body["source"] = copied(source)

    def built(self, kind: str, is_whole: bool) -> Json | None:
        body = built(self.bodies[kind])
        if kind == "text":
            text, cited = body.pop("text", ""), body
            if cited and (text or is_whole):
                return {"citationsContent": {"content": [{"text": text}], **cited} if text else cited}
            return {"text": text} if text else None
        if kind == "toolUse":
            given = body.get("input") or {}
            body["input"] = parse_arguments(given) if isinstance(given, str) else given
            is_servers = body.get("type") == "server_tool_use"
            is_sound = not is_servers or (is_whole and not isinstance(body["input"], str))
            return {kind: body} if is_sound and "name" in body else None
        if kind == "reasoningContent" and not self.binary:
            return {kind: {"reasoningText": {"text": "", **(body if is_whole else present(body, "signature"))}}}
        if not is_whole:
            return None
        if kind == "reasoningContent":
            return {kind: {"redactedContent": b"".join(self.binary)}}
        return {kind: {**body, "source": {"bytes": b"".join(self.binary)}} if self.binary else body}


class BedrockFold(Fold):
    def __init__(self, codec: Reader) -> None:
        super().__init__(codec)
        self._response: Json = {}
        self._blocks: list[_Block] = []
        self._open: dict[int | None, _Block] = {}

    def take(self, event: Json) -> None:
        if body := field(event, "contentBlockDelta"):
            index = index_in(body, "contentBlockIndex")
            block = self._open.get(index) or self._start(index)
            for kind, delta in field(body, "delta").items():
                block.take(kind, delta)
        elif body := field(event, "contentBlockStart"):
            start = field(body, "start")
            bodies = {kind: copied(field(start, kind)) for kind in start if field(start, kind)}
            self._start(index_in(body, "contentBlockIndex")).bodies = bodies
        elif "contentBlockStop" in event:
            if stopped := self._open.pop(index_in(field(event, "contentBlockStop"), "contentBlockIndex"), None):
                stopped.is_stopped = True
        elif "messageStop" in event:
            self.has_ended = True
            update(self._response, field(event, "messageStop"))
        else:
            update(self._response, field(event, "metadata"))

    def _start(self, index: int | None) -> _Block:
        block = self._open[index] = _Block()
        self._blocks.append(block)
        return block

    def response(self) -> Json:
        blocks = (one.built(kind, one.is_stopped or self.is_finished) for one in self._blocks for kind in one.bodies)
        message = {"role": "assistant", "content": list(filter(None, blocks))}
        return {**copied(self._response), "output": {"message": message}}
