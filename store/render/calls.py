"""Each call with its output, and which of them failed or went round in a loop."""

from collections.abc import Iterable

import msgspec

from store.model.json import as_text, strict
from store.model.parts import ToolCall, ToolOutput, output_parts, output_text, part_tokens
from store.model.reports import Branch, CallLink
from store.model.results import Entry
from store.model.steps import Place, make_ref
from store.render.panes import main_text, uncoloured
from store.render.words import gist

_LOOP_REACH = 10
"""A call is a repeat if the same one was made at most this many calls before."""


class ShownOutput(msgspec.Struct, frozen=True):
    anchor: str
    place: Place
    name: str
    """The tool's name, which is taken from the call since some providers' outputs have none."""
    part: ToolOutput
    failed: bool | None
    """The stored verdict; ``None`` if nothing says whether the tool succeeded."""

    @property
    def text(self) -> str:
        return output_text(self.part) if output_parts(self.part) else main_text(self.part.output)

    @property
    def tokens(self) -> int:
        return part_tokens(self.part)

    @property
    def gist(self) -> str:
        """The output's beginning, or for a traceback its last line, which names the error."""
        text = uncoloured(self.text).strip()
        return gist(text.rpartition("\n")[2] if text.startswith("Traceback") else text)


class ShownCall(msgspec.Struct, frozen=True):
    anchor: str
    position: int
    part: ToolCall
    link: CallLink
    output: ShownOutput | None
    """It is also ``None`` if the link leads to a later page."""

    @property
    def outcome(self) -> str:
        """The status, except that "ok" is claimed only where a flag or a mark says so."""
        is_unsure = self.link.status == "ok" and (not self.output or self.output.failed is None)
        return "answered" if is_unsure else self.link.status

    @property
    def gist(self) -> str:
        args = self.part.args
        return gist(" ".join(map(as_text, args.values())) if isinstance(args, dict) else as_text(args))


class BranchCalls:
    """The calls of one branch. Their anchors all begin with ``prefix``."""

    def __init__(self, branch: Branch, prefix: str = "") -> None:
        self.prefix, self.costs = prefix, branch.costs
        self._entries = {entry.position: entry for entry in branch.entries}
        self.outputs: dict[Place, ShownOutput] = {}
        self.calls: dict[Place, ShownCall] = {}
        parts = [
            ((entry.position, index), part)
            for entry in branch.entries
            for index, part in enumerate(entry.message.content)
        ]
        for place, part in parts:
            if isinstance(part, ToolOutput):
                failed = branch.marked.get(place) if part.is_error is None else part.is_error
                self.outputs[place] = ShownOutput(prefix + make_ref(*place), place, part.name, part, failed)
        for place, part in parts:
            if isinstance(part, ToolCall) and (link := branch.calls.get(place)):
                if output := link.output and self.outputs.get(link.output):
                    output = self.outputs[output.place] = msgspec.structs.replace(output, name=part.name)
                self.calls[place] = ShownCall(prefix + make_ref(*place), place[0], part, link, output)
        self.answered = {call.output.place for call in self.calls.values() if call.output}
        """The places of the outputs that answer a call."""

    def is_shown_with_calls(self, entry: Entry) -> bool:
        """Whether a message holds nothing but outputs, each of which stands with its call."""
        count = len(entry.message.content)
        return count > 0 and all((entry.position, index) in self.answered for index in range(count))

    def outputs_in(self, position: int | None) -> list[ShownOutput]:
        if position not in self._entries:
            return []
        places = ((position, index) for index in range(len(self._entries[position].message.content)))
        return [self.outputs[place] for place in places if place in self.outputs]

    def stands_for_message(self, output: ShownOutput) -> bool:
        """Whether links to the output's message lead here, since that message is not shown by itself."""
        position, index = output.place
        return index == 0 and self.is_shown_with_calls(self._entries[position])

    def failures(self) -> list[ShownOutput]:
        """In the page's order, where an output stands with its call."""
        failed_calls = ((place, call) for place, call in self.calls.items() if call.link.status == "error")
        failed = {place: call.output for place, call in failed_calls if call.output}
        for place, output in self.outputs.items():
            if place not in self.answered and output.failed:
                failed[place] = output
        return [failed[place] for place in sorted(failed)]


def loops_in(calls: Iterable[ShownCall]) -> list[list[ShownCall]]:
    """Runs of one call with the same arguments: three or more, or two that are neighbours or that both failed."""
    runs: list[list[tuple[int, ShownCall]]] = []
    latest: dict[tuple[str, bytes], list[tuple[int, ShownCall]]] = {}
    for number, call in enumerate(calls):
        key = call.part.name, msgspec.json.encode(strict(call.part.args), order="sorted")
        if key not in latest or number - latest[key][-1][0] > _LOOP_REACH:
            latest[key] = []
            runs.append(latest[key])
        latest[key].append((number, call))
    return [[call for _, call in run] for run in runs if _is_loop(run)]


def _is_loop(run: list[tuple[int, ShownCall]]) -> bool:
    if len(run) != 2:
        return len(run) > 2
    (first_number, first), (second_number, second) = run
    return second_number == first_number + 1 or first.link.status == second.link.status == "error"
