import asyncio
import json
from unittest.mock import patch

from pydantic_ai import Agent, UsageLimits, models
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.usage import RequestUsage

from store.integrations.pydantic_ai import StoreCapability
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "pydantic-ai"


def converse(db, prompt, run):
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

    capability = StoreCapability(db, **run.options())
    model = FunctionModel(reply, stream_function=stream)
    agent = Agent(model, instructions=INSTRUCTIONS, tools=[run.tool()], capabilities=[capability])
    options = {"conversation_id": "c", "usage_limits": UsageLimits(request_limit=None)}

    async def main():
        if not run.streamed:
            return (await agent.run(prompt, **options)).new_messages()
        async with agent.run_stream(prompt, **options) as result:
            await result.get_output()
        return result.new_messages()

    # The fake model's guess at its usage is far too low, and a policy would believe it.
    with patch("pydantic_ai.models.function._estimate_usage", lambda *given, **named: RequestUsage()):
        run.written = dumped(asyncio.run(main()))
