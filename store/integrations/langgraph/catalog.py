"""The names by which a thread's checkpoints and writes refer to its messages, and the values that hold those names.

A name stands for a row, or for a copy in the state while the message is no row. The name of a row also gives the name
before it, so a list of any length is mostly one run: its last name and a count.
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
from store.integrations.langgraph.messages import DEEPEST, Form, Log, Row, form_of, is_scalar
from store.integrations.langgraph.records import (
    COPIES,
    NAMES,
    VALUES,
    Changes,
    Slot,
    damaged,
    decoded,
    encoded,
    new_name,
)

Runs = list[list[Any]]
GONE: Any = object()
"""Stands for a value that a redaction or a prune deleted."""
_DEEPEST = DEEPEST // 2  # A mark adds a level.
_MARKS = frozenset(["@messages", "@message", "@snapshot", "@overwrite", "@send", "@dict", "@spelled"])


class Copies:
    def __init__(self) -> None:
        self._found: dict[str, tuple[str, Form]] = {}
        """By its name, each one's key and form."""
        self._own_keys: set[str] = set()
        self._free_keys: list[str] = []
        self._others: list[tuple[str, str]] = []

    def forget(self) -> None:
        self._found = {}

    def get(self, name: str, chat: Conversation) -> Form | None:
        if name not in self._found:
            for key, value in chat.state.list(COPIES):
                if value is not None:
                    found, form = _read(value)
                    self._found.setdefault(found, (key, form))
        return self._found[name][1] if name in self._found else None

    def add(self, name: str, form: Form, changes: Changes) -> None:
        key = self._free_keys.pop() if self._free_keys else new_name()
        self._own_keys.add(key)
        self._found[name] = key, form
        sealed = form.sealed and b"\0".join([name.encode(), form.sealed[0].encode(), form.sealed[1]])
        changes.setdefault(COPIES, {})[key] = sealed or [name, form.fields]

    def remove(self, name: str, chat: Conversation, changes: Changes) -> None:
        if self.get(name, chat) is None:
            return
        key, _ = self._found.pop(name)
        if key in self._own_keys:
            changes.setdefault(COPIES, {})[key] = None
            self._free_keys.append(key)
        else:
            self._others.append((key, name))

    def finish(self, chat: Conversation) -> None:
        """Once the changes are stored. Only the saver that made a place may use it again, so others' are deleted."""
        while self._others:
            key, name = self._others.pop()
            if (value := chat.state.get(COPIES, key)) is not None and _read(value)[0] == name:
                chat.state.delete(COPIES, key)


def _read(value: Any) -> tuple[str, Form]:
    match value.split(b"\0", 2) if isinstance(value, bytes) else value:
        case [bytes(name), bytes(tag), bytes(data)]:
            return name.decode(), Form({}, (tag.decode(), data))
        case [str(name), dict(fields)]:
            return name, Form(fields)
    raise damaged()


class Pointer(msgspec.Struct, array_like=True, frozen=True):
    log: str
    id: str
    version: int
    previous: str | None = None
    """It never changes, since runs rely on it."""
    copy: str | None = None
    """The name of the message itself, where the row is not the whole of it."""


class Known(msgspec.Struct):
    name: str
    pointer: Pointer | None
    form: Form | None = None
    """What it was when it was last read or written."""


def form_in(one: Known | Form) -> Form:
    """For what `Catalog.identify` gives."""
    form = one.form if isinstance(one, Known) else one
    assert form is not None
    return form


