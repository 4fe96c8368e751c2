"""What branches cost: to the current path, and to switch between. It takes under a minute.

python -m benchmarks.branches [--branches 1000] [--only SQLite]
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

from benchmarks.arena import BACKENDS, NewTarget, databases, in_turns, print_table
from benchmarks.workload import FORMAT, conversation, steps
from store import Conversation, Message, Store

_LENGTH, _PAGE = 1_000, 50
_TAILS = (1, 10, 100, 1_000)


def _grown(db: Store, id: str, branches: int, spots: int) -> Conversation:
    """The branches hang at the last ``spots`` positions, so all of them are in the page that is read."""
    chat, items = db.conversation(id), conversation(_LENGTH)
    chat.append(items[:-spots], format=FORMAT)
    for position in range(_LENGTH - spots, _LENGTH):
        for _ in range(branches // spots):
            chat.append(Message("assistant", "Another try."), at=position, keep=True)
        chat.append(items[position], format=FORMAT, at=position, keep=True)
    return chat


def _stepping(chat: Conversation) -> Callable[[], object]:
    work = steps(1)
    return lambda: (chat.append(next(work), format=FORMAT), chat.window(8_000, format=FORMAT))


def current_path(new_target: NewTarget, branches: int) -> list[list[str]]:
    with Store(new_target()) as db:
        chats = [_grown(db, "none", 0, 1), _grown(db, "one spot", branches, 1), _grown(db, "all", branches, _PAGE)]
        assert [sum(entry.branches - 1 for entry in chat.entries()) for chat in chats[:2]] == [0, branches]
        timings = {
            f"A page of {_PAGE} entries": in_turns({chat: partial(chat.entries, last=_PAGE) for chat in chats}, 15),
            "An agent step": in_turns({chat: _stepping(chat) for chat in chats}, 15, 5),
        }
    return [
        [name, f"{found[chats[0]] * 1e3:.2f}", *(f"{found[chat] / found[chats[0]]:.2f}×" for chat in chats[1:])]
        for name, found in timings.items()
    ]


def _switching(db: Store, length: int, tail: int) -> Callable[[], None]:
    chat, ids = db.conversation(f"{length} {tail}"), []
    chat.append(conversation(length), format=FORMAT)
    for seed in (1, 2):
        chat.append(conversation(tail, seed), format=FORMAT, at=length, keep=True)
        ids.append(chat.entry(length).id)
    turns = itertools.cycle(ids)
    return lambda: chat.switch(next(turns))


def switches(new_target: NewTarget) -> list[list[str]]:
    lengths = (100, 10_000)
    cases = [(length, tail) for length in lengths for tail in _TAILS if length == lengths[0] or tail == 10]
    with Store(new_target()) as db:
        found = in_turns({case: _switching(db, *case) for case in cases}, 3)
    return [[f"{length:,}", f"{tail:,}", f"{seconds * 1e3:.1f}"] for (length, tail), seconds in found.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--branches", type=int, default=1_000)
    parser.add_argument("--only", choices=BACKENDS)
    options = parser.parse_args()
    for backend in [options.only] if options.only else BACKENDS:
        with databases(backend) as new_target:
            headings = ["", "With none, ms", "All at one position", f"Over {_PAGE} positions"]
            print_table(
                f"{backend}: {options.branches:,} branches", headings, current_path(new_target, options.branches)
            )
            print_table(f"{backend}: a switch", ["Messages before", "On each branch", "ms"], switches(new_target))


if __name__ == "__main__":
    main()
