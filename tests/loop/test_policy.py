"""What a policy adds to a window: the user's earlier words, pins, cache marks and recall."""

import cProfile
import dataclasses
import json
import re
from contextlib import nullcontext

import pytest
from sqlalchemy import create_engine

from harness.prompt_cache import PromptCache, blocks_of
from harness.shared import APIS
from store import (
    BudgetTooSmall,
    InvalidArgument,
    LimitExceeded,
    Message,
    NotFound,
    Policy,
    Store,
    fit,
    formats,
    recall_tool,
)
from tests.rules import violations
from tests.samples import answer, calls, prose, says, system, task, user

each_provider = pytest.mark.parametrize("format", APIS)


@pytest.mark.parametrize(
    "wrong",
    [
        {"budget": -1}, {"format": "gpt"}, {"model": 4}, {"system": 7}, {"system": [user()]}, {"tools": "find"},
        {"tools": [object()]}, {"slack": 2}, {"keep_outputs": 1.5}, {"keep_user": 15}, {"cache": "yes"},
        {"summarizer": "gpt"}, {"recall": None}, {"counter": 1}, {"pending": "wait"}, {"resolve": {}},
    ],
)  # fmt: skip
def test_a_wrong_field_is_named_when_the_policy_is_made(wrong):
    with pytest.raises(InvalidArgument, match=next(iter(wrong))):
        Policy(**{"budget": 100, "format": "anthropic", **wrong})


