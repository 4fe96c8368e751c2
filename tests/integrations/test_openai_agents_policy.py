import asyncio
from contextlib import aclosing

import pytest
from agents import Agent, Runner, RunState, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext

from store import Conflict, Policy
from store.integrations.openai_agents import StoreSession, recall
from tests.samples import task, user

pytestmark = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)

POLICY = Policy(2000, "openai-responses")
DONE = [assistant_message("Done.")]


def calling(*names, **args):
    return [function_call(name, args, call_id=name, item_id=f"fc_{name}") for name in names]


def run(db, agent, given="Go.", policy=POLICY, id="c"):
    return asyncio.run(Runner.run(agent, given, **StoreSession(id, db, policy=policy).options()))


def statuses(db):
    return [one.status for one in db.conversation("c").tool_calls()]


def test_the_model_can_recall_what_was_cut_in_its_own_conversation(db):
    policy = Policy(2000, "openai-responses", recall=True, keep_user=0)
    model = ScriptedModel([calling("recall", query="my tag"), DONE] * 2 + [DONE])
    for id in ("LX-1", "LX-2"):
        db.conversation(id).append([user(f"My tag is {id}."), *task(40)])
        run(db, Agent(name="a", model=model, tools=[recall]), policy=policy, id=id)

        assert f"My tag is {id}." in db.conversation(id).tool_call("recall").output.output
    assert "My tag" not in str(model.calls[0].input)
    with pytest.warns(UserWarning, match="agent 'b' has not"):
        run(db, Agent(name="b", model=model), policy=policy)


@pytest.mark.parametrize("beside", [[], ["find"]])
@pytest.mark.parametrize(("decide", "status"), [(RunState.approve, "ok"), (RunState.reject, "error")])
def test_a_call_waits_for_approval_and_the_resumed_run_has_the_logs_window(db, beside, decide, status):
    chat = db.conversation("c")
    refund = function_tool(lambda: chat.tool_call("refund").status, name_override="refund", needs_approval=True)
    model = ScriptedModel([DONE, calling(*beside, "refund"), DONE])
    agent = Agent(name="a", model=model, tools=[function_tool(lambda: "FOUND", name_override="find"), refund])
    run(db, agent, "Hello.")
    saved = run(db, agent).to_state().to_json()
    assert statuses(db) == [*["ok"] * len(beside), "waiting"]

    state = asyncio.run(RunState.from_json(agent, saved))
    decide(state, state.get_interruptions()[0])
    run(db, agent, state)

    assert statuses(db) == [*["ok"] * len(beside), status]
    assert status == "error" or chat.tool_call("refund").output.output == "running"
    assert chat.seen(chat.info().messages - 1).request["input"] == model.calls[-1].input


def test_calls_that_are_approved_one_by_one_lead_to_the_logs_window_too(db):
    tools = [function_tool(lambda: "OK", name_override=name, needs_approval=True) for name in ("pay", "ship")]
    model = ScriptedModel([calling("pay", "ship"), DONE])
    result = run(db, agent := Agent(name="a", model=model, tools=tools))
    for _ in tools:
        state = result.to_state()
        state.approve(result.interruptions[0])
        result = run(db, agent, state)

    assert db.conversation("c").seen(5).request["input"] == model.calls[-1].input


class Paced(ScriptedModel):
    """Streams no further than its reader has read, and runs ``after_a_word`` once a word has been."""

    def __init__(self, steps, after_a_word):
        super().__init__(steps)
        self.after_a_word, self.was_read = after_a_word, asyncio.Event()

    async def stream_response(self, *given, **named):
        async for event in super().stream_response(*given, **named):
            self.was_read.clear()
            yield event
            if event.type == "response.output_text.delta":
                await self.was_read.wait()
                self.after_a_word()


async def stream(db, agent, *, leaves=False, lag=None):
    session = StoreSession("c", db, policy=POLICY)
    result = Runner.run_streamed(agent, "Go.", **session.options())
    if lag:
        await lag(result)
    async with aclosing(session.stream_events(result)) as events:
        async for event in events:
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                if leaves:
                    break
                getattr(agent.model, "was_read", asyncio.Event()).set()


FIND = function_tool(lambda: "FOUND", name_override="find")
TWO_REPLIES = [[assistant_message("Looking.", item_id="msg_1"), *calling("find")], DONE]


def test_a_streamed_reply_is_a_draft_and_is_stored_once(db):
    chat, drafts = db.conversation("c"), []
    asyncio.run(
        stream(db, Agent(name="a", model=Paced(TWO_REPLIES, lambda: drafts.extend(chat.draft())), tools=[FIND]))
    )

    assert [one.text() for one in drafts] == ["Looking.", "Done."] and chat.draft() == []
    assert [one.text() for one in chat.messages()] == ["Go.", "Looking.", None, None, "Done."]
    assert chat.seen(1).exact and chat.seen(4).exact and [len(chat.branches(at)) for at in (1, 4)] == [1, 1]


def test_a_reader_that_lags_behind_the_run_stores_nothing_twice(db):
    agent = Agent(name="a", model=ScriptedModel(TWO_REPLIES), tools=[FIND])
    asyncio.run(stream(db, agent, lag=lambda result: result.run_loop_task))

    chat = db.conversation("c")
    assert [len(chat.branches(entry.position)) for entry in chat.entries()] == [1] * 5 and chat.draft() == []


@pytest.mark.parametrize("error", [Conflict, ZeroDivisionError, None])
def test_a_stream_that_is_stopped_or_fails_or_is_left_is_kept_as_far_as_it_came(db, error):
    chat = db.conversation("c")
    agent = Agent(name="a", model=Paced([DONE], chat.interrupt if error is Conflict else lambda: 1 / 0))
    if error:
        with pytest.raises(error):
            asyncio.run(stream(db, agent))
    else:
        asyncio.run(stream(db, agent, leaves=True))

    assert [(one.text(), one.stop_reason) for one in chat.messages()] == [("Go.", None), ("Done.", "interrupted")]


def test_a_sub_agents_session_is_a_child_of_its_call(db):
    session = StoreSession("c", db, policy=POLICY, owner="ann")

    @function_tool
    async def ask(context: ToolContext) -> str:
        child = await session.child("helper", call_id=context.tool_call_id)
        return (await Runner.run(Agent(name="b", model=ScriptedModel([DONE])), "Look.", **child.options())).final_output

    asyncio.run(
        Runner.run(
            Agent(name="a", model=ScriptedModel([calling("ask"), DONE]), tools=[ask]), "Go.", **session.options()
        )
    )

    [child] = db.conversation("c").children()
    assert (child.parent_call, child.owner, child.messages) == (db.conversation("c").tool_call("ask").ref, "ann", 2)
    assert db.conversation(child.id).seen(1).exact


def test_a_run_with_no_input_answers_again_after_a_truncation(db):
    chat, agent = db.conversation("c"), Agent(name="a", model=ScriptedModel([DONE, [assistant_message("Again.")]]))
    run(db, agent)
    chat.truncate(1, keep=True)
    run(db, agent, [])

    assert [one.message.text() for one in chat.branches(1)] == ["Done.", "Again."] and chat.seen(1).exact
