"""Codex CLI's rollouts. Their items are those of the Responses API; the first versions wrote them with no envelope."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from store.formats.codec import usage_of
from store.formats.registry import readable
from store.model.json import Json, field, objects, present, text_or_none
from store.model.message import Message
from store.transfer.records import lines_naming, other_keys, time_of
from store.transfer.transcript import Node, Transcript

_FAILED = re.compile(
    r"\A\s*(Error\b|Traceback|Script failed|apply_patch verification failed)"
    r"|\A((?!Output:).*\n){0,4}(Process exited with code|Exit code:) -?[1-9]"
    r'|\A\{"output":.*,"metadata":\{"exit_code":-?[1-9]'
)
"""Outputs have no error flag. A command's output gives its exit code in a heading, or in older versions in JSON."""

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_ITEM_TYPE = re.compile(r"message|reasoning|compaction|\w+_(call|output)")
_METADATA_KEY = "internal_chat_message_metadata_passthrough"
_ADDED_CONTEXT = re.compile(r"\s*(<[a-z_]+>|# AGENTS\.md)")
_COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens")


def recognises(line: Json) -> bool:
    is_enveloped = line.get("type") in _LINE_TYPES and "payload" in line
    return is_enveloped or line == {"record_type": "state"} or ("instructions" in line and _is_old_header(line))


def _is_old_header(line: Json) -> bool:
    return {"id", "timestamp"} <= line.keys() <= {"id", "timestamp", "instructions", "git"}


def read(lines: Iterable[Json], into: Transcript, path: Path) -> list[Transcript]:
    rollouts = [_Rollout(into)]
    for number, line in enumerate(lines):
        if rollouts[-1].ends_at(line):
            rollouts.append(_Rollout(into.another(into.id)))
        rollouts[-1].read(line, f"line-{number}")
    if into.parent and re.fullmatch(r"[\w-]+", into.parent):
        parent_logs = path.parent.glob(f"*{into.parent}.jsonl")
        items = (field(line, "payload") for log in parent_logs for line in lines_naming(log, into.id))
        into.call_id = next((text_or_none(item.get("call_id")) for item in items if "output" in item), None)
    return [rollout.into for rollout in rollouts]


class _Rollout:
    """Reads the lines of one session."""

    def __init__(self, into: Transcript) -> None:
        self.into = into
        into.failure_pattern = _FAILED
        self._has_header = False
        self._model: str | None = None
        self._total_usage: Any = None
        self._reply_without_usage: Node | None = None

    def ends_at(self, line: Json) -> bool:
        """Whether another session's log begins at ``line``, as it does when logs are joined end to end.

        The log of a fork includes a copy of its source's header, which does not begin another session.
        """
        is_copy = self.into.parent or "forked_from_id" in self.into.metadata
        is_another = line.get("type") == "session_meta" and field(line, "payload").get("id") != self.into.id
        return is_another and self._has_header and not is_copy

    def read(self, line: Json, key: str) -> None:
        kind, payload, time = line.get("type"), field(line, "payload"), time_of(line.get("timestamp"))
        if (kind == "session_meta" or _is_old_header(line)) and not self._has_header:
            self._header(payload or line, time, key)
        elif kind == "response_item" or ("payload" not in line and _ITEM_TYPE.fullmatch(str(kind))):
            self._item(payload or line, time, key)
        elif kind == "event_msg":
            self._event(payload)
        elif kind == "turn_context":
            self._model = text_or_none(payload.get("model"))
        elif kind == "compacted" and (summary := text_or_none(payload.get("message"))):
            self.into.add(Message("user", summary, timestamp=time, metadata={"compacted": True}), key=key)
        else:
            self.into.pass_over("lines", of_type=kind or line.get("record_type"))

    def _header(self, header: Json, time: int | None, key: str) -> None:
        into, self._has_header = self.into, True
        into.id = text_or_none(header.get("id")) or into.id
        into.metadata = other_keys(header, "id", "base_instructions", "dynamic_tools")
        into.tools = objects(header.get("dynamic_tools"))
        spawn = field(field(field(header, "source"), "subagent"), "thread_spawn")
        into.parent = text_or_none(spawn.get("parent_thread_id"))
        if prompt := text_or_none(field(header, "base_instructions").get("text") or header.get("base_instructions")):
            into.add(replace(readable["openai-responses"].system_message(prompt), timestamp=time), key=key)

    def _item(self, item: Json, time: int | None, key: str) -> None:
        if not _ITEM_TYPE.fullmatch(str(item.get("type") or ("role" in item and "message"))):
            self.into.pass_over("items", of_type=item.get("type"))
            return
        native = present(item, _METADATA_KEY)
        if "content" in field(item, "output"):  # Some versions wrote Codex's own record of an output.
            native["output"] = item["output"]["content"]
        [message] = readable["openai-responses"].read_message(native)
        model = self._model if message.role == "assistant" else None
        metadata = field(item, _METADATA_KEY) or None
        self.into.add(replace(message, timestamp=time, model=model, metadata=metadata), key=key)
        if message.role == "assistant":
            self._reply_without_usage = self.into.nodes[-1]

    def _event(self, event: Json) -> None:
        kind, info = event.get("type"), field(event, "info")
        total = info.get("total_token_usage")
        # Codex repeats the last count whenever it logs the rate limits, so skip a total that has not changed.
        is_new_count = kind == "token_count" and info and (total is None or total != self._total_usage)
        if is_new_count and (node := self._reply_without_usage):
            node.message = replace(node.message, usage=usage_of(*map(field(info, "last_token_usage").get, _COUNTS)))
            self._total_usage, self._reply_without_usage = total, None
        elif kind == "thread_rolled_back" and isinstance(turns := event.get("num_turns"), int) and turns > 0:
            nodes = (self.into.nodes[at] for at in self.into.path())
            if prompts := [node for node in nodes if _is_prompt(node.message)][-turns:]:
                self.into.leaf = prompts[0].parent
        elif kind == "thread_name_updated":
            self.into.title = text_or_none(event.get("thread_name"))
        else:
            self.into.pass_over("events", of_type=kind)


def _is_prompt(message: Message) -> bool:
    is_summary = "compacted" in (message.metadata or {})
    return message.role == "user" and not is_summary and not _ADDED_CONTEXT.match(message.text() or "")
