"""The kinds of file that other tools write, and telling them apart."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from store.formats.extras import Json, is_compaction, objects
from store.model.message import Message
from store.model.parts import ToolOutput, is_interim, output_text
from store.model.steps import Placer, make_ref
from store.transfer.sources import atif, chat_apps, claude_code, codex, cursor, gemini_cli, otel, sharegpt
from store.transfer.sources.gemini_cli import is_iflow, is_qwen_code, read_iflow, read_qwen_code
from store.transfer.sources.otel import is_span, read_spans
from store.transfer.transcript import Refusal, Transcript

LINES_TO_TELL = 20


class Log(msgspec.Struct, frozen=True):
    """A kind whose lines only make sense together. Reading fills the transcript given, and returns all it found."""

    name: str
    recognises: Callable[[Json], bool]
    read: Callable[[Iterable[Json], Transcript, Path], Sequence[Transcript | Refusal]]


class Document(msgspec.Struct, frozen=True):
    """A kind in which one JSON value is one conversation."""

    name: str
    recognises: Callable[[Any], bool]
    read: Callable[[Any, Transcript], None]


# Qwen Code and iFlow come before Claude Code, since their lines also have its keys.
LOGS = (
    Log("qwen-code", is_qwen_code, read_qwen_code),
    Log("iflow", is_iflow, read_iflow),
    Log("claude-code", claude_code.recognises, claude_code.read),
    Log("codex-cli", codex.recognises, codex.read),
    Log("gemini-cli", gemini_cli.is_gemini_cli, gemini_cli.read_gemini_cli),
    Log("cursor", cursor.recognises, cursor.read),
    Log("otel", is_span, read_spans),
)
DOCUMENTS = (
    Document("atif", atif.recognises, atif.read),
    Document("chatgpt", chat_apps.is_chatgpt, chat_apps.read_chatgpt),
    Document("claude-ai", chat_apps.is_claude_ai, chat_apps.read_claude_ai),
    Document("sharegpt", sharegpt.recognises, sharegpt.read),
    Document("otel", otel.is_messages, otel.read_messages),
)

_USUAL = re.compile(r"\A(?:\s|\x1b\[[0-9;]*m)*(Error|Traceback)")  # A terminal's colour codes can come first.
_HAVE_A_FLAG = (
    *("anthropic", "bedrock", "pydantic-ai", "ui-message"),
    *("claude-code", "claude-ai", "gemini-cli", "qwen-code", "iflow"),
)


def log_kind(lines: list[Any]) -> Log | None:
    leading = objects(lines[:LINES_TO_TELL])
    return next((kind for kind in LOGS if any(map(kind.recognises, leading))), None)


def document_kind(data: Any) -> Document | None:
    return next((kind for kind in DOCUMENTS if kind.recognises(data)), None)


def usual_errors(kind: str) -> re.Pattern[str] | None:
    """What shows an output to be a failure; ``None`` where the file has a flag for that."""
    return None if kind in _HAVE_A_FLAG else codex.FAILED if kind == "codex-cli" else _USUAL


def mark_failures(transcript: Transcript, errors: re.Pattern[str] | None) -> None:
    for child in transcript.children:
        mark_failures(child, errors)
    nodes, pattern = transcript.nodes, errors or usual_errors(transcript.kind)
    failed = {at: found for at, node in enumerate(nodes) if pattern and (found := _failed(node.message, pattern))}
    for leaf in transcript.leaves() if failed else ():
        path = transcript.path(leaf)
        if failed.keys().isdisjoint(path):
            continue
        placer = Placer()
        for position, at in enumerate(path):
            answers = placer.place(position, nodes[at].message, 0, is_compaction).answers or {}
            nodes[at].statuses |= {make_ref(*answers[one]): "error" for one in failed.pop(at, ()) if one in answers}


def _failed(message: Message, pattern: re.Pattern[str]) -> list[int]:
    return [
        index
        for index, part in enumerate(message.content)
        if isinstance(part, ToolOutput) and part.is_error is None and not is_interim(part)
        if pattern.search(_text(part))
    ]


def _text(output: ToolOutput) -> str:
    """Gemini wants an object, so a tool's text is wrapped in one."""
    values = list(output.output.values()) if isinstance(output.output, dict) else []
    return values[0] if len(values) == 1 and isinstance(values[0], str) else output_text(output)
