import asyncio
import json
import uuid

from agents import Agent, RunConfig, Runner, RunState, Usage, function_tool
from agents.run_config import ModelInputData
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext

from store.integrations.openai_agents import StoreSession, recall, recall_conversations
from tests.integrations.agents import INSTRUCTIONS, OUTPUT_TOKENS, masked

FORMAT = "openai-responses"


def mask(data):
    return ModelInputData(json.loads(masked(json.dumps(data.model_data.input))), data.model_data.instructions)


def agent_of(run, session):
    def respond(request):
        call, tag = (
            run.next_call({"instructions": request.system_instructions, "input": request.input}),
            uuid.uuid4().hex,
        )
        item = (
            function_call(run.tool_name, call[1], call_id=call[0], item_id=f"fc_{tag}")
            if call
            else assistant_message(run.answer, item_id=f"msg_{tag}")
        )
        return ModelStep(output=[item], usage=Usage(requests=1, output_tokens=OUTPUT_TOKENS))

    class Scripted(ScriptedModel):
        async def stream_response(self, *arguments, **options):
            async for event in super().stream_response(*arguments, **options):
                yield event
                if event.type == "response.output_text.delta":
                    await run.after_a_chunk()

    async def find(context: ToolContext, number: int) -> str:
        child = await session.child("helper", call_id=context.tool_call_id)
        return (await child.run(agent_of(run.helper, child), "Look.")).final_output

    tool = function_tool(find if run.helper else run.tool(), needs_approval=run.asks)
    recalls = [recall, recall_conversations] if run.policy and run.policy.recall else []
    model = Scripted([ModelStep.respond(respond)] * (run.steps + 1))
    return Agent(name="tracer", instructions=INSTRUCTIONS, model=model, tools=[tool, *recalls])


def converse(db, prompt, run):
    session = StoreSession("c", db, **run.options())
    agent, config = agent_of(run, session), RunConfig(call_model_input_filter=mask if run.masks else None)

    async def main():
        given = prompt or await RunState.from_json(agent, run.pause)
        if not prompt:
            given.approve(given.get_interruptions()[0])
        if not run.streamed:
            return await session.run(agent, given, max_turns=999, run_config=config)
        result = Runner.run_streamed(agent, given, max_turns=999, **session.options(config))
        async for _ in session.stream_events(result):
            pass
        return result

    result = asyncio.run(main())
    if result.interruptions:
        run.pause = result.to_state().to_json()
    else:
        items = (item for item in result.new_items if item.type != "tool_approval_item")
        run.written = [{"role": "user", "content": prompt}, *(item.to_input_item() for item in items)]
