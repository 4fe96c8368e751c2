"""A conversation as one example of OpenAI's fine-tuning JSON Lines, which most trainers read too."""

from collections.abc import Iterator

from msgspec.structs import replace

from store.files.writing.output import Items, Write, closing, opening
from store.files.writing.source import Source, as_functions
from store.formats.extras import Json, is_compaction
from store.model.message import Message
from store.window.fit import fit

_KEYS = ("role", "name", "content", "tool_calls", "tool_call_id", "function_call", "weight")
"""OpenAI refuses a file whose messages have any other key."""


def write(source: Source, out: Write) -> int:
    """An example ends with the assistant's message, so a conversation with none gives no example."""
    items, held = Items(out), []
    for message in _messages(source):
        held.append({key: value for key, value in message.items() if key in _KEYS})
        if message["role"] == "assistant":
            out(b"" if items.count else opening({}, "messages"))
            for one in held:
                items.add(one)
            held.clear()
    if not items.count:
        return 0
    tools = as_functions(source.tools)
    out(closing({"tools": tools} if tools else {}) + b"\n")
    return 1


def _messages(source: Source) -> Iterator[Json]:
    """The messages as a window sends them, so that every call is followed by an output."""
    system = source.system
    for page in source.pages:
        messages = [_without_compaction(entry.message) for entry in page.entries]
        yield from fit(messages, None, format="openai-chat", system=system).request["messages"]
        system = None


def _without_compaction(message: Message) -> Message:
    """Remove a compaction, since it would make the window leave out the messages before it."""
    return replace(message, content=[part for part in message.content if not is_compaction(part)])
