"""A conversation as one HTML page that runs no script and loads nothing."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise, takewhile

import msgspec

from store.model.reports import Branch, SentWindow
from store.model.results import ConversationInfo, Entry, Spend
from store.model.steps import Summary
from store.model.window import Window
from store.render.calls import Calls, loops_in
from store.render.templating import speaker, template
from store.repository.conversation import Conversation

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
