"""Recorded conversations and a second check of the providers' rules, read in place from ../shared."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from harness.missing import missing

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PROVIDERS = ("openai-chat", "openai-responses", "anthropic", "gemini")
UNRECORDED = "gemini-interactions"
"""There are no recordings of it, and no second check of its rules."""
APIS = (*PROVIDERS, UNRECORDED)


def shared_path(name: str) -> Path:
    path = SHARED / name
    if not path.exists():
        missing(f"../shared/{name}")
    return path


def lines(name: str) -> list[Any]:
    """The records of a JSON Lines file, fresh each time, so that no test sees another's changes."""
    with shared_path(name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


@functools.cache
def _rules() -> Any:
    spec = importlib.util.spec_from_file_location("provider_rules", shared_path("provider_rules.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def shared_violations(format: str, request: dict[str, Any]) -> list[Any]:
    """Why the provider would refuse ``request``. Gemini is judged as its strictest models judge."""
    return list(_rules().violations(format, {"model": "gemini-3-pro", **request}, strict=True))
