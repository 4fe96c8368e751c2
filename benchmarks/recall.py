"""What ``bring_back`` puts in a window, and what it costs, on long chats with questions.

python -m benchmarks.recall
"""

import runpy
from collections.abc import Iterator
from statistics import mean
from typing import Any

from langchain_core.messages import convert_to_messages, trim_messages

from benchmarks.arena import print_table
from harness.prompt_cache import PromptCache, extends
from harness.replays import replies, tau_bench
from harness.shared import PROVIDERS, lines, shared_path, shared_violations
from store import Message, Policy, Store

_CORPORA = {"BEAM": "beam-100k", "LongMemEval": "longmemeval"}
_BUDGETS = 8_000, 32_000
_REPLAYED_CHATS, _REPLAYED_MESSAGES = 3, 200

Chat = dict[str, Any]


def chats(corpus: str) -> list[Chat]:
    return lines(f"corpus/recall/{_CORPORA[corpus]}.jsonl")


def messages_of(chat: Chat) -> list[Message]:
    return [Message(said["role"], said["text"], name=said.get("name")) for said in chat["messages"]]


def _windows(chat: Chat) -> Iterator[tuple[dict[str, Any], int, str, str]]:
    """Each question and budget, with each way to make a window and that window's text."""
    history = convert_to_messages([(said["role"], said["text"]) for said in chat["messages"]])
    with Store(":memory:") as db:
        stored = db.conversation("chat")
        stored.append(messages_of(chat))
        for question in chat["questions"]:
            stored.append(Message("user", question["text"]), at=len(history))
            asked = history + convert_to_messages([("user", question["text"])])
            for budget in _BUDGETS:
                trimmed = trim_messages(asked, max_tokens=budget, token_counter="approximate")
                yield question, budget, "trim_messages", "\n".join(str(message.content) for message in trimmed)
                for way, policy in {
                    "plain": Policy(budget, "openai-chat"),
                    "plain, twice the budget": Policy(2 * budget, "openai-chat"),
                    "bring_back=0.15": Policy(budget, "openai-chat", bring_back=0.15),
                    "bring_back=0.25": Policy(budget, "openai-chat", bring_back=0.25),
                }.items():
                    texts = (message.text() or "" for message in stored.window(policy).messages)
                    yield question, budget, way, "\n".join(texts)


def evidence() -> None:
    found = runpy.run_path(str(shared_path("recall_score.py")))["found"]
    shares: dict[tuple[str, int], dict[str, list[float]]] = {}
    for corpus in _CORPORA:
        for chat in chats(corpus):
            for question, budget, way, text in _windows(chat):
                shares.setdefault((corpus, budget), {}).setdefault(way, []).append(
                    found(text, chat["messages"], question)
                )
    rows = [
        [corpus, f"{budget:,}", str(len(ways["plain"])), *(f"{mean(some):.1%}" for some in ways.values())]
        for (corpus, budget), ways in shares.items()
    ]
    print_table("Evidence in the window", ["", "budget", "questions", *next(iter(shares.values()))], rows)


def _replayed(runs: list[list[Message]], policy: Policy) -> list[str]:
    """From the first cut on: the cached share, the price, and how many requests break each promise."""
    cache, requests, broken, refused, inexact = PromptCache(), 0, 0, 0, 0
    for run in runs:
        with Store(":memory:") as db:
            chat, stored, before = db.conversation("run"), 0, None
            for stop in replies(run):
                chat.append(run[stored:stop])
                window = chat.window(policy)
                chat.append(run[stop], window=window)
                if window.cut:
                    requests += 1
                    refused += bool(shared_violations(policy.format, window.request))
                    seen = chat.seen(stop)
                    inexact += not (seen and seen.exact and seen.request == window.request)
                if window.cut and policy.format == "anthropic":
                    cache.serve(window.request)
                    is_tool_step = before is not None and before.cut == window.cut and run[stop - 1].role == "tool"
                    broken += is_tool_step and not extends(window.request, before.request)
                stored, before = stop + 1, window
    cached = [f"{cache.read / cache.total:.1%}", f"{cache.bill / requests:,.0f}", str(broken)] if cache.total else []
    return [str(requests), str(refused), str(inexact), *cached]


def cost() -> None:
    runs = {
        corpus: [messages_of(chat)[:_REPLAYED_MESSAGES] for chat in chats(corpus)[:_REPLAYED_CHATS]]
        for corpus in _CORPORA
    } | {"tau-bench": tau_bench()[:2]}
    rows = [
        [name, "anthropic", str(share), *_replayed(some, Policy(8_000, "anthropic", bring_back=share))]
        for name, some in runs.items()
        for share in (0, 0.15)
    ]
    rows += [
        ["tau-bench", format, "0.15", *_replayed(runs["tau-bench"], Policy(8_000, format, bring_back=0.15))]
        for format in PROVIDERS
        if format != "anthropic"
    ]
    headings = ["requests", "refused", "seen differs", "cached", "price", "tool steps that do not extend"]
    print_table("Replayed at 8,000 tokens", ["", "format", "bring_back", *headings], rows)


if __name__ == "__main__":
    evidence()
    cost()
