"""Working out what a redaction changes in one conversation, without writing anything."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from store.database import branches, redacting, tables
from store.database.codec import decode_text, encode_text
from store.database.conversations import Head
from store.database.entries import entries_on
from store.database.locating import Location
from store.database.redacting import Columns, StoredRow
from store.database.session import Session
from store.formats.registry import read, write
from store.formats.secrets import provider_json, redacted, unsealed
from store.model.json import dumps, loads
from store.model.text import Redactor
from store.repository.changing import Change
from store.repository.draft_saver import LiveDraft
from store.repository.drafts import StoredDraft
from store.tokens import text_tokens


class RedactionPlan:
    def __init__(self, session: Session, head: Head, redactor: Redactor, live: LiveDraft | None) -> None:
        """``live`` has the events of the draft that this store's own writer has not saved yet."""
        self._session, self.head, self._redactor = session, head, redactor
        self.places: Counter[str] = Counter()
        """How often each kind of place holds the secret."""
        self.rows: list[tuple[StoredRow, Columns | None]] = []
        """Each with the columns to change, or ``None`` if it is to be deleted."""
        self.messages: list[Change] = []
        self.unsealed = 0
        """How many messages lose signed or encrypted content."""
        rows = functools.partial(redacting.rows, session, head.id)
        self._search("the title and metadata", rows(tables.conversations), self._description)
        self._search("summaries", rows(tables.summaries), self._summary)
        self._search("stored prompts", rows(tables.prompts), self._prompt)
        self._search("records of windows", rows(tables.windows), self._record)
        self._search_state(rows(tables.state))
        self.draft = None if head.draft_mark is None else StoredDraft(session, head.id, live)
        if self.draft:
            self._search_draft(self.draft, [row["body"] for row in rows(tables.draft_chunks)])
        self._search_messages()

    def _found(self, place: str) -> bool:
        """Book the places that the redactor has counted since the last call."""
        count, self._redactor.count = self._redactor.count, 0
        self.places += Counter({place: count})
        return count > 0

    def _search(self, place: str, rows: list[StoredRow], changed: Callable[[Columns], Columns | None]) -> None:
        for row in rows:
            changes = changed(row)
            if self._found(place):
                self.rows.append((row, changes))

    def _json(self, column: str | None) -> str | None:
        return column and dumps(self._redactor.value(loads(column)))

    def _description(self, row: Columns) -> Columns:
        title = row["title"] and encode_text(self._redactor.text(decode_text(row["title"])))
        return {"title": title, "metadata": self._json(row["metadata"])}

    def _summary(self, row: Columns) -> Columns | None:
        text = self._redactor.text(decode_text(row["text"]))
        return {"text": encode_text(text), "tokens": text_tokens(text)} if text.strip() else None

    def _prompt(self, row: Columns) -> Columns:
        items = loads(row["body"])
        if isinstance(items, list) and all(isinstance(item, dict) and "role" in item for item in items):
            system = [redacted(message, self._redactor) for message in read("anda", items)]
            return {"body": dumps(write("anda", system)["messages"])}
        return {"body": dumps(provider_json(items, self._redactor))}

    def _record(self, row: Columns) -> None:
        """A record is settings and digests, which mean nothing once they are edited. So one that matches is deleted."""
        for _, text in _texts(loads(row["body"])):
            self._redactor.text(text)

    def _search_state(self, rows: list[StoredRow]) -> None:
        names = {(row["namespace"], row["key"]) for row in rows}
        for row in rows:
            namespace, key = map(self._redactor.text, (row["namespace"], row["key"]))
            while (namespace, key) != (row["namespace"], row["key"]) and (namespace, key) in names:
                key += "_"
            names.add((namespace, key))
            changes = {"namespace": namespace, "key": key, "body": self._json(row["body"])}
            is_opaque = row["data"] is not None and self._redactor.is_in(bytes(row["data"]))
            if self._found("state"):
                self.rows.append((row, None if is_opaque else changes))

    def _search_draft(self, draft: StoredDraft, chunks: list[str]) -> None:
        """The events can hold text that is in no message, such as an echo of the request, so both are searched."""
        for message in draft.messages():
            redacted(message, self._redactor)
        if not self._found("the draft"):
            # A stream cuts its text anywhere, so the pieces under each key are joined.
            pieces = defaultdict(list)
            for key, text in _texts(list(map(loads, chunks))):
                pieces[key].append(text)
            for texts in pieces.values():
                self._redactor.text("".join(texts))
            self._found("the draft")

    def _search_messages(self) -> None:
        session, head = self._session, self.head
        searched, first_exposed = [], branches.END
        for branch in (0, *branches.first_positions(session, head.id)):
            reply_start = None
            for entry in entries_on(session, head, branch, 0, branches.END):
                if entry.message.role != "assistant" or reply_start is None:
                    reply_start = entry.position
                new = redacted(entry.message, self._redactor)
                if has_secret := self._found("branches" if branch else "messages"):
                    first_exposed = min(first_exposed, reply_start)
                searched.append((Location(branch, entry.position), entry, new if has_secret else entry.message))
        # The model may also have read it in its prompt, in a summary, or in a message that has been pruned since.
        is_pruned = head.message_count < head.next_position
        if self.places.keys() & {"stored prompts", "summaries"} or (self.places and is_pruned):
            first_exposed = 0
        for at, entry, new in searched:
            if at.position >= first_exposed and (opened := unsealed(new)) != new:
                new, self.unsealed = opened, self.unsealed + 1
            if new is not entry.message:
                self.messages.append(Change(at, entry, new, range(len(new.content))))


def _texts(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every string in JSON, with the keys that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, path)
