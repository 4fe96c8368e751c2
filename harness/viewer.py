"""The viewer as people start it, and made-up runs. ``python -m harness.viewer`` takes the README's picture."""

import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.shared import ROOT
from store import Attempt, Message, Policy, Store, ToolCall, ToolOutput, Usage

MODEL = "claude-sonnet-4-5"
_TICKETS = [
    ("Bag missing after Lisbon flight", "My suitcase never arrived in Lisbon. The tag is LX-204.", None),
    ("Refund for a cancelled train", "The 08:15 to Porto was cancelled. Can I have my money back?", "refund"),
    ("Seat change on the night flight", "Could you move me to an aisle seat on Friday?", None),
    ("Courier never came", "I waited all day for the courier with my bag.", "book_courier"),
    ("Invoice for March", "Please send one invoice for all my trips in March.", None),
    ("Damaged wheel on a suitcase", "A wheel broke off between Oslo and Madrid. Who pays?", "read_scans"),
]


@contextmanager
def served(target: str | Path, *options: str) -> Iterator[str]:
    """The address that ``serve`` prints."""
    command = [sys.executable, "-m", "store", "--db", str(target), "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def record_tickets(db: Store) -> None:
    pick, policy = random.Random(4), Policy(900, "anthropic", model=MODEL, system="You help an airline's customers.")
    for number, (title, question, failing) in enumerate(_TICKETS):
        chat = db.conversation(f"ticket-{4711 + number}", owner=pick.choice(["ann", "bob", "chen"]))
        chat.append(Message("user", question))
        chat.update(title=title)
        steps = pick.randrange(3, 14)
        for step in range(steps):
            fails = failing is not None and step >= steps - 1 - number % 3
            tool, window = failing if fails else "read_scans", chat.window(policy)
            usage = Usage(window.tokens, pick.randrange(80, 900), window.tokens * 3 // 4 if step else 0)
            call = ToolCall(tool, {"tag": "LX-204", "leg": step}, f"call_{step}")
            chat.append(Message("assistant", [call], model=MODEL, usage=usage), window=window)
            scans = {"scans": [{"belt": belt, "time": f"{6 + step:02}:{7 * belt:02}"} for belt in range(6)]}
            output = "Error: the partner's service timed out" if fails else scans
            chat.append(Message("tool", [ToolOutput(tool, output, call_id=call.call_id)]))
        if failing == "refund":
            chat.bill(Attempt(model=MODEL).end(error=TimeoutError()))
        chat.append(Message("assistant", "I will write when I know more.", model=MODEL, usage=Usage(800, 12)))


def main() -> None:
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        with Store(database := Path(directory, "tickets.db")) as db:
            record_tickets(db)
        path, quiet = shutil.which("chromium") or shutil.which("chromium-browser"), ["--disable-background-networking"]
        with served(database) as address, playwright.chromium.launch(executable_path=path, args=quiet) as browser:
            page = browser.new_page(viewport={"width": 1100, "height": 690}, device_scale_factor=1.5)
            page.goto(address + "?order=cost")
            page.screenshot(path=ROOT / "docs/viewer.png")


if __name__ == "__main__":
    main()
