"""Finding a model's family, and removing what one family's server wrote before it reaches another's."""

import functools
import re

from msgspec.structs import replace

from store.formats.extras import note, without
from store.formats.openai_chat.reasoning import LIST_KEYS, TEXT_KEYS
from store.model.message import Message
from store.model.parts import Part, Reasoning, ToolCall

# The first match wins, since a distilled model's name gives its teacher before its base model.
_FAMILIES = {
    "deepseek": "deepseek",
    "mistral": r"(mi[sx]|minis|magis|devs|codes|pix|vox)tral",
    "gpt-oss": "gpt-oss",
    "gpt": r"gpt-?\d|chatgpt|(^|[/:])o\d(-|$)",
    **{
        name: name for name in ("claude", "gemini", "gemma", "qwen", "llama", "glm", "kimi", "grok", "sonar", "minimax")
    },
}
_SERVERS_KEYS = (*TEXT_KEYS, *LIST_KEYS, "prefix", "extra_content", "thought_signature", "provider_specific_fields")


@functools.lru_cache(maxsize=256)
def family_of(model: str | None) -> str | None:
    """``None`` for a name that tells nothing, such as that of a deployment."""
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, model or "", re.IGNORECASE)), None)


def author_of(message: Message) -> str | None:
    """The family that wrote a reply. If it names no model, a ``prefix`` or thinking in pieces shows it is Mistral's."""
    is_mistrals = note(message, "prefix") is not None or any(note(part, "$lengths") for part in message.content)
    return family_of(message.model) or ("mistral" if is_mistrals else None)


def unnumbered(part: Part) -> Part:
    """Remove the ``index`` that collecting a stream leaves on a call.

    An index on reasoning is the server's, and stays.
    """
    return replace(part, extra=without(part.extra, "index")) if type(part) is ToolCall else part


def without_servers_own(message: Message) -> Message:
    """A reply without its reasoning and its server's own keys, so that any server takes it."""
    content: list[Part] = [
        replace(part, extra=without(part.extra, *_SERVERS_KEYS, "index")) if part.extra else part
        for part in message.content
        if type(part) is not Reasoning
    ]
    unwanted = [*_SERVERS_KEYS, *(["tool_calls"] if note(message, "tool_calls") is not None else [])]
    extra = without(message.extra, *unwanted, *(["$list"] if message.text() is None else []))
    return replace(message, content=content, extra=extra)
