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
from store.integrations.langgraph._copies import Copies
from store.integrations.langgraph._forms import Form, form_of
from store.integrations.langgraph._layout import NAMES, Changes, damaged, decoded, encoded, new_name
from store.integrations.langgraph._log import Log, Row

Runs = list[list[Any]]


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
