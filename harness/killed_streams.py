"""Writers that are killed in mid-stream, and what another process then finds."""

import itertools
import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext
from typing import NamedTuple

from harness.scripted_streams import STREAMED, events
from store import Message, Policy, Store

_EVENT_SECONDS = 0.01


class Found(NamedTuple):
    lost_seconds: float
    """From when the first word that was lost had been given to `add`, to the kill."""
    is_sound: bool
    """Whether the words were in order, and the next append kept them as an interrupted reply and carried on."""


def _write(target: str, id: str, format: str, told: Connection) -> None:
    def words() -> Iterator[str]:
        for number in itertools.count():
            told.send(time.monotonic())
            yield f"{number} "
            time.sleep(_EVENT_SECONDS)

    chat = Store(target).conversation(id)
    for _ in chat.stream(Policy(2_000, format), lambda **request: events(format, words())):  # type: ignore[arg-type]
        pass


def kill_in_mid_stream(context: ForkServerContext, db: Store, target: str, number: int, after: float) -> Found:
    """The writer is killed ``after`` seconds into its stream. The formats take turns by ``number``."""
    chat = db.conversation(f"killed-{number}")
    chat.append(Message("user", "Count."))
    heard, told = context.Pipe(duplex=False)
    writer = context.Process(target=_write, args=(target, chat.id, STREAMED[number % len(STREAMED)], told), daemon=True)
    writer.start()
    told.close()
    times = [heard.recv()]
    time.sleep(after)
    os.kill(writer.pid or 0, signal.SIGKILL)
    killed_at = time.monotonic()
    writer.join()
    with suppress(EOFError), heard:
        while True:
            times.append(heard.recv())

    text = "".join(message.text() or "" for message in chat.draft())
    chat.append(Message("user", "Go on."))
    count, stored = len(text.split()), [(one.text(), one.stop_reason) for one in chat.messages()[1:]]
    expected = [("".join(f"{word} " for word in range(count)), "interrupted")] if count else []
    return Found(killed_at - times[count] if count < len(times) else 0, stored == [*expected, ("Go on.", None)])
