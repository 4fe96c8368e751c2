"""No test can hang the suite. Each case runs pytest under the project's own settings, with shorter limits."""

import subprocess
import sys

import pytest

from harness.shared import ROOT

pytestmark = pytest.mark.slow

HANGING = """
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

@pytest.fixture
def stuck_setup():
    Event().wait()

@pytest.fixture
def stuck_teardown():
    yield
    Event().wait()

def test_setup(stuck_setup):
    pass

def test_thread():
    with ThreadPoolExecutor() as threads:
        threads.submit(Event().wait).result()

def test_teardown_after_a_failure(stuck_teardown):
    assert False
"""


@pytest.mark.parametrize(
    ("name", "options", "report"),
    [
        ("test_setup", [], "Failed: Timeout"),
        ("test_thread", ["-n", "1", "--dist", "loadfile", "--max-worker-restart", "0"], "crashed while running"),
        ("test_teardown_after_a_failure", [], "in stuck_teardown"),
    ],
)
def test_a_test_that_hangs_fails_and_is_named(tmp_path, name, options, report):
    (path := tmp_path / "test_hanging.py").write_text(HANGING)
    settings = ["-c", "pyproject.toml", "-p", "tests.conftest", "-o", "timeout=1", "-o", "faulthandler_timeout=5"]
    command = [sys.executable, "-m", "pytest", f"{path}::{name}", "-m", "not slow", *settings, *options]

    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)

    assert run.returncode == 1 and report in run.stdout + run.stderr
