"""Strands' messages as rows, and back. They are Bedrock's, with a few keys more."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from store import Entry, Message, Usage, formats

MARK = "strands"
"""The key of our notes in metadata, and the namespace of our state."""
UNFINISHED = "strands_unfinished"
"""In metadata, says that a row has the outputs of only those parallel calls that have finished so far."""

Json = dict[str, Any]
Placed = tuple[int, Json]
"""A message of Strands, after the position of its row. One that has no row has the position of the next."""

_BEDROCKS_OWN = ({"text"}, {"toolUse"}, {"toolResult"})


def row_of(message: Json) -> Message:
    blocks = [block if _survives(block, message["role"]) else {MARK: block} for block in message["content"]]
    [row] = formats.read("bedrock", [{"role": message["role"], "content": blocks}])
    rest = {key: value for key, value in message.items() if key not in ("role", "content")}
    return replace(row, metadata={MARK: rest})


def _survives(block: Json, role: str) -> bool:
    """A block with more than Converse has, such as another provider's sealed reasoning, is kept as an opaque one."""
    given = [{"role": role, "content": [block]}]
    return set(block) in _BEDROCKS_OWN or formats.write("bedrock", formats.read("bedrock", given))["messages"] == given


def message_of(row: Message) -> Json:
    [message] = messages_in(formats.write("bedrock", [row]))
    return {**message, **(row.metadata or {})[MARK]}


def messages_in(request: Json) -> list[Json]:
    return [{**one, "content": [block.get(MARK, block) for block in one["content"]]} for one in request["messages"]]


def usage_of(counts: Json) -> Usage:
    """Some of Strands' models count cached tokens in the input, and some beside it. Only the total tells which."""
    given, output = counts.get("inputTokens", 0), counts.get("outputTokens", 0)
    read, written = counts.get("cacheReadInputTokens") or 0, counts.get("cacheWriteInputTokens") or 0
    are_inside = given + output == counts.get("totalTokens") and given >= read + written
    return Usage(given if are_inside else given + read + written, output, read, written)


def ids_in(message: Json | None, kind: str) -> list[str]:
    """Those of the calls in a message, for ``toolUse``, or of the calls that it answers, for ``toolResult``."""
    return [block[kind]["toolUseId"] for block in (message or {}).get("content", ()) if kind in block]


def stand_ins(call_ids: Sequence[str]) -> list[Json]:
    """What Strands puts in the place of outputs that it does not have."""
    said = "Tool was interrupted."
    return [{"toolResult": {"toolUseId": id, "status": "error", "content": [{"text": said}]}} for id in call_ids]


def history_of(entries: Sequence[Entry]) -> list[Placed]:
    """The messages with each call answered straight after it, as models want. Calls at the very end stay open."""
    history: list[Placed] = []
    for position, message in _written(entries):
        calls = ids_in(history[-1][1], "toolUse") if history else []
        if ids_in(message, "toolResult"):
            blocks = [one for one in message["content"] if "toolResult" not in one or _answers(one, calls)]
            missing = [id for id in calls if id not in ids_in(message, "toolResult")]
            message = {**message, "content": stand_ins(missing) + blocks}
            if not message["content"]:
                continue
        elif calls:
            history.append((position, {"role": "user", "content": stand_ins(calls)}))
        history.append((position, message))
    return history


def _answers(block: Json, calls: list[str]) -> bool:
    return block["toolResult"]["toolUseId"] in calls


def _written(entries: Sequence[Entry]) -> Iterator[Placed]:
    """Rows that another wrote are translated together, since their calls and outputs may be laid out another way."""
    spoken = (entry for entry in entries if entry.message.role != "system")
    for are_ours, group in groupby(spoken, lambda entry: MARK in (entry.message.metadata or {})):
        run = list(group)
        if not are_ours:
            written = messages_in(formats.write("bedrock", [entry.message for entry in run]))
            # Translation can join rows. The newest matter most, so positions are matched from the end.
            yield from ((run[max(0, at)].position, one) for at, one in enumerate(written, len(run) - len(written)))
        else:
            yield from ((entry.position, message_of(entry.message)) for entry in run)
