"""LangChain's messages as plain fields, and a cache of the rows that hold them."""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Final

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage, messages_from_dict
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec.structs import replace

from store import Attempt, Conversation, ConversationInfo, Entry, Message, NotFound, formats
from store.integrations.langgraph.records import damaged
from store.integrations.run import Run, not_stored

FORMAT: Final = "langchain"
DEEPEST_FIELD: Final = 60
"""Anything deeper is left to the serializer, since the store limits how deep JSON may be."""
_KINDS: Final[dict[str, tuple[type[BaseMessage], dict[str, None]]]] = {
    kind.model_fields["type"].default: (kind, dict.fromkeys(kind.model_fields))
    for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)
}
_LONGEST_ID = 256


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

    def message(self, serde: SerializerProtocol) -> Any:
        if self.serialized:
            return serde.loads_typed(self.serialized)
        fields = msgspec.to_builtins(self.fields)  # A deep copy.
        kind, names = _KINDS.get(fields.get("type"), (None, {}))
        if kind and fields.keys() == names.keys():
            # These are the fields of a message that was valid. Validating them again would take most of a read.
            message = kind.__new__(kind)
            message.__setstate__(
                {
                    "__dict__": names | fields,  # In the class's order, which `LastMessages` relies on.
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


def dumps_of_rows(messages: list[Message]) -> list[MessageDump]:
    written = formats.write(FORMAT, messages)["messages"]
    if len(written) > len(messages) > 1:  # A row from another format can be several of LangChain's messages.
        return [dumps_of_rows([message])[0] for message in messages]
    return [MessageDump({**item["data"], "type": item["type"]}) for item in written]


class MessageRow(msgspec.Struct, frozen=True):
    """A message that is stored in the conversation itself, and not in its state."""

    id: str
    position: int
    version: int
    dump: MessageDump


def _rows(entries: list[Entry]) -> list[MessageRow]:
    dumps = dumps_of_rows([entry.message for entry in entries])
    for entry, dump in zip(entries, dumps, strict=False):
        dump.fields.setdefault("id", entry.id)  # The host has written this row. LangGraph would make up a new id.
    return [
        MessageRow(entry.id, entry.position, entry.version, dump) for entry, dump in zip(entries, dumps, strict=False)
    ]


def _characters(value: Any) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _branch_in(entries: list[Entry]) -> bool:
    return any(entry.branches > 1 for entry in entries)


class ThreadLog:
    """The rows of one conversation, kept in memory for as long as its version shows that they hold."""

    def __init__(self, name: str, run: Run) -> None:
        self.name, self.run = name, run
        self.version = -1
        self.reloads = 0
        """How often anything but an append has changed the conversation."""
        self._has_branches = False
        self._reset([])

    @property
    def chat(self) -> Conversation:
        return self.run.chat

    def _reset(self, rows: list[MessageRow]) -> None:
        self.path: list[MessageRow] = []
        self.characters = 0
        """Of the path's messages. Unlike their tokens, these count a file by its size."""
        self.on_path: dict[str, MessageRow] = {}
        self._by_key: dict[Hashable, list[MessageRow]] = {}
        self._aside: dict[tuple[str, int], MessageRow | None] = {}
        self._extend(rows)

    def _extend(self, rows: list[MessageRow]) -> None:
        self.path += rows
        for row in rows:
            self.characters += _characters(row.dump.fields)
            self.on_path[row.id] = row
            self._by_key.setdefault(row.dump.key, []).append(row)

    @property
    def end(self) -> int:
        return self.path[-1].position + 1 if self.path else 0

    def sync(self, info: ConversationInfo | None = None) -> None:
        # The version is read first. If it is behind the rows, the next write fails its `expect`.
        version = (info or self.chat.info(totals=False)).version
        if version != self.version and not self._caught_up(version):
            entries = self.chat.entries() if version else []
            self._reset(_rows(entries))
            self._has_branches = _branch_in(entries) or bool(version and self._alternatives(self.end))
            self.reloads += 1
        self.version = version

    def _caught_up(self, version: int) -> bool:
        """Take in what others have appended, if that accounts for every version since."""
        if not self.path or version < self.version:
            return False
        entries = self.chat.entries(start=self.end - 1)
        last, rows = self.path[-1], _rows(entries)
        if not rows or (rows[0].id, rows[0].version) != (last.id, last.version):
            return False
        if {row.version for row in rows[1:]} != set(range(self.version + 1, version + 1)):
            return False
        self._extend(rows[1:])
        self._has_branches |= _branch_in(entries)
        return True

    def with_key(self, key: Hashable) -> Sequence[MessageRow]:
        return self._by_key.get(key, ())

    def row(self, id: str, version: int) -> MessageRow | None:
        """On any branch; ``None`` if it was deleted. The version tells alternatives apart that have one id."""
        if (row := self.on_path.get(id)) and row.version == version:
            return row
        if (id, version) not in self._aside:
            entry = self._entry(id)
            if entry and entry.version != version and entry.branches > 1:
                # Of the alternatives that share an id, only one is listed under it.
                same = (other for other in self.chat.branches(id) if other.message.id == id)
                entry = next((other for other in same if other.version == version), entry)
            self._aside[id, version] = _rows([entry])[0] if entry else None
        return self._aside[id, version]

    def _entry(self, id: str) -> Entry | None:
        with suppress(NotFound):
            return self.chat.entry(id)
        return None

    def switch(self, id: str) -> None:
        with suppress(NotFound):  # A prune took it, so there is nothing to go back to.
            self.chat.switch(id, expect=self.version)
            self.sync()

    def set_aside(self, start: int) -> None:
        if start < self.end:
            self.chat.truncate(start, keep=True, expect=self.version)
            self.sync()

    def alternative(self, dump: MessageDump, at: int) -> str | None:
        """The id of an equal message that was set aside from this very place."""
        others = _rows([entry for entry in self._alternatives(at) if entry.id not in self.on_path])
        return next((row.id for row in others if row.dump.fields == dump.fields), None)

    def _alternatives(self, at: int) -> list[Entry]:
        with suppress(NotFound):
            return self.chat.branches(at)
        return []

    def complete(self, output: MessageDump) -> MessageRow | None:
        """Middleware stores an output without its id when a step breaks off. The state's own takes its place."""
        if not (output.id and (call_id := output.fields.get("tool_call_id"))):
            return None
        for row in takewhile(lambda row: row.dump.fields["type"] == "tool", reversed(self.path)):
            if row.dump.id is None and row.dump.fields.get("tool_call_id") == call_id:
                self.chat.replace(row.id, as_row(output), expect=self.version)
                self.sync()
                return self.on_path.get(row.id)
        return None

    def was_removed(self, id: str | None) -> bool:
        """Whether this run has stored a message that is now on no branch."""
        return bool(id and self.run.has_stamp(id) and id not in self.on_path and self._entry(id) is None)

    def is_free(self, id: str | None) -> bool:
        """Whether a new row can have this id, which must name no other row on any branch."""
        if not id or len(id) > _LONGEST_ID or not id.isprintable() or id in self.on_path:
            return False
        return not self.run.has_stamp(id) and (not self._has_branches or self._entry(id) is None)

    def append(self, dumps: list[MessageDump], ids: list[str | None], billed: list[bool], at: int) -> list[MessageRow]:
        """``billed`` says of each message whether the ledger has its request already."""
        messages, is_at_end = (
            [replace(as_row(dump), id=id) for dump, id in zip(dumps, ids, strict=True)],
            at == self.end,
        )
        replies = [
            (message, known) for message, known in zip(messages, billed, strict=True) if message.role == "assistant"
        ]
        is_billed = any(known for _, known in replies)
        options: dict[str, Any] = {} if is_at_end else {"at": at, "keep": True, "window": None}
        appended = self.run.add(messages, is_billed=is_billed, expect=self.version, **options)
        assert appended is not None
        for reply in (message for message, known in replies if is_billed and not known):
            self.chat.bill(Attempt().end(reply))
        if is_at_end and all(ids) and (appended.position, appended.version) == (at, self.version + 1):
            stored = zip(ids, dumps_of_rows(messages), strict=True)
            rows = [
                MessageRow(id or "", position, appended.version, dump) for position, (id, dump) in enumerate(stored, at)
            ]
            self._extend(rows)
            self.version = appended.version
            return rows
        self.sync()
        return [row for row in self.path if row.version == appended.version and row.position >= appended.position]
