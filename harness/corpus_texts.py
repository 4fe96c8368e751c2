"""The corpus's texts, split into those that the token estimate is fitted on and those that measure it."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

from harness.shared import PROVIDERS, lines, shared_path

_BLOB = re.compile(r"[\w+/=-]{200}", re.ASCII)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not _BLOB.search(value):
            yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _conversations() -> Iterator[tuple[str, str, Any]]:
    for provider in PROVIDERS:
        for case in lines(f"corpus/{provider}.jsonl"):
            yield "provider recordings", case["id"], [case["request"], case["response"]]
    for name in ("tau-bench", "swe-agent"):
        for run in lines(f"corpus/runs/{name}.jsonl"):
            yield name, run["id"], run["messages"]
    for log in sorted(shared_path("corpus/runs/claude-code").glob("*.jsonl")):
        yield "Claude Code", log.stem, [line.get("message") for line in lines(f"corpus/runs/claude-code/{log.name}")]


def corpus_texts(*, held_out: bool) -> dict[str, list[str]]:
    """Distinct strings by source. A third of the conversations is for fitting; no text of theirs is held out."""
    texts: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for source, conversation_id, content in _conversations():
        texts[zlib.crc32(conversation_id.encode()) % 3 != 0].update(dict.fromkeys(_strings(content), source))
    by_source: dict[str, list[str]] = {}
    for text, source in texts[held_out].items():
        if not (held_out and text in texts[False]):
            by_source.setdefault(source, []).append(text)
    return by_source
