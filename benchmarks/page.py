"""The processor time that the HTML page takes to write, as a run grows.

python -m benchmarks.page
"""

import tempfile
import time
from pathlib import Path

from benchmarks.arena import print_table
from store import Message, Store, Text, ToolCall, ToolOutput, Usage, render_html


def step(number: int) -> list[Message]:
    """A reply that edits a file, and an output of 40 lines. One in twenty fails."""
    lines = [f"    total_{number}_{line} = price * {line}" for line in range(40)]
    edit = {"path": "bill.py", "old_str": "\n".join(lines[:8]), "new_str": "\n".join([*lines[:4], *lines[5:9]])}
    parts = [Text("I will mend `bill.py` next."), ToolCall("edit", edit, f"c{number}")]
    return [
        Message("assistant", parts, model="claude-sonnet-4-5", usage=Usage(9000, 200, 8000)),
        Message("tool", [ToolOutput("edit", "\n".join(lines), number % 20 == 0, f"c{number}")]),
    ]


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder, "store.db")) as db:
        render_html(db.conversation("empty"))  # This loads the templates and the prices.
        for size in (1_000, 10_000):
            chat = db.conversation(str(size))
            for first in range(0, size // 2, 100):
                chat.append([message for number in range(first, first + 100) for message in step(number)])
            started = time.process_time()
            page = render_html(chat)
            rows.append([f"{size:,}", f"{time.process_time() - started:.1f} s", f"{len(page.encode()) / 1e6:.1f} MB"])
    print_table("The page", ["Messages", "Time", "Size"], rows)


if __name__ == "__main__":
    main()
