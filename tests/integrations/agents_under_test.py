"""The same agent in each framework, on its real runner, with a scripted model.

The model calls ``find`` ``steps`` times and then says "Done.". Each request that it gets is recorded as messages.
"""

import asyncio
import json
import os
import signal
import uuid
from dataclasses import dataclass, field

from harness.offline import go_offline
from store import Store, formats
from tests.samples import prose

go_offline()

INSTRUCTIONS = "You trace lost luggage. " + prose(60)


@dataclass
class Run:
    steps: int
    budget: int | None = None
    dies_at: int | None = None
    streamed: bool = False
    requests: list = field(default_factory=list)
    """What the model was sent each time, in the framework's JSON."""
    written: list = field(default_factory=list)
    """The messages of the run, in the framework's JSON, as the framework itself reports them."""

    def next_call(self, request):
        """The id and the arguments of the model's next call, or ``None`` when it has made enough."""
        self.requests.append(request)
        number = len(self.requests)
        return (f"call_{uuid.uuid4().hex[:12]}", {"number": number}) if number <= self.steps else None

    def tool(self):
        def find(number: int) -> str:
            """Look for the bag."""
            if number == self.dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return f"Scan {number}: {prose(60, number)}"

        return find


def openai_agents(db, prompt, run):
    from agents import Agent, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from store.integrations.openai_agents import StoreSession

    tag = uuid.uuid4().hex[:8]
    script = [
        [function_call("find", {"number": n}, call_id=f"call_{tag}_{n}", item_id=f"fc_{tag}_{n}")]
        for n in range(1, run.steps + 1)
    ]
    model = ScriptedModel([*script, [assistant_message("Done.", item_id=f"msg_{tag}")]])
    agent = Agent(name="tracer", instructions=INSTRUCTIONS, model=model, tools=[function_tool(run.tool())])
    options = {"max_turns": 999, **StoreSession("c", db, budget=run.budget).options()}

    async def main():
        if not run.streamed:
            return await Runner.run(agent, prompt, **options)
        result = Runner.run_streamed(agent, prompt, **options)
        async for _ in result.stream_events():
            pass
        return result

    result = asyncio.run(main())
    run.requests = [{"instructions": call.system_instructions, "input": call.input} for call in model.calls]
    run.written = [{"role": "user", "content": prompt}, *(item.to_input_item() for item in result.new_items)]


def pydantic_ai(db, prompt, run):
    from pydantic_ai import Agent, UsageLimits, models
    from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    from store.integrations.pydantic_ai import StoreCapability

    models.ALLOW_MODEL_REQUESTS = False

    def dumped(messages):
        return ModelMessagesTypeAdapter.dump_python(messages, mode="json")

    def reply(messages, info):
        assert info.instructions == INSTRUCTIONS
        call = run.next_call(dumped(messages))
        return ModelResponse([ToolCallPart("find", call[1], call[0]) if call else TextPart("Done.")])

    async def stream(messages, info):
        call = run.next_call(dumped(messages))
        yield {0: DeltaToolCall("find", json.dumps(call[1]), tool_call_id=call[0])} if call else "Done."

    capability = StoreCapability(db, budget=run.budget)
    model = FunctionModel(reply, stream_function=stream)
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[run.tool()], capabilities=[capability])
    options = {"conversation_id": "c", "usage_limits": UsageLimits(request_limit=None)}

    async def main():
        if not run.streamed:
            return (await agent.run(prompt, **options)).new_messages()
        async with agent.run_stream(prompt, **options) as result:
            await result.get_output()
        return result.new_messages()

    run.written = dumped(asyncio.run(main()))


def langchain(db, prompt, run, checkpointer=None, others=()):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, messages_to_dict
    from langchain_core.outputs import ChatGeneration, ChatResult

    from store.integrations.langchain import StoreMiddleware

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            call = run.next_call(messages_to_dict(messages))
            made = [{"name": "find", "id": call[0], "args": call[1]}] if call else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("" if call else "Done.", tool_calls=made))])

    middleware = [*others, StoreMiddleware(db, budget=run.budget)]
    agent = create_agent(
        Scripted(), [run.tool()], system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=checkpointer
    )
    given = (
        {"messages": [{"role": "user", "content": prompt}]},
        {"configurable": {"thread_id": "c"}, "recursion_limit": 9999},
    )
    state = asyncio.run(agent.ainvoke(*given)) if run.streamed else agent.invoke(*given)
    run.written = messages_to_dict(state["messages"][-2 * run.steps - 2 :])


FRAMEWORKS = {"openai-responses": openai_agents, "pydantic-ai": pydantic_ai, "langchain": langchain}
"""By the format that each one speaks."""


def converse(format, target, prompt, run):
    with Store(target) as db:
        FRAMEWORKS[format](db, prompt, run)
    return run


def texts(format, request):
    return [message.text() for message in formats.read(format, request) if message.text()]
