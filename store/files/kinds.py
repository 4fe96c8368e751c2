"""The kinds of file that other tools write, and telling them apart."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from store.files import (
    atif,
    chatgpt,
    claude_ai,
    claude_code,
    codex,
    cursor,
    gemini_cli,
    iflow,
    otel,
    otel_spans,
    qwen_code,
    sharegpt,
)
from store.files.transcript import Refusal, Transcript
from store.formats.extras import Json, objects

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
    Log("qwen-code", qwen_code.recognises, qwen_code.read),
    Log("iflow", iflow.recognises, iflow.read),
    Log("claude-code", claude_code.recognises, claude_code.read),
    Log("codex-cli", codex.recognises, codex.read),
    Log("gemini-cli", gemini_cli.recognises, gemini_cli.read),
    Log("cursor", cursor.recognises, cursor.read),
    Log("otel", otel_spans.recognises, otel_spans.read),
)
DOCUMENTS = (
    Document("atif", atif.recognises, atif.read),
    Document("chatgpt", chatgpt.recognises, chatgpt.read),
    Document("claude-ai", claude_ai.recognises, claude_ai.read),
    Document("sharegpt", sharegpt.recognises, sharegpt.read),
    Document("otel", otel.recognises, otel.read),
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
