"""Drafts in the states that tests need."""

import time
from itertools import islice

from harness.scripted_streams import events


def opening(*pieces):
    """Anthropic's events as far as the last of ``pieces``."""
    return list(islice(events("anthropic", pieces), 2 + len(pieces)))


def delta(text):
    return opening(text)[-1]


def ending():
    return list(events("anthropic", []))[2:]


def half_a_call():
    block = {"type": "tool_use", "id": "toolu_1", "name": "refund", "input": {}}
    return [
        {"type": "content_block_start", "index": 1, "content_block": block},
        {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "input_json_delta", "partial_json": '{"euros": 4'},
        },
    ]


def add(reply, given):
    for event in given:
        reply.add(event)


def save_now(chat):
    """What the saver's thread does at its next turn."""
    saver = chat._scope.shared.saver
    saver.save(saver.all())


def leave_draft(chat, *pieces, more=(), window=None):
    """A saved draft whose writer is gone, as after a crash."""
    reply = chat.replying("anthropic", window=window).__enter__()
    add(reply, [*opening(*pieces), *more])
    save_now(chat)
    chat._scope.shared.saver.forget(reply._writer._live)


def said(messages):
    return [(message.text(), message.stop_reason) for message in messages]


def eventually(get):
    """The first true value of ``get()``. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 60
    while not (found := get()):
        assert time.monotonic() < deadline, "It never came."
        time.sleep(0.01)
    return found
