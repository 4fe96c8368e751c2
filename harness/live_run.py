"""The agent of examples/live_loop.py against llama.cpp's server, with a note of what happened."""

import itertools
import runpy
from dataclasses import dataclass, field
from typing import Any

from harness.llama import steering
from harness.shared import ROOT
from store import Conversation, Usage, Window, is_overflow

APIS = ("openai-chat", "openai-responses", "anthropic")


@dataclass
class Run:
    answered: list[tuple[Window, Usage]] = field(default_factory=list)
    """Each of the agent's requests that was answered, with the server's count of it."""
    after_overflow: set[int] = field(default_factory=set)
    """The indexes in ``answered`` of those that the server first refused as too long."""
    summaries: list[Any] = field(default_factory=list)
    """The server's responses to the summarizer."""


def live_run(chat: Conversation, api: str, url: str, budget: int, requests: int) -> Run:
    example, run = runpy.run_path(str(ROOT / "examples/live_loop.py")), Run()
    method, limit = example["connect"](api, url)

    def call(**request: Any) -> Any:
        try:
            response = method(**request, **steering(api, request))
        except Exception as error:
            if "tools" in request and is_overflow(error):
                run.after_overflow.add(len(run.answered))
            raise
        if "tools" not in request:
            run.summaries.append(response)
        return response

    for entry in itertools.islice(example["run"](chat, api, call, limit, "smollm2", budget), requests):
        window = chat.seen(entry.position)
        assert window and entry.message.usage, f"No reply was stored after position {entry.position}."
        run.answered.append((window, entry.message.usage))
    return run
