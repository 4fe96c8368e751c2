"""The logs of agents in editors: Cursor, and Cline with its forks Roo Code and Kilo Code, its command and its SDK.

Their messages look like Anthropic's, whatever the model. Cursor's have no ids and as a rule no results. In Cline's, a
call can be XML in the reply's text, and its result a text that begins like ``[read_file for 'a.txt'] Result:``.
"""

import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from store.formats.codec import usage_of
from store.formats.content import read_base64
from store.formats.registry import readable
from store.model.json import Json, field, objects, strict, text_or_none
from store.model.message import Message, Usage
from store.model.parts import AnyPart, InlineData, Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.records import as_output, listed, other_keys, text_parts, time_of
from store.transfer.transcript import Transcript, Unreadable

_STAMP = re.compile(r"<timestamp>\w+, ([^<(]{1,40}) \(UTC(?:([+-])(\d\d?)(?::(\d\d))?)?\)</timestamp>")
_HISTORY_FILE = "api_conversation_history.json"
_TOOLS = frozenset({
    "access_mcp_resource", "act_mode_respond", "apply_diff", "apply_patch", "ask_followup_question",
    "attempt_completion", "browser_action", "condense", "execute_command", "list_code_definition_names", "list_files",
    "load_mcp_documentation", "new_rule", "new_task", "plan_mode_respond", "plan_mode_response", "read_file",
    "replace_in_file", "report_bug", "search_files", "summarize_task", "use_mcp_tool", "use_skill", "use_subagents",
    "web_fetch", "web_search", "write_to_file",
})  # fmt: skip
"""Besides these, any name that a result gives is a tool's."""
_RESULT = re.compile(r"\[(\w+)(?: .*?)?\] Result:[ \n]?|(?=Tool \[(\w+)\] was not executed)", re.DOTALL)
_FAILED = re.compile(
    r"The tool execution failed|The user denied this operation|Command failed with exit code|Tool \[\w+\] was not exec"
)
_ADDED_CONTEXT = re.compile(r"\s*(<environment_details>|\[TASK RESUMPTION\]|# task_progress|# TODO LIST)")
_TAG = re.compile(r"<(\w+)>")
_SDK_COUNTS = ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens")
_NOT_METADATA = ("role", "content", "id", "ts", "modelInfo", "metrics")


def is_cursor(line: Json) -> bool:
    return "role" in line and "content" not in line and "content" in field(line, "message")


