"""Anthropic's rules on a request as a whole."""

from typing import Any

from msgspec.structs import replace

from store.formats.base import Edit, Piece, opener
from store.formats.extras import RESPONSE_ONLY, note, without
from store.model.log import is_compaction
from store.model.parts import AnyPart, Citation, Part, Reasoning, Text, ToolOutput, any_type, output_parts

MOST_CACHE_MARKS = 4


def in_sequence(pieces: list[Piece], apart: int, tools: list[Any], edits: list[Edit]) -> list[Piece]:
    """The first ``apart`` pieces are the system prompt."""
    body = _well_ended(_server_tools_paired(pieces[apart:], edits), edits)
    if pieces and (not body or body[0].message.role == "system"):
        body = [opener(), *body]
        edits.append(Edit("opened", None))
    room = MOST_CACHE_MARKS - sum(isinstance(tool, dict) and bool(tool.get("cache_control")) for tool in tools)
    return _newest_marks(pieces[:apart] + body, room, edits)


def _keep(piece: Piece, content: list[Part], kind: str, edits: list[Edit]) -> list[Piece]:
    edits.append(Edit(kind, piece.position))
    shown = any(type(part) is not Citation and not note(part, RESPONSE_ONLY) for part in content)
    return [piece.holding(content)] if shown else []


def _server_tools_paired(pieces: list[Piece], edits: list[Edit]) -> list[Piece]:
    """A result needs its use. A use needs its result once the user has spoken again; until then it can resume."""
    opaque = [(at, part) for at, piece in enumerate(pieces) for part in piece.message.content if type(part) is AnyPart]
    if not opaque:
        return pieces
    spoke = max((at for at, piece in enumerate(pieces) if _is_users_word(piece)), default=-1)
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
    kept: list[Piece] = []
    for at, piece in enumerate(pieces):
        if at in changed:
            kept += _keep(piece, [p for p in piece.message.content if (at, id(p)) not in unwanted], "dropped", edits)
        else:
            kept.append(piece)
    return kept


def _is_users_word(piece: Piece) -> bool:
    return piece.message.role == "user" and any(type(part) is not ToolOutput for part in piece.message.content)


def _well_ended(pieces: list[Piece], edits: list[Edit]) -> list[Piece]:
    """No assistant turn ends with thinking, and the request does not end with the assistant's white space."""
    kept: list[Piece] = []  # Newest first.
    for piece in reversed(pieces):
        content = piece.message.content
        if piece.message.role == "assistant" and not (kept and kept[-1].message.role == "assistant"):
            while content and type(content[-1]) is Reasoning:
                content = content[:-1]
            if not kept:
                content = _trimmed(content)
            if content is not piece.message.content:
                kept += _keep(piece, content, "mended", edits)
                continue
        kept.append(piece)
    return kept[::-1]


def _trimmed(content: list[Part]) -> list[Part]:
    for at in reversed(range(len(content))):
        part = content[at]
        if type(part) is Text and part.text[-1:].isspace():
            return [*content[:at], replace(part, text=part.text.rstrip()), *content[at + 1 :]]
        if type(part) is not Citation:
            break
    return content


def _newest_marks(pieces: list[Piece], room: int, edits: list[Edit]) -> list[Piece]:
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

    kept = list(pieces)
    for at in reversed(range(len(kept))):
        piece = kept[at]
        if piece.packed is not None and b'"cache_control"' not in piece.packed:
            continue
        if (content := all_unmarked(piece.message.content)) is not piece.message.content:
            kept[at] = piece.holding(content)
            edits.append(Edit("cache-mark", piece.position))
    return kept
