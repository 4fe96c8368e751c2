"""The peers, used as their docs advise. All commit with a full sync."""

import json
import warnings
from typing import Any

import asyncpg
from agents import SQLiteSession
from agents.extensions.memory import SQLAlchemySession
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, trim_messages
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from psycopg.rows import dict_row
from pydantic_ai import messages as pydantic
from pydantic_ai.conversation import Conversation
from pydantic_ai_harness.compaction._shared import find_token_cutoff
from pydantic_ai_harness.conversation_store import PostgresConversationStore, SqliteConversationStore
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.arena import finished
from benchmarks.contenders import Contender, connect, is_postgres
from benchmarks.workload import Item

with warnings.catch_warnings(action="ignore"):
    from langchain_community.chat_message_histories import SQLChatMessageHistory


class _AgentsSession(Contender):
    is_async = True
    _sessions: dict[str, Any]

    def _new(self, id: str) -> Any:
        raise NotImplementedError

    def _session(self, id: str) -> Any:
        if id not in self._sessions:
            self._sessions[id] = self._new(id)
        return self._sessions[id]

    async def append(self, id: str, items: Any) -> Any:
        await self._session(id).add_items(items)

    async def window(self, id: str, budget: int, limit: int) -> Any:
        return await self._session(id).get_items(limit)

    async def load(self, id: str) -> Any:
        return await self._session(id).get_items()


class AgentsSQLite(_AgentsSession):
    name = "SQLiteSession"

    def __init__(self, target: str) -> None:
        self._target, self._sessions = target, {}

    def _new(self, id: str) -> Any:
        return SQLiteSession(id, self._target)

    async def close(self) -> Any:
        for session in self._sessions.values():
            session.close()


class AgentsSQLAlchemy(_AgentsSession):
    name = "SQLAlchemySession"

    def __init__(self, target: str) -> None:
        connect(target).close()
        self._sessions = {}
        if is_postgres(target):
            self._engine = create_async_engine(target.replace("postgresql", "postgresql+asyncpg", 1), pool_size=16)
        else:
            self._engine = create_async_engine(f"sqlite+aiosqlite:///{target}", connect_args={"timeout": 30})

    def _new(self, id: str) -> Any:
        return SQLAlchemySession(id, engine=self._engine, create_tables=not self._sessions)

    async def close(self) -> Any:
        await self._engine.dispose()


class PydanticAI(Contender):
    """It saves onto the conversation that it last loaded or saved, so an append reads no history."""

    name, is_async = "pydantic-ai store", True

    def __init__(self, target: str) -> None:
        self._held: dict[str, Conversation] = {}
        self._connection = finished(_pool(target)) if is_postgres(target) else connect(target)
        self._store = (
            PostgresConversationStore(self._connection)
            if is_postgres(target)
            else SqliteConversationStore(connection=self._connection)
        )

    def prepare(self, items: list[Item]) -> Any:
        return [_as_pydantic(item, before) for before, item in _with_reasoning(items)]

    async def append(self, id: str, items: Any) -> Any:
        held = self._held.setdefault(id, Conversation(conversation_id=id))
        held.messages.extend(items)
        await self._store.save(held)

    async def window(self, id: str, budget: int, limit: int | None) -> Any:
        self._held[id] = await self._store.load(id, limit=limit)
        return self._held[id].messages

    def load(self, id: str) -> Any:
        return self.window(id, 0, None)

    def close(self) -> Any:
        return self._connection.close()


class PydanticAITrimmed(PydanticAI):
    """With the cut of its ``SlidingWindowCompaction``, which outside a run can only be had from that function."""

    name, holds_a_budget = "pydantic-ai, trimmed", True

    async def window(self, id: str, budget: int, limit: int | None) -> Any:
        messages = await super().window(id, budget, None)
        return messages[find_token_cutoff(messages, budget) :]


def _with_reasoning(items: list[Item]) -> list[tuple[Item | None, Item]]:
    """Each item that is no reasoning, with the reasoning before it. The frameworks hold the two as one message."""
    pairs = zip([{}, *items], items, strict=False)
    return [(before if "summary" in before else None, item) for before, item in pairs if "summary" not in item]


async def _pool(target: str) -> Any:
    return await asyncpg.create_pool(target, min_size=1, max_size=16)


def _as_pydantic(item: Item, reasoning: Item | None) -> Any:
    if item.get("role") == "user":
        return pydantic.ModelRequest([pydantic.UserPromptPart(item["content"])])
    if "role" in item:
        return pydantic.ModelResponse([pydantic.TextPart(item["content"])])
    if "output" in item:
        return pydantic.ModelRequest([pydantic.ToolReturnPart("tool", item["output"], item["call_id"])])
    call = pydantic.ToolCallPart(item["name"], item["arguments"], item["call_id"], id=item.get("id"))
    if reasoning is None:
        return pydantic.ModelResponse([call])
    return pydantic.ModelResponse(
        [pydantic.ThinkingPart("", id=reasoning["id"], signature=reasoning["encrypted_content"]), call]
    )


class _LangChain(Contender):
    holds_a_budget = True

    def prepare(self, items: list[Item]) -> Any:
        return [_as_langchain(item, before) for before, item in _with_reasoning(items)]

    def window(self, id: str, budget: int, limit: int) -> Any:
        return trim_messages(self.load(id), max_tokens=budget, token_counter="approximate", start_on="human")


def _as_langchain(item: Item, reasoning: Item | None) -> Any:
    if "role" in item:
        return (HumanMessage if item["role"] == "user" else AIMessage)(item["content"])
    if "output" in item:
        return ToolMessage(item["output"], tool_call_id=item["call_id"])
    call = {"id": item["call_id"], "name": item["name"], "args": json.loads(item["arguments"])}
    return AIMessage([reasoning] if reasoning else "", tool_calls=[call])


class LangChainSQL(_LangChain):
    name = "SQLChatMessageHistory"

    def __init__(self, target: str) -> None:
        connect(target).close()
        url = target.replace("postgresql", "postgresql+psycopg", 1) if is_postgres(target) else f"sqlite:///{target}"
        self._engine, self._histories = create_engine(url), dict[str, Any]()

    def _history(self, id: str) -> Any:
        if id not in self._histories:
            with warnings.catch_warnings(action="ignore"):
                self._histories[id] = SQLChatMessageHistory(id, connection=self._engine)
        return self._histories[id]

    def append(self, id: str, items: Any) -> Any:
        self._history(id).add_messages(items)

    def load(self, id: str) -> Any:
        return self._history(id).messages

    def close(self) -> Any:
        self._engine.dispose()


class LangGraph(_LangChain):
    name = "LangGraph checkpointer"

    def __init__(self, target: str) -> None:
        self._connection = connect(target)
        if is_postgres(target):
            self._connection.row_factory = dict_row
        saver = (PostgresSaver if is_postgres(target) else SqliteSaver)(self._connection)
        saver.setup()
        graph = StateGraph(MessagesState).add_node("agent", lambda state: {}).add_edge(START, "agent")
        self._graph = graph.compile(checkpointer=saver)

    def append(self, id: str, items: Any) -> Any:
        self._graph.update_state({"configurable": {"thread_id": id}}, {"messages": items}, "agent")

    def load(self, id: str) -> Any:
        return self._graph.get_state({"configurable": {"thread_id": id}}).values["messages"]

    def close(self) -> Any:
        self._connection.close()


PEERS: list[type[Contender]] = [AgentsSQLite, AgentsSQLAlchemy, PydanticAI, LangChainSQL, LangGraph]
