"""What must hold over many steps of a loop."""

import json
from itertools import pairwise

import pytest

from harness.agent_run import RULE, TASK, steps
from harness.prompt_cache import PromptCache, extends
from harness.scripted import CountingProvider
from harness.shared import APIS
from store import Policy, Store, fit, recall_tool
from tests.rules import violations

each_provider = pytest.mark.parametrize("format", APIS)


@pytest.fixture
def chat():
    with Store(":memory:") as db:
        yield db.conversation("c")


@each_provider
def test_every_window_holds_the_task_and_the_pinned_rule_and_is_full(chat, format):
    provider = CountingProvider(format)
    list(steps(lambda: chat, Policy(1500, format, system="You trace luggage."), provider, 60))

    assert all(TASK in json.dumps(sent) and RULE in json.dumps(sent) for sent in provider.requests)
    assert [violations(format, sent) for sent in provider.requests] == [[]] * 60
    assert min(provider.counts[20:]) > 0.6 * 1500 and max(provider.counts) <= 1500


def test_nine_tenths_of_the_input_is_read_from_the_cache(chat):
    provider, cache = CountingProvider("anthropic"), PromptCache()
    list(steps(lambda: chat, Policy(8000, "anthropic", tools=[recall_tool("anthropic")]), provider, 120, 80))
    for request in provider.requests[10:]:
        cache.serve(request)

    assert chat.window(Policy(8000, "anthropic")).cut and cache.read > 0.9 * cache.total


@pytest.mark.parametrize("gives_figures", [True, False])
def test_a_provider_that_counts_far_more_is_learned_by_stores_that_remember_nothing(target, gives_figures):
    provider = CountingProvider("anthropic", 3090, 1.6, 700, gives_figures)
    policy, stores = Policy(3000, "anthropic", system="You trace luggage.", tools=[recall_tool("anthropic")]), []

    def fresh():
        while stores:
            stores.pop().close()
        stores.append(Store(target))
        return stores[0].conversation("c")

    positions = list(steps(fresh, policy, provider, 30))
    chat = fresh()
    seen = [chat.seen(position) for position in positions]
    stores[0].close()

    assert provider.refused <= 2 and min(provider.counts[15:]) > 0.55 * 3000
    assert [window.request for window in seen] == provider.requests and all(window.exact for window in seen)
    assert all(
        abs(window.tokens - count) < 0.03 * count for window, count in zip(seen[10:], provider.counts[10:], strict=True)
    )


def test_a_correction_never_moves_a_cut_that_fits(chat):
    provider = CountingProvider("anthropic", rate=1.3, fixed=200)
    windows = [chat.seen(position) for position in steps(lambda: chat, Policy(3000, "anthropic"), provider, 60)]
    moves = [(old, new) for old, new in pairwise(windows) if not extends(new.request, old.request)]

    assert 3 < len(moves) < 15 and all(old.tokens > 0.8 * 3000 and new.cut > old.cut for old, new in moves)


def test_with_a_summarizer_every_message_is_in_a_summary_or_in_the_window(chat):
    given = []

    def summarize(previous, messages):
        assert previous == (f"Summary {len(given)}." if given else None)
        given.append(messages)
        return f"Summary {len(given)}."

    provider = CountingProvider("anthropic")
    for position in steps(lambda: chat, Policy(4000, "anthropic", summarizer=summarize), provider, 100):
        window, summarised = chat.seen(position), [message for batch in given for message in batch]

        assert summarised == chat.messages(stop=len(summarised)) and window.cut <= len(summarised)
        assert "gap" not in {edit.kind for edit in window.edits}
    expected = (fit(chat.messages(), None, format="anthropic").tokens - 4000) / 2000

    assert 0.7 * expected <= len(given) <= 1.4 * expected + 1
    assert sum(extends(new, old) for old, new in pairwise(provider.requests)) >= 0.9 * 99


def test_thinking_is_sent_exactly_behind_the_history_that_it_was_signed_over(chat):
    provider = CountingProvider("anthropic", thinks=True)
    policy = Policy(1500, "anthropic", model="claude-opus-5-5", keep_outputs=3)
    list(steps(lambda: chat, policy, provider, 40))
    kept = 0
    for request in provider.requests:
        for at, message in enumerate(request["messages"]):
            if message["role"] == "assistant" and isinstance(message["content"], list):
                before = {**request, "messages": request["messages"][:at]}
                asked = [
                    n for n, old in enumerate(provider.requests, 1) if extends(before, old) and extends(old, before)
                ]
                signatures = [block["signature"] for block in message["content"] if block["type"] == "thinking"]
                kept += len(signatures)

                assert signatures == [f"signed-{number}" for number in asked]
    assert kept > 40
