"""Stores what this release writes, for every later one to open: ``python -m tests.durability.release``."""

import gzip
import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from harness.servers import Postgres, own_schema, postgres_binaries
from harness.shared import ROOT
from store import EVERYONE, Store
from store.database.upgrade import REVISION
from store.transfer.archive import VERSION
from tests.integrations.agents import NAMES, SECRET
from tests.integrations.test_every_agent import NOT_IN_THE_STORE, RESUMED_BY_THE_STORE, turn
from tests.samples import says, user
from tests.streams.drafting import leave_draft
from tests.transfer.full_store import POLICY, fill, use_the_tools

ARCHIVE = ROOT / f"tests/transfer/archive_{VERSION}.jsonl"
SESSIONS = ROOT / "tests/integrations" / {"3.0": "third_release"}[REVISION]
"""A new revision must name its own folder here, and so cannot overwrite an earlier one."""
HEADING = (
    f"-- A database as schema revision {REVISION} stored it. "
    "Every later release must open it whole, so never edit this file.\n"
)


def fill_from_the_archive(target):
    """Then it adds, for the owner "live", what no archive carries."""
    with Store(target, owner=EVERYONE) as db:
        db.enable_search()
        assert db.import_file(ARCHIVE).failures == []
        use_the_tools(db.conversation("working", owner="live"))
        (streaming := db.conversation("streaming", owner="live")).append(user("Is it raining?"))
        leave_draft(streaming, "Only ", "in ", window=streaming.window(POLICY))
        (gone := db.conversation("gone", owner="live")).append([user(), says()])
        gone.spend("summarizer", None)
        gone.delete()


def sqlite_script(folder):
    fill_from_the_archive(path := folder / "store.db")
    with closing(sqlite3.connect(path)) as connection:
        # The rows of an FTS5 table are in its shadow tables, which are dumped too.
        virtual = connection.execute("SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE%'")
        repeated = tuple(f'INSERT INTO "{name}" ' for (name,) in virtual)
        return "".join(f"{statement}\n" for statement in connection.iterdump() if not statement.startswith(repeated))


def postgresql_script():
    """It names no schema, so that a test can restore it into its own."""
    with Postgres(fsync="off") as server, own_schema(server.url) as target:
        fill_from_the_archive(target)
        schema = re.search(r"test_\w+", target)[0]
        command = [postgres_binaries() / "pg_dump", "--inserts", "--no-owner", "--schema", schema, server.url]
        script = subprocess.check_output(command).decode()
    statements = script[script.index("CREATE TABLE") : script.rindex("--\n-- PostgreSQL database dump complete")]
    return re.sub(r"\n+--\n-- (Data for )?Name: .*\n--\n", "", statements).replace(f"{schema}.", "").strip() + "\n"


def session(name, folder):
    with Store(path := folder / f"{name}.db", owner=EVERYONE) as db:
        turn(name, db, f"Write to {SECRET}", 1)
        if name in RESUMED_BY_THE_STORE:
            db.state(owner="ann").put("test", "pause", turn(name, db, "Refund me.", 1, asks=True).pause)
    return gzip.compress(path.read_bytes(), mtime=0)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Store(folder / "source.db", owner=EVERYONE) as db:
            fill(db)
            ARCHIVE.unlink(missing_ok=True)
            db.export(ARCHIVE)
        for dialect, script in (("sqlite", sqlite_script(folder)), ("postgresql", postgresql_script())):
            path = Path(__file__).with_name(f"format_{REVISION.replace('.', '_')}.{dialect}.sql")
            path.write_bytes((HEADING + script).encode())
        SESSIONS.mkdir(exist_ok=True)
        for framework in sorted({*NAMES} - NOT_IN_THE_STORE):
            (SESSIONS / f"{framework}.db.gz").write_bytes(session(framework, folder))


if __name__ == "__main__":
    main()
