"""Anthropic's rules on a request as a whole."""

from collections.abc import Callable
from itertools import groupby, islice
from typing import Any

from msgspec.structs import replace

from store.formats.anthropic.marks import within_mark_limits
from store.formats.anthropic.references import tools_gone, without_references
from store.formats.anthropic.system_messages import is_directive, with_system_in_place
from store.formats.crossing import with_reasoning_apart
from store.formats.extras import RESPONSE_ONLY, is_compaction, note
from store.formats.links import Named
from store.formats.rules import Rules
from store.model.parts import AnyPart, Citation, Part, Reasoning, Text, ToolOutput, any_type
from store.model.window import Edit, EditKind, SentMessage, opener


def in_sequence(
    sent: list[SentMessage], apart: int, tools: list[Any], rules: Rules, edits: list[Edit]
) -> list[SentMessage]:
    """The first ``apart`` messages of ``sent`` are the system prompt."""
    body = sent[apart:]
    # The rules on references, links and marks apply to few messages, so find those in one pass.
    special = [
        one
        for one in sent
        for part in one.message.content
        if part.extra is not None or type(part) is AnyPart or (type(part) is ToolOutput and type(part.output) is list)
    ]
    if gone := tools_gone(special, tools):
        body = _changed(body, lambda at, part: without_references(part, gone), edits)
    if special and "claude" in (rules.model or "") and (foreign := _by_other_servers(body)):
        body = _changed(body, lambda at, part: None if at in foreign and type(part) is Reasoning else part, edits)
    if special:
        body = _server_tools_paired(body, rules, edits)
    body = with_system_in_place(_well_ended(body, edits), edits)
    if sent and all(is_directive(one.message) for one in body):
        body = [*body, opener(edits)]
    return within_mark_limits(sent[:apart] + body, tools, edits) if special else sent[:apart] + body


def _by_other_servers(sent: list[SentMessage]) -> set[int]:
    """Servers that copy this API sign their thinking in ways that Anthropic refuses."""
    return {at for at, one in enumerate(sent) if one.message.model and "claude" not in one.message.model}


def _keep(one: SentMessage, content: list[Part], kind: EditKind, edits: list[Edit]) -> list[SentMessage]:
    edits.append(Edit(kind, one.position))
    shown = any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in content)
    return [one.holding(content)] if shown else []


def _changed(
    sent: list[SentMessage], change: Callable[[int, Part], Part | None], edits: list[Edit]
) -> list[SentMessage]:
    """``change`` is given each part in order, with its message's index. Neighbours of one role are one turn."""
    kept: list[SentMessage] = []
    for _, run in groupby(enumerate(sent), lambda found: found[1].message.role):
        turn = list(run)
        parts = iter(with_reasoning_apart([change(at, part) for at, one in turn for part in one.message.content]))
        for _, one in turn:
            old = one.message.content
            new = [part for part in islice(parts, len(old)) if part is not None]
            kept += [one] if new == old else _keep(one, new, "dropped" if len(new) < len(old) else "mended", edits)
    return kept


def _server_tools_paired(sent: list[SentMessage], rules: Rules, edits: list[Edit]) -> list[SentMessage]:
    """Leave out a server tool's result that has no use, and a use that has no result.

    A use may stay until the user speaks again, since Anthropic can still resume it.
    """
    linked = [
        (at, part)
        for at, one in enumerate(sent)
        for part in one.message.content
        if type(part) is AnyPart or (part.extra is not None and "caller" in part.extra and rules.links(part).needs)
    ]
    if not linked:
        return sent
    spoke = max((at for at, one in enumerate(sent) if _is_users_word(one)), default=-1)
    answered_at = {rules.links(part).needs[-1]: at for at, part in linked if any_type(part).endswith("_tool_result")}
    named = Named(rules)

    def paired(at: int, part: Part) -> Part | None:
        use = rules.links(part).name
        is_abandoned = use is not None and answered_at.get(use, -1) < at < spoke
        return None if is_abandoned or (at > 0 and is_compaction(part)) else named.mended(part)

    return _changed(sent, paired, edits)


def _is_users_word(one: SentMessage) -> bool:
    return one.message.role == "user" and any(type(part) is not ToolOutput for part in one.message.content)


def _well_ended(sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """No assistant turn ends with thinking, and the request does not end with the assistant's white space."""
    kept: list[SentMessage] = []  # Newest first.
    for one in reversed(sent):
        content = one.message.content
        if one.message.role == "assistant" and not (kept and kept[-1].message.role == "assistant"):
            while content and type(content[-1]) is Reasoning:
                content = content[:-1]
            if not kept:
                content = _trimmed(content)
            if content is not one.message.content:
                kept += _keep(one, content, "mended", edits)
                continue
        kept.append(one)
    return kept[::-1]


def _trimmed(content: list[Part]) -> list[Part]:
    for at in reversed(range(len(content))):
        part = content[at]
        if type(part) is Text and part.text[-1:].isspace():
            return [*content[:at], replace(part, text=part.text.rstrip()), *content[at + 1 :]]
        if type(part) is not Citation:
            break
    return content
