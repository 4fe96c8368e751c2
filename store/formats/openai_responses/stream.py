"""Folding a stream of OpenAI's Responses API."""

from collections.abc import Iterator

from store.formats.codec import Codec, Fold, withheld
from store.formats.streams import built, extend, grow, index_in, is_error, update
from store.model.json import Json, copied, field, objects, present, text_or_none
from store.model.message import Message

_SNAPSHOT = {"snapshot": True}
_PARSED = {"output": {"__all__": {"parsed_arguments": True, "content": {"__all__": {"parsed"}}}}}
SNAPSHOTS: dict[str, Json] = {
    "response.output_text.delta": _SNAPSHOT,
    "response.function_call_arguments.delta": _SNAPSHOT,
    "response.output_text.done": {"parsed": True},
    "response.completed": {"response": _PARSED},
}
"""What the SDK adds to an event, by its type."""
_ENDS = ("response.completed", "response.incomplete")
_RESPONSE_KEYS = ("id", "model", "status", "incomplete_details", "store", "usage")
# For each kind of delta: the type of its item, the item's list of parts, the part's type, and the key that grows.
_IN_PARTS = {
    "response.output_text.delta": ("message", "content", "output_text", "text"),
    "response.refusal.delta": ("message", "content", "refusal", "refusal"),
    "response.reasoning_text.delta": ("reasoning", "content", "reasoning_text", "text"),
    "response.reasoning_summary_text.delta": ("reasoning", "summary", "summary_text", "text"),
}
_IN_ITEMS = {"response.function_call_arguments.delta": "arguments", "response.custom_tool_call_input.delta": "input"}
_NEEDS_NO_ID = ("message", "function_call", "custom_tool_call")


class _StreamedItem:
    def __init__(self, body: Json, *, is_done: bool = False) -> None:
        self.body, self.is_done = body, is_done
        self.parts: dict[tuple[str, int | None], Json] = {}

    def part(self, holder: str, index: int | None, kind: str) -> Json:
        if (holder, index) not in self.parts:
            extend(self.body, holder, [{"type": kind, **({"annotations": []} if kind == "output_text" else {})}])
            self.parts[holder, index] = self.body[holder][-1]
        return self.parts[holder, index]


class ResponsesFold(Fold):
    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        self._response: Json = {}
        self._output: list[Json] = []
        """The output in the last event. A server may leave it empty, since it has already sent each item."""
        self._items: dict[int | str | None, _StreamedItem] = {}

    def is_error(self, event: Json) -> bool:
        return event.get("type") == "response.failed" or is_error(event)

    def take(self, event: Json) -> None:
        kind = text_or_none(event.get("type")) or ""
        if kind in _IN_PARTS:
            item_type, holder, part_type, key = _IN_PARTS[kind]
            item = self._items.get(_item_key(event))
            item = item or self._items.setdefault(_item_key(event), _unannounced(item_type))
            if not item.is_done and type(event.get("delta")) is str:
                grow(item.part(holder, index_in(event, f"{holder}_index"), part_type), key, event["delta"])
        elif kind in _IN_ITEMS:
            if (call := self._items.get(_item_key(event))) and not call.is_done:
                grow(call.body, _IN_ITEMS[kind], event.get("delta"))
        elif kind in ("response.output_item.added", "response.output_item.done"):
            if body := field(event, "item"):
                self._items[_item_key(event)] = _StreamedItem(copied(body), is_done=kind.endswith("done"))
        elif kind == "response.output_text.annotation.added":
            message = self._items.get(_item_key(event))
            if message and (part := message.parts.get(("content", index_in(event, "content_index")))):
                extend(part, "annotations", objects([event.get("annotation")]))
        elif kind.startswith("response."):
            response = field(event, "response")
            update(self._response, {key: response.get(key) for key in _RESPONSE_KEYS})
            if kind in _ENDS:
                self.has_ended, self._output = True, copied(objects(response.get("output")))
                self._response["status"] = response.get("status") or kind.removeprefix("response.")
            if kind in (*_ENDS, "response.failed") and not self._items:
                output = copied(objects(response.get("output")))
                self._items = dict(enumerate(map(_StreamedItem, output)))

    def response(self) -> Json:
        if self.is_finished:
            output = copied(self._output) or [built(item.body) for item in self._items.values()]
        else:
            output = [body for body, _ in _unfinished_items(list(self._items.values()))]
        return {**copied(self._response), "output": list(filter(_is_readable, output))}

    def broken_off(self, messages: list[Message]) -> list[Message]:
        """Each item is one message."""
        sent = [is_sent for body, is_sent in _unfinished_items(list(self._items.values())) if _is_readable(body)]
        return [
            message if is_sent else withheld([message], lambda part: True)[0]
            for message, is_sent in zip(messages, sent, strict=True)
        ]


def _item_key(event: Json) -> int | str | None:
    index = index_in(event, "output_index")
    return text_or_none(event.get("item_id") or field(event, "item").get("id")) if index is None else index


def _unannounced(kind: str) -> _StreamedItem:
    return _StreamedItem({"type": kind, "role": "assistant"} if kind == "message" else {"type": kind, "summary": []})


def _is_readable(item: Json) -> bool:
    kind = text_or_none(item.get("type"))
    return bool(kind) and (kind != "message" or isinstance(item.get("role"), str))


def _unfinished_items(items: list[_StreamedItem]) -> Iterator[tuple[Json, bool]]:
    """The items of a response that the provider may never have stored, and whether each can be sent back.

    Reasoning can go back only if it is encrypted and the item after it is whole. Where it cannot, the items that it
    led to lose their ids, for the provider would look for it by them. Those that need their ids stay behind.
    """
    is_attached = True
    for at, item in enumerate(items):
        body = built(item.body)
        kind = body.get("type")
        if kind == "reasoning":
            if at == 0 or items[at - 1].body.get("type") != "reasoning":
                is_attached = _can_go_back(items[at:])
            yield body if item.is_done else present(body, "encrypted_content"), is_attached
        elif item.is_done and is_attached:
            yield body, True
        elif kind in _NEEDS_NO_ID and (kind != "message" or body.get("content")):
            yield present(body, "id", "status"), True
        elif item.is_done:
            yield body, False


def _can_go_back(items: list[_StreamedItem]) -> bool:
    for item in items:
        if item.body.get("type") != "reasoning":
            return item.is_done
        if not (item.is_done and item.body.get("encrypted_content")):
            break
    return False