def test_a_policy_is_a_frozen_value_that_takes_no_options_beside_it():
    tools = [recall_tool("anthropic")]
    policy = Policy(900, "anthropic", tools=tools)
    first = fit([user()], policy).request
    tools.clear()
    fit([user()], policy).request["tools"].clear()

    assert fit([user()], policy).request == first and len({policy, dataclasses.replace(policy)}) == 1
    assert (policy.slack, Policy(900, "anthropic", summarizer=print).slack) == (0.25, 0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.budget = 1
    with pytest.raises(InvalidArgument, match="system"):
        fit([user()], policy, system="Hi.")


@pytest.mark.parametrize("recall", [False, True])
@pytest.mark.parametrize("depth", [400, 5_000, None], ids=["deep", "deeper than Python's stack", "circular"])
def test_tools_that_are_nested_too_deep_are_refused(depth, recall):
    schema = innermost = {}
    for _ in range(depth or 1):
        schema = {"items": schema}
    innermost.update({} if depth else {"items": schema})

    with pytest.raises((LimitExceeded, InvalidArgument), match="tools"):
        Policy(1_000, "anthropic", tools=[{"name": "look", "input_schema": schema}], recall=recall)


@each_provider
@pytest.mark.parametrize(
    "options",
    [{}, {"system": "Be brief.", "keep_outputs": 2, "recall": True}, {"model": "gpt-5", "keep_user": 0.4, "slack": 0}],
)
def test_a_plain_budget_is_a_policy_without_cache_marks(chat, format, options):
    log = [*turns(30), *task(30)]
    chat.append(log)

    expected = chat.window(Policy(2000, format, cache=False, **options))

    assert chat.window(2000, format=format, **options) == expected and "<0>" in str(expected.request)
    assert fit(log, 2000, format=format, **options).request == expected.request


def test_a_prune_by_a_plain_budget_spares_what_its_policy_sends(chat):
    chat.append(turns(100))
    window = chat.window(Policy(2000, slack=0))
    words = {edit.position for edit in window.edits if edit.kind == "earlier-words"}

    chat.prune(2000)

    assert {entry.position for entry in chat.entries()} == (words | set(window.positions)) - {None}
    assert 0 in words and chat.window(Policy(2000, slack=0)).request == window.request


def test_a_marker_names_recall_only_if_the_model_has_that_tool():
    def marker(**options):
        return fit(task(3, words=200), None, keep_outputs=1, **options).messages[2].content[0].output

    assert marker() == marker(tools=[{"name": "recall", "parameters": {"topic": "text"}}]) == "[Output hidden.]"
    assert marker(recall=True) == marker(tools=[recall_tool("anda")]) == '[Output hidden. recall(ref="m1p0") shows it.]'


@pytest.mark.slow
@pytest.mark.parametrize("use", ["window", "too small", "seen", "prune"])
def test_the_work_grows_in_proportion_to_the_pins(new_chat, use):
    def function_calls(pins):
        chat, policy = new_chat(), Policy((5 if use == "too small" else 30) * pins, "anthropic")
        chat.append([Message(("user", "assistant")[n % 2], f"bag {n}", pinned=n % 4 == 0) for n in range(4 * pins + 1)])
        if use == "seen":
            chat.append(says(), window=chat.window(policy))
        with cProfile.Profile() as profile, pytest.raises(BudgetTooSmall) if use == "too small" else nullcontext():
            chat.seen(4 * pins + 1) if use == "seen" else chat.prune(policy) if use == "prune" else chat.window(policy)
        return sum(entry.callcount for entry in profile.getstats())

    assert function_calls(400) < 12 * function_calls(50)


@pytest.mark.parametrize("function", ["counter", "pending"])
def test_a_policys_function_may_use_the_store(engine, function):
    """The store has one connection, so a window that held it meanwhile would wait for ever."""
    with Store(create_engine(engine.url, pool_size=1, max_overflow=0, pool_timeout=2)) as narrow:
        chat, versions = narrow.conversation("c"), []
        chat.append([*task(30), calls("open")])

        def looks(_):
            versions.append(chat.info().version)
            return 30 if function == "counter" else "Still running."

        chat.window(600, **{function: looks})

    assert set(versions) == {1}


def turns(count, words=60):
    return [one for number in range(count) for one in (user(f"<{number}>"), says(prose(words, number)))]


def numbers_in(message):
    return list(map(int, re.findall(r"<(\d+)>", message.text())))


def test_a_cut_window_has_the_first_user_message_and_the_twenty_newest_in_order(chat):
    chat.append(turns(100))
    window = chat.window(Policy(2000, "openai-chat"))
    turn = (window.cut - window.cut % 2) // 2

    assert (
        numbers_in(window.messages[0]) == [0, *range(turn - 20, turn)] and "Do not answer" in window.messages[0].text()
    )
    assert [edit.position for edit in window.edits if edit.kind == "earlier-words"][:2] == [0, 2 * turn - 40]
    assert "<0>" not in str(chat.window(2000, keep_user=0).request)


def test_earlier_words_stay_within_their_share_and_a_long_first_message_keeps_its_ends(chat):
    chat.append([user(f"BEGIN {prose(5000)} END"), says(), *turns(100)])
    window = chat.window(Policy(2000, "anthropic"))

    assert 250 < window.costs[0] <= 300 and re.search("BEGIN .* END", window.messages[0].text())


def test_one_long_message_does_not_keep_older_ones_out(chat):
    chat.append([*turns(3), user(prose(900)), says(), user("Go on."), *task(60)[1:]])

    assert numbers_in(chat.window(Policy(2000, "anthropic")).messages[0]) == [0, 1, 2]


def test_earlier_words_give_way_before_the_budget_is_too_small():
    messages = [*turns(50), user(prose(930))]

    assert fit(messages, Policy(1000, "openai-chat")).messages[-1].text() == prose(930)


@each_provider
@pytest.mark.parametrize("prunes_by_policy", [True, False])
@pytest.mark.parametrize("pinned", [3, 4, 5], ids=["the call", "one output", "the other"])
def test_a_pinned_step_is_sent_whole_and_is_never_masked_or_pruned(chat, format, prunes_by_policy, pinned):
    chat.append(
        [*task(1), calls("a", "b"), answer("a", "KEPT " + prose(1100)), answer("b", "TOO"), *task(80, prefix="d")]
    )
    chat.pin(pinned)
    chat.summarize("Early on.", through=20)
    chat.prune(Policy(2000, format) if prunes_by_policy else 2000)
    window = chat.window(Policy(2000, format, keep_outputs=1))

    assert prose(1100) in json.dumps(window.request) and "TOO" in json.dumps(window.request)
    assert window.tokens <= 2000 and violations(format, window.request) == []


def test_pins_raise_the_version_and_can_be_taken_off(chat):
    chat.append([system(), *turns(60), Message("user", "RULE", pinned=True), says(), *turns(60)])
    assert "RULE" in str(fit(chat.messages(), 500).request)

    chat.unpin(121, expect=1)
    chat.pin(chat.entry(1).id)

    assert chat.info().version == 3 and [at for at, one in enumerate(chat.messages()) if one.pinned] == [1]
    assert chat.window(500).positions[:2] == [0, 1] and "RULE" not in str(chat.window(500).request)
    with pytest.raises(NotFound):
        chat.pin(999)


def test_pins_that_do_not_fit_are_named_as_the_cause():
    messages = [user(), says(prose(900), pinned=True), *turns(9)]
    with pytest.raises(BudgetTooSmall, match="pinned") as raised:
        fit(messages, Policy(500, "anthropic"))

    assert prose(900) in str(fit(messages, Policy(raised.value.needed, "anthropic")).request)


def marks(request):
    return [at for at, (_, is_marked) in enumerate(blocks_of(request)) if is_marked]


def test_marks_go_after_the_system_prompt_and_at_the_end():
    options = {"system": "Hi.", "tools": [recall_tool("anthropic")]}

    assert marks(fit(task(3), Policy(2000, "anthropic", **options)).request) == [1, 8]
    assert marks(fit(task(3), Policy(900, "anthropic", cache=False, **options)).request) == []
    assert "cache" not in str(fit(task(3), Policy(900, "openai-chat", system="Hi.")).request)


def test_a_step_with_more_blocks_than_the_look_back_still_finds_the_last_request():
    ids, cache = [f"p{number}" for number in range(30)], PromptCache()
    for messages in (task(30), [*task(30), calls(*ids), *map(answer, ids)]):
        before = cache.total
        cache.serve(fit(messages, Policy(None, "anthropic")).request)

    assert cache.read == before > 0


@pytest.mark.parametrize(("count", "ttl"), [(1, "1h"), (2, "5m"), (4, "5m"), (6, "1h")])
def test_the_logs_own_marks_are_respected_within_the_limits(count, ttl):
    mark = {"type": "ephemeral", "ttl": ttl}
    marked = {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": mark}] * count}
    request = fit([*formats.read("anthropic", marked), says(), user()], Policy(900, "anthropic", system="Hi.")).request

    assert violations("anthropic", request) == [] and marks(request)[-1] == count + 2
    assert json.dumps(request["messages"]).count(ttl) == min(3, count)


@each_provider
def test_markers_name_the_recall_tool_only_where_the_model_has_it(format):
    messages = [*task(9), calls("big"), answer("big", prose(5000))]
    without, having = (
        fit(messages, Policy(3000, format, keep_outputs=1, slack=0, cache=False, recall=on)).request
        for on in (False, True)
    )

    assert "recall" not in json.dumps(without) and "hidden" in json.dumps(without)
    assert having["tools"] == [recall_tool(format, search=True)] and json.dumps(having).count("recall(ref=") > 1


def test_a_query_finds_text_anywhere_in_this_conversation_with_refs_that_page(chat, new_chat):
    new_chat().append(user("The locker code is SECRET."))
    chat.append(
        [user("My Locker code is 4711."), calls("a", args={"q": "locker"}), answer("a", f"{prose(3000)} locker 9")]
    )
    chat.append([*task(150, words=1), calls("r", name="recall", args={"query": "locker"})])
    hits = re.findall(r'\[(\w+), ref="(\w+)", offset=(\d+)\]', chat.recall(query="LOCKER"))

    assert [speaker for speaker, _, _ in hits] == ["user", "assistant", "tool"]
    assert all("locker" in chat.recall(ref, offset=int(offset))[:120].lower() for _, ref, offset in hits)
    assert "4711" in chat.recall(query="code locker") and "locker 9" in chat.recall("m1p0", query="locker")
    assert chat.recall(query="SECRET") == chat.recall(query=".*%") == "[Nothing was found.]"


def test_many_hits_come_in_pages(chat):
    chat.append(turns(20))
    pages = [chat.recall(query="<", offset=offset) for offset in (0, 8, 16)]

    assert [int(number) for page in pages for number in re.findall(r"<(\d+)>", page)] == list(range(19, -1, -1))
    assert "offset=8 gives" in pages[0] and "gives" not in pages[2]
