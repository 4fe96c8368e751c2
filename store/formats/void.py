"""Which calls must not be run, because their reply was refused, cut off or interrupted."""

from collections.abc import Collection, Sequence

from store.formats.extras import note
from store.formats.registry import writable
from store.model.message import Message
from store.model.parts import ToolCall
from store.model.steps import Place, Row

# One list serves every format, since a framework or a compatible server passes on the word of the provider behind it.
_BROKEN_OFF = frozenset({
    "interrupted", "cancelled", "error", "failed", "incomplete", "server_timeout", "insufficient_system_resource",
    "length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded",
    "refusal", "content_filter", "content_filtered", "guardrail_intervened", "safety", "recitation", "blocklist",
    "prohibited_content", "spii", "image_safety", "malformed_function_call", "unexpected_tool_call",
    "too_many_tool_calls", "malformed_tool_use", "malformed_model_output", "schema_enforcement_failed",
})  # fmt: skip


def withdrawn(message: Message) -> Collection[int]:
    """The indexes of the parts that the message's own provider has taken back."""
    origin = writable.get(message.origin or "") if message.role == "assistant" else None
    return origin.rules.withdrawn(message) if origin else ()


def void_calls(rows: Sequence[Row]) -> set[Place]:
    """The places of the calls that must not be run.

    A reply can be several messages, of which only the last has the stop reason. A call can also be marked incomplete.
    """
    replies = [row for row in rows if row.message.role == "assistant" and row.reply is not None]
    broken_off = {row.reply for row in replies if (row.message.stop_reason or "").lower() in _BROKEN_OFF}
    return {
        (row.position, index)
        for row in replies
        for taken_back in [withdrawn(row.message)]
        for index, part in enumerate(row.message.content)
        if type(part) is ToolCall
        and (row.reply in broken_off or index in taken_back or note(part, "status") == "incomplete")
    }
