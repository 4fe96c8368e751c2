"""Conversations as HTML pages that run no script and load nothing: one alone, or a folder with an index."""

import functools
import hashlib
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, takewhile
from operator import attrgetter
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup
from msgspec import UNSET, UnsetType

from store.api.conversation import Conversation
from store.api.store import Store
from store.errors import BudgetTooSmall
from store.model.message import as_resource
from store.model.owners import Everyone
from store.model.parts import Citation, Data, FileData, InlineData, Part, Resource, Text, describe, output_parts
from store.model.reports import Branch, SentWindow
from store.model.results import ConversationInfo, Entry, Spend
from store.model.steps import Summary
from store.model.window import Window
from store.render import panes
from store.render.calls import BranchCalls, loops_in
from store.render.slots import Slots, embedded, is_safe_link, link, markdown, printable
from store.render.words import MEANINGS, counted, cut_from, gist, speaker
from store.transfer.output import make_folder, written_to
from store.window.policy import Policy

_MOST_MAP_ROWS = 4
_MESSAGES_A_MAP_ROW = 100


class Bill(msgspec.Struct, frozen=True):
    cost: float | None
    """The cost of the models that have a price; ``None`` if none has."""
    is_partial: bool
    """Whether a model has no price, or a request reported no usage or broke off."""


def _bill_of(spent: list[Spend]) -> Bill:
    costs = [spend.cost for spend in spent if spend.cost is not None and spend.requests > spend.unmetered]
    return Bill(sum(costs) if costs else None, not all(spend.is_complete for spend in spent))


