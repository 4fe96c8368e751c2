"""A made-up agent's long runs under a `Policy`, against a scripted provider.

python -m benchmarks.loop
"""

import functools
import json
import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise, product
from typing import Any

from sqlalchemy import func, select

from benchmarks import workload
from benchmarks.arena import BACKENDS, NewTarget, databases, in_turns, print_table
from benchmarks.contenders import forget
from harness import long_steps
from harness.agent_run import RULE, TASK, steps
from harness.prompt_cache import PromptCache, extends
from harness.scripted import CountingProvider, response
from harness.shared import PROVIDERS
from store import Conversation, Message, Policy, Store, Text, ToolCall, ToolOutput, fit, formats, summary_prompt
from store.database.schema import windows

SYSTEM = "You trace lost luggage."
_SUMMARY = "The bag was not at any airport so far. " * 30
_OUTPUT_PRICE = 5


@contextmanager
def _chat() -> Iterator[Conversation]:
    with Store(":memory:") as db:
        yield db.conversation("run")


def _run(chat: Conversation, policy: Policy, count: int) -> tuple[CountingProvider, list[int]]:
    provider = CountingProvider(policy.format)
    return provider, list(steps(lambda: chat, policy, provider, count))


def keeping_the_task() -> None:
    rows = []
    for format in PROVIDERS:
        with _chat() as chat:
            provider, positions = _run(chat, Policy(3_000, format, system=SYSTEM), 300)
            cut = [window.tokens / 3_000 for window in map(chat.seen, positions) if window and window.cut]
        held = sum(TASK in text and RULE in text for text in map(json.dumps, provider.requests))
        rows.append([format, f"{held} of 300", *(f"{of(cut):.0%}" for of in (statistics.median, min, max))])
    print_table("300 steps at 3,000", ["", "hold task and rule", "median fill once cut", "least", "most"], rows)


def staying_full() -> None:
    rows = []
    for is_recorded, kind in product((False, True), long_steps.KINDS):
        runs = []
        for every in (7, 19, 41):
            with _chat() as chat:
                policy = Policy(3_000, "openai-chat")
                runs.append(long_steps.run(chat, policy, kind, every=every, steps=240, is_recorded=is_recorded))
        shares = [share for run in runs for share in run.shares]
        figures = min(shares), statistics.mean(shares), statistics.mean(run.cached for run in runs)
        rows.append([kind, "yes" if is_recorded else "no", *(f"{figure:.0%}" for figure in figures)])
    print_table("Long steps at 3,000", ["the long part", "recorded", "least fill", "mean fill", "cached"], rows)


def _bill(**options: Any) -> tuple[float, float]:
    """The share read from the cache, and the bill. A summarizer's input is not cached, and its output costs more."""
    cache, summaries = PromptCache(), []

    def summarize(previous: str | None, messages: list[Message]) -> str:
        asked, written = Text(summary_prompt(previous, messages)), Text(_SUMMARY)
        summaries.append(asked.estimated_tokens() + _OUTPUT_PRICE * written.estimated_tokens())
        return _SUMMARY

    summarizer = summarize if options.pop("summarizes", False) else None
    with _chat() as chat:
        provider, _ = _run(chat, Policy(16_000, "anthropic", system=SYSTEM, summarizer=summarizer, **options), 600)
    for request in provider.requests:
        cache.serve(request)
    return cache.read / cache.total, cache.bill + sum(summaries)


def caching() -> None:
    bills = {
        "a policy": _bill(),
        "with a summarizer": _bill(summarizes=True),
        "no marks": _bill(cache=False),
        "a sliding trim, with marks": _bill(slack=0, keep_user=0),
        "a sliding trim, no marks": _bill(slack=0, keep_user=0, cache=False),
    }
    rows = [[name, f"{read:.1%}", f"{bill / bills['no marks'][1]:.2f}"] for name, (read, bill) in bills.items()]
    print_table("600 steps at 16,000", ["", "read from the cache", "bill / no marks"], rows)


