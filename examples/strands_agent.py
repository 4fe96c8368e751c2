"""A Strands agent whose session is in transcripts.db. Each run of this program goes on from the last.

The model is scripted, so that it needs no account. Put your own in its place.
"""

import uuid

from strands import Agent, tool
from strands.models.model import Model

from store import Policy, Store
from store.integrations.strands import StoreSessionManager


class Scripted(Model):
    """Calls `trace`, and then repeats what that said."""

    def get_config(self):
        return {"model_id": "scripted"}

    def update_config(self, **config):
        pass

    def structured_output(self, *arguments, **options):
        raise NotImplementedError

    async def stream(self, messages, *arguments, **options):
        result = messages[-1]["content"][0].get("toolResult")
        yield {"messageStart": {"role": "assistant"}}
        if result:
            yield {"contentBlockDelta": {"delta": {"text": result["content"][0]["text"]}}}
        else:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": uuid.uuid4().hex, "name": "trace"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": '{"tag": "LX-4711"}'}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if result else "tool_use"}}


@tool
def trace(tag: str) -> str:
    """Say where the bag with this tag was last scanned."""
    return f"{tag} was scanned in Lisbon."


with Store("transcripts.db") as db:
    session = StoreSessionManager(db, "ticket-4711", owner="u42", policy=Policy(8_000, "bedrock", recall=True))
    agent = Agent(Scripted(), tools=[trace], session_manager=session, callback_handler=None)
    print(agent("Where is my bag?"))

    chat = db.conversation("ticket-4711", owner="u42")
    print(f"{chat.info().messages} messages; the calls are {[call.status for call in chat.tool_calls()]}")