class Page:
    """What the templates show of one conversation.

    In a folder of pages, ``file_of`` gives the file name for an id, so that a parent and its children can be linked.
    """

    def __init__(
        self,
        chat: Conversation,
        window: Window | None = None,
        *,
        file_of: Callable[[str], str] | None = None,
        links_to_parent: bool = False,
    ) -> None:
        self.overview = chat.overview()
        self.window, self.file_of, self.links_to_parent = window, file_of, links_to_parent
        self.entries = self.overview.path.entries
        self.bill = _bill_of(self.overview.spend)
        self._system_messages = len(list(takewhile(lambda entry: entry.message.role == "system", self.entries)))

        # The lists at the top of the page.
        self.path = BranchCalls(self.overview.path)
        self.failures = self.path.failures()
        self.next_failure = {failure.anchor: after.anchor for failure, after in pairwise(self.failures)}
        self.loops = loops_in(self.path.calls.values())
        self.repeats = {call.anchor: (at, len(loop)) for loop in self.loops for at, call in enumerate(loop, 1)}
        self.unanswered = [call for call in self.path.calls.values() if call.output is None]
        self.interrupted = [entry for entry in self.entries if entry.message.stop_reason == "interrupted"]
        self.pinned = {entry.position: entry for entry in self.entries if entry.message.pinned}

        # The map of the tokens.
        self.tokens_by_speaker = Counter[str]()
        for entry in self.entries:
            self.tokens_by_speaker[speaker(entry.message)] += entry.tokens
        self.map_rows = min(_MOST_MAP_ROWS, 1 + len(self.entries) // _MESSAGES_A_MAP_ROW)
        self.percent_a_token = 95 * self.map_rows / max(1, self.tokens_by_speaker.total())
        self.failed_positions = {failure.place[0] for failure in self.failures}

        # What is shown beside a call or a message.
        self.children_of_call: defaultdict[str | None, list[ConversationInfo]] = defaultdict(list)
        for child in self.overview.children:
            self.children_of_call[child.parent_call].append(child)
        self.summaries_before: defaultdict[int | None, list[Summary]] = defaultdict(list)
        for summary in self.overview.summaries:
            self.summaries_before[self.position_from(summary.through + 1)].append(summary)
        self.cut = {entry.position for entry in cut_from(window, self.entries)} if window else set()
        self.edit_kinds: defaultdict[int | None, list[str]] = defaultdict(list)
        for edit in window.edits if window else ():
            self.edit_kinds[edit.position].append(edit.kind)
        self._place_branches(self.overview.set_aside)

    def _place_branches(self, set_aside: list[Branch]) -> None:
        """A branch is shown where it leaves the current path, followed by the branches that leave it in turn."""
        self.branches = sorted(set_aside, key=lambda branch: (branch.parent_position, branch.entries[0].created_at))
        self.branches_leaving: defaultdict[tuple[int, int], list[Branch]] = defaultdict(list)
        self.branches_before: defaultdict[int | None, list[Branch]] = defaultdict(list)
        shown_before: dict[int, int | None] = {}
        for branch in self.branches:  # A parent branch is listed before its children, so it already has a place.
            position = shown_before.get(branch.parent_branch, self.position_from(branch.parent_position + 1))
            shown_before[branch.number] = position
            self.branches_before[position].append(branch)
            self.branches_leaving[branch.parent_branch, branch.parent_position].append(branch)

    def position_from(self, position: int) -> int | None:
        """That of the first message at or after ``position``, since a prune may have removed the one that was there."""
        index = bisect_left(self.entries, position, key=lambda entry: entry.position)
        return self.entries[index].position if index < len(self.entries) else None

    def window_start(self, sent: SentWindow) -> int | None:
        """``None`` if the window left nothing out."""
        return None if sent.cut is None or sent.cut <= self._system_messages else self.position_from(sent.cut)

    def alternative(self, entry: Entry) -> tuple[int, int]:
        """Which of the alternatives at its position this message is, and how many there are."""
        others = [branch for branch in self.branches_before.get(entry.position, ()) if not branch.parent_branch]
        return 1 + sum(branch.entries[0].created_at < entry.created_at for branch in others), 1 + len(others)

    def html(self, no_window: str = "") -> str:
        """``no_window`` says why the window that was asked for could not be made."""
        return _templates().get_template("page.html").render(page=self, overview=self.overview, no_window=no_window)


class _IndexRow(msgspec.Struct, frozen=True):
    """What the index keeps of a page."""

    info: ConversationInfo
    depth: int
    opening: str
    calls: int
    failures: int
    loops: int
    bill: Bill


def _index_row(page: Page, depth: int) -> _IndexRow:
    users_texts = (entry.message.text() for entry in page.entries if entry.message.role == "user")
    return _IndexRow(
        info=msgspec.structs.replace(page.overview.info, metadata=None),
        depth=depth,
        opening=next(filter(None, users_texts), "")[:200],
        calls=len(page.path.calls),
        failures=len(page.failures) + len(page.overview.failed_requests),
        loops=len(page.loops),
        bill=page.bill,
    )


def file_name(id: str) -> str:
    """Legal on every file system. The digest tells apart ids that differ only in case or in other characters."""
    readable = re.sub("[^a-z0-9]+", "-", id.lower())[:60].strip("-") or "conversation"
    return f"{readable}-{hashlib.sha256(id.encode()).hexdigest()[:16]}.html"


def write_site(
    store: Store,
    ids: Iterable[str],
    folder: Path,
    policy: Policy | None = None,
    *,
    owner: str | Everyone | UnsetType = UNSET,
) -> int:
    """Write a page for each conversation and each of its children, then ``index.html``. Returns how many pages.

    One conversation is in memory at a time, and one that is given twice is written once.
    """
    make_folder(folder)
    rows: dict[str, _IndexRow] = {}
    for info in _parents_first(store.conversation(id, owner=owner).info() for id in ids):
        waiting = [(info.id, 0)]
        while waiting:
            id, depth = waiting.pop()
            if id not in rows:
                page = _write_page(store.conversation(id, owner=owner), folder, policy, links_to_parent=depth > 0)
                rows[id] = _index_row(page, depth)
                waiting += [(child.id, depth + 1) for child in reversed(page.overview.children)]
    with written_to(folder / "index.html") as write:
        write(_templates().get_template("index.html").render(rows=list(rows.values()), file_name=file_name).encode())
    return len(rows)


def _parents_first(infos: Iterable[ConversationInfo]) -> Iterator[ConversationInfo]:
    """A child's page links to its parent's only if that has been written."""
    children = []
    for info in infos:
        if info.parent is None:
            yield info
        else:
            children.append(info)
    yield from sorted(children, key=attrgetter("created_at"))


def _write_page(chat: Conversation, folder: Path, policy: Policy | None, *, links_to_parent: bool) -> Page:
    try:
        window, no_window = chat.window(policy) if policy else None, ""
    except BudgetTooSmall as error:  # One such conversation must not cost the reader all the others.
        window, no_window = None, str(error)
    page = Page(chat, window, file_of=file_name, links_to_parent=links_to_parent)
    with written_to(folder / file_name(chat.id)) as write:
        write(page.html(no_window).encode())
    return page


def _block(part: Part) -> Markup | None:
    """The HTML of a part that people see; ``None`` for thinking, calls and the like."""
    if isinstance(part, Text):
        return Markup(markdown(panes.uncoloured(part.text)))
    if isinstance(part, InlineData):
        return Markup(embedded(part))
    if isinstance(part, FileData):  # A link, even for an image: the page fetches nothing.
        if is_safe_link(part.file_uri):
            return Markup(f"<p>{link(part.file_uri, describe(part))}</p>")
        part = as_resource(part)
    return Markup(Slots().render(part)) if isinstance(part, (Resource, Data, Citation)) else None


def _dollars(cost: float) -> str:
    return "<$0.0001" if 0 < cost < 0.00005 else f"${cost:,.{2 if cost >= 1 else 4}f}"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("store.render"),
        autoescape=True,
        auto_reload=False,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        block=_block,
        speaker=speaker,
        describe=describe,
        output_parts=output_parts,
        kind=lambda part: type(part).__name__,
        number="{:,}".format,
        counted=counted,
        dollars=_dollars,
        time="{:%Y-%m-%d %H:%M:%S} UTC".format,
        gist=lambda message: gist(panes.uncoloured(" ".join(map(describe, message.content)))),
        argument_panes=panes.of_arguments,
        output_panes=panes.of_output,
        metadata_panes=panes.of_metadata,
        text_pane=panes.of_text,
    )
    environment.globals.update(BranchCalls=BranchCalls, meanings=MEANINGS, zip=zip)
    return environment
