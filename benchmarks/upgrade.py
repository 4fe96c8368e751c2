"""Time and peak memory of `db upgrade` on a database of format 1.0. It needs Linux and the git history.

python -m benchmarks.upgrade [--messages 1000000] [--search] [--only SQLite]
"""

import argparse
import json
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from benchmarks.workload import FORMAT, conversation
from harness import first_release
from store import Store

_SEEDS, _LENGTH = 100, 10
_MIB = 2**20


def _connect(target: str) -> Any:
    if target.startswith("postgresql"):
        return closing(psycopg.connect(target, autocommit=True))
    return closing(sqlite3.connect(target, isolation_level=None))


def fill(target: str, messages: int, search: bool) -> None:
    """The first release writes a thousand messages, and SQL copies them under other ids and owners."""
    with TemporaryDirectory() as folder:
        first_release.extract(Path(folder))
        with first_release.worker(Path(folder)) as run:
            run(f"db = Store({target!r})")
            for seed in range(_SEEDS):
                items = json.dumps(conversation(_LENGTH, seed))
                run(f"db.conversation('c{seed}', owner='u{seed}').append(json.loads({items!r}), format={FORMAT!r})")
            _multiply(target, messages // (_SEEDS * _LENGTH))
            if search:
                run("db.enable_search()")
            run("db.close()")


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
        connection.execute("UPDATE store_messages SET input_tokens = 900, output_tokens = 40 WHERE role = 'assistant'")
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
    with Store(target, migrate=False) as db:
        assert len(db.conversation("c0").messages()) == _LENGTH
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
