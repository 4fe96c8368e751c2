"""Cursor's agent transcripts: Anthropic's blocks, with no ids and as a rule no results."""

import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from store.formats.registry import readable
from store.model.json import Json, field
from store.model.message import Message
from store.transfer.sources.fields import other_keys, time_of
from store.transfer.transcript import Transcript

_STAMP = re.compile(r"<timestamp>\w+, ([^<(]{1,40}) \(UTC(?:([+-])(\d\d?)(?::(\d\d))?)?\)</timestamp>")


def recognises(line: Json) -> bool:
    return "role" in line and "content" not in line and "content" in field(line, "message")


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    time = None
    for number, line in enumerate(lines):
        if not recognises(line):
            into.pass_over("lines", of_type=line.get("type"))
            continue
        [message] = readable["anthropic"].read_message({"role": line["role"], "content": line["message"]["content"]})
        stamp = time_of(line.get("timestamp")) or (
            _time_in_prompt(message.text() or "") if message.role == "user" else None
        )
        time = stamp or time
        metadata = other_keys(line, "role", "message", "timestamp") | other_keys(line["message"], "role", "content")
        # Any model can be behind it, so the message is made again without Anthropic as its origin.
        message = Message(message.role, message.content, timestamp=stamp, metadata=metadata or None)
        into.add(message, time, f"line-{number}")
    if (folder := path.absolute().parent).name == "subagents":
        into.parent = folder.parent.name
    return [into]


def _time_in_prompt(prompt: str) -> int | None:
    """The only times are those that Cursor writes into the prompts."""
    if not (match := _STAMP.search(prompt)):
        return None
    zone = f"{match[2] or '+'}{match[3] or 0:0>2}{match[4] or '00'}"
    try:
        return time_of(datetime.strptime(f"{match[1]} {zone}", "%b %d, %Y, %I:%M %p %z").timestamp())
    except ValueError:
        return None
