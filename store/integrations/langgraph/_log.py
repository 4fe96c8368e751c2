"""The rows of one conversation, kept in memory for as long as its version shows that they hold."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from store import Conversation, ConversationInfo, Entry, NotFound, Window
from store.integrations.langgraph._forms import Form, as_row, forms_of_rows

_LONGEST_ID = 256


class Row(msgspec.Struct, frozen=True):
    id: str
    position: int
    version: int
    form: Form


def _rows(entries: list[Entry]) -> list[Row]:
    forms = forms_of_rows([entry.message for entry in entries])
    return [Row(entry.id, entry.position, entry.version, form) for entry, form in zip(entries, forms, strict=False)]


def _branch_in(entries: list[Entry]) -> bool:
    return any(entry.branches > 1 for entry in entries)


class Log:
    def __init__(self, name: str, chat: Conversation) -> None:
        self.name, self.chat = name, chat
        self.version = -1
        self.reloads = 0
        """How often anything but an append has changed the conversation."""
        self.window: Window | None = None
        """What a node was last given for its model. It is recorded with the reply."""
        self._has_branches = False
        self._reset([])

    def _reset(self, rows: list[Row]) -> None:
        self.path: list[Row] = []
        self.on_path: dict[str, Row] = {}
        self._by_key: dict[Hashable, list[Row]] = {}
        self._aside: dict[tuple[str, int], Row | None] = {}
        self._extend(rows)

    def _extend(self, rows: list[Row]) -> None:
        self.path += rows
        for row in rows:
            self.on_path[row.id] = row
            self._by_key.setdefault(row.form.key, []).append(row)

    @property
    def end(self) -> int:
        return self.path[-1].position + 1 if self.path else 0

    def sync(self, info: ConversationInfo | None = None) -> None:
        # The version is read first. If it is behind the rows, the next write fails its `expect`.
        version = (info or self.chat.info()).version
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

    def with_key(self, key: Hashable) -> Sequence[Row]:
        return self._by_key.get(key, ())

    def row(self, id: str, version: int) -> Row | None:
        """On any branch; ``None`` if it was deleted. The version tells alternatives apart that have one id."""
        if (row := self.on_path.get(id)) and row.version == version:
            return row
        if (id, version) not in self._aside:
            entry = self._entry(id)
            if entry and entry.version != version and entry.branches > 1:
                entry = next((one for one in self.chat.branches(id) if (one.id, one.version) == (id, version)), entry)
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

    def has_branched(self, tip: str | None, old_end: str | None) -> bool:
        """Whether the path goes on from ``tip`` with rows that were written after ``old_end``, and in its place."""
        row = self.on_path.get(tip or "")
        if old_end is None or old_end in self.on_path or (tip and row is None):
            return False
        following = next((one for one in self.path if row is None or one.position > row.position), None)
        return bool(following and (old := self._entry(old_end)) and following.version > old.version)

    def set_aside(self, start: int) -> None:
        if start < self.end:
            self.chat.truncate(start, keep=True, expect=self.version)
            self.sync()

    def alternative(self, form: Form, at: int) -> str | None:
        """The id of an equal message that was set aside from this very place."""
        others = _rows([entry for entry in self._alternatives(at) if entry.id not in self.on_path])
        return next((row.id for row in others if row.form.fields == form.fields), None)

    def _alternatives(self, at: int) -> list[Entry]:
        with suppress(NotFound):
            return self.chat.branches(at)
        return []

    def complete(self, output: Form) -> Row | None:
        """Middleware stores an output without its id when a step breaks off. The state's own takes its place."""
        if not (output.id and (call_id := output.fields.get("tool_call_id"))):
            return None
        for row in takewhile(lambda row: row.form.fields["type"] == "tool", reversed(self.path)):
            if row.form.id is None and row.form.fields.get("tool_call_id") == call_id:
                self.chat.replace(row.id, as_row(output), expect=self.version)
                self.sync()
                return self.on_path.get(row.id)
        return None

    def is_free(self, id: str | None) -> bool:
        """Whether a new row can have this id, which must name no other row on any branch."""
        if not id or len(id) > _LONGEST_ID or not id.isprintable() or id in self.on_path:
            return False
        return not self._has_branches or self._entry(id) is None

    def append(self, forms: list[Form], ids: list[str | None], paid: list[bool], at: int) -> list[Row]:
        """``paid`` says of each message whether the ledger has its tokens already."""
        read = [replace(as_row(form), id=id) for form, id in zip(forms, ids, strict=True)]
        messages = [replace(one, usage=None) if again else one for one, again in zip(read, paid, strict=True)]
        window, self.window, is_at_end = self.window, None, at == self.end
        is_reply = window and window.version == self.version and is_at_end and messages[0].role == "assistant"
        done = self.chat.append(
            messages,
            format="anda",
            expect=self.version,
            at=None if is_at_end else at,
            keep=not is_at_end,
            window=window if is_reply else None,
        )
        if is_at_end and all(ids) and (done.position, done.version) == (at, self.version + 1):
            stored = zip(ids, forms_of_rows(messages), strict=True)
            rows = [Row(id or "", position, done.version, form) for position, (id, form) in enumerate(stored, at)]
            self._extend(rows)
            self.version = done.version
            return rows
        self.sync()
        return [row for row in self.path if row.version == done.version and row.position >= done.position]
