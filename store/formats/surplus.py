"""What goes on the wire beyond a message's typed fields, which are all that its stored estimate counts."""

from typing import Any

from store.formats.arguments import write_arguments
from store.formats.extras import RESPONSE_ONLY, Json, note
from store.formats.rules import Rules
from store.model.json import dumps
from store.model.message import Message
from store.model.parts import CIPHERTEXT, Citation, FileData, Part, Reasoning, ToolCall, flattened
from store.tokens import text_tokens

_BOOKKEEPING = 400
"""In characters. Ids, statuses and cache marks are this small, and the model is not shown them."""
_SIGNATURE = 20_000
"""In characters. Providers do not count a signature, so we count one only if it is longer than any real one."""
_MOST_CHARACTERS_A_TOKEN = 6


def surplus_tokens(message: Message, rules: Rules) -> int:
    """The tokens that a sent message costs beyond its estimate. If this is not 0, it cannot take the direct path."""
    if rules.takes_everything:
        return 0
    tokens = _bulk([message.name, _keys(message.extra, rules)]) if message.name or message.extra else 0
    for part in flattened(message.content):
        if part.extra is not None:
            tokens += 0 if note(part, RESPONSE_ONLY) else _of_extra(part, rules) + rules.surcharge(part)
        if type(part) is FileData:
            tokens += _bulk(part.file_uri)
    return tokens


def _of_extra(part: Part, rules: Rules) -> int:
    keys = _keys(part.extra, rules)
    if type(part) is Reasoning:  # The estimate has counted what is encrypted.
        keys = {key: value for key, value in keys.items() if not isinstance(value, str)}
    elif type(part) is Citation:
        keys["excerpt"] = part.excerpt
    return (_bulk(keys) if keys else 0) + (_of_spelling(part) if type(part) is ToolCall else 0)


def _keys(extra: Json | None, rules: Rules) -> Json:
    """The provider's own keys, without our notes."""
    if extra is None or not rules.sends_extra:
        return {}
    return {key: value for key, value in extra.items() if key[:1] != "$" or key[:2] == "$$"}


def _of_spelling(call: ToolCall) -> int:
    if note(call, "$style") in (None, "spaced", "value") and note(call, "$spelling") is None:
        return 0
    spelled, compact = str(write_arguments(call)), dumps(call.args)
    added = len(spelled) - len(compact)
    if added <= _BOOKKEEPING // 4:
        return 0
    return max(text_tokens(spelled) - text_tokens(compact), added // _MOST_CHARACTERS_A_TOKEN)


def _bulk(value: Any) -> int:
    text = dumps(value)
    if len(text) <= _BOOKKEEPING:
        return 0
    readable = CIPHERTEXT.sub("", text)
    sealed = max(0, len(text) - len(readable) - _SIGNATURE) // _MOST_CHARACTERS_A_TOKEN
    if len(readable) <= _BOOKKEEPING:
        return sealed
    return sealed + max(text_tokens(readable), len(readable) // _MOST_CHARACTERS_A_TOKEN)
