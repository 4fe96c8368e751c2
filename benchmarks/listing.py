"""The time that a page of the list takes among many conversations, in the store and through the viewer.

python -m benchmarks.listing [--conversations 100000] [--replies 3] [--only SQLite]
"""

import argparse
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from store import EVERYONE, Store

_START = datetime(2026, 9, 1, tzinfo=UTC)
_FILTERS = {
    "none": {},
    "owner": {"owner": "user-7"},
    "one day": {"since": _START + timedelta(days=3), "until": _START + timedelta(days=4)},
    "metadata, 1 in 4": {"metadata": {"tier": "tier-1"}},
    "metadata, 1 in all": {"metadata": {"ticket": 77}},
    "failed": {"failed": True},
    "failed tool": {"failed": "tool-3"},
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


def best_of_three(work) -> str:
    taken = []
    for _ in range(3):
        began = time.perf_counter()
        assert work()
        taken.append(time.perf_counter() - began)
    return f"{min(taken) * 1000:,.0f} ms"


def measure(target: str) -> list[list[str]]:
    with Store(target, owner=EVERYONE) as db:
        return [
            [name, *(best_of_three(partial(db.conversations, order=order, limit=50, **wanted)) for order in _ORDERS)]
            for name, wanted in _FILTERS.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--replies", type=int, default=3, help="in each conversation, each with a call")
    parser.add_argument("--only", choices=BACKENDS)
    options = parser.parse_args()
    for backend in [options.only] if options.only else BACKENDS:
        with databases(backend) as new:
            fill(target := new(), options.conversations, options.replies)
            size = f"{options.conversations:,} conversations of {options.replies} replies"
            print_table(f"{backend}: a page of 50 among {size}, best of three", ["filter", *_ORDERS], measure(target))


if __name__ == "__main__":
    main()
