"""The logs of Gemini CLI, and of its forks Qwen Code and iFlow.

- Gemini CLI writes JSON Lines of changes to a session, or in older versions one object.
- Qwen Code writes linked lines like Claude Code's, around Gemini's parts.
- iFlow's lines look like Claude Code's too, but their links do not mean branches, and a call can be logged twice.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from store.formats.claude_code import is_message
from store.formats.codec import count_of, usage_of
from store.formats.registry import readable
from store.model.json import Json, as_text, field, objects, text_or_none
from store.model.message import Message, Usage
from store.model.parts import Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.records import keys_of, lines_naming, listed, other_keys, time_of
from store.transfer.transcript import Transcript, Unreadable

_FAILED_STATUSES = ("error", "cancelled")
_GEMINI_REPLIES = ("gemini", "qwen")
_GEMINI_NOT_METADATA = ("id", "timestamp", "type", "content", "thoughts", "tokens", "model", "toolCalls")
_GEMINI_COUNTS = ("input", "tool", "output", "thoughts", "cached")
_QWEN_ROLES = {"user": "user", "tool_result": "user", "assistant": "assistant"}
_QWEN_SESSION_KEYS = ("sessionId", "agentId", "agentName", "cwd", "gitBranch", "version")
_QWEN_NOT_METADATA = ("uuid", "parentUuid", "timestamp", "type", "message", "model", "usageMetadata", "toolCallResult")


def is_gemini_cli(line: Json) -> bool:
    return {"sessionId", "projectHash"} <= line.keys() or "$set" in line


def _gemini_parts(content: Any) -> list[Part]:
    """Gemini's parts, given as text, as one part or as a list."""
    return readable["gemini"].read_message({"parts": content or None})[0].content


def _with_status(parts: list[Part], status: Any) -> list[Part]:
    """Flag the outputs as errors if the status that is logged beside them says so."""
    failed = status in _FAILED_STATUSES
    return [replace(part, is_error=True) if failed and isinstance(part, ToolOutput) else part for part in parts]


