"""Every history in the corpus, as the JSON that a provider or a tool wrote."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.shared import PROVIDERS, lines, shared_path


class History(NamedTuple):
    id: str
    source: str
    format: str
    bodies: list[Any]
    """What ``formats.read`` takes, in order: a request and its response, or the messages of a run."""


def histories() -> Iterator[History]:
    for source in (*PROVIDERS, "compatible"):
        for case in lines(f"corpus/{source}.jsonl"):
            bodies = [body for body in (case["request"], case["response"]) if body]
            yield History(f"{source}/{case['id']}", source, case.get("format", source), bodies)
    for case in lines("cases.jsonl"):
        yield History(f"cases/{case['id']}", "cases", case["format"], [case["request"]])
    for source in ("swe-agent", "tau-bench"):
        for run in lines(f"corpus/runs/{source}.jsonl"):
            yield History(f"{source}/{run['id']}", source, "openai-chat", [run["messages"]])
    for path in sorted(shared_path("corpus/runs/claude-code").glob("*.jsonl")):
        records = lines(f"corpus/runs/claude-code/{path.name}")
        yield History(f"claude-code/{path.stem}", "claude-code", "claude-code", [records])
