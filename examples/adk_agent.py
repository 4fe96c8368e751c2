"""An agent of Google's ADK whose refund waits for the user's consent, across a restart. It needs no API key.

Run it with ``python examples/adk_agent.py``. For a real model, put its name in place of ``Scripted()``.
"""

import asyncio
import tempfile
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.genai import types

from store import Policy, Store
from store.integrations.adk import StorePlugin, StoreSessionService


class Scripted(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        if llm_request.contents[-1].parts[0].function_response:
            part = types.Part(text="Your 40 euros are on their way.")
        else:
            part = types.Part.from_function_call(name="refund", args={"euros": 40})
        yield LlmResponse(content=types.Content(role="model", parts=[part]))


def refund(euros: int) -> str:
    """Pay back the fee for a lost bag."""
    return f"Refunded {euros} euros."


async def turn(path, part):
    """Nothing but the database is kept from one turn to the next."""
    agent = LlmAgent(name="clerk", model=Scripted(), tools=[FunctionTool(refund, require_confirmation=True)])
    app = App(name="desk", root_agent=agent, plugins=[StorePlugin(policy=Policy(8_000, "gemini", recall=True))])
    with Store(path) as db:
        async with Runner(app=app, session_service=StoreSessionService(db), auto_create_session=True) as runner:
            message = types.Content(role="user", parts=[part])
            events = [one async for one in runner.run_async(user_id="u42", session_id="4711", new_message=message)]
        print(*(f"{one.call.name}: {one.status}" for one in db.tool_calls(owner="u42")))
    return events


async def main(path):
    events = await turn(path, types.Part(text="My bag is lost. I want my fee back."))
    [question] = [call for one in events for call in one.get_function_calls() if call.name != "refund"]
    consent = types.FunctionResponse(id=question.id, name=question.name, response={"confirmed": True})
    events = await turn(path, types.Part(function_response=consent))
    print(events[-1].content.parts[0].text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "agent.db")))
