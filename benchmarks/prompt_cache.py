"""Real runs replayed step by step at 8,000 tokens, beside LangChain's ``trim_messages``.

python -m benchmarks.prompt_cache
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages, convert_to_openai_messages, trim_messages

from benchmarks.arena import print_table
from harness.replays import BUDGET, FORMAT, Replay, Request, Result, claude_code, measure, ours, replies, tau_bench
from harness.shared import shared_violations
from harness.vocabulary import o200k
from store import Message, formats
from store.counters import tiktoken_counter


def exact_counter() -> Callable[[list[BaseMessage]], int]:
    """The counter that the store is given, for LangChain's messages."""
    count = tiktoken_counter(o200k())

    @functools.cache
    def tokens(written: str) -> int:
        return sum(map(count, formats.read(FORMAT, json.loads(written))))

    return lambda messages: sum(tokens(json.dumps(one)) for one in convert_to_openai_messages(messages))


def trimmed(counter: Any = "approximate", **options: Any) -> Replay:
    def replay(run: list[Message]) -> Iterator[Request]:
        for stop in replies(run):
            history = convert_to_messages(formats.write(FORMAT, run[:stop])["messages"])
            kept = trim_messages(history, max_tokens=BUDGET, token_counter=counter, include_system=True, **options)
            if len(kept) < len(history):
                yield convert_to_openai_messages(kept)

    return replay


def main() -> None:
    replays = {
        "window": ours(),
        "window, keep_outputs=3": ours(keep_outputs=3),
        "window, tiktoken counter": ours(counter=tiktoken_counter(o200k())),
        "trim_messages": trimmed(),
        'trim_messages, start_on="human"': trimmed(start_on="human"),
        'trim_messages, start_on="human", tiktoken counter': trimmed(exact_counter(), start_on="human"),
    }
    for title, runs in {"tau-bench": tau_bench(), "Claude Code": claude_code()}.items():
        results = {name: measure(replay, runs, shared_violations) for name, replay in replays.items()}
        rows = [[name, str(steps), *(f"{share:.1%}" for share in shares)] for name, (steps, *shares) in results.items()]
        print_table(title, ["", *Result._fields], rows)


if __name__ == "__main__":
    main()
