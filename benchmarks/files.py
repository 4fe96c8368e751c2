"""The room that 1 MB of screenshots takes, seen 200 times and forked five times. It takes a few seconds.

python -m benchmarks.files [--only SQLite]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from benchmarks.arena import BACKENDS, databases, print_table
from harness.screenshots import forked_run
from store import Store

_TABLES = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"


def _bytes_in(backend: str, target: str) -> int:
    if backend == "SQLite":
        return Path(target).stat().st_size
    with psycopg.connect(target) as connection:
        [(size,)] = connection.execute(_TABLES)
    return int(size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BACKENDS)
    options, rows = parser.parse_args(), []
    for backend in [options.only] if options.only else BACKENDS:
        with databases(backend) as new_target, TemporaryDirectory() as directory:
            with Store(target := new_target()) as db:
                forked_run(db)
                db.export(archive := Path(directory, "archive.jsonl"))
            rows.append([backend, f"{_bytes_in(backend, target) / 1e6:.1f}", f"{archive.stat().st_size / 1e6:.1f}"])
    print_table("1 MB of screenshots, seen 200 times and forked five times", ["", "Database, MB", "Archive, MB"], rows)


if __name__ == "__main__":
    main()
