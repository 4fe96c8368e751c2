"""Token estimates that need no tokenizer."""

from store.tokens.text import text_tokens

__all__ = ["text_tokens"]
