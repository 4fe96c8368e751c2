"""Qwen Code's logs: linked lines like Claude Code's, around Gemini's parts."""

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from store.files.gemini_cli import parts_of, with_status
from store.files.reader import grow, other_keys, time_of
from store.files.transcript import Transcript
from store.formats.codec import usage_of
from store.formats.extras import Json, field, text_or_none
from store.model.message import Message, Usage

_ROLES = {"user": "user", "tool_result": "user", "assistant": "assistant"}
_ABOUT_THE_SESSION = ("sessionId", "agentId", "agentName", "cwd", "gitBranch", "version")
_TYPED = ("uuid", "parentUuid", "timestamp", "type", "message", "model", "usageMetadata", "toolCallResult")


def recognises(line: Json) -> bool:
    return "parentUuid" in line and ("parts" in field(line, "message") or "systemPayload" in line)


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    messages: dict[str, Message] = {}
    parents: dict[str, str | None] = {}
    last = current = None
    for number, line in enumerate(lines):
        uuid, parent = str(line.get("uuid") or f"line-{number}"), text_or_none(line.get("parentUuid"))
        is_message = str(line.get("type")) in _ROLES and bool(field(line, "message"))
        is_rewind = line.get("subtype") == "rewind"
        if not parents:
            _describe(into, line)
        if uuid not in parents:
            # Where a link is broken, the line before is the best guess.
            parents[uuid] = parent if parent in parents or (is_rewind and parent is None) else last
            last, current = uuid, uuid if is_message or is_rewind else current
        if is_message:
            messages[uuid] = _joined(messages.get(uuid), _message(line))
        elif line.get("subtype") == "custom_title":
            into.title = text_or_none(field(line, "systemPayload").get("customTitle"))
        elif not is_rewind:
            into.pass_over("lines", line.get("subtype") or line.get("type"))
    grow(into, parents, current, lambda uuid: into.extend([messages[uuid]] if uuid in messages else [], uuid))
    return [into]


def _describe(into: Transcript, line: Json) -> None:
    into.metadata = other_keys({key: line.get(key) for key in _ABOUT_THE_SESSION})
    session = text_or_none(line.get("sessionId"))
    if line.get("isSidechain"):
        into.parent = session
    else:
        into.id = session or into.id


def _message(line: Json) -> Message:
    return Message(
        _ROLES[line["type"]],
        with_status(parts_of(line["message"].get("parts")), field(line, "toolCallResult").get("status")),
        timestamp=time_of(line.get("timestamp")),
        model=text_or_none(line.get("model")),
        usage=_usage(field(line, "usageMetadata")),
        metadata=other_keys(line, *_TYPED, *_ABOUT_THE_SESSION, "isSidechain") or None,
        origin="gemini",
    )


def _usage(counts: Json) -> Usage | None:
    usage = usage_of(*map(counts.get, ("promptTokenCount", "candidatesTokenCount", "cachedContentTokenCount")))
    # Some servers count thoughts among the candidates' tokens and some beside them, so the total decides.
    total = usage_of(counts.get("totalTokenCount")).input_tokens
    return replace(usage, output_tokens=max(usage.output_tokens, total - usage.input_tokens)) if counts else None


def _joined(earlier: Message | None, later: Message) -> Message:
    """Lines that share a uuid are pieces of one message."""
    if earlier is None or earlier == later:
        return later
    return replace(earlier, content=earlier.content + later.content, usage=later.usage or earlier.usage)
