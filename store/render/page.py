"""Conversations as HTML pages that run no script and load nothing: one alone, or a folder with an index."""

import functools
import hashlib
import heapq
import html
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from operator import attrgetter
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup
from msgspec import UNSET
from msgspec.structs import replace

from store.api.conversation import Conversation
from store.api.store import Store
from store.errors import BudgetTooSmall
from store.model.json import strict
from store.model.owners import Owner
from store.model.parts import ToolOutput, describe, output_parts
from store.model.reports import Branch, Overview, SentWindow
from store.model.results import ConversationInfo, Entry, Request, as_microseconds
from store.model.steps import Summary
from store.model.window import Edit, Window
from store.render import panes
from store.render.calls import BranchCalls, ShownOutput, loops_in
from store.render.slots import printable
from store.render.words import (
    CACHE_MISSES,
    MEANINGS,
    cost_of,
    counted,
    cut_from,
    dollars,
    ending_of,
    gist,
    in_families,
    speaker,
)
from store.transfer.output import make_folder, write_file
from store.window.policy import Policy

_MOST_MAP_ROWS = 4
_MESSAGES_A_MAP_ROW = 100
_ROW_IN_PAGE = re.compile(rb'<meta name="index-row" content="([^"]*)">')


class Page:
    """What the templates show of one conversation.

    Among other pages, ``file_of`` gives the address for an id, so that a parent and its children can be linked.
    ``elsewhere`` are the failures that lie outside the overview's range.
    """

    def __init__(
        self,
        overview: Overview,
        window: Window | None = None,
        *,
        file_of: Callable[[str], str] | None = None,
        links_to_parent: bool = False,
        elsewhere: Iterable[ShownOutput] = (),
    ) -> None:
        self.overview, self.is_partial = overview, bool(overview.earlier or overview.later)
        self.window, self.file_of, self.links_to_parent = window, file_of, links_to_parent
        self.sent_link: Callable[[int], str] | None = None
        """In the viewer, the address of what the model was sent for a reply."""
        self.entries = overview.path.entries
        self.system_messages = len(list(takewhile(lambda entry: entry.message.role == "system", self.entries)))

        # The lists at the top of the page.
        self.path = BranchCalls(overview.path)
        self.failures = list(heapq.merge(self.path.failures(), elsewhere, key=attrgetter("place")))
        self.failed_children = [child for child in overview.children if child.failures]
        listed = len(self.failures) + len(overview.failed_requests) + sum(child.failures for child in overview.children)
        self.failure_count = max(listed, overview.info.failures)  # The store does not count an output with no call.
        self.next_failure = {failure.anchor: after.anchor for failure, after in pairwise(self.failures)}
        self.loops = loops_in(self.path.calls.values())
        self.repeats = {call.anchor: (at, len(loop)) for loop in self.loops for at, call in enumerate(loop, 1)}
        self.unanswered = [call for call in self.path.calls.values() if call.link.output is None]
        self.interrupted = [entry for entry in self.entries if ending_of(entry.message)]
        self.pinned = {entry.position: entry for entry in self.entries if entry.message.pinned}

        # The map of the tokens.
        self.tokens_by_speaker = Counter[str]()
        for entry in self.entries:
            self.tokens_by_speaker[speaker(entry.message)] += entry.tokens
        self.map_rows = min(_MOST_MAP_ROWS, 1 + len(self.entries) // _MESSAGES_A_MAP_ROW)
        self.percent_a_token = 95 * self.map_rows / max(1, self.tokens_by_speaker.total())

        # What is shown beside a call or a message.
        self.children_of_call: defaultdict[str | None, list[ConversationInfo]] = defaultdict(list)
        for child in overview.children:
            self.children_of_call[child.parent_call].append(child)
        self.summaries_before: defaultdict[int | None, list[Summary]] = defaultdict(list)
        for summary in overview.summaries:
            self.summaries_before[self.position_from(summary.through + 1)].append(summary)
        self.failed_before: defaultdict[int | None, list[Request]] = defaultdict(list)
        for request in overview.failed_requests:
            self._place_request(request)
        self.cut = {entry.position for entry in cut_from(window, self.entries)} if window else set()
        self.edit_anchors: dict[Edit, list[str]] = {}
        self.edit_kinds: defaultdict[str, list[str]] = defaultdict(list)
        if window:
            self._place_edits(window)
        self._place_branches(overview.set_aside)

    def _place_request(self, request: Request) -> None:
        """A failed request is shown before the first message that was stored after it began."""
        earlier, later = self.overview.earlier, self.overview.later
        index = bisect_left(self.entries, request.made_at, key=attrgetter("created_at"))
        if earlier and request.made_at <= earlier.created_at:
            return
        if index < len(self.entries) or not later:
            self.failed_before[self.entries[index].position if index < len(self.entries) else None].append(request)

    def _place_edits(self, window: Window) -> None:
        """An edit is shown at the outputs that it concerns, or else at its message."""
        sent_parts = (part for message in window.messages for part in message.content)
        sent = {describe(part) for part in sent_parts if isinstance(part, ToolOutput)}
        for edit in dict.fromkeys(window.edits):
            if edit.position is None:
                continue
            outputs = [output for output in self.path.outputs_in(edit.position) if output.part.call_id == edit.call_id]
            if len(outputs) > 1 or edit.call_id is None:  # The id does not say which, but the text does.
                outputs = [output for output in outputs if describe(output.part) not in sent]
            self.edit_anchors[edit] = [output.anchor for output in outputs] or [f"m{self.position_from(edit.position)}"]
            for anchor in [output.anchor for output in outputs] or [f"m{edit.position}"]:
                self.edit_kinds[anchor].append(edit.kind)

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
        if sent.cut is None or sent.cut <= self.system_messages:
            return None
        return sent.cut if self.overview.earlier else self.position_from(sent.cut)

    def alternative(self, entry: Entry) -> tuple[int, int]:
        """Which of the alternatives at its position this message is, and how many there are."""
        others = [branch for branch in self.branches_before.get(entry.position, ()) if not branch.parent_branch]
        return 1 + sum(branch.entries[0].created_at < entry.created_at for branch in others), 1 + len(others)

    def html(self, no_window: str = "") -> str:
        """``no_window`` says why the window that was asked for could not be made."""
        row = msgspec.json.encode(_index_row(self)).decode() if self.file_of else None
        return rendered("page.html", page=self, overview=self.overview, no_window=no_window, index_row=row)


class _IndexRow(msgspec.Struct, frozen=True):
    """What the index shows of a page. The page carries it, so that a later export can still list that page."""

    info: ConversationInfo
    opening: str
    calls: int
    failures: int
    """Its own and its children's."""
    loops: int


def _index_row(page: Page) -> _IndexRow:
    info = page.overview.info
    users_texts = (entry.message.text() for entry in page.entries if entry.message.role == "user")
    return _IndexRow(
        info=replace(info, title=info.title and strict(info.title[:300]), metadata=None),
        opening=strict(next(filter(None, users_texts), "")[:200]),
        calls=len(page.path.calls),
        failures=page.failure_count,
        loops=len(page.loops),
    )


def file_name(id: str) -> str:
    """Legal on every file system. The digest tells apart ids that differ only in case or in other characters."""
    readable = re.sub("[^a-z0-9]+", "-", id.lower())[:60].strip("-") or "conversation"
    return f"{readable}-{hashlib.sha256(id.encode()).hexdigest()[:16]}.html"


def write_site(
    store: Store, ids: Iterable[str], folder: Path, policy: Policy | None = None, *, owner: Owner = UNSET
) -> int:
    """Write a page for each conversation and each of its children, then ``index.html``. Returns how many pages.

    One conversation is in memory at a time, and one that is given twice is written once. The index also lists the
    pages that earlier exports left in the folder.
    """
    make_folder(folder)
    written: set[str] = set()
    chats = (store.conversation(id, owner=owner) for id in ids)
    for id in _parents_first(chat.info(totals=False) for chat in chats):
        if id in written:
            continue
        # The totals are added up once for the family, and not again for each level of it.
        top = store.conversation(id, owner=owner)
        family = {member.id: member for member in (top.info(), *top.children(deep=True))}
        for member in family:
            if member not in written:
                _write_page(store.conversation(member, owner=owner), family, folder, policy)
                written.add(member)
    _write_index(folder)
    return len(written)


def _rows_in(folder: Path) -> Iterator[_IndexRow]:
    for path in sorted(folder.glob("*.html")):
        with suppress(OSError, ValueError), path.open("rb") as file:  # The folder may hold other files than ours.
            if carried := _ROW_IN_PAGE.search(file.read(2**16)):
                row = msgspec.json.decode(html.unescape(carried[1].decode()), type=_IndexRow)
                if file_name(row.info.id) == path.name:
                    yield row


def _write_index(folder: Path) -> None:
    """The oldest conversation comes first, and each is followed by its children."""
    rows = {row.info.id: row for row in _rows_in(folder)}
    infos = [row.info for row in rows.values()]
    infos.sort(key=lambda info: info.created_at.timestamp() if info.created_at else 0)
    tops = [info for info in infos if info.parent not in rows]
    depths = {info.id: depth for info, depth in in_families(tops, infos)}
    # The filter keeps the parents of what it shows, or a child would seem to belong to the row above it.
    troubled: set[str | None] = set()
    for id in reversed(depths):
        if rows[id].failures or rows[id].loops or id in troubled:
            troubled |= {id, rows[id].info.parent}
    listed, families = [rows[id] for id in depths], [rows[top.id] for top in tops]
    index = rendered(
        "index.html", rows=listed, families=families, depths=depths, troubled=troubled, file_name=file_name
    )
    write_file(folder / "index.html", index.encode())


def _parents_first(infos: Iterable[ConversationInfo]) -> Iterator[str]:
    """A child's page links to its parent's only if that has been written."""
    children = []
    for info in infos:
        if info.parent is None:
            yield info.id
        else:
            children.append(info)
    yield from (child.id for child in sorted(children, key=attrgetter("created_at")))


def _write_page(chat: Conversation, family: dict[str, ConversationInfo], folder: Path, policy: Policy | None) -> None:
    try:
        window, no_window = chat.window(policy) if policy else None, ""
    except BudgetTooSmall as error:  # One such conversation must not cost the reader all the others.
        window, no_window = None, str(error)
    info, overview = family[chat.id], chat.overview(totals=False)
    overview = replace(overview, info=info, children=[family.get(child.id, child) for child in overview.children])
    has_parent_page = info.parent is not None and (folder / file_name(info.parent)).exists()
    page = Page(overview, window, file_of=file_name, links_to_parent=has_parent_page)
    write_file(folder / file_name(chat.id), page.html(no_window).encode())


def _hides_text(markup: Markup, text: str) -> bool:
    """Whether reading a text as Markdown took any of its characters away."""
    return html.unescape(re.sub("<[^>]*>", "", markup)).split() != panes.uncoloured(text).split()


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def rendered(template: str, /, **values: object) -> str:
    return _templates().get_template(template).render(values)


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
        block=panes.block_of,
        speaker=speaker,
        describe=describe,
        output_parts=output_parts,
        kind=lambda part: type(part).__name__,
        number="{:,}".format,
        counted=counted,
        dollars=dollars,
        cost=cost_of,
        ending=ending_of,
        request_anchor=lambda request: f"r{as_microseconds(request.made_at)}",
        duration=_duration,
        hides_text=_hides_text,
        time="{:%Y-%m-%d %H:%M:%S} UTC".format,
        gist=lambda message: gist(panes.uncoloured(" ".join(map(describe, message.content)))),
        argument_panes=panes.of_arguments,
        output_panes=panes.of_output,
        metadata_panes=panes.of_metadata,
        text_pane=panes.of_text,
    )
    environment.globals.update(BranchCalls=BranchCalls, meanings=MEANINGS, cache_misses=CACHE_MISSES, zip=zip)
    return environment
