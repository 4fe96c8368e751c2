"""Many conversations as a folder of pages, with an index."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import UNSET, UnsetType

from store.errors import BudgetTooSmall
from store.model.results import ConversationInfo
from store.render.page import Bill, Page
from store.render.templating import template
from store.repository.conversation import Conversation
from store.repository.store import Store
from store.window.policy import Policy

_LAST = datetime.max.replace(tzinfo=UTC)
_UNSAFE = re.compile("[^a-z0-9]+")


class _Row(msgspec.Struct, frozen=True):
    """What the index keeps of a page."""

    info: ConversationInfo
    depth: int
    opening: str
    calls: int
    failures: int
    loops: int
    bill: Bill


def file_name(id: str) -> str:
    """Legal on every file system. The digest tells apart ids that differ only in case or in other characters."""
    readable = _UNSAFE.sub("-", id.lower())[:60].strip("-") or "conversation"
    return f"{readable}-{hashlib.sha256(id.encode()).hexdigest()[:16]}.html"


def write_site(
    store: Store, ids: Iterable[str], folder: Path, policy: Policy | None = None, *, owner: str | UnsetType = UNSET
) -> int:
    """Write a page for each conversation and each of its children, then ``index.html``. Returns how many pages.

    One conversation is in memory at a time, and one that is given twice is written once.
    """
    conversation = functools.partial(store.conversation, owner=owner)
    site = _Site(conversation, folder, policy)
    # A child waits until the end, since its page links to its parent's only if that is written too.
    children = []
    for id in ids:
        if (info := conversation(id).info()).parent is None:
            site.add_family(id)
        else:
            children.append((info.created_at or _LAST, id))
    for _, id in sorted(children):  # Parents are older.
        site.add_family(id)
    site.write("index.html", template("index.html").render(rows=list(site.rows.values()), file_name=file_name))
    return len(site.rows)


class _Site:
    def __init__(self, conversation: Callable[[str], Conversation], folder: Path, policy: Policy | None) -> None:
        self._conversation, self._folder, self._policy = conversation, folder, policy
        self.rows: dict[str, _Row] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def add_family(self, id: str) -> None:
        waiting = [(id, 0)]
        while waiting:
            member, depth = waiting.pop()
            if member not in self.rows:
                children = self._add(self._conversation(member), depth)
                waiting += [(child.id, depth + 1) for child in reversed(children)]

    def _add(self, chat: Conversation, depth: int) -> list[ConversationInfo]:
        try:
            window, note = chat.window(self._policy) if self._policy else None, ""
        except BudgetTooSmall as error:  # One such conversation must not cost the reader all the others.
            window, note = None, str(error)
        page = Page(chat, window, file_name, links_to_parent=depth > 0)
        self.write(file_name(chat.id), page.html(note))
        said = (entry.message.text() for entry in page.entries if entry.message.role == "user")
        opening = next(filter(None, said), "")[:200]
        counts = len(page.path.calls), len(page.failures), len(page.loops)
        self.rows[chat.id] = _Row(msgspec.structs.replace(page.info, metadata=None), depth, opening, *counts, page.bill)
        return page.children

    def write(self, name: str, html: str) -> None:
        """A page is replaced whole or not at all."""
        unfinished = self._folder / f"{name}.part"
        try:
            unfinished.write_bytes(html.encode())
            unfinished.replace(self._folder / name)
        finally:
            unfinished.unlink(missing_ok=True)
