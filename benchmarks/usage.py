"""The time that a month's bill takes, with a million replies in that month.

python -m benchmarks.usage [--replies 1000000] [--only SQLite]
"""

import argparse
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from store import EVERYONE, Store

_SINCE = datetime(2026, 9, 1, tzinfo=UTC)
_MONTH = timedelta(days=30)
_OWNERS, _REPLIES_EACH = 1_000, 50


def fill(target: str, replies: int) -> None:
    """SQL writes the ledger as appends would, in the order of time. A bill reads no other table."""
    Store(target).close()
    start, step = int(_SINCE.timestamp()) * 10**6, _MONTH // timedelta(microseconds=1) // replies
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
    # A hundred conversations are under way at a time.
    chat = f"(n / {100 * _REPLIES_EACH} * 100 + n % 100)"
    on_postgresql = target.startswith("postgresql")
    connection = (
        psycopg.connect(target, autocommit=True) if on_postgresql else sqlite3.connect(target, isolation_level=None)
    )
    with closing(connection):
        connection.execute("SET session_replication_role = replica" if on_postgresql else "PRAGMA cache_size = -999999")
        connection.execute(
            f"{numbers.format(replies - 1)} INSERT INTO store_requests (conversation_id, made_at, nonce, item, "
            "is_orphan, is_interrupted, owner, model, "
            "input_tokens, output_tokens, cache_read_tokens, cache_write_tokens) "
            f"SELECT 'chat-' || {chat}, {start} + n * {step}, n, 0, false, false, 'user-' || ({chat} % {_OWNERS}), "
            "CASE n % 3 WHEN 0 THEN 'gpt-4o' WHEN 1 THEN 'claude-sonnet-4-5' ELSE 'gemini-2.5-pro' END, "
            "CASE n % 997 WHEN 0 THEN 250000 ELSE 2000 + n * 37 % 30000 END, 50 + n % 700, 1500, 100 FROM numbers"
        )
        connection.execute("VACUUM ANALYZE store_requests" if on_postgresql else "PRAGMA wal_checkpoint(TRUNCATE)")


def measure(target: str, replies: int) -> list[str]:
    month = {"since": _SINCE, "until": _SINCE + _MONTH}
    best = []
    with Store(target, owner=EVERYONE) as db:
        bills = db.usage(by="owner", **month)
        assert sum(bill.requests for bill in bills) == replies and all(bill.cost for bill in bills)
        for wanted in ({"by": "owner"}, {"by": "owner", "until": _SINCE + timedelta(days=1)}, {"owner": "user-7"}):
            taken = []
            for _ in range(3):
                began = time.perf_counter()
                db.usage(**month | wanted)
                taken.append(time.perf_counter() - began)
            best.append(f"{min(taken) * 1000:,.0f} ms")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=1_000_000)
    parser.add_argument("--only", choices=BACKENDS)
    given, rows = parser.parse_args(), []
    for backend in [given.only] if given.only else BACKENDS:
        with databases(backend) as new:
            fill(target := new(), given.replies)
            rows.append([backend, *measure(target, given.replies)])
    title = f"usage() with prices: {given.replies:,} replies of {_OWNERS:,} owners, best of three"
    print_table(title, ["", "a month by owner", "a day by owner", "one owner's month"], rows)


if __name__ == "__main__":
    main()
