"""The time that the viewer takes to answer: its list among many conversations, and a page of a long run.

python -m benchmarks.viewer [--conversations 100000] [--replies 3] [--messages 50000] [--only SQLite]
"""

import argparse
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from urllib.request import ProxyHandler, build_opener

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from harness.viewer import served
from store import Message, Store, ToolCall, ToolOutput, Usage

_START = datetime(2026, 9, 1, tzinfo=UTC)
_FILTERS = {
    "none": "",
    "owner": "owner=user-7",
    "one day": "since=2026-09-04&until=2026-09-05",
    "metadata, 1 in 4": "metadata=tier=tier-1",
    "metadata, 1 in all": "metadata=ticket=77",
    "failed": "failed=1",
    "failed tool": "tool=tool-3",
}
_ORDERS = ("newest", "tokens", "cost")


def fill(target: str, count: int, replies: int) -> None:
    """SQL writes the three tables that the list reads. One conversation in 20 has a child, and one in 10 fails."""
    Store(target).close()
    start, step = int(_START.timestamp()) * 10**6, 30 * 86_400 * 10**6 // count
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
    everyone = count + count // 20
    each_reply, chat = numbers.format(everyone * replies - 1), f"(n / {replies})"

    def root(n: str) -> str:
        return f"(CASE WHEN {n} < {count} THEN {n} ELSE ({n} - {count}) * 20 END)"

    def id_and_owner(n: str) -> str:
        return f"'chat-' || ({n} * 7919 % 1000003), 'user-' || ({root(n)} % 1000)"

    statements = [
        f"{numbers.format(everyone - 1)} INSERT INTO store_conversations (id, owner, version, message_count, tokens, "
        "next_position, created_at, updated_at, history_mark, write_mark, title, metadata, parent_id, child_name) "
        f"SELECT {id_and_owner('n')}, 1, 0, n * 37 % 90000, 0, {start}, {start} + {root('n')} * {step}, n, n, "
        """'Where is bag ' || n || '?', '{"tier":"tier-' || (n % 4) || '","ticket":' || n || '}', """
        f"CASE WHEN n >= {count} THEN 'chat-' || ({root('n')} * 7919 % 1000003) END, "
        f"CASE WHEN n >= {count} THEN 'scout' END FROM numbers",
        f"{each_reply} INSERT INTO store_requests (conversation_id, owner, made_at, nonce, item, is_orphan, "
        "is_interrupted, error_type, model, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens) "
        f"SELECT {id_and_owner(chat)}, {start} + {root(chat)} * {step}, n, 0, false, false, "
        "CASE n % 499 WHEN 0 THEN 'RateLimitError' END, "
        f"CASE {chat} % 3 WHEN 0 THEN 'gpt-4o' WHEN 1 THEN 'claude-sonnet-4-5' ELSE 'gemini-2.5-pro' END, "
        "CASE n % 997 WHEN 0 THEN 250000 ELSE 2000 + n * 37 % 30000 END, 50 + n % 700, 1500, 100 FROM numbers",
        f"{each_reply} INSERT INTO store_tool_calls (conversation_id, owner, branch, position, part_index, "
        "reply_position, called_at, name, output_position, status) "
        f"SELECT {id_and_owner(chat)}, 0, n % {replies}, 0, 0, {start} + {root(chat)} * {step}, 'tool-' || (n % 7), 1, "
        f"CASE n % {10 * replies + 1} WHEN 0 THEN 'error' ELSE 'ok' END FROM numbers",
    ]
    on_postgresql = target.startswith("postgresql")
    connection = (
        psycopg.connect(target, autocommit=True) if on_postgresql else sqlite3.connect(target, isolation_level=None)
    )
    with closing(connection):
        connection.execute("SET session_replication_role = replica" if on_postgresql else "PRAGMA cache_size = -999999")
        for statement in statements:
            connection.execute(statement)
        tables = "store_conversations, store_requests, store_tool_calls"
        connection.execute(f"VACUUM ANALYZE {tables}" if on_postgresql else "PRAGMA wal_checkpoint(TRUNCATE)")


def best_of_three(address: str, expected: bytes) -> str:
    taken, opener = [], build_opener(ProxyHandler({}))
    for _ in range(3):
        began = time.perf_counter()
        with opener.open(address) as response:
            assert expected in response.read()
        taken.append(time.perf_counter() - began)
    return f"{min(taken) * 1000:,.0f} ms"


def measure_list(target: str) -> list[list[str]]:
    with served(target) as address:
        return [
            [name, *(best_of_three(f"{address}?order={order}&{query}", b"Where is bag") for order in _ORDERS)]
            for name, query in _FILTERS.items()
        ]


def measure_run(target: str, count: int) -> list[str]:
    """Every reply has a usage, and one call in a hundred fails."""
    with Store(target) as db:
        for first in range(0, count // 2, 1_000):
            db.conversation("long").append([message for n in range(first, first + 1_000) for message in _step(n)])
    with served(target) as address:
        return [best_of_three(f"{address}run?id=long&at={at}", b"<article") for at in (0, count // 2, "end")]


def _step(number: int) -> list[Message]:
    call = ToolCall("read", {"path": f"{number}.txt"}, f"c{number}")
    output = ToolOutput("read", "A line of the file.\n" * 20, is_error=number % 100 == 0, call_id=call.call_id)
    return [Message("assistant", [call], model="gpt-4o", usage=Usage(9_000, 40)), Message("tool", [output])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--replies", type=int, default=3, help="in each conversation, each with a call")
    parser.add_argument("--messages", type=int, default=50_000, help="in the long run")
    parser.add_argument("--only", choices=BACKENDS)
    options = parser.parse_args()
    for backend in [options.only] if options.only else BACKENDS:
        with databases(backend) as new:
            fill(target := new(), options.conversations, options.replies)
            size = f"{options.conversations:,} conversations of {options.replies} replies"
            print_table(
                f"{backend}: a page of 50 among {size}, best of three", ["filter", *_ORDERS], measure_list(target)
            )
            times = measure_run(new(), options.messages)
            print_table(
                f"{backend}: a page of a run of {options.messages:,} messages", ["first", "middle", "last"], [times]
            )


if __name__ == "__main__":
    main()
