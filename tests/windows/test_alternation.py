"""A window does not break roles that alternated in the log."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.shared import APIS
from store import BudgetTooSmall, Message, Policy, Reasoning, ToolOutput, fit, formats
from tests.rules import violations
from tests.samples import answer, calls, prose, says, system, task, user

each_format = pytest.mark.parametrize("format", [*APIS, "bedrock", "langchain"])


def speakers(format, request):
    """Who speaks, as Mistral's templates count: calls and outputs aside."""
    roles, last = [], None
    for message in formats.read(format, request):
        if message.role == "assistant" == last and format == "openai-responses":
            roles.pop()  # A reply is several items, and its last says whether it calls.
        is_output = any(isinstance(part, ToolOutput) for part in message.content)
        roles.append(None if is_output or message.tool_calls() else message.role)
        last = message.role
    return [role for role in roles if role in ("user", "assistant")]


def alternates(format, request):
    return all(role == ("user", "assistant")[at % 2] for at, role in enumerate(speakers(format, request)))


@st.composite
def turn(draw):
    """A question, some calls and an answer. Any may be blank, and an output may come after the answer."""
    ids = [f"c{draw(st.integers(0, 10**9))}" for _ in range(draw(st.integers(0, 3)))]
    steps = [
        one
        for id in ids
        for one in (calls(id, stop_reason="tool_calls"), answer(id, prose(draw(st.sampled_from([3, 200])))))
    ]
    late = [steps.pop()] if steps and draw(st.booleans()) else []
    reply = draw(st.sampled_from([prose(9), prose(150), "", [Reasoning("Hm.")]]))
    return [user(draw(st.sampled_from([prose(9), prose(90), ""]))), *steps, says(reply, stop_reason="stop"), *late]


@pytest.mark.slow
@each_format
@given(turns=st.lists(turn(), min_size=1, max_size=5), budget=st.none() | st.integers(100, 1500), data=st.data())
def test_roles_alternate_whatever_is_cut_dropped_pinned_or_summarised(new_chat, format, turns, budget, data):
    chat, log = new_chat(), [system(), *(message for one in turns for message in one), user("Well?")]
    chat.append(log)
    if through := data.draw(st.integers(0, len(log) - 1)):
        chat.summarize("The bag is lost.", through=through)
    for position in data.draw(st.lists(st.integers(0, len(log) - 1), max_size=2)):
        chat.pin(position)
    keep_user = data.draw(st.sampled_from([0, 0.3]))
    try:
        window = chat.window(Policy(budget, format, keep_user=keep_user))
    except BudgetTooSmall as error:
        window = chat.window(Policy(budget := error.needed, format, keep_user=keep_user))

    assert alternates(format, window.request)
    assert budget is None or window.tokens <= budget
    assert format == "langchain" or violations(format, window.request) == []


def test_joined_messages_are_one_text_and_keep_their_positions(chat):
    chat.append([user("First?"), says(), user("Second?")])
    chat.summarize("Lost.", through=1)
    window = chat.window(None, format="openai-chat")

    assert window.request["messages"] == [{"role": "user", "content": f"{window.messages[0].text()}\n\nSecond?"}]
    assert (window.positions, [edit.kind for edit in window.edits]) == ([None, 2], ["joined"])


def test_two_speakers_keep_their_names():
    log = [Message("user", "Mine?", name="ann"), says([Reasoning("Hm.")]), Message("user", "And mine?", name="bo")]

    sent = fit(log, None, format="openai-chat").request["messages"]

    assert [message.get("name") or message["role"] for message in sent] == ["ann", "assistant", "bo"]


@each_format
def test_neighbours_that_the_log_has_are_left_alone(format):
    log = [user(), user("Hello?"), *task(1)[1:], user("And?"), says(stop_reason="stop"), says("Or Oslo."), user()]

    assert formats.write(format, log).items() <= fit(log, None, format=format).request.items()


@pytest.mark.parametrize(("origin", "expected"), [("openai-responses", 1), ("openai-chat", 2)])
def test_leading_system_messages_become_one_only_on_crossing(origin, expected):
    log = formats.read(origin, formats.write(origin, [system(), system("Be brief."), user()]))

    sent = fit(log, None, format="openai-chat").request["messages"]

    assert [message["role"] for message in sent] == ["system"] * expected + ["user"]
    assert "luggage" in str(sent) and "Be brief." in str(sent)
