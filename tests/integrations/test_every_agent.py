"""What every integration promises, shown on its scripted agent in `tests.integrations.agents`."""

import signal
from contextlib import suppress

import pytest

from harness.shared import PROVIDERS
from store import NotOwner, Policy, formats
from tests.durability.processes import context
from tests.integrations.agents import INSTRUCTIONS, NAMES, Run, agent_named, assert_accepted, converse, scan

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", NAMES)]

TASK = "Where is my bag?"
POLICY = Policy(1000, "openai-chat")


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_after_a_kill_in_a_tool_the_call_is_pending_and_a_fresh_store_goes_on(db, target, name):
    process = context.Process(target=converse, args=(name, target, TASK, Run(3, policy=POLICY, dies_at=2)))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [one.status for one in db.tool_calls()] == ["pending", "ok"]

    first = converse(name, target, "Still there?", Run(1, policy=POLICY)).requests[0]

    assert all(words in str(first) for words in (TASK, scan(1), "Still there?"))
    assert_accepted(agent_named(name).FORMAT, first)
    assert [one.call.args for one in db.tool_calls()] == [{"number": number} for number in (1, 2, 1)]
    assert db.check() == []


@pytest.mark.parametrize(
    ("backend", "steps", "streamed"), [("sqlite", 200, False), ("postgresql", 15, True)], indirect=["backend"]
)
def test_a_long_run_stays_in_its_budget_with_its_task_and_each_step_is_stored_once(db, target, name, steps, streamed):
    format = agent_named(name).FORMAT
    converse(name, target, TASK, Run(1, policy=POLICY))
    run = converse(name, target, "Look again.", Run(steps, policy=POLICY, streamed=streamed))

    assert len(run.requests) == steps + 1
    for number, request in enumerate(run.requests):
        messages = formats.read(format, request)
        apart = 0 if messages[0].role == "system" else len(INSTRUCTIONS.split())
        assert apart + sum(message.estimated_tokens() for message in messages) <= POLICY.budget
        assert TASK in str(request) and "Look again." in str(request)
        assert not number or scan(number) in str(messages[-1])
        assert_accepted(format, request, [PROVIDERS[number % 4]])
    assert [one.call.args["number"] for one in db.tool_calls(status="ok")] == [*range(steps, 0, -1), 1]
    assert len(db.tool_calls()) == steps + 1


def test_two_owners_who_name_the_same_conversation_are_kept_apart(db, target, name):
    converse(name, target, "My tag is LX-4711.", Run(1, policy=POLICY, owner="ann"))
    anns = {info.id: db.conversation(info.id).entries() for info in db.conversations(owner="ann")}

    bobs = Run(1, policy=POLICY, owner="bob")
    with suppress(NotOwner):  # A framework whose ids are each user's own gives him another conversation.
        converse(name, target, "What is my tag?", bobs)

    assert anns and "LX-4711" not in str(bobs.requests)
    assert anns == {info.id: db.conversation(info.id).entries() for info in db.conversations(owner="ann")}
    assert "LX-4711" in str(converse(name, target, "And?", Run(0, policy=POLICY, owner="ann")).requests)
