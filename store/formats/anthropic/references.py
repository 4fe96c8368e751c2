"""Blocks that name something else: a tool that Anthropic ran, or one of the request's tools."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from store.formats.extras import Json, field, objects
from store.formats.rules import NO_LINKS, Links
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import AnyPart, Part, ToolOutput, any_type, flattened, output_parts
from store.model.window import SentMessage

_NONE_LEFT = "[The tools that were found here are no longer available.]"


def links_of(part: Part) -> Links:
    """A server tool's result needs its use, and a call that code made needs the block with that code."""
    block = part.value if type(part) is AnyPart and type(part.value) is dict else part.extra
    if not block:
        return NO_LINKS
    kind, caller = any_type(part), field(block, "caller").get("tool_id")
    needs = () if caller is None else (str(caller),)
    if kind.endswith("_tool_result"):
        return Links(None, (*needs, str(block.get("tool_use_id"))))
    return Links(str(block.get("id")) if kind.endswith("_tool_use") else None, needs)


def _blocks(sent: list[SentMessage]) -> Iterator[Json]:
    """The blocks that can refer to a tool or define one."""
    for one in sent:
        for part in flattened(one.message.content):
            if type(part) is AnyPart and any_type(part):
                yield part.value
                yield from objects(part.value.get("tool_changes"))
                yield from objects(field(part.value, "content").get("tool_references"))


def _tool_named(block: Json) -> str | None:
    if block.get("type") == "tool_reference":
        return str(block.get("tool_name"))
    tool = field(block, "tool")
    return str(tool.get("name")) if tool.get("type") == "tool_reference" else None


def tools_named(sent: list[SentMessage]) -> set[str]:
    return {name for block in _blocks(sent) if (name := _tool_named(block)) is not None}


def tools_changed(message: Message) -> Iterator[str]:
    """A name for each tool that the message offers or withdraws, and another for each that it defines."""
    for part in message.content:
        if type(part) is AnyPart and any_type(part) in ("tool_addition", "tool_removal"):
            tool = field(part.value, "tool")
            named = field(tool, "definition") or tool
            name = dumps([named.get(key) for key in ("name", "server_name", "mcp_server_name")])
            yield from [f"tool {name}"] if named is tool else [f"tool {name}", f"definition {name}"]


def tools_gone(sent: list[SentMessage], tools: list[Any]) -> set[str]:
    """The tools that the messages name and that are no longer defined.

    This is empty if the window has no tools, or has a toolset, since a toolset does not list its members.
    """
    if not tools or not (named := tools_named(sent)):
        return set()
    defined = [*objects(tools), *filter(None, (field(field(block, "tool"), "definition") for block in _blocks(sent)))]
    return named - {str(tool["name"]) for tool in defined} if all("name" in tool for tool in defined) else set()


def without_references(part: Part, gone: set[str]) -> Part | None:
    if type(part) is ToolOutput and (held := output_parts(part)):
        kept = [inner for inner in held if without_references(inner, gone) is not None]
        return part if len(kept) == len(held) else replace(part, output=kept or _NONE_LEFT)
    if type(part) is not AnyPart or not any_type(part):
        return part
    if _tool_named(part.value) in gone:
        return None
    value = _less(part.value, "tool_changes", gone)
    if content := field(value, "content"):
        value = {**value, "content": _less(content, "tool_references", gone)}
    return part if value == part.value else replace(part, value=value)


def _less(holder: Json, key: str, gone: set[str]) -> Json:
    blocks = objects(holder.get(key))
    return {**holder, key: [block for block in blocks if _tool_named(block) not in gone]} if blocks else holder
