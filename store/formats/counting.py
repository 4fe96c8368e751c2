"""Hidden costs that several providers share."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from store.model.message import Message
from store.model.parts import Reasoning, ToolOutput
from store.model.rates import Rates
from store.model.window import SentMessage
from store.tokens import text_tokens

_NOT_SHOWN = frozenset({"additionalProperties", "required", "strict", "title", "$schema"})


def as_signatures(tools: list[Any]) -> int:
    """The tokens of definitions that the model is shown as function signatures, without JSON Schema's keywords."""
    return text_tokens(" ".join(_shown(tools)))


def _shown(value: Any, has_names: bool = False) -> Iterator[str]:
    if isinstance(value, list):
        for one in value:
            yield from _shown(one)
    elif not isinstance(value, dict):
        yield str(value)
    else:
        for key, one in value.items():
            if has_names:
                yield f"\n{key}:"
            if has_names or key not in _NOT_SHOWN:
                yield from _shown(one, not has_names and key in ("properties", "$defs"))


def _current_turn(sent: list[SentMessage]) -> int:
    """The index of the first message after the user last spoke."""
    return len(sent) - len(list(takewhile(lambda one: not _is_spoken(one.message), reversed(sent))))


def _is_spoken(message: Message) -> bool:
    return message.role == "user" and not any(type(part) is ToolOutput for part in message.content)


def earlier_reasoning(sent: list[SentMessage], rates: Rates) -> int:
    """What the reasoning of earlier turns adds to the estimate."""
    replies = (one.message.content for one in sent[: _current_turn(sent)] if one.message.role == "assistant")
    thoughts = [part for content in replies for part in content if type(part) is Reasoning]
    return int(sum(part.estimated_tokens() for part in thoughts) * rates.text)
