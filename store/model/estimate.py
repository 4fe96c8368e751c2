"""What messages cost at one provider. ``benchmarks/tokens.py`` holds these rates to the providers' own counts."""

from typing import NamedTuple

from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import FileData, InlineData, Text, ToolCall, flattened, is_text_file
from store.tokens.media import media_tokens


class _Rates(NamedTuple):
    scale: float
    """The provider's tokens for each o200k token."""
    request: int
    message: int
    call: int
    """What a call and its output cost beyond the neutral estimate."""


_RATES = {
    "openai-chat": _Rates(1.0, 3, 4, 0),
    "openai-responses": _Rates(1.0, 3, 4, 0),
    "anthropic": _Rates(1.15, 4, 4, 30),
    "gemini": _Rates(1.12, 0, 1, 0),
}


def message_tokens(message: Message, format: str, neutral: int | None = None) -> int:
    """``neutral`` is ``message.estimated_tokens()``, where the caller has it already."""
    if neutral is None:
        neutral = message.estimated_tokens()
    rates = _RATES.get(format)
    if rates is None:
        return neutral
    text, unscaled = neutral - MESSAGE_OVERHEAD, rates.message
    for part in flattened(message.content):
        if type(part) is Text:
            continue
        if type(part) is ToolCall:
            unscaled += rates.call
        elif isinstance(part, (FileData, InlineData)) and not is_text_file(part):
            data = part.data if isinstance(part, InlineData) else None
            text -= media_tokens(part.mime_type, data)
            unscaled += media_tokens(part.mime_type, data, format)
    return round(max(0, text) * rates.scale) + unscaled


def request_tokens(format: str) -> int:
    """What a request costs before its first message."""
    return _RATES[format].request if format in _RATES else 0


def text_scale(format: str) -> float:
    return _RATES[format].scale if format in _RATES else 1.0
