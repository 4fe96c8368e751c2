"""A hand-written graph, whose model node windows its own requests."""

import asyncio
import dataclasses

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from store.integrations.langgraph import StoreSaver
from tests.integrations.agents import INSTRUCTIONS
from tests.integrations.agents.langchain import THREAD, model_of, with_masks

FORMAT = "langchain"


def builder_of(saver, policy, run):
    def find(number: int) -> str:
        """Ask a colleague."""
        return builder_of(saver, policy, run.helper).compile().invoke({"messages": "Look."})["messages"][-1].content

    tool, llm = find if run.helper else run.tool(), model_of(run)

    def model(state, config):
        messages = with_masks(state["messages"]) if run.masks else state["messages"]
        return {"messages": [llm.invoke(saver.window(messages, config, policy, tools=[tool]))]}

    async def awaited_model(state, config):
        return {"messages": [llm.invoke(await saver.awindow(state["messages"], config, policy, tools=[tool]))]}

    builder = StateGraph(MessagesState).add_node("model", awaited_model if run.streamed else model)
    builder.add_node("tools", ToolNode([tool])).add_edge(START, "model").add_edge("tools", "model")
    return builder.add_conditional_edges("model", tools_condition)


def converse(db, prompt, run):
    saver = StoreSaver(db, **({"owner": run.owner} if run.owner else {}))
    policy = dataclasses.replace(run.policy, system=INSTRUCTIONS)
    graph, given = builder_of(saver, policy, run).compile(checkpointer=saver), {"messages": [("user", prompt)]}
    if run.streamed:
        asyncio.run(graph.ainvoke(given, THREAD))
    else:
        # Otherwise a step is stored in the background, and a kill or a change could come first.
        graph.invoke(given, THREAD, durability="async" if run.steps > 3 else "sync")
