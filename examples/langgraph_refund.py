"""A LangGraph graph that pauses for approval, and goes on in another process. Its model is a script.

python examples/langgraph_refund.py       # asks
python examples/langgraph_refund.py yes   # answers
transcript-store show ticket-4711
"""

import sys
import uuid

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from store import Policy, Store
from store.integrations.langgraph import StoreSaver


def refund(amount: int) -> str:
    """Pay the customer for a lost bag."""
    return f"Refunded {amount} euros." if interrupt(f"Refund {amount} euros?") == "yes" else "The refund was refused."


def model(messages):
    """Put ``init_chat_model(...).bind_tools([refund]).invoke`` in its place."""
    if messages[-1].type == "tool":
        return AIMessage(messages[-1].content)
    return AIMessage("", tool_calls=[{"name": "refund", "args": {"amount": 40}, "id": f"call_{uuid.uuid4().hex[:12]}"}])


with Store("transcripts.db") as db:
    saver = StoreSaver(db, owner="u42")
    policy = Policy(8000, "openai-chat", system="You settle claims for lost luggage.")

    def answer(state, config):
        return {"messages": [model(saver.window(state["messages"], config, policy, tools=[refund]))]}

    builder = StateGraph(MessagesState).add_node(answer).add_node("tools", ToolNode([refund]))
    builder.add_edge(START, "answer").add_conditional_edges("answer", tools_condition).add_edge("tools", "answer")
    graph = builder.compile(checkpointer=saver)

    given = Command(resume=sys.argv[1]) if sys.argv[1:] else {"messages": [("user", "My bag is lost.")]}
    state = graph.invoke(given, {"configurable": {"thread_id": "ticket-4711"}})

    print(state["__interrupt__"][0].value if "__interrupt__" in state else state["messages"][-1].content)
    print([(one.call.name, one.status) for one in db.conversation("ticket-4711", owner="u42").tool_calls()])
