"""The interface that is timed, with this store and the bare driver behind it. All commit with a full sync."""

import json
import sqlite3
from functools import partial
from typing import Any

import psycopg

from benchmarks.arena import settled
from benchmarks.workload import FORMAT, Item
from store import AsyncStore, Policy, Store, formats

POLICIES = {budget: Policy(budget, FORMAT, model="gpt-5.6") for budget in (8_000, 100_000)}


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
    holds_a_budget = False

    def __init__(self, target: str) -> None: ...

    def prepare(self, items: list[Item]) -> Any:
        """The items as the contender's users hold them. This is not timed."""
        return items

    def append(self, id: str, items: Any) -> Any:
        raise NotImplementedError

    def window(self, id: str, budget: int, limit: int) -> Any:
        raise NotImplementedError

    async def ask(self, id: str, reply: Any, budget: int, limit: int) -> None:
        """Take a window for a model that answers at once, and store its ``reply``."""
        await settled(self.window(id, budget, limit))
        await settled(self.append(id, reply))

    def forget(self, id: str) -> None:
        """Drop what is kept in memory of a conversation's last window."""

    def load(self, id: str) -> Any:
        raise NotImplementedError

    def load_unconverted(self, id: str) -> Any:
        """As the contender's own kind of message."""
        return self.load(id)

    def close(self) -> Any: ...


def response(output: list[Item], **request: Any) -> Item:
    """What a model answers at once. It counts the text that it was sent."""
    size = sum(
        [len(item.get("output") or item.get("arguments") or item.get("content", "")) for item in request["input"]]
    )
    usage = {"input_tokens": size * 2 // 5, "output_tokens": 40}
    return {"object": "response", "status": "completed", "model": request["model"], "output": output, "usage": usage}


def forget(db: Store, id: str) -> None:
    db._database.cache.forget([id])


class Ours(Contender):
    name = "Store"

    def __init__(self, target: str) -> None:
        self.db = Store(target)

    def append(self, id: str, items: Any) -> Any:
        return self.db.conversation(id).append(items, format=FORMAT)

    def window(self, id: str, budget: int, limit: int) -> Any:
        return self.db.conversation(id).window(budget, format=FORMAT).request["input"]

    async def ask(self, id: str, reply: Any, budget: int, limit: int) -> None:
        self.db.conversation(id).send(POLICIES[budget], partial(response, reply))

    def forget(self, id: str) -> None:
        forget(self.db, id)

    def load(self, id: str) -> Any:
        return formats.write(FORMAT, self.db.conversation(id).messages())["input"]

    def load_unconverted(self, id: str) -> Any:
        return self.db.conversation(id).messages()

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

    async def ask(self, id: str, reply: Any, budget: int, limit: int) -> None:
        async def model(**request: Any) -> Item:
            return response(reply, **request)

        await self.db.conversation(id).send(POLICIES[budget], model)

    def forget(self, id: str) -> None:
        forget(self.db.blocking(), id)

    async def load(self, id: str) -> Any:
        return formats.write(FORMAT, await self.db.conversation(id).messages())["input"]

    def load_unconverted(self, id: str) -> Any:
        return self.db.conversation(id).messages()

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


OURS: list[type[Contender]] = [Ours, OursAsync]
