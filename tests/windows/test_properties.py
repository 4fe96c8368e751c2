"""The guarantees hold for any log, with every option together."""

import copy
import functools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.shared import APIS
from store import BudgetTooSmall, Message, Store, Text, ToolCall, ToolOutput, fit, formats, recall_tool
from store.formats.registry import writer
from store.render.words import MEANINGS
from tests.logs import logs
from tests.rules import violations
from tests.samples import png
from tests.traffic import by_topic


def by_length(message):
    return 3 + len(repr(message.content)) // 5


@st.composite
def options(draw, formats=APIS):
    format = draw(st.sampled_from(formats))
    choices = {
        "system": ["Be exact.", ""],
        "tools": [[recall_tool(format)]],
        "slack": [0, 0.1, 0.5, 1],
        "keep_outputs": [0, 1, 3],
        "counter": [by_length],
        "pending": [lambda call: "Still running."],
        "resolve": [lambda resource: png()],
    }
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    return draw(st.fixed_dictionaries({"format": st.just(format)}, optional=optional))


budgets = st.one_of(st.none(), st.integers(0, 600), st.integers(600, 6000))


def fitting(make, budget):
    """The window, and the budget that it took."""
    try:
        return make(budget), budget
    except BudgetTooSmall as error:
        assert error.needed > budget
        return make(error.needed), error.needed


@example(
    [Message("assistant", [ToolCall("f", {}, "b"), ToolOutput("", "", None, "a")])], None, {"format": "openai-chat"}
)
@given(logs(), budgets, options())
def test_a_window_fits_and_is_accepted(messages, budget, options):
    before = repr(messages)
    window, budget = fitting(lambda budget: fit(messages, budget, **options), budget)
    count = options.get("counter") or writer(options["format"]).rules.rates.cost

    assert sum(map(count, window.messages)) <= window.tokens
    assert budget is None or window.tokens <= budget
    assert violations(options["format"], window.request) == []
    assert json.dumps(window.request, allow_nan=False, ensure_ascii=False).encode()
    assert {edit.kind for edit in window.edits} <= MEANINGS.keys()
    assert repr(messages) == before


@given(logs(), budgets, options(formats.FORMATS))
def test_a_stored_conversation_gives_the_window_that_fit_gives(new_chat, messages, budget, options):
    chat = new_chat()
    chat.append(messages)
    expected, budget = fitting(lambda budget: fit(messages, budget, **options), budget)
    window = chat.window(budget, **options)

    assert _seen(window) == _seen(expected)


def _seen(window):
    return window.request, window.tokens, window.cut, window.edits, window.messages


@pytest.mark.slow
@given(logs(), st.data())
def test_what_a_store_remembers_never_changes_a_window(messages, data):
    asked = data.draw(st.lists(st.tuples(budgets, options(APIS[1:3])), min_size=1, max_size=2))
    with Store(":memory:") as db:
        chat, held = db.conversation("c"), []
        for number, message in enumerate(messages):
            if data.draw(st.integers(0, 9)) == 9 and chat.pop():
                held.pop()
            chat.append(message)
            held.append(message)
            budget, chosen = asked[number % len(asked)]
            expected, budget = fitting(lambda budget, chosen=chosen: fit(held, budget, **chosen), budget)
            for _ in range(2):
                window = chat.window(budget, **chosen)

                assert _seen(window) == _seen(expected)
                for handed_out in (window.request, window.edits, *(sent.content for sent in window.messages)):
                    _spoil(handed_out)


def _spoil(value):
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list)):
            _spoil(item)
    value.clear()


@given(logs(), st.sampled_from(APIS))
def test_what_was_sent_before_a_reply_never_changes(messages, format):
    settled = [*messages, Message("user", "Well?"), Message("assistant", "Done.", stop_reason="stop")]
    later = [Message("user", [Text("More.")]), *copy.deepcopy([m for m in messages if m.role == "tool"])]
    before, after = (fit(log, None, format=format).messages for log in (settled, settled + later))

    assert after[: len(before)] == before


@by_topic
@pytest.mark.parametrize("provider", APIS)
def test_every_history_with_its_reply_is_accepted_wherever_it_is_cut(traffic, provider):
    for number, case in enumerate(traffic.cases(provider)):
        messages = [one for body in (case["request"], case["response"]) if body for one in formats.read(provider, body)]
        for format in {provider, APIS[number % len(APIS)]}:
            make = functools.partial(fit, messages, format=format)
            smallest, whole = fitting(make, 0)[1], make(None).tokens
            for budget in {smallest + (whole - smallest) * share // 4 for share in range(4)}:
                window = make(budget)

                assert window.tokens <= budget, case["id"]
                assert violations(format, window.request) == [], case["id"]


def test_every_run_fits_and_is_accepted_from_the_smallest_budget_to_the_whole(new_chat, traffic):
    for number, run in enumerate(traffic.runs()):
        chat = new_chat()
        chat.append(run["messages"], format="openai-chat")
        for format in {"openai-chat", APIS[number % len(APIS)]}:
            smallest = fitting(lambda budget, chat=chat, format=format: chat.window(budget, format=format), 0)[1]
            whole = chat.window(None, format=format).tokens
            for budget in {smallest + (whole - smallest) * share**2 // 16 for share in range(5)}:
                window = chat.window(budget, format=format)

                assert window.tokens <= budget, run["id"]
                assert violations(format, window.request) == [], run["id"]
            assert chat.window(whole, format=format).cut == 0
        assert chat.window(None, format="openai-chat").request == {"messages": run["messages"]}
