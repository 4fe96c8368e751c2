"""The names by which a thread's checkpoints and writes refer to its messages.

A name stands for a row, or for a copy in the state while the message is no row. The name of a row also gives the name
before it, so a list of any length is mostly one run: its last name and a count.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgspec
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from store import Conversation
from store.integrations.langgraph._forms import Form, form_of
from store.integrations.langgraph._layout import MESSAGES, Changes, damaged, decoded, encoded, new_name
from store.integrations.langgraph._log import Log, Row

Runs = list[list[Any]]
_SEALED = b"\0"
"""It begins a copy that the serializer made. No compressed record begins so."""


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


class Catalog:
    """``log`` finds a `Log` by its name, up to date; or ``None`` if its conversation is gone."""

    def __init__(self, log: Callable[[str], Log | None]) -> None:
        self._log = log
        self._known: dict[str, Known] = {}
        self._stored: dict[str, Any] | None = None
        self._copies: dict[str, Form | None] = {}
        # Forms are never dropped from these two. A graph that is running while its thread is redacted or pruned still
        # has the old messages, and they must not be stored again.
        self._by_id: dict[str | None, tuple[dict[str, Any], Known]] = {}
        self._by_key: dict[Hashable, list[tuple[Form, Known]]] = {}

    def forget_copies(self) -> None:
        self._stored, self._copies = None, {}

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
            found.append((following or rows or equal or [form])[-1])
        return found

    def keep(self, form: Form, changes: Changes) -> Known:
        """Store a copy of a message that is no row."""
        known = self._new(None)
        self._copies[known.name] = form
        value = _SEALED.join([b"", form.sealed[0].encode(), form.sealed[1]]) if form.sealed else form.fields
        changes.setdefault(MESSAGES, {})[known.name] = value
        self._note(known, form)
        return known

    def _new(self, pointer: Pointer | None) -> Known:
        known = Known(new_name(), pointer)
        self._known[known.name] = known
        return known

    def point(self, form: Form, log: Log, row: Row, previous: Known | None, changes: Changes) -> Known:
        """Name a row. Copies of its message give way to it, unless the row is not the whole message."""
        copies = [known for other, known in self._by_key.get(form.key, ()) if other == form and not known.pointer]
        copy = None
        if form != row.form:
            copy = (copies[0] if copies else self.keep(form, changes)).name
        else:
            for known in copies:
                known.pointer = Pointer(log.name, row.id, row.version)
                changes.setdefault(MESSAGES, {})[known.name] = encoded(known.pointer)
        pointer = Pointer(log.name, row.id, row.version, previous and previous.name, copy)
        known = self._new(pointer)
        changes.setdefault(MESSAGES, {})[known.name] = encoded(pointer)
        self._note(known, form)
        return known

    def runs(self, found: Sequence[Known | Form], changes: Changes) -> Runs:
        runs: Runs = []
        for one in found:
            known = one if isinstance(one, Known) else self.keep(one, changes)
            if runs and known.pointer and known.pointer.previous == runs[-1][0]:
                runs[-1][0] = known.name
                runs[-1][1] += 1
            else:
                runs.append([known.name, 1])
        return runs

    def messages(self, runs: Runs, chat: Conversation, serde: SerializerProtocol) -> list[Any]:
        """Those that were deleted are left out."""
        named: list[Known] = []
        for name, count in reversed(runs):
            for _ in range(count):
                if name is None:
                    raise damaged()
                named.append(known := self._known.get(name) or self._read(name, chat))
                name = known.pointer and known.pointer.previous
        messages = []
        for known in reversed(named):
            if (form := self._form(known, chat)) is None:
                continue
            messages.append(message := form.message(serde))
            if form.sealed and isinstance(message, BaseMessage):
                form = form_of(message, serde)
            self._note(known, form)
        return messages

    def _entry(self, name: str, chat: Conversation) -> Pointer | Form | None:
        if self._stored is None:
            self._stored = dict(chat.state.list(MESSAGES))
        value = self._stored.pop(name, None) or chat.state.get(MESSAGES, name)
        if isinstance(value, bytes) and value.startswith(_SEALED):
            _, tag, data = value.split(_SEALED, 2)
            return Form({}, (tag.decode(), data))
        return Form(value) if isinstance(value, dict) else value and decoded(value, Pointer)

    def _read(self, name: str, chat: Conversation) -> Known:
        entry = self._entry(name, chat)
        known = self._known[name] = Known(name, entry if isinstance(entry, Pointer) else None)
        if not isinstance(entry, Pointer):
            self._copies[name] = entry
        return known

    def _form(self, known: Known, chat: Conversation) -> Form | None:
        if known.pointer is None and known.name not in self._copies:
            known.pointer = self._read(known.name, chat).pointer  # Another process may have made it a row.
            self._known[known.name] = known
        if (pointer := known.pointer) is None:
            return self._copies[known.name]
        log = self._log(pointer.log)
        if (row := log and log.row(pointer.id, pointer.version)) is None:
            return None
        # A redaction deletes a copy that it cannot edit, and the row is then the best there is.
        copy = pointer.copy and self._form(self._known.get(pointer.copy) or self._read(pointer.copy, chat), chat)
        return copy or row.form
