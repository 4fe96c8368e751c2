"""iFlow's logs. They look like Claude Code's, but their links do not mean branches, and a call can be logged twice."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from store.files.reader import other_keys, time_of
from store.files.transcript import Transcript
from store.formats.claude_code import is_message
from store.formats.extras import Json, field, objects, text_or_none
from store.formats.registry import readable
from store.model.json import as_text
from store.model.message import Message, Usage
from store.model.parts import Part, ToolCall, ToolOutput


def recognises(line: Json) -> bool:
    is_its_reply = str(field(line, "message").get("id")).startswith("response-")
    return "parentUuid" in line and (
        is_its_reply or "toolName" in field(line, "toolUseResult") or _is_its_session(line)
    )


def _is_its_session(line: Json) -> bool:
    """iFlow's session ids are ``session-`` and a UUID, whereas Claude Code's are bare UUIDs."""
    session = str(line.get("sessionId"))
    return session.startswith("session-") and len(session) == len("session-") + 36


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    seen: set[str] = set()
    calls: list[ToolCall] = []
    for number, line in enumerate(lines):
        uuid = str(line.get("uuid") or f"line-{number}")
        if not is_message(line) or line.get("isSidechain") or uuid in seen:
            why = "repeated lines" if uuid in seen else "sub-agents' lines" if is_message(line) else None
            into.pass_over(why or "lines", None if why else line.get("type"))
            continue
        seen.add(uuid)
        if not into.nodes:
            into.id = text_or_none(line.get("sessionId")) or into.id
            into.metadata = other_keys({key: line.get(key) for key in ("cwd", "gitBranch", "version")})
        message = _message(line)
        parts = [part for part in message.content if part not in calls]
        into.passed_over.update("repeated calls" for _ in range(len(message.content) - len(parts)))
        calls = message.tool_calls() or calls
        last = into.nodes[-1] if into.nodes else None
        if last and last.message.role == message.role == "assistant":
            usage = message.usage or last.message.usage
            last.message = replace(last.message, content=last.message.content + parts, usage=usage)
        elif parts:
            into.add(replace(message, content=parts), key=uuid)
    return [into]


def _message(line: Json) -> Message:
    anthropic, native = readable["anthropic"], line["message"]
    if line["type"] == "assistant":
        [message] = anthropic.read_response(native)
    else:
        [message] = anthropic.read_message({"role": "user", "content": native.get("content")})
    status = field(line, "toolUseResult").get("status")
    return replace(
        message,
        content=[_unwrapped(part, status) for part in message.content],
        timestamp=time_of(line.get("timestamp")),
        usage=None if message.usage == Usage() else message.usage,
    )


def _unwrapped(part: Part, status: Any) -> Part:
    """iFlow logs Gemini CLI's whole record of a result. Keep only the response in it, which is what the model saw."""
    if not isinstance(part, ToolOutput):
        return part
    failed = True if status in ("error", "cancelled") else part.is_error
    held = part.output.get("responseParts") if isinstance(part.output, dict) else None
    responses = [field(field(one, "functionResponse"), "response") for one in objects([held]) or objects(held)]
    if len(responses) == 1 and responses[0].keys() in ({"output"}, {"error"}):
        [(key, value)] = responses[0].items()
        return ToolOutput(part.name, as_text(value), key == "error" or failed, part.call_id)
    if isinstance(part.output, dict):
        return ToolOutput(part.name, as_text(held or part.output), failed, part.call_id)
    return replace(part, is_error=failed)
