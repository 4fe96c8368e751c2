"""What grows with the size of a conversation, of a database and of a part, and what must not."""

import json
import tracemalloc
from functools import partial
from pathlib import Path

from benchmarks.against_peers import LENGTH, stepping
from benchmarks.arena import NewTarget, in_turns
from benchmarks.contenders import Ours, connect, is_postgres
from benchmarks.workload import FORMAT, conversation
from store import Message, Store, ToolOutput
from store.database.schema import metadata

Ratios = dict[str, float]

_SEED_CONVERSATIONS, _SEED_LENGTH = 100, 10


def long_conversation(new_target: NewTarget) -> Ratios:
    """At a million messages, against 1,000."""
    items, contenders, peaks = conversation(LENGTH), {}, {}
    for copies in (1, 1_000):
        ours = contenders[copies] = Ours(new_target())
        for _ in range(copies):
            ours.append("c", items)
        tracemalloc.start()
        ours.window("c", 8_000, 0)
        peaks[copies] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    seconds = in_turns({copies: stepping(ours, "c", 0) for copies, ours in contenders.items()}, rounds=15)
    for ours in contenders.values():
        ours.close()
    return {
        "agent step at a million messages / at 1,000": seconds[1_000] / seconds[1],
        "memory of a window at a million messages / at 1,000": peaks[1_000] / peaks[1],
    }


def _filled(target: str, copies: int) -> str:
    """Makes ``copies`` thousand messages in conversations of ten, and returns the id of a call that is there once."""
    with Store(target) as db:
        for number in range(_SEED_CONVERSATIONS):
            items = conversation(_SEED_LENGTH, number)
            short = [{**item, "output": item["output"][:80]} if "output" in item else item for item in items]
            db.conversation(f"c{number}").append(
                short[:-2] + short[-1:] * 2 if number % 10 == 0 else short, format=FORMAT
            )
    # Copied in SQL, under new ids and earlier times, since a million appends would take too long.
    numbers = f"WITH RECURSIVE copy(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < {copies - 1})"
    changed = {name: f"n || '-' || {name}" for name in ("id", "conversation_id")}
    changed |= {name: f"{name} - n * 1000000" for name in ("created_at", "updated_at", "called_at")}
    changed |= {"call_id": "replace(call_id, 'call_', 'call_' || n)", "body": "replace(body, 'call_', 'call_' || n)"}
    connection = connect(target)
    connection.execute(
        "SET session_replication_role = replica" if is_postgres(target) else "PRAGMA cache_size = -999999"
    )
    for table in metadata.sorted_tables if copies > 1 else ():
        columns = ", ".join(changed.get(column.name, column.name) for column in table.columns)
        into = f"{table.name} ({', '.join(table.columns.keys())})"
        connection.execute(f"{numbers} INSERT INTO {into} SELECT {columns} FROM copy CROSS JOIN {table.name}")
    if is_postgres(target):
        connection.execute("ANALYZE")
        connection.execute("CHECKPOINT")
    connection.close()
    call_id: str = conversation(2, seed=1)[1]["call_id"]
    return call_id


def large_database(new_target: NewTarget) -> Ratios:
    """A million messages in 100,000 conversations, against a thousand messages and a thousand conversations."""
    targets = {copies: new_target() for copies in (1, 10, 1_000)}
    [call_id] = {_filled(target, copies) for copies, target in targets.items()}
    stores = {copies: Store(target) for copies, target in targets.items()}
    # No peer has an index of calls. The best that their users can do is to search one JSON row a message in SQL.
    scanning = connect(targets[1_000])
    scanning.execute("CREATE TABLE peer AS SELECT conversation_id, body FROM store_parts")
    works = {
        **{("find", n): partial(db.tool_calls, call_id) for n, db in stores.items()},
        **{("list", n): partial(db.conversations, limit=50) for n, db in stores.items()},
        **{("pending", n): partial(db.tool_calls, status="pending", limit=50) for n, db in stores.items()},
        ("scan", 1_000): lambda: scanning.execute(f"SELECT * FROM peer WHERE body LIKE '%{call_id}%'").fetchall(),
    }
    found = [len(works[name, 1_000]()) for name in ("find", "list", "pending", "scan")]
    assert found == [1, 50, 50, 2], found
    seconds = in_turns(works)
    for holder in (scanning, *stores.values()):
        holder.close()
    return {
        "a peer's scan for a call among a million messages / our lookup": seconds["scan", 1_000]
        / seconds["find", 1_000],
        "finding a call among a million messages / a thousand": seconds["find", 1_000] / seconds["find", 1],
        "listing among 100,000 conversations / a thousand": seconds["list", 1_000] / seconds["list", 10],
        "pending calls among 100,000 conversations / a thousand": seconds["pending", 1_000] / seconds["pending", 10],
    }


def size_on_disk(new_target: NewTarget) -> Ratios:
    """Tables and indexes, for 100 conversations of 100 messages."""
    target, conversations = new_target(), [conversation(100, seed) for seed in range(100)]
    with Store(target) as db:
        for number, items in enumerate(conversations):
            db.conversation(f"conversation-{number:023}").append(items, format=FORMAT)
    if is_postgres(target):
        with connect(target) as connection:
            sizes = (connection.execute("SELECT pg_total_relation_size(%s)", [name]) for name in metadata.tables)
            size = sum(cursor.fetchone()[0] for cursor in sizes)
    else:
        size = Path(target).stat().st_size
    return {"size on disk / the JSON": size / len(json.dumps(conversations, separators=(",", ":")))}


def ten_times_the_data(new_target: NewTarget) -> Ratios:
    """Appending, reading back, taking a window and deleting."""
    shapes = {
        "a text of 50 MiB / 5": lambda scale: [Message("tool", ToolOutput("f", "word " * (scale * 2**20)))],
        "JSON of 100,000 records / 10,000": lambda scale: [
            Message("tool", ToolOutput("f", [{"n": n} for n in range(scale * 10_000)]))
        ],
        "a batch of 10,000 messages / 1,000": lambda scale: [Message("user", "Hi")] * (scale * 1_000),
    }

    def round_trip(messages: list[Message]) -> None:
        chat = db.conversation("c")
        chat.append(messages)
        chat.messages()
        chat.window(2_000)
        chat.delete()

    with Store(new_target()) as db:
        works = {(name, scale): partial(round_trip, make(scale)) for name, make in shapes.items() for scale in (1, 10)}
        seconds = in_turns(works, rounds=2, times=1)
    return {name: seconds[name, 10] / seconds[name, 1] for name in shapes}
