"""The tool with which a model reads an output that its window masked, shortened or cut."""

from typing import Any

from store.formats.registry import FormatName, writer
from store.model.parts import ToolOutput, output_text
from store.model.values import strict
from store.tokens import text_tokens

PAGE_CHARACTERS = 4_000
PAGE_TOKENS = 800
"""Small enough that a window of 2,000 tokens does not have to shorten the page in its turn."""


def recall_tool(format: FormatName) -> dict[str, Any]:
    """The definition to put in ``tools``. Answer its calls with ``chat.recall(**call.args)``."""
    schema = {
        "type": "object",
        "properties": {
            "ref": {"type": "string", "description": "The ref in the marker, such as m12p0."},
            "offset": {"type": "integer", "description": "The character to start from. Default 0."},
        },
        "required": ["ref"],
    }
    description = "Read an earlier tool output that was hidden or shortened to save space, one page at a time."
    return writer(format).codec.write_tool("recall", description, schema)


def recall_page(output: ToolOutput, ref: str, offset: int) -> str:
    text = output_text(output)
    if offset and offset >= len(text):
        return f"[The output has only {len(text):,} characters.]"
    page = text[offset : offset + PAGE_CHARACTERS]
    if (tokens := text_tokens(page)) > PAGE_TOKENS:
        page = page[: len(page) * PAGE_TOKENS // tokens]
    stop = offset + len(page)
    if stop < len(text):
        page += f'\n[{len(text) - stop:,} more characters; recall(ref="{ref}", offset={stop}) reads on.]'
    sendable: str = strict(page)
    return sendable
