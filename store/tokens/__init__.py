"""Token estimates that need no tokenizer."""


def text_tokens(text: str) -> int:
    return (len(text) + 3) // 4


def media_tokens(mime_type: str | None, data: bytes | None, format: str = "anda") -> int:
    return 800
