"""Time and peak memory of `db upgrade` on a database of format 1.0. It needs Linux.

python -m benchmarks.upgrade [--messages 1000000] [--search] [--only SQLite]
"""

import argparse
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from harness.shared import ROOT
from store import Store

_MIB = 2**20


def _connect(target: str) -> Any:
    if target.startswith("postgresql"):
        return closing(psycopg.connect(target, autocommit=True))
    return closing(sqlite3.connect(target, isolation_level=None))


def fill(target: str, messages: int, search: bool) -> None:
    """Restore one of the tests' databases of format 1.0, and copy its conversations under other ids and owners."""
    with _connect(target) as connection:
        dialect = "postgresql" if isinstance(connection, psycopg.Connection) else "sqlite"
        name = f"format_1_0{'_searched' if search else ''}.{dialect}.sql"
        script = (ROOT / "tests/durability" / name).read_text(encoding="utf-8")
        if dialect == "postgresql":
            connection.execute(script)
        else:
            connection.executescript(f"PRAGMA journal_mode = WAL; {script}")
    _multiply(target, messages // _count(target))


def _count(target: str) -> int:
    with _connect(target) as connection:
        [(count,)] = connection.execute("SELECT count(*) FROM store_messages")
    return int(count)


def _multiply(target: str, copies: int) -> None:
    numbers = f"WITH RECURSIVE copy(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < {copies - 1})"
    changed = {name: f"n || '-' || {name}" for name in ("id", "conversation_id", "owner")}
    changed |= {
        name: f"{name} - CAST(n AS BIGINT) * 10000000"
        for name in ("created_at", "updated_at", "called_at", "answered_at")
    }
    with _connect(target) as connection:
        on_postgresql = isinstance(connection, psycopg.Connection)
        connection.execute("SET session_replication_role = replica" if on_postgresql else "PRAGMA cache_size = -999999")
        for table in ("store_conversations", "store_messages", "store_parts", "store_tool_calls"):
            names = [column[0] for column in connection.execute(f"SELECT * FROM {table} LIMIT 0").description]
            columns = ", ".join(changed.get(name, name) for name in names)
            connection.execute(f"{numbers} INSERT INTO {table} SELECT {columns} FROM copy CROSS JOIN {table}")
        if on_postgresql:
            connection.execute("ANALYZE")


def _memory(pid: int, kind: str) -> int:
    """In bytes, or 0 once the process has ended."""
    with suppress(OSError):
        if found := re.search(rf"{kind}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def _size(connection: Any, target: str) -> int:
    if isinstance(connection, psycopg.Connection):
        [(size,)] = connection.execute("SELECT pg_database_size(current_database())")
        return int(size)
    return sum(path.stat().st_size for path in Path(target).parent.glob(f"{Path(target).name}*"))


def measure(target: str) -> list[str]:
    """The server's memory leaves out its shared buffers."""
    messages = _count(target)
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with _connect(target) as connection:
        on_postgresql = isinstance(connection, psycopg.Connection)
        size = before = _size(connection, target)
        start, client, server = time.perf_counter(), 0, 0
        with subprocess.Popen([sys.executable, "-m", "store", "--db", target, "db", "upgrade"]) as command:
            while command.poll() is None:
                client = max(client, _memory(command.pid, "VmHWM"))
                if on_postgresql:
                    server = max(server, sum(_memory(pid, "RssAnon") for (pid,) in connection.execute(others)))
                with suppress(OSError):
                    size = max(size, _size(connection, target))
                time.sleep(0.1)
        seconds = time.perf_counter() - start
        if command.returncode:
            raise SystemExit("The upgrade failed.")
        sizes = [f"{one / _MIB:,.0f}" for one in (client, server, before, size, _size(connection, target))]
    Store(target, migrate=False).close()
    assert _count(target) == messages
    return [f"{seconds:.0f}", *sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--only", choices=BACKENDS)
    options = parser.parse_args()
    rows = []
    for backend in [options.only] if options.only else BACKENDS:
        with databases(backend) as new_target:
            fill(target := new_target(), options.messages, options.search)
            rows.append([backend, *measure(target)])
    headings = ["", "Seconds", "Command, MiB", "Server, MiB", "Disk before, MiB", "At most", "After"]
    print_table(f"Upgrading {options.messages:,} messages", headings, rows)


if __name__ == "__main__":
    main()
