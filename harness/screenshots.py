"""A run that looks at the same few screenshots again and again."""

import io
import math
import random

from PIL import Image

from store import InlineData, Message, Store, ToolCall, ToolOutput


def screenshot(seed: int, size: int) -> InlineData:
    """A PNG of about ``size`` bytes. It is noise, so that no database can compress it."""
    side, file = math.isqrt(size), io.BytesIO()
    Image.frombytes("L", (side, side), random.Random(seed).randbytes(side * side)).save(file, "PNG")
    return InlineData("image/png", file.getvalue())


def forked_run(db: Store) -> None:
    """Ten screenshots of 1 MB in all, seen 200 times, and five forks."""
    screens = [screenshot(seed, 100_000) for seed in range(10)]
    chat = db.conversation("run")
    chat.append(Message("user", "Book the flight."))
    for step in range(200):
        chat.append(Message("assistant", [ToolCall("look", {}, f"c{step}")]))
        chat.append(Message("tool", [ToolOutput("look", [screens[step % 10]], call_id=f"c{step}")]))
    for number in range(5):
        chat.fork(f"fork {number}")
