"""A LangChain agent whose conversation is in transcripts.db. Each run of this program goes on from the last.

The model is scripted, so that it needs no account. Put your own in its place.
"""

import uuid

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from store import Policy, Store
from store.integrations.langchain import StoreMiddleware


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def trace(tag: str) -> str:
    """Say where the bag with this tag was last scanned."""
    return f"{tag} was scanned in Lisbon."


call = {"name": "trace", "args": {"tag": "LX-4711"}, "id": uuid.uuid4().hex}
model = Scripted(messages=iter([AIMessage("", tool_calls=[call]), "It is in Lisbon."]))

with Store("transcripts.db") as db:
    store = StoreMiddleware(db, owner="u42", policy=Policy(8_000, "anthropic", recall=True))
    agent = create_agent(model, [trace], middleware=[store])
    state = agent.invoke({"messages": "Where is my bag?"}, {"configurable": {"thread_id": "ticket-4711"}})
    print(state["messages"][-1].content)

    chat = db.conversation("ticket-4711", owner="u42")
    print(f"{chat.info().messages} messages; the calls are {[call.status for call in chat.tool_calls()]}")
