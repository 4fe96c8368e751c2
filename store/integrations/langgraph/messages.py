"""LangChain's messages as plain fields, and the names by which checkpoints and writes refer to them.

A name stands for a row, or for a copy in the state while the message is no row. The name of a row also gives the name
before it, so a list of any length is mostly one span: its last name and a count.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec.structs import replace

from store import Conversation, Message, formats
from store.integrations.langgraph.records import COPIES, NAMES, RowPointer, damaged, decoded, encoded, new_name
from store.integrations.run import not_stored

Spans = list[list[Any]]
"""A list of messages, as pairs of a name and how many messages end with it."""
FORMAT: Final = "langchain"
DEEPEST_FIELD: Final = 60
"""Anything deeper is left to the serializer, since the store limits how deep JSON may be."""
_KINDS: Final[dict[str, tuple[type[BaseMessage], dict[str, None]]]] = {
    kind.model_fields["type"].default: (kind, dict.fromkeys(kind.model_fields))
    for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)
}


class MessageDump(msgspec.Struct, frozen=True):
    """What a message was at one moment. The message itself cannot say, since it can be changed in place."""

    fields: dict[str, Any]
    """The message as JSON, with stand-ins for what JSON cannot hold."""
    serialized: tuple[str, bytes] | None = None
    """What the serializer made of it, if ``fields`` are not the whole of it."""

    @property
    def id(self) -> str | None:
        return self.fields.get("id")

    @property
    def key(self) -> Hashable:
        """Equal dumps have equal keys."""
        return self.id or str(self.fields.get("content"))

    def message(self, serde: SerializerProtocol | None = None) -> Any:
        if self.serialized and serde:
            return serde.loads_typed(self.serialized)
        fields = msgspec.to_builtins(self.fields)  # A deep copy.
        kind, names = _KINDS.get(fields.get("type"), (None, {}))
        if kind and fields.keys() == names.keys():
            # These are the fields of a message that was valid. Validating them again would take most of a read.
            message = kind.__new__(kind)
            message.__setstate__(
                {
                    "__dict__": names | fields,  # In the class's order.
                    "__pydantic_fields_set__": set(fields),
                    "__pydantic_extra__": {},
                    "__pydantic_private__": None,
                }
            )
            return message
        try:
            # This too takes only LangChain's own kinds of message, so a stored value cannot name a class.
            return messages_from_dict([{"type": fields["type"], "data": fields}])[0]
        except (KeyError, TypeError, ValueError) as error:
            raise damaged() from error


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value))


def _as_json(value: Any, not_json: list[Any], depth: int = 0) -> Any:
    """A tuple becomes a list, as it does in LangGraph's serializer. What has no JSON form is added to ``not_json``."""
    if is_scalar(value):
        return value
    if depth < DEEPEST_FIELD and type(value) in (list, tuple):
        return [_as_json(item, not_json, depth + 1) for item in value]
    if depth < DEEPEST_FIELD and type(value) is dict and all(type(key) is str for key in value):
        return {key: _as_json(item, not_json, depth + 1) for key, item in value.items()}
    not_json.append(value)
    return not_stored(value)


def dump_of(message: BaseMessage, serde: SerializerProtocol) -> MessageDump:
    not_json: list[Any] = []
    fields = _as_json(message.model_dump(), not_json)
    if type(message).__module__.startswith("langchain_core.messages."):
        return MessageDump(fields, serde.dumps_typed(message) if not_json else None)
    base = next(kind for kind in type(message).__mro__ if kind.__module__.startswith("langchain_core.messages."))
    kind = base.model_fields["type"].default  # type: ignore[attr-defined]
    return MessageDump({**fields, "type": kind if isinstance(kind, str) else "human"}, serde.dumps_typed(message))


def as_row(dump: MessageDump) -> Message:
    return formats.read(FORMAT, [{"type": dump.fields["type"], "data": msgspec.to_builtins(dump.fields)}])[0]


class StateMessage(msgspec.Struct):
    """A message that a graph has. It has no name until it is stored, and no pointer while it is only a copy."""

    dump: MessageDump
    """What it was when it was last read or written."""
    name: str = ""
    pointer: RowPointer | None = None


_UNREAD = MessageDump({})