def read_gemini_cli(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    sessions = [_GeminiSession(into)]
    for line in lines:
        if "projectHash" in line and sessions[-1].about.get("sessionId") not in (None, line.get("sessionId")):
            sessions.append(_GeminiSession(into.another(into.id)))
        sessions[-1].read(line)
    transcripts = [session.finished() for session in sessions]
    if into.metadata.get("kind") == "subagent" and (folder := path.absolute().parent).name != "chats":
        into.parent = folder.name
        logs = (log for log in folder.parent.glob("session-*.jsonl") if log.stem.endswith(folder.name[:8]))
        calls = (call for log in logs for line in lines_naming(log, into.id) for call in objects(line.get("toolCalls")))
        into.call_id = next((text_or_none(call.get("id")) for call in calls if call.get("agentId") == into.id), None)
    return transcripts


class _GeminiSession:
    """Collects the records of one session, since a later line can change an earlier one."""

    def __init__(self, into: Transcript) -> None:
        self.into = into
        self.about: Json = {}
        self._records: dict[str, Json] = {}
        self._parents: dict[str, str | None] = {}
        self._last: str | None = None
        self._results: list[Part] = []

    def read(self, line: Json) -> None:
        if "$rewindTo" in line:
            self._last = self._parents.get(str(line["$rewindTo"]))
        elif "$set" in line or "projectHash" in line:
            about = field(line, "$set") or line
            self.about |= other_keys(about, "messages", "$set")
            self._checkpoint(listed(about.get("messages"), "messages"))
        elif "id" in line:
            self._record(line)
        else:
            self.into.pass_over("lines that are no messages")

    def _record(self, record: Json) -> None:
        """Add a record, or replace the earlier one that has the same id."""
        id = str(record.get("id") or f"message-{len(self._records)}")
        if id not in self._records:
            self._parents[id], self._last = self._last, id
        self._records[id] = record

    def _checkpoint(self, records: list[Json]) -> None:
        """Add the new records of a checkpoint, which repeats the history as the model now has it.

        A compression gives new ids to the messages that it keeps, so records are also compared by content.
        """
        earlier = dict(self._records)
        contents = {key for record in earlier.values() for key in _content_keys(record)} if records else set()
        for record in records:
            if str(record.get("id")) in earlier or (earlier and contents.issuperset(_content_keys(record))):
                self.into.pass_over("repeated messages")
            else:
                self._record(record)

    def finished(self) -> Transcript:
        into = self.into
        into.id = text_or_none(self.about.get("sessionId")) or into.id
        into.title = text_or_none(self.about.get("summary"))
        into.metadata = other_keys(self.about, "sessionId", "summary", "lastUpdated")
        into.add_tree(self._parents, self._last, self._add)
        return into

    def _add(self, id: str) -> None:
        record = self._records[id]
        kind, time = record.get("type"), time_of(record.get("timestamp"))
        metadata = other_keys(record, *_GEMINI_NOT_METADATA)
        message = Message("user", timestamp=time, metadata=metadata or None, origin="gemini")
        if kind in _GEMINI_REPLIES:
            self._add_reply(id, record, message)
        elif kind != "user":
            self.into.pass_over("notices", of_type=kind)
        elif parts := [part for part in _gemini_parts(record.get("content")) if not self._is_repeated(part)]:
            self.into.add(replace(message, content=parts), key=id)
        else:
            self.into.pass_over("repeated messages" if record.get("content") else "empty messages")

    def _is_repeated(self, part: Part) -> bool:
        """A result is logged with its call, and newer versions repeat it in the next user message."""
        if isinstance(part, ToolOutput):
            return any(isinstance(result, ToolOutput) and result.call_id == part.call_id for result in self._results)
        return part in self._results

    def _add_reply(self, id: str, record: Json, message: Message) -> None:
        parts, calls = _gemini_parts(record.get("content")), listed(record.get("toolCalls"), "toolCalls")
        if not any(isinstance(part, Reasoning) for part in parts):
            parts[:0] = map(_thought, listed(record.get("thoughts"), "thoughts"))
        if not any(isinstance(part, ToolCall) for part in parts):
            parts += map(_call, calls)
        model, usage = text_or_none(record.get("model")), _gemini_usage(field(record, "tokens"))
        self.into.add(replace(message, role="assistant", content=parts, model=model, usage=usage), key=id)
        self._results = [part for call in calls for part in _with_status(_result(call), call.get("status"))]
        if self._results:
            time = max(time_of(call.get("timestamp")) or 0 for call in calls) or message.timestamp
            self.into.add(Message("user", list(self._results), timestamp=time, origin="gemini"), key=f"{id}/results")


def _content_keys(record: Json) -> list[tuple[str, str | None]]:
    """What identifies a record apart from its id: its text, and the ids of its calls."""
    parts = [*_gemini_parts(record.get("content")), *map(_call, objects(record.get("toolCalls")))]
    texts = "".join(part.text for part in parts if isinstance(part, Text)).strip()
    calls = [("call", part.call_id) for part in parts if isinstance(part, (ToolCall, ToolOutput))]
    return [*calls, (str(record.get("type")), texts)] if texts else calls


def _thought(thought: Json) -> Reasoning:
    heading = f"**{thought['subject']}** " if thought.get("subject") else ""
    return Reasoning(f"{heading}{thought.get('description') or ''}")


def _call(call: Json) -> ToolCall:
    if not isinstance(call.get("name"), str):
        raise Unreadable("one of its toolCalls has no name.")
    return ToolCall(call["name"], call.get("args") or {}, text_or_none(call.get("id")))


def _result(record: Json) -> list[Part]:
    call, result = _call(record), record.get("result")
    if isinstance(result, str):
        return [ToolOutput(call.name, {"output": result}, None, call.call_id)]
    parts = _gemini_parts(result)
    outputs = [part for part in parts if isinstance(part, ToolOutput)]
    if not outputs:
        return [ToolOutput(call.name, parts, None, call.call_id)] if parts else []
    # Once outputs have been masked, each call holds the results of its whole turn.
    output = next((output for output in outputs if output.call_id == call.call_id), outputs[0])
    return [replace(output, call_id=call.call_id), *(part for part in parts if not isinstance(part, ToolOutput))]


def _gemini_usage(tokens: Json) -> Usage | None:
    sent, tool, output, thoughts, cached = (count_of(tokens.get(key)) for key in _GEMINI_COUNTS)
    return Usage(sent + tool, output + thoughts, cached) if tokens else None


def is_qwen_code(line: Json) -> bool:
    return "parentUuid" in line and ("parts" in field(line, "message") or "systemPayload" in line)


def read_qwen_code(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    messages: dict[str, Message] = {}
    parents: dict[str, str | None] = {}
    last = current = None
    for number, line in enumerate(lines):
        uuid, parent = str(line.get("uuid") or f"line-{number}"), text_or_none(line.get("parentUuid"))
        is_message = str(line.get("type")) in _QWEN_ROLES and bool(field(line, "message"))
        is_rewind = line.get("subtype") == "rewind"
        if not parents:
            into.metadata, session = keys_of(line, *_QWEN_SESSION_KEYS), text_or_none(line.get("sessionId"))
            into.id, into.parent = (into.id, session) if line.get("isSidechain") else (session or into.id, None)
        if uuid not in parents:
            # Where a link is broken, the line before is the best guess.
            parents[uuid] = parent if parent in parents or (is_rewind and parent is None) else last
            last, current = uuid, uuid if is_message or is_rewind else current
        if is_message:
            # Lines that share a uuid are pieces of one message, unless they only repeat it.
            message = _qwen_message(line)
            earlier = messages.get(uuid, message)
            messages[uuid] = message if earlier == message else _joined(earlier, message)
        elif line.get("subtype") == "custom_title":
            into.title = text_or_none(field(line, "systemPayload").get("customTitle"))
        elif not is_rewind:
            into.pass_over("lines", of_type=line.get("subtype") or line.get("type"))
    into.add_tree(parents, current, lambda uuid: into.extend([messages[uuid]] if uuid in messages else [], uuid))
    return [into]


def _qwen_message(line: Json) -> Message:
    return Message(
        _QWEN_ROLES[line["type"]],
        _with_status(_gemini_parts(line["message"].get("parts")), field(line, "toolCallResult").get("status")),
        timestamp=time_of(line.get("timestamp")),
        model=text_or_none(line.get("model")),
        usage=_qwen_usage(field(line, "usageMetadata")),
        metadata=other_keys(line, *_QWEN_NOT_METADATA, *_QWEN_SESSION_KEYS, "isSidechain") or None,
        origin="gemini",
    )


def _qwen_usage(counts: Json) -> Usage | None:
    usage = usage_of(*map(counts.get, ("promptTokenCount", "candidatesTokenCount", "cachedContentTokenCount")))
    # Some servers count thoughts among the candidates' tokens and some beside them, so the total decides.
    total = count_of(counts.get("totalTokenCount"))
    return replace(usage, output_tokens=max(usage.output_tokens, total - usage.input_tokens)) if counts else None


def _joined(earlier: Message, later: Message) -> Message:
    return replace(earlier, content=earlier.content + later.content, usage=later.usage or earlier.usage)


def is_iflow(line: Json) -> bool:
    session = str(line.get("sessionId"))
    # iFlow puts "session-" before the UUID, and Claude Code does not.
    is_its_session = session.startswith("session-") and len(session) == len("session-") + 36
    is_its_reply = str(field(line, "message").get("id")).startswith("response-")
    return "parentUuid" in line and (is_its_session or is_its_reply or "toolName" in field(line, "toolUseResult"))


def read_iflow(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    seen: set[str] = set()
    last_calls: list[ToolCall] = []
    for number, line in enumerate(lines):
        if (uuid := str(line.get("uuid") or f"line-{number}")) in seen:
            into.pass_over("repeated lines")
        elif not is_message(line):
            into.pass_over("lines", of_type=line.get("type"))
        elif line.get("isSidechain"):
            into.pass_over("sub-agents' lines")
        else:
            seen.add(uuid)
            if not into.nodes:
                into.id = text_or_none(line.get("sessionId")) or into.id
                into.metadata = keys_of(line, "cwd", "gitBranch", "version")
            logged = _iflow_message(line)
            message = replace(logged, content=[part for part in logged.content if part not in last_calls])
            into.pass_over("repeated calls", count=len(logged.content) - len(message.content))
            if into.nodes and into.nodes[-1].message.role == message.role == "assistant":
                into.nodes[-1].message = _joined(into.nodes[-1].message, message)
            elif message.content:
                into.add(message, key=uuid)
            last_calls = logged.tool_calls() or last_calls
    return [into]


def _iflow_message(line: Json) -> Message:
    anthropic, native = readable["anthropic"], line["message"]
    if line["type"] == "assistant":
        [message] = anthropic.read_response(native)
    else:
        [message] = anthropic.read_message({"role": "user", "content": native.get("content")})
    status = field(line, "toolUseResult").get("status")
    return replace(
        message,
        content=[_iflow_part(part, status) for part in message.content],
        timestamp=time_of(line.get("timestamp")),
        usage=None if message.usage == Usage() else message.usage,
    )


def _iflow_part(part: Part, status: Any) -> Part:
    """iFlow logs Gemini CLI's whole record of a result. Keep only the response in it, which is what the model saw."""
    if not isinstance(part, ToolOutput):
        return part
    failed = True if status in _FAILED_STATUSES else part.is_error
    response_parts = part.output.get("responseParts") if isinstance(part.output, dict) else None
    natives = objects([response_parts]) or objects(response_parts)
    responses = [field(field(native, "functionResponse"), "response") for native in natives]
    if len(responses) == 1 and responses[0].keys() in ({"output"}, {"error"}):
        [(key, value)] = responses[0].items()
        return ToolOutput(part.name, as_text(value), key == "error" or failed, part.call_id)
    if isinstance(part.output, dict):
        return ToolOutput(part.name, as_text(response_parts or part.output), failed, part.call_id)
    return replace(part, is_error=failed)
