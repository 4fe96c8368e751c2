"""A hand-written graph, whose model node windows its own requests."""

import asyncio

from langchain_core.messages import AIMessage, messages_to_dict
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from store import Policy
from store.integrations.langgraph import StoreSaver
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "langchain"


def converse(db, prompt, run):
    saver = StoreSaver(db, **({"owner": run.owner} if run.owner else {}))
    policy = Policy(run.policy.budget, run.policy.format, system=INSTRUCTIONS)
    find = run.tool()

    def reply(sent):
        call = run.next_call(messages_to_dict(sent))
        made = [{"name": "find", "id": call[0], "args": call[1]}] if call else []
        return {"messages": [AIMessage("" if call else "Done.", tool_calls=made)]}

    def model(state, config):
        return reply(saver.window(state["messages"], config, policy, tools=[find]))

    async def awaited_model(state, config):
        return reply(await saver.awindow(state["messages"], config, policy, tools=[find]))

    builder = StateGraph(MessagesState).add_node("model", awaited_model if run.streamed else model)
    builder.add_node("tools", ToolNode([find])).add_edge(START, "model").add_edge("tools", "model")
    graph = builder.add_conditional_edges("model", tools_condition).compile(checkpointer=saver)
    given = {"messages": [("user", prompt)]}, {"configurable": {"thread_id": "c"}, "recursion_limit": 9999}
    if run.streamed:
        asyncio.run(graph.ainvoke(*given))
    else:
        # Otherwise a step is stored in the background, and a kill could come first.
        graph.invoke(*given, durability="sync" if run.dies_at else "async")
