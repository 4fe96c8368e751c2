import asyncio

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.tools import AgentTool, FunctionTool
from google.genai import types

from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.agents import INSTRUCTIONS, OUTPUT_TOKENS, masked

FORMAT = "gemini"


class Mask(BasePlugin):
    async def before_model_callback(self, *, callback_context, llm_request):
        llm_request.contents = [
            types.Content.model_validate_json(masked(one.model_dump_json())) for one in llm_request.contents
        ]


def agent_of(run, name="tracer"):
    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            contents = [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in llm_request.contents]
            system = {"parts": [{"text": llm_request.config.system_instruction}]}
            call = run.next_call({"systemInstruction": system, "contents": contents})
            made = call and types.FunctionCall(
                name=run.tool_name, id=call[0], args={"request": "Look."} if run.helper else call[1]
            )
            part = types.Part(function_call=made, thought_signature=b"signed") if call else types.Part(text=run.answer)
            content = types.Content(role="model", parts=[part])
            if stream:
                yield LlmResponse(content=content, partial=True)
                await run.after_a_chunk()
            usage = types.GenerateContentResponseUsageMetadata(candidates_token_count=OUTPUT_TOKENS)
            yield LlmResponse(content=content, usage_metadata=usage)

    tool = (
        AgentTool(agent_of(run.helper, "find"))
        if run.helper
        else FunctionTool(run.tool(), require_confirmation=run.asks)
    )
    return LlmAgent(name=name, model=Scripted(model="scripted"), instruction=INSTRUCTIONS, tools=[tool])


def converse(db, prompt, run):
    plugins = [*[Mask("mask")] * run.masks, StorePlugin(policy=run.policy)]
    app = App(name="desk", root_agent=agent_of(run), plugins=plugins)
    config = RunConfig(streaming_mode=StreamingMode.SSE if run.streamed else StreamingMode.NONE)
    part = types.Part(text=prompt) if prompt else types.Part(function_response=run.pause)

    async def main():
        async with Runner(app=app, session_service=StoreSessionService(db), auto_create_session=True) as runner:
            message = types.Content(role="user", parts=[part])
            given = {"user_id": run.owner or "ann", "session_id": "c", "new_message": message, "run_config": config}
            run.written = [event async for event in runner.run_async(**given)]

    asyncio.run(main())
    for call in (call for event in run.written for call in event.get_function_calls() if call.name.startswith("adk_")):
        run.pause = {"id": call.id, "name": call.name, "response": {"confirmed": True}}
