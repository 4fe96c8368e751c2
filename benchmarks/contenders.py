"""Ours, the peers as their docs advise, and the floor, behind one interface. All commit with a full sync."""

import json
import sqlite3
import warnings
from typing import Any

import psycopg
from agents import SQLiteSession
from agents.extensions.memory import SQLAlchemySession
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, trim_messages
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from psycopg.rows import dict_row
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.workload import FORMAT, Item
from store import AsyncStore, Store, formats

with warnings.catch_warnings(action="ignore"):
    from langchain_community.chat_message_histories import SQLChatMessageHistory


def is_postgres(target: str) -> bool:
    return target.startswith("postgresql://")


def connect(target: str) -> Any:
    """The bare driver, committing each statement."""
    if is_postgres(target):
        return psycopg.connect(target, autocommit=True)
    connection = sqlite3.connect(target, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    return connection


class Contender:
    """``window`` gets the budget, and for those that have none, the number of messages that it comes to."""

    name: str
    is_async = False

    def __init__(self, target: str) -> None: ...

    def prepare(self, items: list[Item]) -> Any:
        """The items as the contender's users hold them. This is not timed."""
        return items

    def append(self, id: str, items: Any) -> Any:
        raise NotImplementedError

    def window(self, id: str, budget: int, limit: int) -> Any:
        raise NotImplementedError

    def load(self, id: str) -> Any:
        raise NotImplementedError

    def load_unconverted(self, id: str) -> Any:
        """As the contender's own kind of message."""
        return self.load(id)

    def forget(self, id: str) -> None:
        """Become as a worker that has not served the conversation before."""

    def close(self) -> Any: ...


class Ours(Contender):
    name = "Store"

    def __init__(self, target: str) -> None:
        self.db = Store(target)

    def append(self, id: str, items: Any) -> Any:
        return self.db.conversation(id).append(items, format=FORMAT)

    def window(self, id: str, budget: int, limit: int) -> Any:
        return self.db.conversation(id).window(budget, format=FORMAT).request["input"]

    def load(self, id: str) -> Any:
        return formats.write(FORMAT, self.db.conversation(id).messages())["input"]

    def load_unconverted(self, id: str) -> Any:
        return self.db.conversation(id).messages()

    def forget(self, id: str) -> None:
        self.db._shared.forget(id)

    def close(self) -> Any:
        self.db.close()


class OursAsync(Contender):
    name, is_async = "AsyncStore", True

    def __init__(self, target: str) -> None:
        self.db = AsyncStore(target)

    async def append(self, id: str, items: Any) -> Any:
        return await self.db.conversation(id).append(items, format=FORMAT)

    async def window(self, id: str, budget: int, limit: int) -> Any:
        return (await self.db.conversation(id).window(budget, format=FORMAT)).request["input"]

    async def load(self, id: str) -> Any:
        return formats.write(FORMAT, await self.db.conversation(id).messages())["input"]

    def load_unconverted(self, id: str) -> Any:
        return self.db.conversation(id).messages()

    def forget(self, id: str) -> None:
        self.db._opened()._shared.forget(id)

    async def close(self) -> Any:
        await self.db.close()


class Floor(Contender):
    name = "bare driver"

    def __init__(self, target: str) -> None:
        self._connection, self._ends = connect(target), dict[str, int]()
        self._connection.execute(
            "CREATE TABLE floor (id TEXT, position INTEGER, body TEXT, PRIMARY KEY (id, position))"
        )
        mark = "%s" if is_postgres(target) else "?"
        self._insert = f"INSERT INTO floor VALUES ({mark}, {mark}, {mark})"
        self._select = f"SELECT body FROM floor WHERE id = {mark} ORDER BY position DESC LIMIT {mark}"

    def append(self, id: str, items: Any) -> Any:
        rows = [(id, at, json.dumps(item)) for at, item in enumerate(items, self._ends.get(id, 0))]
        self._ends[id] = rows[-1][1] + 1
        if len(rows) == 1:
            self._connection.execute(self._insert, rows[0])
        else:
            self._connection.execute("BEGIN")
            self._connection.cursor().executemany(self._insert, rows)
            self._connection.execute("COMMIT")

    def window(self, id: str, budget: int, limit: int) -> Any:
        return [json.loads(body) for (body,) in self._connection.execute(self._select, (id, limit)).fetchall()][::-1]

    def load(self, id: str) -> Any:
        return self.window(id, 0, 2**30)

    def close(self) -> Any:
        self._connection.close()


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


class _LangChain(Contender):
    def prepare(self, items: list[Item]) -> Any:
        return list(map(_as_langchain, items))

    def window(self, id: str, budget: int, limit: int) -> Any:
        return trim_messages(self.load(id), max_tokens=budget, token_counter="approximate", start_on="human")


def _as_langchain(item: Item) -> Any:
    if "role" in item:
        return (HumanMessage if item["role"] == "user" else AIMessage)(item["content"])
    if "output" in item:
        return ToolMessage(item["output"], tool_call_id=item["call_id"])
    call = {"id": item["call_id"], "name": item["name"], "args": json.loads(item["arguments"])}
    return AIMessage("", tool_calls=[call])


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


OURS: list[type[Contender]] = [Ours, OursAsync]
PEERS: list[type[Contender]] = [AgentsSQLite, AgentsSQLAlchemy, LangChainSQL, LangGraph]
