import asyncio

import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    Runner,
    function_tool,
    handoff,
    output_guardrail,
)
from agents import Usage as RunUsage
from agents.extensions.handoff_filters import remove_all_tools
from agents.memory import Session
from agents.run_config import ModelInputData
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem

from store import AsyncStore, NotOwner, Usage, formats
from store.integrations.openai_agents import StoreSession
from tests.rules import violations
from tests.samples import task

ITEMS = formats.write("openai-responses", task(20))["input"]


@function_tool
def find() -> str:
    return "FOUND"


@function_tool(needs_approval=True)
def refund() -> str:
    return "REFUNDED"


def kinds(db):
    return [type(part).__name__ for message in db.conversation("c").messages() for part in message.content]


def test_it_is_a_session_on_a_store_of_either_kind(db, target):
    async def use(store):
        session = StoreSession("c", store, owner="ann")
        assert isinstance(session, Session)
        await session.add_items(ITEMS)
        assert (await session.get_items(), await session.get_items(3)) == (ITEMS, ITEMS[-3:])
        assert await session.get_items(0) == []
        assert await session.pop_item() == ITEMS[-1]
        with pytest.raises(NotOwner):
            await StoreSession("c", store, owner="bob").get_items()
        await session.clear_session()
        assert (await session.get_items(), await session.pop_item()) == ([], None)

    async def main():
        async with AsyncStore(target) as awaited:
            await use(awaited)
        await use(db)

    asyncio.run(main())


def test_the_session_alone_holds_the_history_to_its_budget(db):
    db.conversation("c").append(ITEMS, format="openai-responses")
    model = ScriptedModel([[assistant_message("Done.")]])
    asyncio.run(Runner.run(Agent(name="a", model=model), "And now?", session=StoreSession("c", db, budget=300)))
    [call] = model.calls

    assert 3 < len(call.input) < 15 and violations("openai-responses", {"input": call.input}) == []
    assert db.conversation("c").info().messages == len(ITEMS) + 2


@pytest.mark.parametrize("budget", [None, 2000])
def test_parallel_calls_and_an_approval_are_stored_once(db, budget):
    made = [
        function_call(name, {}, call_id=id, item_id=f"fc_{id}")
        for id, name in zip("abc", ["find", "find", "refund"], strict=True)
    ]
    model = ScriptedModel([made, [assistant_message("Done.")]])
    agent = Agent(name="a", model=model, tools=[find, refund])

    async def main():
        paused = await Runner.run(agent, "Refund it.", **StoreSession("c", db, budget=budget).options())
        assert [one.call.call_id for one in db.tool_calls(status="waiting")] == ["c"]
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        await Runner.run(agent, state, **StoreSession("c", db, budget=budget).options())

    asyncio.run(main())

    assert kinds(db) == ["Text", *["ToolCall"] * 3, *["ToolOutput"] * 3, "Text"]
    assert "REFUNDED" in str(model.calls[-1].input) and "unknown" not in str(model.calls[-1].input)


def test_what_a_handoff_hides_from_the_next_agent_stays_hidden(db):
    second = ScriptedModel([[assistant_message("Done.")]])
    first = ScriptedModel([[function_call("find", {}, call_id="a")], [function_call("transfer_to_b", {}, call_id="h")]])
    onward = handoff(Agent(name="b", model=second), input_filter=remove_all_tools)
    agent = Agent(name="a", model=first, tools=[find], handoffs=[onward])
    asyncio.run(Runner.run(agent, "Go.", **StoreSession("c", db, budget=2000).options()))

    assert "FOUND" not in str(second.calls[0].input)
    assert db.conversation("c").tool_call("a").output.output == "FOUND"


def test_what_a_filter_of_the_users_redacts_stays_redacted(db):
    def redact(data):
        items = [{**item, "output": "HIDDEN"} if "output" in item else item for item in data.model_data.input]
        return ModelInputData(items, data.model_data.instructions)

    model = ScriptedModel([[function_call("find", {}, call_id="a")], [assistant_message("Done.")]])
    options = StoreSession("c", db, budget=2000).options(RunConfig(call_model_input_filter=redact))
    asyncio.run(Runner.run(Agent(name="a", model=model, tools=[find]), "Go.", **options))

    assert model.calls[1].input[-1]["output"] == "HIDDEN"


