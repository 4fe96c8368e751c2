"""A stored conversation takes the direct path where it can, and `fit` never does. Both must give the same window."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import BudgetTooSmall, Message, Reasoning, Store, Text, ToolCall, ToolOutput, fit, formats
from store.window import tail
from tests.logs import linked_items, logs
from tests.samples import answer, calls, png, prose, says, system, task, user

each_format = pytest.mark.parametrize("format", formats.FORMATS)


@pytest.fixture
def repaired(monkeypatch):
    """The positions that have taken the slow path."""
    positions, repair = [], tail.repaired

    def noting(step, *others):
        positions.extend([row.position for row in step] if isinstance(step, list) else [])
        return repair(step, *others)

    monkeypatch.setattr(tail, "repaired", noting)
    return positions


def spelled_in(format, messages):
    return formats.read(format, formats.write(format, messages))


@st.composite
def nearly_tidy_step(draw):
    """A step that needs no repair, or that misses that in one small way."""
    rarely = st.sampled_from([False] * 7 + [True])
    ids = [draw(st.sampled_from("ab")) if draw(rarely) else f"c{draw(st.integers(0, 10**6))}" for _ in range(3)]
    ids = [None if draw(rarely) else id for id in ids[: draw(st.integers(0, 3))]]
    text = prose(draw(st.sampled_from([2, 20, 400])))
    reply = [Text(text)] * (not ids or draw(st.booleans())) + [ToolCall("find", {"q": 1}, id) for id in ids]
    outputs = [ToolOutput("find", draw(st.sampled_from([text, "", {"n": 1}])), draw(rarely) or None, id) for id in ids]
    outputs = outputs[::-1] if draw(rarely) else outputs[1:] if draw(rarely) else outputs
    groups = [outputs] if outputs and draw(st.booleans()) else [[one] for one in outputs]
    step = [Message("assistant", reply), *(Message("tool", group, timestamp=7) for group in groups)]
    step = [user(text), *step] if draw(st.booleans()) else step
    if origin := draw(st.sampled_from([None, *formats.FORMATS])):
        spelled = spelled_in(origin, step)
        mixed = [one for one in spelled if one.role == "assistant"] + step[len(step) - len(groups) :]
        step = mixed if draw(rarely) else spelled
    if origin in ("anthropic", "bedrock", "openai-responses", "gemini-interactions") and draw(st.booleans()):
        thought = Reasoning("Hm.", extra={"signature": "c2ln", "id": f"rs_{draw(st.integers(0, 99))}"})
        reply = next(one for one in step if one.role == "assistant")
        if origin in ("anthropic", "bedrock"):
            reply.content.insert(0, thought)
        else:
            step.insert(step.index(reply), Message("assistant", [thought], origin=origin))
    return step


def outcome(make):
    try:
        window = make()
    except BudgetTooSmall as error:
        return error.needed
    return window.request, window.tokens, window.cut, window.edits, window.positions, window.costs, window.messages


@given(st.lists(st.one_of(*[nearly_tidy_step()] * 5, logs(), linked_items()), min_size=1, max_size=10), st.data())
def test_both_paths_give_the_same_window(new_chat, runs, data):
    chat, messages = new_chat(), [message for run in runs for message in run]
    for batch in [[one] for one in messages] if data.draw(st.booleans()) else [messages]:
        chat.append(batch)
    for format in formats.FORMATS:
        budget = data.draw(st.one_of(st.none(), st.integers(0, 300), st.integers(300, 3000)))
        options = {"format": format, "slack": data.draw(st.sampled_from([0, 0.25]))}

        stored = outcome(lambda budget=budget, options=options: chat.window(budget, **options))

        assert stored == outcome(lambda budget=budget, options=options: fit(messages, budget, **options))


@each_format
def test_a_formats_own_tidy_steps_take_the_direct_path(chat, repaired, format):
    chat.append(spelled_in(format, task(40)))

    assert len(chat.window(1500, format=format).messages) > 10
    assert repaired in ([], [0])  # The turn's opening message can lie beyond what was read.


@pytest.mark.parametrize(
    "format", ["anda", "openai-chat", "openai-responses", "anthropic", "bedrock", "gemini-interactions"]
)
def test_plain_messages_take_the_direct_path_in_any_format_that_needs_nothing_added(chat, repaired, format):
    chat.append([*task(5), says(), user()])

    assert len(chat.window(None, format=format).messages) == 13
    assert repaired == []


def test_only_the_steps_that_need_repair_take_the_slow_path(target, repaired):
    log = [system(), *task(2), calls("lost"), user(), calls("photo"), answer("photo", [png()]), *task(2, prefix="d")]
    for message in log:  # Each by a store that remembers nothing.
        with Store(target) as db:
            db.conversation("c").append(message)
    with Store(target) as db:
        db.conversation("c").window(None, format="anthropic")

    assert sorted(repaired) == [6, 8, 9]


def test_a_step_whose_output_was_removed_is_repaired_again(chat):
    chat.append(task(2))
    chat.pop()

    assert [edit.kind for edit in chat.window(None).edits] == ["stand-in"]


def test_repair_puts_an_upgraded_conversation_on_the_direct_path(db, sql, repaired):
    chat = db.conversation("c")
    chat.append(task(3))
    sql("UPDATE store_messages SET ready_for = NULL, ready_from = NULL")
    slow = chat.window(None).request
    assert len(repaired) == 7 and db.check() == []

    assert db.check(repair=True) == []
    assert (chat.window(None).request, len(repaired)) == (slow, 7)


def test_check_finds_a_step_that_is_wrongly_marked_as_ready(db, sql):
    db.conversation("c").append([user(), calls("lost"), user()])
    sql("UPDATE store_messages SET ready_from = position")

    assert db.check(repair=True) != []
    assert [edit.kind for edit in db.conversation("c").window(None).edits] == ["stand-in"]
