"""Conversations as HTML pages that run no script and load nothing: one alone, or a folder with an index."""

import functools
import hashlib
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup
from msgspec import UNSET, UnsetType

from store.errors import BudgetTooSmall
from store.model.json import strict
from store.model.message import ROLES, Message, as_resource
from store.model.parts import (
    Citation,
    Data,
    FileData,
    InlineData,
    Part,
    Resource,
    Text,
    ToolOutput,
    describe,
    output_parts,
)
from store.model.reports import Branch, SentWindow
from store.model.results import ConversationInfo, Entry, Spend
from store.model.steps import Summary
from store.model.window import Window
from store.render import panes
from store.render.calls import Calls, loops_in, one_line
from store.render.panes import uncoloured
from store.render.slots import Slots, anchor, embedded, is_safe_link, markdown
from store.render.words import MEANINGS
from store.repository.conversation import Conversation
from store.repository.store import Store
from store.window.policy import Policy

_MAP_ROWS = 4


class Bill(msgspec.Struct, frozen=True):
    cost: float | None
    """The cost of the models that have a price; ``None`` if none has."""
    is_partial: bool
    """Whether a model has no price, or a reply reported no usage."""


def bill_of(spend: list[Spend]) -> Bill:
    costs = [one.cost for one in spend if one.cost is not None and one.requests > one.unmetered]
    return Bill(sum(costs) if costs else None, any(one.cost is None or one.unmetered for one in spend))


