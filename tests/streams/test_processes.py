"""Streams across real processes: `kill -9`, Stop, and writers that race."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness.killed_streams import kill_in_mid_stream
from harness.scripted_streams import events
from store import EVERYONE, Conflict, Store
from tests.durability.processes import at_once, context
from tests.samples import user
from tests.streams.drafting import add, delta, eventually, opening, said, save_now

pytestmark = pytest.mark.slow


def test_after_each_kill_the_saved_text_is_found_and_the_next_append_carries_on(db, target):
    """How much is lost depends on the clock, so `benchmarks.streams` measures that."""
    moments = [random.Random(number).uniform(0, 1.2) for number in range(20)]
    with ThreadPoolExecutor(5) as pool:
        found = list(
            pool.map(lambda number: kill_in_mid_stream(context, db, target, number, moments[number]), range(20))
        )

    assert all(one.is_sound for one in found) and db.check() == []
    assert any(info.messages == 3 for info in db.conversations())


def _write_or_stop(number, target):
    with Store(target, owner=EVERYONE) as db:
        chat = db.conversation("c")
        if number:
            eventually(chat.draft)
            return chat.interrupt()
        with pytest.raises(Conflict), chat.replying("anthropic") as reply:
            add(reply, opening())
            eventually(lambda: reply.add(delta("word ")))
        return reply.messages()[0].text()


def test_stop_from_another_process(chat, target):
    written, was_stopped = at_once(2, _write_or_stop, target)
    [(text, reason)] = said(chat.messages()[1:])

    assert was_stopped and reason == "interrupted" and text and written.startswith(text)


def _race(number, target):
    rng, finished = random.Random(number), []
    with Store(target, owner=EVERYONE) as db:
        chat = db.conversation("c")
        for turn in range(25):
            name = f"w{number}t{turn} "
            if rng.random() < 0.2:
                chat.append(user())
            with suppress(Conflict):
                with chat.replying("anthropic") as reply:
                    for event in events("anthropic", [name] * 4):
                        reply.add(event)
                        save_now(chat)
                    time.sleep(rng.uniform(0, 0.005))
                finished.append(name * 4)
            time.sleep(rng.uniform(0, 0.05))
    return finished


def test_racing_writers_never_mix_their_text_and_each_that_was_not_told_otherwise_is_stored_once(chat, target, sql):
    finished = [text for some in at_once(3, _race, target) for text in some]
    whole = [message.text() for message in chat.messages() if message.stop_reason == "end_turn"]
    texts = [body.split('"text":"')[1].split('"')[0] for (body,) in sql("SELECT body FROM store_parts") if '"w' in body]

    assert sorted(whole) == sorted(finished) and len(texts) > len(finished) > 0
    assert all(len(set(text.split())) == 1 and len(text.split()) <= 4 for text in texts)
    assert len({text.split()[0] for text in texts}) == len(texts)
