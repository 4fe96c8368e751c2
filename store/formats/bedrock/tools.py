"""Bedrock refuses a history that has tool blocks unless the request defines some tool."""

from typing import Any

from store.formats.codec import merged
from store.formats.extras import Json, field, objects
from store.model.window import SentMessage

_GONE = "No longer available. Do not call it."


def stand_ins(sent: list[SentMessage]) -> list[Json]:
    """A definition for each tool that the history calls."""
    names = sorted({call.name for one in sent for call in one.message.tool_calls()})
    return [definition(name, _GONE, {"type": "object", "properties": {}}) for name in names]


def definition(name: str, description: str, schema: Json) -> Json:
    return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": schema}}}


def joined_config(ours: Json, given: Any) -> Json:
    """The caller's ``toolConfig`` can add a ``toolChoice``, or have real tools in place of the stand-ins."""
    given = dict(given or {})
    stands_in = any(field(tool, "toolSpec").get("description") == _GONE for tool in objects(ours.get("tools")))
    return given if stands_in and given.get("tools") else merged(ours, given)
