"""The tokens that a request costs beyond its messages' estimates, which count only their typed fields."""

import re
from collections.abc import Iterator
from typing import Any

from store.formats.content import write_arguments
from store.formats.extras import RESPONSE_ONLY, note
from store.formats.rules import Rules
from store.model.json import Json, dumps
from store.model.message import Message
from store.model.parts import CIPHERTEXT, Citation, FileData, Part, Reasoning, ToolCall, flattened
from store.tokens import text_tokens

_NOT_SHOWN = frozenset({"additionalProperties", "required", "strict", "title", "$schema"})


def version_in(model: str | None, pattern: str) -> tuple[int, int] | None:
    """The major and the minor version in a model's name, which are the two groups of ``pattern``."""
    version = re.search(pattern, model or "")
    return (int(version[1]), int(version[2] or 0)) if version else None


def as_signatures(tools: list[Any]) -> int:
    """The tokens of definitions that the model is shown as function signatures, without JSON Schema's keywords."""
    return text_tokens(" ".join(_shown(tools)))


def _shown(value: Any, *, keys_are_names: bool = False) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _shown(item)
    elif not isinstance(value, dict):
        yield str(value)
    else:
        for key, item in value.items():
            if keys_are_names:
                yield f"\n{key}:"
            if keys_are_names or key not in _NOT_SHOWN:
                yield from _shown(item, keys_are_names=not keys_are_names and key in ("properties", "$defs"))


_BOOKKEEPING = 400
"""In characters. Ids, statuses and cache marks are this small, and the model is not shown them."""
_SIGNATURE = 20_000
"""In characters. Providers do not count a signature, so we count one only if it is longer than any real one."""
_MOST_CHARACTERS_A_TOKEN = 6


def surplus_tokens(message: Message, rules: Rules) -> int:
    """The tokens that a sent message costs beyond its estimate. If this is not 0, it cannot take the direct path."""
    if rules.takes_everything:
        return 0
    tokens = 0
    if message.name or message.extra:
        tokens += _tokens_if_large([message.name, _providers_keys(message.extra, rules)])
    for part in flattened(message.content):
        if part.extra is not None:
            tokens += 0 if note(part, RESPONSE_ONLY) else _extra_tokens(part, rules) + rules.surcharge(part)
        if type(part) is FileData:
            tokens += _tokens_if_large(part.file_uri)
    return tokens


def _extra_tokens(part: Part, rules: Rules) -> int:
    keys = _providers_keys(part.extra, rules)
    if type(part) is Reasoning:  # The estimate has counted what is encrypted.
        keys = {key: value for key, value in keys.items() if not isinstance(value, str)}
    elif type(part) is Citation:
        keys["excerpt"] = part.excerpt
    return (_tokens_if_large(keys) if keys else 0) + (_spelling_tokens(part) if type(part) is ToolCall else 0)


def _providers_keys(extra: Json | None, rules: Rules) -> Json:
    """The provider's own keys, without our notes."""
    if extra is None or not rules.sends_extra:
        return {}
    return {key: value for key, value in extra.items() if key[:1] != "$" or key[:2] == "$$"}


def _spelling_tokens(call: ToolCall) -> int:
    if note(call, "$style") in (None, "spaced", "value") and note(call, "$spelling") is None:
        return 0
    spelled, compact = str(write_arguments(call)), dumps(call.args)
    added = len(spelled) - len(compact)
    if added <= _BOOKKEEPING // 4:
        return 0
    return max(text_tokens(spelled) - text_tokens(compact), added // _MOST_CHARACTERS_A_TOKEN)


def _tokens_if_large(value: Any) -> int:
    text = dumps(value)
    if len(text) <= _BOOKKEEPING:
        return 0
    readable = CIPHERTEXT.sub("", text)
    sealed = max(0, len(text) - len(readable) - _SIGNATURE) // _MOST_CHARACTERS_A_TOKEN
    if len(readable) <= _BOOKKEEPING:
        return sealed
    return sealed + max(text_tokens(readable), len(readable) // _MOST_CHARACTERS_A_TOKEN)
