"""Anthropic's rules on a request as a whole."""

from typing import Any

from msgspec.structs import replace

from store.formats.extras import RESPONSE_ONLY, is_compaction, note, without
from store.model.parts import AnyPart, Citation, Part, Reasoning, Text, ToolOutput, any_type, output_parts
from store.model.sent import Edit, EditKind, SentMessage, opener

MOST_CACHE_MARKS = 4


def in_sequence(sent: list[SentMessage], apart: int, tools: list[Any], edits: list[Edit]) -> list[SentMessage]:
    """The first ``apart`` sent are the system prompt."""
    body = _well_ended(_server_tools_paired(sent[apart:], edits), edits)
    if sent and (not body or body[0].message.role == "system"):
        body = [opener(edits), *body]
    room = MOST_CACHE_MARKS - sum(isinstance(tool, dict) and bool(tool.get("cache_control")) for tool in tools)
    return _newest_marks(sent[:apart] + body, room, edits)


def _keep(one: SentMessage, content: list[Part], kind: EditKind, edits: list[Edit]) -> list[SentMessage]:
    edits.append(Edit(kind, one.position))
    shown = any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in content)
    return [one.holding(content)] if shown else []


def _server_tools_paired(sent: list[SentMessage], edits: list[Edit]) -> list[SentMessage]:
    """A result needs its use. A use needs its result once the user has spoken again; until then it can resume."""
    opaque = [(at, part) for at, one in enumerate(sent) for part in one.message.content if type(part) is AnyPart]
    if not opaque:
        return sent
    spoke = max((at for at, one in enumerate(sent) if _is_users_word(one)), default=-1)
    uses: dict[str, tuple[int, Part]] = {}
    answered: set[str] = set()
    unwanted: set[tuple[int, int]] = set()
    for at, part in opaque:
        kind = any_type(part)
        if kind.endswith("_tool_use"):
            uses[str(part.value.get("id"))] = at, part
        elif kind.endswith("_tool_result"):
            if (use := str(part.value.get("tool_use_id"))) in uses:
                answered.add(use)
            else:
                unwanted.add((at, id(part)))
        elif is_compaction(part) and at > 0:
            unwanted.add((at, id(part)))
    unwanted |= {(at, id(part)) for use, (at, part) in uses.items() if use not in answered and at < spoke}
    changed = {at for at, _ in unwanted}
    kept: list[SentMessage] = []
    for at, one in enumerate(sent):
        if at in changed:
            kept += _keep(one, [p for p in one.message.content if (at, id(p)) not in unwanted], "dropped", edits)
        else:
            kept.append(one)
    return kept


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


def _may_be_marked(part: Part) -> bool:
    if part.extra is not None and "cache_control" in part.extra:
        return True
    return type(part) is AnyPart or (type(part) is ToolOutput and type(part.output) is list)


def _newest_marks(sent: list[SentMessage], room: int, edits: list[Edit]) -> list[SentMessage]:
    def unmarked(part: Part) -> Part:
        nonlocal room
        if type(part) is AnyPart and isinstance(part.value, dict) and part.value.get("cache_control"):
            room -= 1
            return part if room >= 0 else replace(part, value=without(part.value, "cache_control"))
        if note(part, "cache_control"):
            room -= 1
            part = part if room >= 0 else replace(part, extra=without(part.extra, "cache_control"))
        if type(part) is ToolOutput and (held := output_parts(part)) and (inner := all_unmarked(held)) is not held:
            return replace(part, output=inner)
        return part

    def all_unmarked(parts: list[Part]) -> list[Part]:
        result = [unmarked(part) for part in reversed(parts)][::-1]
        return parts if all(new is old for new, old in zip(result, parts, strict=True)) else result

    kept = list(sent)
    marked = {at for at, one in enumerate(sent) for part in one.message.content if _may_be_marked(part)}
    for at in sorted(marked, reverse=True):
        one = kept[at]
        if (content := all_unmarked(one.message.content)) is not one.message.content:
            kept[at] = one.holding(content)
            edits.append(Edit("cache-mark", one.position))
    return kept
