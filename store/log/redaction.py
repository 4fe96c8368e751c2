"""Removing a secret from a conversation and its children, for good."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Table, delete, select, update

from store.database import schema
from store.database.encoding import decode_text, encode_text
from store.database.session import Session, in_conversation
from store.errors import InvalidArgument
from store.formats.registry import read, write
from store.formats.secrets import provider_json, redacted, redacted_metadata, redacted_state, unsealed
from store.log import branches, pieces, rows
from store.log.append import ANY_MESSAGES
from store.log.calls import read_decision, written_decision
from store.log.conversations import Head, family_of, lock_head
from store.log.drafts import StoredDraft
from store.log.messages import Location, entries_on
from store.log.retention import scrub
from store.log.rows import Columns
from store.log.state import Values
from store.log.transaction import Change, Scope, Transaction
from store.model import arguments
from store.model.arguments import END
from store.model.json import dumps, is_storable, loads
from store.model.reports import RedactionPreview
from store.model.text import Redactor
from store.tokens import text_tokens


class _RowChange(NamedTuple):
    table: Table
    row: Columns
    changes: Columns | None
    """``None`` deletes the row."""


class RedactionPlan:
    """What a redaction changes in one conversation. Making it writes nothing."""

    def __init__(self, log: Transaction, redactor: Redactor) -> None:
        self.log, self._redactor = log, redactor
        self.places: Counter[str] = Counter()
        """How often each kind of place holds the secret."""
        self.unsealed = 0
        """How many messages lose signed or encrypted content."""
        self._rows: list[_RowChange] = []
        self._messages: list[Change] = []
        self._state_keys = {(row["namespace"], row["key"]) for row in self._stored(schema.state)}
        for table, (place, changed) in _ROW_SEARCHES.items():
            for row in self._stored(table):
                changes = changed(self, row)
                if self._note_matches(place):
                    self._rows.append(_RowChange(table, row, changes))
        self._draft = log.draft()
        if self._draft:
            self._search_draft(self._draft)
        self._search_messages()

    def _stored(self, table: Table) -> Iterator[Columns]:
        return rows.scan(self.log.session, table, self.log.id)

    def _note_matches(self, place: str) -> bool:
        """Put down to ``place`` what the redactor has counted since the last call, and say whether there was any."""
        count, self._redactor.count = self._redactor.count, 0
        self.places += Counter({place: count})
        return count > 0

    def _description(self, row: Columns) -> Columns:
        title = row["title"] and encode_text(self._redactor.text(decode_text(row["title"])))
        metadata = row["metadata"] and dumps(redacted_metadata(loads(row["metadata"]), self._redactor))
        return {"title": title, "metadata": metadata}

    def _summary(self, row: Columns) -> Columns | None:
        text = self._redactor.text(decode_text(row["text"]))
        return {"text": encode_text(text), "tokens": text_tokens(text)} if text.strip() else None

    def _prompt(self, row: Columns) -> Columns:
        items = loads(row["body"])
        if isinstance(items, list) and all(isinstance(item, dict) and "role" in item for item in items):
            system = [redacted(message, self._redactor) for message in read("anda", items)]
            return {"body": dumps(write("anda", system)["messages"])}
        return {"body": dumps(provider_json(items, self._redactor))}

    def _decision(self, row: Columns) -> Columns:
        if (decision := read_decision(row["decision"])) is None:
            return {}
        by, reason = (text and self._redactor.text(text) for text in (decision.by, decision.reason))
        return {"decision": written_decision(replace(decision, by=by, reason=reason))}

    def _record(self, row: Columns) -> None:
        """A record is settings and digests, which mean nothing once they are edited. So one that matches is deleted."""
        for _, text in _texts(loads(row["body"])):
            self._redactor.text(text)

    def _state(self, row: Columns) -> Columns | None:
        stored = row["namespace"], row["key"]
        body, data = Values(self.log.session, self.log.id).joined(row["body"], row["data"], row["files"])
        new = redacted_state(*stored, loads(body or "") if data is None else bytes(data), self._redactor)
        if new is None:
            return None
        namespace, key, value = new
        while (namespace, key) != stored and (namespace, key) in self._state_keys:
            key += "_"
        self._state_keys.add((namespace, key))
        return {"namespace": namespace, "key": key, "body": dumps(value) if data is None else None, "data": data}

    def _search_draft(self, draft: StoredDraft) -> None:
        """The events can hold text that is in no message, such as an echo of the request, so both are searched."""
        for message in draft.messages():
            redacted(message, self._redactor)
        if not self._note_matches("the draft"):
            # A stream cuts its text anywhere, so the pieces under each key are joined.
            by_key = defaultdict(list)
            for key, text in _texts([loads(row["body"]) for row in self._stored(schema.draft_chunks)]):
                by_key[key].append(text)
            for texts in by_key.values():
                self._redactor.text("".join(texts))
            self._note_matches("the draft")

    def _search_messages(self) -> None:
        session, head = self.log.session, self.log.head
        searched, first_exposed = [], END
        for branch in (0, *branches.first_positions(session, head.id)):
            reply_start = None
            for entry in entries_on(session, head, 0, END, branch=branch):
                if entry.message.role != "assistant" or reply_start is None:
                    reply_start = entry.position
                new = redacted(entry.message, self._redactor)
                if has_secret := self._note_matches("branches" if branch else "messages"):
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
                self._messages.append(Change(at, entry, new, range(len(new.content))))

    def carry_out(self) -> None:
        with self.log as log:
            for table, row, changes in self._rows:
                is_the_row = [column == row[column.name] for column in table.primary_key]
                if table is schema.state and changes is not None:
                    changes |= pieces.stored(log.session, log.id, changes["body"], changes["data"])._asdict()
                log.session.run(
                    (delete(table) if changes is None else update(table).values(changes)).where(*is_the_row)
                )
            _forget_digests(log.session, log.id, {change.old.version for change in self._messages})
            # A reply that is still arriving can go on to repeat the secret, so it is discarded even if it has not yet.
            if self._draft:
                log.drop_draft(bill=self._draft.attempts())
            log.rewrite(self._messages)
            log.touch(redacted_version=log.head.version)


_ROW_SEARCHES: dict[Table, tuple[str, Callable[[RedactionPlan, Columns], Columns | None]]] = {
    schema.conversations: ("the title and metadata", RedactionPlan._description),
    schema.summaries: ("summaries", RedactionPlan._summary),
    schema.prompts: ("stored prompts", RedactionPlan._prompt),
    schema.tool_calls: ("decisions", RedactionPlan._decision),
    schema.windows: ("records of windows", RedactionPlan._record),
    schema.state: ("state", RedactionPlan._state),
}
"""For each table that is searched a row at a time: what a preview calls it, and what a row becomes."""
SEARCHED_TABLES = {*_ROW_SEARCHES, schema.draft_chunks, schema.messages, schema.parts}
"""A test holds these to the tables of a conversation that are declared to hold text."""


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


def _forget_digests(session: Session, id: str, versions: set[int]) -> None:
    """Those of the appends that made these versions, and of those whose messages are gone and cannot be searched."""
    appends, messages = schema.appends, schema.messages
    untouched = (
        set(session.column(select(messages.c.version).where(in_conversation(messages, id)).distinct())) - versions
    )
    for row in list(rows.scan(session, appends, id)):
        if row["version"] not in untouched and row["digest"] != ANY_MESSAGES:
            is_the_row = in_conversation(appends, id), appends.c.key == row["key"]
            session.run(update(appends).where(*is_the_row).values(digest=ANY_MESSAGES))


def _redactor(what: str | re.Pattern[str], replacement: str) -> Redactor:
    if not is_storable(arguments.text(replacement, "replacement")):
        raise InvalidArgument("replacement must not hold NUL or half a character.")
    return Redactor(what, replacement)


def preview(scope: Scope, what: str | re.Pattern[str], replacement: str) -> list[RedactionPreview]:
    """What `redact` would change, in the conversation and in each of its descendants."""
    redactor = _redactor(what, replacement)

    def plans(session: Session, head: Head | None) -> list[RedactionPlan]:
        family = family_of(session, head) if head else []
        return [RedactionPlan(Transaction(session, member, scope.saver), redactor) for member in family]

    return [
        RedactionPreview(plan.log.id, plan.log.head.version, dict(plan.places.most_common()), plan.unsealed)
        for plan in scope.read(plans)
    ]


def redact(scope: Scope, what: str | re.Pattern[str], replacement: str, *, expect: int | None) -> int:
    redactor = _redactor(what, replacement)
    with scope.transaction(expect=expect) as log:
        family = family_of(log.session, log.head, lock_head) if log.exists else []
        plans = [RedactionPlan(Transaction(log.session, member, scope.saver), redactor) for member in family]
        count = sum(plan.places.total() for plan in plans)
        for plan in plans:
            if plan.places or (count and plan.log.id == scope.id):
                plan.carry_out()
    # Even with no match, the file can still have the bytes of a message that was removed before.
    scrub(scope.database, "The text is redacted", "redact it again")
    return count
