"""An agent of each framework on this store, and on the framework's own. The model and its one tool answer at once.

python -m benchmarks.integrations [FRAMEWORK ...]

Both are SQLite files, but for Strands, whose own store is a folder that it does not sync. The whole history fits the
budget, so that both agents send the same.
"""

import sqlite3
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from benchmarks.arena import NewTarget, databases, finished, in_turns, print_table
from harness.offline import go_offline
from store import EVERYONE, Policy, Store

Turn = Callable[[], Any]
_QUESTION, _ANSWER = "Where is my bag? Its tag is 4711.", "It is in Lisbon, and will be on the evening flight."
_BUDGET = 100_000


def find(tag: int) -> str:
    """Look for a bag."""
    return f"Bag {tag} was last scanned at belt 4."


class _Script:
    """In each turn the model makes so many ``calls``, one at a time, and then answers."""

    def __init__(self) -> None:
        self.calls = self._made = 0

    def next_call_id(self) -> str | None:
        self._made = self._made + 1 if self._made < self.calls else 0
        return f"call_{uuid.uuid4().hex[:20]}" if self._made else None


def _talk(length: int) -> list[tuple[bool, str]]:
    """For each earlier message, whether it is the user's, and its text."""
    return [(not number % 2, f"{(_QUESTION, _ANSWER)[number % 2]} ({number})") for number in range(length)]


def _openai_agents(db: Store | None, path: str, length: int, script: _Script) -> Turn:
    import agents
    from agents.testing import assistant_message, function_call

    from store.integrations.openai_agents import StoreSession

    class Model(agents.Model):
        async def get_response(self, *request: Any, **options: Any) -> agents.ModelResponse:
            id, item_id = script.next_call_id(), uuid.uuid4().hex
            call = id and function_call("find", {"tag": 4711}, call_id=id, item_id=f"fc_{item_id}")
            reply = call or assistant_message(_ANSWER, item_id=f"msg_{item_id}")
            return agents.ModelResponse([reply], agents.Usage(), None)

        def stream_response(self, *request: Any, **options: Any) -> Any:
            raise NotImplementedError

    agent = agents.Agent(name="tracer", model=Model(), tools=[agents.function_tool(find)])
    policy = Policy(_BUDGET, "openai-responses")
    session = StoreSession("c", db, policy=policy) if db else agents.SQLiteSession("c", path)
    finished(
        session.add_items([{"role": "user" if asks else "assistant", "content": text} for asks, text in _talk(length)])
    )
    if db:
        return lambda: session.run(agent, _QUESTION, max_turns=999)
    return lambda: agents.Runner.run(agent, _QUESTION, max_turns=999, session=session)


def _pydantic_ai(db: Store | None, path: str, length: int, script: _Script) -> Turn:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.conversation import Conversation
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart, UserPromptPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage
    from pydantic_ai_harness.conversation_store import SqliteConversationStore

    from benchmarks.contenders import connect
    from store import Message
    from store.integrations.pydantic_ai import StoreCapability

    async def answer(*request: Any) -> ModelResponse:
        id = script.next_call_id()
        part = ToolCallPart("find", {"tag": 4711}, id) if id else TextPart(_ANSWER)
        return ModelResponse([part], usage=RequestUsage(output_tokens=9))  # Otherwise it counts the history's words.

    capabilities = [StoreCapability(db, policy=Policy(_BUDGET, "anthropic"))] if db else []
    agent = Agent(FunctionModel(answer), tools=[find], capabilities=capabilities)
    options: dict[str, Any] = {"conversation_id": "c", "usage_limits": UsageLimits(request_limit=None)}
    if db:
        db.conversation("c").append([Message("user" if asks else "assistant", text) for asks, text in _talk(length)])
        return lambda: agent.run(_QUESTION, **options)
    theirs = SqliteConversationStore(connection=connect(path))
    history = [
        ModelRequest([UserPromptPart(text)]) if asks else ModelResponse([TextPart(text)])
        for asks, text in _talk(length)
    ]
    finished(theirs.save(Conversation(conversation_id="c", messages=history)))

    async def turn() -> None:
        held = await theirs.load("c")
        held.messages.extend((await agent.run(_QUESTION, message_history=held.messages, **options)).new_messages())
        await theirs.save(held)

    return turn


def _langchain(db: Store | None, path: str, length: int, script: _Script) -> Turn:
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, HumanMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.checkpoint.sqlite import SqliteSaver

    from store.integrations.langchain import StoreMiddleware

    class Model(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, *tools: Any, **options: Any) -> Any:
            return self

        def _generate(self, *request: Any, **options: Any) -> ChatResult:
            calls = [{"name": "find", "args": {"tag": 4711}, "id": id}] if (id := script.next_call_id()) else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("" if id else _ANSWER, tool_calls=calls))])

    if db:
        agent = create_agent(Model(), [find], middleware=[StoreMiddleware(db, policy=Policy(_BUDGET, "anthropic"))])
    else:
        agent = create_agent(Model(), [find], checkpointer=SqliteSaver(sqlite3.connect(path, check_same_thread=False)))
    config = {"configurable": {"thread_id": "c"}, "recursion_limit": 9_999}
    history = [(HumanMessage if asks else AIMessage)(text) for asks, text in _talk(length)]
    agent.invoke({"messages": [*history, HumanMessage(_QUESTION)]}, config)
    return lambda: agent.invoke({"messages": [HumanMessage(_QUESTION)]}, config)


