import asyncio

from google.adk.agents import LlmAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.genai import types

from store.integrations.adk import StorePlugin, StoreSessionService
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "gemini"


def converse(db, prompt, run):
    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            contents = [one.model_dump(mode="json", by_alias=True, exclude_none=True) for one in llm_request.contents]
            system = {"parts": [{"text": llm_request.config.system_instruction}]}
            call = run.next_call({"systemInstruction": system, "contents": contents})
            made = call and types.FunctionCall(name="find", id=call[0], args=call[1])
            part = types.Part(function_call=made, thought_signature=b"signed") if call else types.Part(text="Done.")
            for partial in [True] * stream + [None]:
                yield LlmResponse(content=types.Content(role="model", parts=[part]), partial=partial)

    agent = LlmAgent(name="tracer", model=Scripted(model="scripted"), instruction=INSTRUCTIONS, tools=[run.tool()])
    app = App(name="desk", root_agent=agent, plugins=[StorePlugin(policy=run.policy)])
    config = RunConfig(streaming_mode=StreamingMode.SSE if run.streamed else StreamingMode.NONE)

    async def main():
        async with Runner(app=app, session_service=StoreSessionService(db), auto_create_session=True) as runner:
            message = types.Content(role="user", parts=[types.Part(text=prompt)])
            given = {"user_id": run.owner or "ann", "session_id": "c", "new_message": message, "run_config": config}
            run.written = [event async for event in runner.run_async(**given)]

    asyncio.run(main())
