"""The names by which a thread's checkpoints and writes refer to its messages, and the values that hold those names.

A name stands for a row, or for a copy in the state while the message is no row. The name of a row also gives the name
before it, so a list of any length is mostly one span: its last name and a count.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from langgraph.types import Overwrite, Send

from store import Conversation
from store.integrations.langgraph.messages import DEEPEST_FIELD, MessageDump, MessageRow, ThreadLog, dump_of, is_scalar
from store.integrations.langgraph.records import (
    COPIES,
    NAMES,
    VALUES,
    Changes,
    ValueSlot,
    damaged,
    decoded,
    encoded,
    new_name,
)

Spans = list[list[Any]]
"""A list of messages, as pairs of a name and how many messages end with it."""
GONE: Any = object()
"""Stands for a value that a redaction or a prune deleted."""
_DEEPEST_VALUE = DEEPEST_FIELD // 2  # A tag adds a level.
_TAGS = frozenset(["@messages", "@message", "@snapshot", "@overwrite", "@send", "@dict", "@spelled"])


class MessageCopies:
    """The messages that are not rows, or not yet. Most are a node's output, on its way to the next checkpoint.

    A key that such a message leaves is used again for the next. If each had its own, every one would leave a hole in a
    SQLite page, which nothing would ever fill.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[str, MessageDump]] = {}
        """By its name, each one's key and dump."""
        self._made_keys: set[str] = set()
        self._free_keys: list[str] = []
        self._foreign_keys: list[tuple[str, str]] = []

    def forget(self) -> None:
        self._by_name = {}

    def get(self, name: str, chat: Conversation) -> MessageDump | None:
        if name not in self._by_name:
            for key, value in chat.state.list(COPIES):
                if value is not None:
                    stored_name, dump = _read(value)
                    self._by_name.setdefault(stored_name, (key, dump))
        return self._by_name[name][1] if name in self._by_name else None

    def add(self, name: str, dump: MessageDump, changes: Changes) -> None:
        key = self._free_keys.pop() if self._free_keys else new_name()
        self._made_keys.add(key)
        self._by_name[name] = key, dump
        packed = dump.serialized and b"\0".join([name.encode(), dump.serialized[0].encode(), dump.serialized[1]])
        changes.setdefault(COPIES, {})[key] = packed or [name, dump.fields]

    def remove(self, name: str, chat: Conversation, changes: Changes) -> None:
        if self.get(name, chat) is None:
            return
        key, _ = self._by_name.pop(name)
        if key in self._made_keys:
            changes.setdefault(COPIES, {})[key] = None
            self._free_keys.append(key)
        else:
            self._foreign_keys.append((key, name))

    def finish(self, chat: Conversation) -> None:
        """Once the changes are stored. Only the saver that made a key may use it again, so others' are deleted."""
        while self._foreign_keys:
            key, name = self._foreign_keys.pop()
            if (value := chat.state.get(COPIES, key)) is not None and _read(value)[0] == name:
                chat.state.delete(COPIES, key)


def _read(value: Any) -> tuple[str, MessageDump]:
    match value.split(b"\0", 2) if isinstance(value, bytes) else value:
        case [bytes(name), bytes(tag), bytes(data)]:
            return name.decode(), MessageDump({}, (tag.decode(), data))
        case [str(name), dict(fields)]:
            return name, MessageDump(fields)
    raise damaged()


class RowPointer(msgspec.Struct, array_like=True, frozen=True):
    """The row that a name stands for."""

    log: str
    id: str
    version: int
    previous: str | None = None
    """The name of the message before. It never changes, since spans rely on it."""
    copy: str | None = None
    """The name of the message itself, where the row is not the whole of it."""


class NamedMessage(msgspec.Struct):
    """A message that has a name. It has no pointer while it is stored only as a copy."""

    name: str
    pointer: RowPointer | None
    dump: MessageDump | None = None
    """What it was when it was last read or written."""


def dump_in(message: NamedMessage | MessageDump) -> MessageDump:
    """The dump of an item that `Catalog.identify` gave."""
    dump = message.dump if isinstance(message, NamedMessage) else message
    assert dump is not None
    return dump


