"""All fourteen guarantees at every step of a loop, from any log, with every option together.

The numbers are those of docs/windows.md. For 7, tests/log/test_work.py counts what the database does.
"""

import json
from itertools import pairwise

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from harness.prompt_cache import blocks_of
from harness.scripted import CountingProvider
from store import BudgetTooSmall, Message, Policy, Store, Text, ToolCall, ToolOutput, fit
from store.render.words import MEANINGS
from tests.logs import logs
from tests.rules import violations
from tests.samples import pdf, prose
from tests.windows.test_properties import options

TASK, RULE = "Find the bag with tag LX-204.", "Never book a courier."
START = [Message("user", TASK), Message("assistant", "I will."), Message("user", RULE, pinned=True)]


@st.composite
def policies(draw):
    choices = {
        "model": ["claude-opus-5-5", "gpt-5", "gemini-3-pro"],
        "keep_user": [0.15, 0.4],
        "cache": [False],
        "summarizer": [lambda previous, messages: f"Summary of {len(messages)}."],
        "recall": [True],
    }
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    return draw(options()) | draw(st.fixed_dictionaries({}, optional=optional))


def is_compacted(messages):
    """A provider's own compaction takes the place of all before it, the task included."""
    return "compaction" in repr(messages)


@given(logs(), st.integers(0, 3000), policies())
def test_with_no_records_a_stored_conversation_gives_what_fit_gives(new_chat, messages, budget, chosen):
    chat, log = new_chat(), [*START, *messages]
    chat.append(log)
    try:
        expected = fit(log, Policy(budget, **chosen))
    except BudgetTooSmall as error:
        assert error.needed > budget  # 4
        expected = fit(log, Policy(budget := error.needed, **chosen))
    window = chat.window(Policy(budget, **chosen))

    assert (window.request, window.tokens, window.edits) == (expected.request, expected.tokens, expected.edits)
    assert window.tokens <= budget and violations(chosen["format"], window.request) == []
    assert RULE in json.dumps(window.request)


def loop(chat, policy, provider, sizes):
    """Yields the window of each step, as it is rebuilt from the record."""
    for step, (kind, words) in enumerate(sizes):
        provider.next = ToolCall("scan", {"at": step}, f"step_{step}") if kind == "call" else Text(prose(words, step))
        chat.send(policy, provider)
        yield chat.seen(chat.entries(last=1)[0].position, policy)
        output = Message("tool", [ToolOutput("scan", prose(words, step), call_id=f"step_{step}")])
        chat.append(output if kind == "call" else Message("user", f"Carry on ({step})."))


step_sizes = st.tuples(st.sampled_from(["call", "call", "say"]), st.sampled_from([5, 150, 300, 300, 4000]))


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])  # Shrinking a whole loop takes minutes.
@given(logs(), policies(), st.lists(step_sizes, min_size=8, max_size=14), st.sampled_from([1, 1.3]))
def test_every_step_of_a_loop_keeps_them(messages, chosen, sizes, rate):
    format, budget = chosen["format"], 3000
    policy, provider = Policy(budget, **chosen), CountingProvider(format, rate=rate, fixed=40)
    opening = [Message("assistant", "So far, nothing."), Message("user", "Go on.")]
    with Store(":memory:") as db:
        chat = db.conversation("c")
        chat.append([*START, *messages, *opening])
        windows = list(loop(chat, policy, provider, sizes))
        log = chat.messages()

    for window, sent in zip(windows, provider.requests, strict=True):
        text, end = json.dumps(sent), window._record.end
        turn = max(at for at in range(min(window.cut + 1, end)) if at == 0 or log[at].text() in turn_openers(sizes))
        kinds = {edit.kind for edit in window.edits}

        assert window.exact and window.tokens <= budget  # 1
        assert violations(format, window.request) == []  # 2, 14
        assert end - 1 in window.positions and chosen.get("system", "") in text  # 3
        assert turn == 0 or turn in window.positions or "summarizer" in chosen  # 3
        assert kinds <= MEANINGS.keys() and "ceiling" not in kinds  # 6
        assert TASK in text or is_compacted(messages)  # 8
        assert RULE in text  # 9
        if format == "anthropic" and policy.cache:  # 10
            assert blocks_of(window.request)[-1][1] and sum(marked for _, marked in blocks_of(window.request)) <= 4
        if window.cut > len(START) + len(messages) + 2 and policy.slack <= 0.25 and policy.keep_outputs is None:
            assert window.tokens > 0.2 * budget or "summarizer" in chosen  # 13
    for (old, new), counted in zip(pairwise(windows), provider.counts, strict=False):
        grown = new._record.estimate - old._record.estimate
        assert new.cut >= old.cut  # 5, 12
        if new.cut == old.cut and grown >= 0 and policy.counter is None:
            assert counted + 0.4 * grown <= new.tokens <= counted + 3.5 * grown + 1  # 11
        elif new.cut > old.cut and policy.counter is None and "summarizer" not in chosen:
            added = sum(message.estimated_tokens() + 40 for message in log[old._record.end : new._record.end])
            assert counted + 2.5 * added > budget  # 12


def turn_openers(sizes):
    return {"Go on.", *(f"Carry on ({step})." for step in range(len(sizes)))}


def test_a_window_is_full_after_the_turn_of_a_large_file_has_been_cut():
    with Store(":memory:") as db:
        chat = db.conversation("c")
        chat.append([*START, Message("user", [pdf()]), Message("assistant", "Nothing."), Message("user", "Go on.")])
        sizes = [("call", words) for words in (5, 300, 5, 5, 5, 5, 300, 300, 300)]
        windows = list(loop(chat, Policy(3000, "anthropic"), CountingProvider("anthropic"), sizes))

    assert {window.cut for window in windows} == {0, 5}
