"""Storing a channel's value, with names in the place of its messages.

What is left is stored as JSON if it is JSON, since a redaction can edit that. Anything else goes to the serializer.
"""

from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite, Send

from store import Conversation
from store.integrations.langgraph._catalog import Catalog, Runs
from store.integrations.langgraph._forms import DEEPEST, is_scalar
from store.integrations.langgraph._layout import VALUES, Changes, Slot, new_name

GONE: Any = object()
"""Stands for a value that a redaction or a prune deleted."""

_DEEPEST = DEEPEST // 2  # A mark adds a level.
_MARKS = frozenset(["@messages", "@message", "@snapshot", "@overwrite", "@send", "@dict", "@spelled"])


def is_messages(value: Any) -> bool:
    return type(value) is list and all(issubclass(kind, BaseMessage) for kind in set(map(type, value)))


def _spelled_by(value: dict[Any, Any]) -> BaseMessage | None:
    """A graph's input is often a dict, to which LangGraph has added the id that its message will have."""
    if value.get("id") and value.get("content") and ("role" in value or "type" in value):
        with suppress(KeyError, TypeError, ValueError, NotImplementedError):
            [message] = convert_to_messages([value])
            return message if message.content == value["content"] else None
    return None


def _mark_of(value: dict[Any, Any]) -> str | None:
    return key if len(value) == 1 and (key := next(iter(value))) in _MARKS else None


def _has_no_text(packed: Any) -> bool:
    if type(packed) is dict and (mark := _mark_of(packed)):
        return mark in ("@messages", "@message") or (mark in ("@snapshot", "@overwrite") and _has_no_text(packed[mark]))
    return packed is None or type(packed) is bool or (type(packed) in (list, dict) and not packed)


class Values:
    """One operation's values. What it stores is gathered in ``changes``."""

    def __init__(self, chat: Conversation, catalog: Catalog, serde: SerializerProtocol) -> None:
        self._chat, self._catalog, self._serde = chat, catalog, serde
        self.changes: Changes = {}
        self.named: tuple[Any, Runs] = None, []
        """A list of messages whose runs are known already."""

    def store(self, value: Any) -> Slot:
        others: list[Any] = []
        packed = self._packed(value, others, 0)
        if not others and _has_no_text(packed):
            return Slot(packed)
        key, (tag, stored) = new_name(), self._serde.dumps_typed(packed) if others else (None, packed)
        self.changes.setdefault(VALUES, {})[key] = stored
        return Slot(None, key, tag)

    def _packed(self, value: Any, others: list[Any], depth: int) -> Any:
        """What is not JSON is left as it is, and added to ``others``."""
        kind, depth = type(value), depth + 1
        if is_scalar(value):
            return value
        if depth < _DEEPEST:
            if isinstance(value, BaseMessage):
                return {"@message": self._runs([value])}
            if value is self.named[0]:
                return {"@messages": self.named[1]}
            if kind is list and value and is_messages(value):
                return {"@messages": self._runs(value)}
            if kind in (list, tuple):
                return [self._packed(item, others, depth) for item in value]
            if kind is dict and (message := _spelled_by(value)):
                rest = {key: item for key, item in value.items() if key != "content"}
                return {"@spelled": [self._runs([message]), self._packed(rest, others, depth)]}
            if kind is dict:
                others += (key for key in value if type(key) is not str)
                packed = {key: self._packed(item, others, depth) for key, item in value.items()}
                return {"@dict": list(*packed.items())} if _mark_of(value) else packed
            if kind in (_DeltaSnapshot, Overwrite):
                return {"@overwrite" if kind is Overwrite else "@snapshot": self._packed(value.value, others, depth)}
            if kind is Send and getattr(value, "timeout", None) is None:
                return {"@send": [value.node, self._packed(value.arg, others, depth)]}
        others.append(value)
        return value

    def _runs(self, messages: list[BaseMessage]) -> Runs:
        return self._catalog.runs(self._catalog.identify(messages, self._serde), self.changes)

    def load(self, slot: Slot) -> Any:
        stored = slot.inline if slot.key is None else self._chat.state.get(VALUES, slot.key, GONE)
        if stored is GONE:
            return GONE
        return self._unpacked(stored if slot.tag is None else self._serde.loads_typed((slot.tag, stored)), 0)

    def _unpacked(self, value: Any, depth: int) -> Any:
        if (depth := depth + 1) >= _DEEPEST:
            return value
        if type(value) is list:
            return [one for item in value if (one := self._unpacked(item, depth)) is not GONE]
        if type(value) is not dict:
            return value
        match _mark_of(value):
            case "@messages":
                return self._catalog.messages(value["@messages"], self._serde)
            case "@message":
                return next(iter(self._catalog.messages(value["@message"], self._serde)), GONE)
            case "@spelled":
                runs, rest = value["@spelled"]
                found = self._catalog.messages(runs, self._serde)
                return {**self._unpacked(rest, depth), "content": found[0].content} if found else GONE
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
        return None if (found := self._unpacked(value, depth)) is GONE else found