class Catalog:
    """One thread's names. ``log`` gives the log of that name, up to date, or ``None`` if it was deleted."""

    def __init__(self, chat: Callable[[], Conversation], log: Callable[[str], ThreadLog | None]) -> None:
        self._chat, self._log = chat, log
        self._by_name: dict[str, NamedMessage] = {}
        self._stored: dict[str, Any] | None = None
        self.copies = MessageCopies()
        # Dumps are never dropped from these two. A graph that is running while its thread is redacted or pruned still
        # has the old messages, and they must not be stored again.
        self._by_id: dict[str | None, tuple[dict[str, Any], NamedMessage]] = {}
        self._by_key: dict[Hashable, list[tuple[MessageDump, NamedMessage]]] = {}

    def _remember(self, named: NamedMessage, dump: MessageDump) -> None:
        if named.dump != dump:
            self._by_key.setdefault(dump.key, []).append((dump, named))
        named.dump = dump
        if dump.id and not dump.serialized and (named.pointer or dump.id not in self._by_id):
            self._by_id[dump.id] = dump.fields, named

    def identify(self, messages: Sequence[BaseMessage], serde: SerializerProtocol) -> list[NamedMessage | MessageDump]:
        """For each message, its name; or its dump, if it has no name yet."""
        identified: list[NamedMessage | MessageDump] = []
        for message in messages:
            last_seen = self._by_id.get(message.id)
            if last_seen and last_seen[0] == message.__dict__ and not message.__pydantic_extra__:
                identified.append(last_seen[1])
                continue
            dump = dump_of(message, serde)
            equal = [named for other, named in self._by_key.get(dump.key, ()) if other == dump]
            previous_name = identified[-1].name if identified and isinstance(identified[-1], NamedMessage) else None
            rows = [named for named in equal if named.pointer]
            following = [named for named in rows if named.pointer and named.pointer.previous == previous_name]
            identified.append((following or rows or equal)[-1] if equal else dump)
        return identified

    def keep(self, dump: MessageDump, changes: Changes) -> NamedMessage:
        """Store a copy of a message that is no row."""
        named = self._new(None)
        self.copies.add(named.name, dump, changes)
        self._remember(named, dump)
        return named

    def _new(self, pointer: RowPointer | None) -> NamedMessage:
        named = NamedMessage(new_name(), pointer)
        self._by_name[named.name] = named
        return named

    def point(
        self, dump: MessageDump, log: ThreadLog, row: MessageRow, previous: NamedMessage | None, changes: Changes
    ) -> NamedMessage:
        """Name a row. Copies of its message give way to it, unless the row is not the whole message."""
        copies = [named for other, named in self._by_key.get(dump.key, ()) if other == dump and not named.pointer]
        copy = None if dump == row.dump else (copies[0] if copies else self.keep(dump, changes)).name
        pointer = RowPointer(log.name, row.id, row.version, previous.name if previous else None, copy)
        named, names = self._new(pointer), changes.setdefault(NAMES, {})
        names[named.name] = encoded(pointer)
        for replaced in () if copy else copies:
            replaced.pointer = RowPointer(log.name, row.id, row.version)
            names[replaced.name] = encoded(replaced.pointer)
            self.copies.remove(replaced.name, self._chat(), changes)
        self._remember(named, dump)
        return named

    def spans(
        self, messages: Sequence[NamedMessage | MessageDump], changes: Changes, before: Spans | None = None
    ) -> Spans:
        spans = [list(span) for span in before or ()]
        for message in messages:
            named = message if isinstance(message, NamedMessage) else self.keep(message, changes)
            if spans and named.pointer and named.pointer.previous == spans[-1][0]:
                spans[-1][0] = named.name
                spans[-1][1] += 1
            else:
                spans.append([named.name, 1])
        return spans

    def messages(self, spans: Spans, serde: SerializerProtocol) -> list[Any]:
        """Those that were deleted are left out."""
        chain: list[NamedMessage] = []
        for name, count in reversed(spans):
            for _ in range(count):
                if name is None:
                    raise damaged()
                chain.append(named := self._by_name.get(name) or self._read(name))
                name = named.pointer and named.pointer.previous
        messages = []
        for named in reversed(chain):
            if (dump := self._dump(named)) is None:
                continue
            messages.append(message := dump.message(serde))
            if isinstance(message, BaseMessage) and (dump.serialized or len(dump.fields) < len(message.__dict__)):
                dump = dump_of(message, serde)
            if dump is not named.dump:
                self._remember(named, dump)
        return messages

    def _read(self, name: str) -> NamedMessage:
        if self._stored is None:
            self._stored = dict(self._chat().state.list(NAMES))
        data = self._stored.pop(name, None) or self._chat().state.get(NAMES, name)
        named = self._by_name.setdefault(name, NamedMessage(name, None))
        named.pointer = decoded(data, RowPointer) if data else None
        return named

    def _dump(self, named: NamedMessage) -> MessageDump | None:
        # If a copy is gone, another saver may have made it a row.
        if named.pointer is None and (copy := self.copies.get(named.name, self._chat())):
            return copy
        if (pointer := named.pointer or self._read(named.name).pointer) is None:
            return None
        log = self._log(pointer.log)
        if log is None or (row := log.row(pointer.id, pointer.version)) is None:
            return None
        # A redaction deletes a copy that it cannot edit, and the row is then the best there is.
        copy = self._dump(self._by_name.get(pointer.copy) or self._read(pointer.copy)) if pointer.copy else None
        return copy or row.dump


