"""The values of a graph's channels as they are stored, with names in the place of their messages."""

from contextlib import suppress
from typing import Any, TypeGuard

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite, Send

from store.integrations.langgraph.messages import DEEPEST_FIELD, Catalog, Spans, is_scalar
from store.integrations.langgraph.records import VALUES, ValueSlot, new_name

GONE: Any = object()
"""Stands for a value that a redaction or a prune deleted."""
_DEEPEST_VALUE = DEEPEST_FIELD // 2  # A tag adds a level.
_TAGS = frozenset(["@messages", "@message", "@snapshot", "@overwrite", "@send", "@dict", "@spelled"])


def is_messages(value: Any) -> TypeGuard[list[BaseMessage]]:
    return type(value) is list and all(issubclass(kind, BaseMessage) for kind in set(map(type, value)))


def messages_in(value: Any) -> list[BaseMessage]:
    """A channel can also hold messages as dicts, and things that are none."""
    value = value.value if isinstance(value, Overwrite | _DeltaSnapshot) else value
    if is_messages(value):
        return value
    messages: list[BaseMessage] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, BaseMessage | dict):
            with suppress(KeyError, TypeError, ValueError, NotImplementedError):
                messages += convert_to_messages([item])
    return messages


def _message_in_dict(value: dict[Any, Any]) -> list[BaseMessage]:
    """A graph's input is often a dict, to which LangGraph has added the id that its message will have."""
    is_message = value.get("id") and value.get("content") and ("role" in value or "type" in value)
    return [message for message in messages_in(value) if message.content == value["content"]] if is_message else []


def _tag_of(value: dict[Any, Any]) -> str | None:
    return key if len(value) == 1 and (key := next(iter(value))) in _TAGS else None


def _has_no_text(packed: Any) -> bool:
    if type(packed) is dict and (tag := _tag_of(packed)):
        return tag in ("@messages", "@message") or (tag in ("@snapshot", "@overwrite") and _has_no_text(packed[tag]))
    return packed is None or type(packed) is bool or (type(packed) in (list, dict) and not packed)


class ChannelValues:
    """For one operation. JSON is stored as JSON, since a redaction can edit that. The rest goes to the serializer."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._serde = catalog, catalog.serde
        self.placed: tuple[Any, Spans] = None, []
        """A list of messages whose spans are known already."""

    def store(self, value: Any) -> ValueSlot:
        not_json: list[Any] = []
        packed = self._packed(value, not_json, 0)
        if not not_json and _has_no_text(packed):
            return ValueSlot(packed)
        key, (tag, stored) = new_name(), self._serde.dumps_typed(packed) if not_json else (None, packed)
        self._catalog.changes[VALUES][key] = stored
        return ValueSlot(key=key, tag=tag)

    def _packed(self, value: Any, not_json: list[Any], depth: int) -> Any:
        """What is not JSON is left as it is, and added to ``not_json``."""
        kind, depth = type(value), depth + 1
        if is_scalar(value):
            return value
        if depth < _DEEPEST_VALUE:
            if isinstance(value, BaseMessage):
                return {"@message": self._spans([value])}
            if value is self.placed[0]:
                return {"@messages": self.placed[1]}
            if kind is list and value and is_messages(value):
                return {"@messages": self._spans(value)}
            if kind in (list, tuple):
                return [self._packed(item, not_json, depth) for item in value]
            if kind is dict and (messages := _message_in_dict(value)):
                rest = {key: item for key, item in value.items() if key != "content"}
                return {"@spelled": [self._spans(messages), self._packed(rest, not_json, depth)]}
            if kind is dict:
                not_json += (key for key in value if type(key) is not str)
                packed = {key: self._packed(item, not_json, depth) for key, item in value.items()}
                return {"@dict": list(*packed.items())} if _tag_of(value) else packed
            if kind in (_DeltaSnapshot, Overwrite):
                return {"@overwrite" if kind is Overwrite else "@snapshot": self._packed(value.value, not_json, depth)}
            if kind is Send and getattr(value, "timeout", None) is None:
                return {"@send": [value.node, self._packed(value.arg, not_json, depth)]}
        not_json.append(value)
        return value

    def _spans(self, messages: list[BaseMessage]) -> Spans:
        return self._catalog.spans(self._catalog.identify(messages))

    def load(self, slot: ValueSlot) -> Any:
        stored = slot.inline if slot.key is None else self._catalog.chat.state.get(VALUES, slot.key, GONE)
        if stored is GONE:
            return GONE
        return self._unpacked(stored if slot.tag is None else self._serde.loads_typed((slot.tag, stored)), 0)

    def _unpacked(self, value: Any, depth: int) -> Any:
        if (depth := depth + 1) >= _DEEPEST_VALUE:
            return value
        if type(value) is list:
            return [unpacked for item in value if (unpacked := self._unpacked(item, depth)) is not GONE]
        if type(value) is not dict:
            return value
        match _tag_of(value):
            case "@messages":
                return self._catalog.messages(value["@messages"])
            case "@message":
                return next(iter(self._catalog.messages(value["@message"])), GONE)
            case "@spelled":
                spans, rest = value["@spelled"]
                messages = self._catalog.messages(spans)
                return {**self._unpacked(rest, depth), "content": messages[0].content} if messages else GONE
            case "@snapshot":
                return _DeltaSnapshot(self._present(value["@snapshot"], depth))
            case "@overwrite":
                return Overwrite(self._present(value["@overwrite"], depth))
            case "@send":
                return Send(value["@send"][0], self._present(value["@send"][1], depth))
            case "@dict":
                value = dict([value["@dict"]])
        return {key: self._present(item, depth) for key, item in value.items()}

    def _present(self, value: Any, depth: int) -> Any:
        return None if (unpacked := self._unpacked(value, depth)) is GONE else unpacked
