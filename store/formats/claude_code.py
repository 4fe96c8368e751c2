"""Claude Code's session logs, read only. Their messages are Anthropic's, and go back to Anthropic as they came."""

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.anthropic.codec import AnthropicCodec
from store.formats.codec import Codec
from store.formats.extras import Json, field, objects, text_or_none
from store.model.message import Message


class ClaudeCodeCodec(Codec):
    def read(self, data: Any) -> list[Message]:
        records = objects([data] if isinstance(data, dict) else data)
        if data and not any("type" in record for record in records):
            raise InvalidMessage("A claude-code log is a list of records, each with a type. Check the format named.")
        # A reply is spread over lines that share its id.
        groups: dict[object, list[Json]] = {}
        for number, line in enumerate(_current_branch(list(map(_with_queued_prompt, records)))):
            groups.setdefault(_reply_id(line) or number, []).append(line)
        return [_message(lines) for lines in groups.values()]


def _with_queued_prompt(line: Json) -> Json:
    """What the user typed while the agent worked is logged as an attachment, although the model was shown it."""
    queued = field(line, "attachment")
    is_typed = queued.get("type") == "queued_command" and queued.get("commandMode") in (None, "prompt")
    if not is_typed or not isinstance(queued.get("prompt"), (str, list)):
        return line
    return {**line, "type": "user", "message": {"content": queued["prompt"]}}


def _is_message(line: Json) -> bool:
    return line.get("type") in ("user", "assistant") and bool(field(line, "message"))


def _reply_id(line: Json) -> str | None:
    return text_or_none(field(line, "message").get("id")) if line.get("type") == "assistant" else None


def _ids(line: Json, kind: str, key: str) -> set[str]:
    return {str(block.get(key)) for block in objects(line["message"].get("content")) if block.get("type") == kind}


def _current_branch(records: list[Json]) -> list[Json]:
    """The messages that lead to the last one. What the user went back on is left behind."""
    lines = [line for line in records if "uuid" in line or _is_message(line)]
    if any(_is_message(line) and not line.get("isSidechain") for line in lines):
        lines = [line for line in lines if not line.get("isSidechain")]
    first: dict[str, int] = {}
    for number, line in enumerate(lines):
        first.setdefault(str(line.get("uuid") or number), number)
    lines = [lines[number] for number in first.values()]  # A resumed session repeats lines.
    numbers = {uuid: number for number, uuid in enumerate(first)}
    chain: set[int] = set()
    at = max((number for number, line in enumerate(lines) if _is_message(line)), default=-1)
    while at >= 0 and at not in chain:
        chain.add(at)
        # A compaction names its parent otherwise. Where a link is broken, the line before is the best guess.
        at = numbers.get(str(lines[at].get("parentUuid") or lines[at].get("logicalParentUuid")), at - 1)
    messages = {number: line for number, line in enumerate(lines) if _is_message(line)}
    # A queued prompt that has no uuid belongs to the branch of the line before it.
    for number, line in messages.items():
        if "attachment" in line and "uuid" not in line and number - 1 in chain:
            chain.add(number)
    # Parallel calls branch: each result hangs from its own call's line.
    replies = {_reply_id(line) for number, line in messages.items() if number in chain} - {None}
    chain |= {number for number, line in messages.items() if _reply_id(line) in replies}
    taken = [line for number, line in messages.items() if number in chain]
    waiting = {id for line in taken for id in _ids(line, "tool_use", "id")}
    waiting -= {id for line in taken for id in _ids(line, "tool_result", "tool_use_id")}
    return [
        line
        for number, line in messages.items()
        if number in chain or waiting & _ids(line, "tool_result", "tool_use_id")
    ]


def _message(lines: list[Json]) -> Message:
    anthropic, last = AnthropicCodec("anthropic"), lines[-1]["message"]
    if lines[0]["type"] == "user":
        [message] = anthropic.read({"role": "user", "content": last.get("content")})
    else:
        contents = [line["message"].get("content") for line in lines]
        blocks = [[{"type": "text", "text": one}] if isinstance(one, str) else objects(one) for one in contents]
        [message] = anthropic.read_response({**last, "content": [block for some in blocks for block in some]})
    try:
        return replace(
            message, timestamp=max(0, round(datetime.fromisoformat(lines[0]["timestamp"]).timestamp() * 1000))
        )
    except (KeyError, TypeError, ValueError):
        return message
