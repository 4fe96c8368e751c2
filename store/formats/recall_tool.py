"""The tool with which a model reads what its window masked, shortened or cut."""

from typing import Any

from store.formats.registry import FormatName, writer

RECALL = "recall"


def recall_tool(format: FormatName, *, search: bool = False) -> dict[str, Any]:
    """The definition to put in ``tools``. Answer its calls with ``chat.recall(**call.args)``."""
    properties = {
        "ref": {"type": "string", "description": "The ref in the marker, such as m12p0."},
        "offset": {"type": "integer", "description": "The character to start from. Default 0."},
    }
    description = "Read an earlier tool output that was hidden or shortened to save space, one page at a time."
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": ["ref"]}
    if search:
        properties["query"] = {"type": "string", "description": "Words to find. With a ref, only there."}
        properties["offset"]["description"] = "Where to go on from, as the last page said. Default 0."
        description = "Search or read earlier parts of this conversation that you no longer see. Give a query or a ref."
        del schema["required"]
    return writer(format).codec.write_tool(RECALL, description, schema)
