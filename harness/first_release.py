"""The first release's code, taken from git, and a process that runs it."""

import io
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.missing import missing
from harness.shared import ROOT

COMMIT = "40cf37d"

_WORKER = """
import json, sys
import store
from store import *

print(json.dumps(store.__file__), flush=True)
for line in sys.stdin:
    result = None
    try:
        exec(json.loads(line))
    except Exception as error:
        print(json.dumps([None, f"{type(error).__name__}: {error}"]), flush=True)
    else:
        print(json.dumps([result, None]), flush=True)
"""


class FirstReleaseError(Exception):
    """What the first release raised, as its class's name and its text."""


def extract(folder: Path) -> None:
    try:
        packed = subprocess.check_output(["git", "-C", str(ROOT), "archive", COMMIT, "store", "migrations"])
    except (OSError, subprocess.CalledProcessError):
        missing(f"Commit {COMMIT} of the git history")
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extractall(folder, filter="data")
    # This is the wheel's layout. Without it, an editable install would lend its own migrations.
    (folder / "migrations").rename(folder / "store/migrations")


@contextmanager
def worker(folder: Path) -> Iterator[Callable[[str], Any]]:
    """A function that runs code on the release in ``folder``, and returns what that code assigns to ``result``."""
    with subprocess.Popen(
        [sys.executable, "-c", _WORKER],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        asking, answers = process.stdin, process.stdout
        assert asking and answers

        def run(code: str) -> Any:
            print(json.dumps(code), file=asking, flush=True)
            result, error = json.loads(answers.readline())
            if error:
                raise FirstReleaseError(error)
            return result

        try:
            imported = Path(json.loads(answers.readline()))
            if not imported.resolve().is_relative_to(folder.resolve()):
                raise RuntimeError(f"The subprocess imported {imported}, which is not the first release.")
            yield run
        finally:
            process.kill()
