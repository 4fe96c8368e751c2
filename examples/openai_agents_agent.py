"""An OpenAI Agents SDK agent whose conversation is in transcripts.db. Each run of this program goes on from the last.

The model is scripted, so that it needs no account. Put your own in its place.
"""

import asyncio
import uuid

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from store import Policy, Store
from store.integrations.openai_agents import StoreSession, recall


@function_tool
def trace(tag: str) -> str:
    """Say where the bag with this tag was last scanned."""
    return f"{tag} was scanned in Lisbon."


id = uuid.uuid4().hex
call = function_call("trace", {"tag": "LX-4711"}, call_id=f"call_{id}", item_id=f"fc_{id}")
model = ScriptedModel([[call], [assistant_message("It is in Lisbon.", item_id=f"msg_{id}")]])
agent = Agent(name="tracer", model=model, tools=[trace, recall])

with Store("transcripts.db") as db:
    session = StoreSession("ticket-4711", db, owner="u42", policy=Policy(8_000, "openai-responses", recall=True))
    options = session.options(RunConfig(tracing_disabled=True))
    print(asyncio.run(Runner.run(agent, "Where is my bag?", **options)).final_output)

    chat = db.conversation("ticket-4711", owner="u42")
    print(f"{chat.info().messages} messages; the calls are {[call.status for call in chat.tool_calls()]}")
