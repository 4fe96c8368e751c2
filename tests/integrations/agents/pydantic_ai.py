import asyncio
import json
from unittest.mock import patch

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool, UsageLimits, models
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from store.integrations.pydantic_ai import StoreCapability
from tests.integrations.agents import INSTRUCTIONS, OUTPUT_TOKENS, masked

FORMAT = "pydantic-ai"


def dumped(messages):
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json")


def mask(messages):
    return ModelMessagesTypeAdapter.validate_json(masked(json.dumps(dumped(messages))))


def agent_of(db, run):
    def reply(messages, info):
        assert info.instructions == INSTRUCTIONS
        call = run.next_call(dumped(messages))
        part = ToolCallPart(run.tool_name, call[1], call[0]) if call else TextPart(run.answer)
        return ModelResponse([part], usage=RequestUsage(output_tokens=OUTPUT_TOKENS))

    async def stream(messages, info):
        call = run.next_call(dumped(messages))
        yield {0: DeltaToolCall("find", json.dumps(call[1]), tool_call_id=call[0])} if call else run.answer
        await run.after_a_chunk()

    async def find(number: int) -> str:
        return (await agent_of(db, run.helper).run("Look.")).output

    return Agent(
        FunctionModel(reply, stream_function=stream),
        instructions=INSTRUCTIONS,
        output_type=[str, DeferredToolRequests],
        tools=[Tool(find if run.helper else run.tool(), requires_approval=run.asks)],
        capabilities=[*[ProcessHistory(mask)] * run.masks, StoreCapability(db, **run.options())],
    )


def converse(db, prompt, run):
    models.ALLOW_MODEL_REQUESTS = False
    agent = agent_of(db, run)
    options = {"conversation_id": "c", "usage_limits": UsageLimits(request_limit=None)}

    async def main():
        if not run.streamed:
            approved = None if prompt else DeferredToolResults(approvals=run.pause)
            result = await agent.run(prompt, deferred_tool_results=approved, **options)
            if isinstance(result.output, DeferredToolRequests):
                run.pause = {call.tool_call_id: True for call in result.output.approvals}
            return result.new_messages()
        async with agent.run_stream(prompt, **options) as result:
            await result.get_output()
        return result.new_messages()

    # The fake model's guess at its usage is far too low, and a policy would believe it.
    with patch("pydantic_ai.models.function._estimate_usage", lambda *given, **named: RequestUsage()):
        run.written = dumped(asyncio.run(main()))
