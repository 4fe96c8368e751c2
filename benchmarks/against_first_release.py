"""Compares this checkout's windows with the first release's, on the whole corpus. Exits with 1 if any differ.

python -m benchmarks.against_first_release [--sample] [--only TEXT] [--keep FILE] [--whole-replies]
"""

import argparse
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.progress import track

import store
from benchmarks.comparing import first_release
from benchmarks.comparing.differences import Difference, differences
from benchmarks.comparing.histories import History, histories
from benchmarks.comparing.survey import survey
from store.pruning import shorten, tail

_SAMPLE_STEP = 40


@dataclass
class Kind:
    """The windows that differ in the same way."""

    windows: int = 0
    histories: set[str] = field(default_factory=set)
    example: tuple[int, str, list[Difference]] | None = None
    """The one with the smallest answer: its size, what was asked, and how it differs."""

    def add(self, history: str, asked: str, size: int, found: list[Difference]) -> None:
        self.windows += 1
        self.histories.add(history)
        if self.example is None or size < self.example[0]:
            self.example = size, f"{history}, {asked}", found


def sample(every: list[History]) -> list[History]:
    """Some of each source, and all the reported faults, which are small and need the most repair."""
    by_source = groupby(every, lambda history: history.source)
    return [one for source, some in by_source for one in list(some)[:: 1 if source == "cases" else _SAMPLE_STEP]]


def compare(chosen: list[History], keep: Path | None) -> tuple[Counter[str], dict[str, Kind]]:
    """How many answers of each sort were compared, and the differences by kind."""
    compared: Counter[str] = Counter()
    kinds: dict[str, Kind] = defaultdict(Kind)
    pairs = zip(chosen, first_release.surveys(chosen, keep), strict=True)
    progress = Console(stderr=True)
    for history, first in track(pairs, "Comparing", len(chosen), console=progress, disable=not progress.is_terminal):
        try:
            answers = survey(history, first["sizes"])["answers"]
        except Exception as error:
            error.add_note(f"This checkout could not read or store {history.id}.")
            raise
        for asked, was in first["answers"].items():
            compared[_sort_of(was)] += 1
            if found := differences(was, answers[asked]):
                kinds["; ".join(one.kind for one in found)].add(history.id, asked, len(repr(was)), found)
    return compared, kinds


def _sort_of(answer: dict[str, object]) -> str:
    sorts = {"needed": "BudgetTooSmall", "error": "other errors", "deleted": "prunes", "request": "windows"}
    return next(sort for key, sort in sorts.items() if key in answer)


def report(compared: Counter[str], kinds: dict[str, Kind], count: int) -> None:
    print(f"{Path(store.__file__).parent} against {first_release.COMMIT}, on {count:,} histories")
    print("Compared:", ", ".join(f"{number:,} {sort}" for sort, number in compared.most_common()))
    print(f"Different: {sum(kind.windows for kind in kinds.values()):,}. Kinds of difference: {len(kinds)}.")
    for name, kind in sorted(kinds.items(), key=lambda item: -item[1].windows):
        assert kind.example
        _, asked, found = kind.example
        print(f"\n{kind.windows:,} in {len(kind.histories):,} histories: {name}\n  {asked}")
        for one in found:
            print(f"  {one.kind}\n    was {one.was}\n    now {one.now}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", action="store_true", help=f"one history in {_SAMPLE_STEP} of each source")
    parser.add_argument("--only", metavar="TEXT", default="", help="the histories with this in their id")
    parser.add_argument(
        "--keep", metavar="FILE", type=Path, help="keep the first release's results here, and reuse them"
    )
    parser.add_argument(
        "--whole-replies",
        action="store_true",
        help="do not shorten long older replies, as the first release did not, so that any other difference shows",
    )
    given = parser.parse_args()
    if given.whole_replies:
        vars(tail)["OUTPUTS_AND_REPLIES"] = shorten.OUTPUTS
    chosen = [history for history in histories() if given.only in history.id]
    if not chosen:
        parser.error(f"No history has {given.only!r} in its id.")
    chosen = sample(chosen) if given.sample else chosen
    compared, kinds = compare(chosen, given.keep)
    report(compared, kinds, len(chosen))
    sys.exit(bool(kinds))


if __name__ == "__main__":
    main()
