"""Bedrock's rules on a request as a whole."""

from itertools import pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from store.formats.bedrock.attachments import with_files_in_order
from store.formats.bedrock.models import maker_of
from store.formats.bedrock.points import with_newest_points
from store.formats.extras import JOINS_PREVIOUS, is_signed, note
from store.model.parts import FileData, InlineData, Part, Reasoning, Text, ToolOutput
from store.model.window import Edit, SentMessage, opener

_ONE_SIDE = {("assistant", "assistant"), *((one, other) for one in ("user", "tool") for other in ("user", "tool"))}


def in_sequence(
    sent: list[SentMessage], name: str, maker: str | None, tools: list[Any], edits: list[Edit]
) -> list[SentMessage]:
    """``name`` is the format's, and ``maker`` is that of the model that the request is for."""
    prompt = list(takewhile(lambda one: one.message.role == "system" and not note(one.message, "$role"), sent))
    body = sent[len(prompt) :]
    parts = [part for one in body for part in one.message.content if type(part) is not Text]
    if maker and Reasoning in map(type, parts):
        body = [_with_reasoning_for(maker, one, edits) for one in body]
    body = _joined(_trimmed(body, edits), name, edits)
    if any(map(_may_hold_files, parts)):
        body = with_files_in_order(body, edits)
    first = body[0].message if body else None
    # Claude lets the assistant begin, and Nova and Llama do not. With no model named, Bedrock's own log is trusted.
    may_begin = first is not None and (maker == "anthropic" if maker else first.origin == name)
    if sent and (first is None or first.role == "system" or (first.role == "assistant" and not may_begin)):
        body = [opener(edits), *body]
    return with_newest_points(prompt + body, tools, edits)


def _may_hold_files(part: Part) -> bool:
    return type(part) in (FileData, InlineData) or (type(part) is ToolOutput and type(part.output) is list)


def _with_reasoning_for(maker: str, one: SentMessage, edits: list[Edit]) -> SentMessage:
    """Claude refuses reasoning that it did not sign, and the other models refuse Claude's."""
    author = maker_of(one.message.model)

    def is_taken(part: Part) -> bool:
        if maker == "anthropic":
            return is_signed(part) and author in (None, maker)
        return author == maker if author else not note(part, "signature")

    content = [part for part in one.message.content if type(part) is not Reasoning or is_taken(part)]
    if len(content) == len(one.message.content):
        return one
    edits.append(Edit("dropped", one.position))
    return one.holding(content)


def _trimmed(body: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """Claude refuses a request that ends with the assistant's white space."""
    match body[-1].message.content if body and body[-1].message.role == "assistant" else []:
        case [*earlier, Text() as last] if last.text[-1:].isspace():
            edits.append(Edit("mended", body[-1].position))
            return [*body[:-1], body[-1].holding([*earlier, replace(last, text=last.text.rstrip())])]
    return body


def _joined(body: list[SentMessage], name: str, edits: list[Edit]) -> list[SentMessage]:
    """Bedrock has refused neighbours of one role in the past, and every model takes them as one message."""
    joined = list(body)
    for at, pair in enumerate(pairwise([one.message.role for one in body]), 1):
        if pair in _ONE_SIDE and not note(body[at].message, JOINS_PREVIOUS):
            one = body[at]
            extra = {**(one.message.extra or {}), JOINS_PREVIOUS: True}
            joined[at] = replace(one, message=replace(one.message, extra=extra))
            edits += [Edit("joined", one.position)] if one.message.origin == name else []
    return joined