def _reading_files(policy: Policy) -> PromptCache:
    """300 steps that each read a file of 0.4 to 40 kB, with a size that is even on a log scale."""
    cache, sizes = PromptCache(), random.Random(0)
    with _chat() as chat:
        chat.append(Message("user", TASK))
        for step in range(300):
            size = int(400 * 100 ** sizes.random())
            text = f"Bag {step} was scanned at gate {size}, and was not the one that we want.\n"
            call = ToolCall("read", {"file": step}, f"call_{step}")
            output = ToolOutput("read", text * (size // len(text)), call_id=call.call_id)
            window = chat.window(policy)
            if window.cut:
                cache.serve(window.request)
            chat.append(Message("assistant", [call]), window=window)
            chat.append(Message("tool", [output]))
    return cache


def large_outputs() -> None:
    rows = []
    for budget, slack in product((60_000, 150_000), (0.25, 0.5)):
        cache = _reading_files(Policy(budget, "anthropic", system=SYSTEM, slack=slack))
        rows.append([f"{budget:,}", str(slack), f"{cache.read / cache.total:.0%}"])
    print_table("Reads of up to 40 kB, from the first cut on", ["budget", "slack", "read from the cache"], rows)


def _with_fresh_stores(target: str, gives_figures: bool) -> list[str]:
    provider = CountingProvider("anthropic", 4_000, 1.6, 700, gives_figures)
    with ExitStack() as opened:

        def fresh() -> Conversation:
            opened.close()
            return opened.enter_context(Store(target)).conversation("run")

        positions = list(steps(fresh, Policy(3_880, "anthropic", system=SYSTEM), provider, 200))
        seen = [window.request for window in map(fresh().seen, positions) if window and window.exact]
    exact = sum(one == sent for one, sent in zip(seen, provider.requests, strict=True))
    return ["with figures" if gives_figures else "without", str(provider.refused), f"{exact} of 200"]


def learning(new_target: NewTarget) -> None:
    rows = [_with_fresh_stores(new_target(), gives_figures) for gives_figures in (True, False)]
    print_table(
        "A provider that counts 1.6 times the estimate plus 700", ["its error", "refused", "seen exactly"], rows
    )


def summarising() -> None:
    given: list[list[Message]] = []

    def summarize(previous: str | None, messages: list[Message]) -> str:
        given.append(messages)
        return _SUMMARY

    provider, holes = CountingProvider("anthropic"), 0
    with _chat() as chat:
        for position in steps(lambda: chat, Policy(8_000, "anthropic", summarizer=summarize), provider, 600):
            window = chat.seen(position)
            holes += window is None or window.cut > sum(map(len, given))
        past_the_budget = fit(chat.messages(), None, format="anthropic").tokens - 8_000
    extending = statistics.mean(extends(new, old) for old, new in pairwise(provider.requests))
    row = [str(holes), str(len(given)), f"{past_the_budget / len(given):,.0f}", f"{extending:.1%}"]
    print_table("600 steps at 8,000, summarised", ["holes", "summaries", "tokens between them", "extending"], [row])


def _answered(db: Store, length: int, policy: Policy) -> Conversation:
    """A conversation whose last replies have records, as in a running loop."""
    chat = db.conversation(f"{length}-{policy.budget}")
    chat.append(workload.conversation(length), format=workload.FORMAT)
    for _ in range(3):
        window = chat.window(policy)
        reply = response(workload.FORMAT, Text("Done."), round(window.tokens * 1.02), "gpt-5.6")
        chat.append([*formats.read(workload.FORMAT, reply), Message("user", "Carry on.")], window=window)
    return chat


def _record_bytes(db: Store) -> int:
    with db._database.session() as session:
        return session.value(select(func.max(func.length(windows.c.body))))


def cost(backend: str, new_target: NewTarget) -> None:
    def cold_window(chat: Conversation, policy: Policy) -> None:
        forget(db, chat.id)
        chat.window(policy)

    rows = []
    with Store(new_target()) as db:
        for budget in (8_000, 100_000):
            policy = Policy(budget, workload.FORMAT, model="gpt-5.6", system=SYSTEM)
            chats = {length: _answered(db, length, policy) for length in (2_000, 20_000)}
            works = {length: functools.partial(cold_window, chat, policy) for length, chat in chats.items()}
            taken = in_turns(works, rounds=15)
            rows.append([f"{budget:,}", f"{taken[20_000] / taken[2_000]:.2f}"])
        title = f"A policy's cold window on {backend}. The largest record has {_record_bytes(db)} bytes."
    print_table(title, ["budget", "time at 20,000 messages / at 2,000"], rows)


def main() -> None:
    keeping_the_task()
    staying_full()
    caching()
    large_outputs()
    summarising()
    for backend in BACKENDS:
        with databases(backend) as new_target:
            if backend == "SQLite":
                learning(new_target)
            cost(backend, new_target)


if __name__ == "__main__":
    main()