def read_cursor(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    time = None
    for number, line in enumerate(lines):
        if not is_cursor(line):
            into.pass_over("lines", of_type=line.get("type"))
            continue
        [message] = readable["anthropic"].read_message({"role": line["role"], "content": line["message"]["content"]})
        stamp = time_of(line.get("timestamp")) or _time_in_prompt(message)
        time = stamp or time
        metadata = other_keys(line, "role", "message", "timestamp") | other_keys(line["message"], "role", "content")
        # Any model can be behind it, so the message is made again without Anthropic as its origin.
        message = Message(message.role, message.content, timestamp=stamp, metadata=metadata or None)
        into.add(message, time, f"line-{number}")
    if (folder := path.absolute().parent).name == "subagents":
        into.parent = folder.parent.name
    return [into]


def _time_in_prompt(message: Message) -> int | None:
    """The only times are those that Cursor writes into the prompts."""
    if message.role != "user" or not (match := _STAMP.search(message.text() or "")):
        return None
    zone = f"{match[2] or '+'}{match[3] or 0:0>2}{match[4] or '00'}"
    try:
        return time_of(datetime.strptime(f"{match[1]} {zone}", "%b %d, %Y, %I:%M %p %z").timestamp())
    except ValueError:
        return None


def is_cline_task(line: Json) -> bool:
    texts = [text_or_none(block.get("text")) or "" for block in objects(line.get("content"))]
    opens_task = any(text.startswith(("<task>", "<user_message>")) for text in texts[:1])
    has_context = any(text.startswith("<environment_details>") for text in texts)
    return "role" in line and ("modelInfo" in line or (opens_task and (has_context or "ts" in line)))


def is_cline_session(data: Any) -> bool:
    has_messages = isinstance(data, dict) and {"version", "messages"} <= data.keys()
    return has_messages and ({"agent", "sessionId"} <= data.keys() or "source_message_count" in data)


def read_cline_task(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    if path.name == _HISTORY_FILE:
        into.id = path.absolute().parent.name or into.id
    _add_messages(list(lines), into)
    return [into]


def read_cline_session(data: Json, into: Transcript) -> None:
    if "source_message_count" in data:
        raise Unreadable("it is Cline's compacted copy of a session. Import its messages.json.", is_foreign=True)
    if str(data["version"]) != "1":
        raise Unreadable(f"it is a session of Cline's in version {str(data['version'])[:20]}, and only 1 is read.")
    into.id = text_or_none(data["sessionId"]) or into.id
    if data["agent"] != "lead":
        into.parent = text_or_none(field(data, "origin").get("parentThreadId")) or into.id.rpartition("__")[0] or None
    into.metadata = other_keys(data, "version", "sessionId", "messages", "system_prompt", "updated_at")
    if not (natives := listed(data["messages"], "messages")):
        raise Unreadable("it holds no messages.", is_foreign=True)
    if prompt := text_or_none(data.get("system_prompt")):
        into.add(Message("system", prompt), key="system")
    _add_messages(natives, into)


def _add_messages(natives: list[Json], into: Transcript) -> None:
    texts = (text_or_none(block.get("text")) or "" for native in natives for block in objects(native.get("content")))
    tools = _TOOLS.union(match[1] for text in texts if (match := _RESULT.match(text)) and match[1])
    usages = (_usage(native, is_cache_apart=False) or Usage() for native in natives)
    is_cache_apart = any(usage.cache_read_tokens > usage.input_tokens for usage in usages)
    waiting: list[ToolCall] = []
    for number, native in enumerate(natives):
        if native.get("type") == "reasoning":  # Roo Code keeps OpenAI's sealed reasoning between the messages.
            into.pass_over("sealed reasoning")
            continue
        if native.get("role") not in ("user", "assistant", "system") or native.get("tool_calls"):
            raise Unreadable("it has Cline's prompts, but a message that is not in Anthropic's form, as Cline's are.")
        parts, model = _parts(native.get("content")), field(native, "modelInfo")
        if native["role"] == "assistant":
            if not any(isinstance(part, ToolCall) for part in parts):
                parts = [piece for part in parts for piece in _untagged(part, tools)]
            waiting = [part for part in parts if isinstance(part, ToolCall)]
        else:
            parts = _with_outputs(parts, waiting)
        about = native | {"cost": field(native, "metrics").get("cost") or None}
        message = Message(
            native["role"],
            parts,
            timestamp=time_of(native.get("ts")),
            response_id=text_or_none(native.get("id")) if _task_tokens(native) else None,
            model=text_or_none(model.get("modelId") or model.get("id")),
            usage=_usage(native, is_cache_apart=is_cache_apart),
            metadata=other_keys(about, *_NOT_METADATA) or None,
        )
        into.add(message, key=f"message-{number}")


def _task_tokens(native: Json) -> Json:
    return field(field(native, "metrics"), "tokens")


def _usage(native: Json, *, is_cache_apart: bool) -> Usage | None:
    """A task has the provider's count of the prompt, and some providers leave the cache out of that."""
    if tokens := _task_tokens(native):
        usage = usage_of(*map(tokens.get, ("prompt", "completion", "cached")))
        return replace(usage, input_tokens=usage.input_tokens + (usage.cache_read_tokens if is_cache_apart else 0))
    usage = usage_of(*map(field(native, "metrics").get, _SDK_COUNTS))
    return None if usage == Usage() else usage


def _parts(content: Any) -> list[Part]:
    return text_parts(content) if isinstance(content, str) else list(map(_part, listed(content, "content")))


def _part(block: Json) -> Part:
    match block:
        case {"type": "thinking", "thinking": str(text)} | {"type": "reasoning", "text": str(text)}:
            return Reasoning(text)
        case {"text": str(text)}:
            return Text(text)
        case {"type": "tool_use", "name": str(name)}:
            return ToolCall(name, block.get("input") or {}, text_or_none(block.get("id")))
        case {"type": "tool_result"}:
            content, flag = block.get("content") or "", block.get("is_error")
            are_blocks = objects(content) == content and all("type" in inner for inner in content)
            name, id = text_or_none(block.get("name")) or "", text_or_none(block.get("tool_use_id"))
            has_failed = flag is True or any(result.get("success") is False for result in objects(content))
            return _output(ToolCall(name, {}, id), _parts(content) if are_blocks else content, has_failed=has_failed)
        case {"type": "file", "content": str(text)}:
            return InlineData("text/plain", strict(text).encode())
        case {"type": "image", "data": data}:
            return read_base64(block.get("mediaType"), data) or AnyPart(block)
    return readable["anthropic"].read_message({"role": "user", "content": [block]})[0].content[0]


def _output(call: ToolCall, output: Any, *, has_failed: bool = False) -> ToolOutput:
    """The heading of a result only repeats its call, and is left out."""
    if isinstance(output, list):
        output = as_output(output, "\n")
    if isinstance(output, str):
        output = output[heading.end() :] if (heading := _RESULT.match(output)) else output
        has_failed = has_failed or bool(_FAILED.match(output))
    return ToolOutput(call.name, output, has_failed or None, call.call_id)


def _with_outputs(parts: list[Part], waiting: list[ToolCall]) -> list[Part]:
    """A user's message, with each result that is text as an output. Removes their calls from ``waiting``."""
    outputs: list[Part] = [part for part in parts if isinstance(part, ToolOutput)]
    answered = {part.call_id for part in parts if isinstance(part, ToolOutput)} - {None}
    waiting[:] = [call for call in waiting if call.call_id not in answered]
    others: list[Part] = []
    results: list[tuple[ToolCall, list[Part]]] = []
    is_open = False
    for part in (part for part in parts if not isinstance(part, ToolOutput)):
        heading = _RESULT.match(part.text) if isinstance(part, Text) else None
        name = heading and (heading[1] or heading[2])
        if heading and name and (call := next((call for call in waiting if call.name.endswith(name)), None)):
            waiting.remove(call)
            # Older versions put the result in the blocks after its heading.
            is_open = heading.end() == len(heading.string)
            results.append((call, [] if is_open else [part]))
        elif is_open and not (isinstance(part, Text) and (results[-1][1] or _ADDED_CONTEXT.match(part.text))):
            results[-1][1].append(part)
        else:
            is_open = False
            others.append(part)
    return [*outputs, *(_output(call, result) for call, result in results), *others]


def _untagged(part: Part, tools: frozenset[str]) -> list[Part]:
    """A reply's words, and the calls that it spells in XML. A call that is not closed stays text."""
    parts: list[Part] = []
    text, done = part.text if type(part) is Text else "", 0
    for name, start, inside, end in _elements(text, tools):
        args = {key: value.strip() for key, _, value, _ in _elements(inside)}
        parts += [*text_parts(text[done:start].strip()), ToolCall(name, args)]
        done = end
    return [*parts, *text_parts(text[done:].strip())] if parts else [part]


def _elements(text: str, names: frozenset[str] | None = None) -> Iterator[tuple[str, int, str, int]]:
    """The name, start, content and end of each outermost element. Nothing in them is escaped, so no parser will do."""
    at = 0
    while tag := _TAG.search(text, at):
        at, closing = tag.end(), f"</{tag[1]}>"
        if names is None or tag[1] in names:
            # A file's content can hold its own closing tag.
            if (stop := (text.rfind if tag[1] == "content" else text.find)(closing, at)) < 0:
                return
            yield tag[1], tag.start(), text[at:stop], stop + len(closing)
            at = stop + len(closing)
