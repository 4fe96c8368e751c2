import asyncio
import uuid

from agents import Agent, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from store.integrations.openai_agents import StoreSession
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "openai-responses"


def converse(db, prompt, run):
    tag = uuid.uuid4().hex[:8]
    script = [
        [function_call("find", {"number": n}, call_id=f"call_{tag}_{n}", item_id=f"fc_{tag}_{n}")]
        for n in range(1, run.steps + 1)
    ]
    model = ScriptedModel([*script, [assistant_message("Done.", item_id=f"msg_{tag}")]])
    agent = Agent(name="tracer", instructions=INSTRUCTIONS, model=model, tools=[function_tool(run.tool())])
    options = {"max_turns": 999, **StoreSession("c", db, **run.options()).options()}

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
