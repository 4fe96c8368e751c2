"""What can be told from the OpenAI Agents SDK's items and tools."""

import hashlib
import json
import re
from typing import Any, Final

from msgspec.structs import replace

from store import Message, ToolOutput
from store.integrations._binding import needs_extra

with needs_extra("openai-agents"):
    from agents import FunctionTool, Handoff

FORMAT: Final = "openai-responses"
_SAID = ("role", "content", "summary", "call_id", "name", "arguments", "input", "action", "output")
_FAILURE = re.compile(
    r"An error occurred while running the tool\.|Tool '.*' timed out after \S+ seconds\.$"
    r"|Tool execution was not approved\.$"
)
"""How the runner words a tool's exception, timeout or rejection. Nothing else on the output tells it from a result."""


def with_failure(message: Message) -> Message:
    match message.content:
        case [ToolOutput(output=str(text)) as output] if _FAILURE.match(text):
            failed = replace(output, is_error=True, extra={**(output.extra or {}), "$failed": True})
            return replace(message, content=[failed])
    return message


def items_of(request: dict[str, Any]) -> list[Any]:
    """A conversation that was not written by a session can have instructions, or bare text as its input."""
    items = request["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return [{"role": "system", "content": request["instructions"]}, *items] if "instructions" in request else items


def identity(item: Any) -> object:
    """What stays the same when the runner tidies an item."""
    if not isinstance(item, dict):
        return None
    kind = item.get("type", "message")
    if kind == "message" and item.get("role") != "assistant":
        return kind, item.get("content")
    return kind, item.get("call_id")


def open_calls(items: list[Any]) -> set[str]:
    answered = {item.get("call_id") for item in items if str(item.get("type")).endswith("_output")}
    return {item["call_id"] for item in items if item.get("call_id") and item["call_id"] not in answered}


def digest(items: list[Any]) -> str:
    return hashlib.sha256(json.dumps(substance(items), sort_keys=True, default=str).encode()).hexdigest()


def substance(items: list[Any]) -> list[object]:
    """All that the items say, less the calls that a crash left open and their reasoning, which the runner drops."""
    unanswered = open_calls(items)
    kept: list[object] = []
    is_open = False
    for item in reversed(items):
        kind = item.get("type", "message")
        if kind != "reasoning":
            is_open = item.get("call_id") in unanswered
        if not is_open:
            kept.append([kind, kind == "reasoning" and item.get("id"), *map(item.get, _SAID)])
    return kept


def definition(tool: Any) -> Any:
    if isinstance(tool, FunctionTool):
        return {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.params_json_schema,
        }
    if isinstance(tool, Handoff):
        return {"name": tool.tool_name, "description": tool.tool_description, "parameters": tool.input_json_schema}
    return {"name": getattr(tool, "name", ""), "description": getattr(tool, "handoff_description", None)}
