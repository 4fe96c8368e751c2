"""ShareGPT's turns, with the calls and preferences that LLaMA-Factory and the Hermes data sets add to them."""

import re
from typing import Any

from store.model.json import Json, field, objects, text_or_none
from store.model.message import Message
from store.model.parts import FileData, Part, Reasoning, Text, ToolCall, ToolOutput
from store.transfer.records import from_json_text, listed, other_keys, text_of, text_parts
from store.transfer.transcript import Transcript, Unreadable

_TURNS_KEYS = ("conversations", "conversation", "items")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response", "tool_response"), "tool"),
}
_BLOCK_TYPES = ("text", "reasoning", "tool_call", "image_url", "video_url", "audio_url")
_THOUGHT = re.compile(r"\A\s*<think>(.*?)</think>", re.DOTALL)


def recognises(data: Any) -> bool:
    return _turns_key(data) is not None


def _turns_key(data: Any) -> str | None:
    """The key of the ShareGPT turns. Turns with roles are OpenAI's messages, unless they look like LLaMA-Factory's."""
    if not isinstance(data, dict):
        return None
    for key in ("messages",) if data.get("messages") else _TURNS_KEYS:
        turns = objects(data.get(key))
        if any({"from", "value"} <= turn.keys() or turn.get("role") in (*_CALL_ROLES, "observation") for turn in turns):
            return key
        are_texts = turns and all(isinstance(turn.get("content"), str) for turn in turns)
        if any(map(_blocks, turns)) or (are_texts and field(data, "chosen") and field(data, "rejected")):
            return key
    return None


def read(data: Json, into: Transcript) -> None:
    key = _turns_key(data) or ""
    into.title = text_or_none(data.get("title"))
    into.tools = listed(data.get("tools"), "tools")
    turns, system = listed(data[key], key), text_of(data.get("system"), "system")
    if system and _role(turns[0]) != "system":
        into.add(Message("system", system))
    waiting: list[ToolCall] = []
    for number, turn in enumerate(turns):
        if _role(turn) == "tool":
            is_last = all(_role(after) != "tool" for after in turns[number + 1 : number + 2])
            into.add(_message(turn, _results(_value(turn), waiting, is_last=is_last)))
        else:
            into.add(message := _message(turn, _parts(turn)))
            waiting = message.tool_calls()
    answers = [answer for name in ("rejected", "chosen") if (answer := field(data, name))]
    prompt = into.leaf
    for answer in answers:
        into.leaf = prompt
        into.add(_message(answer, _parts(answer)))
    into.metadata = other_keys(data, key, "title", "tools", "system", *(("rejected", "chosen") if answers else ()))
    if str(data.get("id")) == into.id:
        into.metadata.pop("id", None)


def _role(turn: Json) -> str:
    speaker = str(turn.get("from", turn.get("role")))
    if speaker.lower() not in _ROLES:
        raise Unreadable(f"one of its turns is from {speaker[:40]!r}, and not human, gpt, system or a tool.")
    return _ROLES[speaker.lower()]


def _blocks(turn: Json) -> list[Json]:
    """The content of a turn in LLaMA-Factory's newer format."""
    blocks = objects(turn.get("content"))
    are_blocks = all(isinstance(block.get("value"), str) and block.get("type") in _BLOCK_TYPES for block in blocks)
    return blocks if are_blocks else []


def _block(kind: str, value: str) -> list[Part]:
    if kind == "tool_call":
        return _parts({"from": kind, "value": value})
    if kind.endswith("_url"):
        return [FileData(value, kind.replace("_url", "/*"))]
    return [Reasoning(value) if kind == "reasoning" else Text(value)]


def _value(turn: Json) -> Any:
    if blocks := _blocks(turn):
        return "\n".join(block["value"] for block in blocks)
    if "value" not in turn and "content" not in turn:
        raise Unreadable("one of its turns has no value.")
    return turn.get("value", turn.get("content"))


def _message(turn: Json, parts: list[Part]) -> Message:
    metadata = other_keys(turn, "from", "value", "role", "content", "tool_calls")
    return Message(_role(turn), parts, metadata=metadata or None)


def _parts(turn: Json) -> list[Part]:
    """The parts of a turn that is not a tool's. Its calls can be blocks, a list, its whole value, or in tags."""
    if blocks := _blocks(turn):
        return [part for block in blocks for part in _block(block["type"], block["value"])]
    if calls := [_calls(field(call, "function") or call) for call in listed(turn.get("tool_calls"), "tool_calls")]:
        if not all(calls):
            raise Unreadable("one of its tool_calls has no name.")
        words = text_of(turn.get("value", turn.get("content")), "turns' values")
        return [*text_parts(words), *(call for group in calls for call in group)]
    value, is_call = _value(turn), turn.get("from", turn.get("role")) in _CALL_ROLES
    if is_call and not isinstance(value, str) and _calls(value):
        return _calls(value)
    text = text_of(value, "turns' values")
    words, tagged = _untagged(text, "tool_call") if _role(turn) == "assistant" else (text, [])
    if not is_call and not (tagged and all(map(_calls, tagged))):
        return [Text(text)]
    thought = _THOUGHT.match(words)
    words = words[thought.end() if thought else 0 :].strip()
    words, spelled = (words, tagged) if tagged else ("", [words])
    if not all(map(_calls, spelled)):
        raise Unreadable("one of its function_call turns is not JSON with a name and arguments.")
    parts: list[Part] = [*([Reasoning(thought[1].strip())] if thought else []), *text_parts(words)]
    return parts + [call for call_text in spelled for call in _calls(call_text)]


def _untagged(text: str, tag: str) -> tuple[str, list[str]]:
    """What stands outside a tag, and what stands inside each of them."""
    first, *others = text.split(f"<{tag}>")
    pieces = [other.partition(f"</{tag}>") for other in others]
    return first + "".join(after for _, _, after in pieces), [inside.strip() for inside, _, _ in pieces]


def _calls(spelled: Any) -> list[Part]:
    """A call or a list of calls, as a value or as JSON text. Empty if it is anything else."""
    value = from_json_text(spelled)
    natives = value if isinstance(value, list) else [value]
    if not all(isinstance(native, dict) and text_or_none(native.get("name")) for native in natives):
        return []
    return [
        ToolCall(native["name"], from_json_text(native.get("arguments", native.get("parameters")) or {}))
        for native in natives
    ]


def _results(value: Any, waiting: list[ToolCall], *, is_last: bool) -> list[Part]:
    """The results in one turn, which can hold several in tags or as a list. Removes their calls from ``waiting``."""
    values: list[Any] = [value]
    if isinstance(value, str) and "</tool_response>" in value:
        # LLaMA-Factory leaves the outermost tags to the model's template.
        tagged = value if value.lstrip().startswith("<") else f"<tool_response>{value}"
        outside, inside = _untagged(tagged, "tool_response")
        values = values if outside.strip() else list(inside)
    elif len(waiting) > 1 and is_last:
        several = from_json_text(value)
        values = several if isinstance(several, list) and len(several) == len(waiting) else values
    return [ToolOutput(waiting.pop(0).name if waiting else "", output) for output in values]
