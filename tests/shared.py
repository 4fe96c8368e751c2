"""Recorded conversations and the providers' rules, read in place from ../shared."""

import functools
import importlib.util
import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PROVIDERS = ("openai-chat", "openai-responses", "anthropic", "gemini")


def missing(what):
    """Skip a test for want of ``what``. Under CI nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and under CI every test must run")
    pytest.skip(f"{what} is missing")


def shared_path(name):
    path = SHARED / name
    if not path.exists():
        missing(f"../shared/{name}")
    return path


def lines(name):
    """The records of a JSON Lines file, fresh each time, so that no test sees another's changes."""
    with shared_path(name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


@functools.cache
def _rules():
    spec = importlib.util.spec_from_file_location("provider_rules", shared_path("provider_rules.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def violations(format, request):
    """Why the provider would refuse ``request``. Gemini is judged as its strictest models judge."""
    return _rules().violations(format, {"model": "gemini-3-pro", **request}, strict=True)
