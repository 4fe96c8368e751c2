"""Removing a secret for good: from a conversation with its forks and children, or from all of an owner's."""

import functools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Table, bindparam, delete, select, update

from store.database import remains, schema
from store.database.encoding import decode_text, encode_text
from store.database.session import Mode, Session, among, in_conversation, with_key
from store.errors import InvalidArgument
from store.formats.registry import read, write
from store.formats.secrets import provider_json, redacted, redacted_metadata, redacted_state, unsealed
from store.log import branches, rows
from store.log.append import ANY_MESSAGES
from store.log.calls import read_decision, written_decision
from store.log.conversations import Head, family_of, lock_head, read_head
from store.log.drafts import StoredDraft
from store.log.messages import Location, entries_on
from store.log.retention import scrub
from store.log.rows import Columns
from store.log.state import StateValue, Values
from store.log.transaction import Change, Scope, Shared, Transaction
from store.model import arguments
from store.model.arguments import END
from store.model.json import dumps, is_storable, loads
from store.model.reports import RedactionPreview
from store.model.text import FreeNames, Redactor
from store.tokens import text_tokens

_log = logging.getLogger("store")
_LONGEST_NAME = 180
"""A replacement can make a name in a state longer. Two of these and a number still fit the limit."""

_c = schema.conversations.c
_Find = Callable[[Session, str], Head | None]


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
        for table, (place, changed) in _ROW_SEARCHES.items():
            for row in self._stored(table):
                changes = changed(self, row)
                if self._note_matches(place):
                    self._rows.append(_RowChange(table, row, changes))
        self._state = _StateChanges(Values(log.session, log.id), redactor)
        self._note_matches("state")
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
                is_the_row = with_key(table, *(row[column.name] for column in table.primary_key))
                log.session.run((delete(table) if changes is None else update(table).values(changes)).where(is_the_row))
            self._state.write()
            _forget_digests(log.session, log.id, {change.old.version for change in self._messages})
            _stop_what_is_under_way(log, self._draft)
            log.rewrite(self._messages)


_ROW_SEARCHES: dict[Table, tuple[str, Callable[[RedactionPlan, Columns], Columns | None]]] = {
    schema.conversations: ("the title and metadata", RedactionPlan._description),
    schema.summaries: ("summaries", RedactionPlan._summary),
    schema.prompts: ("stored prompts", RedactionPlan._prompt),
    schema.tool_calls: ("decisions", RedactionPlan._decision),
    schema.windows: ("records of windows", RedactionPlan._record),
}
"""For each table that is searched a row at a time: what a preview calls it, and what a row becomes."""
SEARCHED_TABLES = {*_ROW_SEARCHES, schema.state, schema.draft_chunks, schema.messages, schema.parts}
"""A test holds these to the tables of a conversation that are declared to hold text."""


class _StateChanges:
    """What a redaction changes in the state of a conversation or an owner. Making it writes nothing."""

    def __init__(self, values: Values, redactor: Redactor) -> None:
        self._values, self._new, self._deleted = values, list[StateValue](), list[tuple[str, str]]()
        free_names = functools.cache(lambda namespace: FreeNames(values.keys(namespace)))
        for old in values.all():
            before = redactor.count
            if (new := redacted_state(old.namespace, old.key, values.decoded(old), redactor)) is None:
                self._deleted.append(old[:2])
            elif redactor.count > before:
                namespace = old.namespace if new[0] == old.namespace else new[0][:_LONGEST_NAME]
                key = old.key if new[1] == old.key else new[1][:_LONGEST_NAME]
                key = free_names(namespace).instead_of(old.key if namespace == old.namespace else None, key)
                if (namespace, key) != old[:2]:
                    self._deleted.append(old[:2])
                self._new.append(StateValue(namespace, key, dumps(new[2]) if old.data is None else None, old.data))

    def write(self) -> bool:
        """Says whether there was anything to change."""
        return bool(self._values.change(self._new, deleted=self._deleted) or self._new)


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
    untouched = set(session.column(select(messages.c.version).where(in_conversation(messages, id)).distinct()))
    untouched -= versions
    query = select(appends.c.key, appends.c.version).where(with_key(appends, id), appends.c.digest != ANY_MESSAGES)
    keys = ({"its_key": key} for key, version in session.rows(query) if version not in untouched)
    session.each(update(appends).where(with_key(appends, id, bindparam("its_key"))).values(digest=ANY_MESSAGES), keys)


def _redactor(what: str | re.Pattern[str], replacement: str) -> Redactor:
    if not is_storable(arguments.text(replacement, "replacement")):
        raise InvalidArgument("replacement must not hold NUL or half a character.")
    return Redactor(what, replacement)


