"""A step at 100,000 tokens where the messages cannot be sent as they are stored.

python -m benchmarks.slow_paths [SQLite | PostgreSQL]
"""

import io
import random
import sys
from collections.abc import Callable, Iterator
from itertools import chain, count, islice

from PIL import Image

from benchmarks.arena import BACKENDS, NewTarget, databases, mean_in_turns, print_table
from benchmarks.contenders import forget
from benchmarks.workload import FORMAT, reasoned_steps
from store import InlineData, Message, Policy, Store, ToolCall, ToolOutput, formats

Steps = Iterator[list[Message]]
_TIMED = 100


def _records() -> Steps:
    return (formats.read(FORMAT, step) for step in reasoned_steps())


def _screenshots() -> Steps:
    """Each is another PNG of 1,280 by 800 pixels and about 150 kB."""
    screen, png = Image.new("RGB", (1_280, 800), "white"), io.BytesIO()
    screen.paste(Image.frombytes("RGB", (250, 200), random.Random(0).randbytes(150_000)))
    screen.save(png, "PNG")
    for number in count():
        image = InlineData("image/png", png.getvalue() + str(number).encode())
        yield [
            Message("assistant", [ToolCall("click", {"x": number, "y": 40}, f"c{number}")]),
            Message("tool", [ToolOutput("click", [image], None, f"c{number}")]),
        ]


CASES: dict[str, tuple[Policy, Callable[[], Steps], int]] = {
    "a screenshot in each step": (Policy(100_000, "anthropic"), _screenshots, 80),
    "a Responses history, sent to Anthropic": (Policy(100_000, "anthropic"), _records, 400),
    "keep_outputs=3": (Policy(100_000, FORMAT, keep_outputs=3), _records, 400),
}
"""Each with its policy, its steps, and how many of those come before the timing."""


def stepping(db: Store, case: str, *, is_cold: bool) -> Callable[[], None]:
    policy, make, before = CASES[case]
    chat, steps = db.conversation(f"{case} {is_cold}"), make()
    chat.append([Message("user", "Settle the open orders."), *chain.from_iterable(islice(steps, before))])
    work = iter(list(islice(steps, _TIMED + 10)))

    def step() -> None:
        *reply, output = next(work)
        if is_cold:
            forget(db, chat.id)
        chat.append(reply, window=chat.prepare(policy))
        chat.append(output)

    return step


def report(backend: str, new_target: NewTarget) -> None:
    rows = []
    for case in CASES:
        with Store(new_target()) as db:
            works = {is_cold: stepping(db, case, is_cold=is_cold) for is_cold in (False, True)}
            rows.append([case, *(f"{s * 1e3:.1f}" for s in mean_in_turns(works, _TIMED // 10, 10).values())])
    print_table(f"{backend}: milliseconds for a step at 100,000 tokens", ["", "warm", "cold"], rows)


if __name__ == "__main__":
    for backend in sys.argv[1:] or BACKENDS:
        with databases(backend) as new_target:
            report(backend, new_target)
