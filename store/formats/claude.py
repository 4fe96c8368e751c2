"""What Claude accepts and counts, whether it is reached through Anthropic, Bedrock or a framework."""

import math
import re
from functools import partial
from typing import Any

from msgspec.structs import replace

from store.formats.cache_marks import CacheMarks
from store.formats.codec import usage_of
from store.formats.content import ImageLimit, is_common_image, is_pdf
from store.formats.rules import PLAIN_NAME, Limits, Rates, Rules, edited, version_in
from store.model.json import Json
from store.model.message import Message, Usage
from store.model.parts import Citation, File, Part, Reasoning, Text, ToolCall, ToolOutput
from store.model.window import Edit, SentMessage
from store.tokens.media import MediaRates

_VERSION = r"claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?"
# A date can follow the version, so a minor version is a single digit.
_UNBOUND = re.compile(r"claude-(3|(opus|sonnet|haiku)-4|((opus|sonnet|fable|mythos)-5|mythos-5[-.]1)(?![-.]?\d(?!\d)))")
ON_ANY_PLATFORM = ImageLimit(3_750_000, 8_000)
"""Bedrock's and Vertex AI's caps on an image: 5 MB once it is base64."""


def _image_tokens(longest_side: int, most: int, width: int, height: int) -> int:
    scale = min(1, longest_side / max(width, height))
    return min(most, math.ceil(width * scale * height * scale / 750))


USUAL_RATES = Rates(1.15, request=4, message=4, call=30, media=MediaRates(partial(_image_tokens, 1568, 1600), 1_900))
_FROM_4_7 = Rates(1.4, request=4, message=4, call=20, media=MediaRates(partial(_image_tokens, 2576, 4784), 2_200))
"""Claude 4.7 brought a tokenizer that makes more tokens of the same text, and larger images."""


class ClaudeRules(Rules):
    rates = USUAL_RATES
    image_limit = ON_ANY_PLATFORM
    takes_plain = (Text, ToolCall, ToolOutput)
    binds_thinking = True
    keeps_reasoning_apart = True
    system_in_history = False
    cache_marks: CacheMarks

    def __init__(self, name: str, model: str | None = None) -> None:
        super().__init__(name, model)
        self._version = version_in(model, _VERSION)
        self.rates = _FROM_4_7 if self._version and self._version >= (4, 7) else USUAL_RATES
        self.takes_prefill = takes_prefill(model)
        first_to_count = (4, 5) if "opus" in (model or "") else (4, 6)
        self.counts_earlier_reasoning = self._version is None or self._version >= first_to_count

    def tools_cost(self, tools: list[Any], as_json: int) -> int:
        """Claude gets instructions with its tools. Other models behind the same API get none."""
        if self.model is not None and "claude" not in self.model.lower():
            return as_json
        version = self._version or (4, 5)
        return as_json + (315 if version < (4, 5) else 495 if version < (4, 7) else 400)

    def takes_text(self, text: str) -> bool:
        return bool(text) and not text.isspace()

    def takes_as_placed(self, reply: list[Message], answers: list[Message]) -> bool:
        return super().takes_as_placed(reply, answers) and all(message.role != "system" for message in answers)

    def marked(self, entries: list[Any]) -> list[int]:
        return self.cache_marks.marked(entries)

    def mark_for_cache(self, request: dict[str, Any], marked: list[int], *, by_turn: bool = False) -> int:
        return self.cache_marks.add(request, marked, by_turn=by_turn)

    def unmarked(self, entry: Any) -> Any:
        return self.cache_marks.unmarked(entry)

    def _is_thinking(self, part: Part) -> bool:
        return type(part) is Reasoning

    def _without_last_thinking(self, content: list[Part]) -> list[Part]:
        while content and self._is_thinking(content[-1]):
            content = content[:-1]
        return content

    def _well_ended(self, sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
        """No assistant turn ends with thinking, and the request does not end with the assistant's white space."""
        kept: list[SentMessage] = []  # Newest first.
        for outgoing in reversed(sent):
            if outgoing.message.role == "assistant" and not (kept and kept[-1].message.role == "assistant"):
                content = self._without_last_thinking(outgoing.message.content)
                kept += edited(outgoing, content if kept else _without_last_space(content), "mended", edits)
            else:
                kept.append(outgoing)
        return kept[::-1]


def _without_last_space(content: list[Part]) -> list[Part]:
    """Citations are written inside the text before them, so that text still ends the message."""
    for at in reversed(range(len(content))):
        part = content[at]
        if type(part) is Text and part.text[-1:].isspace():
            return [*content[:at], replace(part, text=part.text.rstrip()), *content[at + 1 :]]
        if type(part) is not Citation:
            break
    return content


def binds_thinking(model: str) -> bool:
    """Whether ``model`` refuses its own thinking once the history before that has changed."""
    return "claude" in model and not _UNBOUND.search(model)


def takes_prefill(model: str | None) -> bool:
    return (version_in(model, _VERSION) or (0, 0)) < (4, 6)


def read_usage(counts: Json, *keys: str, **details: Any) -> Usage | None:
    """``keys`` name the totals of `Usage`. Both providers leave the cached tokens out of the input's count."""
    usage = usage_of(*map(counts.get, keys), **details)
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    return replace(usage, input_tokens=usage.input_tokens + cached) if counts else None


class FrameworkRules(Rules):
    """Any provider may be behind a framework, so a window suits the strictest, which is mostly Claude."""

    binds_thinking = True
    takes_plain = (Text,)
    needs_output_names = True
    longest_id = 40
    sends_extra = False
    image_limit = ON_ANY_PLATFORM
    limits = Limits(images=100, request_bytes=20 * 10**6, images_if_large=(20, 2000))

    def takes_file(self, file: File) -> bool:
        return is_common_image(file) or is_pdf(file)

    def takes_text(self, text: str) -> bool:
        return bool(text.strip())

    def takes_id(self, call_id: str) -> bool:
        return super().takes_id(call_id) and bool(PLAIN_NAME.fullmatch(call_id))

    def mend_part(self, part: Part, role: str) -> Part | None:
        if type(part) is ToolCall:
            return part if isinstance(part.args, dict | None) and PLAIN_NAME.fullmatch(part.name) else None
        return None if type(part) is Reasoning and role != "assistant" else part

    def is_bound(self, part: Part, message: Message) -> bool:
        return type(part) is Reasoning and binds_thinking(message.model or "")