class Page:
    """All that the templates show of one conversation.

    ``file_of`` gives the file name of a parent's or child's page.
    """

    def __init__(
        self,
        chat: Conversation,
        window: Window | None = None,
        file_of: Callable[[str], str] | None = None,
        *,
        links_to_parent: bool = False,
    ) -> None:
        whole = chat.overview()
        self.info, self.windows, self.spend, self.children = whole.info, whole.windows, whole.spend, whole.children
        self.entries, self.summaries, self.bill = whole.path.entries, whole.summaries, bill_of(whole.spend)
        self.window, self.file_of, self.links_to_parent = window, file_of, links_to_parent
        self.draft = [part for message in whole.draft for part in message.content]
        self._positions = [entry.position for entry in self.entries]
        self._system_messages = len(list(takewhile(lambda entry: entry.message.role == "system", self.entries)))

        self.path = Calls(whole.path)
        self.failures = self.path.failures()
        self.next_failure = {one.anchor: after.anchor for one, after in pairwise(self.failures)}
        self.loops = loops_in(self.path.calls.values())
        self.repeats = {call.anchor: (at, len(loop)) for loop in self.loops for at, call in enumerate(loop, 1)}
        self.unanswered = [call for call in self.path.calls.values() if call.output is None]
        self.interrupted = [entry for entry in self.entries if entry.message.stop_reason == "interrupted"]
        self.pinned = {entry.position: entry for entry in self.entries if entry.message.pinned}

        self.tokens_by_speaker = Counter[str]()
        for entry in self.entries:
            self.tokens_by_speaker[speaker(entry.message)] += entry.tokens
        self.map_rows = min(_MAP_ROWS, 1 + len(self.entries) // 100)
        self.percent_a_token = 95 * self.map_rows / max(1, self.tokens_by_speaker.total())
        self.failed_positions = {one.place[0] for one in self.failures}

        self.children_of_call: defaultdict[str | None, list[ConversationInfo]] = defaultdict(list)
        for child in self.children:
            self.children_of_call[child.parent_call].append(child)
        self.summaries_before: defaultdict[int | None, list[Summary]] = defaultdict(list)
        for summary in self.summaries:
            self.summaries_before[self.position_from(summary.through + 1)].append(summary)
        self._place_branches(whole.set_aside)
        self._note_the_window(window)

    def _place_branches(self, set_aside: list[Branch]) -> None:
        """A branch stands where it leaves the current path, followed by those that leave it in turn."""
        self.branches = sorted(set_aside, key=lambda one: (one.parent_position, one.entries[0].created_at))
        self.leaving: defaultdict[tuple[int, int], list[Branch]] = defaultdict(list)
        self.branches_before: defaultdict[int | None, list[Branch]] = defaultdict(list)
        places: dict[int, int | None] = {}
        for branch in self.branches:  # A parent branch is listed before its children, so it already has a place.
            is_nested = branch.parent_branch in places
            place = places[branch.parent_branch] if is_nested else self.position_from(branch.parent_position + 1)
            places[branch.number] = place
            self.branches_before[place].append(branch)
            self.leaving[branch.parent_branch, branch.parent_position].append(branch)

    def _note_the_window(self, window: Window | None) -> None:
        self.cut: set[int] = set()
        self.edits: defaultdict[int | None, dict[str, None]] = defaultdict(dict)
        if window:
            self.cut = {position for position in self._positions if position < window.cut} - set(window.positions)
            for edit in window.edits:
                self.edits[edit.position][edit.kind] = None

    def position_from(self, position: int) -> int | None:
        """The first message at or after ``position``, which a prune may have taken."""
        at = bisect_right(self._positions, position - 1)
        return self._positions[at] if at < len(self._positions) else None

    def window_start(self, sent: SentWindow) -> int | None:
        """``None`` if the window left nothing out."""
        cut = sent.cut
        return None if cut is None or cut <= self._system_messages else self.position_from(cut)

    def alternative(self, entry: Entry) -> tuple[int, int]:
        """Which of the alternatives at its position this message is, and how many there are."""
        others = [one for one in self.branches_before.get(entry.position, ()) if not one.parent_branch]
        return 1 + sum(one.entries[0].created_at < entry.created_at for one in others), 1 + len(others)

    def calls_of(self, branch: Branch) -> Calls:
        return Calls(branch, f"b{branch.number}")

    def html(self, note: str = "") -> str:
        return template("page.html").render(page=self, note=note)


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


_OPEN_STATUSES = {
    "pending": "No output has come, so it is not known whether the tool ran.",
    "waiting": "It waits for approval, and has not been run.",
    "void": "It must not be run.",
}
_slots = Slots()


def speaker(message: Message) -> str:
    if message.content and all(isinstance(part, ToolOutput) for part in message.content):
        return "tool"
    return message.role if message.role in ROLES else "other"


def _block(part: Part) -> Markup | None:
    """The HTML of a part that people see; ``None`` for the model's and the tools' workings."""
    if isinstance(part, Text):
        return Markup(markdown(uncoloured(part.text)))
    if isinstance(part, InlineData):
        return Markup(embedded(part))
    if isinstance(part, FileData):  # A link, even for an image: the page fetches nothing.
        linked = is_safe_link(part.file_uri)
        return Markup(f"<p>{anchor(part.file_uri, describe(part))}</p>" if linked else _slots.render(as_resource(part)))
    return Markup(_slots.render(part)) if isinstance(part, (Resource, Data, Citation)) else None


def _printable(value: Any) -> Any:
    return strict(value).replace("\0", "\ufffd") if type(value) is str else value


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _dollars(cost: float) -> str:
    return "<$0.0001" if 0 < cost < 0.00005 else f"${cost:,.{2 if cost >= 1 else 4}f}"


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("store.render"),
        autoescape=True,
        auto_reload=False,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        block=_block,
        speaker=speaker,
        describe=describe,
        held=output_parts,
        kind=lambda part: type(part).__name__,
        number="{:,}".format,
        counted=_counted,
        dollars=_dollars,
        time=_time,
        gist=lambda message: one_line(uncoloured(" ".join(map(describe, message.content)))),
        argument_panes=panes.of_arguments,
        output_panes=panes.of_output,
        metadata_panes=panes.of_metadata,
        text_pane=panes.of_text,
    )
    environment.globals.update(meanings=MEANINGS, open_statuses=_OPEN_STATUSES, zip=zip)
    return environment


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)