class Catalog:
    """``log`` finds a `Log` by its name, up to date; or ``None`` if its conversation is gone."""

    def __init__(self, chat: Callable[[], Conversation], log: Callable[[str], Log | None]) -> None:
        self._chat, self._log = chat, log
        self._known: dict[str, Known] = {}
        self._stored: dict[str, Any] | None = None
        self.copies = Copies()
        # Forms are never dropped from these two. A graph that is running while its thread is redacted or pruned still
        # has the old messages, and they must not be stored again.
        self._by_id: dict[str | None, tuple[dict[str, Any], Known]] = {}
        self._by_key: dict[Hashable, list[tuple[Form, Known]]] = {}

    def _note(self, known: Known, form: Form) -> None:
        if known.form != form:
            self._by_key.setdefault(form.key, []).append((form, known))
        known.form = form
        if form.id and not form.sealed and (known.pointer or form.id not in self._by_id):
            self._by_id[form.id] = form.fields, known

    def identify(self, messages: Sequence[BaseMessage], serde: SerializerProtocol) -> list[Known | Form]:
        """For each message, what stands for it; or its form, if nothing does."""
        found: list[Known | Form] = []
        for message in messages:
            hit = self._by_id.get(message.id)
            if hit and hit[0] == message.__dict__ and not message.__pydantic_extra__:
                found.append(hit[1])
                continue
            form = form_of(message, serde)
            equal = [known for other, known in self._by_key.get(form.key, ()) if other == form]
            before = found[-1].name if found and isinstance(found[-1], Known) else None
            rows = [known for known in equal if known.pointer]
            following = [known for known in rows if known.pointer and known.pointer.previous == before]
            found.append((following or rows or equal)[-1] if equal else form)
        return found

    def keep(self, form: Form, changes: Changes) -> Known:
        """Store a copy of a message that is no row."""
        known = self._new(None)
        self.copies.add(known.name, form, changes)
        self._note(known, form)
        return known

    def _new(self, pointer: Pointer | None) -> Known:
        known = Known(new_name(), pointer)
        self._known[known.name] = known
        return known

    def point(self, form: Form, log: Log, row: Row, previous: Known | None, changes: Changes) -> Known:
        """Name a row. Copies of its message give way to it, unless the row is not the whole message."""
        copies = [known for other, known in self._by_key.get(form.key, ()) if other == form and not known.pointer]
        copy = None if form == row.form else (copies[0] if copies else self.keep(form, changes)).name
        pointer = Pointer(log.name, row.id, row.version, previous.name if previous else None, copy)
        known, names = self._new(pointer), changes.setdefault(NAMES, {})
        names[known.name] = encoded(pointer)
        for replaced in () if copy else copies:
            replaced.pointer = Pointer(log.name, row.id, row.version)
            names[replaced.name] = encoded(replaced.pointer)
            self.copies.remove(replaced.name, self._chat(), changes)
        self._note(known, form)
        return known

    def runs(self, found: Sequence[Known | Form], changes: Changes, before: Runs | None = None) -> Runs:
        runs = [list(run) for run in before or ()]
        for one in found:
            known = one if isinstance(one, Known) else self.keep(one, changes)
            if runs and known.pointer and known.pointer.previous == runs[-1][0]:
                runs[-1][0] = known.name
                runs[-1][1] += 1
            else:
                runs.append([known.name, 1])
        return runs

    def messages(self, runs: Runs, serde: SerializerProtocol) -> list[Any]:
        """Those that were deleted are left out."""
        named: list[Known] = []
        for name, count in reversed(runs):
            for _ in range(count):
                if name is None:
                    raise damaged()
                named.append(known := self._known.get(name) or self._read(name))
                name = known.pointer and known.pointer.previous
        messages = []
        for known in reversed(named):
            if (form := self._form(known)) is None:
                continue
            messages.append(message := form.message(serde))
            if form.sealed and isinstance(message, BaseMessage):
                form = form_of(message, serde)
            if form is not known.form:
                self._note(known, form)
        return messages

    def _read(self, name: str) -> Known:
        if self._stored is None:
            self._stored = dict(self._chat().state.list(NAMES))
        data = self._stored.pop(name, None) or self._chat().state.get(NAMES, name)
        known = self._known.setdefault(name, Known(name, None))
        known.pointer = decoded(data, Pointer) if data else None
        return known

    def _form(self, known: Known) -> Form | None:
        # If a copy is gone, another saver may have made it a row.
        if known.pointer is None and (copy := self.copies.get(known.name, self._chat())):
            return copy
        if (pointer := known.pointer or self._read(known.name).pointer) is None:
            return None
        log = self._log(pointer.log)
        if log is None or (row := log.row(pointer.id, pointer.version)) is None:
            return None
        # A redaction deletes a copy that it cannot edit, and the row is then the best there is.
        copy = self._form(self._known.get(pointer.copy) or self._read(pointer.copy)) if pointer.copy else None
        return copy or row.form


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
