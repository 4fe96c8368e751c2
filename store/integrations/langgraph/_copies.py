"""The messages that are no rows, or not yet. Most are a node's output, on its way to the next checkpoint.

A place that such a message leaves is used again for the next. If each had its own, every one would leave a hole in a
SQLite page, which nothing would ever fill.
"""

from typing import Any

from store import Conversation
from store.integrations.langgraph._forms import Form
from store.integrations.langgraph._layout import COPIES, Changes, damaged, new_name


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
