from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import InvalidArgument, Message, ToolCall, ToolOutput
from tests.logs import logs, pairs_by_the_book
from tests.samples import answer, calls, says, task, user


def outputs(chat):
    return [exchange.output and exchange.output.output for exchange in chat.tool_calls()]


def test_a_call_is_pending_until_its_output_comes(chat):
    chat.append([user(), calls("a", "b")])
    assert chat.tool_call("a").status == "pending"

    chat.append([answer("b", "no", error=True), answer("a", "yes", name="")])

    found = chat.tool_call("a")
    assert (found.status, found.position, found.output_position, found.ref) == ("ok", 1, 3, "m1p0")
    assert found.output == ToolOutput("find", "yes", None, "a")
    assert found.called_at < found.answered_at
    assert chat.tool_call("b").status == "error"
    assert chat.tool_call("c") is None


def test_an_output_answers_the_nearest_reply_with_its_id(chat):
    for message in [user(), calls("a"), user(), calls("a"), answer("a", "new"), answer("a", "old"), answer("a", "?")]:
        chat.append(message)

    assert outputs(chat) == ["old", "new"]
    assert chat.tool_call("a").position == 3


@pytest.mark.parametrize(("stop_reason", "expected"), [(None, ["1", "2"]), ("tool_use", ["2", "1"])])
def test_a_reply_runs_on_until_a_stop_reason(chat, stop_reason, expected):
    for message in [user(), calls("a", stop_reason=stop_reason), calls("a"), answer("a", "1"), answer("a", "2")]:
        chat.append(message)

    assert outputs(chat) == expected


def test_without_ids_names_and_order_pair(chat):
    chat.append([user(), Message("assistant", [ToolCall("f", 1), ToolCall("g", 2), ToolCall("f", 3)])])
    chat.append([answer(None, "g", "g"), answer(None, "f1", "f"), answer("late-id", "f2", "f")])

    assert outputs(chat) == ["f1", "g", "f2"]


@pytest.mark.parametrize("odd", ["x" * 10_000, "a\0b", "\ud83d", "sha256:00", "'; --", "%_"])
def test_any_id_or_name_is_found(chat, odd):
    chat.append([user(), calls(odd, odd + "2", name=odd)])
    chat.update(title="Forgets what the last append left")
    chat.append(answer(odd, name=odd))

    assert chat.tool_call(odd).call.call_id == odd
    assert [found.status for found in chat.tool_calls(name=odd)] == ["ok", "pending"]


def test_pairing_goes_on_with_hundreds_of_pending_calls(chat):
    ids = [f"c{n}" for n in range(200)]
    chat.append([user(), calls(*ids)])
    chat.append(user())
    for id in ids[::10]:
        chat.append(answer(id))

    assert [found.call.call_id for found in chat.tool_calls(status="ok")] == ids[::10]


@given(logs(), st.data())
def test_pairing_follows_the_rule_however_the_log_is_written_and_cut(new_chat, messages, data):
    chat = new_chat()
    split = data.draw(st.integers(0, len(messages)))
    chat.append(messages[:split])
    for message in messages[split:]:
        chat.append(message)
    change = data.draw(st.sampled_from(["none", "truncate", "fork", "redo"]))
    stop = data.draw(st.integers(0, len(messages)))
    if change == "fork":
        chat = chat.fork(chat.id + "-fork", stop=stop)
    elif change != "none":
        chat.truncate(stop)
    if change == "redo":
        chat.append(messages[stop:])

    found = [(exchange.position, exchange.output_position) for exchange in chat.tool_calls()]
    assert found == pairs_by_the_book(chat.messages())


def test_every_call_of_a_run_is_found_with_its_own_output(db, traffic):
    reused = 0
    for run in traffic.runs():
        chat, sent = db.conversation(run["id"]), run["messages"]
        chat.append(sent, format="openai-chat")
        expected = {}
        for at, message in enumerate(sent):
            for call in message.get("tool_calls") or ():
                output = next(later for later in sent[at:] if later.get("tool_call_id") == call["id"])
                expected.setdefault(call["id"], []).append((at, output["content"]))
        for id, wanted in expected.items():
            assert [(found.position, found.output.output) for found in chat.tool_calls(id)] == wanted
            assert chat.tool_call(id).position == wanted[-1][0]
            reused += len(wanted) > 1
    assert reused >= 25


def test_calls_across_conversations_are_filtered_and_newest_first(db):
    db.conversation("a", owner="ann").append([user(), calls("x", "y"), answer("x")])
    between = datetime.now(UTC)
    db.conversation("b", owner="bo").append([user(), calls("x", name="pay"), answer("x", error=True), says()])

    def found(*call_id, **wanted):
        return [(one.conversation_id, one.call.call_id) for one in db.tool_calls(*call_id, **wanted)]

    assert found() == [("b", "x"), ("a", "y"), ("a", "x")]
    assert found("x") == [("b", "x"), ("a", "x")]
    assert found(status="pending") == [("a", "y")]
    assert found(status="error") == found(name="pay") == found(owner="bo") == found(since=between) == [("b", "x")]
    with pytest.raises(InvalidArgument, match="pending, ok, error"):
        db.tool_calls(status="failed")


def test_pages_of_calls_miss_none_and_repeat_none(db):
    for id in "abc":
        db.conversation(id).append(task(5))
    paged = db.tool_calls(limit=4)
    while page := db.tool_calls(limit=4, after=paged[-1]):
        paged += page

    assert paged == db.tool_calls()
    assert len(paged) == 15


def test_the_earliest_and_the_latest_time_can_be_asked_for(db):
    db.conversation("c").append(calls("a"))

    assert (len(db.tool_calls(since=datetime.min)), db.tool_calls(since=datetime.max)) == (1, [])
