"""Token estimates that need no tokenizer."""

from store.tokens.media import media_tokens
from store.tokens.text import text_tokens

__all__ = ["media_tokens", "text_tokens"]
