"""A pydantic-ai agent whose conversation is in transcripts.db. Each run of this program goes on from the last.

The model is scripted, so that it needs no account. Put your own in its place.
"""

from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from store import Policy, Store
from store.integrations.pydantic_ai import StoreCapability


def scripted(messages, info):
    """Calls `trace`, and then repeats what that said."""
    last = messages[-1].parts[-1]
    if last.part_kind == "tool-return":
        return ModelResponse([TextPart(last.content)])
    return ModelResponse([ToolCallPart("trace", {"tag": "LX-4711"})])


def trace(tag: str) -> str:
    """Say where the bag with this tag was last scanned."""
    return f"{tag} was scanned in Lisbon."


with Store("transcripts.db") as db:
    capability = StoreCapability(db, owner=lambda ctx: ctx.deps, policy=Policy(8_000, "anthropic", recall=True))
    agent = Agent(FunctionModel(scripted), tools=[trace], capabilities=[capability])
    print(agent.run_sync("Where is my bag?", conversation_id="ticket-4711", deps="u42").output)

    chat = db.conversation("ticket-4711", owner="u42")
    print(f"{chat.info().messages} messages; the calls are {[call.status for call in chat.tool_calls()]}")