class Catalog:
    """One thread's names.

    Most copies are a node's output, on its way to the next checkpoint. The key that one leaves is used again for the
    next. If each had its own, every one would leave a hole in a SQLite page, which nothing would ever fill.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, StateMessage] = {}
        self._stored: dict[str, Any] | None = None
        # Dumps are never dropped from these two. A graph that is running while its thread is redacted or pruned still
        # has the old messages, and they must not be stored again.
        self._by_id: dict[str | None, tuple[dict[str, Any], StateMessage]] = {}
        self._by_key: dict[Hashable, list[tuple[MessageDump, StateMessage]]] = {}
        self.copies: dict[str, tuple[str, MessageDump]] = {}
        """By its name, each one's key and dump."""
        self._made_keys: set[str] = set()
        self._free_keys: list[str] = []

    def begin(
        self, chat: Conversation, serde: SerializerProtocol, row_of: Callable[[RowPointer], MessageDump | None]
    ) -> None:
        """Begin one operation. What it is to store is gathered in ``changes``."""
        self.chat, self.serde, self._row_of = chat, serde, row_of
        self.changes: dict[str, dict[str, Any]] = defaultdict(dict)
        self._foreign_copies: list[tuple[str, str]] = []

    def finish(self) -> None:
        """Once the changes are stored. Only the saver that made a key may use it again, so others' are deleted."""
        for key, name in self._foreign_copies:
            if (value := self.chat.state.get(COPIES, key)) is not None and _copy_in(value)[0] == name:
                self.chat.state.delete(COPIES, key)

    def identify(self, messages: Sequence[BaseMessage]) -> list[StateMessage]:
        identified: list[StateMessage] = []
        for message in messages:
            last_seen = self._by_id.get(message.id)
            if last_seen and last_seen[0] == message.__dict__ and not message.__pydantic_extra__:
                identified.append(last_seen[1])
                continue
            equal = self._equal_to(dump := dump_of(message, self.serde))
            previous_name = (identified and identified[-1].name) or None
            rows = [named for named in equal if named.pointer]
            following = [named for named in rows if named.pointer and named.pointer.previous == previous_name]
            identified.append((following or rows or equal or [StateMessage(dump)])[-1])
        return identified

    def _equal_to(self, dump: MessageDump) -> list[StateMessage]:
        return [named for other, named in self._by_key.get(dump.key, ()) if other == dump]

    def _remember(self, named: StateMessage, dump: MessageDump) -> None:
        if named.dump != dump:
            self._by_key.setdefault(dump.key, []).append((dump, named))
        named.dump = dump
        if dump.id and not dump.serialized and (named.pointer or dump.id not in self._by_id):
            self._by_id[dump.id] = dump.fields, named

    def _name(self, dump: MessageDump, pointer: RowPointer | None) -> StateMessage:
        named = StateMessage(_UNREAD, new_name(), pointer)
        self._by_name[named.name] = named
        self._remember(named, dump)
        return named

    def _keep(self, dump: MessageDump) -> StateMessage:
        """Store a copy of a message that is no row."""
        named, key = self._name(dump, None), self._free_keys.pop() if self._free_keys else new_name()
        self._made_keys.add(key)
        self.copies[named.name] = key, dump
        packed = dump.serialized and b"\0".join([named.name.encode(), dump.serialized[0].encode(), dump.serialized[1]])
        self.changes[COPIES][key] = packed or [named.name, dump.fields]
        return named

    def _copy(self, name: str) -> MessageDump | None:
        if name not in self.copies:
            for key, value in self.chat.state.list(COPIES):
                if value is not None:
                    stored_name, dump = _copy_in(value)
                    self.copies.setdefault(stored_name, (key, dump))
        return self.copies[name][1] if name in self.copies else None

    def point(self, dump: MessageDump, row: RowPointer, *, is_whole: bool, previous: str | None) -> StateMessage:
        """Name a row. Copies of its message give way to it, if it ``is_whole``."""
        copies = [named for named in self._equal_to(dump) if not named.pointer]
        copy = None if is_whole else (copies[0] if copies else self._keep(dump)).name
        for replaced in copies if is_whole else ():
            replaced.pointer, self.changes[NAMES][replaced.name] = row, encoded(row)
            key = self.copies.pop(replaced.name)[0] if self._copy(replaced.name) else ""
            if key in self._made_keys:
                self.changes[COPIES][key] = None
                self._free_keys.append(key)
            elif key:
                self._foreign_copies.append((key, replaced.name))
        named = self._name(dump, pointer := replace(row, previous=previous, copy=copy))
        self.changes[NAMES][named.name] = encoded(pointer)
        return named

    def spans(self, messages: Sequence[StateMessage], before: Sequence[list[Any]] = ()) -> Spans:
        spans = [list(span) for span in before]
        for message in messages:
            named = message if message.name else self._keep(message.dump)
            if spans and named.pointer and named.pointer.previous == spans[-1][0]:
                spans[-1] = [named.name, spans[-1][1] + 1]
            else:
                spans.append([named.name, 1])
        return spans

    def messages(self, spans: Spans) -> list[Any]:
        """Those that were deleted are left out."""
        chain: list[StateMessage] = []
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
            messages.append(message := dump.message(self.serde))
            if isinstance(message, BaseMessage) and (dump.serialized or len(dump.fields) < len(message.__dict__)):
                dump = dump_of(message, self.serde)
            if dump is not named.dump:
                self._remember(named, dump)
        return messages

    def _read(self, name: str) -> StateMessage:
        if self._stored is None:
            self._stored = dict(self.chat.state.list(NAMES))
        data = self._stored.pop(name, None) or self.chat.state.get(NAMES, name)
        named = self._by_name.setdefault(name, StateMessage(_UNREAD, name))
        named.pointer = decoded(data, RowPointer) if data else None
        return named

    def _dump(self, named: StateMessage) -> MessageDump | None:
        # If a copy is gone, another saver may have made it a row.
        if named.pointer is None and (copy := self._copy(named.name)):
            return copy
        if (pointer := named.pointer or self._read(named.name).pointer) is None or not (row := self._row_of(pointer)):
            return None
        # A redaction deletes a copy that it cannot edit, and the row is then the best there is.
        copy = self._dump(self._by_name.get(pointer.copy) or self._read(pointer.copy)) if pointer.copy else None
        return copy or row


def _copy_in(value: Any) -> tuple[str, MessageDump]:
    match value.split(b"\0", 2) if isinstance(value, bytes) else value:
        case [bytes(name), bytes(tag), bytes(data)]:
            return name.decode(), MessageDump({}, (tag.decode(), data))
        case [str(name), dict(fields)]:
            return name, MessageDump(fields)
    raise damaged()
