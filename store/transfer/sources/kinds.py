"""The kinds of file that other tools write: how each is recognised and read, and how it shows a failed call."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from store.formats.registry import readable
from store.model.json import Json, objects
from store.model.message import Message
from store.model.parts import ToolOutput, is_interim, judged_text, output_text, reads_as_failure
from store.model.results import Status
from store.model.steps import make_ref
from store.transfer.sources import (
    atif,
    chat_apps,
    claude_code,
    cline,
    codex,
    cursor,
    gemini_cli,
    opencode,
    otel,
    sharegpt,
    spans,
)
from store.transfer.transcript import Transcript, Unreadable

LINES_TO_TELL = 20
"""A log is recognised if one of this many first lines is."""


class LogKind(msgspec.Struct, frozen=True):
    """A kind whose lines only make sense together."""

    name: str
    recognises: Callable[[Json], bool]
    read: Callable[[Iterable[Json], Transcript, Path], Sequence[Transcript | Unreadable]]
    """Fills the transcript that it is given, and returns it with any other conversations of the file."""
    failed: re.Pattern[str] | None = None
    """What shows that an output with no flag is a failure, where the store's own rule would not."""


class DocumentKind(msgspec.Struct, frozen=True):
    """A kind in which one JSON value is one conversation. The fields mean what those of `LogKind` do."""

    name: str
    recognises: Callable[[Any], bool]
    read: Callable[[Any, Transcript], None]


# Qwen Code and iFlow come before Claude Code, since their lines also have its keys.
LOGS = (
    LogKind("qwen-code", gemini_cli.is_qwen_code, gemini_cli.read_qwen_code),
    LogKind("iflow", gemini_cli.is_iflow, gemini_cli.read_iflow),
    LogKind("claude-code", claude_code.recognises, claude_code.read),
    LogKind("codex-cli", codex.recognises, codex.read, failed=codex.FAILED),
    LogKind("gemini-cli", gemini_cli.is_gemini_cli, gemini_cli.read_gemini_cli),
    LogKind("cursor", cursor.recognises, cursor.read),
    LogKind("opencode", opencode.recognises, opencode.read),
    LogKind("cline", cline.is_task, cline.read_task),
    LogKind("otel", spans.is_span, otel.read_spans),
)
DOCUMENTS = (
    DocumentKind("atif", atif.recognises, atif.read),
    DocumentKind("chatgpt", chat_apps.is_chatgpt, chat_apps.read_chatgpt),
    DocumentKind("claude-ai", chat_apps.is_claude_ai, chat_apps.read_claude_ai),
    DocumentKind("cline", cline.is_session, cline.read_session),
    DocumentKind("sharegpt", sharegpt.recognises, sharegpt.read),
    DocumentKind("otel", otel.is_messages, otel.read_messages),
)
_KINDS: tuple[LogKind | DocumentKind, ...] = (*LOGS, *DOCUMENTS)
_FAILED_BY_KIND = {kind.name: kind.failed for kind in LOGS}


def kind_names() -> list[str]:
    """The names of the formats of messages, and of the kinds of file."""
    return list(dict.fromkeys([*readable, *(kind.name for kind in _KINDS)]))


def log_kind(lines: list[Any]) -> LogKind | None:
    leading = objects(lines[:LINES_TO_TELL])
    return next((kind for kind in LOGS if any(map(kind.recognises, leading))), None)


def document_kind(data: Any) -> DocumentKind | None:
    return next((kind for kind in DOCUMENTS if kind.recognises(data)), None)


def mark_failures(transcript: Transcript, errors: str | re.Pattern[str] | None) -> None:
    """Mark each call whose output ``errors``, or its kind's pattern, judges otherwise than the store would."""
    pattern = _FAILED_BY_KIND.get(transcript.kind) if errors is None else re.compile(errors)
    if pattern is None:
        return
    nodes = transcript.nodes
    failed = {at: outputs for at, node in enumerate(nodes) if (outputs := _other_verdicts(node.message, pattern))}
    for at, row, _ in transcript.placed() if failed else ():
        calls = row.answers or {}
        nodes[at].statuses |= {make_ref(*calls[n]): status for n, status in failed.get(at, {}).items() if n in calls}


def _other_verdicts(message: Message, pattern: re.Pattern[str]) -> dict[int, Status]:
    """By the outputs' indexes among the message's parts."""
    return {
        index: "ok" if reads_as_failure(part) else "error"
        for index, part in enumerate(message.content)
        if isinstance(part, ToolOutput) and part.is_error is None and not is_interim(part)
        if bool(pattern.search(_text(part))) != reads_as_failure(part)
    }


def _text(output: ToolOutput) -> str:
    return (type(output.output) is dict and judged_text(output)) or output_text(output)