def _families(
    session: Session, owner: str | None, ids: Callable[[Collection[str]], list[str]], find: _Find
) -> list[Head]:
    """``ids`` is asked again with all that was found, since a fork may be made until every one is locked."""
    heads: dict[str, Head] = {}
    tried = set[str]()
    while due := set(ids(heads)) - tried - heads.keys():
        tried |= due
        for id in sorted(due):  # Two who lock in one order cannot deadlock.
            if id not in heads and (head := find(session, id)) and head.owner == owner:
                heads |= {member.id: member for member in family_of(session, head, find)}
    return list(heads.values())


def _kin(session: Session, head: Head, find: _Find) -> list[Head]:
    """The conversation's family, and those of all that share a lineage with any of them."""

    def ids(members: Collection[str]) -> list[str]:
        lineages = set(session.column(select(_c.lineage).where(among(session, _c.id, [head.id, *members])))) - {None}
        return [head.id, *session.column(select(_c.id).where(among(session, _c.lineage, lineages)))]

    return _families(session, head.owner, ids, find)


def preview(scope: Scope, what: str | re.Pattern[str], replacement: str) -> list[RedactionPreview]:
    """What `redact` would change: in the conversation first, and then in each other one that it reaches."""
    redactor = _redactor(what, replacement)

    def previews(session: Session, head: Head | None) -> list[RedactionPreview]:
        members = _kin(session, head, read_head) if head else []
        members.sort(key=lambda member: member.id != scope.id)
        plans = (RedactionPlan(Transaction(session, member, scope.saver), redactor) for member in members)
        return [
            RedactionPreview(plan.log.id, plan.log.head.version, dict(plan.places.most_common()), plan.unsealed)
            for plan in plans
        ]

    return scope.read(previews)


def _redact_all(session: Session, shared: Shared, heads: list[Head], redactor: Redactor, *, elsewhere: int = 0) -> int:
    """Returns the places, with those that were found ``elsewhere``.

    A prompt or a tool can hold what only another conversation has stored, so a match stops what is under way in all.
    """
    count, unmatched = elsewhere, []
    for head in heads:
        plan = RedactionPlan(Transaction(session, head, shared.saver), redactor)
        if plan.places:
            plan.carry_out()
        else:
            unmatched.append(plan.log)
        count += plan.places.total()
    for log in unmatched if count else ():
        with log:
            _stop_what_is_under_way(log, log.draft())
    return count


def _stop_what_is_under_way(log: Transaction, draft: StoredDraft | None) -> None:
    """A reply that is still arriving can go on to repeat the secret, so it is discarded even if it has not yet."""
    if draft:
        log.drop_draft(bill=draft.attempts())
    log.date(log.head.updated_at)  # A redaction must not put off `expire`.
    log.raise_version()
    log.touch(redacted_version=log.head.version)


def redact(scope: Scope, what: str | re.Pattern[str], replacement: str, *, expect: int | None) -> int:
    redactor = _redactor(what, replacement)
    with scope.database.session(Mode.WRITE) as session:
        heads = _kin(session, head, lock_head) if (head := scope.head(session)) else []
        log = scope.lock(session)
        log.must_be_at(expect)
        count = _redact_all(session, scope.shared, heads, redactor)
    _log.info("Redacted %d place(s) in conversation %r, its forks and its children.", count, scope.id)
    # Even with no match, the file can still have the bytes of a message that was removed before.
    scrub(scope.database, log.head.owner, "The text is redacted", "redact it again")
    return count


def redact_owner(shared: Shared, owner: str, what: str | re.Pattern[str], replacement: str) -> int:
    redactor, state = _redactor(what, replacement), schema.owner_state
    owned = select(_c.id).where(_c.owner == owner)
    with shared.database.session(Mode.WRITE) as session:

        def ids(members: Collection[str]) -> list[str]:
            parents = [] if members else session.column(owned.where(_c.parent_id.is_(None)))
            return parents or session.column(owned)

        heads = _families(session, owner, ids, lock_head)
        session.rows(select(state.c.key).where(state.c.owner == owner).with_for_update())
        if _StateChanges(Values(session, owner, of_owner=True), redactor).write():
            remains.note(session, owner)
        in_state, redactor.count = redactor.count, 0
        count = _redact_all(session, shared, heads, redactor, elsewhere=in_state)
    _log.info("Redacted %d place(s) of owner %r.", count, owner)
    scrub(shared.database, owner, "The text is redacted", "redact it again")
    return count
