"""The record of a window: `seen`, and what a reply's usage teaches."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.scripted import response
from store import (
    Conflict,
    InvalidArgument,
    InvalidMessage,
    Message,
    NotFound,
    Policy,
    Text,
    ToolCall,
    Usage,
    fit,
    formats,
    recall_tool,
)
from store.model.window import Calibration
from tests.samples import answer, calls, prose, says, system, task, user

POLICY = Policy(2000, "anthropic", system=prose(200), tools=[recall_tool("anthropic")], keep_outputs=5)


def reply_to(chat, window, reported=None, said=Text("In Lisbon."), **more):  # noqa: B008
    body = response("anthropic", said, window.tokens if reported is None else reported, **more)
    return chat.append(body, format="anthropic", window=window).position


@pytest.mark.parametrize("asked", [(POLICY,), (900,), (None,)], ids=["policy", "budget", "whole"])
def test_seen_gives_the_window_whatever_has_happened_since(chat, asked):
    chat.append([system(), *task(50)])
    chat.pin(6)
    chat.summarize("Early on.", through=9)
    window = chat.window(*asked) if asked == (POLICY,) else chat.window(*asked, format="anthropic", system="Hi.")
    position = reply_to(chat, pickle.loads(pickle.dumps(window)))
    chat.append(task(30, prefix="d"))
    chat.unpin(6)
    chat.pin(20)
    chat.summarize("Later on.", through=120)

    for again in (chat.seen(position), chat.fork(chat.id + " again").seen(chat.entry(position).id)):
        assert (again.request, again.tokens, again.cut, again.edits) == (
            window.request,
            window.tokens,
            window.cut,
            window.edits,
        )
        assert again.exact


@pytest.mark.parametrize(("format", "is_exact"), [("anthropic", True), ("bedrock", False)])
def test_the_second_releases_record_of_a_plain_budget_is_seen_and_teaches_nothing(db, sql, format, is_exact):
    """Such a window had no earlier words, and for Bedrock no stand-ins for its tools."""
    chat = db.conversation("c")
    chat.append([user("First."), says(), *task(50)])
    window = chat.window(1500, format=format, keep_user=0)
    position = chat.append(Message("assistant", "Done.", usage=Usage(2 * window.tokens, 5)), window=window).position
    [(body,)] = sql("SELECT body FROM store_windows")
    settings, *rest = json.loads(body)
    sql(f"UPDATE store_windows SET body = '{json.dumps([settings[:6], *rest])}'")

    seen = chat.seen(position)

    assert (seen.request, seen.exact) == (window.request, is_exact)
    assert chat.window(1500, format=format).tokens == fit(chat.messages(), 1500, format=format).tokens


def test_seen_is_none_without_a_record_and_covers_every_item_of_a_reply(chat):
    chat.append(task(1))
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    body = response("openai-responses", ToolCall("find", {}, "a"))
    chat.append({**body, "output": [thought, *body["output"]]}, format="openai-responses", window=chat.window(None))
    chat.append([answer("a"), says()])

    assert [chat.seen(position) is not None for position in range(7)] == [False] * 3 + [True] * 2 + [False] * 2
    with pytest.raises(NotFound):
        chat.seen(7)


def test_seen_is_not_exact_after_a_prune_or_without_the_callbacks(chat):
    policy = Policy(900, "anthropic", pending=lambda call: "Still running.")
    chat.append([*task(9), calls("open")])
    position = reply_to(chat, chat.window(policy))

    assert chat.seen(position, policy).exact and not chat.seen(position).exact
    chat.prune(200)
    assert not chat.seen(position, policy).exact


def test_a_record_is_small_and_prompts_are_stored_once(db, sql):
    chat = db.conversation("c")
    policy = Policy(200_000, "anthropic", model="claude-sonnet-4-5-20250929", system=prose(900), recall=True)
    chat.append(user(), key="k")
    chat.pin(0)
    for _ in range(3):
        reply_to(chat, chat.window(policy), model="claude-sonnet-4-5-20250929")
        chat.append(user())

    assert sql("SELECT count(*) FROM store_prompts") == [(3,)]
    assert sql("SELECT count(*) FROM store_windows WHERE length(body) < 300") == [(3,)] and db.check() == []


def test_a_window_that_is_not_this_conversations_is_refused_and_nothing_is_written(chat, new_chat):
    other = new_chat()
    for one in (chat, other):
        one.append(user())
    own = chat.window(POLICY)
    for window, error in ((other.window(POLICY), "made for"), (fit([user()], POLICY), "by fit"), (own.request, "dict")):
        with pytest.raises(InvalidArgument, match=error):
            chat.append(says(), window=window)
    with pytest.raises(InvalidMessage, match="reply"):
        chat.append(user(), window=own)
    chat.append(user("Another question."), at=0)
    with pytest.raises(Conflict):
        chat.append(says(), window=own)

    assert chat.messages() == [user("Another question.")]


def test_tokens_are_the_reported_count_plus_what_has_changed(chat):
    chat.append(user())
    policy = Policy(9000, "anthropic")
    first = chat.window(policy)
    reply_to(chat, first, 700)
    chat.append(user(prose(100)))

    assert chat.window(policy).tokens == pytest.approx(700 + fit(chat.messages(), policy).tokens - first.tokens, abs=1)
    assert chat.window(9000, format="anthropic").tokens == chat.window(policy).tokens


SEARCHED = [
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    {"type": "text", "text": "In Lisbon."},
]


@pytest.mark.parametrize("why", ["another policy's model", "a fallback", "the provider's tools", "a counter"])
def test_a_count_that_says_nothing_of_the_next_request_teaches_nothing(chat, why):
    chat.append(user())
    counter = (lambda message: 9) if why == "a counter" else None
    policy = Policy(9000, "anthropic", model="claude-sonnet-4-5", counter=counter)
    asked = Policy(9000, "anthropic", model="claude-haiku-4-5") if why == "another policy's model" else policy
    body = response("anthropic", Text("Hi"), 5000, "claude-opus-4-8" if why == "a fallback" else asked.model)
    body["content"] = SEARCHED if why == "the provider's tools" else body["content"]
    chat.append(body, format="anthropic", window=chat.window(asked))

    assert chat.window(policy).tokens == fit(chat.messages(), policy).tokens


@pytest.mark.parametrize(
    ("asked", "answered"),
    [
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514"),
        ("gpt-4o", "gpt-4o-2024-08-06"),
        ("mine", "gpt-5"),
        (None, "x"),
    ],
)
def test_a_snapshot_or_a_deployment_is_the_same_model(chat, asked, answered):
    chat.append(user())
    policy = Policy(9000, "anthropic", model=asked)
    reply_to(chat, chat.window(policy), 5000, model=answered)

    assert chat.window(policy).tokens > 5000


@given(st.lists(st.tuples(st.integers(1, 10**5), st.integers(1, 10**5)), max_size=5), st.integers(0, 10**5))
def test_room_is_the_largest_estimate_that_is_counted_within_a_budget(counts, budget):
    calibration = Calibration()
    for estimate, reported in counts:
        calibration = calibration.after(estimate, reported)
    room = calibration.room(budget)

    assert calibration.count(room) <= budget < calibration.count(room + 1)


def thinking_after_a_cut(chat, **options):
    chat.append(task(40))
    reply_to(
        chat,
        chat.window(900, format="anthropic", **options),
        said=ToolCall("f", {}, "a"),
        thought="SIGNED",
        model="claude-opus-5-5",
    )
    chat.append(answer("a"))


@pytest.mark.parametrize(
    ("change", "stays"),
    [
        ({}, True),
        ({"budget": None}, False),
        ({"system": "Another."}, False),
        ({"tools": [recall_tool("anthropic")]}, False),
    ],
)
def test_recorded_thinking_is_sent_only_behind_what_the_model_saw_also_without_a_policy(chat, change, stays):
    thinking_after_a_cut(chat, system="Hi.", slack=0.6)
    window = chat.window(**{"budget": 900, "format": "anthropic", "system": "Hi.", "slack": 0.6, **change})

    assert ("SIGNED" in str(window.request)) == stays != any(edit.kind == "unbound" for edit in window.edits)
    assert "SIGNED" in str(formats.write("anthropic", chat.messages()))