def test_an_agent_that_is_a_tool_gets_its_own_input_alone(db):
    inner = ScriptedModel([[assistant_message("Inner.")]])
    outer = ScriptedModel([[function_call("ask", {"input": "Go."}, call_id="a")], [assistant_message("Done.")]])
    agent = Agent(name="a", model=outer, tools=[Agent(name="b", model=inner).as_tool("ask", "Asks.")])
    asyncio.run(Runner.run(agent, "Go.", **StoreSession("c", db, budget=2000).options()))

    assert inner.calls[0].input == [{"role": "user", "content": "Go."}]


def test_the_filter_sends_the_logs_window_so_that_its_refs_can_be_recalled(db):
    db.conversation("c").append(ITEMS, format="openai-responses")
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
    step = [ResponseReasoningItem(**thought), assistant_message("Looking."), function_call("find", {}, call_id="a")]
    model = ScriptedModel([step, [assistant_message("Done.")]])
    session = StoreSession("c", db, budget=600, keep_outputs=1)
    recall = function_tool(db.conversation("c").recall, name_override="recall")
    asyncio.run(Runner.run(Agent(name="a", model=model, tools=[find, recall]), "Go.", **session.options()))
    masked = [item for item in model.calls[1].input if "recall(" in item.get("output", "")]

    assert masked and all(db.conversation("c").tool_call(one["call_id"]).ref in one["output"] for one in masked)


def test_a_run_stores_each_responses_usage_and_which_tool_raised(db):
    @function_tool
    def scan() -> str:
        raise OSError

    calls = [function_call("scan", {}, call_id="a"), function_call("find", {}, call_id="b")]
    steps = [ModelStep(output=calls, usage=RunUsage(input_tokens=9, output_tokens=2))]
    steps += [ModelStep(output=[assistant_message("In Oslo.")], usage=RunUsage(input_tokens=20, output_tokens=3))]
    session = StoreSession("c", db, budget=2_000)
    agent = Agent(name="tracer", model=ScriptedModel(steps), tools=[scan, find])

    result = asyncio.run(Runner.run(agent, "Where?", **session.options()))

    chat = db.conversation("c")
    assert [one.usage for one in chat.messages()] == [None, None, Usage(9, 2), None, None, Usage(20, 3)]
    assert [one.status for one in chat.tool_calls()] == ["error", "ok"]
    assert asyncio.run(session.get_items(6)) == result.to_input_list()


@pytest.mark.parametrize(
    ("sent", "received"), [("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens")]
)
def test_the_bill_has_the_providers_own_counts(db, sent, received):
    details = {"cached_tokens": 20, "cache_write_tokens": 10, "audio_tokens": 30}
    counts = {sent: 100, received: 9, "total_tokens": 150, f"{sent}_details": details}
    step = ModelStep(output=[assistant_message("Hi.")], usage=RunUsage(input_tokens=100), raw_usage=counts)
    asyncio.run(StoreSession("c", db).run(Agent(name="a", model=ScriptedModel([step])), "Hello."))

    # Some servers count reasoning in the total alone.
    assert [request.usage for request in db.requests()] == [Usage(100, 50, 20, 10, input_audio_tokens=30)]


def test_the_bill_has_the_model_that_answered_an_agent_that_is_a_tool_and_a_reply_that_a_guardrail_drops(db):
    def step(item, tokens):
        return ModelStep(output=[item], usage=RunUsage(requests=1, input_tokens=tokens, total_tokens=tokens))

    call = function_call("ask", {"input": "Go."}, call_id="a")
    model = ScriptedModel([step(call, 100), step(assistant_message("Inner."), 20), step(assistant_message("Rude."), 3)])
    model.model = "answered"
    refuse = output_guardrail(lambda *arguments: GuardrailFunctionOutput(None, tripwire_triggered=True))
    agent = Agent(name="a", model="asked", tools=[Agent(name="b").as_tool("ask", "Asks.")], output_guardrails=[refuse])

    with pytest.raises(OutputGuardrailTripwireTriggered):
        asyncio.run(Runner.run(agent, "Go.", **StoreSession("c", db).options(RunConfig(model=model))))

    assert [(spent.key, spent.requests, spent.input_tokens) for spent in db.usage(by="model")] == [("answered", 3, 123)]
