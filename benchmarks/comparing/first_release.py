"""The first release's surveys: made in a subprocess, from git, and kept in a file if one is named."""

import hashlib
import os
import pickle
import sqlite3
import subprocess
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import survey
from benchmarks.comparing.histories import History
from harness.first_release import COMMIT, extract
from harness.shared import ROOT


def surveys(histories: list[History], keep: Path | None) -> Iterator[survey.Survey]:
    """One for each history, in order."""
    asking = hashlib.sha256(COMMIT.encode() + Path(survey.__file__).read_bytes()).hexdigest()
    if keep:
        keep.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(keep or "", isolation_level=None)) as kept:
        kept.execute("PRAGMA synchronous = OFF")
        kept.execute("CREATE TABLE IF NOT EXISTS surveys (id TEXT PRIMARY KEY, asking TEXT, survey BLOB)")
        kept.execute("DELETE FROM surveys WHERE asking != ?", [asking])  # Those answer other questions.
        known = {id for (id,) in kept.execute("SELECT id FROM surveys")}
        with closing(_made_afresh([history for history in histories if history.id not in known])) as made:
            for history in histories:
                if history.id in known:
                    [(packed,)] = kept.execute("SELECT survey FROM surveys WHERE id = ?", [history.id])
                    yield pickle.loads(zlib.decompress(packed))
                    continue
                found = next(made)
                if keep:
                    packed = zlib.compress(pickle.dumps(found), 1)
                    kept.execute("INSERT OR REPLACE INTO surveys VALUES (?, ?, ?)", [history.id, asking, packed])
                yield found


def _made_afresh(histories: list[History]) -> Generator[survey.Survey, None, None]:
    with TemporaryDirectory() as folder:
        extract(Path(folder))
        # Python looks in the working folder first, so `store` is the first release's and the rest is this checkout's.
        with subprocess.Popen(
            [sys.executable, "-m", survey.__name__],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([folder, str(ROOT)])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            assert process.stdin and process.stdout
            try:
                pickle.dump(histories, process.stdin)
                process.stdin.close()
                imported = Path(pickle.load(process.stdout))
                if not imported.resolve().is_relative_to(Path(folder).resolve()):
                    raise RuntimeError(f"The subprocess imported {imported}, which is not the first release.")
                for _ in histories:
                    yield pickle.load(process.stdout)
            finally:
                process.kill()
