"""The messages of the checkpoint that was stored last. The next one mostly begins with them, and only adds to them."""

from datetime import UTC, datetime
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from langchain_core.messages import BaseMessage

from store.integrations.langgraph._catalog import Known, Runs, form_in
from store.integrations.langgraph._forms import Form

_FIELDS, _SURPLUS = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
_EMPTY: dict[type, Any] = {dict: {}, list: []}
"""Most fields are empty. With one object for them all, a comparison has less memory to read."""


class Listed:
    """Times are spelled as a checkpoint's ``ts`` is, so they compare as text."""

    def __init__(self) -> None:
        self.messages: list[BaseMessage] = []
        self.runs: Runs = []
        self.last: Known | None = None
        self._values: list[Any] = []
        """Those of all the messages' fields. One flat list is compared faster than a dict for each message."""
        self._made_at, self._compared_at = "", _now()

    def begins(self, messages: list[BaseMessage], made_at: str) -> bool:
        """A node can change any message in place, so all their fields must be compared.

        Where quick nodes run ahead of the saver, one comparison serves all the checkpoints that were made before it.
        """
        same = messages[: len(self.messages)]
        is_covered = self._made_at < made_at < self._compared_at
        if is_covered and len(same) == len(self.messages) and all(map(is_, same, self.messages)):
            return True
        now, values = _now(), list(chain.from_iterable(map(dict.values, map(_FIELDS, same))))
        if values != self._values or any(map(_SURPLUS, same)):
            return False
        self.messages, self._compared_at = same, now
        return True

    def extend(self, messages: list[BaseMessage], added: list[Known | Form], runs: Runs, made_at: str) -> None:
        """``added`` stands for the new messages. Their own texts are kept, since the same object compares at once."""
        for message, one in zip(messages[len(self.messages) :], added, strict=True):
            fields = form_in(one).fields
            for name, value in message.__dict__.items():
                kept = value if type(value) is str and value == fields.get(name) else fields.get(name)
                self._values.append(kept or _EMPTY.get(type(kept), kept))
        if added:
            self.last = added[-1] if isinstance(added[-1], Known) else None
        self.messages, self.runs, self._made_at = list(messages), runs, made_at


def _now() -> str:
    return datetime.now(UTC).isoformat()
