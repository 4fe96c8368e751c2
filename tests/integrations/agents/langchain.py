import asyncio
import copy

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, messages_to_dict
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from store.integrations.langchain import StoreMiddleware
from tests.integrations.agents import INSTRUCTIONS, OUTPUT_TOKENS, masked

FORMAT = "langchain"
THREAD = {"configurable": {"thread_id": "c"}, "recursion_limit": 9999}


def model_of(run):
    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            call = run.next_call(messages_to_dict(messages))
            made = [{"name": run.tool_name, "id": call[0], "args": call[1]}] if call else []
            usage = {"input_tokens": 0, "output_tokens": OUTPUT_TOKENS, "total_tokens": OUTPUT_TOKENS}
            reply = AIMessage("" if call else run.answer, tool_calls=made, usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=reply)])

        def _stream(self, messages, stop=None, run_manager=None, **options):
            run.next_call(messages_to_dict(messages))
            yield ChatGenerationChunk(message=AIMessageChunk(run.answer))
            run.in_stream()

    return Scripted()


def with_masks(messages):
    return [message.model_copy(update={"content": masked(message.content)}) for message in messages]


class Mask(AgentMiddleware):
    def wrap_model_call(self, request, handler):
        return handler(request.override(messages=with_masks(request.messages)))


def agent_of(db, run, checkpointer=None, others=()):
    def find(number: int) -> str:
        """Ask a colleague."""
        return agent_of(db, run.helper).invoke({"messages": "Look."})["messages"][-1].content

    store = StoreMiddleware(db, **run.options())
    middleware = [*others, *[Mask()] * run.masks, *[store.approvals({"find": True})] * run.asks, store]
    tools = [find if run.helper else run.tool()]
    return create_agent(
        model_of(run), tools, system_prompt=INSTRUCTIONS, middleware=middleware, checkpointer=checkpointer
    )


def converse(db, prompt, run, checkpointer=None, others=()):
    if run.asks and checkpointer is None:
        checkpointer = InMemorySaver()
        if run.pause:
            vars(checkpointer).update(copy.deepcopy(run.pause))
    agent = agent_of(db, run, checkpointer, others)
    given = (
        {"messages": [{"role": "user", "content": prompt}]}
        if prompt
        else Command(resume={"decisions": [{"type": "approve"}]})
    )
    if run.in_stream:
        list(agent.stream(given, THREAD, stream_mode="messages"))
        return
    state = asyncio.run(agent.ainvoke(given, THREAD)) if run.streamed else agent.invoke(given, THREAD)
    run.written = messages_to_dict(state["messages"][-2 * run.steps - 2 :])
    if run.asks and isinstance(checkpointer, InMemorySaver):
        run.pause = {name: getattr(checkpointer, name) for name in ("storage", "writes", "blobs")}
