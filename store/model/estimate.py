"""What messages cost at one provider."""

from store.model.message import Message


def message_tokens(message: Message, format: str, neutral: int | None = None) -> int:
    """``neutral`` is ``message.estimated_tokens()``, where the caller has it already."""
    return message.estimated_tokens() if neutral is None else neutral


def request_tokens(format: str) -> int:
    """What a request costs before its first message."""
    return 0


def text_scale(format: str) -> float:
    """The provider's tokens for each o200k token."""
    return 1.0
