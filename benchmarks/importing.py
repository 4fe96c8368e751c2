"""The memory and time that the command takes to import a folder of logs, and to move the result through an archive.

python -m benchmarks.importing [--megabytes 1000] [--largest 50] [--only SQLite]

The logs are made up, in the shape of Claude Code's. At full size this needs about 5 GB of disk.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.arena import BACKENDS, databases, print_table

_MEGABYTE = 10**6
_WORDS = ["def", "return", "self", "path", "config", "error", "value", "=", "(x):", "import", "test_", "→", "if", "42"]


def _session(id: str, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Lines without end. One prompt in twenty is a rewind, which makes a branch."""
    code = "\n".join(" ".join(chance.choices(_WORDS, k=8)) for _ in range(3000))
    clock, parent = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=chance.random() * 90), None

    def text(mean: int) -> str:
        start = chance.randrange(len(code) // 2)
        return code[start : start + 20 + int(chance.expovariate(1 / mean))]

    def line(role: str, content: Any, **message: Any) -> dict[str, Any]:
        nonlocal clock, parent
        clock += timedelta(seconds=chance.randint(1, 9))
        links = {"parentUuid": parent, "uuid": (parent := str(uuid.UUID(int=chance.getrandbits(128))))}
        about = {"sessionId": id, "isSidechain": False, "cwd": "/srv/app", "version": "2.1.0", "gitBranch": "main"}
        said = {"role": role, "content": content, **message}
        return {**links, **about, "type": role, "timestamp": clock.isoformat(), "message": said}

    for turn in count():
        before = parent
        yield line("user", text(200))
        for step in range(chance.randint(1, 30)):
            call, output = f"toolu_{turn}_{step}", text(3000)
            usage = {"input_tokens": 9, "cache_read_input_tokens": 40_000, "output_tokens": 200}
            reply = {"id": f"msg_{turn}_{step}", "type": "message", "model": "claude-sonnet-4-6", "usage": usage}
            use = {"type": "tool_use", "id": call, "name": "Bash", "input": {"command": text(150)}}
            yield line("assistant", [{"type": "text", "text": text(200)}], **reply, stop_reason=None)
            yield line("assistant", [use], **reply, stop_reason="tool_use")
            result = {"type": "tool_result", "tool_use_id": call, "content": output, "is_error": chance.random() < 0.05}
            yield line("user", [result]) | {"toolUseResult": {"stdout": output, "stderr": ""}}
        parent = before if before and chance.random() < 0.05 else parent


def make_folder(folder: Path, size: int, largest: int) -> int:
    """The first log is the largest, and the median is near half a megabyte. Returns how many there are."""
    chance = random.Random(1)
    for number in count():
        if size <= 0:
            break
        id = str(uuid.UUID(int=chance.getrandbits(128)))
        wanted = min(size, largest, int(chance.lognormvariate(13, 1.5)) if number else largest)
        (project := folder / f"project-{number % 20}").mkdir(exist_ok=True)
        with (project / f"{id}.jsonl").open("wb") as file:
            lines = _session(id, chance)
            while file.tell() < wanted:
                file.write(json.dumps(next(lines), ensure_ascii=False).encode() + b"\n")
            size -= file.tell()
    return number


def measured(step: str, target: str, *arguments: object) -> list[str]:
    """Runs the command in a process of its own, whose peak of resident memory the kernel reports."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "store", "--db", target, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        said = process.stdout.read() if process.stdout else ""
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(said)
    peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / _MEGABYTE
    seconds = f"{time.perf_counter() - start:.0f}", f"{used.ru_utime + used.ru_stime:.0f}"
    return [step, f"{peak:.0f}", *seconds, said.partition("\n")[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="The size of the folder.")
    parser.add_argument("--largest", type=int, default=50, help="The megabytes of its largest log.")
    parser.add_argument("--only", choices=BACKENDS)
    given = parser.parse_args()
    with TemporaryDirectory() as directory:
        (logs := Path(directory, "logs")).mkdir()
        archive = Path(directory, "archive.jsonl")
        files = make_folder(logs, given.megabytes * _MEGABYTE, given.largest * _MEGABYTE)
        for backend in [given.only] if given.only else BACKENDS:
            with databases(backend) as new_target:
                first = new_target()
                rows = [
                    measured("Import the folder", first, "import", logs),
                    measured("Import it again", first, "import", logs),
                    measured("Export an archive", first, "export", "--format", "archive", "-o", archive),
                    measured("Import the archive", new_target(), "import", archive),
                ]
            title = f"{backend}: {given.megabytes:,} MB in {files:,} logs, the largest {given.largest} MB"
            print_table(title, ["", "Peak MB", "Seconds", "Of CPU", "It said"], rows)


if __name__ == "__main__":
    main()
