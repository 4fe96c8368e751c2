"""Claude Code's session logs, read only. Their messages are Anthropic's, and go back to Anthropic as they came."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from store.errors import InvalidMessage
from store.formats.anthropic.codec import AnthropicCodec
from store.formats.codec import Codec
from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message

ABOUT_THE_SESSION = (
    "sessionId",
    "session_id",
    "agentId",
    "cwd",
    "gitBranch",
    "version",
    "entrypoint",
    "slug",
    "userType",
)
LINKS = ("uuid", "parentUuid", "logicalParentUuid", "isSidechain", "agentId", "parent_tool_use_id")
_REPEATS = ("toolUseResult", "tool_use_result", "sourceToolAssistantUUID", "attachment")
_NOT_ABOUT_THE_MESSAGE = frozenset({"type", "message", "timestamp", *ABOUT_THE_SESSION, *LINKS, *_REPEATS})


class ClaudeCodeCodec(Codec):
    def read(self, data: Any) -> list[Message]:
        records = objects([data] if isinstance(data, dict) else data)
        if data and not any("type" in record for record in records):
            raise InvalidMessage("A claude-code log is a list of records, each with a type. Check the format named.")
        lines = list(map(with_queued_prompt, records))
        if any(is_message(line) and not line.get("isSidechain") for line in lines):
            lines = [line for line in lines if not line.get("isSidechain")]
        log = LinkedLines(lines)
        _, current = next(log.branches(), (None, []))
        return list(map(log.message, current))


def with_queued_prompt(line: Json) -> Json:
    """What the user typed while the agent worked is logged as an attachment, although the model was shown it."""
    queued = field(line, "attachment")
    is_typed = queued.get("type") == "queued_command" and queued.get("commandMode") in (None, "prompt")
    if not is_typed or not isinstance(queued.get("prompt"), (str, list)):
        return line
    return {**line, "type": "user", "message": {"content": queued["prompt"]}}


def is_message(line: Json) -> bool:
    return line.get("type") in ("user", "assistant") and bool(field(line, "message"))


def _reply_id(line: Json) -> str | None:
    return text_or_none(field(line, "message").get("id")) if line.get("type") == "assistant" else None


def block_ids(line: Json, kind: str, key: str) -> set[str]:
    return {str(block.get(key)) for block in objects(line["message"].get("content")) if block.get("type") == kind}


def _are_alternatives(line: Json, other: Json) -> bool:
    """A rewind puts a prompt in the place of a prompt, and a retry a reply in the very place of a reply."""
    if line["type"] == other["type"] == "assistant":
        return line.get("parentUuid") == other.get("parentUuid") and _reply_id(line) != _reply_id(other)
    return _is_prompt(line) and _is_prompt(other)


def _is_prompt(line: Json) -> bool:
    is_result = bool(block_ids(line, "tool_result", "tool_use_id"))
    return line["type"] == "user" and not is_result and not line.get("isCompactSummary")


class LinkedLines:
    """One agent's lines, which are known by their numbers here."""

    def __init__(self, records: list[Json]) -> None:
        first: dict[str, Json] = {}
        for number, line in enumerate(records):
            if "uuid" in line or is_message(line):
                first.setdefault(str(line.get("uuid") or number), line)  # A resumed session repeats lines.
        self.lines = list(first.values())
        self._numbers = {uuid: number for number, uuid in enumerate(first)}
        self._messages = {number: line for number, line in enumerate(self.lines) if is_message(line)}
        self._replies: dict[str | None, list[int]] = defaultdict(list)
        self._results: dict[str, list[int]] = defaultdict(list)
        for number, line in self._messages.items():
            self._replies[_reply_id(line)].append(number)
            for id in block_ids(line, "tool_result", "tool_use_id"):
                self._results[id].append(number)
        self._parents = self._mended_parents()

    def _mended_parents(self) -> list[int]:
        """For each line, the number of the line that it follows.

        A fork that is not between alternatives comes from a stale link, such as that of an error which is logged after
        its retry. The message then goes on from the last one there.
        """
        parents: list[int] = []
        message_at: dict[int, int | None] = {}
        follower: dict[int | None, int] = {}
        latest: dict[int, int] = {}
        for number, line in enumerate(self.lines):
            # A compaction names its parent in ``logicalParentUuid``. If a link is broken, guess the line before.
            parents.append(self._numbers.get(str(line.get("parentUuid") or line.get("logicalParentUuid")), number - 1))
            before = message_at.get(parents[-1])
            message_at[number] = number if number in self._messages else before
            if number not in self._messages or before is None:
                continue
            if before in follower and not _are_alternatives(line, self.lines[follower[before]]):
                stale = before
                while before in follower:
                    before = latest.get(before, follower[before])
                parents[-1], latest[stale] = before, number
            elif before in follower:
                latest.clear()  # These shortcuts may lead into the branch that was left.
            follower[before] = number
        return parents

    def message(self, numbers: list[int]) -> Message:
        return _message([self.lines[number] for number in numbers])

    def branches(self) -> Iterator[tuple[int | None, list[list[int]]]]:
        """Yield the current path, then each branch that the user left.

        Each comes as the number of its parent line, and the line numbers of each of its messages.
        """
        placed: set[int] = set()
        for last in reversed(self._messages):
            if last in placed:
                continue
            parent, chain = self._chain(last, placed)
            taken = sorted(self._completed(chain) - placed)
            placed.update(taken)
            # A reply is spread over lines that share its id.
            groups: dict[object, list[int]] = {}
            for number in taken:
                groups.setdefault(_reply_id(self.lines[number]) or number, []).append(number)
            yield parent, list(groups.values())

    def _chain(self, at: int, placed: set[int]) -> tuple[int | None, set[int]]:
        chain: set[int] = set()
        while at >= 0 and at not in chain and at not in placed:
            chain.add(at)
            at = self._parents[at]
        # A queued prompt that has no uuid belongs to the branch of the line before it.
        for number in sorted(chain):
            while "attachment" in (after := self._messages.get(number + 1, {})) and "uuid" not in after:
                chain.add(number := number + 1)
        return at if at in placed else None, {number for number in chain if number in self._messages}

    def _completed(self, chain: set[int]) -> set[int]:
        """Add the lines that parallel calls put off the chain, since each result's parent is its own call's line."""
        replies = {_reply_id(self.lines[number]) for number in chain} - {None}
        chain = chain.union(*(self._replies[reply] for reply in replies))
        waiting = {id for number in chain for id in block_ids(self.lines[number], "tool_use", "id")}
        waiting -= {id for number in chain for id in block_ids(self.lines[number], "tool_result", "tool_use_id")}
        return chain.union(*(self._results[id] for id in waiting))


def _message(lines: list[Json]) -> Message:
    anthropic, last = AnthropicCodec("anthropic"), lines[-1]["message"]
    if lines[0]["type"] == "user":
        [message] = anthropic.read({"role": "user", "content": last.get("content")})
    else:
        contents = [line["message"].get("content") for line in lines]
        blocks = [[{"type": "text", "text": part}] if isinstance(part, str) else objects(part) for part in contents]
        [message] = anthropic.read_response({**last, "content": [block for some in blocks for block in some]})
    if message.model == "<synthetic>":  # Claude Code wrote this one by itself, and no price list knows that model.
        message = replace(message, model=None, usage=None)
    about = {key: value for key, value in lines[0].items() if value and key not in _NOT_ABOUT_THE_MESSAGE}
    message = replace(message, metadata=about or None)
    try:
        return replace(
            message, timestamp=max(0, round(datetime.fromisoformat(lines[0]["timestamp"]).timestamp() * 1000))
        )
    except (KeyError, TypeError, ValueError):
        return message
