import asyncio

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, messages_to_dict
from langchain_core.outputs import ChatGeneration, ChatResult

from store.integrations.langchain import StoreMiddleware
from tests.integrations.agents import INSTRUCTIONS

FORMAT = "langchain"


def converse(db, prompt, run, checkpointer=None, others=()):
    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            call = run.next_call(messages_to_dict(messages))
            made = [{"name": "find", "id": call[0], "args": call[1]}] if call else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("" if call else "Done.", tool_calls=made))])

    middleware = [*others, StoreMiddleware(db, **run.options())]
    agent = create_agent(
        Scripted(), [run.tool()], system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=checkpointer
    )
    given = (
        {"messages": [{"role": "user", "content": prompt}]},
        {"configurable": {"thread_id": "c"}, "recursion_limit": 9999},
    )
    state = asyncio.run(agent.ainvoke(*given)) if run.streamed else agent.invoke(*given)
    run.written = messages_to_dict(state["messages"][-2 * run.steps - 2 :])