def is_messages(value: Any) -> bool:
    return type(value) is list and all(issubclass(kind, BaseMessage) for kind in set(map(type, value)))


def _message_in_dict(value: dict[Any, Any]) -> BaseMessage | None:
    """A graph's input is often a dict, to which LangGraph has added the id that its message will have."""
    if value.get("id") and value.get("content") and ("role" in value or "type" in value):
        with suppress(KeyError, TypeError, ValueError, NotImplementedError):
            [message] = convert_to_messages([value])
            return message if message.content == value["content"] else None
    return None


def _tag_of(value: dict[Any, Any]) -> str | None:
    return key if len(value) == 1 and (key := next(iter(value))) in _TAGS else None


def _has_no_text(packed: Any) -> bool:
    if type(packed) is dict and (tag := _tag_of(packed)):
        return tag in ("@messages", "@message") or (tag in ("@snapshot", "@overwrite") and _has_no_text(packed[tag]))
    return packed is None or type(packed) is bool or (type(packed) in (list, dict) and not packed)


class ChannelValues:
    """Stores and loads channels' values for one operation, with names in the place of their messages.

    What is left is stored as JSON if it is JSON, since a redaction can edit that. Anything else goes to the serializer.
    What is to be stored is gathered in ``changes``.
    """

    def __init__(self, chat: Conversation, catalog: Catalog, serde: SerializerProtocol) -> None:
        self._chat, self._catalog, self._serde = chat, catalog, serde
        self.changes: Changes = {}
        self.placed: tuple[Any, Spans] = None, []
        """A list of messages whose spans are known already."""

    def store(self, value: Any) -> ValueSlot:
        not_json: list[Any] = []
        packed = self._packed(value, not_json, 0)
        if not not_json and _has_no_text(packed):
            return ValueSlot(packed)
        key, (tag, stored) = new_name(), self._serde.dumps_typed(packed) if not_json else (None, packed)
        self.changes.setdefault(VALUES, {})[key] = stored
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
            if kind is dict and (message := _message_in_dict(value)):
                rest = {key: item for key, item in value.items() if key != "content"}
                return {"@spelled": [self._spans([message]), self._packed(rest, not_json, depth)]}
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
        return self._catalog.spans(self._catalog.identify(messages, self._serde), self.changes)

    def load(self, slot: ValueSlot) -> Any:
        stored = slot.inline if slot.key is None else self._chat.state.get(VALUES, slot.key, GONE)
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
                return self._catalog.messages(value["@messages"], self._serde)
            case "@message":
                return next(iter(self._catalog.messages(value["@message"], self._serde)), GONE)
            case "@spelled":
                spans, rest = value["@spelled"]
                messages = self._catalog.messages(spans, self._serde)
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
