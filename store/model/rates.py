"""What a message costs at given rates. Each format's rules have the rates of its provider."""

from collections.abc import Sequence

import msgspec

from store.model.message import MESSAGE_OVERHEAD, Message
from store.model.parts import FileData, InlineData, ToolCall, facts_of, flattened, is_text_file
from store.tokens.media import MediaRates, media_tokens


class Rates(msgspec.Struct, frozen=True):
    """How a provider counts. The defaults give ``estimated_tokens()``."""

    text: float = 1.0
    """The provider's tokens for each estimated token."""
    request: int = 0
    """What a request costs before its first message."""
    message: int = MESSAGE_OVERHEAD
    call: int = 0
    """What a call and its output cost beyond the estimate."""
    media: MediaRates = msgspec.field(default_factory=MediaRates)

    def cost(self, message: Message, tokens: int | None = None) -> int:
        """``tokens`` is ``message.estimated_tokens()``, where the caller has it already."""
        text = message.estimated_tokens() if tokens is None else tokens
        calls = files = 0
        for part in flattened(message.content):
            if type(part) is ToolCall:
                calls += 1
            elif (type(part) is FileData or type(part) is InlineData) and not is_text_file(part):
                text -= part.estimated_tokens()
                files += media_tokens(part.mime_type, facts_of(part), self.media)
        return round(max(0, text - MESSAGE_OVERHEAD) * self.text) + self.message + calls * self.call + files

    def costs_of_text(self, messages: Sequence[Message], tokens: Sequence[int]) -> list[int]:
        """The `cost` of many messages that hold no files, from their stored estimates."""
        scale, overhead, costs = self.text, self.message, list(tokens)
        if (scale, overhead) != (1, MESSAGE_OVERHEAD):
            costs = [round((count - MESSAGE_OVERHEAD) * scale) + overhead for count in tokens]
        for at, message in enumerate(messages) if self.call else ():
            if message.role == "assistant":
                costs[at] += self.call * len(message.tool_calls())
        return costs
