import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness.shared import ROOT
from tests.made_up.runs import runs


@pytest.mark.slow
def test_the_wheel_works_outside_the_checkout(tmp_path):
    def run(*command):
        # -S keeps the checkout's own install out of sight, and PYTHONPATH lends the dependencies.
        paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
        done = subprocess.run(
            [sys.executable, "-S", *command], cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths}, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    (tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, runs())))
    shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    run(
        "-m", "installer", "--destdir", "root", "--prefix", "/", "--no-compile-bytecode", *(tmp_path / "dist").iterdir()
    )
    shutil.rmtree(tmp_path / "source")
    next((tmp_path / "root").rglob("py.typed")).parents[1].rename(tmp_path / "site")
    command = next((tmp_path / "root").rglob("transcript-store"))

    assert "into 10 conversations" in run(command, "import", "runs.jsonl")
    [call] = json.loads(run(command, "calls", "--limit", "1", "--json"))
    assert call["call"]["name"] in run(command, "calls", call["call"]["callId"])
    assert "of 4,000 tokens" in run(command, "window", call["conversation_id"], "--budget", "4000")
    assert "</html>" in run(command, "export", call["conversation_id"], "--format", "html")
