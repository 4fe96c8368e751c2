"""A stored conversation as the writers are given it: a page at a time, so that its length costs no memory."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from store.formats.extras import Json, field, objects
from store.model.message import Message
from store.model.results import ConversationInfo, Entry
from store.model.steps import Place

_SCHEMA_KEYS = (
    "parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema",
)  # fmt: skip


class Call(msgspec.Struct, frozen=True):
    status: str
    output: Place | None


class Page(msgspec.Struct, frozen=True):
    """Messages of the current path. A reply is never split between pages, nor a call from its output."""

    entries: list[Entry]
    calls: dict[Place, Call]


class Source(msgspec.Struct, frozen=True):
    info: ConversationInfo
    pages: Iterator[Page]
    system: list[Message] | None
    """The system prompt of the newest recorded window. It stood in the place of the leading system messages."""
    tools: list[Any]
    """The definitions of that window, or else those of the file that the conversation was imported from."""
    children: Callable[[], list["Source"]]


def as_functions(tools: list[Any]) -> list[Json]:
    """Definitions in any format's spelling, in OpenAI's. The tools that a provider runs are left out."""
    functions = []
    for tool in objects(tools):
        declared = objects(tool.get("functionDeclarations") or tool.get("function_declarations"))
        for one in declared or [field(tool, "function") or field(tool, "toolSpec") or tool]:
            schema = next((field(one, key) for key in _SCHEMA_KEYS if key in one), None)
            if isinstance(one.get("name"), str) and (schema is not None or one.get("type", "function") == "function"):
                function = {key: one[key] for key in ("name", "description", "strict") if one.get(key) is not None}
                schema = field(schema, "json") if "toolSpec" in tool else schema
                function["parameters"] = schema or {"type": "object", "properties": {}}
                functions.append({"type": "function", "function": function})
    return functions