def _adk(db: Store | None, path: str, length: int, script: _Script) -> Turn:
    from google.adk.agents import LlmAgent
    from google.adk.apps import App
    from google.adk.events import Event
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import Runner
    from google.adk.sessions.sqlite_session_service import SqliteSessionService
    from google.genai import types

    from store.integrations.adk import StorePlugin, StoreSessionService

    def said(text: str, *, asks: bool) -> types.Content:
        return types.Content(role="user" if asks else "model", parts=[types.Part(text=text)])

    class Model(BaseLlm):
        async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncIterator[LlmResponse]:
            call = types.FunctionCall(name="find", id=script.next_call_id(), args={"tag": 4711})
            calling = types.Content(role="model", parts=[types.Part(function_call=call)])
            usage = types.GenerateContentResponseUsageMetadata(candidates_token_count=9)
            yield LlmResponse(content=calling if call.id else said(_ANSWER, asks=False), usage_metadata=usage)

    agent = LlmAgent(name="tracer", model=Model(model="scripted"), tools=[find])
    app = App(name="desk", root_agent=agent, plugins=[StorePlugin(policy=Policy(_BUDGET, "gemini"))] if db else [])
    sessions = StoreSessionService(db) if db else SqliteSessionService(path)
    runner = Runner(app=app, session_service=sessions)

    async def fill() -> None:
        session = await sessions.create_session(app_name="desk", user_id="u", session_id="c")
        for asks, text in _talk(length):
            await sessions.append_event(
                session, Event(author="user" if asks else "tracer", content=said(text, asks=asks))
            )

    async def turn() -> None:
        async for _ in runner.run_async(user_id="u", session_id="c", new_message=said(_QUESTION, asks=True)):
            pass

    finished(fill())
    return turn


def _strands(db: Store | None, path: str, length: int, script: _Script) -> Turn:
    import strands
    from strands.session import SnapshotSessionManager
    from strands.storage import LocalFileStorage

    from store.integrations.strands import StoreSessionManager

    class Model(strands.models.Model):
        def get_config(self) -> Any:
            return {}

        def update_config(self, **config: Any) -> None: ...

        def structured_output(self, *request: Any, **options: Any) -> Any:
            raise NotImplementedError

        async def stream(self, *request: Any, **options: Any) -> AsyncIterator[Any]:
            yield {"messageStart": {"role": "assistant"}}
            if id := script.next_call_id():
                yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": id, "name": "find"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": '{"tag": 4711}'}} if id else {"text": _ANSWER}}}
            yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": "tool_use" if id else "end_turn"}}

    def new_agent(messages: Any = None) -> Any:
        """A server makes one for each request, which reads the session."""
        ours = db and StoreSessionManager(db, "c", policy=Policy(_BUDGET, "bedrock"))
        options = {} if db else {"context_manager": False}
        session = ours or SnapshotSessionManager("c", storage=LocalFileStorage(path), save_latest_on="message")
        tools = [strands.tool(find)]
        return strands.Agent(Model(), messages, tools, callback_handler=None, session_manager=session, **options)

    history = [{"role": "user" if asks else "assistant", "content": [{"text": text}]} for asks, text in _talk(length)]
    finished(new_agent(history).invoke_async(_QUESTION))
    return lambda: new_agent().invoke_async(_QUESTION)


FRAMEWORKS = {
    "openai-agents": _openai_agents,
    "pydantic-ai": _pydantic_ai,
    "langchain": _langchain,
    "adk": _adk,
    "strands": _strands,
}
_LENGTHS, _CALLS = (20, 2_000), (0, 10)


def row(name: str, new_target: NewTarget) -> list[str]:
    cells, script = [name], _Script()
    for length in _LENGTHS:
        with Store(new_target(), owner=EVERYONE) as db:
            script.calls = 0
            turns = {store: FRAMEWORKS[name](store, new_target(), length, script) for store in (db, None)}
            for calls in _CALLS:
                script.calls = calls
                ours, theirs = in_turns(turns, rounds=3 if calls else 5, times=1).values()
                cells.append(f"{theirs / ours:.2f}× ({ours * 1e3:.0f}, {theirs * 1e3:.0f})")
    return cells


def report(names: list[str]) -> None:
    go_offline()
    with databases("SQLite") as new_target:
        rows = [row(name, new_target) for name in names]
    cases = [f"{length:,} messages, {calls} calls" for length in _LENGTHS for calls in _CALLS]
    print_table("A turn: our speed over the framework's own store's (our milliseconds, theirs)", ["", *cases], rows)


if __name__ == "__main__":
    report(sys.argv[1:] or list(FRAMEWORKS))
